"""Runs each test on every kind of rank that this machine has, and fails it on a stream race."""

import contextlib
import os
import weakref

import hypothesis
import pytest
import torch

import gpucomm
from machine import CPU, IS_SIMULATED, cudasim, gpu, gpus, on_gpus

# transformers would otherwise download kernels, and run them in place of PyTorch's.
os.environ["USE_HUB_KERNELS"] = "NO"

collect_ignore = [] if IS_SIMULATED else ["simulator"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    needed = max((mark.args[0] for mark in item.iter_markers("gpu")), default=0)
    if torch.cuda.device_count() < needed:
        pytest.skip(f"needs {needed} GPU(s), real or from tests/simulator/run.py")
    if item.get_closest_marker("simulator") and not IS_SIMULATED:
        pytest.skip("reads the counters of tests/simulator/run.py")


@pytest.fixture(autouse=True)
def race_check(request):
    torch.manual_seed(0)
    if request.node.get_closest_marker("simulator"):
        # So that no count includes the check of a first call.
        gpucomm.explain_route(gpus(torch.cuda.device_count())[:4])
    yield
    if IS_SIMULATED:
        assert cudasim.take_report().races == []


def _ranks(name, devices, side_streams=False):
    needed = max(device.index + 1 if device != CPU else 0 for device in devices)
    return pytest.param((devices, side_streams), id=name, marks=[on_gpus(needed)] if needed else [])


# One for each transport. Those on side streams would race with any use of a default stream.
_COMMON = [
    _ranks("cpu", [CPU] * 4),
    _ranks("one_gpu", [gpu(0)] * 4, side_streams=True),
    _ranks("four_gpus", [gpu(3), gpu(1), gpu(4), gpu(2)], side_streams=True),
]
_OTHERS = [
    _ranks("one_gpu_twice", [gpu(0)] * 2),
    _ranks("two_gpus", gpus(2)),
    _ranks("eight_gpus", gpus(8)),
    _ranks("gpu_then_cpu", [gpu(0), CPU, gpu(0)], side_streams=True),
    _ranks("cpu_then_gpus", [CPU, gpu(1), gpu(0), gpu(1)], side_streams=True),
]


def _enter(request):
    devices, side_streams = request.param
    with contextlib.ExitStack() as stack:
        for device in sorted(set(devices) - {CPU}, key=str) if side_streams else ():
            stack.callback(_select_stream, torch.cuda.current_stream(device))
            _select_stream(torch.cuda.Stream(device))
        yield list(devices)


def _select_stream(stream):
    with torch.cuda.device(stream.device):
        torch.cuda.set_stream(stream)


@pytest.fixture(params=_COMMON)
def four_ranks(request):
    yield from _enter(request)


@pytest.fixture(params=[_ranks("default_streams", gpus(2)), _ranks("side_streams", gpus(2), True)])
def two_gpus(request):
    yield from _enter(request)


@pytest.fixture(params=_COMMON[1:])
def gpu_ranks(request):
    yield from _enter(request)


@pytest.fixture(params=_COMMON + _OTHERS)
def ranks(request):
    yield from _enter(request)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed, in order."""
    seen, replay = [], torch.cuda.CUDAGraph.replay

    def note(graph):
        seen.append(weakref.ref(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", note)
    return seen
