"""A model's tensors at fixed addresses on every rank, where graphs can read them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpucomm import _C


def places_of(tensors: Iterable[Tensor]) -> tuple[Any, ...]:
    return tuple((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)


class _Part(NamedTuple):
    bucket: _C.Bucket
    flats: list[Tensor]  # on the ranks after the first
    holds_parameters: bool


class Mirror:
    """The first rank has the model's own memory, and the others have flat copies of it."""

    def __init__(self, masters: list[Tensor], devices: list[torch.device]) -> None:
        self.places = places_of(masters)
        self._parts: list[_Part] = []
        with torch.inference_mode(False):
            # `.data` has its own version counter, so a capture leaves the model's alone.
            self._sources = [master.data for master in masters]
            for of_parameters in (True, False):
                chosen = [
                    source if isinstance(master, nn.Parameter) == of_parameters else None
                    for source, master in zip(self._sources, masters, strict=True)
                ]
                for bucket in _C.plan_buckets(chosen, _C.DEFAULT_BUFFER_SIZE):
                    flats = [bucket.empty(device) for device in devices[1:]]
                    self._parts.append(_Part(bucket, flats, of_parameters))

    def tensors_of(self, rank: int) -> list[Tensor]:
        if rank == 0:
            return self._sources
        views: dict[int, Tensor] = {}
        with torch.inference_mode(False):
            for bucket, flats, _ in self._parts:
                views |= bucket.views(flats[rank - 1])
        return [views[index] for index in range(len(views))]

    def refill(self, *, with_parameters: bool = True) -> None:
        """Send the model's present values to all ranks."""
        for bucket, flats, holds_parameters in self._parts:
            if flats and (with_parameters or not holds_parameters):
                flat = bucket.flatten(self._sources)
                assert flat is not None
                _C.broadcast_out(flat, flats)
