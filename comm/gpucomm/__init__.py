"""Single-process multi-GPU communication, and a faster DataParallel, for PyTorch."""

from gpucomm import compat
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
    "broadcast",
    "broadcast_coalesced",
    "compat",
    "explain_route",
    "gather",
    "patch",
    "reduce_add",
    "reduce_add_coalesced",
    "scatter",
]
