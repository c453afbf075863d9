"""The forward and backward graphs of one replica."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel.gradient_sums import Gradients
from gpucomm.parallel.graphs.capture import Studio
from gpucomm.parallel.graphs.trees import OutputTree, Tree


class _Backward(NamedTuple):
    graph: torch.cuda.CUDAGraph
    incoming: list[Tensor]
    gradients: Gradients


def copies_of(inputs: Tree) -> list[Tensor]:
    return [
        tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs.tensors
    ]


def call(replica: nn.Module, inputs: Tree, tensors: list[Tensor]) -> object:
    """Call a replica on `tensors`, in place of those in `inputs`."""
    args, kwargs = inputs.rebuild(tensors)
    # A cast that is cached beyond the call would miss later changes to its weight.
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return replica(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_caching)


class RankGraphs:
    """Must be made on the studio's thread."""

    def __init__(
        self,
        studio: Studio,
        rank: int,
        replica: nn.Module,
        parameters: list[Tensor],
        buckets: list[_C.Bucket],
        inputs: Tree,
    ) -> None:
        self._studio, self._rank = studio, rank
        self._replica = replica  # the graphs read its tensors
        self._parameters, self._buckets = parameters, buckets
        self._backwards: dict[tuple[bool, ...], _Backward] = {}
        saved: list[Tensor] = []

        def lend(tensor: Tensor) -> Tensor:
            # Autograd's graph is kept, for capturing further backwards. If it owned the
            # activations, the graphs of other signatures could not use their memory.
            saved.append(tensor.detach())
            return _C.borrow(tensor)

        with studio.on_stream(rank), torch.autograd.graph.saved_tensors_hooks(lend, _unchanged):
            self._inputs = copies_of(inputs)
            self._forward, self.output = studio.capture(
                rank, "forward", lambda: OutputTree(call(replica, inputs, self._inputs))
            )
        self.saved_addresses = {
            tensor.untyped_storage().data_ptr() for tensor in saved if _C.fits_in_bucket(tensor)
        }
        saved.clear()
        # Capturing the widest backward now shows that any can be, while eager mode is still open.
        widest = tuple(tensor.requires_grad for tensor in self.output.tensors)
        if any(widest):
            self._capture_backward(widest)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        _fill(self._inputs, inputs)
        self._forward.replay()
        return [tensor.clone() for tensor in self.output.tensors]

    def backward(self, incoming: Sequence[Tensor | None]) -> Gradients:
        """Each set of outputs that gets gradients has its own graph, so the rest cost nothing."""
        pattern = tuple(gradient is not None for gradient in incoming)
        if not any(pattern):
            return Gradients([None] * len(self._buckets), frozenset(), [None] * len(self._inputs))
        if pattern not in self._backwards:
            self._studio.run(functools.partial(self._capture_backward, pattern))
        graph, targets, gradients = self._backwards[pattern]
        _fill(targets, [gradient.to_dense() for gradient in incoming if gradient is not None])
        graph.replay()
        return gradients

    def _capture_backward(self, pattern: tuple[bool, ...]) -> None:
        roots = [
            root for root, is_used in zip(self.output.tensors, pattern, strict=True) if is_used
        ]
        with self._studio.on_stream(self._rank), torch.autocast("cuda", enabled=False):
            graph, (incoming, gradients) = self._studio.capture(
                self._rank, "backward", functools.partial(self._differentiate, roots)
            )
        self._backwards[pattern] = _Backward(graph, incoming, gradients)

    def _differentiate(self, roots: list[Tensor]) -> tuple[list[Tensor], Gradients]:
        """All the results are borrowed, since each is used only right beside a replay.

        None may be freed before the last kernel is captured, or that could overwrite it.
        """
        incoming = [torch.empty_like(root) for root in roots]
        leaves = [*self._parameters, *(tensor for tensor in self._inputs if tensor.requires_grad)]
        found: list[Tensor | None] = list(
            torch.autograd.grad(roots, leaves, incoming, retain_graph=True, allow_unused=True)
        )
        of_parameters, rest = found[: len(self._parameters)], iter(found[len(self._parameters) :])
        flats = [bucket.flatten(of_parameters) for bucket in self._buckets]
        return list(map(_C.borrow, incoming)), Gradients(
            list(map(_borrow, flats)),
            frozenset(i for i, gradient in enumerate(of_parameters) if gradient is not None),
            [_borrow(next(rest)) if tensor.requires_grad else None for tensor in self._inputs],
        )


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Unlike `copy_`, this tells the allocator which stream uses the tensors."""
    for target, source in zip(targets, sources, strict=True):
        _C.broadcast_out(source, [target])


def _borrow(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _C.borrow(tensor)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor
