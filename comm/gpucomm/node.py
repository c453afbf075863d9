"""The GPUs of this machine, and what joins them. docs/command-line.md describes each field."""

import dataclasses
import functools
import itertools
import os
from dataclasses import dataclass
from typing import Any

import pynvml
import torch

import gpucomm
from gpucomm import _nvml
from gpucomm._nvml import SWITCH, UNKNOWN, Unknown, ask
from gpucomm._timing import Stopwatch

_JSON_VERSION = 1
_MEASURED_BYTES = 64 << 20
_MEASURED_COPIES = 5


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str
    bus_id: str
    memory_bytes: int
    pcie_generation: int | Unknown
    pcie_max_generation: int | Unknown
    pcie_width: int | Unknown
    pcie_max_width: int | Unknown
    nvlinks: int | Unknown
    nvswitch_links: int | Unknown
    nvlink_version: str
    numa_nodes: tuple[int, ...] | Unknown
    cpus: tuple[int, ...] | Unknown


@dataclass(frozen=True)
class Link:
    """The way from one GPU to another."""

    source: int
    target: int
    nvlinks: int | Unknown
    nvswitch: bool | Unknown
    pcie_path: str
    peer_access: bool
    bandwidth: float | None = None
    """In GB/s, if it was measured."""

    @property
    def kind(self) -> str:
        """As `nvidia-smi topo -m` writes it: "NV18" for 18 NVLinks, or the path through PCIe."""
        if self.nvlinks == UNKNOWN:
            return UNKNOWN
        return f"NV{self.nvlinks}" if self.nvlinks else self.pcie_path


@dataclass(frozen=True)
class Topology:
    driver: str
    driver_gpus: int | Unknown
    """How many GPUs the driver has, those hidden from this process included."""
    gpus: tuple[Gpu, ...]
    links: tuple[Link, ...]
    notice: str | None
    """Why there are no GPUs, or why little is known of them."""

    def link(self, source: int, target: int) -> Link:
        for link in self.links:
            if (link.source, link.target) == (source, target):
                return link
        raise ValueError(
            f"gpucomm: source and target are {source!r} and {target!r}, but must be the indices of "
            f"two different GPUs among the {len(self.gpus)}"
        )

    def to_dict(self) -> dict[str, Any]:
        """What `gpucomm topo --json` prints."""
        return {"version": _JSON_VERSION, **dataclasses.asdict(self)}


def topology(*, measure: bool = False) -> Topology:
    """Describe the GPUs that PyTorch sees, by PyTorch's indices.

    What the driver cannot tell is "unknown". With `measure`, 64 MiB copies are timed between each
    pair; otherwise nothing runs on a GPU.
    """
    with _nvml.session() as obstacle:
        probes = [_Probe(index) for index in range(_count_gpus())]
        driver_gpus = ask(pynvml.nvmlDeviceGetCount)
        links = [one.link_to(other) for one, other in itertools.permutations(probes, 2)]
        return Topology(
            driver=ask(pynvml.nvmlSystemGetDriverVersion),
            driver_gpus=driver_gpus,
            gpus=tuple(probe.describe() for probe in probes),
            links=tuple(map(_measured, links) if measure else links),
            notice=obstacle or (None if probes else _explain_absence(driver_gpus)),
        )


class _Probe:
    """One of PyTorch's GPUs, matched with the driver's."""

    def __init__(self, index: int) -> None:
        self.index = index
        cuda: Any = torch.cuda.get_device_properties(index)  # its stub lacks the PCI fields
        self.cuda = cuda
        self.uuid = f"GPU-{cuda.uuid}"
        self.bus_id = _nvml.format_bus_id(cuda.pci_domain_id, cuda.pci_bus_id, cuda.pci_device_id)
        self.handle = _nvml.find(self.uuid, self.bus_id)
        self.nvlinks = _nvml.nvlinks(self.handle)

    def describe(self) -> Gpu:
        return Gpu(
            index=self.index,
            name=self.cuda.name,
            uuid=self.uuid,
            bus_id=self.bus_id,
            memory_bytes=self.cuda.total_memory,
            pcie_generation=ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, self.handle),
            pcie_max_generation=ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, self.handle),
            pcie_width=ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, self.handle),
            pcie_max_width=ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, self.handle),
            nvlinks=UNKNOWN if self.nvlinks == UNKNOWN else self.nvlinks.ends.total(),
            nvswitch_links=self._links_ending_at(SWITCH),
            nvlink_version=UNKNOWN if self.nvlinks == UNKNOWN else self.nvlinks.version,
            numa_nodes=_nvml.numa_nodes(self.handle),
            cpus=_nvml.cpus(self.handle),
        )

    def link_to(self, other: "_Probe") -> Link:
        direct = self._links_ending_at(other.bus_id)
        ours, theirs = self._links_ending_at(SWITCH), other._links_ending_at(SWITCH)
        nvlinks: int | Unknown = UNKNOWN
        nvswitch: bool | Unknown = UNKNOWN
        if direct != UNKNOWN and ours != UNKNOWN and theirs != UNKNOWN:
            nvlinks, nvswitch = direct + min(ours, theirs), min(ours, theirs) > 0
        return Link(
            source=self.index,
            target=other.index,
            nvlinks=nvlinks,
            nvswitch=nvswitch,
            pcie_path=_nvml.pcie_path(self.handle, other.handle),
            peer_access=torch.cuda.can_device_access_peer(self.index, other.index),
        )

    def _links_ending_at(self, end: str) -> int | Unknown:
        if self.nvlinks == UNKNOWN or UNKNOWN in self.nvlinks.ends:
            return UNKNOWN
        return self.nvlinks.ends[end]


def _count_gpus() -> int:
    if not torch.cuda.is_available():
        return 0
    torch.cuda.init()  # until then, device_count() is a guess from NVML
    return torch.cuda.device_count()


def _explain_absence(driver_gpus: int | Unknown) -> str:
    if driver_gpus in (0, UNKNOWN):
        return "The NVIDIA driver lists no GPU"
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        cause = "CUDA sees none under this CUDA_VISIBLE_DEVICES"
    else:
        cause = f"CUDA {torch.version.cuda} does not start on it"
    return f"The NVIDIA driver lists {driver_gpus} GPU(s), but {cause}"


def _measured(link: Link) -> Link:
    """Goes through gpucomm, since a direct copy on a broken board would time zeros, or hang."""
    source, target = (
        torch.empty(_MEASURED_BYTES, dtype=torch.uint8, device=torch.device("cuda", index))
        for index in (link.source, link.target)
    )
    copy = functools.partial(gpucomm.broadcast, source, out=[target])
    copy()
    seconds = Stopwatch([source.device, target.device]).pipelined(copy, _MEASURED_COPIES)
    return dataclasses.replace(link, bandwidth=_MEASURED_BYTES / seconds / 1e9)
