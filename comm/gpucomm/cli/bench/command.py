"""The command's entry. Flags are checked before torch is loaded, so a slip is answered at once."""

import argparse
import importlib

from gpucomm.cli.bench import options as flags


def run(options: argparse.Namespace) -> int:
    flags.check(options)
    sizes = flags.sizes(options)
    status: int = importlib.import_module("gpucomm.cli.bench.sweep").run(options, sizes)
    return status
