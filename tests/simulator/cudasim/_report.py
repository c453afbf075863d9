"""Races, counts and modelled time, read from csrc/machine/report.cpp."""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

_runtime = ctypes.CDLL(None)  # preloaded, so its symbols are the process's own
_runtime.cudasim_take_report.restype = ctypes.c_char_p
_runtime.cudasim_touch_from_host.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@dataclass
class Report:
    """What happened on the node. README.md defines each field, and says how far to trust it."""

    races: list[str] = field(default_factory=list)
    modelled_us: float = 0.0
    kernels: int = 0
    copies: int = 0
    graph_launches: int = 0
    event_calls: int = 0
    nccl_launches: int = 0
    nccl_collectives: int = 0
    nccl_pairs: int = 0
    nccl_inits: int = 0
    host_waits: int = 0
    allocations: int = 0
    bytes_local: int = 0
    bytes_peer: int = 0
    bytes_from_host: int = 0
    bytes_to_host: int = 0
    devices: set[int] = field(default_factory=set)

    @property
    def device_calls(self) -> int:
        """Calls that put work or an ordering on a device."""
        launches = self.kernels + self.copies + self.graph_launches + self.nccl_launches
        return launches + self.event_calls


def take_report() -> Report:
    """Return everything since the last report was taken."""
    report = Report()
    _fill(report)
    return report


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """Yield a report that is filled in when the block ends. Earlier races are carried into it."""
    report = Report(races=take_report().races)
    yield report
    _fill(report)


def touch_from_host(tensor: torch.Tensor, write: bool = False) -> None:
    """Declare that the host uses a pinned tensor now; a copy still in flight is then a race."""
    _runtime.cudasim_touch_from_host(tensor.data_ptr(), tensor.nbytes, write)


def _fill(report: Report) -> None:
    for line in _runtime.cudasim_take_report().decode().splitlines():
        name, value = line.split("\t")
        if name == "race":
            report.races.append(value)
        elif name == "device":
            report.devices.add(int(value))
        elif name == "modelled_us":
            report.modelled_us = float(value)
        else:
            setattr(report, name, int(value))
