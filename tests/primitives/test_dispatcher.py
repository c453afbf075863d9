"""The calls are ordinary ops to the rest of PyTorch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpucomm


def call_everything(ranks):
    tensor = torch.ones(4, device=ranks[0])
    copies = gpucomm.broadcast(tensor, ranks)
    by_rank = gpucomm.broadcast_coalesced([tensor], ranks)
    return [
        gpucomm.gather(gpucomm.scatter(tensor, ranks), 0, None).tolist(),
        gpucomm.reduce_add(copies, None).tolist(),
        gpucomm.reduce_add_coalesced(by_rank, None)[0].tolist(),
    ]


OPS = {
    "gpucomm::broadcast_",
    "gpucomm::scatter_",
    "gpucomm::gather_",
    "gpucomm::reduce_add_",
    "gpucomm::broadcast_coalesced",
    "gpucomm::reduce_add_coalesced",
}


def test_torch_dispatch_sees_every_call(four_ranks):
    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.name())
            return op(*args, **(kwargs or {}))

    with Spy():
        assert call_everything(four_ranks) == [[1] * 4, [4] * 4, [4] * 4]
    assert seen >= OPS


def test_the_profiler_sees_every_call():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_everything(["cpu"] * 4)
    assert {event.name for event in profile.events()} >= OPS


def test_an_op_called_directly_checks_its_arguments():
    with pytest.raises(ValueError, match=r"out\[0\] has shape \[3\]"):
        torch.ops.gpucomm.broadcast_(torch.ones(2), [torch.ones(3)])
    with pytest.raises(RuntimeError, match="not differentiable"):
        torch.ops.gpucomm.broadcast_(torch.ones(2, requires_grad=True), [torch.ones(2)])


def test_autocast_changes_no_dtype(four_ranks):
    halves = [torch.ones(2, dtype=torch.float16, device=rank) for rank in four_ranks]
    with torch.autocast(four_ranks[0].type, torch.bfloat16):
        by_rank = gpucomm.broadcast_coalesced([halves[0]] * 2, four_ranks)
        results = [*by_rank[1], gpucomm.gather(halves), *gpucomm.reduce_add_coalesced(by_rank)]
    assert {result.dtype for result in results} == {torch.float16}
