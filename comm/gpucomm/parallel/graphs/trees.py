"""Separating the tensors of arguments and outputs from what holds them."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from gpucomm.parallel import containers


class Tree:
    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        """Each once, so that a tensor which stands twice is one tensor again in `rebuild`."""
        self.others: list[Any] = []
        """The values that are neither tensors nor containers."""
        self.outline: list[Any] = []
        """With `others`, all that there is to the value apart from its tensors. Depth first, it has
        a tensor's index, a container's type and keys, a cache's class, or None for another value.
        """
        self._models: list[Any] = []  # the containers and the other values, in that same order
        self._indices: dict[int, int] = {}
        self._visit(value)

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        """The value, with `tensors` in place of its own."""
        return _build(iter(self.outline), iter(self._models), tensors)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            index = self._indices.setdefault(id(value), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            self.outline.append(index)
        elif (items := containers.items_of(value)) is not None:
            self.outline.append((type(value), *items))
            self._models.append(value)
            for item in items.values():
                self._visit(item)
        else:
            self._visit_other(value)

    def _visit_other(self, value: Any) -> None:
        self.outline.append(None)
        self._models.append(value)
        self.others.append(value)


class OutputTree(Tree):
    def _visit_other(self, value: Any) -> None:
        if containers.is_cache(value):
            self.outline.append(type(value))
            self._visit(list(value))
        else:
            super()._visit_other(value)


def _build(outline: Iterator[Any], models: Iterator[Any], tensors: Sequence[Tensor]) -> Any:
    match next(outline):
        case int(index):
            return tensors[index]
        case (_, *keys):
            model = next(models)
            return containers.rebuild(
                model, {key: _build(outline, models, tensors) for key in keys}
            )
        case None:
            return next(models)
        case make_cache:
            return make_cache(_build(outline, models, tensors))
