"""A whole training step: a batch from the host, forward, backward and an SGD update."""

import collections
import math

import torch
from torch import Tensor, nn

import gpucomm
from gpucomm._arguments import CPU
from gpucomm._timing import Call
from gpucomm.cli.bench.case import Case, Trial

_LAYERS = 16
_ROWS_FOR_EACH_RANK = 8


class TrainingStep(Case):
    """`size` is that of the parameters of an MLP."""

    ops = ("sum",)
    has_root = False
    _copies_on_each_rank = 3  # parameters, gradients and a bucket

    @property
    def count(self) -> int:
        return _LAYERS * self._width**2

    @property
    def bus_factor(self) -> float:
        return 2  # a broadcast of the parameters, and a reduction of their gradients

    @property
    def baseline_name(self) -> str:
        return "the unwrapped model" if CPU in self.ranks else "torch.nn.DataParallel"

    def obstacle(self) -> str | None:
        if not self.dtype.is_floating_point:
            return f"-d is {self.dtype}, but {self.name} needs a floating-point type"
        return super().obstacle()

    def footprint(self) -> collections.Counter[torch.device]:
        # The first rank also has both rivals' models and their gradients.
        needed = collections.Counter({self.ranks[0]: 4 * self.size})
        for rank in self.ranks:
            needed[rank] += self._copies_on_each_rank * self.size
        return needed

    def out_of_place(self, seed: int) -> Trial:
        model, batch = self._prepare(seed)
        step = _training(self._wrap(model, batch), batch)
        return Trial(step, lambda _: self._count_wrong(model, seed))

    def baseline(self) -> Call:
        model, batch = self._prepare(0)
        if CPU in self.ranks:
            return _training(model, batch.to(self.ranks[0]))
        return _training(nn.DataParallel(model, self.ranks), batch)

    @property
    def _width(self) -> int:
        return max(math.isqrt(self.requested_size // self.dtype.itemsize // _LAYERS), 2)

    def _wrap(self, model: nn.Module, batch: Tensor) -> nn.Module:
        return gpucomm.DataParallel(model, self.ranks)

    def _prepare(self, seed: int) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(seed)
        width = self._width
        layers = [_Residual(width, self.ranks[0], self.dtype) for _ in range(_LAYERS)]
        batch = torch.randn(_ROWS_FOR_EACH_RANK * len(self.ranks), width, dtype=self.dtype)
        return nn.Sequential(*layers), batch

    def _count_wrong(self, model: nn.Module, seed: int) -> int:
        unwrapped, batch = self._prepare(seed)
        _training(unwrapped, batch.to(self.ranks[0]))()
        # Ranks round their own sums, and GPUs may multiply float32 with 10 bits of precision.
        tolerance = max(16 * torch.finfo(self.dtype).eps, 5e-3)
        wrong = 0
        for ours, due in zip(model.parameters(), unwrapped.parameters(), strict=True):
            assert due.grad is not None
            error = (due.grad if ours.grad is None else ours.grad - due.grad).abs()
            wrong += due.numel() - int((error <= tolerance * due.grad.abs().max()).count_nonzero())
        return wrong


class GraphedStep(TrainingStep):
    _copies_on_each_rank = 5

    def obstacle(self) -> str | None:
        if CPU in self.ranks:
            return f"a rank is on the CPU, but {self.name} needs GPUs"
        return super().obstacle()

    def _wrap(self, model: nn.Module, batch: Tensor) -> nn.Module:
        wrapper = gpucomm.DataParallel(model, self.ranks, graphs=True)
        # The second call captures. Other data there shows whether a replay reads its own.
        for _ in range(2):
            wrapper(-2 * batch).sum().backward()
        return wrapper


class _Residual(nn.Linear):
    """Keeps gradients from vanishing, as they would in a plain stack this deep."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(width, width, bias=False, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input).tanh(), alpha=1 / _LAYERS)


def _training(model: nn.Module, batch: Tensor) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean(0).sum().backward()
        optimizer.step()

    return step
