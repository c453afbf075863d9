"""The versions of what a result depends on."""

import platform

import torch
from torch.cuda import nccl

from gpucomm.cli.values import own_version


def versions() -> dict[str, str]:
    has_nccl = hasattr(torch._C, "_nccl_version")
    return {
        "gpucomm": own_version(),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "none",
        "NCCL": ".".join(map(str, nccl.version())) if has_nccl else "none",
    }
