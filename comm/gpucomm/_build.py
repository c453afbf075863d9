"""The one description of how the C++ core is compiled.

setup.py runs this file as a script, and `_load` calls it when no built library suits the installed
torch. It therefore imports nothing from the package.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the sources inside the package; a checkout has them at its top level.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parents[1] / "comm_cpp"
TORCH = Path(torch.__file__).parent


def library_name() -> str:
    """A name that only a library of these sources, this torch and this Python can have."""
    digest = hashlib.sha256()
    for path in [Path(__file__), *sorted(SOURCES.rglob("*.cpp")), *sorted(SOURCES.rglob("*.h"))]:
        digest.update(path.read_bytes())
    torch_build = f"{torch.__version__}-{torch.version.git_version[:10]}"
    return f"_C-{torch_build}-{digest.hexdigest()[:10]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def build(folder: Path) -> Path:
    """Compile the library into `folder`, where it appears whole or not at all."""
    library = folder / library_name()
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        units = _units()
        objects = pool.map(lambda name: _compile(name, units[name], Path(scratch)), units)
        linked = Path(scratch) / library.name
        torch_libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
        _run(["-shared", *objects, f"-L{TORCH / 'lib'}", *torch_libraries, "-ldl", "-o", linked])
        return linked.replace(library)


def _units() -> dict[str, list[Path]]:
    """PyTorch's headers take longer to compile than our code, so each folder is compiled as one."""
    units = {
        "python": sorted(SOURCES.glob("python/*.cpp")),
        "src": sorted(SOURCES.glob("src/*.cpp")),
    }
    for folder in sorted(SOURCES.glob("src/*/")):
        units[folder.name] = sorted(folder.rglob("*.cpp"))
    return units


def _compile(name: str, sources: list[Path], scratch: Path) -> Path:
    headers = [
        TORCH / "include",
        TORCH / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    flags = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-Wall"]
    flags += [f"-I{SOURCES / 'include'}", *(f"-isystem{folder}" for folder in headers)]
    flags += [f"-include{source}" for source in sources[:-1]]
    result = scratch / f"{name}.o"
    _run([*flags, "-c", sources[-1], "-o", result])
    return result


def _run(arguments: list[str | Path]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise ImportError(
            f"gpucomm needs a C++20 compiler, but {compiler[0]!r} was not found. "
            "Install g++, or name another compiler in CXX."
        )
    result = subprocess.run([*compiler, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise ImportError(
            f"gpucomm could not compile its core for torch {torch.__version__}. It needs a C++20 "
            f"compiler and Python's headers.\n{result.stderr}"
        )
    sys.stderr.write(result.stderr)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for outdated in target.glob("_C-*"):
        outdated.unlink()
    build(target)
