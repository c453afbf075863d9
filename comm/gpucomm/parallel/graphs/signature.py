"""What must be the same about two calls for one graph to serve both."""

import dis
import functools
import pickle
import random
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from gpucomm import _C
from gpucomm.parallel.graphs.trees import Tree
from gpucomm.parallel.recomputation import has_saved_tensor_hooks


def signature_of(module: nn.Module, inputs: Sequence[Tree]) -> tuple[bytes, list[Any]]:
    """Return the signature, and the objects that must be kept for it to stay unique."""
    calls = [
        (
            tree.outline,
            tree.others,
            [(t.shape, t.dtype, t.device, t.requires_grad, _strides(t)) for t in tree.tensors],
        )
        for tree in inputs
    ]
    return fingerprint((module, calls, _modes()))


def fingerprint(value: Any) -> tuple[bytes, list[Any]]:
    return _C.fingerprint(value, _reader_of, _globals_of)


def attribute_prints(model: nn.Module) -> dict[str, bytes]:
    """For saying what has changed."""
    return {
        f"{path}.{name}".lstrip("."): fingerprint(value)[0]
        for path, layer in model.named_modules()
        for name, value in (vars(layer) | dict(layer._buffers) | dict(layer._parameters)).items()
        if name not in ("_modules", "_buffers", "_parameters")
    }


def is_observed() -> bool:
    """Whether something is in force that must see each operation of this call."""
    return (
        has_saved_tensor_hooks()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._current_graph_task_id() != -1
        or torch.is_anomaly_enabled()
        or torch._C._is_tracing()
        or torch.cuda.is_current_stream_capturing()
    )


@functools.lru_cache(maxsize=1024)
def _reader_of(cls: type) -> Callable[[Any], Any] | None:
    """What stands for an object whose attributes do not tell its state."""
    if issubclass(cls, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return type  # they change on every step, and forward has no business with them
    if issubclass(cls, torch.Generator):
        return lambda generator: generator.get_state()
    if issubclass(cls, random.SystemRandom):
        return lambda generator: generator.random()
    if issubclass(cls, random.Random) or cls.__module__.startswith("numpy.random"):
        return pickle.dumps
    return None


@functools.lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> tuple[str, ...]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    inner = (_globals_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(dict.fromkeys([*own, *(name for names in inner for name in names)]))


def _strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return tensor.stride() if _C.fits_in_bucket(tensor) else None


def _modes() -> tuple[Any, ...]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.overrides._get_current_function_mode_stack(),
        cuda.matmul.fp32_precision,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        global_hooks._global_forward_pre_hooks,
        global_hooks._global_forward_hooks,
        global_hooks._global_backward_pre_hooks,
        global_hooks._global_backward_hooks,
    )
