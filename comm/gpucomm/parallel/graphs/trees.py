"""Separating the tensors of arguments and outputs from what holds them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gpucomm.parallel import containers

_Builder = Callable[[Sequence[Tensor]], Any]


class Tree:
    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        """Each once, so that a tensor which stands twice is one tensor again in `rebuild`."""
        self.others: list[Any] = []
        """The values that are neither tensors nor containers."""
        self.outline: list[Any] = []
        """With `others`, all that there is to the value apart from its tensors."""
        self._indices: dict[int, int] = {}
        self.rebuild = self._visit(value)

    def _visit(self, value: Any) -> _Builder:
        if isinstance(value, Tensor):
            index = self._indices.setdefault(id(value), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            self.outline.append(index)
            return lambda tensors: tensors[index]
        if (items := containers.items_of(value)) is not None:
            self.outline.append((type(value), *items))
            builders = {key: self._visit(item) for key, item in items.items()}
            return lambda tensors: containers.rebuild(
                value, {key: build(tensors) for key, build in builders.items()}
            )
        return self._visit_other(value)

    def _visit_other(self, value: Any) -> _Builder:
        self.outline.append(None)
        self.others.append(value)
        return lambda _: value


class OutputTree(Tree):
    def _visit_other(self, value: Any) -> _Builder:
        if not containers.is_cache(value):
            return super()._visit_other(value)
        make, build = type(value), self._visit(list(value))
        return lambda tensors: make(build(tensors))
