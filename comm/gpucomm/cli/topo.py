"""`gpucomm topo`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from gpucomm._nvml import UNKNOWN, Unknown
from gpucomm.cli.values import format_ranges, format_size, format_table
from gpucomm.node import Gpu, Link, Topology, topology

_PCIE_PATHS = {
    "BOARD": "on one board",
    "PIX": "through one PCIe switch",
    "PXB": "through several PCIe switches",
    "PHB": "through a PCIe host bridge",
    "NODE": "between host bridges of one NUMA node",
    "SYS": "between NUMA nodes",
    UNKNOWN: "the driver does not say",
}


def run(options: argparse.Namespace) -> int:
    node = topology(measure=options.measure)
    as_json = json.dumps(node.to_dict(), indent=2)
    if isinstance(options.json, Path):
        options.json.write_text(as_json + "\n")
    elif options.json:
        print(as_json)
        return 0
    print("\n\n".join(_sections(node, options.measure)))
    return 0


def format_gpus(node: Topology) -> str:
    header = ["GPU", "Name", "Memory", "Bus id", "PCIe", "NVLink", "NUMA", "CPUs"]
    return format_table([header, *map(_gpu_row, node.gpus)])


def _sections(node: Topology, is_measured: bool) -> list[str]:
    sections = [f"{node.notice}." if node.notice else f"NVIDIA driver {node.driver}"]
    if node.gpus:
        sections.append(format_gpus(node))
    if node.links:
        legend = sorted({(f"  {link.kind}", _explain(link)) for link in node.links})
        sections.append(
            f"{format_matrix(node, 'Link', lambda link: link.kind)}\n{format_table(legend)}"
        )
        sections.append(
            format_matrix(node, "Peer access", lambda link: "yes" if link.peer_access else "no")
        )
        if is_measured:
            sections.append(
                format_matrix(node, "GB/s, row to column", lambda link: f"{link.bandwidth:.1f}")
            )
    return sections


def format_matrix(node: Topology, title: str, cell: Callable[[Link], str]) -> str:
    indices = range(len(node.gpus))
    rows = [
        [f"GPU{i}", *("X" if i == j else cell(node.link(i, j)) for j in indices)] for i in indices
    ]
    return format_table([[title, *(f"GPU{i}" for i in indices)], *rows])


def _explain(link: Link) -> str:
    if link.kind in _PCIE_PATHS:
        return _PCIE_PATHS[link.kind]
    return f"{link.nvlinks} NVLink(s){' through NVSwitch' if link.nvswitch else ''}"


def _gpu_row(gpu: Gpu) -> list[object]:
    return [
        gpu.index,
        gpu.name,
        format_size(gpu.memory_bytes),
        gpu.bus_id,
        _format_pcie(gpu),
        _format_nvlinks(gpu),
        _format_set(gpu.numa_nodes),
        _format_set(gpu.cpus),
    ]


def _format_pcie(gpu: Gpu) -> str:
    def describe(generation: int | Unknown, width: int | Unknown) -> str:
        if generation == width == UNKNOWN:
            return UNKNOWN
        speed = "unknown generation" if generation == UNKNOWN else f"Gen{generation}"
        return f"{speed} {'unknown width' if width == UNKNOWN else f'x{width}'}"

    best = describe(gpu.pcie_max_generation, gpu.pcie_max_width)
    now = describe(gpu.pcie_generation, gpu.pcie_width)
    return best if now in (best, UNKNOWN) else f"{best} (now {now})"


def _format_nvlinks(gpu: Gpu) -> str:
    if gpu.nvlinks in (0, UNKNOWN):
        return str(gpu.nvlinks or "none")
    version = "" if gpu.nvlink_version == UNKNOWN else f" v{gpu.nvlink_version}"
    switched = "" if gpu.nvswitch_links in (0, UNKNOWN) else " to NVSwitch"
    return f"{gpu.nvlinks} links{version}{switched}"


def _format_set(numbers: tuple[int, ...] | Unknown) -> str:
    return UNKNOWN if numbers == UNKNOWN else format_ranges(numbers) or "none allowed"
