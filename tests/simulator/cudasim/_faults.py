"""Makes the node fail, through csrc/machine/faults.cpp."""

import contextlib
import ctypes
import enum
from collections.abc import Iterator
from typing import NamedTuple

_runtime = ctypes.CDLL(None)
_HOST, _ANY_DEVICE = -1, -2


class Fault(enum.IntEnum):
    """README.md describes each."""

    PEER_ZEROS = 0
    PEER_STALL = enum.auto()
    PEER_REFUSAL = enum.auto()
    NCCL_ZEROS = enum.auto()
    NCCL_STALL = enum.auto()
    NCCL_INIT_ERROR = enum.auto()
    NCCL_INIT_STALL = enum.auto()
    NCCL_LAUNCH_ERROR = enum.auto()
    NCCL_ASYNC_ERROR = enum.auto()


class Held(NamedTuple):
    device_bytes: int
    pinned_bytes: int
    events: int
    communicators: int


@contextlib.contextmanager
def inject(fault: Fault, pair: tuple[int, int] | None = None) -> Iterator[None]:
    """Cause `fault` for the block. `pair` limits a peer fault to one direction between two GPUs."""
    arguments = (fault, *(pair or (_ANY_DEVICE, _ANY_DEVICE)))
    _runtime.cudasim_begin_fault(*arguments)
    try:
        yield
    finally:
        _runtime.cudasim_end_fault(*arguments)


@contextlib.contextmanager
def limit_memory(device: int | None, spare_bytes: int = 0) -> Iterator[None]:
    """Let a GPU, or pinned memory if `device` is None, grow by only `spare_bytes` in the block."""
    index = _HOST if device is None else device
    _runtime.cudasim_limit_memory(index, ctypes.c_int64(spare_bytes))
    try:
        yield
    finally:
        _runtime.cudasim_limit_memory(index, ctypes.c_int64(-1))


def held() -> Held:
    """What has been created and not yet freed."""
    counts = (ctypes.c_int64 * len(Held._fields))()
    _runtime.cudasim_count_held(counts)
    return Held(*counts)
