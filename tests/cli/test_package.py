"""The package loads lazily, and behaves as if it did not."""

import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gpucomm
from machine import run_python


def test_importing_loads_no_torch():
    program = "import sys, gpucomm; print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == "False"


def test_every_public_name_is_listed_and_importable():
    imported = {}
    exec("from gpucomm import *", imported)
    assert set(imported) - {"__builtins__"} == set(gpucomm.__all__)
    assert [name for name in dir(gpucomm) if not name.startswith("_")] == sorted(gpucomm.__all__)
    lazy = {name for names in gpucomm._NAMES_BY_MODULE.values() for name in names}
    assert lazy | {*gpucomm._SUBMODULES, "cmake_prefix_path"} == set(gpucomm.__all__)


def test_an_unknown_name():
    with pytest.raises(AttributeError, match="'gpucomm' has no attribute 'brodcast'"):
        gpucomm.brodcast  # noqa: B018


def test_importing_after_torch_registers_the_ops():
    assert run_python("print(torch.ops.gpucomm.broadcast_)") == "gpucomm.broadcast_"


def test_a_wheel_would_hold_every_package_and_the_command():
    root = Path(__file__).parents[2]
    project = tomllib.loads((root / "pyproject.toml").read_text())
    folders = {path.parent.relative_to(root / "comm") for path in root.glob("comm/**/__init__.py")}
    listed = set(project["tool"]["setuptools"]["packages"]) - {"gpucomm.csrc"}
    assert listed == {".".join(folder.parts) for folder in folders}
    assert pkgutil.resolve_name(project["project"]["scripts"]["gpucomm"])([]) == 0
