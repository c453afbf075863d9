"""The primitives beside `torch.cuda.comm`, `torch.cuda.nccl`, an `add_` loop and gloo.

python tests/simulator/run.py --devices 8 bench/primitives.py         # every target
python tests/simulator/run.py --devices 8 bench/primitives.py sweep   # all sizes, on 2 to 8 GPUs
python bench/primitives.py                                            # the CPU, and real GPUs
"""

import argparse
import ctypes
import functools
import os
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.cuda import comm, nccl

import gpucomm
from measure import (
    HOST_TIME,
    IS_SIMULATED,
    Rivals,
    median_ms,
    print_header,
    print_row,
    standing,
    transfer_ms,
)

KIB, MIB = 1 << 10, 1 << 20
CPU_RANKS = 8


def floats(size: int, device: int | str = "cpu") -> Tensor:
    return torch.ones(size // 4, device=device)


def size_name(size: int) -> str:
    return f"{size // MIB:,} MiB" if size >= MIB else f"{size // KIB} KiB"


def compare(call: str, times: Sequence[float], label: str, target: str = "") -> None:
    peer, ours = times
    unit, scale = ("µs", 1e3) if peer < 1 else ("ms", 1)
    figures = (f"{time * scale:.3g} {unit}" for time in times)
    print_row(call, *figures, f"{peer / ours:.2f}x", target, label)


def begin_table(title: str) -> None:
    print(f"\n{title}\n")
    print_header("Call", "Peer", "gpucomm", "Gain", "Target", "Figure")


def both(call: Callable[[Any], object]) -> Rivals:
    return lambda: call(comm), lambda: call(gpucomm)


def between_gpus(size: int, ranks: list[int]) -> dict[str, Rivals]:
    """`size` is that of one rank's larger tensor."""
    wholes = [floats(size, rank) for rank in ranks]
    pieces = [floats(size // len(ranks), rank) for rank in ranks]
    calls: dict[str, Rivals] = {
        "`broadcast`": both(lambda module: module.broadcast(wholes[0], ranks)),
        "`scatter`": both(lambda module: module.scatter(wholes[0], ranks)),
        "`gather`": both(lambda module: module.gather(pieces, 0, 0)),
        "`reduce_add`": both(lambda module: module.reduce_add(wholes, 0)),
        "`all_reduce`": (
            lambda: nccl.all_reduce(wholes),
            lambda: gpucomm.all_reduce(wholes, out=wholes),
        ),
        "`all_gather_into_tensor`": (
            lambda: nccl.all_gather(pieces, wholes),
            lambda: gpucomm.all_gather_into_tensor(pieces, out=wholes),
        ),
        "`reduce_scatter`": (
            lambda: nccl.reduce_scatter(wholes, pieces),
            lambda: gpucomm.reduce_scatter(wholes, out=pieces),
        ),
    }
    if IS_SIMULATED and size * len(ranks) > 4096 * MIB:  # no room for a second tensor on each GPU
        calls["`broadcast`"] = both(lambda module: module.broadcast(wholes[0], out=wholes[1:]))
    else:  # PyTorch has no all-to-all within a process
        calls["`all_to_all_single`, against `copy_`"] = (
            lambda: all_to_all_by_copies(wholes),
            lambda: gpucomm.all_to_all_single(wholes),
        )
    return calls


def all_to_all_by_copies(tensors: list[Tensor]) -> None:
    sent = [tensor.chunk(len(tensors)) for tensor in tensors]
    for rank, result in enumerate([torch.empty_like(tensor) for tensor in tensors]):
        for pieces, place in zip(sent, result.chunk(len(tensors)), strict=True):
            place.copy_(pieces[rank])


def with_pageable_memory(size: int, ranks: list[int]) -> dict[str, Rivals]:
    pageable = floats(size)
    pieces = [floats(size // len(ranks), rank) for rank in ranks]
    return {
        "`scatter` from the CPU": both(lambda module: module.scatter(pageable, ranks)),
        "`gather` to the CPU": both(lambda module: module.gather(pieces, 0, "cpu")),
        "`broadcast` from the CPU": both(lambda module: module.broadcast(pageable, ranks)),
    }


def host_times(ranks: list[int]) -> None:
    shapes = [(64,), (8, 8), (10,), (4, 3, 3, 3)] * 250
    by_rank = [[torch.ones(shape, device=rank) for shape in shapes] for rank in ranks]
    for name, call, target in [
        ("broadcast_coalesced", both(lambda m: m.broadcast_coalesced(by_rank[0], ranks)), "2x"),
        ("reduce_add_coalesced", both(lambda m: m.reduce_add_coalesced(by_rank, 0)), "3x"),
    ]:
        compare(
            f"`{name}`, 1,000 small tensors", median_ms(call, 30, wait=False), HOST_TIME, target
        )
    for name, call in (between_gpus(KIB, ranks) | with_pageable_memory(KIB, ranks)).items():
        compare(f"{name}, 1 KiB", median_ms(call, 1000, wait=False), HOST_TIME, "1x, aim 1.5x")


def large_transfers(ranks: list[int]) -> None:
    label = "modelled" if IS_SIMULATED else "measured"
    for size in [64 * MIB] if IS_SIMULATED else [64 * MIB, 256 * MIB, 1024 * MIB]:
        for name, call in with_pageable_memory(size, ranks).items():
            target = "4x" if "broadcast" in name and len(ranks) >= 8 else "2x"
            compare(f"{name}, {size_name(size)}", transfer_ms(call), label, target)
    if len(ranks) > 1:
        for name, call in between_gpus(64 * MIB, ranks).items():
            compare(f"{name}, 64 MiB", transfer_ms(call), label, "0.95x")


def staging_copy() -> None:
    """The model leaves this out of gpucomm's times. The driver copies on one thread."""
    source, staged = floats(64 * MIB), floats(64 * MIB)
    pieces = list(zip(source.chunk(16), staged.chunk(16), strict=True))
    rivals = (
        lambda: [ctypes.memmove(to.data_ptr(), of.data_ptr(), of.nbytes) for of, to in pieces],
        lambda: [gpucomm.broadcast(of, out=[to]) for of, to in pieces],
    )
    compare("Staging copy, 64 MiB, against `memcpy`", median_ms(rivals, 20, wait=False), "measured")


def add_loop(terms: list[Tensor], out: Tensor | None) -> None:
    total = torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        total.add_(term)


def cpu_sums() -> None:
    for size, dtype in [(16, torch.float32), (64, torch.float32), (16, torch.bfloat16)]:
        terms = [torch.rand(size * MIB // dtype.itemsize).to(dtype) for _ in range(CPU_RANKS)]
        for out, form in [(None, ""), (torch.zeros_like(terms[0]), " with `out=`")]:
            rivals = (
                functools.partial(add_loop, terms, out),
                functools.partial(gpucomm.reduce_add, terms, out=out),
            )
            name = f"`reduce_add`{form}, {size} MiB of {dtype}, against `add_`".replace(
                "torch.", ""
            )
            compare(name, median_ms(rivals, 20, wait=False), "measured", "2x")


def gloo_all_reduce() -> Callable[[list[Tensor]], None]:
    """One gloo rank for each thread, connected over loopback."""
    gloo: Any = dist.ProcessGroupGloo
    store = torch._C._distributed_c10d.HashStore()

    def join(rank: int) -> Any:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, rank, CPU_RANKS, options)

    with ThreadPoolExecutor(CPU_RANKS) as pool:
        groups = list(pool.map(join, range(CPU_RANKS)))

    def all_reduce(tensors: list[Tensor]) -> None:
        for work in [group.allreduce([x]) for group, x in zip(groups, tensors, strict=True)]:
            work.wait()

    return all_reduce


def cpu_all_reduce() -> None:
    peer = gloo_all_reduce()
    for size in [KIB, MIB, 16 * MIB]:
        terms = [torch.zeros(size // 4) for _ in range(CPU_RANKS)]
        rivals = (
            functools.partial(peer, terms),
            functools.partial(gpucomm.all_reduce, terms, out=terms),
        )
        name = f"`all_reduce`, {size_name(size)}, against gloo"
        compare(name, median_ms(rivals, 10, wait=False), "measured", "2x")


def processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def sweep(largest: int) -> None:
    sizes = [size for size in (KIB << shift for shift in range(0, 21, 4)) if size <= largest]
    for count in (n for n in (2, 4, 8) if n <= torch.cuda.device_count()):
        label = "modelled" if IS_SIMULATED else standing()
        print(f"\n{count} GPUs: gpucomm's µs, and its gain over the peer ({label}).\n")
        rows: dict[str, list[str]] = {}
        for size in sizes:
            for calls in (between_gpus, with_pageable_memory):
                for name, rivals in calls(size, list(range(count))).items():
                    peer, ours = transfer_ms(rivals)
                    rows.setdefault(name, []).append(f"{ours * 1e3:,.0f} ({peer / ours:.2f}x)")
                del rivals
                torch.cuda.empty_cache()
        print_header("Call", *map(size_name, sizes))
        for name, cells in rows.items():
            print_row(name, *cells, *[""] * (len(sizes) - len(cells)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "part", nargs="?", default="targets", choices=["targets", "gpu", "cpu", "sweep"]
    )
    parser.add_argument(
        "--largest",
        type=int,
        default=1024,
        help="the sweep's last size in MiB; 1024 takes about 14 GiB of memory to simulate",
    )
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, on {processor()}.")
    if arguments.part == "sweep":
        sweep(arguments.largest * MIB)
    if arguments.part in ("targets", "gpu") and torch.cuda.is_available():
        ranks = list(range(1 << (min(torch.cuda.device_count(), 8).bit_length() - 1)))
        begin_table(f"GPUs {ranks}, against `torch.cuda.comm` and `torch.cuda.nccl`: {standing()}.")
        if len(ranks) > 1:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # waking threads for simulated kernels would only add noise
            host_times(ranks)
            torch.set_num_threads(threads)
        large_transfers(ranks)
    if arguments.part in ("targets", "cpu"):
        begin_table(f"{CPU_RANKS} CPU ranks, on {torch.get_num_threads()} threads.")
        cpu_sums()
        cpu_all_reduce()
        staging_copy()


if __name__ == "__main__":
    main()
