import cudasim
import pytest
import torch


@pytest.fixture(autouse=True)
def idle_node():
    """Keep one control's unfinished work, and the races it provoked, out of the next."""
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    cudasim.take_report()
