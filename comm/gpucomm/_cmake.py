"""What `find_package(gpucomm)` reads, for the core that this Python uses."""

import hashlib
import shutil
from pathlib import Path

from gpucomm import _C, _build


def _write_package() -> str:
    """Return the folder for CMAKE_PREFIX_PATH. It names this torch, so no wheel can carry it."""
    templates = _build.SOURCES / "cmake"
    config = (templates / "gpucommConfig.cmake.in").read_text()
    for name, path in {
        "GPUCOMM_TORCH_ROOT": _build.TORCH,
        "GPUCOMM_LIBRARY": Path(_C.__file__).with_name(_build.CORE),
        "GPUCOMM_HEADERS": _build.SOURCES / "include",
    }.items():
        config = config.replace(f'"@{name}@"', f"[==[{path}]==]")
    folder = _build.cache_folder() / f"cmake-{hashlib.sha256(config.encode()).hexdigest()[:10]}"
    if not (folder / "gpucommConfig.cmake").exists():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(templates / "torch.cmake", folder)
        (folder / "gpucommConfig.cmake").write_text(config)
    return str(folder)


cmake_prefix_path = _write_package()
