"""What checking a route costs a sound machine, and what it leaves alone."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpucomm
from machine import cudasim, gpu, on_gpus

pytestmark = [on_gpus(6), pytest.mark.simulator, pytest.mark.usefixtures("unchecked")]


def ones_on(*indices):
    return [torch.ones(4, device=gpu(index)) for index in indices]


def test_only_the_first_call_checks_and_only_its_own_gpus():
    inputs = ones_on(5, 2, 3)
    with cudasim.watch() as first:
        gpucomm.all_reduce(inputs)
    with cudasim.watch() as later:
        gpucomm.all_reduce(inputs[::-1])
        gpucomm.gather(inputs[:2], destination=2)
    assert (first.devices, first.nccl_inits, first.nccl_collectives) == ({2, 3, 5}, 1, 2)
    assert first.host_waits == 6 + 3  # one for each direction, and one for each rank of NCCL
    assert (later.host_waits, later.nccl_collectives) == (0, 1)
    assert first.races == later.races == []


def test_one_gpu_needs_no_check():
    with cudasim.watch() as report:
        gpucomm.all_reduce(ones_on(1, 1))
    assert report.host_waits == 0


def test_a_check_waits_for_none_of_the_callers_work():
    inputs, elsewhere = ones_on(0, 1), ones_on(2)[0]
    with cudasim.inject(cudasim.Fault.PEER_STALL, (2, 0)):
        inputs[0].copy_(elsewhere)
        totals = gpucomm.all_reduce(inputs)
        assert not torch.cuda.current_stream(0).query()
    assert totals[1].tolist() == [2] * 4


def test_a_check_is_hidden_from_the_callers_state():
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    inputs, state = ones_on(1, 2), torch.cuda.get_rng_state(1)
    with torch.cuda.device(4), Recording():
        gpucomm.explain_route([1, 2])
        assert torch.cuda.current_device() == 4
    assert seen == []
    assert torch.cuda.get_rng_state(1).equal(state)
    assert gpucomm.reduce_add(inputs, 1).tolist() == [2] * 4


def test_threads_that_come_together_share_one_check():
    inputs, barrier = ones_on(0, 1), threading.Barrier(4)

    def call():
        barrier.wait()
        gpucomm.all_reduce(inputs)

    threads = [threading.Thread(target=call) for _ in range(4)]
    with cudasim.watch() as report:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (report.nccl_inits, report.nccl_collectives, report.host_waits) == (1, 1 + 4, 2 + 2)


class TestCapture:
    @staticmethod
    def capturing(graph, device=0):
        return torch.cuda.graph(graph, stream=torch.cuda.Stream(device))

    @pytest.mark.parametrize("ranks", [(0, 1), (1, 2)])
    def test_an_unchecked_route_is_refused_and_the_capture_survives(self, ranks):
        inputs, counter, graph = ones_on(*ranks), ones_on(0)[0], torch.cuda.CUDAGraph()
        with self.capturing(graph):
            with pytest.raises(RuntimeError, match="once before the capture"):
                gpucomm.all_reduce(inputs, out=inputs)
            counter += 1
        graph.replay()
        assert counter[0] == 2
        assert gpucomm.all_reduce(inputs)[0][0] == 2

    def test_a_warm_up_through_nccl_allows_a_capture_through_copies(self):
        inputs, graph, other = ones_on(0, 1), torch.cuda.CUDAGraph(), torch.cuda.Stream(1)
        gpucomm.broadcast(gpucomm.reduce_add(inputs, 0), out=inputs)
        torch.cuda.synchronize(1)
        with self.capturing(graph):
            capturing = torch.cuda.current_stream(0)
            other.wait_stream(capturing)
            with torch.cuda.stream(other):
                gpucomm.broadcast(inputs[0], out=inputs[1:])
            capturing.wait_stream(other)
        inputs[0].fill_(7)
        graph.replay()
        torch.cuda.synchronize(0)
        assert inputs[1].tolist() == [7] * 4

    def test_a_relay_is_refused(self, monkeypatch):
        monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
        inputs = ones_on(0, 1)
        gpucomm.broadcast(inputs[0], out=inputs[1:])
        with self.capturing(torch.cuda.CUDAGraph()):
            inputs[0] += 1
            with pytest.raises(RuntimeError, match=r"cannot be captured.*NCCL_P2P_DISABLE=1"):
                gpucomm.broadcast(inputs[0], out=inputs[1:])

    def test_a_check_spares_another_threads_capture(self):
        counter, graph, routes = ones_on(0)[0], torch.cuda.CUDAGraph(), []
        thread = threading.Thread(target=lambda: routes.append(gpucomm.explain_route([1, 2])[0]))
        with self.capturing(graph):
            counter += 1
            thread.start()
            thread.join()
        graph.replay()
        assert (counter[0], routes) == (2, ["nccl"])


@pytest.mark.parametrize("setting", ["soon", "0", "-1", "nan", "5 minutes", "1,5"])
def test_a_bad_time_limit(monkeypatch, setting):
    monkeypatch.setenv("GPUCOMM_CHECK_TIMEOUT", setting)
    with pytest.raises(ValueError, match=f"GPUCOMM_CHECK_TIMEOUT is '{setting}', but must be"):
        gpucomm.all_reduce(ones_on(0, 1))


@pytest.mark.parametrize("setting", ["", " 20 ", "20s", "20.5 S", "1e30"])
def test_a_good_time_limit(monkeypatch, setting):
    monkeypatch.setenv("GPUCOMM_CHECK_TIMEOUT", setting)
    assert gpucomm.explain_route([0, 1])[0] == "nccl"
