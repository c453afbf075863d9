"""The real pynvml, against the simulator's NVML."""

import ctypes
import json
import os

import pynvml
import pytest
import torch

import gpucomm
from gpucomm.cli.main import main
from machine import cudasim, on_gpus, run_python

UNKNOWN = "unknown"


@pytest.fixture
def nvml_library():
    import cudasim_build

    return cudasim_build.build_nvml()


@pytest.fixture
def describe(monkeypatch, nvml_library):
    """Describes a simulated node, of which PyTorch sees the first `gpus`."""
    library = ctypes.CDLL(nvml_library)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 64, 65})

    def describe(node, gpus, **options):
        monkeypatch.setenv("CUDASIM_NVML", node)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return gpucomm.topology(**options)

    yield describe
    assert library.cudasim_open_nvml_sessions() == 0


def printed(capsys, *flags):
    assert main(["topo", *flags]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@on_gpus(8)
@pytest.mark.simulator
class TestNodes:
    @pytest.mark.parametrize(
        ("name", "links", "version"), [("nvswitch", 18, "4.0"), ("virtual_nvswitch", 12, "3.0")]
    )
    def test_nvswitch(self, describe, capsys, name, links, version):
        with cudasim.watch() as report:
            node = describe(name, 8)
        assert report.devices == set()
        assert (node.driver, node.notice, len(node.links)) == ("580.00.00", None, 56)
        assert [gpu.nvswitch_links for gpu in node.gpus] == [links] * 7 + [links - 1]
        assert [(gpu.numa_nodes, gpu.cpus) for gpu in node.gpus[3:5]] == [
            ((0,), (0, 1, 2)),
            ((1,), (64, 65)),
        ]
        assert all(link.nvswitch is True for link in node.links)
        assert (node.link(0, 4).kind, node.link(0, 4).pcie_path) == (f"NV{links}", "SYS")
        assert node.link(0, 7).nvlinks == node.link(7, 0).nvlinks == links - 1
        lines = printed(capsys)
        assert lines[3].endswith(f"Gen5 x16 {links} links v{version} to NVSwitch 0 0-2")
        assert f"NV{links} {links} NVLink(s) through NVSwitch" in lines

    def test_a_bridge_between_two_of_three(self, describe):
        node = describe("bridged", 3)
        assert [link.kind for link in node.links] == ["NV4", "SYS", "NV4", "SYS", "SYS", "SYS"]
        assert [gpu.nvlinks for gpu in node.gpus] == [4, 4, 0]
        assert node.link(0, 1).nvswitch is False

    @pytest.mark.parametrize("name", ["pcie_pair", "mig"])
    def test_a_pcie_pair(self, describe, capsys, name):
        link = describe(name, 2).link(1, 0)
        assert (link.kind, link.nvlinks, link.bandwidth) == ("PHB", 0, None)
        assert link.peer_access == torch.cuda.can_device_access_peer(1, 0)
        lines = printed(capsys)
        assert "1 Simulated GPU 16 GiB 00000000:02:00.0 Gen4 x16 (now Gen1 x4) none 0 0-2" in lines
        assert "GPU0 X PHB" in lines

    def test_wsl(self, describe, capsys):
        gpu = describe("wsl", 2).gpus[0]
        assert gpu.pcie_max_generation == 4
        assert {gpu.pcie_generation, gpu.pcie_max_width, gpu.nvlinks, gpu.cpus} == {UNKNOWN}
        assert "GPU0 X unknown" in printed(capsys)
        report = json.loads("".join(printed(capsys, "--json")))
        assert (report["version"], report["gpus"][1]["numa_nodes"]) == (1, UNKNOWN)
        assert report["links"][0]["pcie_path"] == report["links"][0]["nvswitch"] == UNKNOWN

    @pytest.mark.parametrize(
        ("name", "notice"),
        [
            ("restricted", None),
            ("unloaded", "No NVIDIA driver was found"),
            ("mismatched", "The NVIDIA driver does not answer (RM has detected an NVML/RM"),
        ],
    )
    def test_what_cuda_knows_needs_no_nvml(self, describe, name, notice):
        node = describe(name, 2)
        assert [(gpu.name, gpu.pcie_width) for gpu in node.gpus] == [("Simulated GPU", UNKNOWN)] * 2
        assert node.link(0, 1).kind == UNKNOWN
        assert node.notice.startswith(notice) if notice else node.notice is None

    def test_why_there_is_no_gpu(self, describe, monkeypatch):
        assert describe("empty", 0).notice == "The NVIDIA driver lists no GPU"
        assert "lists 2 GPU(s), but CUDA 13" in describe("pcie_pair", 0).notice
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert "CUDA_VISIBLE_DEVICES" in describe("pcie_pair", 0).notice
        monkeypatch.setattr(torch.version, "cuda", None)
        assert "built without CUDA" in describe("pcie_pair", 0).notice

    def test_measuring(self, describe, capsys, tmp_path, monkeypatch):
        monkeypatch.setattr("gpucomm._timing.Stopwatch.pipelined", lambda *_: 1e-3)
        describe("pcie_pair", 2)
        with cudasim.watch() as report:
            assert "GPU1 67.1 X" in printed(capsys, "--measure", "--json", f"{tmp_path}/a.json")
        assert report.bytes_peer + report.bytes_to_host >= 2 * (64 << 20)
        links = json.loads((tmp_path / "a.json").read_text())["links"]
        assert [link["bandwidth"] for link in links] == [pytest.approx(67.108864)] * 2

    def test_cuda_visible_devices(self, nvml_library):
        program = (
            "for gpu in gpucomm.topology().gpus: print(gpu.index, gpu.nvlinks, *gpu.numa_nodes)"
        )
        assert run_python(
            program,
            CUDA_VISIBLE_DEVICES="7,2",
            CUDASIM_NVML="nvswitch",
            LD_LIBRARY_PATH=str(nvml_library.parent),
        ).splitlines() == ["0 17 1", "1 18 0"]


def test_no_driver(capsys, monkeypatch):
    def load():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", load)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert printed(capsys, "--measure") == ["No NVIDIA driver was found."]
    assert json.loads("".join(printed(capsys, "--json")))["gpus"] == []
    with pytest.raises(ValueError, match="two different GPUs among the 0"):
        gpucomm.topology().link(0, 1)
