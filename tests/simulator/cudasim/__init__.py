"""What a program started by run.py can ask the simulated node.

Importing this package makes torch's CUDA operators run on the simulator.
"""

import os

if "CUDASIM_KERNELS" not in os.environ:
    raise ImportError("cudasim works only in a program started by tests/simulator/run.py")

from cudasim import _kernels
from cudasim._faults import Fault, held, inject, limit_memory
from cudasim._graphs import replays_skipped
from cudasim._report import Report, take_report, touch_from_host, watch

__all__ = [
    "Fault",
    "Report",
    "held",
    "inject",
    "limit_memory",
    "replays_skipped",
    "take_report",
    "touch_from_host",
    "watch",
]

_kernels.install()
