"""Timing rivals side by side, and printing the result."""

import os
import statistics
import time
from collections.abc import Callable, Sequence

import torch

IS_SIMULATED = "CUDASIM_DEVICES" in os.environ
HOST_TIME = "simulated host time" if IS_SIMULATED else "measured host time"

if IS_SIMULATED:
    import cudasim

Call = Callable[[], object]
Rivals = tuple[Call, Call]  # the peer, then gpucomm


def wait_for_gpus() -> None:
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)


def median_ms(rivals: Sequence[Callable[[], object]], repeats: int, *, wait: bool) -> list[float]:
    """Each rival's median time. They alternate, so that a noisy spell hits all of them.

    With `wait`, a time includes the GPUs' work; without, it is the host's alone.
    """
    times: list[list[float]] = [[] for _ in rivals]
    warm_up = 3
    for _ in range(warm_up + repeats):
        for rival, own in zip(rivals, times, strict=True):
            wait_for_gpus()
            start = time.perf_counter()
            rival()
            if wait:
                wait_for_gpus()
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(own[warm_up:]) for own in times]


def transfer_ms(rivals: Rivals) -> list[float]:
    """Until the GPUs have finished: by the simulator's model, or else by the clock."""
    if not IS_SIMULATED:
        return median_ms(rivals, 20, wait=True)
    times = []
    for rival in rivals:
        rival()
        wait_for_gpus()
        with cudasim.watch() as report:
            rival()
        times.append(report.modelled_us / 1e3)
    return times


def standing() -> str:
    """What kind of figure this machine gives."""
    if IS_SIMULATED:
        return f"simulated, on {len(os.sched_getaffinity(0))} CPU cores"
    return f"measured, on {torch.cuda.get_device_name()}"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
