import cudasim
import pytest
import torch


@pytest.fixture(autouse=True)
def race_check():
    """Controls provoke races. Keep those, and unfinished work, out of the next test."""
    _settle()
    yield
    _settle()


def _settle():
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    cudasim.take_report()
