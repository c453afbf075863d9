"""Each fault shows in plain PyTorch, and ends with its block."""

import threading

import cudasim
import pytest
import torch
from cudasim import Fault
from torch.cuda import nccl


def on_two_gpus():
    return [torch.ones(4, device=device) for device in (0, 1)]


def test_zeros_in_one_direction():
    zero, one = on_two_gpus()
    with cudasim.inject(Fault.PEER_ZEROS, (0, 1)):
        assert (zero.to(1).sum(), zero[::2].to(1).sum(), one.to(0).sum()) == (0, 0, 4)
    assert zero.to(1).sum() == 4


def test_nccl_has_the_faults_of_peers_unless_told_to_avoid_them(monkeypatch):
    for setting, expected in [("0", 0), ("1", 2)]:
        monkeypatch.setenv("NCCL_P2P_DISABLE", setting)
        tensors = on_two_gpus()
        with cudasim.inject(Fault.PEER_ZEROS):
            nccl.all_reduce(tensors)
        assert tensors[1][0] == expected


@pytest.mark.parametrize(
    ("fault", "transfer"),
    [
        (Fault.PEER_STALL, lambda tensors: tensors[1].copy_(tensors[0])),
        (Fault.PEER_STALL, lambda tensors: tensors[1][::2].copy_(tensors[0][::2])),
        (Fault.NCCL_STALL, nccl.all_reduce),
    ],
)
def test_a_stall_holds_up_only_what_follows_it(fault, transfer):
    tensors, stream = on_two_gpus(), torch.cuda.current_stream(1)
    waiter = threading.Thread(target=stream.synchronize)
    with cudasim.inject(fault):
        transfer(tensors)
        event = stream.record_event()
        assert not any(event.query() or stream.query() for _ in range(100))
        assert torch.ones(1, device=2).item() == 1
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
    waiter.join()
    assert event.query()


def test_a_launch_error_queues_nothing():
    tensors = on_two_gpus()
    nccl.all_reduce(tensors)
    with cudasim.inject(Fault.NCCL_LAUNCH_ERROR), pytest.raises(RuntimeError, match="NCCL"):
        nccl.all_reduce(tensors)
    assert tensors[0][0] == 2


def test_an_init_error():
    tensors = [torch.ones(1, device=device) for device in (3, 0, 2)]
    with cudasim.inject(Fault.NCCL_INIT_ERROR), pytest.raises(RuntimeError, match="NCCL"):
        nccl.all_reduce(tensors)


def test_running_out_of_memory():
    torch.cuda.empty_cache()
    before = cudasim.held().device_bytes
    with cudasim.limit_memory(1, 64 << 20):
        fits = torch.empty(48 << 20, dtype=torch.uint8, device=1)
        assert cudasim.held().device_bytes == before + fits.nbytes
        assert torch.cuda.mem_get_info(1)[0] == 16 << 20
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(fits)
        torch.empty_like(fits, device=0)
    torch.empty_like(fits)
    with cudasim.limit_memory(None), pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(1 << 28, pin_memory=True)


def test_events_are_counted_until_they_are_freed():
    before = cudasim.held().events
    event = torch.cuda.current_stream().record_event()
    assert cudasim.held().events == before + 1
    del event
    assert cudasim.held().events == before
