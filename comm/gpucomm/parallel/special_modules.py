"""Modules whose replica is more than a copy of their attributes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gpucomm._C import Kind


def kind_of(cls: type[nn.Module]) -> Kind:
    if issubclass(cls, torch.jit.ScriptModule):
        return Kind.OPAQUE
    if _parametrized_names(cls):
        return Kind.CUSTOM
    if issubclass(cls, torch.fx.GraphModule):
        return Kind.PLAIN  # its own way generates the code anew, for every replica
    has_own_way = cls._replicate_for_data_parallel is not nn.Module._replicate_for_data_parallel
    return Kind.CUSTOM if has_own_way or cls.__new__ is not object.__new__ else Kind.PLAIN


def make_shell(module: nn.Module, copy_of: Callable[[Tensor], Tensor]) -> nn.Module:
    """The replica of a module that is not plain. `copy_of` gives this rank's tensors."""
    shell: nn.Module = module._replicate_for_data_parallel()
    if isinstance(module, torch.jit.ScriptModule):
        for name, child in module._modules.items():
            setattr(shell, name, make_shell(child, copy_of))  # type: ignore[arg-type]
        for name, tensor in _own_tensors(module):
            setattr(shell, name, copy_of(tensor))
    elif names := _parametrized_names(type(module)):
        shell.__class__ = _class_with_own_cache(
            type(module).__name__, type(module).__bases__, names
        )
    return shell


def tensors_of_script(module: nn.Module) -> Iterator[Tensor]:
    for submodule in module.modules():
        for _, tensor in _own_tensors(submodule):
            yield tensor


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    entries = [*module._parameters.items(), *module._buffers.items()]
    return [(name, tensor) for name, tensor in entries if tensor is not None]


def _parametrized_names(cls: type[nn.Module]) -> tuple[str, ...]:
    if not cls.__name__.startswith("Parametrized"):
        return ()
    return tuple(
        name
        for name, value in vars(cls).items()
        if isinstance(value, property) and value.fget.__module__ == parametrize.__name__
    )


@functools.lru_cache(maxsize=256)
def _class_with_own_cache(name: str, bases: tuple[type, ...], tensors: tuple[str, ...]) -> type:
    """PyTorch's properties cache by the master's id, so all replicas would share one tensor."""
    return type(name, bases, {tensor: _parametrized_property(tensor) for tensor in tensors})


def _parametrized_property(name: str) -> property:
    def get(shell: Any) -> Any:
        parametrization = shell.parametrizations[name]
        if not parametrize._cache_enabled:
            return parametrization()
        # PyTorch makes a new dictionary whenever a `cached()` block ends.
        block, tensor = vars(parametrization).get("_cached", (None, None))
        if block is not parametrize._cache:
            tensor = parametrization()
            vars(parametrization)["_cached"] = parametrize._cache, tensor
        return tensor

    def set_(shell: Any, value: Tensor) -> None:
        shell.parametrizations[name].right_inverse(value)

    return property(get, set_)
