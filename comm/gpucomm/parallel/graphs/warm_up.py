"""A trial run before a capture, which readies the libraries and finds what a graph would miss."""

import contextlib
import enum
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gpucomm import _C
from gpucomm.parallel.graphs.capture import UncapturableError
from gpucomm.parallel.graphs.signature import fingerprint
from gpucomm.parallel.graphs.trees import OutputTree
from gpucomm.parallel.sync_batch_norm import SyncBatchNorm

_CONSTANTS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)
_HOOKED = "a hook inside the model waits for a gradient"


def check_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise UncapturableError("TorchScript hides its state, and compiles as it runs")
        if isinstance(layer, SyncBatchNorm) and layer.uses_batch:
            raise UncapturableError("SyncBatchNorm makes the replicas meet during forward")
        if any(layer._get_backward_hooks()) or layer._get_backward_pre_hooks():
            raise UncapturableError(_HOOKED)


class _RefusingHooks(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            raise UncapturableError(_HOOKED)
        return func(*args, **(kwargs or {}))


def warm_up(forward: Callable[[], Any], leaves: list[Tensor], device: torch.device) -> None:
    """`leaves` are the tensors that need gradients."""
    with _random_state_kept(device):
        with _RefusingHooks() if torch.is_grad_enabled() else contextlib.nullcontext():
            output = OutputTree(forward())
        _check_output(output, device)
        roots = [tensor for tensor in output.tensors if tensor.requires_grad]
        if roots:
            edges = list(map(get_gradient_edge, leaves))
            _check_leaves(roots, edges)
            _try_backward(roots, edges)


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    generators: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (torch.get_rng_state, torch.set_rng_state),
        (random.getstate, random.setstate),
        *([(numpy.get_state, numpy.set_state)] if numpy else []),
    ]
    before = [get() for get, _ in generators]
    on_gpu = torch.cuda.get_rng_state(device)
    try:
        yield
        if fingerprint([get() for get, _ in generators])[0] != fingerprint(before)[0]:
            raise UncapturableError("forward draws random numbers on the CPU")
    except BaseException:
        for (_, restore), state in zip(generators, before, strict=True):
            restore(state)
        raise
    finally:
        torch.cuda.set_rng_state(on_gpu, device)


def _check_output(output: OutputTree, device: torch.device) -> None:
    for value in output.others:
        if not isinstance(value, _CONSTANTS):
            raise UncapturableError(f"the output holds a {type(value).__name__}")
    if not all(_C.fits_in_bucket(tensor) and tensor.device == device for tensor in output.tensors):
        raise UncapturableError("the output holds a tensor that is not dense and on its GPU")


def _check_leaves(roots: list[Tensor], leaves: list[GradientEdge]) -> None:
    known = {leaf.node for leaf in leaves}
    pending: list[Any] = [get_gradient_edge(root).node for root in roots]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.name() == "torch::autograd::AccumulateGrad" and node not in known:
            raise UncapturableError(
                "forward uses a tensor that requires grad and is no parameter or argument"
            )
        following = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= following
        pending += following


def _try_backward(roots: list[Tensor], leaves: list[GradientEdge]) -> None:
    zeros = [torch.zeros_like(root) for root in roots]
    nodes_made = torch._C._autograd._get_sequence_nr()
    with torch.autocast("cuda", enabled=False):
        gradients = torch.autograd.grad(roots, leaves, zeros, allow_unused=True)
    # One node is the engine's own. A second graph could not draw the first one's dropout masks.
    if torch._C._autograd._get_sequence_nr() > nodes_made + 1:
        raise UncapturableError("backward recomputes a part of forward, as checkpointing does")
    if not all(gradient is None or _C.fits_in_bucket(gradient) for gradient in gradients):
        raise UncapturableError("a gradient is sparse")
