import gc
import os
import warnings

import pytest

from gpucomm import _C


@pytest.fixture
def unchecked():
    """No route has been checked, and a warning that the test does not expect is an error."""
    if os.environ["CUDASIM_BROKEN_P2P"] == "1" or os.environ["CUDASIM_P2P"] == "0":
        pytest.skip("injects its own faults into a node with sound peer access")
    _C.health.forget()
    gc.freeze()  # or each look for leaks would walk all of torch
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gpucomm")
        yield
    gc.unfreeze()
    _C.health.forget()
