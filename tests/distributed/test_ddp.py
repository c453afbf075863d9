"""DistributedDataParallel around DataParallel, in two processes, equals one unwrapped model."""

import contextlib
import copy
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import LOOPBACK, failures_of, needs_one_run_only, serve
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gpucomm
from machine import CPU, IS_SIMULATED, gpu, on_gpus


class Experts(nn.Module):
    """The first column chooses each row's expert, so a replica or process may leave one out."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 2) for _ in range(4))
        self.register_buffer("shift", torch.rand(8))

    def forward(self, x):
        hidden = self.trunk(x).tanh() + self.shift
        choices = x[:, 0].long().tolist()
        return torch.stack([self.experts[i](row) for i, row in zip(choices, hidden, strict=True)])


def train_beside_one_model(rank, devices, choices, accumulate=1, **options):
    whole = Experts().double().to(devices[0])
    model = copy.deepcopy(whole)
    if rank == 1:  # DDP starts every process from the first one's state
        model.trunk.reset_parameters()
    wrapped = DistributedDataParallel(gpucomm.DataParallel(model, devices), **options)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (whole, model)]
    torch.manual_seed(1)
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.zero_grad()
        for remaining in reversed(range(accumulate)):
            batch = torch.rand(len(choices), 4, dtype=torch.float64)
            batch[:, 0] = torch.tensor(choices)
            whole(batch.to(devices[0])).square().mean().backward()
            with wrapped.no_sync() if remaining else contextlib.nullcontext():
                wrapped(batch.chunk(2)[rank]).square().mean().backward()
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


ALL_USED = [0, 1, 2, 3, 0] * 2
# Expert 1 is used by one replica of the first process, 2 by the second process, and 3 by none.
SOME_UNUSED = [0, 0, 0, 1, 2, 0, 2, 2]
SETTINGS = {
    "defaults": {"choices": ALL_USED},
    "no_sync": {"choices": ALL_USED, "accumulate": 3},
    "unused": {"choices": SOME_UNUSED, "find_unused_parameters": True},
    "unused_no_sync": {"choices": SOME_UNUSED, "find_unused_parameters": True, "accumulate": 2},
    "bucket_views": {"choices": ALL_USED, "gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
    "static_graph": {"choices": ALL_USED, "static_graph": True},
}


def check(where, setting, rank):
    count = torch.cuda.device_count()
    devices = [CPU if where == "cpu" else gpu((2 * rank + i) % count) for i in range(2)]
    train_beside_one_model(rank, devices, **SETTINGS[setting])


@functools.cache
def failures_on(where):
    return failures_of(__file__, 2, [f"{where} {setting}" for setting in SETTINGS])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpus", marks=on_gpus(1))])
@needs_one_run_only
def test_training(where, setting):
    failures = failures_on(where)[f"{where} {setting}"]
    assert not failures, "\n".join(failures)


@pytest.mark.skipif(IS_SIMULATED, reason="simulated GPUs cannot be hidden")
def test_the_example_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "distributed_training.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    result = subprocess.run(
        [
            *torchrun,
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            example,
        ],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0, result.stderr
    accuracy = re.search(r"accuracy on 1001 points: ([\d.]+)%", result.stdout)
    assert float(accuracy[1]) >= 95


if __name__ == "__main__":
    serve({name: functools.partial(check, *name.split()) for name in sys.argv[4:]})
