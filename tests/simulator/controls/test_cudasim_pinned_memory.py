"""The host's use of pinned memory, and its waits."""

import cudasim
import pytest
import torch


@pytest.mark.parametrize("wait", [False, True])
def test_the_host_must_wait_for_a_pinned_result(wait):
    with cudasim.watch() as report:
        result = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
        if wait:
            torch.cuda.synchronize()
        cudasim.touch_from_host(result)
    assert bool(report.races) != wait


@pytest.mark.parametrize("waited", [(), (1,), (0, 1)])
def test_overwriting_a_staging_buffer_needs_every_upload_finished(waited):
    staging = torch.ones(8).pin_memory()
    with cudasim.watch() as report:
        for device in range(2):
            staging.to(device, non_blocking=True)
        for device in waited:
            torch.cuda.synchronize(device)
        staging.numpy()[3] = 2
    assert bool(report.races) != (waited == (0, 1))


def test_a_pinned_result_arrives_only_when_the_host_waits():
    result = torch.ones(8, device=0).to("cpu", non_blocking=True)
    assert result.isnan().all()
    torch.cuda.synchronize()
    assert result.tolist() == [1] * 8


def test_a_stream_can_forward_a_pinned_result_without_the_host():
    with cudasim.watch() as report:
        staged = torch.ones(8, device=0).to("cpu", non_blocking=True)
        torch.cuda.current_stream(1).wait_stream(torch.cuda.current_stream(0))
        assert staged.to(1, non_blocking=True).tolist() == [1] * 8
    assert not report.races


def test_pinned_blocks_are_reused_in_a_loop_that_never_waits():
    with cudasim.watch() as report:
        for step in range(500):
            torch.full((1000,), step).pin_memory().to(0, non_blocking=True)
    assert report.allocations < 30
    assert not report.races


@pytest.mark.parametrize("read", [torch.nonzero, lambda x: x[x > 0], lambda x: x.equal(x)])
def test_a_data_dependent_result_waits_for_the_stream(read):
    staging = torch.ones(8).pin_memory()
    with cudasim.watch() as report:
        read(staging.to(0, non_blocking=True))
        cudasim.touch_from_host(staging, write=True)
    assert (report.host_waits, report.races) == (1, [])
