"""Runs one case. Fields have nccl-tests' names; times are in µs and bandwidths in GB/s."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from gpucomm import _C
from gpucomm._timing import Call, Stopwatch
from gpucomm.cli.bench.case import Case, Trial
from gpucomm.cli.bench.options import NCCL_DTYPE_NAMES

_SECONDS_FOR_A_TIMING = 0.05
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 3, 200
# Rivals take turns, so that a noisy spell hits both.
_ROUNDS_WHEN_COMPARING = 5


@dataclass(frozen=True)
class Method:
    iterations: int | None
    warm_up: int
    checks: int
    compare: bool


@dataclass(frozen=True)
class Throughput:
    time: float
    alg_bw: float
    bus_bw: float
    nwrong: int | None


@dataclass(frozen=True)
class Latency:
    median: float
    p99: float


@dataclass(frozen=True)
class Baseline:
    name: str
    time: float
    bus_bw: float
    ratio: float
    """Its time over ours, so that above 1 gpucomm is faster."""


@dataclass(frozen=True)
class Row:
    collective: str
    size: int
    count: int
    type: str
    redop: str
    root: int
    iterations: int
    transport: str
    out_of_place: Throughput
    in_place: Throughput | None
    latency: Latency
    torch: Baseline | None

    @property
    def wrong(self) -> int:
        return sum(part.nwrong or 0 for part in (self.out_of_place, self.in_place) if part)


def measure(case: Case, method: Method) -> Row:
    stopwatch = Stopwatch(case.ranks)
    wrong = count_wrong(case.out_of_place, method.checks)
    rivals = [case.out_of_place(0).call, *([case.baseline()] if method.compare else [])]
    for rival in rivals:
        _warm_up(rival, method)
    _C.health.take_transports()
    latencies = sorted(1e6 * each for each in _latencies(stopwatch, rivals[0], method.iterations))
    iterations = len(latencies)
    transport = "+".join(_C.health.take_transports()) or "none"
    rounds = [
        [stopwatch.pipelined(rival, iterations) for rival in rivals]
        for _ in range(_ROUNDS_WHEN_COMPARING if method.compare else 1)
    ]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    del rivals, rival  # their buffers make room for those of the next part
    dtype = str(case.dtype).removeprefix("torch.")
    return Row(
        collective=case.name,
        size=case.size,
        count=case.count,
        type=NCCL_DTYPE_NAMES.get(dtype, dtype),
        redop=case.op,
        root=case.root,
        iterations=iterations,
        transport=transport,
        out_of_place=_throughput(case, ours, wrong),
        in_place=_measure_in_place(case, method, iterations),
        latency=Latency(statistics.median(latencies), latencies[math.ceil(0.99 * iterations) - 1]),
        torch=_baseline(case, theirs[0], ours) if theirs else None,
    )


def count_wrong(
    make_trial: Callable[[int], Trial | None], checks: int, seed: int = 1
) -> int | None:
    """Each check has new data, or memory left from an earlier call could pass for a result."""
    trials = filter(None, map(make_trial, range(seed, seed + checks)))
    return sum(trial.count_wrong(trial.call()) for trial in trials) if checks else None


def _measure_in_place(case: Case, method: Method, iterations: int) -> Throughput | None:
    trial = case.in_place(0)
    if trial is None:
        return None
    _warm_up(trial.call, method)
    seconds = Stopwatch(case.ranks).pipelined(trial.call, iterations)
    del trial
    return _throughput(case, seconds, count_wrong(case.in_place, method.checks, 1 + method.checks))


def _warm_up(call: Call, method: Method) -> None:
    for _ in range(method.warm_up):
        call()


def _latencies(stopwatch: Stopwatch, call: Call, iterations: int | None) -> list[float]:
    times = [stopwatch.latency(call) for _ in range(iterations or _FEWEST_ITERATIONS)]
    while not iterations and len(times) < _MOST_ITERATIONS and sum(times) < _SECONDS_FOR_A_TIMING:
        times.append(stopwatch.latency(call))
    return times


def _throughput(case: Case, seconds: float, wrong: int | None) -> Throughput:
    bandwidth = case.size / seconds / 1e9
    return Throughput(1e6 * seconds, bandwidth, bandwidth * case.bus_factor, wrong)


def _baseline(case: Case, seconds: float, ours: float) -> Baseline:
    theirs = _throughput(case, seconds, None)
    return Baseline(case.baseline_name, theirs.time, theirs.bus_bw, seconds / ours)
