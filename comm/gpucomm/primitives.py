"""Moving and summing tensors between devices. docs/api.md has the rules that all calls share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gpucomm import _C, _traced
from gpucomm._arguments import (
    CPU,
    Device,
    as_device,
    as_devices,
    as_int,
    as_ints,
    as_list,
    as_stream,
    as_tensor,
    as_tensors,
)

Destination = Device | None


def broadcast(
    tensor: Tensor, devices: Iterable[Device] | None = None, *, out: Iterable[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Return `tensor` on each of `devices`, or copy it into each tensor of `out`.

    Unless a gradient is being recorded, the first rank on its own device gets `tensor` itself.
    """
    core = _traced if is_compiling() else _C
    tensor = as_tensor(tensor, "tensor")
    _check_one_of(devices, out)
    if out is None:
        return tuple(core.broadcast(tensor, as_devices(devices, "devices")))
    out = as_tensors(out, "out")
    core.broadcast_out(tensor, out)
    return tuple(out)


def scatter(
    tensor: Tensor,
    devices: Iterable[Device] | None = None,
    chunk_sizes: Iterable[int] | None = None,
    dim: int = 0,
    streams: Iterable[torch.Stream | None] | None = None,
    *,
    out: Iterable[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Split `tensor` along `dim`, and send piece i to `devices[i]` or into `out[i]`.

    Without `chunk_sizes` it splits as `Tensor.chunk` does, so 5 rows over 4 devices give 3 pieces.
    Piece i is ready on `streams[i]`, where one is given. Unless a gradient is being recorded, the
    first rank on the tensor's own device gets a view.
    """
    core = _traced if is_compiling() else _C
    tensor, dim = as_tensor(tensor, "tensor"), as_int(dim, "dim")
    streams = [] if streams is None else as_list(streams, "streams", as_stream)
    _check_one_of(devices, out)
    if out is None:
        sizes = None if chunk_sizes is None else as_ints(chunk_sizes, "chunk_sizes")
        return tuple(core.scatter(tensor, as_devices(devices, "devices"), sizes, dim, streams))
    if chunk_sizes is not None:
        raise _beside_out("chunk_sizes", chunk_sizes)
    out = as_tensors(out, "out")
    core.scatter_out(tensor, out, dim, streams)
    return tuple(out)


def gather(
    tensors: Iterable[Tensor],
    dim: int = 0,
    destination: Destination = -1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Concatenate `tensors` along `dim`, at `destination` or into `out`.

    `destination=None` is the CPU. -1 is the current GPU, or the CPU if all the tensors are there.
    """
    core = _traced if is_compiling() else _C
    tensors, dim = as_tensors(tensors, "tensors"), as_int(dim, "dim")
    device = _as_destination(destination, out)
    if out is None:
        result: Tensor = core.gather(tensors, dim, device)
        return result
    core.gather_out(tensors, as_tensor(out, "out"), dim)
    return out


def reduce_add(
    inputs: Iterable[Tensor], destination: Destination = -1, *, out: Tensor | None = None
) -> Tensor:
    """Sum `inputs`, at `destination` or into `out`, which may be one of them.

    `destination=None` is the CPU. -1 is the current GPU, or the CPU if all the inputs are there.
    """
    core = _traced if is_compiling() else _C
    inputs = as_tensors(inputs, "inputs")
    device = _as_destination(destination, out)
    if out is None:
        total: Tensor = core.reduce_add(inputs, device)
        return total
    core.reduce_add_out(inputs, as_tensor(out, "out"))
    return out


def broadcast_coalesced(
    tensors: Iterable[Tensor], devices: Iterable[Device], buffer_size: int = _C.DEFAULT_BUFFER_SIZE
) -> list[list[Tensor]]:
    """Broadcast many tensors of one device, packed into buffers of up to `buffer_size` bytes.

    Returns one list of tensors for each of `devices`.
    """
    core = _traced if is_compiling() else _C
    by_rank: list[list[Tensor]] = core.broadcast_coalesced(
        as_tensors(tensors, "tensors"),
        as_devices(devices, "devices"),
        as_int(buffer_size, "buffer_size"),
    )
    return by_rank


def reduce_add_coalesced(
    inputs: Iterable[Iterable[Tensor]],
    destination: Destination = -1,
    buffer_size: int = _C.DEFAULT_BUFFER_SIZE,
) -> tuple[Tensor, ...]:
    """Sum many tensors at once: result i is the sum of `inputs[rank][i]` over all ranks.

    `destination` is as for `reduce_add`, and `buffer_size` as for `broadcast_coalesced`.
    """
    core = _traced if is_compiling() else _C
    totals = core.reduce_add_coalesced(
        as_list(inputs, "inputs", as_tensors),
        _as_destination(destination),
        as_int(buffer_size, "buffer_size"),
    )
    return tuple(totals)


def explain_route(devices: Iterable[Device]) -> tuple[str, str]:
    """Return the transport that sums over these ranks, and why.

    It is "nccl", "peer", "relay" or "host".
    """
    return _C.explain_route(as_devices(devices, "devices"))


def _as_destination(destination: Any, out: Tensor | None = None) -> torch.device | None:
    """None leaves the choice to the core."""
    if destination == -1:
        return None
    if out is not None:
        raise _beside_out("destination", destination)
    return CPU if destination is None else as_device(destination, "destination")


def _check_one_of(devices: object, out: object) -> None:
    if devices is None and out is None:
        raise ValueError("gpucomm: devices and out are both None, but one of them must be given")
    if devices is not None and out is not None:
        raise _beside_out("devices", devices)


def _beside_out(name: str, value: object) -> ValueError:
    return ValueError(f"gpucomm: {name} is {value!r}, but must be left out when out is given")
