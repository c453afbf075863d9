"""How time and memory grow with a job that is ten times as large. Linear growth gives 10."""

import functools
import gc
from collections.abc import Callable

import torch

import gpucomm
from measure import median_ms, print_header, print_row
from wide.steps import FirstOfNested, nested, stack, train


def _jobs(ranks: list[int], scale: int) -> dict[str, Callable[[], Callable[[], object]]]:
    """Each function sets a job up, and returns the call to time."""

    def step(model: torch.nn.Module, batch: object, graphs: bool = False) -> Callable[[], None]:
        return functools.partial(
            train, gpucomm.DataParallel(model.cuda(), ranks, graphs=graphs), batch
        )

    def ones(count: int, size: int) -> list[list[torch.Tensor]]:
        return [[torch.ones(size, device=rank) for _ in range(count)] for rank in ranks]

    return {
        "Layers of a step": lambda: step(stack(50 * scale), nested(0)),
        "Layers of a graphed step": lambda: step(stack(50 * scale), nested(0), graphs=True),
        "Arguments of a step": lambda: step(
            FirstOfNested(23, 23), [nested(0) for _ in range(20 * scale)]
        ),
        "Tensors of `reduce_add_coalesced`": lambda: functools.partial(
            gpucomm.reduce_add_coalesced, ones(1000 * scale, 3), 0
        ),
        "Bytes of `gather` to the CPU": lambda: functools.partial(
            gpucomm.gather, [own[0] for own in ones(1, scale << 21)], 0, None
        ),
    }


def _cost(set_up: Callable[[], Callable[[], object]]) -> tuple[float, int]:
    gc.collect()
    before = torch.cuda.memory_allocated(0)
    torch.cuda.reset_peak_memory_stats(0)
    (milliseconds,) = median_ms([set_up()], 5, wait=True)
    return milliseconds, torch.cuda.max_memory_allocated(0) - before


def print_table(ranks: list[int]) -> None:
    print_header("Ten times the", "Time", "Peak memory on the first GPU")
    for (name, small), large in zip(
        _jobs(ranks, 1).items(), _jobs(ranks, 10).values(), strict=True
    ):
        print_row(
            name,
            *(f"{big / usual:.1f}x" for usual, big in zip(_cost(small), _cost(large), strict=True)),
        )
