"""What this run has to offer: no GPU, simulated GPUs or real ones."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

IS_SIMULATED = "CUDASIM_DEVICES" in os.environ
CPU = torch.device("cpu")

if IS_SIMULATED:
    import cudasim
else:
    cudasim = None


def gpu(index):
    return torch.device("cuda", index)


def gpus(count):
    return [gpu(index) for index in range(count)]


def on_gpus(count):
    """Marks a test, or one of its parameters, as needing this many GPUs."""
    return pytest.mark.gpu(count)


with_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch cannot make TorchScript modules"
)


def run_python(program, **environment):
    """Run a program in a fresh process on the same devices, and return what it printed."""
    prelude = "import cudasim\n" if IS_SIMULATED else ""
    # PyTorch aborts if Python exits while an autograd thread is still tidying up after backward.
    prelude += "import atexit, time; atexit.register(time.sleep, 0.1)\n"
    result = subprocess.run(
        [sys.executable, "-c", f"{prelude}import torch, gpucomm\n{textwrap.dedent(program)}"],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | environment,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
