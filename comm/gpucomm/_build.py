"""Compiles the C++ core and its bindings, with no tool but the compiler.

setup.py runs this file as a script, and _C.py calls it when no built library suits the installed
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
CORE = "libgpucomm.so"  # free of Python, so that C++ programs link the same one
BINDINGS = "_C.so"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gpucomm"


def build_name() -> str:
    """A name that only a build of these sources, this torch and this Python can have."""
    digest = hashlib.sha256()
    for path in [Path(__file__), *sorted(SOURCES.rglob("*.cpp")), *sorted(SOURCES.rglob("*.h"))]:
        digest.update(path.read_bytes())
    torch_build = f"{torch.__version__}-{torch.version.git_version[:10]}"
    return f"core-{torch_build}-{digest.hexdigest()[:10]}-{sysconfig.get_config_var('SOABI')}"


def build(parent: Path) -> Path:
    """Compile both libraries into a folder in `parent`, which appears whole or not at all."""
    parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=parent) as temporary,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        scratch, units = Path(temporary), _units()
        bindings, *core = pool.map(lambda name: _compile(name, units[name], scratch), units)
        linked = scratch / "linked"
        linked.mkdir()
        libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
        _run(["-shared", *core, *libraries, "-ldl", f"-Wl,-soname,{CORE}", "-o", linked / CORE])
        libraries += ["-ltorch_python", str(linked / CORE), "-Wl,-rpath,$ORIGIN"]
        _run(["-shared", bindings, *libraries, "-o", linked / BINDINGS])
        folder = parent / build_name()
        shutil.rmtree(folder, ignore_errors=True)  # one that does not load on this system
        return linked.replace(folder)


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
    headers = [TORCH / "include", TORCH / "include/torch/csrc/api/include"]
    flags = ["-std=c++20", "-O2", "-fPIC", "-DNDEBUG", "-Wall"]
    if name == "python":
        headers.append(Path(sysconfig.get_path("include")))
        flags.append("-fvisibility=hidden")
    else:
        flags += ["-fvisibility-inlines-hidden", "-fno-semantic-interposition"]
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
    for outdated in target.glob("core-*"):
        shutil.rmtree(outdated)
    build(target)
