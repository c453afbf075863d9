"""The collectives in which every rank gives and gets."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.cuda import nccl

import gpucomm
from gpucomm._timing import Call
from gpucomm.cli.bench.collective import Buffer, Collective
from gpucomm.cli.bench.options import OPS
from gpucomm.cli.bench.patterns import Span

_NCCL_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "mean": 4}


class _Symmetric(Collective):
    has_root = False

    def torch_function(self) -> str | None:
        if not (self.has_distinct_gpus and hasattr(torch._C, "_nccl_all_reduce")):
            return None
        return f"torch.cuda.nccl.{self.name.removesuffix('_into_tensor')}"

    def allocating(self, function: Callable[..., None], inputs: list[Tensor], *op: int) -> Call:
        """`torch.cuda.nccl` writes into given outputs, where our calls return new ones."""
        length = self.outputs()[0].length

        def call() -> list[Tensor]:
            outputs = [tensor.new_empty(length) for tensor in inputs]
            function(inputs, outputs, *op)
            return outputs

        return call


class AllReduce(_Symmetric):
    ops = OPS

    @property
    def bus_factor(self) -> float:
        return 2 * (len(self.ranks) - 1) / len(self.ranks)

    def inputs(self) -> list[Buffer]:
        return self.on_each_rank(self.total)

    def outputs(self) -> list[Buffer]:
        return [Buffer(rank, [Span(None, 0, self.total)]) for rank in self.ranks]

    def ours(self, inputs: list[Tensor]) -> Call:
        return lambda: gpucomm.all_reduce(inputs, self.op)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        return lambda: gpucomm.all_reduce(inputs, self.op, out=inputs)

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        return self.allocating(nccl.all_reduce, inputs, _NCCL_OPS[self.op])

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        def call() -> list[Tensor]:
            total = self.reduce_on(self.ranks[0], inputs)
            return [total, *(total.to(rank, copy=True) for rank in self.ranks[1:])]

        return call


class AllGather(_Symmetric):
    is_in_pieces = True

    def inputs(self) -> list[Buffer]:
        return self.on_each_rank(self.count)

    def outputs(self) -> list[Buffer]:
        whole = [self.piece(i, 0) for i in range(len(self.ranks))]
        return [Buffer(rank, whole) for rank in self.ranks]

    def ours(self, inputs: list[Tensor]) -> Call:
        return lambda: gpucomm.all_gather_into_tensor(inputs)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        out = [tensor.new_empty(self.total) for tensor in inputs]
        own = [whole.split(self.count)[i].copy_(inputs[i]) for i, whole in enumerate(out)]
        return lambda: gpucomm.all_gather_into_tensor(own, out=out)

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        return self.allocating(nccl.all_gather, inputs)

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        return lambda: [torch.cat([tensor.to(rank) for tensor in inputs]) for rank in self.ranks]


class ReduceScatter(_Symmetric):
    ops = OPS
    is_in_pieces = True

    def inputs(self) -> list[Buffer]:
        return self.on_each_rank(self.total)

    def outputs(self) -> list[Buffer]:
        return [Buffer(rank, [self.piece(None, i)]) for i, rank in enumerate(self.ranks)]

    def ours(self, inputs: list[Tensor]) -> Call:
        return lambda: gpucomm.reduce_scatter(inputs, self.op)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        out = [whole.split(self.count)[i] for i, whole in enumerate(inputs)]
        return lambda: gpucomm.reduce_scatter(inputs, self.op, out=out)

    def with_torch_function(self, inputs: list[Tensor]) -> Call:
        return self.allocating(nccl.reduce_scatter, inputs, _NCCL_OPS[self.op])

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        return lambda: list(map(self.reduce_on, self.ranks, _by_receiver(inputs)))


class AllToAll(_Symmetric):
    is_in_pieces = True

    def inputs(self) -> list[Buffer]:
        return self.on_each_rank(self.total)

    def outputs(self) -> list[Buffer]:
        return [
            Buffer(rank, [self.piece(sender, i) for sender in range(len(self.ranks))])
            for i, rank in enumerate(self.ranks)
        ]

    def ours(self, inputs: list[Tensor]) -> Call:
        return lambda: gpucomm.all_to_all_single(inputs)

    def ours_in_place(self, inputs: list[Tensor]) -> Call | None:
        return lambda: gpucomm.all_to_all_single(inputs, out=inputs)

    def torch_function(self) -> None:
        return None

    def with_tensor_ops(self, inputs: list[Tensor]) -> Call:
        return lambda: [
            torch.cat([piece.to(rank) for piece in pieces])
            for rank, pieces in zip(self.ranks, _by_receiver(inputs), strict=True)
        ]


def _by_receiver(inputs: list[Tensor]) -> list[tuple[Tensor, ...]]:
    return list(zip(*(whole.chunk(len(inputs)) for whole in inputs), strict=True))
