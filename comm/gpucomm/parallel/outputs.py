"""Joining the replicas' outputs into what the module would return for the whole batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpucomm import _C
from gpucomm.parallel import containers
from gpucomm.parallel.inputs import move_whole
from gpucomm.parallel.markers import Split, Whole


def gather_outputs(
    outputs: Sequence[Any], device: torch.device, dim: int, path: str = "output"
) -> Any:
    first = outputs[0]
    if not any(map(_needs_joining, outputs)):
        return _gather_plain(outputs, device, dim, path)
    _check_same(path, "type", [_type_name(output) for output in outputs])
    if isinstance(first, Tensor):
        return _concatenate(outputs, device, dim, path)
    if isinstance(first, Whole):
        return move_whole(first.value, device)
    if isinstance(first, Split):
        parts = [output.value for output in outputs]
        if isinstance(first.value, Tensor):
            return _concatenate(parts, device, dim if first.dim is None else first.dim, path)
        samples = list(itertools.chain.from_iterable(parts))
        return move_whole(containers.like_sequence(first.value, samples), device)
    containers.refuse_packed(first, path)
    by_rank = [containers.items_of(output) or {} for output in outputs]
    if isinstance(first, list | tuple):
        _check_same(path, "length", [len(items) for items in by_rank])
    else:
        _check_same(path, "keys", [set(items) for items in by_rank])
    joined = {
        key: gather_outputs(
            [items[key] for items in by_rank], device, dim, containers.path_to(path, first, key)
        )
        for key in by_rank[0]
    }
    return containers.rebuild(first, joined)


def _needs_joining(value: Any) -> bool:
    """Tuples and records are joined item by item. A list of plain values is one value."""
    if isinstance(value, list):
        return _is_tensor_like(value)
    return isinstance(value, Tensor) or containers.items_of(value) is not None


def _is_tensor_like(value: Any) -> bool:
    if isinstance(value, Tensor | Split | Whole):
        return True
    items = containers.items_of(value)
    return (
        containers.is_cache(value) if items is None else any(map(_is_tensor_like, items.values()))
    )


def _gather_plain(values: Sequence[Any], device: torch.device, dim: int, path: str) -> Any:
    """One value if the replicas agree, or else a list with each one's."""
    first = values[0]
    if containers.is_cache(first):
        layers = [list(map(_with_whole_scalars, value)) for value in values]
        return type(first)(gather_outputs(layers, device, dim, path))
    return first if all(_are_equal(first, value) for value in values[1:]) else list(values)


def _with_whole_scalars(layer: Any) -> Any:
    """A scalar in a cache is a setting, such as the length of a sliding window."""
    if type(layer) is not tuple:
        return layer
    return tuple(Whole(item) if getattr(item, "ndim", None) == 0 else item for item in layer)


def _are_equal(first: Any, second: Any) -> bool:
    try:
        return first is second or (first == second) is True
    except ValueError:  # a list of arrays
        return False


def _concatenate(tensors: Sequence[Tensor], device: torch.device, dim: int, path: str) -> Tensor:
    if all(tensor.dim() == 0 for tensor in tensors):
        tensors, dim = [tensor.unsqueeze(0) for tensor in tensors], 0
    try:
        return _C.gather(tensors, dim, device)
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"gpucomm.DataParallel: the replicas' {path} cannot be joined along dim {dim}. If its "
            f"batch is along another, return gpucomm.Split(tensor, dim). {error}"
        ) from None


def _type_name(value: Any) -> str:
    return "Tensor" if isinstance(value, Tensor) else type(value).__name__


def _check_same(path: str, what: str, values: list[Any]) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"gpucomm.DataParallel: {path} has {what} {values[0]} in replica 0 and {value} in "
                f"replica {rank}, but they must match. Return a list with one item for each "
                "sample as gpucomm.Split(items)"
            )
