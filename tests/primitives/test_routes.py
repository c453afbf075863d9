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

    @pytest.mark.parametrize(
        "call", [gpucomm.all_reduce, gpucomm.all_gather_into_tensor, gpucomm.reduce_scatter]
    )
    def test_a_collective_is_one_of_nccls(self, call):
        inputs = [torch.ones(8, 3, device=rank) for rank in gpus(4)]
        with cudasim.watch() as report:
            call(inputs)
        assert (report.nccl_collectives, report.device_calls, report.races) == (1, 4, [])

    def test_an_idle_rank_costs_no_further_communicator(self):
        inputs = [torch.ones(rows, device=rank) for rank, rows in enumerate([3, 3, 3, 0])]
        gpucomm.all_gather_into_tensor(inputs)
        with cudasim.watch() as report:
            gpucomm.all_to_all_single(inputs, [[1, 1, 1, 0]] * 3 + [[0] * 4])
        assert (report.nccl_inits, report.nccl_pairs, report.races) == (0, 6, [])

    @pytest.mark.parametrize(
        ("ranks", "piece", "sends"), [(8, 256, 7), (8, 1 << 19, 0), (4, 256, 0)]
    )
    @on_gpus(8)
    def test_a_scatter_chooses_by_size(self, ranks, piece, sends):
        gpucomm.all_reduce([torch.ones(1, device=rank) for rank in gpus(ranks)])
        source = torch.ones(ranks, piece, device=gpu(0))
        with cudasim.watch() as report:
            gpucomm.scatter(source, gpus(ranks))
        assert (report.nccl_pairs, report.races) == (sends, [])


@on_gpus(2)
@pytest.mark.simulator
def test_a_scatter_along_an_inner_dim_makes_no_extra_copy():
    x = torch.ones(4, 8, device=0)
    with cudasim.watch() as report:
        gpucomm.scatter(x, [0, 1], dim=1)
    assert report.kernels + report.copies <= (1 if torch.cuda.can_device_access_peer(0, 1) else 2)
