"""Where the replicas of one forward wait for each other, to sum a tensor over all of them."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpucomm import _C


class Abandoned(BaseException):
    """Releases a replica from a meeting that another has failed to reach."""


class Meeting:
    """The ranks of a lane take turns, in rank order, and hand over whenever one has to wait."""

    def __init__(
        self, lanes: Sequence[Sequence[int]], devices: list[torch.device], is_short_batch: bool
    ) -> None:
        self._changed = threading.Condition()
        self._next = {
            rank: lane[(i + 1) % len(lane)] for lane in lanes for i, rank in enumerate(lane)
        }
        self._running = {lane[0] for lane in lanes}
        self._streams = [
            torch.cuda.current_stream(device) if device.type == "cuda" else None
            for device in devices
        ]
        self._is_short_batch = is_short_batch
        self._arrived: dict[int, tuple[object, Tensor]] = {}
        self._totals: dict[int, Tensor] = {}
        self._finished: set[int] = set()
        self._is_abandoned = False

    def start(self, rank: int) -> None:
        with self._changed:
            self._wait_until(lambda: rank in self._running)

    def finish(self, rank: int) -> None:
        with self._changed:
            self._finished.add(rank)
            self._hand_over(rank)

    def abandon(self) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def sum(self, rank: int, place: object, tensor: Tensor) -> Tensor:
        """Wait until every rank has come to `place`, and return the sum of their tensors."""
        shared = self._streams[rank]
        if shared is None or (own := torch.cuda.current_stream(tensor.device)) == shared:
            return self._sum(rank, place, tensor)
        # Whichever thread comes last launches the sum, and it knows only the caller's streams.
        shared.wait_stream(own)
        with torch.cuda.stream(shared):
            total = self._sum(rank, place, tensor)
        own.wait_stream(shared)
        total.record_stream(own)
        return total

    def _sum(self, rank: int, place: object, tensor: Tensor) -> Tensor:
        with self._changed:
            self._check_open()
            if any(other is not place for other, _ in self._arrived.values()):
                raise _out_of_step(f"replica {rank} reached another layer than the others")
            self._arrived[rank] = place, tensor
            if len(self._arrived) == len(self._next):
                terms = [self._arrived.pop(number)[1] for number in range(len(self._next))]
                with _C.PassingDeviceSet(self._is_short_batch):
                    self._totals.update(enumerate(_C.all_reduce(terms)))
            self._hand_over(rank)
            self._wait_until(lambda: self._may_go_on(rank))
            if rank not in self._totals:
                raise _out_of_step(f"replica {min(self._finished)} finished without this layer")
            return self._totals.pop(rank)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        # Python misses a Ctrl-C that comes just as an untimed wait begins.
        while not (self._is_abandoned or is_ready()):
            self._changed.wait(0.05)
        self._check_open()

    def _may_go_on(self, rank: int) -> bool:
        return rank in self._running if rank in self._totals else bool(self._finished)

    def _hand_over(self, rank: int) -> None:
        self._running.discard(rank)
        self._running.add(self._next[rank])
        self._changed.notify_all()

    def _check_open(self) -> None:
        if self._is_abandoned:
            raise Abandoned


def _out_of_step(what: str) -> RuntimeError:
    return RuntimeError(
        f"gpucomm.SyncBatchNorm: {what}, but all replicas must run the same layers in one order"
    )


class Seat(NamedTuple):
    meeting: Meeting
    rank: int


# Set while a replica's forward runs, if the model has a layer that meets.
current_seat = contextvars.ContextVar[Seat | None]("current_seat", default=None)
