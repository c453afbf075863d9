"""A model's tensors at fixed addresses on every rank, where graphs can read them."""

from typing import Any

import torch
from torch import Tensor

from gpucomm import _C


def places_of(tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)


class Mirror:
    """The first rank has the model's own memory, and the others have flat copies of it."""

    def __init__(self, masters: list[Tensor], devices: list[torch.device]) -> None:
        self.places = places_of(masters)
        self._devices = devices
        with torch.inference_mode(False):
            # `.data` has its own version counter, so a capture leaves the model's alone.
            self._sources = [master.data for master in masters]
            self._buckets = _C.plan_buckets(self._sources, _C.DEFAULT_BUFFER_SIZE)
            self._flats = [self._allocate(bucket) for bucket in self._buckets]

    def _allocate(self, bucket: _C.Bucket) -> list[Tensor]:
        flat = bucket.flatten(self._sources)
        assert flat is not None
        return [torch.empty_like(flat, device=device) for device in self._devices[1:]]

    def tensors_of(self, rank: int) -> list[Tensor]:
        if rank == 0:
            return self._sources
        views: dict[int, Tensor] = {}
        with torch.inference_mode(False):
            for bucket, flats in zip(self._buckets, self._flats, strict=True):
                views |= bucket.views(flats[rank - 1])
        return [views[index] for index in range(len(views))]

    def refill(self, ranks: int) -> None:
        """Send the model's present values to the first `ranks` ranks."""
        if ranks == 1:
            return
        for bucket, flats in zip(self._buckets, self._flats, strict=True):
            flat = bucket.flatten(self._sources)
            assert flat is not None
            _C.broadcast_out(flat, flats[: ranks - 1])

    def is_outdated_by(self, other: "Mirror") -> bool:
        """Whether tensors were replaced, as opposed to added or left out."""
        own, others = set(self.places), set(other.places)
        return not (own <= others or others <= own)
