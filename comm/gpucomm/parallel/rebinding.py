"""Pointing a replica's attributes at the replica, where the master's point at the master.

A value is searched once. If it leads to the model, the result is a `Builder`, which makes each
rank's version of it. Objects of other classes are not searched, and all replicas share them.
"""

import copy
import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel import containers
from gpucomm.parallel.stand_ins import RecordingDict, RecordingList, WeakMethod


class Rank(NamedTuple):
    number: int
    device: torch.device
    tensors: list[Tensor]
    modules: list[nn.Module]
    rebound: dict[tuple[int, str], Any]  # by module index and attribute name


Builder = Callable[[Rank], Any]


class Rebinder:
    def __init__(self, blueprint: _C.Blueprint, device: torch.device) -> None:
        self._modules = blueprint.modules
        self._tensors = blueprint.tensors
        self._device = device
        self._registered = len(self._tensors)
        self._owner = -1
        self._searching: set[int] = set()
        self.has_weak_links = False
        self.exposed: set[int] = set()  # the tensors that a replica reaches through attributes

    @functools.cached_property
    def _indices(self) -> dict[int, int]:
        return {
            id(item): i for items in (self._modules, self._tensors) for i, item in enumerate(items)
        }

    @functools.cached_property
    def _holders(self) -> dict[int, list[int]]:
        """For each module, those whose replicas hold its replica."""
        holders = defaultdict(list)
        for parent, module in enumerate(self._modules):
            for child in module._modules.values():
                holders[self._indices.get(id(child), -1)].append(parent)
        return holders

    def index_of(self, tensor: Tensor) -> int:
        """A tensor's place among those that are broadcast, where it is added if need be."""
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        self.exposed.add(self._indices[id(tensor)])
        return self._indices[id(tensor)]

    def plan_attribute(self, owner: int, value: Any) -> Builder | None:
        self._owner = owner
        if isinstance(value, Tensor) and not self._is_registered(value):
            return self._plan_plain_tensor(value)
        return self._plan(value) or self._plan_constants(value)

    def _is_registered(self, tensor: Tensor) -> bool:
        return self._indices.get(id(tensor), self._registered) < self._registered

    def _plan_plain_tensor(self, tensor: Tensor) -> Builder | None:
        if tensor.device != self._device:
            return None
        if tensor.grad_fn is None:
            index = self.index_of(tensor)
            return lambda rank: rank.tensors[index]
        # Its history may be stale, as weight_norm's is. In a bucket, backward would enter that
        # history even if no replica had used the tensor.
        return lambda rank: _C.broadcast(tensor, [rank.device])[0] if rank.number else tensor

    def _plan_constants(self, container: Any) -> Builder | None:
        """Tensors in a plain container, such as a list of anchors, for the other devices."""
        if type(container) not in (list, tuple, dict) or not self._holds_only_constants(container):
            return None
        build = self._plan(container, moves_constants=True)
        if build is None:
            return None
        return lambda rank: container if rank.device == self._device else build(rank)

    def _holds_only_constants(self, container: Any) -> bool:
        try:
            tensors = list(containers.tensors_in(container))
        except RecursionError:
            return False
        return all(tensor.device == self._device and tensor.grad_fn is None for tensor in tensors)

    def _plan(self, value: Any, *, moves_constants: bool = False) -> Builder | None:
        if isinstance(value, Tensor):
            if not moves_constants and not self._is_registered(value):
                return None
            index = self.index_of(value)
            return lambda rank: rank.tensors[index]
        if isinstance(value, weakref.ProxyTypes):
            return self._plan_proxy(value)
        if isinstance(value, nn.Module):
            return self._plan_module(value)
        if id(value) in self._searching:
            return None
        self._searching.add(id(value))
        try:
            if isinstance(value, list | tuple | set | frozenset | dict):
                return self._plan_container(value, moves_constants)
            return self._plan_callable(value)
        finally:
            self._searching.remove(id(value))

    def _plan_all(
        self, values: Iterable[Any], plan: Callable[[Any], Builder | None]
    ) -> Builder | None:
        """Builds a list of all the values, if any of them leads to the model."""
        pairs = [(value, plan(value)) for value in values]
        if not any(build for _, build in pairs):
            return None
        return lambda rank: [build(rank) if build else value for value, build in pairs]

    def _plan_container(self, container: Any, moves_constants: bool) -> Builder | None:
        plan = functools.partial(self._plan, moves_constants=moves_constants)
        build = self._plan_all(
            container.items() if isinstance(container, dict) else container, plan
        )
        if build is None:
            return None
        if moves_constants and type(container) in (list, dict):
            recording = RecordingList if isinstance(container, list) else RecordingDict
            return lambda rank: recording(build(rank), container)
        if isinstance(container, dict):
            return lambda rank: _refilled(container, build(rank))
        return lambda rank: containers.like_sequence(container, build(rank))

    def _would_close_loop(self, target: int) -> bool:
        """Whether the owner's replica is held by the target's. If not, notes the new link."""
        seen, pending = {self._owner}, [self._owner]
        while pending:
            holders = set(self._holders[pending.pop()]) - seen
            seen |= holders
            pending += holders
        if target in seen:
            self.has_weak_links = True
        else:
            self._holders[target].append(self._owner)
        return target in seen

    def _plan_module(self, module: nn.Module) -> Builder | None:
        index = self._indices.get(id(module))
        if index is None:
            return None
        if self._would_close_loop(index):
            return lambda rank: weakref.proxy(rank.modules[index])
        return lambda rank: rank.modules[index]

    def _plan_proxy(self, proxy: Any) -> Builder | None:
        try:
            module = proxy.forward.__self__
        except (ReferenceError, AttributeError):
            return None
        return self._plan_weak(module, weakref.proxy)

    def _plan_weak(self, target: Any, refer: Callable[[Any], Any]) -> Builder | None:
        index = self._indices.get(id(target))
        if index is None:
            return None
        self.has_weak_links = True
        if isinstance(target, nn.Module):
            return lambda rank: refer(rank.modules[index])
        self.exposed.add(index)
        return lambda rank: refer(rank.tensors[index])

    def _plan_callable(self, value: Any) -> Builder | None:
        if isinstance(value, WeakMethod):
            value = value.__wrapped__
        if isinstance(value, MethodType):
            return self._plan_method(value)
        if isinstance(value, functools.partial):
            parts = [value.func, value.args, tuple(value.keywords.items())]
            build = self._plan_all(parts, self._plan_captured)
            return build and (lambda rank: _partial_like(value, *build(rank)))
        if isinstance(value, FunctionType):
            return self._plan_function(value)
        return self._plan_weak(value(), weakref.ref) if type(value) is weakref.ref else None

    def _plan_method(self, method: MethodType) -> Builder | None:
        index = self._indices.get(id(method.__self__))
        if index is None or not isinstance(method.__self__, nn.Module):
            return None
        bind = WeakMethod if self._would_close_loop(index) else MethodType
        build = self._plan(method.__func__) or (lambda _: method.__func__)
        return lambda rank: bind(build(rank), rank.modules[index])

    def _plan_captured(self, value: Any) -> Builder | None:
        """A function may be collecting results in a container it has captured, so that is kept."""
        return None if isinstance(value, list | dict | set) else self._plan(value)

    def _plan_function(self, function: FunctionType) -> Builder | None:
        if function.__globals__.get("__name__") == "torch._dynamo.eval_frame":
            return self._plan_compiled(function)
        cells = function.__closure__ or ()
        captured = [*map(_contents_of, cells), function.__defaults__]
        build = self._plan_all(captured, self._plan_captured)
        return build and (lambda rank: _function_like(function, build(rank)))

    def _plan_compiled(self, function: FunctionType) -> Builder | None:
        build = self._plan(getattr(function, "_torchdynamo_orig_callable", None))
        if build and not getattr(function, "_torchdynamo_disable", False):
            warnings.warn(
                "gpucomm.DataParallel runs the replicas of a compiled module uncompiled, since "
                "compiled code is tied to the master's parameters",
                stacklevel=1,
            )
        return build


def _refilled(model: dict[Any, Any], items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    result = copy.copy(model)
    result.clear()
    result.update(items)
    return result


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _partial_like(model: Any, function: Any, args: Any, keywords: Any) -> Any:
    result = functools.partial(function, *args, **dict(keywords))
    vars(result).update(vars(model))
    return result


def _function_like(model: FunctionType, captured: list[Any]) -> FunctionType:
    *contents, defaults = captured
    cells = tuple(
        cell if value is _contents_of(cell) else CellType(value)
        for cell, value in zip(model.__closure__ or (), contents, strict=True)
    )
    result = FunctionType(model.__code__, model.__globals__, model.__name__, defaults, cells)
    result.__kwdefaults__ = model.__kwdefaults__
    vars(result).update(vars(model))
    return result
