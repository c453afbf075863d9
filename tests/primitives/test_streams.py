"""The stream contract. The race check in conftest.py is half of each test."""

import threading

import pytest
import torch

import gpucomm
from machine import CPU, cudasim, gpu, gpus, on_gpus

SIZE = 3 << 15  # floats; past the size below which an upload takes a short cut

# Each gets one tensor of ones for each rank, and gives results and the value that they hold.
CALLS = {
    "broadcast": lambda x, ranks: (gpucomm.broadcast(x[0], ranks[1:]), 1),
    "scatter": lambda x, ranks: (gpucomm.scatter(x[0], ranks[1:]), 1),
    "gather": lambda x, ranks: ([gpucomm.gather(x, 0, ranks[-1])], 1),
    "reduce_add": lambda x, ranks: ([gpucomm.reduce_add(x, ranks[-1])], len(ranks)),
    "broadcast_coalesced": lambda x, ranks: (gpucomm.broadcast_coalesced(x[:1], ranks[1:])[-1], 1),
    "reduce_add_coalesced": lambda x, ranks: (
        gpucomm.reduce_add_coalesced([[tensor] for tensor in x], ranks[0]),
        len(ranks),
    ),
    "all_reduce": lambda x, ranks: (gpucomm.all_reduce(x), len(ranks)),
    "all_reduce_max": lambda x, ranks: (gpucomm.all_reduce(x, "max"), 1),
    "all_gather_into_tensor": lambda x, ranks: (gpucomm.all_gather_into_tensor(x), 1),
    "reduce_scatter": lambda x, ranks: (gpucomm.reduce_scatter(x, "mean"), 1),
    "all_to_all_single": lambda x, ranks: (gpucomm.all_to_all_single(x), 1),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def slowly_made_ones(device):
    """On a real GPU, the values arrive well after the call returns."""
    if device != CPU and cudasim is None:
        with torch.cuda.device(device):
            torch.cuda._sleep(20_000_000)
    return torch.ones(SIZE, device=device)


def assert_all_equal(results, value):
    doubled = [result * 2 for result in results]  # queued before any host wait can hide a race
    assert [tensor.cpu().unique().tolist() for tensor in doubled] == [[2 * value]] * len(results)


@each_call
def test_inputs_may_be_overwritten_at_once(ranks, call):
    inputs = [slowly_made_ones(rank) for rank in ranks]
    results, value = call(inputs, ranks)
    copies = [r.clone() if torch._C._is_alias_of(r, inputs[0]) else r for r in results]
    for tensor in inputs:
        tensor.fill_(-1)
    assert_all_equal(copies, value)


@each_call
@pytest.mark.parametrize(
    "ranks", [pytest.param([gpu(0)] * 2, marks=on_gpus(1)), pytest.param(gpus(4), marks=on_gpus(4))]
)
def test_inputs_from_another_stream_may_be_freed_at_once(ranks, call):
    makers = [torch.cuda.Stream(rank) for rank in ranks]
    inputs = []
    for rank, maker in zip(ranks, makers, strict=True):
        with torch.cuda.stream(maker):
            inputs.append(slowly_made_ones(rank))
        torch.cuda.current_stream(rank).wait_stream(maker)
    results, value = call(inputs, ranks)
    del inputs
    for rank, maker in zip(ranks, makers, strict=True):
        with torch.cuda.stream(maker):
            torch.full((SIZE,), -1.0, device=rank)  # would take the freed memory
    assert_all_equal(results, value)


@on_gpus(1)
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [4, 4 * SIZE])
def test_cpu_tensors_are_done_with_on_return(pinned, size):
    ranks = [gpu(i % torch.cuda.device_count()) for i in range(4)]
    source = torch.ones(size, pin_memory=pinned)
    results = [*gpucomm.scatter(source, ranks), *gpucomm.broadcast(source, ranks)]
    source.fill_(-1)
    gpucomm.gather(results[:4], out=source)
    assert source.unique().tolist() == [1]
    assert_all_equal(results, 1)
    assert not gpucomm.gather(results, 0, None).is_pinned()


@on_gpus(1)
@pytest.mark.parametrize("source", [CPU, gpu(0)], ids=str)
def test_scatter_onto_given_streams(source):
    ranks = [gpu(i % torch.cuda.device_count()) for i in (0, 1, 1, 2)]
    streams = [torch.cuda.Stream(rank) for rank in ranks]
    pieces = gpucomm.scatter(slowly_made_ones(source), ranks, streams=streams)
    assert all(torch.cuda.current_stream(rank) == torch.cuda.default_stream(rank) for rank in ranks)
    doubled = []
    for piece, stream in zip(pieces, streams, strict=True):
        with torch.cuda.stream(stream):
            doubled.append(piece * 2)
    for result, stream in zip(doubled, streams, strict=True):
        stream.synchronize()
        assert result.cpu().unique().tolist() == [2]


@on_gpus(4)
@pytest.mark.simulator
@each_call
def test_calls_between_gpus_never_wait_on_the_host(call):
    inputs = [torch.ones(SIZE, device=rank) for rank in gpus(4)]
    call(inputs, gpus(4))
    with cudasim.watch() as report:
        call(inputs, gpus(4))
    assert (report.host_waits, report.races) == (0, [])


@on_gpus(1)
def test_collectives_on_one_gpu_can_be_captured():
    inputs, graph = [torch.ones(2, device=gpu(0)) for _ in range(2)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pieces = gpucomm.reduce_scatter(gpucomm.all_to_all_single(gpucomm.all_reduce(inputs)))
        wholes = gpucomm.all_gather_into_tensor(pieces)
    inputs[0].fill_(5)
    graph.replay()
    assert wholes[1].tolist() == [12, 12]


@on_gpus(1)
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("size", [4, SIZE])
def test_a_call_with_the_cpu_is_refused_during_a_capture(pinned, size):
    """A replay of the small pinned upload would read a buffer that has been freed."""
    on_cpu, on_gpu = torch.ones(size, pin_memory=pinned), torch.zeros(size, device=gpu(0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in CALLS.values():
            with pytest.raises(RuntimeError, match="the CPU and a GPU cannot be captured"):
                call([on_cpu, on_gpu], [CPU, gpu(0)])
        with pytest.raises(RuntimeError, match="the CPU and a GPU cannot be captured"):
            gpucomm.gather([on_gpu], out=on_cpu)
        assert gpucomm.reduce_add([on_cpu, on_cpu])[0] == 2
        on_gpu += 1
    graph.replay()
    assert on_gpu[0] == 1


def test_many_small_tensors_are_packed_on_the_current_streams(four_ranks):
    by_rank = [[torch.full((2, 2), float(i), device=r) for i in range(200)] for r in four_ranks]
    totals = gpucomm.reduce_add_coalesced(by_rank, four_ranks[0])
    assert torch.stack(totals)[:, 1, 1].tolist() == list(range(0, 800, 4))


def test_threads_may_call_at_once(four_ranks):
    totals = {}

    def work(number):
        ranks = four_ranks[number % 2 :][:: 1 if number < 2 else -1]
        for _ in range(20):
            copies = gpucomm.broadcast(torch.full((9,), number, device=ranks[0]), ranks)
            totals[number] = gpucomm.reduce_add(copies, ranks[-1])[0].item()

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {0: 0, 1: 3, 2: 8, 3: 9}
