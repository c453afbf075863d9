"""Objects that a replica holds in place of an exact copy of the master's."""

import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from torch import nn


class WeakMethod:
    """A method of a replica that the replica itself holds.

    A real bound method would be a reference cycle, and keep a model's worth of GPU memory until
    the next full garbage collection.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function = function
        self._module = weakref.ref(module)

    @property
    def __wrapped__(self) -> MethodType:
        module = self._module()
        if module is None:
            raise ReferenceError(
                f"gpucomm.DataParallel: {self._function!r} was called after its replica was "
                "freed. Keep the replicas until backward is done"
            )
        return MethodType(self._function, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("_function", "_module"):  # asked of a copy that is not yet filled in
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class RecordingList(list[Any]):
    """A copy of a list, with its tensors moved. What forward adds reaches the original too."""

    def __init__(self, items: Iterable[Any], original: list[Any]) -> None:
        super().__init__(items)
        self._original = original

    def append(self, item: Any) -> None:
        super().append(item)
        self._original.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items):
            self.append(item)

    def __iadd__(self, items: Iterable[Any]) -> "RecordingList":  # type: ignore[misc]
        self.extend(items)
        return self


class RecordingDict(dict[Any, Any]):
    """As `RecordingList`, for a dict."""

    def __init__(self, items: Iterable[tuple[Any, Any]], original: dict[Any, Any]) -> None:
        super().__init__(items)
        self._original = original

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self._original[key] = value

    def __missing__(self, key: Any) -> Any:
        return self._original[key]

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value
