"""Turns options into the cases to run, or refuses them before any has started."""

import argparse
import bisect
import dataclasses
import functools
import itertools

import psutil
import torch

from gpucomm import _C
from gpucomm._arguments import CPU, as_device
from gpucomm.cli import UsageError
from gpucomm.cli.bench import rooted, symmetric
from gpucomm.cli.bench.case import Case
from gpucomm.cli.bench.options import COLLECTIVES, MOST_RANKS
from gpucomm.cli.bench.training import GraphedStep, TrainingStep
from gpucomm.cli.values import format_size

Ranks = tuple[torch.device, ...]

KINDS: dict[str, type[Case]] = {
    "broadcast": rooted.Broadcast,
    "scatter": rooted.Scatter,
    "gather": rooted.Gather,
    "reduce_add": rooted.ReduceAdd,
    "all_reduce": symmetric.AllReduce,
    "all_gather_into_tensor": symmetric.AllGather,
    "reduce_scatter": symmetric.ReduceScatter,
    "all_to_all_single": symmetric.AllToAll,
    "broadcast_coalesced": rooted.BroadcastCoalesced,
    "reduce_add_coalesced": rooted.ReduceAddCoalesced,
    "broadcast_from_host": rooted.Broadcast,
    "scatter_from_host": rooted.Scatter,
    "gather_to_host": rooted.Gather,
    "reduce_add_to_host": rooted.ReduceAdd,
    "data_parallel": TrainingStep,
    "data_parallel_graphs": GraphedStep,
}
_CPU_RANKS = 4
_MOST_CASES = 20_000


def choose_ranks(count: int | None = None, devices: str | None = None) -> tuple[Ranks, str | None]:
    """The ranks, and a notice if they are not what one would assume."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if devices is not None:
        return _parse_ranks(devices, gpus), None
    if gpus == 0:
        count = count or _CPU_RANKS
        return (CPU,) * count, f"No GPU was found, so this uses {count} CPU rank(s)."
    if gpus == 1 and count is None:
        return _parse_ranks("0,0", gpus), "There is one GPU, so it serves as two ranks."
    if count is not None and count > gpus:
        raise UsageError(
            f"-g is {count}, but there are only {gpus} GPU(s); --devices 0,0 repeats one"
        )
    return tuple(torch.device("cuda", index) for index in range(count or gpus)), None


def choose_cases(options: argparse.Namespace, ranks: Ranks, sizes: list[int]) -> list[Case]:
    if options.root is not None and options.root >= len(ranks):
        raise UsageError(f"-r is {options.root}, but must be below the {len(ranks)} ranks")
    named = list(dict.fromkeys(itertools.chain.from_iterable(options.collectives)))
    is_everything = len(named) in (0, len(COLLECTIVES))
    cases: list[Case] = []
    for name in named or COLLECTIVES:
        if is_everything and name.endswith("_host") and set(ranks) == {CPU}:
            continue  # it would repeat the plain case
        variants = _variants(name, options, ranks)
        possible = [case for case in variants if not case.obstacle()]
        if not possible and not is_everything:
            raise UsageError(variants[0].obstacle())
        if len(cases) + len(possible) * len(sizes) > _MOST_CASES:
            raise UsageError(f"these options ask for over {_MOST_CASES:,} rows; choose fewer")
        for variant in possible:
            # Sizes are rounded to whole elements, so small ones may coincide.
            sized = (dataclasses.replace(variant, requested_size=size) for size in sizes)
            cases += {case.size: case for case in sized}.values()
    return cases


def one_of_each(ranks: Ranks, size: int) -> list[Case]:
    options = argparse.Namespace(collectives=[], datatype=["float32"], op=["sum"], root=0)
    return choose_cases(options, ranks, [size])


def fitting(cases: list[Case], may_drop: bool) -> list[Case]:
    """The cases that fit in memory. Unless `may_drop`, all must."""
    free_bytes = functools.cache(_free_bytes)

    def shortage(case: Case) -> str:
        for device, needed in case.footprint().items():
            if needed > free_bytes(device):
                return (
                    f"{case.name} of {format_size(case.size)} needs about {format_size(needed)} on "
                    f"{device}, but {format_size(free_bytes(device))} is free; choose smaller sizes"
                )
        return ""

    kept = []
    for _, group in itertools.groupby(
        cases, lambda case: (case.name, case.dtype, case.op, case.root)
    ):
        by_size = list(group)
        count = bisect.bisect(by_size, False, key=lambda case: bool(shortage(case)))
        if count < len(by_size) and not (may_drop and count):
            raise UsageError(shortage(by_size[count]))
        kept += by_size[:count]
    return kept


def _parse_ranks(text: str, gpus: int) -> Ranks:
    try:
        ranks = [as_device(word, "--devices") for word in text.strip(", ").split(",")]
        if len(ranks) > MOST_RANKS:
            raise ValueError(f"--devices has {len(ranks)} ranks, but may have up to {MOST_RANKS}")
    except ValueError as error:
        raise UsageError(error) from None
    for rank in ranks:
        if rank != CPU and (rank.type != "cuda" or (rank.index or 0) >= gpus):
            raise UsageError(f"--devices has {rank}, but may have only cpu and the {gpus} GPU(s)")
    return tuple(_C.check_devices(ranks, "--devices"))


def _variants(name: str, options: argparse.Namespace, ranks: Ranks) -> list[Case]:
    kind = KINDS[name]
    ops = dict.fromkeys(options.op) if kind.ops else ["none"]
    roots = range(len(ranks)) if options.root is None else [options.root]
    if not kind.has_root or name.endswith("_host"):
        roots = [-1]
    return [
        kind(name, ranks, 1, getattr(torch, dtype), op, root)
        for dtype, op, root in itertools.product(dict.fromkeys(options.datatype), ops, roots)
    ]


def _free_bytes(device: torch.device) -> int:
    if device == CPU:
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info(device)[0]
