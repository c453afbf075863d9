"""Wall times of calls that queue work on GPUs, in seconds."""

import time
from collections.abc import Callable, Iterable

import torch

Call = Callable[[], object]


class Stopwatch:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._gpus = {device for device in devices if device.type == "cuda"}

    def pipelined(self, call: Call, iterations: int) -> float:
        """The time for each call when they are queued back to back, with one wait at the end."""
        self._wait()
        start = time.perf_counter()
        for _ in range(iterations):
            call()
        self._wait()
        return (time.perf_counter() - start) / iterations

    def latency(self, call: Call) -> float:
        """The time from one call on idle devices until all of them have finished."""
        return self.pipelined(call, 1)

    def _wait(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
