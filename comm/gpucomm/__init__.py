"""Single-process multi-GPU communication, and a faster DataParallel, for PyTorch.

Unless torch is loaded already, names are imported on first use: torch takes seconds to load, and
`gpucomm --help` does not need it.
"""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpucomm import compat, distributed
    from gpucomm._cmake import cmake_prefix_path
    from gpucomm.collectives import (
        all_gather_into_tensor,
        all_reduce,
        all_to_all_single,
        reduce_scatter,
    )
    from gpucomm.node import topology
    from gpucomm.parallel.data_parallel import DataParallel
    from gpucomm.parallel.markers import Split, Whole
    from gpucomm.parallel.patching import patch
    from gpucomm.parallel.sync_batch_norm import SyncBatchNorm
    from gpucomm.primitives import (
        broadcast,
        broadcast_coalesced,
        explain_route,
        gather,
        reduce_add,
        reduce_add_coalesced,
        scatter,
    )

__all__ = [
    "DataParallel",
    "Split",
    "SyncBatchNorm",
    "Whole",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "broadcast_coalesced",
    "cmake_prefix_path",
    "compat",
    "distributed",
    "explain_route",
    "gather",
    "patch",
    "reduce_add",
    "reduce_add_coalesced",
    "reduce_scatter",
    "scatter",
    "topology",
]

_SUBMODULES = ("compat", "distributed")
_NAMES_BY_MODULE = {
    "collectives": ("all_gather_into_tensor", "all_reduce", "all_to_all_single", "reduce_scatter"),
    "node": ("topology",),
    "parallel.data_parallel": ("DataParallel",),
    "parallel.markers": ("Split", "Whole"),
    "parallel.patching": ("patch",),
    "parallel.sync_batch_norm": ("SyncBatchNorm",),
    "primitives": (
        "broadcast",
        "broadcast_coalesced",
        "explain_route",
        "gather",
        "reduce_add",
        "reduce_add_coalesced",
        "scatter",
    ),
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "cmake_prefix_path":
            return importlib.import_module(f"{__name__}._cmake").cmake_prefix_path
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})

    # A program may reach the ops through `torch.ops.gpucomm` alone, as an exported one does.
    if "torch" in sys.modules:
        for _module in _NAMES_BY_MODULE.keys() - {"node"}:
            importlib.import_module(f"{__name__}.{_module}")
