from typing import NamedTuple

import pytest

from gpucomm.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines() if not line.startswith("#")]


@pytest.fixture
def command(capsys):
    """Runs the command line in this process."""

    def run(line, *more):
        return Outcome(main([*line.split(), *map(str, more)]), *capsys.readouterr())

    return run
