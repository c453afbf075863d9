"""A model beside its wrapped copy, to check that both give the same numbers."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import gpucomm
from gpucomm.parallel.containers import tensors_in
from gpucomm.parallel.markers import without_markers

WIDTH = 4


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def batch(rows, device="cpu"):
    return torch.randn(rows, WIDTH).to(device)


class Calls(nn.Module):
    """Two layers, `a` and `b`, and a forward that the test supplies as `function(self, ...)`."""

    def __init__(self, function):
        super().__init__()
        self.a = nn.Linear(WIDTH, WIDTH)
        self.b = nn.Linear(WIDTH, WIDTH)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def wrap(function, ranks, **options):
    return gpucomm.DataParallel(Calls(function).to(ranks[0]), ranks, **options)


def loss_of(output):
    """Weighs every element differently, so that a misplaced row shows in the gradients."""
    return sum(
        (tensor.flatten() * torch.linspace(-1, 2, tensor.numel(), device=tensor.device)).sum()
        for tensor in tensors_in(output)
        if tensor.requires_grad
    )


def gradients_of(model):
    return {name: param.grad for name, param in model.named_parameters()}


class Twins:
    """`model` may be a function that builds one, for models that deepcopy gets wrong."""

    def __init__(self, model, ranks, **options):
        copies = []
        for _ in range(2):
            torch.manual_seed(0)
            copies.append(copy.deepcopy(model) if isinstance(model, nn.Module) else model())
        self.plain, self.inner = (each.to(ranks[0]) for each in copies)
        self.wrapped = gpucomm.DataParallel(self.inner, ranks, **options)
        self.device = ranks[0]

    def change(self, action):
        for model in (self.plain, self.inner):
            torch.manual_seed(1)
            action(model)

    def check_step(self, *args, **kwargs):
        """One forward and backward on both, by default on an uneven batch."""
        args = args or (() if kwargs else (batch(7, self.device),))
        expected = self.plain(*without_markers(args), **without_markers(kwargs))
        expected, output = without_markers(expected), self.wrapped(*args, **kwargs)
        assert_close(list(tensors_in(output)), list(tensors_in(expected)), rtol=1e-4, atol=1e-5)
        loss_of(expected).backward()
        loss_of(output).backward()
        self.check_state()
        return output

    def check_program(self, program):
        """`program(call, model)` returns the same for both, and leaves the same state."""
        results = []
        for call, model in ((self.wrapped, self.inner), (self.plain, self.plain)):
            torch.manual_seed(2)
            results.append(program(call, model))
        assert_close(*results, rtol=1e-4, atol=1e-5)
        self.check_state()

    def check_state(self):
        assert_close(gradients_of(self.inner), gradients_of(self.plain), rtol=1e-4, atol=1e-5)
        assert_close(self.inner.state_dict(), self.plain.state_dict(), rtol=1e-4, atol=1e-5)


def warmed(model, ranks, replays, *args):
    """Twins whose wrapper has captured its graphs."""
    twins = Twins(model, ranks, graphs=True)
    for _ in range(3):
        twins.check_step(*args)
    assert replays
    replays.clear()
    return twins
