"""DataParallel on models and inputs that nothing was tuned on."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gpucomm
from gpucomm.parallel.containers import tensors_in
from measure import HOST_TIME, IS_SIMULATED, median_ms, transfer_ms
from wide import Row

ROWS = 13


def stack(layers: int, width: int = 23) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def nested(depth: int) -> Any:
    if depth == 0:
        return torch.randn(ROWS, 23, device=0)
    return {"left": [nested(depth - 1), 1], "right": (nested(depth - 1),)}


class FirstOfNested(nn.Linear):
    def forward(self, input: Any) -> Tensor:
        return super().forward(next(tensors_in(input)))


def convolutions() -> tuple[nn.Module, Tensor]:
    layers = [
        layer for _ in range(9) for layer in (nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3))
    ]
    layout: dict[str, Any] = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    return nn.Sequential(*layers).to(**layout), torch.randn(ROWS, 3, 5, 5, device=0).to(**layout)


# A model, its input, and the batch dimension.
CASES: dict[str, Callable[[], tuple[nn.Module, Any, int]]] = {
    "one layer": lambda: (stack(1), nested(0), 0),
    "CPU input": lambda: (stack(11), nested(0).cpu(), 0),
    "dim=1": lambda: (stack(11), torch.randn(3, ROWS, 23, device=0), 1),
    "bfloat16 channels_last": lambda: (*convolutions(), 0),
    "inputs nested 5 deep": lambda: (FirstOfNested(23, 23), nested(5), 0),
}


def train(wrapper: nn.Module, batch: Any) -> None:
    wrapper.zero_grad()
    wrapper(batch).sum().backward()


@torch.no_grad()
def infer(wrapper: nn.Module, batch: Any) -> None:
    wrapper(batch)


def train_with_loss(wrapper: nn.Module, batch: Tensor) -> None:
    wrapper.zero_grad()
    if isinstance(wrapper, gpucomm.DataParallel):
        wrapper.loss(F.mse_loss, batch, target=batch).backward()
    else:
        F.mse_loss(wrapper(batch), batch).backward()


def train_in_four_parts(wrapper: nn.Module, batch: Tensor) -> None:
    wrapper.zero_grad()
    with getattr(wrapper, "accumulate", contextlib.nullcontext)():
        for _ in range(4):
            wrapper(batch).sum().backward()


def _rivals(
    action: Callable[..., None], case: tuple[nn.Module, Any, int], ranks: list[int], **options: Any
) -> tuple[Callable[[], None], Callable[[], None]]:
    model, batch, dim = case
    theirs = nn.DataParallel(copy.deepcopy(model).cuda(), ranks, dim=dim)
    ours = gpucomm.DataParallel(copy.deepcopy(model).cuda(), ranks, dim=dim, **options)
    return functools.partial(action, theirs, batch), functools.partial(action, ours, batch)


def rows(ranks: list[int]) -> Iterator[Row]:
    def timed(name: str, action: Callable[..., None], case: Any, **options: Any) -> Row:
        peer, own = median_ms(_rivals(action, case, ranks, **options), 30, wait=True)
        return Row(
            f"DataParallel {action.__name__}, {name}, {len(ranks)} ranks", peer, own, HOST_TIME
        )

    for name, build in CASES.items():
        for action in (train, infer):
            yield timed(name, action, build())
            yield timed(f"{name}, graphs", action, build(), graphs=True)
    for variant in (train_with_loss, train_in_four_parts):
        yield timed("11 layers", variant, (stack(11), nested(0), 0))
    # Within one process PyTorch can only normalise each replica's rows alone, which is less work.
    model, batch = convolutions()
    apart, _ = _rivals(train, (model, batch, 0), ranks)
    _, together = _rivals(train, (gpucomm.SyncBatchNorm.convert(model), batch, 0), ranks)
    peer, own = median_ms([apart, together], 30, wait=True)
    yield Row(f"SyncBatchNorm beside BatchNorm, {len(ranks)} ranks", peer, own, HOST_TIME)
    huge = nn.Linear(5003, 5003, bias=False), torch.randn(ROWS, 5003, device=0), 0
    peer, own = transfer_ms(_rivals(train, huge, ranks))
    label = "modelled" if IS_SIMULATED else "measured"
    yield Row(f"DataParallel train, one parameter of 95 MiB, {len(ranks)} ranks", peer, own, label)
