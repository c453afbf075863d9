"""Races between streams."""

import cudasim
import pytest
import torch


@pytest.mark.parametrize("wait", [False, True])
def test_reading_on_another_stream_needs_a_wait(wait):
    side = torch.cuda.Stream()
    with cudasim.watch() as report:
        x = torch.ones(8, device="cuda")
        if wait:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x + 1
    assert bool(report.races) != wait


@pytest.mark.parametrize("record", [False, True])
def test_freeing_memory_another_stream_reads_needs_record_stream(record):
    torch.cuda.empty_cache()
    side = torch.cuda.Stream()
    with cudasim.watch() as report:
        x = torch.ones(1 << 20, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if record:
            x.record_stream(side)
        del x
        torch.zeros(1 << 20, device="cuda")
    assert bool(report.races) != record


def test_interleaved_columns_do_not_race():
    x = torch.zeros(4, 2, device="cuda")
    torch.cuda.synchronize()
    with cudasim.watch() as report:
        for column in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                x[:, column].fill_(column)
    assert not report.races
