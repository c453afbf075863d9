"""The graphs of all replicas for one signature, and the step that replays them."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel.accumulation import Accumulation
from gpucomm.parallel.gradient_sums import GradientSums
from gpucomm.parallel.graphs.capture import Studio, UncapturableError
from gpucomm.parallel.graphs.mirror import Mirror
from gpucomm.parallel.graphs.rank import RankGraphs, call, copies_of
from gpucomm.parallel.graphs.trees import Tree
from gpucomm.parallel.graphs.warm_up import check_layers, warm_up
from gpucomm.parallel.replicas import Replicas, spare_hooks_missing_gradients


class Recording:
    """Must be made on the studio's thread."""

    def __init__(
        self,
        studio: Studio,
        module: nn.Module,
        inputs: Sequence[Tree],
        devices: list[torch.device],
        mirror_of: Callable[[list[Tensor]], Mirror],
    ) -> None:
        self._devices = devices[: len(inputs)]
        self._all_ranks = len(devices)
        if not all(_C.fits_in_bucket(tensor) for tree in inputs for tensor in tree.tensors):
            raise UncapturableError("an argument is not a plain dense tensor")
        check_layers(module)
        self._warm_up(studio, module, inputs, mirror_of)
        self.bytes_taken = torch.cuda.memory_reserved(devices[0])
        torch.cuda.empty_cache()  # a capture cannot take memory back from the cache
        self.bytes_taken -= torch.cuda.memory_reserved(devices[0])  # by one eager step

        self._parameters = _trainable(self._masters)
        self._buckets = _C.plan_buckets(self._parameters, _C.DEFAULT_BUFFER_SIZE)
        self.mirror.refill()
        replicas = Replicas(module, self._devices, self._leaves)
        self._ranks = [
            RankGraphs(studio, rank, replica, _trainable(tensors), self._buckets, tree)
            for rank, (replica, tensors, tree) in enumerate(
                zip(replicas, replicas.tensors, inputs, strict=True)
            )
        ]
        self._saved = [
            master
            for master in self._masters
            if master.untyped_storage().data_ptr() in self._ranks[0].saved_addresses
        ]

    def _warm_up(
        self,
        studio: Studio,
        module: nn.Module,
        inputs: Sequence[Tree],
        mirror_of: Callable[[list[Tensor]], Mirror],
    ) -> None:
        def disposable_leaves(masters: list[Tensor]) -> list[list[Tensor]]:
            if not all(map(_C.fits_in_bucket, masters)):
                raise UncapturableError("a parameter or buffer is not a plain dense tensor")
            self._masters, self.mirror = masters, mirror_of(masters)
            self.mirror.refill()
            with torch.inference_mode(False):
                first = [tensor.clone() for tensor in self.mirror.tensors_of(0)]
            return [_C.leaves_like(first, masters), *self._leaves(masters)[1:]]

        torch.cuda.empty_cache()
        replicas = Replicas(module, self._devices, disposable_leaves)
        for rank, (replica, tree) in enumerate(zip(replicas, inputs, strict=True)):
            with studio.on_stream(rank):
                tensors = copies_of(tree)
                forward = functools.partial(call, replica, tree, tensors)
                warm_up(forward, _trainable(replicas.tensors[rank] + tensors), self._devices[rank])
        self._written = [
            master
            for master, copy in zip(self._masters, replicas.tensors[0], strict=True)
            if copy._version > 0
        ]

    def _leaves(self, masters: list[Tensor]) -> list[list[Tensor]]:
        ranks = range(len(self._devices))
        return [_C.leaves_like(self.mirror.tensors_of(rank), masters) for rank in ranks]

    def _refill(self, accumulation: Accumulation | None) -> None:
        if accumulation is None:
            return self.mirror.refill()
        accumulation.watch(master for master in self._masters if isinstance(master, nn.Parameter))
        self.mirror.refill(with_parameters=self.mirror not in accumulation.filled)
        accumulation.filled.add(self.mirror)

    def replay(
        self, inputs: Sequence[Tree], accumulation: Accumulation | None
    ) -> tuple[list[Any], "weakref.ref[Flight]"]:
        """Return each rank's output, and what exists for as long as their backward may come."""
        for parameter in self._parameters:
            if parameter._backward_hooks:
                spare_hooks_missing_gradients(parameter)
        tensors = [tensor for tree in inputs for tensor in tree.tensors]
        flight = Flight(
            self, [torch.cuda.current_stream(device) for device in self._devices], accumulation
        )
        self._refill(accumulation)
        results = iter(_Replay.apply(flight, inputs, *tensors, *self._parameters))
        if accumulation:
            accumulation.note_forward()
        outputs = [
            rank.output.rebuild([next(results) for _ in rank.output.tensors])
            for rank in self._ranks
        ]
        return outputs, weakref.ref(flight)

    def forward(self, ctx: Any, inputs: Sequence[Tree], token: Tensor) -> tuple[Tensor, ...]:
        results = [
            result
            for rank, tree in zip(self._ranks, inputs, strict=True)
            for result in rank.forward(tree.tensors)
        ]
        torch.autograd.graph.increment_version(self._written)
        models = (tensor for rank in self._ranks for tensor in rank.output.tensors)
        ctx.mark_non_differentiable(
            *(
                result
                for result, like in zip(results, models, strict=True)
                if not like.requires_grad
            )
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token, *self._saved)
        return tuple(results)

    def backward(self, flight: "Flight", incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the inputs, and then of the parameters."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "gpucomm.DataParallel: create_graph is True, but a replayed backward cannot be "
                "differentiated. Use graphs=False"
            )
        # The engine orders only this node's own stream with the nodes before and after it.
        own = torch.cuda.current_stream()
        _C.order_after(own, flight.streams)
        with contextlib.ExitStack() as stack:
            for stream in flight.streams:
                stack.callback(_C.order_after, stream, [own])
                if stream != torch.cuda.current_stream(stream.device):
                    stack.enter_context(torch.cuda.stream(stream))
            return self._replay_backward(incoming, flight.accumulation)

    def _replay_backward(
        self, incoming: Sequence[Tensor | None], accumulation: Accumulation | None
    ) -> list[Tensor | None]:
        remaining = iter(incoming)
        by_rank = [
            rank.backward(list(itertools.islice(remaining, len(rank.output.tensors))))
            for rank in self._ranks
        ]
        of_inputs = [None if g is None else g.clone() for rank in by_rank for g in rank.of_inputs]
        sums = GradientSums(self._parameters, self._buckets, self._all_ranks)
        # `autograd.grad` wants its gradients now, and must not add to those of `backward`.
        if accumulation and accumulation.is_open and torch.autograd._is_checkpoint_valid():
            sums = accumulation.sums.setdefault(tuple(map(id, self._parameters)), sums)
            sums.add(by_rank, outlasts_step=True)
            return [*of_inputs, *[None] * len(self._parameters)]
        sums.add(by_rank, outlasts_step=False)
        return [*of_inputs, *sums.totals()]


@dataclass
class Flight:
    """A forward whose activations are still in the graphs' memory."""

    recording: Recording
    streams: list[torch.cuda.Stream]
    accumulation: Accumulation | None


class _Replay(torch.autograd.Function):
    """One node for all ranks, so that no single gradient crosses devices."""

    @staticmethod
    def forward(ctx: Any, flight: Flight, inputs: Sequence[Tree], *_: Tensor) -> tuple[Tensor, ...]:
        # Autograd drops its saved tensors after backward, which ends the flight.
        token = torch.empty(0, device="cpu")
        vars(token)["flight"] = flight
        return flight.recording.forward(ctx, inputs, token)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        # This raises if a weight has changed since forward, or if backward has run already.
        flight = ctx.saved_tensors[0].flight
        return None, None, *flight.recording.backward(flight, incoming)


def _trainable(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]
