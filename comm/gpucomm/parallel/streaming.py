"""Letting replicas start while the parameters of their later layers are still on their way."""

import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpucomm import _C


class Streaming:
    """Sends a model's tensors. A replica's stream waits for one when Python first looks it up."""

    @staticmethod
    def suits(tensors: list[Tensor], devices: list[torch.device], classes: Iterable[type]) -> bool:
        return _C.suits_streaming(tensors, devices) and not any(map(_uses_streams, classes))

    def __init__(
        self, blueprint: _C.Blueprint, devices: list[torch.device], exposed: set[int]
    ) -> None:
        """`exposed` are the indices of the tensors that attributes lead to."""
        indices = {id(tensor): i for i, tensor in enumerate(blueprint.tensors)}
        opaque = set(blueprint.opaque)
        modules = {i: module for i, module in enumerate(blueprint.modules) if i not in opaque}

        def indices_in(table: dict[str, Any]) -> list[int]:
            return [indices[id(tensor)] for tensor in table.values() if tensor is not None]

        buffers = (i for module in modules.values() for i in indices_in(module._buffers))
        self.copies, turns, self._arrivals = _C.stream_to_replicas(
            blueprint.tensors, devices, _C.DEFAULT_BUFFER_SIZE, exposed.union(buffers)
        )
        self._turns = {
            index: turn
            for index, module in modules.items()
            if (turn := max((turns[i] for i in indices_in(module._parameters)), default=0))
        }

    def guard(self, rank: int, shells: list[nn.Module]) -> None:
        for index, turn in self._turns.items():
            attributes = vars(shells[index])
            wait = functools.partial(self._arrivals.wait, rank, turn)
            attributes["_parameters"] = _Awaited(attributes["_parameters"], wait)


class _Awaited(UserDict[str, Any]):
    """Not a dict, whose contents C code could read without asking."""

    def __init__(self, table: dict[str, Any], wait: Callable[[], None]) -> None:
        self._table, self._wait = table, wait

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        self._wait()
        return self._table

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


@functools.lru_cache(maxsize=1024)
def _uses_streams(cls: type) -> bool:
    """Such a module might look a parameter up on one stream, and then use it on another."""
    return any(
        "stream" in name.lower()
        for base in cls.__mro__
        for method in vars(base).values()
        if inspect.isfunction(method) and inspect.isfunction(inner := inspect.unwrap(method))
        for name in inner.__code__.co_names
    )
