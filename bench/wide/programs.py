"""What needs a process of its own: starting up, the command line, C++ and `distributed`."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cpp
from measure import HOST_TIME, IS_SIMULATED
from wide import Row

_PRELUDE = "import cudasim\n" if IS_SIMULATED else ""
_START = """
import time
started = time.perf_counter()
import torch
{prelude}import {module}
imported = time.perf_counter()
model, batch = torch.nn.Linear(23, 23).cuda(), torch.ones(13, 23, device=0)
model(batch).sum().backward()
ready = time.perf_counter()
{module}.DataParallel(model, {ranks})(batch).sum().backward()
torch.cuda.synchronize()
print(imported - started, time.perf_counter() - ready)
time.sleep(0.1)  # PyTorch aborts if its backward threads are still tidying up at exit
"""


_GATHER = """
import statistics, timeit
import torch, torch.distributed as dist, gpucomm
dist.init_process_group("gloo")
for rows in (17, 60_001):
    x, is_first = torch.ones(rows, 77), dist.get_rank() == 0
    room = lambda: [torch.empty_like(x) for _ in range(dist.get_world_size())] if is_first else None
    rivals = lambda: dist.gather(x, room()), lambda: gpucomm.distributed.gather(x)
    times = [[timeit.timeit(rival, dist.barrier, number=1) for rival in rivals] for _ in range(21)]
    if is_first:
        print(x.nbytes >> 10, *(1e3 * statistics.median(own) for own in zip(*times)))
dist.destroy_process_group()
"""


def _output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def start_up(ranks: list[int]) -> Iterator[Row]:
    def median_times(module: str) -> list[float]:
        program = _START.format(prelude=_PRELUDE, module=module, ranks=ranks)
        runs = [map(float, _output_of(sys.executable, "-c", program).split()) for _ in range(5)]
        return [1e3 * statistics.median(times) for times in zip(*runs, strict=True)]

    names = ("import, with torch's own", f"first step, {len(ranks)} ranks")
    for name, peer, own in zip(
        names, median_times("torch.nn"), median_times("gpucomm"), strict=True
    ):
        yield Row(name, peer, own, HOST_TIME)


def command_line(ranks: list[int]) -> Iterator[Row]:
    program = f"{_PRELUDE}import runpy; runpy.run_module('gpucomm', run_name='__main__')"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "run.json"
        flags = ["-b", "7k", "-e", "7k", "-d", "half", "--devices", ",".join(map(str, ranks))]
        _output_of(sys.executable, "-c", program, "bench", *flags, "--compare", "--json", file)
        results = json.loads(file.read_text())["results"]
    for result in results:
        peer, case = result["torch"], f"gpucomm bench {result['collective']}, 7 KiB of half"
        own_ms = peer["time"] / peer["ratio"] / 1e3
        yield Row(f"{case}, {len(ranks)} ranks", peer["time"] / 1e3, own_ms, HOST_TIME)


def processes(ranks: list[int]) -> Iterator[Row]:
    """CPU tensors over gloo, with one process for each rank."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launch += ["--nproc-per-node", str(len(ranks)), "--no-python"]
    printed = _output_of(sys.executable, *launch, sys.executable, "-c", _GATHER)
    for size, peer, own in map(str.split, printed.splitlines()):
        case = f"distributed.gather, {int(size):,} KiB, {len(ranks)} processes"
        yield Row(case, float(peer), float(own), "measured")


def libtorch(ranks: list[int]) -> Iterator[Row]:
    program = cpp.build()
    for layers, width in ((1, 23), (37, 99)):
        _, model, _, _, peer, own, *_ = _output_of(program, layers, width, *ranks).split("|")
        yield Row(
            f"C++ step,{model.rstrip()}, {len(ranks)} ranks", float(peer), float(own), HOST_TIME
        )
