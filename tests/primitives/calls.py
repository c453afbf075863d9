"""All ten functions in one form: one tensor for each rank goes in, and a list of results comes out.

The tensors are alike, and the number of ranks divides their rows.
"""

import pytest

import gpucomm


def _coalesced_copies(x, ranks):
    return [copy for own in gpucomm.broadcast_coalesced([x[0], x[0].sum()], ranks) for copy in own]


def _uneven_exchange(x, ranks):
    """Each rank sends one row to the first rank, the rest to the last, and none to the others."""
    sizes = [1, *[0] * (len(ranks) - 2), x[0].size(0) - 1]
    return gpucomm.all_to_all_single(x, [sizes] * len(ranks))


CALLS = {
    "broadcast": lambda x, ranks: gpucomm.broadcast(x[0], ranks),
    "scatter": lambda x, ranks: gpucomm.scatter(x[0], ranks[::-1], dim=-1),
    "gather": lambda x, ranks: [gpucomm.gather(x, 1, ranks[-1])],
    "gather_to_cpu": lambda x, ranks: [gpucomm.gather(x, 0, None)],
    "reduce_add": lambda x, ranks: [gpucomm.reduce_add(x, ranks[-1])],
    "broadcast_coalesced": _coalesced_copies,
    "reduce_add_coalesced": lambda x, ranks: gpucomm.reduce_add_coalesced(
        [[tensor, tensor.sum()] for tensor in x], ranks[0]
    ),
    "all_reduce": lambda x, ranks: gpucomm.all_reduce(x),
    "all_reduce_mean": lambda x, ranks: gpucomm.all_reduce(x, "mean"),
    "all_gather_into_tensor": lambda x, ranks: gpucomm.all_gather_into_tensor(x),
    "all_gather_uneven": lambda x, ranks: gpucomm.all_gather_into_tensor([x[0][:0], *x[1:]]),
    "reduce_scatter": lambda x, ranks: gpucomm.reduce_scatter(x),
    "reduce_scatter_mean": lambda x, ranks: gpucomm.reduce_scatter(x, "mean"),
    "all_to_all_single": lambda x, ranks: gpucomm.all_to_all_single(x),
    "all_to_all_uneven": _uneven_exchange,
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def call_all(x, ranks):
    return [result for call in CALLS.values() for result in call(x, ranks)]


def call_all_with_out(x):
    """Every form that takes `out=`. It overwrites `x`."""
    rows = x[0].size(0) // len(x)
    pieces = [tensor.new_empty(rows, *tensor.shape[1:]) for tensor in x]
    gpucomm.scatter(x[0], out=pieces)
    gpucomm.gather(pieces[::-1], out=x[1])
    gpucomm.broadcast(x[1], out=x[2:])
    gpucomm.reduce_add(x, out=x[0])
    gpucomm.all_to_all_single(x, out=x)
    gpucomm.reduce_scatter(x, "max", out=pieces)
    gpucomm.all_gather_into_tensor(pieces, out=x)
    gpucomm.all_reduce(x, out=x)
    return pieces
