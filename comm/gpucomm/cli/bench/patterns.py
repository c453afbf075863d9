"""Known data, which any device can make for itself.

Checking a result therefore needs no copy between GPUs, which is the very thing in doubt.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# A prime, so that data that lands at a wrong offset differs from what belongs there.
_PERIOD = 4093
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Span(NamedTuple):
    """Elements of one input, or of the reduction of all inputs if `source` is None."""

    source: int | None
    start: int
    length: int


class Patterns:
    """Small whole numbers, whose reduction is exact in every dtype and in any order."""

    def __init__(self, inputs: int, dtype: torch.dtype, op: str, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        draw = functools.partial(torch.randint, generator=generator, device="cpu")
        if op == "prod":
            # Three factors of 2 in each column, at ranks drawn anew for each.
            periods = torch.ones(inputs, _PERIOD, dtype=torch.int64, device="cpu")
            periods.scatter_(0, draw(inputs, (3, _PERIOD)), 2)
        else:
            largest = max(120 // inputs, 2) if op in ("sum", "mean") else 120
            periods = draw(1, largest + 1, (inputs, _PERIOD))
        self._periods = periods.to(dtype)
        self._reduced = functools.reduce(REDUCTIONS.get(op, torch.add), self._periods)
        self._tolerance = 0.0
        if op == "mean":  # NCCL scales each input, and so rounds each of them
            self._reduced = self._reduced / inputs
            self._tolerance = (inputs + 1) * torch.finfo(dtype).eps

    def make(self, span: Span, device: torch.device) -> Tensor:
        period = self._reduced if span.source is None else self._periods[span.source]
        period = period.roll(-span.start % _PERIOD)[: span.length].to(device)
        return period.repeat(-(-span.length // len(period)))[: span.length]

    def count_wrong(self, result: Tensor, spans: list[Span]) -> int:
        lengths = [span.length for span in spans]
        if result.shape != (sum(lengths),):
            return sum(lengths)
        wrong = 0
        for part, span in zip(result.split(lengths), spans, strict=True):
            expected = self.make(span, result.device)
            if self._tolerance:
                is_right = (part / expected).sub_(1).abs_() <= self._tolerance
            else:
                is_right = part == expected
            wrong += span.length - int(is_right.count_nonzero())
        return wrong
