"""What tracing needs to know of the ops that return new tensors: their shapes and gradients.

Sizes may be symbolic here, which the core's own checks and autograd nodes cannot take.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpucomm import _C  # noqa: F401 (defines the ops)

T = TypeVar("T")
Tensors = Sequence[Tensor]
Devices = Sequence[torch.device]
Sizes = Sequence[int]

ops = torch.ops.gpucomm


def in_rows(items: Sequence[T], width: int) -> list[list[T]]:
    return [list(items[start : start + width]) for start in range(0, len(items), width)]


def _like(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty_like(tensor, device=tensor.device if tensor.is_meta else device)


def _each_like(tensors: Tensors, devices: Devices) -> list[Tensor]:
    return [_like(tensor, device) for tensor, device in zip(tensors, devices, strict=False)]


def _devices(tensors: Tensors) -> list[torch.device]:
    return [tensor.device for tensor in tensors]


def _concatenation(tensors: Tensors, dim: int, size: int, device: torch.device) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = size
    formats = {torch._prims_common.suggest_memory_format(tensor) for tensor in tensors}
    return torch.empty(
        shape,
        dtype=tensors[0].dtype,
        device=tensors[0].device if tensors[0].is_meta else device,
        memory_format=formats.pop() if len(formats) == 1 else torch.contiguous_format,
    )


def _equal_split(tensor: Tensor, ranks: int) -> list[int]:
    rows = tensor.size(0)
    torch._check_value(
        rows % ranks == 0,
        lambda: (
            f"gpucomm: a tensor has {rows} rows, but must split equally among the {ranks} ranks"
        ),
    )
    return [rows // ranks] * ranks


def _check_sum(sizes: Sizes, name: str, rows: int) -> None:
    torch._check_value(
        sum(sizes) == rows, lambda: f"gpucomm: {name} is {sizes}, but must add up to {rows}"
    )


def _received(tensors: Tensors, split_sizes: Sizes | None) -> list[Sizes]:
    """Entry [j][i] is the number of rows that rank j gets from rank i."""
    if split_sizes is None:
        sent = [_equal_split(tensor, len(tensors)) for tensor in tensors]
    else:
        sent = in_rows(split_sizes, len(tensors))
        for rank, (sizes, tensor) in enumerate(zip(sent, tensors, strict=True)):
            _check_sum(sizes, f"split_sizes[{rank}]", tensor.size(0))
    return list(zip(*sent, strict=True))


# Results


def _results_of(name: str) -> Callable[[Callable[..., Any]], None]:
    register: Callable[..., None] = torch.library.register_fake(f"gpucomm::{name}")
    return register


@_results_of("broadcast")
def _(tensor: Tensor, devices: Devices) -> Tensors:
    return [_like(tensor, device) for device in devices]


@_results_of("scatter")
def _(tensor: Tensor, devices: Devices, chunk_sizes: Sizes | None, dim: int) -> Tensors:
    if chunk_sizes is None:
        return _each_like(tensor.chunk(len(devices), dim), devices)
    return _each_like(tensor.split_with_sizes(chunk_sizes, dim), devices)


@_results_of("gather")
def _(tensors: Tensors, dim: int, destination: torch.device) -> Tensor:
    return _concatenation(tensors, dim, sum(tensor.size(dim) for tensor in tensors), destination)


@_results_of("reduce_add")
def _(inputs: Tensors, destination: torch.device) -> Tensor:
    return _like(inputs[0], destination)


@_results_of("broadcast_coalesced")
def _(tensors: Tensors, devices: Devices, buffer_size: int) -> Tensors:
    return [_like(tensor, device) for device in devices for tensor in tensors]


@_results_of("reduce_add_coalesced")
def _(inputs: Tensors, ranks: int, destination: torch.device, buffer_size: int) -> Tensors:
    return [_like(tensor, destination) for tensor in inputs[: len(inputs) // ranks]]


@_results_of("all_reduce")
def _(tensors: Tensors, op: str) -> Tensors:
    return [_like(tensors[0], device) for device in _devices(tensors)]


@_results_of("all_gather_into_tensor")
def _(tensors: Tensors) -> Tensors:
    rows = sum(tensor.size(0) for tensor in tensors)
    return [_concatenation(tensors, 0, rows, device) for device in _devices(tensors)]


@_results_of("reduce_scatter")
def _(tensors: Tensors, op: str, chunk_sizes: Sizes | None) -> Tensors:
    sizes = _equal_split(tensors[0], len(tensors)) if chunk_sizes is None else chunk_sizes
    return _each_like(tensors[0].split_with_sizes(sizes), _devices(tensors))


@_results_of("all_to_all_single")
def _(tensors: Tensors, split_sizes: Sizes | None) -> Tensors:
    return [
        _concatenation(tensors, 0, sum(sizes), tensor.device)
        for sizes, tensor in zip(_received(tensors, split_sizes), tensors, strict=True)
    ]


# Gradients. Every op is linear in its first argument, so its gradient is another of the ops. Each
# function below takes an op's arguments, and returns the map from the results' gradients to that
# argument's. The map holds no tensor.

Transpose = Callable[[Any], Any]


def _gradient_of(name: str) -> Callable[[Callable[..., Transpose]], None]:
    def register(transpose: Callable[..., Transpose]) -> None:
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.transpose = transpose(ctx, output, *inputs)

        def backward(ctx: Any, gradients: Any) -> tuple[Any, ...]:
            # An empty list of sizes or devices counts as a list of tensors.
            rest: list[Any] = [[] if needs == [] else None for needs in ctx.needs_input_grad[1:]]
            return ctx.transpose(gradients), *rest

        torch.library.register_autograd(f"gpucomm::{name}", backward, setup_context=setup_context)

    return register


def _check_differentiable(op: str) -> None:
    if op not in ("sum", "mean"):
        raise ValueError(
            f"gpucomm: a tensor requires grad, but op {op!r} is not differentiable; "
            "detach the tensors, or call it under torch.no_grad()"
        )


@_gradient_of("broadcast")
def _(ctx: Any, results: Tensors, tensor: Tensor, devices: Devices) -> Transpose:
    return functools.partial(ops.reduce_add, destination=tensor.device)


@_gradient_of("scatter")
def _(
    ctx: Any, results: Tensors, tensor: Tensor, devices: Devices, sizes: Any, dim: int
) -> Transpose:
    return functools.partial(ops.gather, dim=dim, destination=tensor.device)


@_gradient_of("gather")
def _(ctx: Any, result: Tensor, tensors: Tensors, dim: int, destination: Any) -> Transpose:
    sizes = [tensor.size(dim) for tensor in tensors]
    return functools.partial(ops.scatter, devices=_devices(tensors), chunk_sizes=sizes, dim=dim)


@_gradient_of("reduce_add")
def _(ctx: Any, result: Tensor, inputs: Tensors, destination: Any) -> Transpose:
    return functools.partial(ops.broadcast, devices=_devices(inputs))


@_gradient_of("broadcast_coalesced")
def _(ctx: Any, results: Tensors, tensors: Tensors, devices: Devices, size: int) -> Transpose:
    needed = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*_where(results, [not flag for flag in needed]))
    ranks, source = len(devices), tensors[0].device
    return lambda gradients: _spread(
        ops.reduce_add_coalesced(_where(gradients, needed), ranks, source, size), needed
    )


@_gradient_of("reduce_add_coalesced")
def _(
    ctx: Any, sums: Tensors, inputs: Tensors, ranks: int, destination: Any, size: int
) -> Transpose:
    count = len(sums)
    needed = [any(term.requires_grad for term in inputs[i::count]) for i in range(count)]
    ctx.mark_non_differentiable(*_where(sums, [not flag for flag in needed]))
    sources = _devices(inputs[::count])
    return lambda gradients: _spread(
        ops.broadcast_coalesced(_where(gradients, needed), sources, size), needed * ranks
    )


def _where(tensors: Tensors, flags: list[bool]) -> list[Tensor]:
    """The flags repeat for each rank."""
    return [tensor for i, tensor in enumerate(tensors) if flags[i % len(flags)]]


def _spread(tensors: Tensors, flags: list[bool]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in flags]


@_gradient_of("all_reduce")
def _(ctx: Any, results: Tensors, tensors: Tensors, op: str) -> Transpose:
    _check_differentiable(op)
    return functools.partial(ops.all_reduce, op=op)


@_gradient_of("all_gather_into_tensor")
def _(ctx: Any, results: Tensors, tensors: Tensors) -> Transpose:
    sizes = [tensor.size(0) for tensor in tensors]
    return functools.partial(ops.reduce_scatter, op="sum", chunk_sizes=sizes)


@_gradient_of("reduce_scatter")
def _(ctx: Any, results: Tensors, tensors: Tensors, op: str, sizes: Any) -> Transpose:
    _check_differentiable(op)
    return lambda gradients: ops.all_gather_into_tensor(
        [gradient / len(gradients) for gradient in gradients] if op == "mean" else gradients
    )


@_gradient_of("all_to_all_single")
def _(ctx: Any, results: Tensors, tensors: Tensors, split_sizes: Sizes | None) -> Transpose:
    sizes = [size for row in _received(tensors, split_sizes) for size in row]
    return functools.partial(ops.all_to_all_single, split_sizes=sizes)
