"""Each collective gives what the same work on the CPU gives, for any dtype, layout and shape."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DTYPES, assert_all_hold, dtypes, layouts, place, shapes, values

from gpucomm import all_gather_into_tensor, all_reduce, all_to_all_single, reduce_scatter

COMBINE = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def ops_for(dtype):
    if dtype.is_complex:
        return ["sum", "mean", "prod"]
    return [op for op in COMBINE if op != "mean" or dtype.is_floating_point]


def terms_for(op, shape, dtype, count):
    """Values whose reduction is exact, in any order."""
    if op == "mean":  # a whole mean, and each term's share of it
        return [values(shape, torch.bool).mul(count).to(dtype) for _ in range(count)]
    if op == "prod" and dtype.itemsize > 1:
        twos = [values(shape, torch.bool).add(1).to(dtype) for _ in range(count)]
        return [term * 1j if dtype.is_complex else term for term in twos]
    return [values(shape, dtype) for _ in range(count)]


def reduced(terms, op):
    dtype = terms[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64
    total = functools.reduce(COMBINE[op], [term.to(wide) for term in terms])
    return (total / len(terms) if op == "mean" else total).to(dtype)


def placed(tensors, ranks, data):
    return [place(*pair, data.draw(layouts)) for pair in zip(tensors, ranks, strict=True)]


def blanks(expected, ranks, data):
    return placed(map(torch.zeros_like, expected), ranks, data)


def row_counts(ranks):
    uneven = st.lists(st.integers(0, 3), min_size=len(ranks), max_size=len(ranks))
    return st.just([2] * len(ranks)) | uneven


row_shapes = shapes().map(lambda shape: shape[:3])


@given(data=st.data(), shape=shapes(), dtype=dtypes)
def test_all_reduce(ranks, data, shape, dtype):
    op = data.draw(st.sampled_from(ops_for(dtype)))
    terms = terms_for(op, shape, dtype, len(ranks))
    expected = [reduced(terms, op)] * len(ranks)
    inputs = placed(terms, ranks, data)
    assert_all_hold(all_reduce(inputs, op), expected, ranks)

    out = blanks(expected, ranks, data)
    assert list(map(id, all_reduce(inputs, op, out=out))) == list(map(id, out))
    assert_all_hold(out, expected, ranks)
    assert_all_hold(inputs, terms, ranks)

    all_reduce(inputs, op, out=inputs)
    assert_all_hold(inputs, expected, ranks)


@given(data=st.data(), row=row_shapes, dtype=dtypes)
def test_all_gather_into_tensor(ranks, data, row, dtype):
    sizes = data.draw(row_counts(ranks))
    whole = values((sum(sizes), *row), dtype)
    expected = [whole] * len(ranks)
    inputs = placed(whole.split(sizes), ranks, data)
    assert_all_hold(all_gather_into_tensor(inputs), expected, ranks)

    out = blanks(expected, ranks, data)
    all_gather_into_tensor(inputs, out=out)
    assert_all_hold(out, expected, ranks)

    out = blanks(expected, ranks, data)
    own = [out[rank].split(sizes)[rank].copy_(piece) for rank, piece in enumerate(inputs)]
    all_gather_into_tensor(own, out=out)
    assert_all_hold(out, expected, ranks)


@given(data=st.data(), row=row_shapes, dtype=dtypes)
def test_reduce_scatter(ranks, data, row, dtype):
    op = data.draw(st.sampled_from(ops_for(dtype)))
    sizes = data.draw(row_counts(ranks))
    terms = terms_for(op, (sum(sizes), *row), dtype, len(ranks))
    expected = reduced(terms, op).split(sizes)
    inputs = placed(terms, ranks, data)
    if len(set(sizes)) == 1:
        assert_all_hold(reduce_scatter(inputs, op), expected, ranks)

    out = blanks(expected, ranks, data)
    reduce_scatter(inputs, op, out=out)
    assert_all_hold(out, expected, ranks)
    assert_all_hold(inputs, terms, ranks)

    own = [tensor.split(sizes)[rank] for rank, tensor in enumerate(inputs)]
    reduce_scatter(inputs, op, out=own)
    assert_all_hold(own, expected, ranks)


def exchanged(tensors, splits):
    pieces = [tensor.split(sizes) for tensor, sizes in zip(tensors, splits, strict=True)]
    return [torch.cat(column) for column in zip(*pieces, strict=True)]


@given(data=st.data(), row=row_shapes, dtype=dtypes)
def test_all_to_all_single(ranks, data, row, dtype):
    splits = [data.draw(row_counts(ranks)) for _ in ranks]
    sent = [values((sum(sizes), *row), dtype) for sizes in splits]
    expected = exchanged(sent, splits)
    inputs = placed(sent, ranks, data)
    assert_all_hold(all_to_all_single(inputs, splits), expected, ranks)

    out = blanks(expected, ranks, data)
    all_to_all_single(inputs, splits, out=out)
    assert_all_hold(out, expected, ranks)

    sent = [values((len(ranks), *row), dtype) for _ in ranks]
    inputs = placed(sent, ranks, data)
    all_to_all_single(inputs, out=inputs)
    assert_all_hold(inputs, exchanged(sent, [1] * len(ranks)), ranks)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_takes_each_of_its_reductions(four_ranks, dtype):
    for op in ops_for(dtype):
        terms = terms_for(op, (4, 131), dtype, 4)
        inputs = [term.to(rank) for term, rank in zip(terms, four_ranks, strict=True)]
        assert_all_hold(all_reduce(inputs, op), [reduced(terms, op)] * 4, four_ranks)
        assert_all_hold(reduce_scatter(inputs, op), reduced(terms, op).chunk(4), four_ranks)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_unsigned_integers_keep_their_order(four_ranks, dtype):
    largest = torch.iinfo(dtype).max
    numbers = [3, largest, 1, largest // 2 + 1]
    inputs = [
        torch.tensor([number] * 70, dtype=dtype).to(rank)
        for number, rank in zip(numbers, four_ranks, strict=True)
    ]
    assert all_reduce(inputs, "max")[2].tolist() == [largest] * 70
    assert all_reduce(inputs, "min")[1].tolist() == [1] * 70


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_nan_on_any_rank_reaches_the_result(ranks, op, dtype):
    inputs = [torch.ones(len(ranks), 70, dtype=dtype, device=rank) for rank in ranks]
    for rank, tensor in enumerate(inputs):
        tensor[rank] = math.nan
    for result in (*all_reduce(inputs, op), *reduce_scatter(inputs, op)):
        assert result.isnan().all()


def test_a_mean_does_not_overflow_where_the_sum_would(ranks):
    inputs = [torch.full((len(ranks), 70), 49152, dtype=torch.float16, device=r) for r in ranks]
    for result in (*all_reduce(inputs, "mean"), *reduce_scatter(inputs, "mean")):
        assert result.cpu().unique().tolist() == [49152]


@pytest.mark.parametrize("op", ["mean", "max"])
def test_reductions_large_enough_to_be_shared_among_the_ranks(four_ranks, op):
    ranks = [*four_ranks[:2], four_ranks[0]] if op == "mean" else four_ranks[:3]
    terms = [torch.randint(99, ((4 << 20) + 1,)) * 3.0 for _ in ranks]
    inputs = [term.to(rank, copy=True) for term, rank in zip(terms, ranks, strict=True)]
    all_reduce(inputs, op, out=inputs)
    expected = reduced(terms, op)
    assert all(torch.allclose(result.cpu(), expected) for result in inputs)


def test_channels_last_is_kept(four_ranks):
    images = [place(values((8, 3, 4, 5)), rank, "channels_last") for rank in four_ranks]
    for call in (all_reduce, all_gather_into_tensor, reduce_scatter, all_to_all_single):
        assert all(x.is_contiguous(memory_format=torch.channels_last) for x in call(images))


def test_one_rank_gets_a_copy(four_ranks):
    tensor = torch.ones(3, device=four_ranks[0])
    for call in (all_reduce, all_gather_into_tensor, reduce_scatter, all_to_all_single):
        assert call([tensor])[0].add_(1).tolist() == [2] * 3


@pytest.mark.parametrize(
    ("spelling", "result"),
    [
        (" Max ", 4),
        ("avg", 3),
        ("PRODUCT", 8),
        (torch.distributed.ReduceOp.MIN, 2),
        (torch.distributed.ReduceOp(torch.distributed.ReduceOp.AVG), 3),
    ],
)
def test_spellings_of_a_reduction(spelling, result):
    assert all_reduce([torch.tensor(2.0), torch.tensor(4.0)], spelling)[1] == result
