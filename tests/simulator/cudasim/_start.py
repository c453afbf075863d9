"""The first code to run in the process that run.py starts."""

import os
import runpy
import sys


def main(is_module: bool) -> None:
    """Run the command in `sys.argv` as `python` would have."""
    del sys.argv[0]  # "-c"
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
