"""Each primitive gives what the same work on the CPU gives, for any dtype, layout and shape."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import (
    DTYPES,
    assert_all_hold,
    assert_holds,
    dtypes,
    layouts,
    place,
    shapes,
    total_of,
    values,
)

import gpucomm
from machine import CPU


def blank(expected, device, layout):
    return place(torch.zeros_like(expected), device, layout)


def ends(ranks):
    return st.sampled_from([*ranks, CPU])


@given(data=st.data(), shape=shapes(), dtype=dtypes, layout=layouts)
def test_broadcast(ranks, data, shape, dtype, layout):
    expected = values(shape, dtype)
    source = place(expected, data.draw(ends(ranks)), layout)
    assert_all_hold(gpucomm.broadcast(source, ranks), [expected] * len(ranks), ranks)

    out = [blank(expected, rank, data.draw(layouts)) for rank in ranks]
    returned = gpucomm.broadcast(source, out=out)
    assert list(map(id, returned)) == list(map(id, out))
    assert_all_hold(out, [expected] * len(ranks), ranks)


@given(data=st.data(), shape=shapes(min_dims=1), dtype=dtypes, layout=layouts)
def test_scatter(ranks, data, shape, dtype, layout):
    whole = values(shape, dtype)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    source = place(whole, data.draw(ends(ranks)), layout)
    assert_all_hold(gpucomm.scatter(source, ranks, dim=dim), whole.chunk(len(ranks), dim), ranks)

    cuts = sorted(data.draw(st.integers(0, shape[dim])) for _ in ranks[1:])
    expected = whole.tensor_split(cuts, dim)
    sizes = [piece.size(dim) for piece in expected]
    assert_all_hold(gpucomm.scatter(source, ranks, sizes, dim), expected, ranks)

    out = [blank(*pair, data.draw(layouts)) for pair in zip(expected, ranks, strict=True)]
    gpucomm.scatter(source, dim=dim, out=out)
    assert_all_hold(out, expected, ranks)


@given(data=st.data(), shape=shapes(min_dims=1), dtype=dtypes)
def test_gather(ranks, data, shape, dtype):
    whole = values(shape, dtype)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    cuts = sorted(data.draw(st.integers(0, shape[dim])) for _ in ranks[1:])
    pieces = [
        place(piece, rank, data.draw(layouts))
        for piece, rank in zip(whole.tensor_split(cuts, dim), ranks, strict=True)
    ]
    destination = data.draw(ends(ranks))
    assert_holds(gpucomm.gather(pieces, dim, destination), whole, destination)

    out = blank(whole, destination, data.draw(layouts))
    assert gpucomm.gather(pieces, dim, out=out) is out
    assert_holds(out, whole, destination)


@given(data=st.data(), shape=shapes(), dtype=dtypes)
def test_reduce_add(ranks, data, shape, dtype):
    terms = [values(shape, dtype) for _ in ranks]
    inputs = [place(*pair, data.draw(layouts)) for pair in zip(terms, ranks, strict=True)]
    destination = data.draw(ends(ranks))
    assert_holds(gpucomm.reduce_add(inputs, destination), total_of(terms), destination)

    out = blank(terms[0], destination, data.draw(layouts))
    assert gpucomm.reduce_add(inputs, out=out) is out
    assert_holds(out, total_of(terms), destination)
    assert_all_hold(inputs, terms, ranks)

    rank = data.draw(st.integers(0, len(ranks) - 1))
    gpucomm.reduce_add(inputs, out=inputs[rank])
    assert_holds(inputs[rank], total_of(terms), ranks[rank])


kinds = st.lists(st.tuples(shapes(), dtypes, layouts), max_size=6)
buffer_sizes = st.sampled_from([1 << 20, 0, 100])


@given(data=st.data(), kinds=kinds, buffer_size=buffer_sizes)
def test_broadcast_coalesced(ranks, data, kinds, buffer_size):
    expected = [values(shape, dtype) for shape, dtype, _ in kinds]
    source = data.draw(ends(ranks))
    tensors = [place(value, source, kind[2]) for value, kind in zip(expected, kinds, strict=True)]
    by_rank = gpucomm.broadcast_coalesced(tensors, ranks, buffer_size)
    for copies, rank in zip(by_rank, ranks, strict=True):
        assert_all_hold(copies, expected, [rank] * len(kinds))


@given(data=st.data(), kinds=kinds, buffer_size=buffer_sizes)
def test_reduce_add_coalesced(ranks, data, kinds, buffer_size):
    terms = [[values(shape, dtype) for shape, dtype, _ in kinds] for _ in ranks]
    inputs = [
        [place(term, rank, data.draw(layouts)) for term in own]
        for own, rank in zip(terms, ranks, strict=True)
    ]
    destination = data.draw(ends(ranks))
    assert_all_hold(
        gpucomm.reduce_add_coalesced(inputs, destination, buffer_size),
        [total_of(column) for column in zip(*terms, strict=True)],
        [destination] * len(kinds),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_survives_every_call(four_ranks, dtype):
    ranks, whole = four_ranks, values((8, 37), dtype)
    pieces = gpucomm.scatter(whole, ranks)
    assert_holds(gpucomm.gather(pieces, 0, ranks[1]), whole, ranks[1])
    assert_holds(gpucomm.reduce_add(pieces, ranks[0]), total_of(whole.chunk(4)), ranks[0])
    assert_all_hold(gpucomm.broadcast(pieces[2], ranks), [whole[4:6]] * 4, ranks)


def test_expanded_inputs(ranks):
    row = values((1, 5))
    whole = row.expand(2 * len(ranks), 5)
    inputs = [row.to(rank).expand(whole.shape) for rank in ranks]
    assert_all_hold(gpucomm.broadcast(inputs[0], ranks), [whole] * len(ranks), ranks)
    assert_all_hold(gpucomm.scatter(inputs[0], ranks), whole.chunk(len(ranks)), ranks)
    assert_holds(gpucomm.gather(inputs, 1, None), whole.repeat(1, len(ranks)), CPU)
    assert_holds(gpucomm.reduce_add(inputs, ranks[-1]), whole * len(ranks), ranks[-1])


def test_inference_tensors_may_be_sent_outside_inference_mode(four_ranks):
    with torch.inference_mode():
        tensor = torch.ones(4, device=four_ranks[0])
    results = [*gpucomm.broadcast(tensor, four_ranks), *gpucomm.scatter(tensor, four_ranks)]
    assert gpucomm.gather(results, 0, None).tolist() == [1] * 20


def test_negative_views(four_ranks):
    ranks, whole = four_ranks, values((4, 3), torch.complex64)
    inputs = [whole.to(rank).conj().imag for rank in ranks]
    assert inputs[0].is_neg()
    assert_all_hold(gpucomm.broadcast(inputs[0], ranks), [-whole.imag] * 4, ranks)
    assert_holds(gpucomm.reduce_add(inputs, None), -4 * whole.imag, CPU)


def test_channels_last_is_kept(ranks):
    images = place(values((len(ranks) * 2, 3, 4, 5)), ranks[0], "channels_last")
    pieces = gpucomm.scatter(images, ranks)
    results = [
        *pieces,
        *gpucomm.broadcast(images, ranks),
        *gpucomm.broadcast_coalesced([images], ranks)[-1],
        gpucomm.gather(pieces, 0, None),
        gpucomm.reduce_add(pieces, ranks[0]),
    ]
    assert all(result.is_contiguous(memory_format=torch.channels_last) for result in results)


def test_integers_wrap_and_booleans_stay_canonical(four_ranks):
    ranks = four_ranks
    large = [torch.tensor([30000], dtype=torch.int16, device=rank) for rank in ranks]
    assert gpucomm.reduce_add(large, ranks[0]).item() == 120000 - 2 * 65536
    true = [torch.ones(40, dtype=torch.bool, device=rank) for rank in ranks]
    assert gpucomm.reduce_add(true, ranks[0]).view(torch.uint8).tolist() == [1] * 40


def test_cpu_sums_of_half_precision_are_rounded_once():
    terms = [torch.full((70,), value, dtype=torch.bfloat16) for value in (256, 1, 1, 1, 1)]
    assert gpucomm.reduce_add(terms).tolist() == [260] * 70


def test_one_tensor_as_every_term_and_out(four_ranks):
    tensor = torch.ones(50, device=four_ranks[0])
    gpucomm.reduce_add([tensor] * 4, out=tensor)
    assert tensor.tolist() == [4] * 50


def test_out_that_is_a_strided_view_of_an_input(four_ranks):
    memory = torch.arange(9.0, device=four_ranks[0])
    gpucomm.reduce_add([memory[:4], memory[:4].to(four_ranks[1])], out=memory[2::2])
    assert memory[2::2].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("layout", ["contiguous", "reversed_dims"])
def test_host_transfers_of_many_pieces(four_ranks, layout):
    whole = place(torch.rand(4, 3, 500_001), CPU, layout)
    pieces = gpucomm.scatter(whole, four_ranks)
    assert torch.equal(gpucomm.gather(pieces, 0, None), whole)
    assert torch.equal(gpucomm.broadcast(whole, four_ranks)[-1].cpu(), whole)


def test_results_do_not_alias_each_other(ranks):
    tensors = [torch.zeros(3, device=ranks[0]) for _ in range(2)]
    results = [
        *gpucomm.broadcast(tensors[0].clone(), ranks),
        *(copy for own in gpucomm.broadcast_coalesced(tensors, ranks) for copy in own),
        gpucomm.gather(tensors[:1], 0, ranks[0]),
        gpucomm.reduce_add(tensors[:1], ranks[0]),
        *gpucomm.reduce_add_coalesced([tensors[:1]], ranks[0]),
    ]
    for result in results:
        result.add_(1)
    assert [result.tolist() for result in results] == [[1] * 3] * len(results)
