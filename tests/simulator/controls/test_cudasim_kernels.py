"""CPU kernels standing in for CUDA kernels."""

import copy
import threading

import cudasim
import pytest
import torch
from torch import nn
from torch.testing import assert_close


def test_mixing_devices_is_an_error():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_each_device_has_its_own_random_stream():
    torch.manual_seed(1)
    first = torch.rand(4, device=0).tolist()
    assert torch.rand(4, device=0).tolist() != first
    assert torch.rand(4, device=1).tolist() == first


def test_batch_norm_writes_its_running_statistics():
    norm, x = nn.BatchNorm1d(4).cuda(), torch.ones(2, 4, device=0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm(x)
    assert not norm.running_mean.any()
    with cudasim.watch() as report:
        graph.replay()
        with torch.cuda.stream(torch.cuda.Stream()):
            norm.running_mean + 1
    assert report.races


@pytest.mark.parametrize("layer", [nn.GRU(4, 4), nn.LSTM(4, 4), nn.RMSNorm(4)], ids=str)
def test_fused_layers_match_the_cpu(layer):
    x, results = torch.randn(3, 2, 4), []
    for module, batch in ((layer, x), (copy.deepcopy(layer).cuda(), x.cuda())):
        gradients = torch.autograd.grad(module(batch)[0].sum(), list(module.parameters()))
        with torch.inference_mode():
            results.append((module(batch)[0], gradients))
    assert_close(*results, check_device=False)


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_widens_half_under_autocast(softmax):
    host = torch.randn(3, 4).half().requires_grad_()
    x = host.detach().cuda().requires_grad_()
    with torch.autocast("cuda"):
        result = softmax(x, 1)
    expected = softmax(host.float(), 1)
    (result[0, 0].cpu() + expected[0, 0]).backward()
    assert_close((result, x.grad), (expected, host.grad), check_device=False)


def test_foreach_spans_devices():
    targets = [torch.zeros(2, device=device) for device in range(2)]
    torch._foreach_copy_(targets, [torch.ones(2, device=2), torch.ones(2)])
    assert [x.tolist() for x in torch._foreach_add(targets, 1)] == [[2, 2]] * 2


def test_device_draws_leave_the_host_generator_to_other_threads():
    expected = torch.rand(2000, generator=torch.Generator().manual_seed(0)).tolist()
    torch.manual_seed(0)
    drawn = []
    thread = threading.Thread(target=lambda: drawn.extend(torch.rand(()).item() for _ in expected))
    thread.start()
    while thread.is_alive():
        nn.functional.dropout(torch.rand(100_000, device=0))
    assert drawn == expected


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.index_put_((x.long(),), torch.ones(4)),
        lambda x: torch.tensor(1.0).add_(x[0]),
    ],
)
def test_operands_that_cuda_refuses_are_refused(misuse):
    with pytest.raises(RuntimeError, match=r"same device|single memory location"):
        misuse(torch.ones(4, device=0))


def test_a_copy_compiled_at_run_time_raises():
    with pytest.raises(NotImplementedError):
        torch.ones(4, dtype=torch.cfloat, device=0)._neg_view().to(1)
