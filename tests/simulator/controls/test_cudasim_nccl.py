"""NCCL's results, its ordering and the misuse it refuses."""

import contextlib
import ctypes

import cudasim
import pytest
import torch
import torch.cuda.comm
import torch.cuda.nccl

native = ctypes.CDLL(None)

# From nccl.h.
FLOAT16, FLOAT32 = 6, 7
SUM, AVERAGE = 0, 4
INVALID_ARGUMENT, INVALID_USAGE = 4, 5


@pytest.fixture
def comms():
    handles = (ctypes.c_void_p * 2)()
    assert native.ncclCommInitAll(handles, 2, None) == 0
    return [ctypes.c_void_p(handle) for handle in handles]


def nccl(name, *arguments):
    """Call NCCL on the default stream. Tensors stand for their addresses."""
    values = [a.data_ptr() if torch.is_tensor(a) else getattr(a, "value", a) for a in arguments]
    return getattr(native, "nccl" + name)(*map(ctypes.c_void_p, values), None)


@contextlib.contextmanager
def group(result=0):
    native.ncclGroupStart()
    yield
    assert native.ncclGroupEnd() == result


def test_nccl_sums_across_devices():
    inputs = [torch.full((5,), float(i), device=i) for i in range(4)]
    with cudasim.watch() as report:
        total = torch.cuda.comm.reduce_add(inputs, 2)
    assert (total.device.index, total.tolist()) == (2, [6.0] * 5)
    assert (report.nccl_collectives, report.races) == (1, [])


@pytest.mark.parametrize("collective", ["all_reduce", "broadcast"])
def test_a_result_shows_that_the_ranks_supplying_it_have_started(collective):
    staging = torch.ones(8).pin_memory()
    with cudasim.watch() as report:
        tensors = [staging.to(device, non_blocking=True) for device in range(4)]
        getattr(torch.cuda.nccl, collective)(tensors)
        torch.cuda.synchronize(1)
        cudasim.touch_from_host(staging, write=True)
    assert bool(report.races) == (collective == "broadcast")


@pytest.mark.parametrize("in_place", [False, True])
def test_calls_in_one_group_are_not_ordered(comms, in_place):
    tensors = [torch.ones(2, 4, device=device) for device in range(2)]
    with cudasim.watch() as report, group():
        for rank, x in enumerate(tensors):
            nccl("Send", x[0], 4, FLOAT32, 1 - rank, comms[rank])
            nccl("Recv", x[0 if in_place else 1], 4, FLOAT32, 1 - rank, comms[rank])
    assert bool(report.races) == in_place


def test_an_average_is_scaled_before_it_is_summed(comms):
    tensors = [torch.full((1,), 60000.0, dtype=torch.half, device=device) for device in range(2)]
    with group():
        for x, comm in zip(tensors, comms, strict=True):
            nccl("AllReduce", x, x, 1, FLOAT16, AVERAGE, comm)
    assert tensors[1].item() == 60000


@pytest.mark.parametrize(
    ("name", "expected"),
    [("AlltoAll", [[0, 2], [1, 3]]), ("Gather", [[0, 0], [0, 2]]), ("Scatter", [[2, 0], [3, 0]])],
)
def test_exchanges_of_pieces(comms, name, expected):
    inputs = [torch.arange(2.0, device=rank) + 2 * rank for rank in range(2)]
    outputs = [torch.zeros_like(x) for x in inputs]
    root = [] if name == "AlltoAll" else [1]
    with cudasim.watch() as report, group():
        for x, y, comm in zip(inputs, outputs, comms, strict=True):
            assert nccl(name, x, y, 1, FLOAT32, *root, comm) == 0
    assert ([y.tolist() for y in outputs], report.races) == (expected, [])


@pytest.mark.parametrize("misplaced", [False, True])
def test_gathering_in_place_needs_the_ranks_own_piece(comms, misplaced):
    tensors = [torch.ones(2, device=device) for device in range(2)]
    with group(INVALID_USAGE if misplaced else 0):
        for rank, x in enumerate(tensors):
            nccl("AllGather", x[0 if misplaced else rank], x, 1, FLOAT32, comms[rank])


def test_a_bad_argument_fails_its_whole_group(comms):
    with group(INVALID_ARGUMENT):
        nccl("Send", torch.ones(1, device=0), 1, FLOAT32, 2, comms[0])


def test_bad_buffers_devices_and_communicators_are_refused(comms):
    x, device = torch.ones(1, device=0), ctypes.c_int()
    assert native.ncclCommInitAll((ctypes.c_void_p * 1)(), 1, (ctypes.c_int * 1)(99)) != 0
    assert (native.ncclCommCuDevice(comms[1], ctypes.byref(device)), device.value) == (0, 1)
    with group(INVALID_USAGE):
        assert nccl("AllReduce", None, x, 1, FLOAT32, SUM, comms[0]) == INVALID_USAGE
        assert nccl("AllReduce", x, x, 1 << 30, FLOAT32, SUM, comms[0]) == INVALID_USAGE
        native.ncclCommDestroy(comms[0])
        assert nccl("AllReduce", x, x, 1, FLOAT32, SUM, comms[0]) == INVALID_USAGE


def test_a_call_that_timed_out_matches_nothing_later(comms, monkeypatch):
    monkeypatch.setenv("CUDASIM_NCCL_TIMEOUT", "0")
    for rank, comm in enumerate(comms):
        x = torch.ones(1, device=rank)
        assert nccl("AllReduce", x, x, 1, FLOAT32, SUM, comm) == INVALID_USAGE
