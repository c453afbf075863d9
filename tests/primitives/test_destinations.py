import numpy as np
import pytest
import torch
import torch.cuda.comm

import gpucomm
from machine import CPU, gpu, gpus, on_gpus

CALLS = {
    "gather": lambda module, inputs, **where: module.gather(inputs, **where),
    "reduce_add": lambda module, inputs, **where: module.reduce_add(inputs, **where),
    "reduce_add_coalesced": lambda module, inputs, **where: module.reduce_add_coalesced(
        [[tensor] for tensor in inputs], **where
    )[0],
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@on_gpus(4)
@each_call
@pytest.mark.parametrize(
    ("where", "ours", "compat"),
    [
        ({}, gpu(2), gpu(2)),
        ({"destination": None}, CPU, gpu(2)),
        ({"destination": -1}, gpu(2), CPU),
        ({"destination": 3}, gpu(3), gpu(3)),
        ({"destination": "cuda"}, gpu(2), gpu(2)),
        ({"destination": "cpu"}, CPU, CPU),
    ],
)
def test_meanings(call, where, ours, compat):
    inputs = [torch.ones(2, device=device) for device in gpus(2)]
    with torch.cuda.device(2):
        assert call(gpucomm, inputs, **where).device == ours
        assert call(gpucomm.compat, inputs, **where).device == compat
        assert torch.cuda.current_device() == 2


@each_call
@pytest.mark.parametrize("module", [gpucomm, gpucomm.compat])
def test_inputs_on_the_cpu_stay_there(call, module):
    assert call(module, [torch.ones(2)] * 2).device == CPU


@on_gpus(2)
@pytest.mark.parametrize(
    "spelling", [1, "1", "cuda:1", " CUDA: 1 ", "cuda:01", np.int64(1), torch.tensor(1), gpu(1)]
)
def test_spellings_of_a_gpu(spelling):
    assert gpucomm.broadcast(torch.ones(1), [spelling])[0].device == gpu(1)
    assert gpucomm.reduce_add([torch.ones(1)], spelling).device == gpu(1)


@pytest.mark.parametrize("spelling", ["CPU", " cpu ", "cpu:0", torch.device("cpu", 0)])
def test_spellings_of_the_cpu(spelling):
    assert gpucomm.broadcast(torch.ones(1), iter([spelling]))[0].device == CPU


@on_gpus(3)
def test_compat_agrees_with_pytorch():
    tensor = torch.arange(10.0, device=gpu(0)).view(5, 2)

    def program(comm):
        copies = comm.broadcast(tensor, [0, 1, 2])
        pieces = comm.scatter(tensor, [2, 1, 0])
        by_rank = comm.broadcast_coalesced([tensor, tensor[0]], [0, 1, 2])
        return [
            copies,
            pieces,
            by_rank,
            comm.gather(pieces),
            comm.gather(pieces, 0, "cpu"),
            comm.reduce_add(copies),
            comm.reduce_add(copies, 1),
            comm.reduce_add_coalesced(by_rank, 2),
        ]

    torch.testing.assert_close(program(gpucomm.compat), program(torch.cuda.comm))
