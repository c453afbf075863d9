"""Adding up the gradients that backward graphs leave behind."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gpucomm import _C


class Gradients(NamedTuple):
    """What a backward graph leaves in its memory. The next replay overwrites it."""

    flats: list[Tensor | None]  # one for each bucket of parameters
    used: frozenset[int]  # the parameters that have a gradient
    of_inputs: list[Tensor | None]


class GradientSums:
    def __init__(self, parameters: list[Tensor], buckets: list[_C.Bucket], ranks: int) -> None:
        self.parameters, self._buckets, self._ranks = parameters, buckets, ranks
        self._flats: list[dict[int, Tensor]] = [{} for _ in buckets]  # by rank
        self._used: set[int] = set()

    def add(self, by_rank: Sequence[Gradients], *, outlasts_step: bool) -> None:
        """Add each rank's gradients to its own earlier ones, with no communication."""
        for rank, gradients in enumerate(by_rank):
            self._used |= gradients.used
            for sums, flat in zip(self._flats, gradients.flats, strict=True):
                if flat is None:
                    continue
                if rank in sums:
                    sums[rank].add_(flat)
                else:
                    sums[rank] = flat.clone() if outlasts_step else flat

    def totals(self) -> list[Tensor | None]:
        """Each parameter's gradient over all ranks, in new memory. None if no rank used it."""
        views: dict[int, Tensor] = {}
        for bucket, sums in zip(self._buckets, self._flats, strict=True):
            if sums:
                with _C.PassingDeviceSet(len(sums) < self._ranks):
                    total = _C.reduce_add(list(sums.values()), self.parameters[0].device)
                views |= bucket.views(total)
        return [views[i] if i in self._used else None for i in range(len(self.parameters))]
