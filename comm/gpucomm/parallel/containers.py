"""Taking apart, and putting together again, the containers that hold arguments and outputs."""

import copy
import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_SCALARS = frozenset({type(None), bool, int, float, str})
# Made once, since every item of every step is tested. A dict is quicker to tell than a Mapping.
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)
_INDEXED = _SEQUENCES + _MAPPINGS


def items_of(value: Any) -> dict[Any, Any] | None:
    """A container's items by index, key or field name. None for anything else."""
    if type(value) in _SCALARS:
        return None
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, _MAPPINGS):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    return None


def rebuild(model: Any, items: dict[Any, Any]) -> Any:
    """A container like `model` that holds `items`. It may be `items` itself."""
    if type(model) is dict:
        return items
    if isinstance(model, _SEQUENCES):
        return like_sequence(model, list(items.values()))
    if isinstance(model, UserDict | defaultdict):
        result = copy.copy(model)  # keeps what the constructor was given beside the items
        result.update(items)
        return result
    if isinstance(model, Mapping):
        make: Any = type(model)
        return make(**items) if dataclasses.is_dataclass(model) else make(items)
    result = copy.copy(model)
    for name, item in items.items():
        object.__setattr__(result, name, item)  # a dataclass may be frozen
    return result


def like_sequence(model: Any, items: list[Any]) -> Any:
    return model._make(items) if hasattr(model, "_make") else type(model)(items)


def path_to(path: str, container: Any, key: Any) -> str:
    """How Python would spell an item, for error messages."""
    return f"{path}[{key!r}]" if isinstance(container, _INDEXED) else f"{path}.{key}"


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif items := items_of(value):
        for item in items.values():
            yield from tensors_in(item)


def holds_tensors(value: Any) -> bool:
    return next(tensors_in(value), None) is not None


def is_cache(value: Any) -> bool:
    """An iterable over tensors that can be built from such an iterable, as transformers' are."""
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | set | frozenset | range)
        and not hasattr(value, "__array__")
        and iter(value) is not value
        and holds_tensors(list(value))
    )


def refuse_packed(value: Any, path: str) -> None:
    if isinstance(value, PackedSequence):
        raise TypeError(
            f"gpucomm.DataParallel: {path} is a PackedSequence, whose rows mix the sequences of "
            "the batch. Pass and return padded tensors with their lengths, and pack inside forward"
        )
