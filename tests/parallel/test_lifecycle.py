"""Errors, threads, copies and the end of the process."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import Calls, Twins, batch, mlp, wrap

import gpucomm
from machine import CPU, gpu, gpus, on_gpus, run_python


class TwoPartError(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


@pytest.mark.parametrize("make_error", [lambda: KeyError("gone"), lambda: TwoPartError(1, "bad")])
def test_an_exception_keeps_its_type_and_says_where(four_ranks, make_error):
    def forward(self, x):
        if x[0] == 2:
            raise make_error()
        return x

    model = wrap(forward, four_ranks)
    with pytest.raises(type(make_error()), match=f"replica 2 on device {four_ranks[2]}"):
        model(torch.arange(4))
    assert model(torch.arange(4, 8)).tolist() == [4, 5, 6, 7]


def test_state_dict_has_pytorchs_keys():
    assert list(gpucomm.DataParallel(nn.Linear(1, 1), [CPU] * 2).state_dict()) == [
        "module.weight",
        "module.bias",
    ]


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
)
def test_a_copy_of_a_used_wrapper_trains_on_its_own(four_ranks, duplicate):
    twins = Twins(mlp(), four_ranks)
    original = twins.wrapped
    original(batch(8))
    twins.wrapped = duplicate(original)
    twins.inner = twins.wrapped.module
    twins.check_step()
    assert original.module[0].weight.grad is None


@pytest.mark.parametrize("fails", [False, True])
def test_replicas_and_wrapper_die_without_the_collector(four_ranks, fails):
    references = []

    def forward(self, x):
        references.extend(map(weakref.ref, (self, self.a.weight)))
        if fails:
            raise ValueError("on purpose")
        return self.again(x)

    model = wrap(forward, four_ranks)
    model.module.again = model.module.a.forward
    gc.disable()
    try:
        try:
            model(batch(8)).sum().backward()
        except ValueError:
            assert fails
        references.append(weakref.ref(model))
        del model
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def worker_threads():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return names.count("gpucomm_worker\n")


@on_gpus(1)
def test_threads_are_reused_and_end_with_the_wrapper():
    torch.set_num_threads(1)  # OpenMP's threads would take their starter's name
    gc.collect()
    before = worker_threads()
    model = wrap(lambda self, x: threading.get_native_id(), [CPU, gpu(0)])
    assert model(batch(2)) == model(batch(2))
    assert worker_threads() == before + 1
    del model
    assert worker_threads() == before


@on_gpus(4)
def test_replicas_on_distinct_gpus_may_wait_for_each_other():
    barrier = threading.Barrier(4, timeout=30)
    assert sorted(wrap(lambda self, x: barrier.wait(), gpus(4))(batch(4))) == [0, 1, 2, 3]


def test_a_wrapper_inside_a_wrapper(four_ranks):
    def forward(self, x):
        return gpucomm.DataParallel(self.a, [x.device, CPU])(self.b(x))

    Twins(Calls(forward), four_ranks).check_step()


def test_calls_from_several_threads(four_ranks):
    twins = Twins(mlp(), four_ranks)
    batches = [batch(rows) for rows in range(4, 16)]
    if four_ranks[0] != CPU:
        torch.cuda.synchronize(four_ranks[0])  # the other threads are on other streams

    def gradient(call, model, x):
        return torch.autograd.grad(call(x.to(four_ranks[0])).sum(), model[0].weight)[0].cpu()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: gradient(twins.wrapped, twins.inner, x), batches))
    assert_close(results, [gradient(twins.plain, twins.plain, x) for x in batches])


# SyncBatchNorm gives each CPU rank a thread, so these programs have workers on any machine.
THREADED_MODEL = """
        layer = gpucomm.SyncBatchNorm(2)
        model = gpucomm.DataParallel(layer, ["cpu"] * 3)
        torch.set_num_threads(1)
        model(torch.randn(6, 2))
"""


def test_a_forked_child_works_and_both_processes_exit():
    program = """
        import os, sys
        if os.fork() == 0:
            print(len(model(torch.randn(9, 2))))
            sys.exit()
        print(os.wait()[1])
    """
    assert run_python(THREADED_MODEL + program).split() == ["9", "0"]


def test_ctrl_c_stops_a_stuck_replica_and_the_next_step_works():
    program = """
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def get_stuck(layer, args):
            if threading.current_thread() is not threading.main_thread():
                os.kill(os.getpid(), signal.SIGINT)
                while True:
                    time.sleep(0.01)
        with layer.register_forward_pre_hook(get_stuck):
            try:
                model(torch.randn(6, 2))
            except KeyboardInterrupt:
                print("interrupted")
        print(len(model(torch.randn(6, 2))))
    """
    assert run_python(THREADED_MODEL + program).split() == ["interrupted", "6"]


def test_with_no_gpu_the_module_is_called_as_it_is(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device_ids in (None, [0, 1]):
        model = gpucomm.DataParallel(Calls(lambda self, x, y: (self, x, y)), device_ids)
        x = batch(3)
        module, first, second = model(x, gpucomm.Whole(x))
        assert module is model.module
        assert first is second is x
