"""Wrappers that tell DataParallel how an argument or an output relates to the batch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpucomm._arguments import as_int
from gpucomm.parallel import containers


@dataclass(frozen=True, eq=False)
class Split:
    """Marks a list with one item for each sample, or a tensor with its batch along `dim`.

    Each replica gets its own part of the value, without the marker. In a module's output, the
    replicas' parts are joined.
    """

    value: Tensor | list[Any] | tuple[Any, ...]
    dim: int | None = None
    """A tensor's batch dimension. By default, DataParallel's."""

    def __post_init__(self) -> None:
        if not isinstance(self.value, Tensor | list | tuple):
            raise TypeError(
                f"gpucomm.Split: value is a {type(self.value).__name__}, "
                "but must be a tensor, a list or a tuple"
            )
        if self.dim is not None:
            as_int(self.dim, "dim")
            if not isinstance(self.value, Tensor):
                raise ValueError(
                    f"gpucomm.Split: dim is {self.dim}, but a {type(self.value).__name__} is split "
                    "by item. To split the tensors in it, mark each of them"
                )


@dataclass(frozen=True, eq=False)
class Whole:
    """Marks a value that has nothing to do with the batch.

    Each replica gets all of it, with its tensors on that replica's device. In a module's output,
    the first replica's value is taken.
    """

    value: Any


def without_markers(value: Any) -> Any:
    """What a module gets, or returns, when there is nothing to split."""
    if isinstance(value, Split | Whole):
        return value.value
    items = containers.items_of(value)
    if not items:
        return value
    stripped = {key: without_markers(item) for key, item in items.items()}
    if all(stripped[key] is item for key, item in items.items()):
        return value
    return containers.rebuild(value, stripped)
