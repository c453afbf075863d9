"""Asks the driver about GPUs. Any query may fail, and its answer is then "unknown"."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Final, Literal, NamedTuple

import pynvml

Unknown = Literal["unknown"]
UNKNOWN: Final = "unknown"
# NVML's opaque handle of a GPU, or UNKNOWN.
Handle = Any

SWITCH = "switch"
_MASK_WORDS = 64  # of 64 bits each, for up to 4,096 CPUs
# NVML numbers these in sequence; its 6 is NVLink 4.0.
_NVLINK_VERSIONS = dict(enumerate(["1.0", "2.0", "2.2", "3.0", "3.1", "4.0", "5.0", "6.0"], 1))
# Active, and asleep: an idle link saves power until traffic wakes it.
_USABLE_LINK_STATES = (1, 2)
_PCIE_PATHS = {0: "BOARD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


class NvLinks(NamedTuple):
    # How many active links end at each bus id, at SWITCH, or somewhere UNKNOWN.
    ends: collections.Counter[str]
    version: str


@contextlib.contextmanager
def session() -> Iterator[str | None]:
    """Yield None while NVML is open, or else the reason why it cannot be."""
    with contextlib.ExitStack() as stack:
        obstacle = None
        try:
            pynvml.nvmlInit()
            stack.callback(ask, pynvml.nvmlShutdown)
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            obstacle = "No NVIDIA driver was found"
        except pynvml.NVMLError as error:
            obstacle = f"The NVIDIA driver does not answer ({error})"
        yield obstacle


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    if any(argument is UNKNOWN for argument in arguments):
        return UNKNOWN
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return UNKNOWN


def find(uuid: str, bus_id: str) -> Handle:
    """NVML's indices ignore CUDA_VISIBLE_DEVICES, so a GPU is never looked up by index."""
    handle = ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)
    if handle is UNKNOWN:  # as for a MIG instance, whose bus id is that of its whole GPU
        handle = ask(pynvml.nvmlDeviceGetHandleByPciBusId, bus_id)
    return handle


def format_bus_id(domain: int, bus: int, device: int) -> str:
    return f"{domain:08X}:{bus:02X}:{device:02X}.0"


def pcie_path(one: Handle, other: Handle) -> str:
    return _PCIE_PATHS.get(ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other), UNKNOWN)


def numa_nodes(handle: Handle) -> tuple[int, ...] | Unknown:
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    return _set_bits(ask(pynvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, scope))


def cpus(handle: Handle) -> tuple[int, ...] | Unknown:
    """The CPUs close to the GPU, among those that this process may run on."""
    close = _set_bits(ask(pynvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS))
    return close if close == UNKNOWN else tuple(sorted(os.sched_getaffinity(0) & {*close}))


def nvlinks(handle: Handle) -> NvLinks | Unknown:
    if handle is UNKNOWN:
        return UNKNOWN
    states = [_is_active(handle, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)]
    if states[0] is UNKNOWN:
        return UNKNOWN
    active = [link for link, state in enumerate(states) if state is True]
    version = ask(pynvml.nvmlDeviceGetNvLinkVersion, handle, active[0]) if active else None
    return NvLinks(
        collections.Counter(_far_end(handle, link) for link in active),
        _NVLINK_VERSIONS.get(version or 0, UNKNOWN),
    )


def _is_active(handle: Handle, link: int) -> bool | Unknown:
    # Recent GPUs give the state as a field, and older ones through a call of its own.
    fields = ask(
        pynvml.nvmlDeviceGetFieldValues, handle, [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link)]
    )
    if fields is not UNKNOWN and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
        return fields[0].value.uiVal in _USABLE_LINK_STATES
    try:
        return bool(pynvml.nvmlDeviceGetNvLinkState(handle, link))
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):
        return False  # the GPU has no such link
    except pynvml.NVMLError:
        return UNKNOWN


def _far_end(handle: Handle, link: int) -> str:
    kind = ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
    if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return SWITCH
    far = ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
    if far is UNKNOWN:
        return UNKNOWN
    # A switch that is hidden from a virtual machine has no bus id, or a placeholder.
    if not far.busId or far.busId.lower().startswith("ffff"):
        return SWITCH
    return format_bus_id(far.domain, far.bus, far.device)


def _set_bits(words: Any) -> tuple[int, ...] | Unknown:
    if words is UNKNOWN or not any(words):
        return UNKNOWN
    return tuple(bit for bit in range(64 * len(words)) if words[bit // 64] >> bit % 64 & 1)
