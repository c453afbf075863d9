"""`gpucomm.distributed.gather`, and the collectives beside gloo's, in three processes."""

import pytest
import torch
import torch.distributed as dist
from processes import failures_of, needs_one_run_only, serve

import gpucomm
from gpucomm.distributed import gather
from machine import CPU, IS_SIMULATED, gpu, on_gpus, run_python

RANKS = range(3)


def assert_gathers(rank, tensors, dst=0, group=None, members=RANKS):
    results = gather(tensors[rank], dst, group)
    expected = [tensors[member] for member in members] if rank == dst else []
    assert [(x.dtype, x.shape, x.tolist()) for x in results] == [
        (x.dtype, x.shape, x.tolist()) for x in expected
    ]
    assert all(result.device == tensors[rank].device for result in results)


def first_dimensions_may_differ(rank):
    for dst, rows in enumerate([(2, 2, 2), (3, 0, 1), (5, 1, 0)]):
        assert_gathers(rank, [torch.rand(count, 2, 3) for count in rows], dst)


def scalars_and_empty_tensors(rank):
    assert_gathers(rank, [torch.rand(()) for _ in RANKS])
    assert_gathers(rank, [torch.rand(0, 2) for _ in RANKS])
    assert_gathers(rank, [torch.rand(rows, 0) for rows in RANKS], dst=1)


def any_dtype(rank):
    for dtype in (torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex128):
        assert_gathers(rank, [torch.randint(3, (rows + 1, 3)).to(dtype) for rows in RANKS])


def any_layout(rank):
    assert_gathers(
        rank, [torch.rand(2, 4).T, torch.rand(5, 4)[1:, ::2], torch.rand(2).expand(3, 2)]
    )
    numbers = torch.rand(3, dtype=torch.complex64)
    assert_gathers(rank, [numbers.conj(), numbers[::3], numbers[1:]], dst=2)
    assert_gathers(rank, [numbers.conj().imag[:1]] * 3)


def subgroups(rank):
    group = dist.new_group([1, 2])
    assert_gathers(rank, [torch.rand(rows + 1) for rows in RANKS], 2, group, members=[1, 2])
    if rank > 0:
        with pytest.raises(ValueError, match=r"dst is 0, but must be one of .* \[1, 2\]"):
            gather(torch.ones(1), 0, group)


def every_rank_hears_of_one_ranks_mistake(rank):
    good = torch.ones(2, 3)
    for message, (tensor, dst) in {
        "dtype is torch.int32 on rank 1 and torch.float32 on rank 0": (good.int(), 0),
        r"shape is \[\*, 2\] on rank 1 and \[\*, 3\] on rank 0": (good.T, 0),
        r"shape is \[\] on rank 1": (good.sum(), 0),
        "dst is 1 on rank 1 and 0 on rank 0": (good, 1),
        "on rank 1, dst is 3, but must be": (good, 3),
        "on rank 1, dst is '0', but must be an integer": (good, "0"),
        "on rank 1, tensor is a NoneType": (None, 0),
        "on rank 1, tensor is on meta": (good.to("meta"), 0),
        "on rank 1, tensor is sparse": (good.to_sparse(), 0),
        "on rank 1, tensor requires grad": (good.clone().requires_grad_(), 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            gather(*((tensor, dst) if rank == 1 else (good, 0)))
    with torch.no_grad():
        assert_gathers(rank, [good.requires_grad_()] * 3)


def collectives_agree_with_gloo(rank):
    ops = dist.ReduceOp
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        tensors = [torch.randint(1, 6, (6, 50)).to(dtype) for _ in RANKS]
        own = tensors[rank]
        for op in (ops.SUM, ops.PRODUCT, ops.MIN, ops.MAX):
            total, piece = own.clone(), own[:2].clone()
            dist.all_reduce(total, op)
            assert torch.equal(gpucomm.all_reduce(tensors, op)[rank], total)
            dist.reduce_scatter(piece, list(own.clone().chunk(3)), op)
            assert torch.equal(gpucomm.reduce_scatter(tensors, op)[rank], piece)
        if dtype.is_floating_point:
            dist.all_reduce(total := own.clone())
            torch.testing.assert_close(gpucomm.all_reduce(tensors, "mean")[rank], total / 3)

        dist.all_gather(list((whole := own.new_empty(18, 50)).chunk(3)), own)
        assert torch.equal(gpucomm.all_gather_into_tensor(tensors)[rank], whole)
        for splits in ([[2] * 3] * 3, [[0, 6, 0], [1, 2, 3], [0, 5, 1]]):
            incoming = [sizes[rank] for sizes in splits]
            received = own.new_empty(sum(incoming), 50)
            dist.all_to_all_single(received, own, incoming, splits[rank])
            assert torch.equal(gpucomm.all_to_all_single(tensors, splits)[rank], received)


def tensors_on_gpus(rank):
    """A group with no CPU backend, as NCCL's is, must keep everything on the GPU."""
    own = gpu(rank % torch.cuda.device_count())
    torch.cuda.set_device(own)
    for group in (None, dist.new_group(backend="cuda:gloo")):
        for device in (own, CPU if rank == 1 else own):
            tensors = [torch.rand(2, rows).to(device).T for rows in RANKS]
            assert_gathers(rank, tensors, 1, group)
        with pytest.raises(ValueError, match=r"dtype is torch\.float64 on rank 2"):
            gather(tensors[1].double() if rank == 2 else tensors[1], 0, group)


ON_THE_CPU = [
    first_dimensions_may_differ,
    scalars_and_empty_tensors,
    any_dtype,
    any_layout,
    subgroups,
    every_rank_hears_of_one_ranks_mistake,
    collectives_agree_with_gloo,
]
NAMES = [check.__name__ for check in ON_THE_CPU]


@pytest.fixture(scope="module")
def failures():
    return failures_of(__file__, len(RANKS), NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_on_every_rank(failures, name):
    assert not failures[name], "\n".join(failures[name])


@on_gpus(1)
@needs_one_run_only
def test_tensors_on_gpus():
    assert failures_of(__file__, len(RANKS), ["tensors_on_gpus"]) == {"tensors_on_gpus": []}


@on_gpus(1)
@pytest.mark.skipif(IS_SIMULATED, reason="the simulator has no NCCL process groups")
def test_on_nccl():
    program = """
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        print(gpucomm.distributed.gather(torch.arange(4, device=0)[::2])[0].tolist())
        dist.destroy_process_group()
    """
    assert run_python(program, NCCL_SOCKET_IFNAME="lo").endswith("[0, 2]")


def test_with_no_process_group():
    tensor = torch.ones(2)
    assert list(map(id, gather(tensor))) == [id(tensor)]


if __name__ == "__main__":
    serve(globals())
