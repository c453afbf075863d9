"""`gpucomm bench`: its rows, its checks, its files and its ways of ending."""

import csv
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios

import pytest
import torch

import gpucomm
from gpucomm import _timing
from gpucomm.cli.bench import options, plan, sweep
from machine import cudasim, on_gpus

QUICK = "-n 2 -w 0 -b 4k -e 4k"
RANKS = [
    "cpu,cpu,cpu",
    pytest.param("0,0", marks=on_gpus(1)),
    pytest.param("1,cpu,0", marks=on_gpus(2)),
    pytest.param("2,0,1", marks=on_gpus(3)),
]


@pytest.fixture
def results(command, tmp_path):
    def run(line):
        outcome = command(f"bench {line} --json", tmp_path / "results.json")
        return outcome, json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.mark.parametrize("devices", RANKS)
def test_everything_is_right_beside_pytorch(results, devices):
    outcome, report = results(f"{QUICK} -r 1 --compare --devices {devices}")
    expected = [name for name in options.COLLECTIVES if "0" in devices or "host" not in name]
    if "cpu" in devices:
        expected.remove("data_parallel_graphs")
    assert [row["collective"] for row in report["results"]] == expected
    assert (outcome.status, report["out_of_bounds"]) == (0, 0)
    for row, cells in zip(report["results"], outcome.rows, strict=True):
        assert row["out_of_place"]["nwrong"] == int(cells[8]) == 0
        assert row["torch"]["ratio"] == pytest.approx(float(cells[-1]), abs=0.006)
        assert row["latency"]["median"] <= row["latency"]["p99"]
    assert "# Out of bounds values : 0 OK" in outcome.out


@pytest.mark.parametrize("devices", [RANKS[0], RANKS[-1]])
def test_every_dtype_op_and_root(command, devices):
    line = f"bench all_reduce reduce_scatter reduce {QUICK} -d all -o all -r all"
    outcome = command(line, "--devices", devices)
    assert outcome.status == 0
    assert len({tuple(row[:5]) for row in outcome.rows}) == 2 * (8 * 5 - 4) + 8 * 3


@pytest.mark.parametrize("devices", RANKS)
@pytest.mark.parametrize("name", [name for name in options.COLLECTIVES if "parallel" not in name])
def test_pytorch_is_given_the_same_job(name, devices):
    kind, (ranks, _) = plan.KINDS[name], plan.choose_ranks(devices=devices)
    case = kind(name, ranks, 4096, torch.float32, "sum" if kind.ops else "none", 0)
    assert case.out_of_place(0).count_wrong(case.baseline()()) == 0


def test_the_formulas_of_nccl_tests(results, monkeypatch):
    monkeypatch.setattr(_timing.Stopwatch, "pipelined", lambda *_: 1e-6)
    _, report = results("-n 1 -b 4100 -e 4100 --devices cpu,cpu,cpu,cpu")
    rows = {row["collective"]: row for row in report["results"]}
    for name, size, count, factor in [
        ("broadcast", 4100, 1025, 1),
        ("reduce_add", 4100, 1025, 1),
        ("all_reduce", 4100, 1025, 1.5),
        ("scatter", 4096, 256, 0.75),
        ("gather", 4096, 256, 0.75),
        ("all_gather_into_tensor", 4096, 256, 0.75),
        ("reduce_scatter", 4096, 256, 0.75),
        ("all_to_all_single", 4096, 256, 0.75),
    ]:
        due = {"time": 1, "alg_bw": size / 1000, "bus_bw": factor * size / 1000, "nwrong": 0}
        assert (rows[name]["size"], rows[name]["count"]) == (size, count)
        assert rows[name]["out_of_place"] == rows[name]["in_place"] == pytest.approx(due)


def test_median_and_p99(results, monkeypatch):
    times = iter(range(200, 0, -1))
    monkeypatch.setattr(_timing.Stopwatch, "latency", lambda *_: next(times) / 1e6)
    _, report = results("gather -e 64 -n 200 --devices cpu,cpu")
    assert report["results"][0]["latency"] == pytest.approx({"median": 100.5, "p99": 198})


@pytest.mark.parametrize("name", [name for name in options.COLLECTIVES if name in gpucomm.__all__])
def test_one_wrong_value_fails_the_run(results, monkeypatch, name):
    real = getattr(gpucomm, name)

    def spoiling(*arguments, **keywords):
        last = result = real(*arguments, **keywords)
        while not isinstance(last, torch.Tensor):
            last = last[-1]
        last[-1] = float("nan")
        return result

    monkeypatch.setattr(gpucomm, name, spoiling)
    outcome, report = results(f"{name} {QUICK} --devices cpu,cpu")
    assert (outcome.status, report["results"][0]["out_of_place"]["nwrong"]) == (1, 1)
    assert "FAILED" in outcome.out
    unchecked, report = results(f"{name} {QUICK} --devices cpu,cpu -c 0")
    assert (unchecked.status, unchecked.rows[0][8], report["out_of_bounds"]) == (0, "N/A", None)


@pytest.mark.parametrize("dtype", ["float", "bfloat16"])
def test_a_lost_replica_fails_the_training_step(command, monkeypatch, dtype):
    line = f"bench data_parallel {QUICK} -d {dtype} --devices cpu,cpu,cpu,cpu"
    assert command(line).status == 0
    real = gpucomm.DataParallel.gather
    monkeypatch.setattr(
        gpucomm.DataParallel,
        "gather",
        lambda self, outputs, device: real(self, [outputs[0].detach(), *outputs[1:]], device),
    )
    assert command(line).status == 1


@on_gpus(2)
@pytest.mark.simulator
def test_the_graphed_step_is_replayed():
    ranks, _ = plan.choose_ranks(2)
    name = "data_parallel_graphs"
    trial = plan.KINDS[name](name, ranks, 4096, torch.float32, "sum", -1).out_of_place(0)
    with cudasim.watch() as report:
        trial.call()
    assert (report.graph_launches, report.races, trial.count_wrong(None)) == (4, [], 0)


@pytest.mark.parametrize(
    ("line", "transport"),
    [
        ("gather --devices cpu,cpu", "host"),
        pytest.param("all_reduce --devices 0,0", "peer", marks=on_gpus(1)),
        pytest.param("all_reduce --devices 0,1", "nccl", marks=on_gpus(2)),
        pytest.param("reduce_add_to_host --devices 0,1", "host+nccl", marks=on_gpus(2)),
    ],
)
def test_the_transport_is_the_one_taken(command, line, transport):
    assert command(f"bench {line} {QUICK}").rows[0][15] == transport


def test_files(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "hunter2")
    paths = [tmp_path / name for name in ("a.json", "a b.csv", "a.SVG")]
    line = "bench scatter reduce_add_coalesced -n 1 -b 1k -e 2k --compare --devices cpu,cpu"
    assert command(line, "--json", paths[0], "--csv", paths[1], "--plot", paths[2]).status == 0
    assert "hunter2" not in paths[0].read_text()
    report = json.loads(paths[0].read_text())
    assert (report["version"], report["complete"]) == (1, True)
    table = list(csv.DictReader(paths[1].read_text().splitlines()))
    for cells, row in zip(table, report["results"], strict=True):
        assert float(cells["out_of_place_bus_bw"]) == row["out_of_place"]["bus_bw"]
        assert float(cells["torch_ratio"]) == row["torch"]["ratio"]
        assert (cells["in_place_time"] == "") == (row["collective"] != "scatter")
    for label in ("scatter", "reduce_add_coalesced", "a loop of tensor ops", "2 KiB"):
        assert f"<!-- {label} -->" in paths[2].read_text()


def test_an_error_keeps_the_rows_before_it(results, monkeypatch):
    def gather(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(gpucomm, "gather", gather)
    outcome, report = results(f"scatter gather {QUICK} --devices cpu,cpu")
    assert (outcome.status, outcome.err) == (1, "gpucomm: out of memory\n")
    assert (len(report["results"]), report["complete"]) == (1, False)


def test_an_overview_without_time_still_covers_everything(results, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sweep, "_OVERVIEW_SECONDS", 0)
    outcome, report = results("-n 1")
    assert "# No GPU was found, so this uses 4 CPU rank(s)." in outcome.out
    assert "# 64 MiB is left out for time" in outcome.out
    assert len(report["results"]) == 2 * 11


@on_gpus(2)
@pytest.mark.simulator
class TestMemory:
    def test_a_size_that_does_not_fit_one_gpu(self, command):
        with cudasim.limit_memory(1, 8 << 20):
            outcome = command("bench all_reduce -g 2 -b 1M -e 16M")
        assert outcome.status == 2
        assert "all_reduce of 2 MiB needs about 11 MiB on cuda:1, but 8 MiB is free" in outcome.err

    @pytest.mark.parametrize("name", options.COLLECTIVES)
    def test_the_estimate_is_enough(self, command, name):
        ranks, _ = plan.choose_ranks(2)
        case = plan.KINDS[name](name, ranks, 1 << 20, torch.float32, "sum", 0)
        before = list(map(torch.cuda.memory_allocated, ranks))
        for rank in ranks:
            torch.cuda.reset_peak_memory_stats(rank)
        assert command(f"bench {name} -g 2 -b 1M -e 1M -n 1 --compare").status == 0
        for rank, held in zip(ranks, before, strict=True):
            assert torch.cuda.max_memory_allocated(rank) - held <= 1.1 * case.footprint()[rank]

    def test_more_gpus_than_there_are(self, command):
        assert "-g is 64, but there are only" in command("bench -g 64").err


def start(*arguments, **streams):
    line = "-m gpucomm bench broadcast --devices cpu,cpu -b 8 -e 64k -i 8"
    return subprocess.Popen([sys.executable, *line.split(), *arguments], text=True, **streams)


def read_a_row(process):
    assert any(not line.startswith("#") for line in process.stdout)


def test_ctrl_c_on_a_terminal_keeps_the_finished_rows(tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with start(
        *("--json", tmp_path / "a.json"),
        stdout=subprocess.PIPE,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        read_a_row(process)
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    report = json.loads((tmp_path / "a.json").read_text())
    assert (process.returncode, report["complete"], report["results"][0]["size"]) == (130, False, 8)
    assert f"# Stopped after {len(report['results'])} of 8192 rows" in rest
    assert "/8192 [" in shown
    assert "Traceback" not in shown
    assert "%|" not in rest


def test_a_pipe_gets_no_progress_and_may_close_early():
    with start(stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        read_a_row(process)
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 128 + signal.SIGPIPE
