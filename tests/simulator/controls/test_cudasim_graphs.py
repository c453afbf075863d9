"""Capturing and replaying graphs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import cudasim
import pytest
import torch
from torch.testing import assert_close

native = ctypes.CDLL(None)


def test_a_graph_runs_on_replay_and_not_on_capture():
    x = torch.zeros(4, device="cuda:1")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(1), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = x.add_(1) * 10
    assert x.tolist() == [0] * 4
    with cudasim.watch() as report:
        graph.replay()
        graph.replay()
    assert (y.tolist(), report.graph_launches, report.races) == ([20] * 4, 2, [])


def test_a_skipped_replay_is_counted_and_does_nothing():
    x, graph = torch.zeros(4, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    with cudasim.replays_skipped(), cudasim.watch() as report:
        graph.replay()
    graph.replay()
    assert (x.tolist(), report.graph_launches) == ([1] * 4, 1)


@pytest.mark.parametrize("wait", [False, True])
def test_branches_of_a_graph_need_waits(wait):
    x, side, graph = torch.zeros(4, device=0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        x.add_(1)
        if wait:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x + 1
        torch.cuda.current_stream().wait_stream(side)
    with cudasim.watch() as report:
        graph.replay()
        graph.replay()
    assert bool(report.races) != wait


def test_external_events_order_a_replay():
    x, side, graph = torch.zeros(4, device=0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    filled, added = torch.cuda.Event(external=True), torch.cuda.Event(external=True)
    filled.record()
    with torch.cuda.graph(graph):
        filled.wait()
        x.add_(1)
        added.record()
    with cudasim.watch() as report:
        with torch.cuda.stream(side):
            x.fill_(1)
            filled.record()
        graph.replay()
        with torch.cuda.stream(side):
            added.wait()
            assert x.tolist() == [2] * 4
    assert not report.races


def test_a_graph_keeps_host_scalars_as_captured():
    x, scale, graph = torch.ones(2, device=0).long(), torch.tensor(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * scale * 0.5
    scale.fill_(6)
    graph.replay()
    assert_close(y.cpu(), torch.ones(2))


def test_counting_resumes_after_a_replay_raises():
    index, graph = torch.zeros(1, dtype=torch.long, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        index[index]
    index.fill_(9)
    with pytest.raises(IndexError):
        graph.replay()
    with cudasim.watch() as report:
        index + 1
    assert report.kernels == 1


def wait_for_uncaptured_work(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        x + 1
    torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x[x > 0],
        lambda x: x[0].item(),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().query(),
        lambda x: torch.cuda.current_stream().record_event().query(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
        wait_for_uncaptured_work,
    ],
)
def test_waits_that_break_capture(misuse):
    x = torch.ones(4, device=0)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x + 1  # so that the capture finds cached memory
        torch.cuda.synchronize()
        native.cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), 2)
        with pytest.raises(RuntimeError, match="captur"):
            misuse(x + 1)
    assert not ends_well(stream)


def ends_well(stream):
    native.cudaStreamEndCapture(
        ctypes.c_void_p(stream.cuda_stream), ctypes.byref(ctypes.c_void_p())
    )
    return not native.cudaGetLastError()


@pytest.mark.parametrize(("mode", "survives"), [(0, False), (1, True)], ids=["global", "local"])
def test_another_thread_spoils_only_a_global_capture(mode, survives):
    stream, event = torch.cuda.Stream(), torch.cuda.Event()
    event.record()
    native.cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), mode)
    with ThreadPoolExecutor() as pool:
        pool.submit(native.cudaEventQuery, ctypes.c_void_p(event.cuda_event))
    assert ends_well(stream) == survives


@pytest.mark.parametrize("join", [False, True])
def test_a_capture_must_join_its_branches(join):
    x, origin, side = torch.ones(4, device=0), torch.cuda.Stream(), torch.cuda.Stream()
    handle = ctypes.c_void_p(origin.cuda_stream)
    native.cudaStreamBeginCapture(handle, 0)
    side.wait_stream(origin)
    with torch.cuda.stream(side):
        x.add_(1)
    if join:
        origin.wait_stream(side)
    assert ends_well(origin) == join
