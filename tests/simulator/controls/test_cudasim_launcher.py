"""The options of run.py, and how it builds the simulator."""

import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cudasim_build
import pytest

RUN = Path(__file__).parents[1] / "run.py"


@pytest.mark.parametrize(
    ("flags", "value"), [("--no-p2p", 1), ("--broken-p2p", 0), ("--no-p2p --broken-p2p", 1)]
)
def test_peer_options(tmp_path, flags, value):
    script = tmp_path / "move.py"
    script.write_text(f"import torch; assert torch.ones(1, device=0).to(1).item() == {value}")
    subprocess.run([sys.executable, RUN, *flags.split(), script], check=True)


def refusal(**environment):
    """Launch where the build cannot succeed, and return the one line that explains why."""
    command = [sys.executable, RUN, "never_run.py"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def make_package(folder):
    folder.mkdir()
    (folder / "__init__.py").touch()
    return folder


@pytest.mark.parametrize(("cuda", "found"), [(None, "without CUDA"), ("12.8", "for CUDA 12.8")])
def test_another_build_of_torch_is_refused(tmp_path, cuda, found):
    torch = make_package(tmp_path / "torch")
    (torch / "version.py").write_text(f"__version__ = '2.0'; cuda = {cuda!r}")
    assert refusal(PYTHONPATH=str(tmp_path)).endswith(f"torch 2.0 is built {found}")


def test_missing_header_wheels_are_named(tmp_path):
    make_package(tmp_path / "nvidia")
    assert "'nvidia-cuda-crt==13.0.*'" in refusal(PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "set CXX"), ("false", "failed to compile")]
)
def test_a_compiler_that_does_not_work_is_named(tmp_path, compiler, message):
    line = refusal(CXX=compiler, XDG_CACHE_HOME=str(tmp_path))
    assert compiler in line
    assert message in line


SLOW_COMPILER = """
import sys, time
with open(sys.argv[1], "a") as log:
    log.write("compiled\\n")
with open(sys.argv[-1], "w") as output:
    time.sleep(0.5)
    output.write("complete")
"""


def test_simultaneous_builds_compile_once_and_see_only_whole_files(tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-c", SLOW_COMPILER, str(log)]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def build_and_read(delay):
        time.sleep(delay)
        return [library.read_text() for library in cudasim_build.build()]

    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(build_and_read, [0, 0, 0.3]))
    assert contents == [["complete", "complete"]] * 3
    assert log.read_text().count("compiled") == 2
