"""Running the replicas: at the same time where that is safe, and in turn where it is not."""

import contextlib
import contextvars
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpucomm import _C
from gpucomm.parallel.meeting import Abandoned, Meeting, Seat, current_seat
from gpucomm.parallel.recomputation import has_saved_tensor_hooks, outside_checkpoint

# How long Ctrl-C waits for a replica that does not respond, in seconds.
_GRACE = 2.0


def run_replicas(
    workers: _C.Workers,
    calls: Sequence[Callable[[], Any]],
    devices: list[torch.device],
    *,
    meets: bool,
    is_short_batch: bool,
) -> list[Any]:
    """Return the result of each rank's call, or raise the exception of the first that failed."""
    # Saved-tensor hooks may match tensors by the order in which they are saved.
    lanes = [list(range(len(devices)))] if has_saved_tensor_hooks() else _C.lanes_of(devices)
    meeting = None
    if meets:
        if current_seat.get() is not None:
            raise NotImplementedError(
                "gpucomm.SyncBatchNorm cannot span one DataParallel inside another"
            )
        # Each rank needs a thread to wait on. The meeting sees to the turns.
        meeting, lanes = Meeting(lanes, devices, is_short_batch), [[r] for r in range(len(calls))]
    step = _Step(calls, devices, meeting)
    tasks = []
    try:
        with outside_checkpoint():
            for lane in lanes[1:]:
                tasks.append(workers.start(functools.partial(step.run_on_worker, lane), devices))
            step.run(lanes[0])
        for task in tasks:
            task.wait()
    except BaseException:
        step.interrupt()
        for task in tasks:
            with contextlib.suppress(Abandoned):
                task.wait(_GRACE / len(tasks))
        raise
    return step.results()


class _Step:
    def __init__(
        self,
        calls: Sequence[Callable[[], Any]],
        devices: list[torch.device],
        meeting: Meeting | None,
    ) -> None:
        self._calls = calls
        self._devices = devices
        self._meeting = meeting
        self._contexts = [contextvars.copy_context() for _ in calls]
        self._outputs: list[Any] = [None] * len(calls)
        self._errors: dict[int, BaseException] = {}
        self._busy_threads: set[int] = set()
        self._is_interrupted = False

    def run(self, lane: list[int], catch: type[BaseException] = Exception) -> None:
        for rank in lane:
            try:
                self._outputs[rank] = self._contexts[rank].run(self._run_rank, rank)
            except Abandoned:
                return
            except catch as error:
                self._errors[rank] = error
                if self._meeting:
                    self._meeting.abandon()
                return

    def run_on_worker(self, lane: list[int]) -> None:
        self._busy_threads.add(threading.get_ident())
        try:
            if not self._is_interrupted:
                self.run(lane, catch=BaseException)
        finally:
            self._busy_threads.discard(threading.get_ident())

    def _run_rank(self, rank: int) -> Any:
        device = self._devices[rank]
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            if self._meeting is None:
                return self._calls[rank]()
            current_seat.set(Seat(self._meeting, rank))
            self._meeting.start(rank)
            output = self._calls[rank]()
            self._meeting.finish(rank)
            return output

    def interrupt(self) -> None:
        """Stop the other replicas, so that none is still running when Python exits."""
        self._is_interrupted = True
        self._errors.clear()
        if self._meeting:
            self._meeting.abandon()
        for thread in list(self._busy_threads):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread), ctypes.py_object(Abandoned)
            )

    def results(self) -> list[Any]:
        if not self._errors:
            return self._outputs
        rank = min(self._errors)
        try:
            raise _located(self._errors[rank], f"in replica {rank} on device {self._devices[rank]}")
        finally:
            self._errors.clear()  # their tracebacks lead back here


def _located(error: BaseException, where: str) -> BaseException:
    """The same exception, which now says where it arose."""
    has_plain_message = type(error).__str__ is BaseException.__str__ and len(error.args) == 1
    if has_plain_message and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({where})",)
    else:
        error.add_note(f"Raised {where}")
    return error
