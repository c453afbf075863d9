"""`torch.cuda.comm`'s meanings of `destination`, for code that only swaps its import.

Here None is the current GPU and -1 is the CPU, which is the reverse of gpucomm's own functions.
"""

from collections.abc import Iterable

from torch import Tensor

from gpucomm import _C, primitives
from gpucomm.primitives import Destination, broadcast, broadcast_coalesced, scatter

__all__ = [
    "broadcast",
    "broadcast_coalesced",
    "gather",
    "reduce_add",
    "reduce_add_coalesced",
    "scatter",
]


def gather(
    tensors: Iterable[Tensor],
    dim: int = 0,
    destination: Destination = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As `gpucomm.gather`, but None is the current GPU and -1 is the CPU."""
    return primitives.gather(tensors, dim, _translate(destination), out=out)


def reduce_add(
    inputs: Iterable[Tensor], destination: Destination = None, *, out: Tensor | None = None
) -> Tensor:
    """As `gpucomm.reduce_add`, but None is the current GPU and -1 is the CPU."""
    return primitives.reduce_add(inputs, _translate(destination), out=out)


def reduce_add_coalesced(
    inputs: Iterable[Iterable[Tensor]],
    destination: Destination = None,
    buffer_size: int = _C.DEFAULT_BUFFER_SIZE,
) -> tuple[Tensor, ...]:
    """As `gpucomm.reduce_add_coalesced`, but None is the current GPU and -1 is the CPU."""
    return primitives.reduce_add_coalesced(inputs, _translate(destination), buffer_size)


def _translate(destination: Destination) -> Destination:
    if destination is None:
        return -1
    return "cpu" if destination == -1 else destination
