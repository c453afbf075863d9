"""Stands in for the compiled core, and replaces itself with the one that suits this torch.

A library that was built against one release of torch does not load under another, so after an
upgrade the first import compiles a new one into the user's cache.
"""

import contextlib
import fcntl
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch

from gpucomm import _build


def _open(folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(__name__, folder / _build.BINDINGS)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load() -> ModuleType:
    name, cache = _build.build_name(), _build.cache_folder()
    for folder in (_build.PACKAGE, cache):
        # It may be missing, or built on a system with a newer C++ library.
        with contextlib.suppress(ImportError):
            return _open(folder / name)
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(ImportError):
            return _open(cache / name)  # another process has built it meanwhile
        print(
            f"gpucomm: compiling for torch {torch.__version__} into {cache} (once, 1-2 minutes)",
            file=sys.stderr,
        )
        return _open(_build.build(cache))


sys.modules[__name__] = _load()
