"""Making code that builds `torch.nn.DataParallel` itself get ours."""

import functools
from typing import Any, Self

from torch import nn

from gpucomm.parallel.data_parallel import DataParallel


class Patch:
    """In force until `undo` is called, or its `with` block ends."""

    def undo(self) -> None:
        _in_force.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_in_force: set[Patch] = set()


def patch() -> Patch:
    """Make `torch.nn.DataParallel(...)` build a `gpucomm.DataParallel`, however it was imported.

    The class itself stays in place, so `isinstance` holds for wrappers built before and after.
    Other subclasses of it are left as they are.
    """
    # Python cannot take a __new__ away again, so it stays, and does nothing without a patch.
    nn.DataParallel.__new__ = staticmethod(_new)  # type: ignore[method-assign]
    handle = Patch()
    _in_force.add(handle)
    return handle


@functools.wraps(nn.DataParallel.__init__, assigned=())
def _new(cls: type[Any], *args: Any, **kwargs: Any) -> Any:
    # Copying and unpickling pass no arguments, and must keep the class.
    is_ours = _in_force and cls is nn.DataParallel and (args or kwargs)
    return object.__new__(DataParallel if is_ours else cls)
