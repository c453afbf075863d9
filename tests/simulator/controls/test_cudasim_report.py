"""The counts in a report, and the devices it names."""

import ctypes
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import cudasim
import pytest
import torch

native = ctypes.CDLL(None)


def test_counts_are_exact_integers():
    with cudasim.watch() as report:
        torch.ones(8).to(0).to(1).add(1).cpu()
    assert (report.kernels, report.copies) == (1, 3)
    assert (report.bytes_from_host, report.bytes_peer, report.bytes_to_host) == (32, 32, 32)
    not_integers = [
        name for name, value in dataclasses.asdict(report).items() if type(value) is not int
    ]
    assert not_integers == ["races", "modelled_us", "devices"]


def allocate():
    pointer = ctypes.c_void_p()
    assert native.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(8)) == 0
    assert native.cudaFree(pointer) == 0


def create_stream():
    assert native.cudaStreamCreateWithFlags(ctypes.byref(ctypes.c_void_p()), 0) == 0


USES_OF_THE_CURRENT_DEVICE = {
    "allocate": lambda x: allocate(),
    "launch": lambda x: x.add_(1),
    "upload": lambda x: x.copy_(torch.ones(4)),
    "record": lambda x: torch.cuda.Event().record(),
    "synchronize_device": lambda x: torch.cuda.synchronize(),
    "synchronize_stream": lambda x: torch.cuda.current_stream().synchronize(),
    "create_stream": lambda x: create_stream(),
}


@pytest.mark.parametrize("use", USES_OF_THE_CURRENT_DEVICE)
def test_a_use_names_its_device_once(use):
    x = torch.ones(4, device=2)
    with cudasim.watch() as report, torch.cuda.device(2):
        USES_OF_THE_CURRENT_DEVICE[use](x)
    assert report.devices == {2}
    assert cudasim.take_report().devices == set()


def test_selecting_a_device_or_pinning_memory_names_none():
    with cudasim.watch() as report, torch.cuda.device(2):
        torch.cuda.current_stream()
        torch.ones(1 << 20).pin_memory()
    assert report.devices == set()


def test_a_copy_names_both_ends_and_the_device_of_its_stream():
    source, target = torch.ones(4, device=1), torch.ones(4, device=3)
    arguments = [target.data_ptr(), source.data_ptr(), source.nbytes]
    device_to_device = 3
    with cudasim.watch() as report, torch.cuda.device(2):
        native.cudaMemcpyAsync(*map(ctypes.c_void_p, arguments), device_to_device, None)
    assert report.devices == {1, 2, 3}


def test_waiting_for_an_event_names_its_device_and_the_waiter():
    event = torch.cuda.current_stream(1).record_event()
    with cudasim.watch() as on_stream:
        torch.cuda.current_stream(3).wait_event(event)
    with cudasim.watch() as on_host:
        event.synchronize()
    assert (on_stream.devices, on_host.devices) == ({1, 3}, {1})


def test_a_replay_names_its_device():
    x, graph = torch.ones(4, device=2), torch.cuda.CUDAGraph()
    with torch.cuda.device(2), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        x.add_(1)
    with cudasim.watch() as report:
        graph.replay()
    assert report.devices == {2}


def test_a_new_communicator_names_its_ranks_devices():
    with cudasim.watch() as report:
        assert native.ncclCommInitAll((ctypes.c_void_p * 2)(), 2, (ctypes.c_int * 2)(3, 1)) == 0
    assert report.devices == {1, 3}


def test_each_thread_keeps_its_own_report():
    take = native.cudasim_take_report
    take.restype = ctypes.c_void_p
    torch.ones(4, device=0)
    own = take()
    text = ctypes.string_at(own)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cudasim.take_report).result()
    assert ctypes.string_at(own) == text
