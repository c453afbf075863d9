"""The collectives that start or end at one rank, or at the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import comm

import gpucomm
from gpucomm._timing import Call
from gpucomm.cli.bench.collective import Buffer, Collective
from gpucomm.cli.bench.patterns import Span

_COALESCED_TENSORS = 256


class _Rooted(Collective):
    def torch_function(self) -> str | None:
        # On a repeated GPU it hands out the same memory twice, which is not the same work.
        if not self.has_distinct_gpus:
            return None
        return f"torch.cuda.comm.{self.name.removesuffix('_from_host').removesuffix('_to_host')}"

    def copy_to_ranks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As in our calls, the first rank on the source's own device needs no copy."""
        keeper = self.ranks.index(self.root_device) if self.root_device in self.ranks else None
        pairs = enumerate(zip(tensors, self.ranks, strict=True))
        return [tensor.to(rank, copy=i != keeper) for i, (tensor, rank) in pairs]

    def root_first(self, items: Sequence[Any]) -> list[Any]:
        return [*items[self.root :], *items[: self.root]]

    def outputs_around(self, at_root: Tensor) -> list[Tensor]:
        return [
            at_root if i == self.root else torch.empty_like(at_root, device=rank)
            for i, rank in enumerate(self.ranks)
        ]


class Broadcast(_Rooted):
    def inputs(self) -> list[Buffer]:
        return [Buffer(self.root_device, [Span(0, 0, self.total)])]

    def outputs(self) -> list[Buffer]:
        return [Buffer(rank, [Span(0, 0, self.total)]) for rank in self.ranks]

    def ours(self, inputs: list[Tensor]) -> Call:
        return lambda: gpucomm.broadcast(inputs[0], self.ranks)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        out = self.outputs_around(inputs[0])
        return lambda: gpucomm.broadcast(inputs[0], out=out)

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        indices = [rank.index for rank in self.ranks]
        return lambda: comm.broadcast(inputs[0], indices)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        return lambda: self.copy_to_ranks(inputs * len(self.ranks))


class Scatter(_Rooted):
    is_in_pieces = True

    def inputs(self) -> list[Buffer]:
        return [Buffer(self.root_device, [Span(0, 0, self.total)])]

    def outputs(self) -> list[Buffer]:
        return [Buffer(rank, [self.piece(0, i)]) for i, rank in enumerate(self.ranks)]

    def ours(self, inputs: list[Tensor]) -> Call:
        return lambda: gpucomm.scatter(inputs[0], self.ranks)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        out = self.outputs_around(inputs[0].split(self.count)[self.root])
        return lambda: gpucomm.scatter(inputs[0], out=out)

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        indices = [rank.index for rank in self.ranks]
        return lambda: comm.scatter(inputs[0], indices)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        return lambda: self.copy_to_ranks(inputs[0].split(self.count))


class Gather(_Rooted):
    is_in_pieces = True

    def inputs(self) -> list[Buffer]:
        return self.on_each_rank(self.count)

    def outputs(self) -> list[Buffer]:
        return [Buffer(self.root_device, [self.piece(i, 0) for i in range(len(self.ranks))])]

    def ours(self, inputs: list[Tensor]) -> Call:
        destination = self.root_device
        return lambda: gpucomm.gather(inputs, 0, destination)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        out = inputs[self.root].new_empty(self.total)
        inputs[self.root] = out.split(self.count)[self.root].copy_(inputs[self.root])
        return lambda: gpucomm.gather(inputs, out=out)

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        destination = self.root_device
        return lambda: comm.gather(inputs, 0, destination)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        destination = self.root_device
        return lambda: torch.cat([tensor.to(destination) for tensor in inputs])


class ReduceAdd(_Rooted):
    ops = ("sum",)

    def inputs(self) -> list[Buffer]:
        return self.on_each_rank(self.total)

    def outputs(self) -> list[Buffer]:
        return [Buffer(self.root_device, [Span(None, 0, self.total)])]

    def ours(self, inputs: list[Tensor]) -> Call:
        destination = self.root_device
        return lambda: gpucomm.reduce_add(inputs, destination)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        return lambda: gpucomm.reduce_add(inputs, out=inputs[self.root])

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        index = self.ranks[0 if self.is_host_rooted else self.root].index
        if self.is_host_rooted:
            return lambda: comm.reduce_add(inputs, index).cpu()
        return lambda: comm.reduce_add(inputs, index)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        return lambda: self.reduce_on(self.root_device, inputs)


def _in_many(tensor: Tensor) -> list[Tensor]:
    return [piece.clone() for piece in tensor.chunk(_COALESCED_TENSORS)]


class BroadcastCoalesced(Broadcast):
    def ours(self, inputs: list[Tensor]) -> Call:
        tensors = _in_many(inputs[0])
        return lambda: gpucomm.broadcast_coalesced(tensors, self.ranks)

    def ours_in_place(self, inputs: list[Tensor]) -> None:
        return None

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        tensors, indices = _in_many(inputs[0]), self.root_first([r.index for r in self.ranks])
        return lambda: comm.broadcast_coalesced(tensors, indices)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        tensors = _in_many(inputs[0])
        for_each_rank = [[tensor] * len(self.ranks) for tensor in tensors]
        return lambda: list(zip(*map(self.copy_to_ranks, for_each_rank), strict=True))

    def as_buffers(self, result: Any) -> Sequence[Tensor]:
        return [torch.cat(of_rank) for of_rank in result]


class ReduceAddCoalesced(ReduceAdd):
    def ours(self, inputs: list[Tensor]) -> Call:
        by_rank, destination = list(map(_in_many, inputs)), self.root_device
        return lambda: gpucomm.reduce_add_coalesced(by_rank, destination)

    def ours_in_place(self, inputs: list[Tensor]) -> None:
        return None

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        by_rank, index = list(map(_in_many, inputs)), self.root_device.index
        return lambda: comm.reduce_add_coalesced(by_rank, index)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        by_tensor = list(zip(*map(_in_many, inputs), strict=True))
        return lambda: [self.reduce_on(self.root_device, terms) for terms in by_tensor]

    def as_buffers(self, result: Any) -> Sequence[Tensor]:
        return [torch.cat(result)]
