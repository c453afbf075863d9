"""One row of the benchmark, before it is run."""

import abc
import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from gpucomm._timing import Call


class Trial(NamedTuple):
    call: Call
    count_wrong: Callable[[Any], int]
    """Takes the result of the first call, and counts its wrong elements."""


@dataclass(frozen=True)
class Case(abc.ABC):
    name: str
    ranks: tuple[torch.device, ...]
    requested_size: int
    dtype: torch.dtype
    op: str
    root: int

    ops: ClassVar[tuple[str, ...]] = ()
    """The reductions that it can do. Empty if it only moves data."""
    has_root: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """Elements, as nccl-tests counts them."""

    @property
    def size(self) -> int:
        """The bytes from which bandwidths are worked out."""
        return self.count * self.dtype.itemsize

    @property
    def bus_factor(self) -> float:
        return 1

    @property
    @abc.abstractmethod
    def baseline_name(self) -> str: ...

    def obstacle(self) -> str | None:
        """Why this combination of options has no meaning, if it has none."""
        if self.ops and self.op not in self.ops:
            return f"-o is {self.op}, but {self.name} can only sum"
        if self.op == "mean" and not self.dtype.is_floating_point:
            return f"-d is {self.dtype}, but a mean needs a floating-point type"
        return None

    @abc.abstractmethod
    def footprint(self) -> collections.Counter[torch.device]:
        """The most bytes that running it takes on each device."""

    @abc.abstractmethod
    def out_of_place(self, seed: int) -> Trial: ...

    def in_place(self, seed: int) -> Trial | None:
        return None

    @abc.abstractmethod
    def baseline(self) -> Call:
        """PyTorch's own way to do what `out_of_place` does."""
