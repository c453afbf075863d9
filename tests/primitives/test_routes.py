"""Which transport a call takes, and how much it sends."""

import pytest
import torch

import gpucomm
from machine import cudasim, gpu, gpus, on_gpus, run_python


@pytest.mark.parametrize(
    ("devices", "transport"),
    [
        (["cpu", "cpu"], "host"),
        pytest.param([0, "cpu"], "host", marks=on_gpus(1)),
        pytest.param([0, 0], "peer", marks=on_gpus(1)),
        pytest.param([0, 1, 0], "peer", marks=on_gpus(2)),
        pytest.param([1, 0], "nccl", marks=on_gpus(2)),
    ],
)
def test_route(devices, transport):
    assert gpucomm.explain_route(devices)[0] == transport


@on_gpus(2)
def test_blocking_launches_avoid_nccl():
    program = """
        inputs = [torch.ones(1, device=i) for i in (0, 1)]
        print(gpucomm.reduce_add(inputs, 0).item(), *gpucomm.explain_route([0, 1]))
    """
    assert run_python(program, CUDA_LAUNCH_BLOCKING="1").startswith("2.0 peer CUDA_LAUNCH_BLOCKING")


@on_gpus(4)
@pytest.mark.simulator
class TestCounts:
    def test_any_order_of_the_same_gpus_shares_a_communicator(self):
        inputs = [torch.ones(3, device=rank) for rank in gpus(4)]
        gpucomm.reduce_add(inputs, 0)
        with cudasim.watch() as report:
            gpucomm.reduce_add(inputs[::-1], 2)
        assert (report.nccl_inits, report.nccl_collectives, report.event_calls) == (0, 1, 0)
        assert report.races == []

    @pytest.mark.parametrize(("buffer_size", "buckets"), [(1 << 20, 2), (25 * 256, 5), (0, 101)])
    def test_one_collective_for_each_bucket(self, buffer_size, buckets):
        tensors = [torch.ones(64, device=gpu(0)) for _ in range(100)]
        tensors.insert(50, tensors[0].long())
        with cudasim.watch() as report:
            by_rank = gpucomm.broadcast_coalesced(tensors, gpus(4), buffer_size)
            gpucomm.reduce_add_coalesced(by_rank, 0, buffer_size)
        assert (report.nccl_collectives, report.races) == (2 * buckets, [])

    def test_a_broadcast_from_the_cpu_is_uploaded_once(self):
        tensor = torch.ones(1 << 18)
        gpucomm.reduce_add(gpucomm.broadcast(tensor, gpus(4)), 0)
        with cudasim.watch() as report:
            gpucomm.reduce_add(gpucomm.broadcast(tensor, gpus(4)), None)
        assert report.races == []
        if torch.cuda.can_device_access_peer(0, 1):
            assert report.bytes_from_host == report.bytes_to_host == tensor.nbytes
