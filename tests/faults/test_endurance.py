"""Many threads at once, and many calls in a row."""

import contextlib
import gc
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from trials import every_case

import gpucomm
from gpucomm import _C
from machine import CPU, IS_SIMULATED, cudasim, gpus, on_gpus

THREADS = 8


def call_from_threads(devices):
    barrier = threading.Barrier(THREADS)

    def work(number):
        # Each thread's ranks overlap its neighbours', and every other one has its own streams.
        ranks = [devices[(number + step) % len(devices)] for step in range(2 + number % 3)]
        cases = [case for case in every_case(ranks, 2048) if "parallel" not in case.name] * 2
        random.Random(number).shuffle(cases)
        with contextlib.ExitStack() as stack:
            for rank in set(ranks) - {CPU} if number % 2 else ():
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(rank)))
            trials = [case.out_of_place(100 * number + i) for i, case in enumerate(cases)]
            barrier.wait(60)
            results = [trial.call() for trial in trials]
            return [trial.count_wrong(got) for trial, got in zip(trials, results, strict=True)]

    with ThreadPoolExecutor(THREADS) as pool:
        return [wrong for of_thread in pool.map(work, range(THREADS)) for wrong in of_thread]


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param([CPU], id="cpu"),
        pytest.param([*gpus(1), CPU], id="gpu_and_cpu", marks=on_gpus(1)),
        pytest.param(gpus(5), id="gpus", marks=on_gpus(5)),
    ],
)
def test_threads_on_overlapping_devices(devices):
    _C.health.forget()  # so that first uses meet as well
    assert set(call_from_threads(devices)) == {0}


@on_gpus(5)
@pytest.mark.simulator
@pytest.mark.usefixtures("unchecked")
def test_threads_on_broken_peers():
    with cudasim.inject(cudasim.Fault.PEER_ZEROS), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert set(call_from_threads(gpus(5))) == {0}
    assert len(caught) == 1


@pytest.mark.parametrize(
    "ranks",
    [pytest.param([CPU] * 2, id="cpu"), pytest.param(gpus(2), id="gpus", marks=on_gpus(2))],
)
def test_a_hundred_thousand_calls_take_no_more_memory(ranks):
    on_host = torch.ones(16)
    tensors = [on_host.to(rank, copy=True) for rank in ranks]
    learnt = tensors[0].clone().requires_grad_()

    def refused():
        with contextlib.suppress(ValueError):
            gpucomm.all_reduce([tensors[0], tensors[1][1:]])

    calls = [
        lambda: gpucomm.broadcast(learnt, ranks),
        lambda: gpucomm.scatter(on_host, ranks),
        lambda: gpucomm.gather(tensors, destination=None),
        lambda: gpucomm.reduce_add([*tensors, tensors[0]], ranks[1]),
        lambda: gpucomm.all_reduce(tensors),
        lambda: gpucomm.all_gather_into_tensor(tensors),
        lambda: gpucomm.reduce_scatter(tensors),
        lambda: gpucomm.all_to_all_single(tensors),
        lambda: gpucomm.broadcast_coalesced([tensors[0]], ranks),
    ]

    def memory_after(count):
        for done in range(count):
            calls[done % len(calls)]()
            if done % 200 == 0:
                refused()
        gc.collect()
        on_gpus = [torch.cuda.memory_reserved(rank) for rank in ranks if rank != CPU]
        return psutil.Process().memory_info().rss, on_gpus, cudasim.held() if IS_SIMULATED else None

    resident, *held = memory_after(900)
    resident_later, *held_later = memory_after(100_800)
    assert held_later == held
    assert resident_later - resident < 1 << 20  # 10 bytes a call
