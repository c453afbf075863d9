"""What the benchmarks of all collectives share: their buffers, and checking them."""

import abc
import collections
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from gpucomm._arguments import CPU
from gpucomm._timing import Call
from gpucomm.cli.bench.case import Case, Trial
from gpucomm.cli.bench.patterns import REDUCTIONS, Patterns, Span


class Buffer(NamedTuple):
    device: torch.device
    spans: list[Span]
    """What it holds, in order."""

    @property
    def length(self) -> int:
        return sum(span.length for span in self.spans)


class Collective(Case):
    is_in_pieces: ClassVar[bool] = False
    """Whether `size` is made of one piece of `count` elements for each rank."""

    @property
    def count(self) -> int:
        return max(self.requested_size // self.dtype.itemsize // self._pieces, 1)

    @property
    def size(self) -> int:
        return self.total * self.dtype.itemsize

    @property
    def total(self) -> int:
        return self.count * self._pieces

    @property
    def bus_factor(self) -> float:
        # Every piece crosses a link if the host holds the whole; else the root's own stays put.
        if not self.is_in_pieces or self.is_host_rooted:
            return 1
        return (len(self.ranks) - 1) / len(self.ranks)

    @property
    def is_host_rooted(self) -> bool:
        return self.name.endswith("_host")

    @property
    def has_distinct_gpus(self) -> bool:
        return CPU not in self.ranks and len(set(self.ranks)) == len(self.ranks)

    @property
    def root_device(self) -> torch.device:
        return CPU if self.is_host_rooted else self.ranks[self.root]

    @property
    def baseline_name(self) -> str:
        return self.torch_function() or "a loop of tensor ops"

    @abc.abstractmethod
    def inputs(self) -> list[Buffer]: ...

    @abc.abstractmethod
    def outputs(self) -> list[Buffer]: ...

    @abc.abstractmethod
    def ours(self, inputs: list[Tensor]) -> Call: ...

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        return None

    def torch_function(self) -> str | None:
        """The name of PyTorch's function for this, if it has one that takes these ranks."""
        return None

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        raise NotImplementedError

    @abc.abstractmethod
    def with_tensor_ops(self, inputs: list[Tensor]) -> Call: ...

    def as_buffers(self, result: Any) -> Sequence[Tensor]:
        return [result] if isinstance(result, Tensor) else result

    def footprint(self) -> collections.Counter[torch.device]:
        elements: collections.Counter[torch.device] = collections.Counter()
        # Both rivals' inputs are held together, and a call or its check needs some scratch.
        for buffer in [*self.inputs(), *self.inputs(), *self.outputs()]:
            elements[buffer.device] += buffer.length
        itemsize, scratch = self.dtype.itemsize, 5 * self.size // 2
        return collections.Counter({on: held * itemsize + scratch for on, held in elements.items()})

    def out_of_place(self, seed: int) -> Trial:
        patterns, inputs = self._prepare(seed)
        return Trial(self.ours(inputs), functools.partial(self._count_wrong, patterns))

    def in_place(self, seed: int) -> Trial | None:
        if self.is_host_rooted:
            return None
        patterns, inputs = self._prepare(seed)
        call = self.ours_in_place(inputs)
        return Trial(call, functools.partial(self._count_wrong, patterns)) if call else None

    def baseline(self) -> Call:
        make = self.with_torch_function if self.torch_function() else self.with_tensor_ops
        return make(self._prepare(0)[1])

    def on_each_rank(self, length: int) -> list[Buffer]:
        return [Buffer(rank, [Span(i, 0, length)]) for i, rank in enumerate(self.ranks)]

    def piece(self, source: int | None, number: int) -> Span:
        return Span(source, number * self.count, self.count)

    def reduce_on(self, device: torch.device, tensors: Sequence[Tensor]) -> Tensor:
        """As one would write it with plain PyTorch."""
        reduce = REDUCTIONS[self.op]
        total = tensors[0].to(device, copy=True)
        for tensor in tensors[1:]:
            reduce(total, tensor.to(device), out=total)
        return total.div_(len(tensors)) if self.op == "mean" else total

    @property
    def _pieces(self) -> int:
        return len(self.ranks) if self.is_in_pieces else 1

    def _prepare(self, seed: int) -> tuple[Patterns, list[Tensor]]:
        inputs = self.inputs()
        patterns = Patterns(len(inputs), self.dtype, self.op, seed)
        return patterns, [patterns.make(spans[0], device) for device, spans in inputs]

    def _count_wrong(self, patterns: Patterns, result: Any) -> int:
        pairs = zip(self.as_buffers(result), self.outputs(), strict=True)
        return sum(
            patterns.count_wrong(tensor, due.spans) if tensor.device == due.device else due.length
            for tensor, due in pairs
        )
