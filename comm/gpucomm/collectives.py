"""Collectives: one tensor from each rank goes in, and one on each rank's device comes out.

docs/api.md has the rules that all calls share.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_compiling

from gpucomm import _C, _traced
from gpucomm._arguments import as_ints, as_list, as_reduction, as_tensors


def all_reduce(
    tensors: Iterable[Tensor], op: str = "sum", *, out: Iterable[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Give every rank the "sum", "mean", "prod", "min" or "max" of `tensors`.

    `out[i]` may be `tensors[i]`. Only the sum and the mean are differentiable.
    """
    core = _traced if is_compiling() else _C
    tensors, op = as_tensors(tensors, "tensors"), as_reduction(op)
    if out is None:
        return tuple(core.all_reduce(tensors, op))
    out = as_tensors(out, "out")
    core.all_reduce_out(tensors, out, op)
    return tuple(out)


def all_gather_into_tensor(
    tensors: Iterable[Tensor], *, out: Iterable[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Give every rank the concatenation of `tensors` along dim 0, in which their sizes may differ.

    `tensors[i]` may be its own rows of `out[i]`.
    """
    core = _traced if is_compiling() else _C
    tensors = as_tensors(tensors, "tensors")
    if out is None:
        return tuple(core.all_gather_into_tensor(tensors))
    out = as_tensors(out, "out")
    core.all_gather_into_tensor_out(tensors, out)
    return tuple(out)


def reduce_scatter(
    tensors: Iterable[Tensor], op: str = "sum", *, out: Iterable[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Reduce `tensors` as `all_reduce` does, split along dim 0, and give piece i to rank i.

    The pieces are equal, or have the sizes of `out`. `out[i]` may be its own rows of `tensors[i]`.
    """
    core = _traced if is_compiling() else _C
    tensors, op = as_tensors(tensors, "tensors"), as_reduction(op)
    if out is None:
        return tuple(core.reduce_scatter(tensors, op))
    out = as_tensors(out, "out")
    core.reduce_scatter_out(tensors, out, op)
    return tuple(out)


def all_to_all_single(
    tensors: Iterable[Tensor],
    split_sizes: Iterable[Iterable[int]] | None = None,
    *,
    out: Iterable[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Split each tensor along dim 0, and give rank j the concatenation of every rank's piece j.

    Rank i sends `split_sizes[i][j]` rows to rank j, or equally many to all if that is left out.
    `out[i]` may be `tensors[i]`.
    """
    core = _traced if is_compiling() else _C
    tensors = as_tensors(tensors, "tensors")
    splits = None if split_sizes is None else as_list(split_sizes, "split_sizes", as_ints)
    if out is None:
        return tuple(core.all_to_all_single(tensors, splits))
    out = as_tensors(out, "out")
    core.all_to_all_single_out(tensors, out, splits)
    return tuple(out)
