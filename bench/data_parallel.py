"""A training step of gpucomm.DataParallel beside torch.nn.DataParallel's, as a Markdown table.

On simulated GPUs: python tests/simulator/run.py --devices 8 bench/data_parallel.py
On real ones:      python bench/data_parallel.py    (one GPU serves as two ranks)
"""

import argparse
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import gpucomm
from measure import IS_SIMULATED, median_ms, print_header, print_row, standing
from models import SMALL, WORKLOADS

if IS_SIMULATED:
    import cudasim

Wrapper = nn.DataParallel[nn.Module]


def step(wrapper: Wrapper, batch: Tensor) -> None:
    wrapper.zero_grad()
    wrapper(batch).square().mean().backward()


def replicate(wrapper: Wrapper) -> None:
    """Includes freeing the replicas, which every step pays for too."""
    wrapper.replicate(wrapper.module, wrapper.device_ids)


def count_calls(wrapper: Wrapper, batch: Tensor) -> "cudasim.Report":
    with cudasim.watch() as report:
        step(wrapper, batch)
    if report.races:
        raise SystemExit(f"{type(wrapper).__module__} has a race: {report.races[0]}")
    return report


def count_early_reduces(wrapper: Wrapper, batch: Tensor) -> str:
    """Backward ends when the last replica has the gradient of the model's first parameter."""
    first_layer = next(layer for layer in wrapper.module.modules() if layer._parameters)
    launched: list[int] = []
    lock = threading.Lock()

    def note_launches(_: object = None) -> None:
        with lock:
            launched.append(cudasim.take_report().nccl_collectives)

    def watch_weight(replica: Any, _: object) -> None:
        replica.weight.register_hook(note_launches)

    with first_layer.register_forward_pre_hook(watch_weight):
        loss = wrapper(batch).square().mean()
    cudasim.take_report()
    loss.backward()
    note_launches()
    return f"{sum(launched[:-1])} of {sum(launched)}"


def reserved_mib(wrapper: Wrapper, batch: Tensor, steps: int) -> str:
    """The most that any GPU's allocator holds, after a tenth of the steps and after all."""
    torch.cuda.empty_cache()
    readings = []
    for done in range(1, steps + 1):
        step(wrapper, batch)
        if done in (max(1, steps // 10), steps):
            readings.append(max(map(torch.cuda.memory_reserved, wrapper.device_ids)) >> 20)
    return " → ".join(map(str, readings))


def print_comparison(model: str, figure: str, values: Sequence[float], digits: int) -> None:
    theirs, ours = values
    ratio = f"{theirs / ours:.2f}x" if ours else ""
    print_row(model, figure, f"{theirs:,.{digits}f}", f"{ours:,.{digits}f}", ratio)


def compare_graphs(name: str, wrappers: list[Wrapper], batch: Tensor, repeats: int) -> None:
    rivals = [functools.partial(step, wrapper, batch) for wrapper in wrappers]
    if not IS_SIMULATED:
        print_comparison(
            name, "With graphs: step, wall ms", median_ms(rivals, repeats, wait=True), 1
        )
        return
    with cudasim.replays_skipped():
        times = median_ms(rivals, repeats, wait=False)
    print_comparison(name, "With graphs: host ms without replayed kernels", times, 1)
    calls = [count_calls(wrapper, batch).device_calls for wrapper in wrappers]
    print_comparison(name, "With graphs: device calls", calls, 0)


def compare(name: str, ranks: list[int], options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, batch = WORKLOADS[name](options.rows * len(ranks))
    batch = batch.cuda()
    wrappers: list[Wrapper] = [
        wrap(copy.deepcopy(model).cuda(), ranks) for wrap in (nn.DataParallel, gpucomm.DataParallel)
    ]

    def time_each(action: Callable[..., None], *args: Tensor, wait: bool) -> list[float]:
        rivals = [functools.partial(action, wrapper, *args) for wrapper in wrappers]
        return median_ms(rivals, options.repeats, wait=wait)

    print_comparison(name, "`replicate`, host ms", time_each(replicate, wait=False), 1)
    print_comparison(name, "Step, wall ms", time_each(step, batch, wait=True), 1)
    if IS_SIMULATED:
        reports = [count_calls(wrapper, batch) for wrapper in wrappers]
        print_comparison(name, "Event calls", [report.event_calls for report in reports], 0)
        print_comparison(name, "Host waits", [report.host_waits for report in reports], 0)
        early = [count_early_reduces(wrapper, batch) for wrapper in wrappers]
        print_row(name, "Reduces launched before backward ends", *early, "")
    graphed = gpucomm.DataParallel(copy.deepcopy(model).cuda(), ranks, graphs=True)
    compare_graphs(name, [wrappers[0], graphed], batch, options.repeats)
    if name == "mlp" and options.steps:
        figure = f"MiB reserved, step {max(1, options.steps // 10)} → {options.steps}"
        print_row(name, figure, "", reserved_mib(wrappers[1], batch, options.steps), "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=SMALL)
    parser.add_argument("--rows", type=int, default=2, help="of the batch, for each rank")
    parser.add_argument("--repeats", type=int, default=20, help="timed runs for each median")
    parser.add_argument("--steps", type=int, default=1000, help="over which memory is watched")
    options = parser.parse_args()
    warnings.filterwarnings("error", "gpucomm")  # such as a model that was not captured
    gpus = torch.cuda.device_count()
    if gpus == 0:
        parser.error("there is no GPU; run this on the simulator")
    ranks = list(range(gpus)) if gpus > 1 else [0, 0]
    print(
        f"Ranks {ranks}, {options.rows} rows each, torch {torch.__version__}. "
        f"All figures are {standing()}.\n"
    )
    print_header("Model", "Figure", "nn.DataParallel", "gpucomm", "Gain")
    for name in options.models:
        compare(name, ranks, options)


if __name__ == "__main__":
    main()
