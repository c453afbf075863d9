"""Compile the simulator's libraries, once for each build of torch and state of the sources.

This is outside the `cudasim` package because importing that needs the libraries.
"""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"

# Without the last, no call from one file to another could be inlined.
FLAGS = ("-std=c++20", "-O2", "-fPIC", "-shared", "-fno-semantic-interposition")

# A header from each wheel that is needed, relative to the `nvidia` package.
WHEEL_HEADERS = {
    "nvidia-cuda-runtime": ("cu13/include", "cuda_runtime_api.h"),
    "nvidia-cuda-crt": ("cu13/include", "crt/host_defines.h"),
    "nvidia-cuda-cccl": ("cu13/include", "nv/target"),
    "nvidia-nccl-cu13": ("nccl/include", "nccl.h"),
}


class BuildError(Exception):
    """The simulator cannot be built here. The message is one line."""


@dataclass(frozen=True)
class Library:
    name: str
    folders: tuple[str, ...]
    link_flags: tuple[str, ...]

    def sources(self) -> list[Path]:
        return [path for name in self.folders for path in sorted((SOURCES / name).glob("*.cpp"))]

    def translation_unit(self) -> str:
        """All the sources as one unit, since parsing headers is most of the cost."""
        return "".join(f'#include "{path.relative_to(SOURCES)}"\n' for path in self.sources())


# Under the driver's name, so that torch's dlopen of the driver finds it too.
RUNTIME = Library("libcuda.so.1", ("machine", "runtime", "nccl"), ("-Wl,-soname,libcuda.so.1",))
KERNELS = Library("libkernels.so", ("kernels",), ("-ltorch_cpu", "-lc10_cuda"))
NVML = Library("libnvidia-ml.so.1", ("nvml",), ())


@dataclass(frozen=True)
class Toolchain:
    compiler: list[str]
    search_flags: list[str]
    torch_version: str


def package_folders(name: str) -> list[Path]:
    """Find a package without importing it, which for torch takes seconds."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_torch() -> tuple[Path, str]:
    """Return torch's folder and version."""
    folders = package_folders("torch")
    if not folders:
        raise BuildError("needs the CUDA 13 build of torch, but torch is not installed")
    about = runpy.run_path(str(folders[0] / "version.py"))
    version, cuda = about["__version__"], about["cuda"]
    if not cuda or not cuda.startswith("13."):
        found = f"is built for CUDA {cuda}" if cuda else "is built without CUDA"
        raise BuildError(f"needs the CUDA 13 build of torch, but torch {version} {found}")
    return folders[0], version


def find_wheel_includes() -> list[Path]:
    """Return the folders of the CUDA and NCCL headers. A CUDA toolkit is never used."""
    roots = package_folders("nvidia")
    includes: list[Path] = []
    missing = []
    for wheel, (folder, header) in WHEEL_HEADERS.items():
        found = [root / folder for root in roots if (root / folder / header).exists()]
        if not found:
            missing.append(f"'{wheel}==13.0.*'" if folder.startswith("cu13") else wheel)
        elif found[0] not in includes:
            includes.append(found[0])
    if missing:
        raise BuildError(f"CUDA headers are missing: pip install {' '.join(missing)}")
    return includes


def find_toolchain() -> Toolchain:
    torch, version = find_torch()
    includes = [SOURCES, torch / "include", *find_wheel_includes()]
    return Toolchain(
        compiler=shlex.split(os.environ.get("CXX") or "g++"),
        search_flags=[*(f"-I{folder}" for folder in includes), f"-L{torch / 'lib'}"],
        torch_version=version,
    )


def cache_folder(library: Library, toolchain: Toolchain) -> Path:
    settings = (library, FLAGS, toolchain.compiler, toolchain.torch_version)
    digest = hashlib.sha256(repr(settings).encode())
    for path in [*library.sources(), *sorted(SOURCES.glob("*/*.h"))]:
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "cudasim" / digest.hexdigest()[:16]


def compile_library(library: Library, toolchain: Toolchain, output: Path) -> None:
    if not shutil.which(toolchain.compiler[0]):
        raise BuildError(f"cannot find the C++ compiler {toolchain.compiler[0]}; set CXX")
    command = [*toolchain.compiler, *FLAGS, *toolchain.search_flags, "-x", "c++", "-"]
    command += [*library.link_flags, "-o", str(output)]
    if subprocess.run(command, input=library.translation_unit(), text=True).returncode != 0:
        raise BuildError(f"{toolchain.compiler[0]} failed to compile {library.name}")


def build_library(library: Library, toolchain: Toolchain) -> Path:
    folder = cache_folder(library, toolchain)
    built = folder / library.name
    if built.exists():
        return built
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():  # another launcher may have built it while this one waited
            partial = folder / "partial"
            compile_library(library, toolchain, partial)
            partial.replace(built)
    return built


def build_nvml() -> Path:
    return build_library(NVML, find_toolchain())


def build() -> tuple[Path, Path]:
    """Return the paths of the runtime library and the kernel library, compiling them if need be."""
    toolchain = find_toolchain()
    with ThreadPoolExecutor() as pool:
        runtime = pool.submit(build_library, RUNTIME, toolchain)
        kernels = pool.submit(build_library, KERNELS, toolchain)
        return runtime.result(), kernels.result()
