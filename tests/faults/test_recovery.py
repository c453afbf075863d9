"""After a fault: a clear error, no leak, undamaged inputs, and a later call that works."""

import contextlib
import time

import pytest
import torch
from trials import case_named, in_use

import gpucomm
from gpucomm.cli.bench.options import COLLECTIVES
from machine import cudasim, gpu, gpus, on_gpus, run_python

pytestmark = [on_gpus(5), pytest.mark.simulator, pytest.mark.usefixtures("unchecked")]
PRIMITIVES = [name for name in COLLECTIVES if "parallel" not in name]


def fails_then_recovers(trial, fault, error, message):
    """The trial keeps its inputs, so a right result afterwards shows that they are intact."""
    before = in_use()
    with fault, pytest.raises(error, match=message):
        trial.call()
    assert all(now <= then for now, then in zip(in_use(), before, strict=True))
    assert trial.count_wrong(trial.call()) == 0
    assert in_use() == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("NCCL_LAUNCH_ERROR", r"NCCL failed to launch on GPUs \[0, 1, 2\]: unhandled cuda error"),
        ("NCCL_ASYNC_ERROR", r"earlier call on GPUs \[0, 1, 2\].*cannot be trusted"),
    ],
)
@pytest.mark.parametrize(
    "name", ["reduce_add", "all_reduce", "reduce_scatter", "reduce_add_to_host"]
)
def test_an_nccl_error(name, fault, message):
    trial = case_named(name, gpus(3)).out_of_place(0)
    trial.call()
    fails_then_recovers(trial, cudasim.inject(cudasim.Fault[fault]), RuntimeError, message)


def test_nccl_that_does_not_come_back_gives_way_to_copies():
    trial = case_named("all_reduce", gpus(3)).out_of_place(0)
    trial.call()
    with cudasim.inject(cudasim.Fault.NCCL_LAUNCH_ERROR):
        with pytest.raises(RuntimeError, match="NCCL"):
            trial.call()
        with pytest.warns(UserWarning, match="copies in place of NCCL"):
            assert trial.count_wrong(trial.call()) == 0


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("fault", ["nccl", "memory"])
def test_a_fault_in_a_training_step(fault, when):
    model = torch.nn.Linear(1024, 1024, bias=False, device=gpu(0))
    wrapper, batch = gpucomm.DataParallel(model, gpus(3)), torch.ones(6, 1024)
    wrapper(batch).sum().backward()
    model.zero_grad()
    weight, before = model.weight.detach().clone(), in_use()
    if fault == "nccl":
        failing = cudasim.inject(cudasim.Fault.NCCL_LAUNCH_ERROR)
    else:
        failing = no_more_memory(gpu(2))
    step = wrapper(batch).sum().backward if when == "backward" else lambda: wrapper(batch)
    with failing, pytest.raises(RuntimeError, match=r"NCCL failed|out of memory"):
        step()
    del step
    assert model.weight.grad is None
    assert model.weight.equal(weight)
    wrapper(batch).sum().backward()
    assert model.weight.grad.eq(6).all()
    model.zero_grad()
    assert in_use() == before


@contextlib.contextmanager
def no_more_memory(device, spare_bytes=0):
    """Gaps in PyTorch's cache could serve a call, so they are filled first."""
    torch.cuda.empty_cache()
    filling = []
    with cudasim.limit_memory(device.index), contextlib.suppress(torch.OutOfMemoryError):
        while True:
            filling.append(torch.empty((1 << 20) + 512, dtype=torch.uint8, device=device))
    try:
        with cudasim.limit_memory(device.index, spare_bytes):
            yield
    finally:
        filling.clear()


@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name != "gather_to_host"])
def test_a_gpu_that_runs_out_of_memory(name):
    ranks = gpus(3)
    trial = case_named(name, ranks, 6 << 20).out_of_place(0)
    trial.call()
    full = ranks[0 if name.startswith(("gather", "reduce_add")) else 2]
    fails_then_recovers(trial, no_more_memory(full), torch.OutOfMemoryError, "out of memory")


@pytest.mark.parametrize("name", ["scatter_from_host", "gather_to_host"])
def test_pinned_memory_that_runs_out(name):
    trial = case_named(name, gpus(2), 8 << 20).out_of_place(0)
    for rank in gpus(2):
        torch.cuda.synchronize(rank)
    torch._C._host_emptyCache()
    fails_then_recovers(trial, cudasim.limit_memory(None), RuntimeError, "out of memory")


def test_running_out_of_memory_in_a_check_is_no_verdict():
    with no_more_memory(gpu(4)), pytest.raises(torch.OutOfMemoryError):
        gpucomm.explain_route([3, 4])
    assert gpucomm.explain_route([3, 4])[0] == "nccl"


def once_it_ends(call):
    """A check that has been released needs a moment to finish."""
    for _ in range(2000):
        with contextlib.suppress(RuntimeError):
            return call()
        time.sleep(0.005)
    return call()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "PEER_STALL",
            r"copy from GPU 0 to GPU 1 did not finish within 0.02 s.*NCCL_P2P_DISABLE=1",
        ),
        ("NCCL_STALL", r"GPUs \[0, 1\] did not finish within 0.1 s.*GPUCOMM_NCCL_DISABLE=1"),
        ("NCCL_INIT_STALL", r"GPUs \[0, 1\] did not finish within 0.1 s.*GPUCOMM_NCCL_DISABLE=1"),
    ],
)
def test_a_stall(monkeypatch, fault, message):
    trial = case_named("all_reduce", gpus(2)).in_place(0)
    elsewhere = case_named("all_reduce", [gpu(2), gpu(3)]).out_of_place(0)
    elsewhere.call()
    if fault != "PEER_STALL":
        gpucomm.explain_route([0, 1, 0])  # checks the pair, and leaves NCCL alone
    *before, _ = in_use()
    with cudasim.inject(cudasim.Fault[fault], (0, 1) if fault == "PEER_STALL" else None):
        with monkeypatch.context() as patch:
            patch.setenv("GPUCOMM_CHECK_TIMEOUT", "0.02")
            with pytest.raises(RuntimeError, match=message):
                trial.call()
        with pytest.raises(RuntimeError, match="did not finish"):
            trial.call()
        # The caller's streams hold nothing that is stuck, and other GPUs are served.
        assert torch.ones(1, device=gpu(1)).item() == 1
        is_stuck = fault != "PEER_STALL"
        with pytest.warns(UserWarning, match="stuck") if is_stuck else contextlib.nullcontext():
            assert elsewhere.count_wrong(elsewhere.call()) == 0
    assert trial.count_wrong(once_it_ends(trial.call)) == 0
    assert gpucomm.explain_route(gpus(2))[0] == "nccl"
    assert in_use()[:-1] == before


@pytest.mark.parametrize("numel", [4, 1 << 20])
def test_a_later_stall_raises_in_the_call_that_waits_for_it(monkeypatch, two_gpus, numel):
    x = torch.ones(numel, device=gpu(0))
    gpucomm.broadcast(x, [1])
    monkeypatch.setenv("GPUCOMM_WAIT_TIMEOUT", "0.05")
    with cudasim.inject(cudasim.Fault.PEER_STALL, (0, 1)):
        copies = gpucomm.broadcast(x, [1])
        with pytest.raises(RuntimeError, match=r"cuda:1.* did not finish within 0\.05 s"):
            gpucomm.gather(copies, destination=None)
    assert gpucomm.gather(copies, destination=None).equal(x.cpu())


def test_a_stall_that_never_ends_lets_the_process_exit():
    program = """
        stall = cudasim.inject(cudasim.Fault.PEER_STALL)
        stall.__enter__()
        try:
            gpucomm.broadcast(torch.ones(1, device=0), [1])
        except RuntimeError as error:
            print(error)
    """
    assert "did not finish" in run_python(program, GPUCOMM_CHECK_TIMEOUT="0.2")
