"""`gpucomm doctor`: runs the checks that calls rely on, and says what to change."""

import argparse
import collections
import importlib
import os
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import gpucomm
from gpucomm._nvml import UNKNOWN
from gpucomm.cli import topo
from gpucomm.cli.values import format_ranges, format_table, plain
from gpucomm.cli.versions import versions
from gpucomm.node import Gpu, Link, Topology, topology

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_CHECKED_BYTES = 64 << 10
_RELAYED = "gpucomm sends them through the host instead."
_REPAIR_PEERS = (
    "Turn off ACS in the BIOS (`sudo lspci -vvv | grep ACSCtl` shows SrcValid+ where it is on), "
    "boot with iommu=pt, and update the driver. Until then set NCCL_P2P_DISABLE=1, which NCCL "
    "obeys in every program, and do not rely on PyTorch's own copies between these GPUs."
)


class Finding(NamedTuple):
    is_problem: bool
    text: str
    advice: str


def run(_: argparse.Namespace) -> int:
    node = topology()
    _section("Versions", format_table([*versions().items(), ("Driver", node.driver)]))
    gpus = [topo.format_gpus(node)] if node.gpus else []
    _section("GPUs", "\n".join([*gpus, *([f"{node.notice}."] if node.notice else [])]))
    findings = list(_read_topology(node))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gpucomm: ")  # the findings say the same
            for finding in _run_checks(node):
                findings.append(finding)  # one at a time, so that a later failure loses none
    except (RuntimeError, ImportError, ValueError) as error:
        findings.append(Finding(True, f"The checks had to stop: {plain(error)}", ""))
    for is_problem, text, advice in sorted(findings, key=lambda found: not found.is_problem):
        lines = [line for part in (text, advice) for line in part.splitlines()]
        wrapped = [textwrap.fill(line, 96, break_on_hyphens=False) for line in lines]
        _section("Problem" if is_problem else "Note", "\n".join(wrapped))
    problems = sum(finding.is_problem for finding in findings)
    print(f"{problems} problem(s) found." if problems else "No problems found.", flush=True)
    return 1 if problems else 0


def _section(title: str, body: str) -> None:
    print(f"{title}\n{textwrap.indent(body, '  ')}\n", flush=True)


def _read_topology(node: Topology) -> Iterator[Finding]:
    if not node.gpus and node.driver_gpus not in (0, UNKNOWN):
        if torch.version.cuda is None:
            yield Finding(False, f"{node.notice}.", "Install a CUDA build of torch to use them.")
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            yield Finding(False, f"{node.notice}.", "Unset it to use them.")
        else:
            advice = "Update the driver, or install a torch that is built for an older CUDA."
            yield Finding(True, f"{node.notice}.", advice)
    for gpu in node.gpus:
        width, widest = gpu.pcie_width, gpu.pcie_max_width
        if width != UNKNOWN and widest != UNKNOWN and width < widest:
            advice = "If that lasts under load, reseat the card or move it to a wider slot."
            yield Finding(False, f"GPU {gpu.index} uses {width} of {widest} PCIe lanes.", advice)
        most = max(_switch_links(other) for other in node.gpus)
        if 0 < _switch_links(gpu) < most:
            text = f"GPU {gpu.index} has {gpu.nvswitch_links} active NVLinks, and others {most}."
            yield Finding(False, text, "`nvidia-smi nvlink --status` shows which are down.")


def _switch_links(gpu: Gpu) -> int:
    return 0 if gpu.nvswitch_links == UNKNOWN else gpu.nvswitch_links


def _run_checks(node: Topology) -> Iterator[Finding]:
    # Only now is the core loaded, so that a failure to compile it becomes a finding too.
    health = importlib.import_module("gpucomm._C").health
    gpus = [torch.device("cuda", gpu.index) for gpu in node.gpus]
    if node.links:
        verdicts = {
            link: health.check_pair(gpus[link.source], gpus[link.target]) for link in node.links
        }
        yield from _judge_pairs(node, verdicts)
        transport, why = gpucomm.explain_route(gpus)
        _section("Route of a collective over all GPUs", f"{transport}, because {why}")
        # NCCL is never started over peers that corrupt data, since it may hang there.
        if all(state != "wrong" for state, _ in verdicts.values()):
            yield from _judge_nccl(*health.check_nccl(gpus))
    yield from _check_values()


def _judge_pairs(node: Topology, verdicts: dict[Link, tuple[str, str]]) -> Iterator[Finding]:
    def route(link: Link) -> str:
        return "peer" if verdicts[link][0] == "sound" else "relay"

    by_reason = collections.defaultdict(list)
    for link, (state, reason) in verdicts.items():
        if state == "sound" and not link.peer_access:
            reason = "there is no peer access, so the driver stages copies; a test copy is intact"
        elif state == "wrong":
            reason = "a test copy delivered wrong data"
        by_reason[route(link), reason].append(link)
    reasons = [f"{name}: {why} ({_name(links, node)})" for (name, why), links in by_reason.items()]
    _section(
        "Routes of copies", "\n".join([topo.format_matrix(node, "Row to column", route), *reasons])
    )
    if wrong := [link for link in node.links if verdicts[link][0] == "wrong"]:
        text = f"Direct copies deliver wrong data ({_name(wrong, node)}). {_RELAYED}"
        if _is_iommu_translating(node):
            text += " The IOMMU is translating their addresses, which is the likely cause."
        yield Finding(True, text, _REPAIR_PEERS)
    if failed := [link for link in node.links if verdicts[link][0] == "failed"]:
        text = f"Direct copies fail ({_name(failed, node)}). {_RELAYED}"
        advice = "On PCIe a GPU can have 8 peers. List fewer GPUs in CUDA_VISIBLE_DEVICES."
        yield Finding(True, text, advice)


def _name(links: list[Link], node: Topology) -> str:
    if len(links) == len(node.links):
        return "every pair"
    targets = collections.defaultdict(list)
    for link in links:
        targets[link.source].append(link.target)
    return "; ".join(f"GPU {source} to {format_ranges(to)}" for source, to in targets.items())


def _is_iommu_translating(node: Topology) -> bool:
    # sysfs writes the domain with four digits. A group's type is "identity" in passthrough mode.
    groups = (_PCI_DEVICES / gpu.bus_id[4:].lower() / "iommu_group/type" for gpu in node.gpus)
    return any(kind.exists() and kind.read_text().startswith("DMA") for kind in groups)


def _judge_nccl(state: str, reason: str) -> Iterator[Finding]:
    text = f"Copies stand in for NCCL, because {reason}."
    if state in ("failed", "wrong"):
        advice = (
            "Run with NCCL_DEBUG=WARN to see more. In a container, raise --shm-size and the "
            "memlock limit. NCCL_P2P_DISABLE=1 keeps NCCL from peer access."
        )
        yield Finding(True, text, advice)
    elif state != "sound":
        yield Finding(False, text, "Results are right, but reductions may be slower.")


def _check_values() -> Iterator[Finding]:
    from gpucomm.cli.bench import plan

    ranks, _ = plan.choose_ranks()
    cases = plan.one_of_each(ranks, _CHECKED_BYTES)
    trials = ((case.name, case.out_of_place(0)) for case in cases)
    wrong = [name for name, trial in trials if trial.count_wrong(trial.call())]
    where = ", ".join(map(str, ranks))
    _section(
        "Values", f"{len(cases) - len(wrong)} of {len(cases)} kinds of call are right on {where}"
    )
    if wrong:
        advice = "Try NCCL_P2P_DISABLE=1, and GPUCOMM_NCCL_DISABLE=1, to find the route at fault."
        yield Finding(True, f"Wrong values came from {', '.join(wrong)}.", advice)
