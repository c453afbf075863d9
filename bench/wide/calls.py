"""The primitives on tensors that nothing was tuned on, through gpucomm and gpucomm.compat."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.cuda import comm, nccl

import gpucomm
from measure import HOST_TIME, IS_SIMULATED, Rivals, median_ms, transfer_ms
from wide import Row

# Each makes a tensor of about this many rows, and says which dimension to split.
LAYOUTS: dict[str, tuple[Callable[[int, Any], Tensor], int]] = {
    "odd size": (lambda rows, device: torch.ones(rows, 77, device=device), 0),
    "half": (lambda rows, device: torch.ones(rows, 155, device=device, dtype=torch.half), 0),
    "channels_last": (
        lambda rows, device: torch.ones(rows, 5, 5, 3, device=device).permute(0, 3, 1, 2),
        0,
    ),
    "strided": (lambda rows, device: torch.ones(rows, 2, 77, device=device)[:, 0], 0),
    "dim=1": (lambda rows, device: torch.ones(7, 11 * rows, device=device), 1),
}


def _rivals(module: Any, layout: str, rows: int, ranks: list[int]) -> dict[str, Rivals]:
    make, dim = LAYOUTS[layout]
    wholes = [make(rows, rank) for rank in ranks]
    pieces = [make(rows // len(ranks), rank) for rank in ranks]
    on_cpu = make(rows, "cpu")
    calls: dict[str, Callable[[Any], object]] = {
        "broadcast": lambda m: m.broadcast(wholes[0], ranks),
        "scatter": lambda m: m.scatter(wholes[0], ranks, dim=dim),
        "gather": lambda m: m.gather(pieces, dim, 0),
        "reduce_add": lambda m: m.reduce_add(wholes, 0),
        "scatter from the CPU": lambda m: m.scatter(on_cpu, ranks, dim=dim),
        "gather to the CPU": lambda m: m.gather(pieces, dim, "cpu"),
    }
    rivals: dict[str, Rivals] = {
        name: (functools.partial(call, comm), functools.partial(call, module))
        for name, call in calls.items()
    }
    if module is gpucomm and wholes[0].is_contiguous() and len(set(ranks)) > 1:
        rivals["all_reduce"] = (
            lambda: nccl.all_reduce(wholes),
            lambda: gpucomm.all_reduce(wholes, out=wholes),
        )
    return rivals


def rows(ranks: list[int]) -> Iterator[Row]:
    for module, layouts in ((gpucomm, list(LAYOUTS)), (gpucomm.compat, ["odd size"])):
        for layout in layouts:
            where = f"{layout}, {len(ranks)} ranks"
            for name, rivals in _rivals(module, layout, 17, ranks).items():
                peer, own = median_ms(rivals, 200, wait=False)
                yield Row(f"{module.__name__} {name}, 5 KiB, {where}", peer, own, HOST_TIME)
            for name, rivals in _rivals(module, layout, 60_001, ranks).items():
                peer, own = transfer_ms(rivals)
                label = "modelled" if IS_SIMULATED else "measured"
                yield Row(f"{module.__name__} {name}, 18 MiB, {where}", peer, own, label)
    tiny = [[torch.ones(1 + i % 7, device=rank) for i in range(10_000)] for rank in ranks]
    coalesced: dict[str, Callable[[Any], object]] = {
        "broadcast_coalesced": lambda m: m.broadcast_coalesced(tiny[0], ranks),
        "reduce_add_coalesced": lambda m: m.reduce_add_coalesced(tiny, 0),
    }
    for name, call in coalesced.items():
        peer, own = median_ms([functools.partial(call, m) for m in (comm, gpucomm)], 3, wait=False)
        yield Row(f"gpucomm {name}, 10,000 tensors, {len(ranks)} ranks", peer, own, HOST_TIME)
