"""Compiles the C++ core against the torch that the user already has, if there is one."""

import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

BUILD_SCRIPT = Path(__file__).parent / "comm" / "gpucomm" / "_build.py"


class BuildCore(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            return  # the sources will change, so the first import compiles them
        # pip hides installed packages through environment variables, which -E ignores.
        python = [sys.executable, "-E", "-P"]
        if subprocess.run([*python, "-c", "import torch"], capture_output=True).returncode != 0:
            print("gpucomm: torch is not installed yet, so the first import will compile the core")
            return
        subprocess.run([*python, BUILD_SCRIPT, Path(self.build_lib) / "gpucomm"], check=True)


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(cmdclass={"build_ext": BuildCore}, distclass=BinaryDistribution)
