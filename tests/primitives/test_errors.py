"""Bad input is named, nothing is written, and the next call works."""

import re

import pytest
import torch

from gpucomm import (
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    broadcast_coalesced,
    gather,
    reduce_add,
    reduce_add_coalesced,
    reduce_scatter,
    scatter,
)
from machine import IS_SIMULATED, cudasim, gpu, on_gpus

# Each call gets `x`, a tensor of shape (4, 2) on each of the ranks `r`.
BAD_CALLS = {
    "devices and out are both None": lambda x, r: broadcast(x[0]),
    "must be left out when out is given": lambda x, r: broadcast(x[0], r, out=x),
    "devices is empty": lambda x, r: broadcast(x[0], []),
    "devices is a str, but must be a list": lambda x, r: broadcast(x[0], "cpu"),
    "devices[1] is cuda:99, but this process sees": lambda x, r: broadcast(x[0], [r[0], 99]),
    "devices[0] is 256, but must be": lambda x, r: broadcast(x[0], [256]),
    "devices[0] is -1, but must be": lambda x, r: broadcast(x[0], [-1]),
    "devices[0] is True, but must be": lambda x, r: broadcast(x[0], [True]),
    "devices[0] is 'gpu0', but must be": lambda x, r: broadcast(x[0], ["gpu0"]),
    "devices[0] is mps, but only cpu and cuda": lambda x, r: broadcast(x[0], ["mps"]),
    "tensor is a list, but must be a tensor": lambda x, r: broadcast(x, r),
    "tensor has layout SparseCsr": lambda x, r: broadcast(torch.eye(2).to_sparse_csr(), r),
    "out[1] has shape [3, 2] and tensor has [4, 2]": lambda x, r: broadcast(
        x[0], out=[x[1], x[2][1:]]
    ),
    "out[1] has dtype torch.int32 and tensor has torch.float32": lambda x, r: broadcast(
        x[0], out=[x[1], x[2].view(torch.int32)]
    ),
    "out[0] is an expanded view": lambda x, r: broadcast(x[0], out=[x[1][:1].expand(4, 2)]),
    "out[1] overlaps out[0]": lambda x, r: broadcast(x[0], out=[x[1], x[1]]),
    "out[0] overlaps tensor": lambda x, r: broadcast(x[0][:3], out=[x[0][1:]]),
    "a call with out= is not differentiable": lambda x, r: broadcast(
        x[0].detach().requires_grad_(), out=x[1:]
    ),
    "chunk_sizes is [1, 1, 1, 2], but must add up to 4": lambda x, r: scatter(
        x[0], r, [1, 1, 1, 2]
    ),
    "but no entry may be negative": lambda x, r: scatter(x[0], r, [5, -1, 0, 0]),
    "one entry for each of the 4 devices": lambda x, r: scatter(x[0], r, [2, 2]),
    "chunk_sizes[0] is 1.5, but must be an integer": lambda x, r: scatter(x[0], r, [1.5] * 4),
    "but must fit in 64 bits": lambda x, r: scatter(x[0], r, dim=1 << 70),
    "dim is -3, but must be from -2 to 1": lambda x, r: scatter(x[0], r, dim=-3),
    "tensor is 0-dimensional": lambda x, r: scatter(x[0][0, 0], r),
    "streams has 1 entries": lambda x, r: scatter(x[0], r, streams=[None]),
    "streams[0] is 0, but must be a stream": lambda x, r: scatter(x[0], r, streams=[0] * 4),
    "have sizes [4, 4] along dim 0, but must add up": lambda x, r: scatter(x[0], out=x[1:3]),
    "tensors is empty": lambda x, r: gather([]),
    "tensors is a Tensor, but must be a list": lambda x, r: gather(x[0]),
    "tensors[1] is a NoneType": lambda x, r: gather([x[0], None]),
    "but they must match apart from dim 0": lambda x, r: gather([x[0], x[1][:, :1]]),
    "destination is cuda:99": lambda x, r: gather(x, destination=99),
    "destination is -2, but must be": lambda x, r: gather(x, destination=-2),
    "destination is None, but must be left out": lambda x, r: gather(x[:1], 0, None, out=x[1]),
    "must add up to the size of out, 4": lambda x, r: gather(x[:2], out=x[2]),
    "inputs[1] has shape [2] and inputs[0] has [4, 2]": lambda x, r: reduce_add([x[0], x[1][0]]),
    "inputs[0] has shape [4, 2] and out has [8]": lambda x, r: reduce_add(x[:2], out=x[2].view(8)),
    "which can be sent but not summed": lambda x, r: reduce_add([x[0].view(torch.bits8)]),
    "buffer_size is -1": lambda x, r: broadcast_coalesced(x[:1], r, -1),
    "inputs is empty": lambda x, r: reduce_add_coalesced([]),
    "inputs[1] has 2 tensors and inputs[0] has 1": lambda x, r: reduce_add_coalesced(
        [[x[0]], [x[1], x[1]]]
    ),
    "inputs[1][1] has shape [2]": lambda x, r: reduce_add_coalesced(
        [[x[0], x[0]], [x[1], x[1][0]]]
    ),
    "op is 'total', but must be one of sum, mean, prod, min, max": lambda x, r: all_reduce(
        x, "total"
    ),
    "op is 0, but must be a name": lambda x, r: all_reduce(x, 0),
    "torch.int32, but op 'mean' needs a floating": lambda x, r: all_reduce(
        [x[0].view(torch.int32)], "mean"
    ),
    "torch.complex64, but op 'min' needs a real": lambda x, r: reduce_scatter(
        [x[0].view(torch.complex64)], "min"
    ),
    "tensors[1] has shape [3, 2] and tensors[0] has [4, 2]": lambda x, r: all_reduce(
        [x[0], x[1][1:]]
    ),
    "out has 3 tensors, but must have one for each of the 4 ranks": lambda x, r: all_reduce(
        x, out=x[:3]
    ),
    "out[0] overlaps tensors[0]": lambda x, r: all_reduce([x[0][1:]], out=[x[0][:3]]),
    "out[0] overlaps tensors[1]": lambda x, r: all_reduce(
        [x[0][0], x[0][1]], out=[x[0][1], x[0][0]]
    ),
    "out[1] overlaps out[0] in": lambda x, r: all_reduce([x[0][:, 0]] * 2, out=[x[0][:, 1]] * 2),
    "a tensor requires grad, but a call with out=": lambda x, r: all_reduce(
        [x[0].detach().requires_grad_()], out=x[:1]
    ),
    "tensors[0] is 0-dimensional": lambda x, r: all_gather_into_tensor([x[0][0, 0]]),
    "must add up to the size of out[0], 4": lambda x, r: all_gather_into_tensor(x, out=x),
    "out[0] overlaps tensors[0] in": lambda x, r: all_gather_into_tensor(
        [tensor[1:2] for tensor in x], out=x
    ),
    "tensors[0] has 4 rows, but must split equally among the 3 ranks": lambda x, r: reduce_scatter(
        x[:3]
    ),
    "[2, 2, 2, 2] along dim 0, but must add up to the size of tensors[0], 4": lambda x, r: (
        reduce_scatter(x, out=[tensor[:2] for tensor in x])
    ),
    "out[1] overlaps tensors[1]": lambda x, r: reduce_scatter(x, out=[tensor[:1] for tensor in x]),
    "tensors[1] has 3 rows, but must split equally": lambda x, r: all_to_all_single(
        [x[0], x[1][1:]]
    ),
    "split_sizes has 1 lists": lambda x, r: all_to_all_single(x, [[1] * 4]),
    "split_sizes[0] is a int, but must be a list": lambda x, r: all_to_all_single(x, [1] * 4),
    "split_sizes[1] is [4], but must have one entry": lambda x, r: all_to_all_single(
        x[:2], [[2, 2], [4]]
    ),
    "split_sizes[1] is [1, 2], but must add up to 4": lambda x, r: all_to_all_single(
        x[:2], [[2, 2], [1, 2]]
    ),
    "split_sizes[0] is [5, -1], but no entry": lambda x, r: all_to_all_single(
        x[:2], [[5, -1], [2, 2]]
    ),
    "out[0] has 4 rows, but must have the 8 that": lambda x, r: all_to_all_single(
        x[:2], [[4, 0]] * 2, out=x[:2]
    ),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call(four_ranks, message):
    tensors = [torch.full((4, 2), float(i), device=rank) for i, rank in enumerate(four_ranks)]
    if IS_SIMULATED:
        assert cudasim.take_report().races == []
    with pytest.raises((TypeError, ValueError, IndexError), match=re.escape(message)):
        BAD_CALLS[message](tensors, four_ranks)
    if IS_SIMULATED:
        assert cudasim.take_report().device_calls == 0
    assert [tensor.unique().item() for tensor in map(torch.Tensor.cpu, tensors)] == [0, 1, 2, 3]
    assert reduce_add(tensors, four_ranks[0]).tolist() == [[6, 6]] * 4


@on_gpus(1)
def test_coalesced_tensors_must_share_a_device():
    with pytest.raises(ValueError, match=r"tensors\[1\] is on cpu and tensors\[0\] on cuda:0"):
        broadcast_coalesced([torch.ones(1, device=gpu(0)), torch.ones(1)], [0])


@on_gpus(1)
def test_a_stream_must_be_on_its_ranks_device():
    with pytest.raises(ValueError, match=r"streams\[0\] is on cuda:0, but must be on .* cpu"):
        scatter(torch.ones(2), ["cpu"], streams=[torch.cuda.Stream(0)])


@on_gpus(1)
def test_out_must_be_on_its_ranks_device():
    with pytest.raises(ValueError, match=r"out\[0\] is on cuda:0, but must be on .* cpu"):
        all_reduce([torch.ones(1)], out=[torch.ones(1, device=gpu(0))])


def test_an_overlap_between_storages_is_seen():
    memory = torch.arange(4.0).numpy()
    with pytest.raises(ValueError, match=r"out\[0\] overlaps tensors\[0\]"):
        all_reduce([torch.from_numpy(memory[:3])], out=[torch.from_numpy(memory[1:])])


def test_an_inference_tensor_is_not_written_outside_inference_mode():
    with torch.inference_mode():
        out = torch.zeros(2)
        reduce_add([torch.ones(2)], out=out)
    with pytest.raises(ValueError, match="out is an inference tensor"):
        reduce_add([torch.ones(2)] * 2, out=out)
    assert out.tolist() == [1, 1]
