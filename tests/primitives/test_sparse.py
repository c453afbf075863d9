import pytest
import torch
from samples import assert_all_hold, assert_holds, values

import gpucomm
from machine import CPU

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def sparse(shape=(8, 3), sparse_dims=2):
    return (values(shape) * (torch.rand(shape) < 0.4)).to_sparse(sparse_dims)


def test_broadcast(ranks):
    expected = sparse()
    source = expected.to(ranks[0])
    assert_all_hold(gpucomm.broadcast(source, ranks), [expected] * len(ranks), ranks)
    out = [sparse().to(rank) for rank in ranks]
    gpucomm.broadcast(source, out=out)
    assert_all_hold(out, [expected] * len(ranks), ranks)


@pytest.mark.parametrize(("sparse_dims", "dim"), [(2, 0), (2, 1), (1, 0), (1, -1)])
def test_scatter_and_gather(four_ranks, sparse_dims, dim):
    whole = sparse((8, 8), sparse_dims)
    pieces = gpucomm.scatter(whole, four_ranks, dim=dim)
    expected = [piece.to_sparse(sparse_dims) for piece in whole.to_dense().chunk(4, dim)]
    assert_all_hold(pieces, expected, four_ranks)
    assert_holds(gpucomm.gather(pieces, dim, None), whole, CPU)


def test_reduce_add(ranks):
    terms = [sparse() for _ in ranks]
    inputs = [term.to(rank) for term, rank in zip(terms, ranks, strict=True)]
    total = sum(term.to_dense() for term in terms)
    assert_holds(gpucomm.reduce_add(inputs, ranks[-1]), total.to_sparse(), ranks[-1])
    inputs[0] = terms[0].to_dense().to(ranks[0])
    assert_holds(gpucomm.reduce_add(inputs, None), total, CPU)


def test_terms_with_different_sparse_dims(four_ranks):
    terms = [sparse(sparse_dims=1), sparse(sparse_dims=2)]
    inputs = [term.to(rank) for term, rank in zip(terms, four_ranks, strict=False)]
    with pytest.raises(ValueError, match=r"inputs\[1\] has 2 sparse dim.* inputs\[0\] has 1"):
        gpucomm.reduce_add(inputs, None)
    with pytest.raises(ValueError, match=r"tensors\[1\] has 2 sparse dim.* tensors\[0\] has 1"):
        gpucomm.gather(inputs, 0, None)


def test_coalesced_calls_mix_sparse_and_dense(ranks):
    expected = [values((2,)), sparse(), values((3, 1))]
    by_rank = gpucomm.broadcast_coalesced([tensor.to(ranks[0]) for tensor in expected], ranks)
    for copies, rank in zip(by_rank, ranks, strict=True):
        assert_all_hold(copies, expected, [rank] * 3)
    totals = gpucomm.reduce_add_coalesced(by_rank, None)
    assert_all_hold(totals, [tensor * len(ranks) for tensor in expected], [CPU] * 3)


@pytest.mark.parametrize(
    "call",
    [
        gpucomm.all_reduce,
        lambda x, **out: gpucomm.all_reduce(x, "mean", **out),
        gpucomm.all_gather_into_tensor,
        gpucomm.reduce_scatter,
        gpucomm.all_to_all_single,
    ],
)
def test_collectives(four_ranks, call):
    terms = [sparse() for _ in four_ranks]
    expected = [result.to_sparse() for result in call([term.to_dense() for term in terms])]
    inputs = [term.to(rank) for term, rank in zip(terms, four_ranks, strict=True)]
    assert_all_hold(call(inputs), expected, four_ranks)
    out = [sparse(x.shape).to(rank) for x, rank in zip(expected, four_ranks, strict=True)]
    call(inputs, out=out)
    assert_all_hold(out, expected, four_ranks)


def test_only_sums_and_means():
    with pytest.raises(ValueError, match="op is 'max', but sparse tensors can only take sum"):
        gpucomm.all_reduce([sparse()] * 2, "max")
