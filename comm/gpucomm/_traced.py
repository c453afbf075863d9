"""The core's functions again, as calls of `torch.ops.gpucomm` that torch.compile can trace.

Eager calls go to the core directly, which takes a fraction of the time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpucomm import _C
from gpucomm._arguments import CPU
from gpucomm._ops import Devices, Tensors, in_rows, ops

Streams = Sequence[torch.Stream | None]
Splits = Sequence[Sequence[int]] | None

broadcast_out = ops.broadcast_
gather_out = ops.gather_
reduce_add_out = ops.reduce_add_
all_reduce = ops.all_reduce
all_reduce_out = ops.all_reduce_
all_gather_into_tensor = ops.all_gather_into_tensor
all_gather_into_tensor_out = ops.all_gather_into_tensor_
reduce_scatter_out = ops.reduce_scatter_


def broadcast(tensor: Tensor, devices: Devices) -> Any:
    return ops.broadcast(tensor, [_resolved(device) for device in devices])


def scatter(
    tensor: Tensor, devices: Devices, sizes: Sequence[int] | None, dim: int, streams: Streams
) -> Any:
    if any(stream is not None for stream in streams):  # no op can take one
        return torch.compiler.disable(_C.scatter)(tensor, devices, sizes, dim, streams)
    return ops.scatter(tensor, [_resolved(device) for device in devices], sizes, dim)


def scatter_out(tensor: Tensor, out: Tensors, dim: int, streams: Streams) -> None:
    if any(stream is not None for stream in streams):
        torch.compiler.disable(_C.scatter_out)(tensor, out, dim, streams)
    else:
        ops.scatter_(tensor, out, dim)


def gather(tensors: Tensors, dim: int, destination: torch.device | None) -> Any:
    return ops.gather(tensors, dim, _or_default(destination, tensors))


def reduce_add(inputs: Tensors, destination: torch.device | None) -> Any:
    return ops.reduce_add(inputs, _or_default(destination, inputs))


def broadcast_coalesced(tensors: Tensors, devices: Devices, buffer_size: int) -> list[list[Tensor]]:
    if not tensors:
        return [[] for _ in devices]
    devices = [_resolved(device) for device in devices]
    return in_rows(ops.broadcast_coalesced(tensors, devices, buffer_size), len(tensors))


def reduce_add_coalesced(
    inputs: Sequence[Tensors], destination: torch.device | None, buffer_size: int
) -> Any:
    terms = _flattened(inputs, "inputs")
    if inputs and not terms:
        return []
    return ops.reduce_add_coalesced(
        terms, len(inputs), _or_default(destination, terms), buffer_size
    )


def reduce_scatter(tensors: Tensors, op: str) -> Any:
    return ops.reduce_scatter(tensors, op, None)


def all_to_all_single(tensors: Tensors, splits: Splits) -> Any:
    sizes = None if splits is None else _flattened(splits, "split_sizes")
    return ops.all_to_all_single(tensors, sizes)


def all_to_all_single_out(tensors: Tensors, out: Tensors, splits: Splits) -> None:
    sizes = None if splits is None else _flattened(splits, "split_sizes")
    ops.all_to_all_single_(tensors, out, sizes)


def _flattened(rows: Sequence[Sequence[Any]], name: str) -> list[Any]:
    for i, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"gpucomm: {name}[{i}] has {len(row)} entries and {name}[0] has {len(rows[0])}, "
                "but they must match"
            )
    return [item for row in rows for item in row]


def _resolved(device: torch.device) -> torch.device:
    """Compiled code selects GPUs as it runs, so "the current one" is settled while tracing."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _or_default(destination: torch.device | None, inputs: Tensors) -> torch.device:
    if destination is None:
        destination = torch.device("cuda") if any(tensor.is_cuda for tensor in inputs) else CPU
    return _resolved(destination)
