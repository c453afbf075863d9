"""Runs the checks of a file in real processes that meet over gloo on loopback.

Starting them takes seconds, so one set of processes runs all of a file's checks, in order. A check
that hangs fails, since gloo times out.
"""

import datetime
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import machine

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


needs_one_run_only = pytest.mark.skipif(
    os.environ.get("CUDASIM_P2P") == "0", reason="slow, and no different without peer access"
)


def failures_of(file, processes, names):
    """Maps each name to the tracebacks of the ranks on which that check failed."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        children = [
            subprocess.Popen(
                [sys.executable, file, folder, str(rank), str(processes), *names],
                env=os.environ | LOOPBACK | {"PYTHONPATH": path},
            )
            for rank in range(processes)
        ]
        try:
            assert [child.wait(timeout=200) for child in children] == [0] * processes
        finally:
            for child in children:
                child.kill()
        reports = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(processes)]
    return {name: [report[name] for report in reports if report[name]] for name in names}


def serve(checks):
    folder, rank, processes, *names = sys.argv[1:]
    dist.init_process_group(
        "gloo",
        init_method=Path(folder, "store").as_uri(),
        rank=int(rank),
        world_size=int(processes),
        timeout=datetime.timedelta(seconds=60),
    )
    report = dict.fromkeys(names)
    for name in names:
        torch.manual_seed(0)
        try:
            checks[name](int(rank))
            if machine.IS_SIMULATED:
                assert machine.cudasim.take_report().races == []
        except BaseException:
            report[name] = f"rank {rank}: {traceback.format_exc()}"
    Path(folder, rank).write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads sometimes abort an ordinary exit, with no code of ours loaded
