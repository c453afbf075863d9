"""Turns what callers type into what the core takes, or says what is wrong with it."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gpucomm import _C

T = TypeVar("T")
Device = int | str | torch.device

CPU = torch.device("cpu")
# torch.device keeps its index in one byte, and lets a larger one wrap around.
_LARGEST_INDEX = 127
_INT_LIMIT = 1 << 63
# Lists of exactly these types are taken whole: item by item costs as much as a small transfer.
_NAMES = (str, torch.device)
_LISTS = (list, tuple, range)
_DEVICE_TYPES = frozenset({int, str, torch.device})
# As torch.distributed.ReduceOp spells them.
_REDUCTION_SYNONYMS = {"avg": "mean", "product": "prod"}


def as_int(value: Any, name: str) -> int:
    if type(value) is int and -_INT_LIMIT < value < _INT_LIMIT:
        return value
    if isinstance(value, torch.SymInt):
        return cast(int, value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            number = operator.index(value)
            if abs(number) >= _INT_LIMIT:
                raise ValueError(f"gpucomm: {name} is {number}, but must fit in 64 bits")
            return number
    raise TypeError(f"gpucomm: {name} is {value!r}, but must be an integer")


def as_tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"gpucomm: {name} is a {type(value).__name__}, but must be a tensor")
    return value


def as_stream(value: Any, name: str) -> torch.Stream | None:
    if value is not None and not isinstance(value, torch.Stream):
        raise TypeError(f"gpucomm: {name} is {value!r}, but must be a stream or None")
    return value


def as_device(value: Any, name: str) -> torch.device:
    """The core checks that the device exists, and resolves a bare "cuda"."""
    # torch 2.11 cannot trace hasattr on an integer.
    if isinstance(value, int) or (not isinstance(value, _NAMES) and hasattr(value, "__index__")):
        value = as_int(value, name)
    parse = _parse_device if is_dynamo_compiling() else _known_device
    device = parse(value) if isinstance(value, (int, *_NAMES)) else None
    if device is None:
        raise ValueError(
            f"gpucomm: {name} is {value!r}, but must be a GPU's index from 0 to {_LARGEST_INDEX}, "
            'a name such as "cuda:1" or "cpu", or a torch.device'
        )
    return device


def as_list(values: Any, name: str, convert: Callable[[Any, str], T]) -> list[T]:
    if isinstance(values, (Tensor, str)) or not isinstance(values, Iterable):
        raise TypeError(f"gpucomm: {name} is a {type(values).__name__}, but must be a list")
    items = list(values)
    try:
        return [convert(item, name) for item in items]
    except (TypeError, ValueError):
        pass  # naming every item would cost more than converting it, so that waits for a failure
    return [convert(item, f"{name}[{i}]") for i, item in enumerate(items)]


def as_reduction(value: Any) -> str:
    """The core checks that the name is one of its five."""
    name = value if isinstance(value, str) else getattr(getattr(value, "op", value), "name", None)
    if not isinstance(name, str):
        raise TypeError(f'gpucomm: op is {value!r}, but must be a name such as "sum"')
    name = name.strip().lower()
    return _REDUCTION_SYNONYMS.get(name, name)


def as_ints(values: Any, name: str) -> list[int]:
    return as_list(values, name, as_int)


def as_tensors(values: Any, name: str) -> Sequence[Tensor]:
    if not is_dynamo_compiling() and _C.are_tensors(values):
        return values
    return as_list(values, name, as_tensor)


def as_devices(values: Any, name: str) -> list[torch.device]:
    is_list = not is_dynamo_compiling() and type(values) in _LISTS
    if is_list and _DEVICE_TYPES.issuperset(map(type, values)):
        return list(_known_devices(tuple(values), name))
    return as_list(values, name, as_device)


def _parse_device(value: Device) -> torch.device | None:
    if type(value) is int:
        value = operator.index(value)  # makes it a constant, if it is being traced as a variable
    text = "".join(str(value).lower().split())
    index = text.removeprefix("cuda:")
    if index.isascii() and index.isdigit():
        if int(index) > _LARGEST_INDEX:
            return None
        text = f"cuda:{int(index)}"
    try:
        device = torch.device(text)
    except RuntimeError:
        return None
    return CPU if device.type == "cpu" else device


@functools.lru_cache(maxsize=1024)
def _known_device(value: Device) -> torch.device | None:
    device = _parse_device(value)
    if device is not None and device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.init()  # as Tensor.to does, so that seeds set earlier take effect
    return device


@functools.lru_cache(maxsize=1024)
def _known_devices(values: tuple[Device, ...], name: str) -> tuple[torch.device, ...]:
    return tuple(as_list(values, name, as_device))
