"""What `graphs=True` cannot capture runs eagerly, and the warning says why."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Calls, Twins, batch, mlp, warmed

import gpucomm
from machine import with_torchscript

pytestmark = pytest.mark.filterwarnings("error:gpucomm.DataParallel runs without graphs")


def counting(self, x):
    self.calls = vars(self).get("calls", 0) + 1
    return self.a(x) * self.calls


UNCAPTURABLE = {
    r"test_graph_fallbacks\.py:\d+ .*item\(\)": lambda self, x: self.a(x) * (x.sum().item() < 1e9),
    "random numbers on the CPU": lambda self, x: self.a(x) * random.random() ** 0,
    "recomputes": lambda self, x: checkpoint(self.a, x, use_reentrant=False),
    "holds a set": lambda self, x: (self.a(x), {1}),
    "no parameter or argument": lambda self, x: self.a(x.detach().requires_grad_()),
    "changes Python state, in module.calls": counting,
    "in module.generator": lambda self, x: self.a(x) * self.generator.random() ** 0,
    "waits for a gradient": lambda self, x: (y := self.a(x), y.register_hook(torch.clone))[0],
}


@pytest.mark.parametrize("cause", UNCAPTURABLE)
def test_a_model_that_cannot_be_captured_runs_eagerly(gpu_ranks, cause, replays):
    model = Calls(UNCAPTURABLE[cause])
    model.calls, model.generator = 0, random.Random(0)
    twins = Twins(model, gpu_ranks, graphs=True)
    with pytest.warns(UserWarning, match=cause) as caught:  # noqa: PT031
        for rows in (7, 8) * 3:
            twins.check_step(batch(rows, gpu_ranks[0]))
    assert (len(caught), replays) == (1, [])
    assert torch.rand(4, device=gpu_ranks[0]).max() < 1
    warmed(mlp(), gpu_ranks, replays)


def test_a_hook_that_collects_features_keeps_running(gpu_ranks):
    model, features = gpucomm.DataParallel(mlp().to(gpu_ranks[0]), gpu_ranks, graphs=True), []
    model.module[0].register_forward_hook(lambda _, __, output: features.append(output))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(5):
            features.clear()
            model(batch(8, gpu_ranks[0]))
            assert len(features) == 4


def test_sync_batch_norm_is_captured_only_in_evaluation(gpu_ranks, replays):
    twins = Twins(nn.Sequential(mlp(), gpucomm.SyncBatchNorm(WIDTH)), gpu_ranks, graphs=True)
    with pytest.warns(UserWarning, match="SyncBatchNorm"):
        [twins.check_step() for _ in range(2)]
    twins.change(lambda model: model.eval())
    [twins.check_step() for _ in range(2)]
    assert len(replays) == 8


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "cause", [pytest.param("TorchScript", marks=with_torchscript), "a gradient"]
)
def test_torchscript_and_backward_hooks_run_eagerly(gpu_ranks, cause):
    hooked, seen = mlp(), []
    hooked[2].register_full_backward_hook(lambda *_: seen.append(1))
    model = torch.jit.script(mlp()) if cause == "TorchScript" else hooked
    wrapper = gpucomm.DataParallel(model.to(gpu_ranks[0]), gpu_ranks, graphs=True)
    with pytest.warns(UserWarning, match=cause):  # noqa: PT031
        for _ in range(3):
            seen.clear()
            wrapper(batch(8, gpu_ranks[0])).sum().backward()
    assert len(seen) == (4 if model is hooked else 0)
