"""`gpucomm doctor` exits with 1 only when something is wrong, and then says what to change."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

import gpucomm
from gpucomm import _C
from gpucomm.cli import doctor
from machine import cudasim, on_gpus


@pytest.fixture
def examine(command):
    """Returns the exit status, and the report with all its spacing reduced."""

    def run():
        _C.health.forget()
        status, out, err = command("doctor")
        assert err == ""
        return status, " ".join(out.split())

    yield run
    _C.health.forget()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def amend(monkeypatch, **fields):
    node = dataclasses.replace(gpucomm.topology(), **fields)
    monkeypatch.setattr(doctor, "topology", lambda: node)


@pytest.mark.usefixtures("no_gpu")
class TestWithoutGpus:
    @pytest.fixture(autouse=True)
    def no_driver(self, no_gpu, monkeypatch):
        amend(monkeypatch, driver_gpus="unknown", notice="No NVIDIA driver was found")

    def test_is_no_problem(self, examine):
        status, report = examine()
        assert (status, report.endswith("No problems found.")) == (0, True)
        assert f"torch {torch.__version__}" in report
        assert "11 of 11 kinds of call are right on cpu, cpu" in report

    def test_wrong_values(self, examine, monkeypatch):
        monkeypatch.setattr(gpucomm, "all_reduce", lambda tensors, op: tensors)
        status, report = examine()
        assert (status, "Wrong values came from all_reduce." in report) == (1, True)

    @pytest.mark.parametrize(
        ("cuda", "hidden", "expected"),
        [
            (None, False, (0, "CUDA build")),
            ("13", True, (0, "Unset")),
            ("13", False, (1, "Update")),
        ],
    )
    def test_gpus_that_only_the_driver_has(self, examine, monkeypatch, cuda, hidden, expected):
        amend(monkeypatch, driver_gpus=2)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(doctor, "_check_values", list)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if hidden:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        status, report = examine()
        assert (status, expected[1] in report) == (expected[0], True)


def test_a_core_that_does_not_compile(tmp_path):
    program = (
        "import sys; from gpucomm import _build; from gpucomm.cli.main import main;"
        "_build.build_name = lambda: 'unbuilt'; sys.exit(main(['doctor']))"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "no-such-compiler"}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "Versions" in result.stdout
    assert "needs a C++20 compiler" in " ".join(result.stdout.split())


@on_gpus(3)
@pytest.mark.simulator
class TestWithGpus:
    @pytest.fixture(autouse=True)
    def three_gpus(self, monkeypatch):
        if os.environ["CUDASIM_BROKEN_P2P"] == "1":
            pytest.skip("injects its own faults into a sound node")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)

    def test_a_sound_node(self, examine):
        status, report = examine()
        assert (status, "Problem" in report, "Note" in report) == (0, False, False)
        assert "GPU0 X peer peer" in report
        assert ("no peer access" in report) != torch.cuda.can_device_access_peer(0, 1)
        assert "nccl, because" in report
        assert "16 of 16 kinds of call are right" in report

    def test_one_broken_direction(self, examine, monkeypatch, tmp_path):
        (group := tmp_path / "0000:02:00.0/iommu_group").mkdir(parents=True)
        monkeypatch.setattr(doctor, "_PCI_DEVICES", tmp_path)
        for kind, is_blamed in [("identity\n", False), ("DMA-FQ\n", True)]:
            (group / "type").write_text(kind)
            with cudasim.inject(cudasim.Fault.PEER_ZEROS, (1, 2)):
                status, report = examine()
            assert (status, "The IOMMU is translating" in report) == (1, is_blamed)
        assert "GPU1 peer X relay GPU2 peer peer X" in report
        assert "relay: a test copy delivered wrong data (GPU 1 to 2)" in report
        assert "16 of 16" in report
        assert "ACS" in report

    def test_following_the_advice_clears_the_problem(self, examine, monkeypatch):
        monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
        with cudasim.inject(cudasim.Fault.PEER_ZEROS):
            status, report = examine()
        assert (status, "relay: NCCL_P2P_DISABLE=1 is set (every pair)" in report) == (0, True)

    def test_a_hang(self, examine, monkeypatch):
        monkeypatch.setenv("GPUCOMM_CHECK_TIMEOUT", "0.05")
        with cudasim.inject(cudasim.Fault.PEER_STALL):
            status, report = examine()
        assert (status, "Run again with NCCL_P2P_DISABLE=1" in report) == (1, True)

    def test_nccl_that_fails_is_a_problem_but_turning_it_off_is_not(self, examine, monkeypatch):
        with cudasim.inject(cudasim.Fault.NCCL_INIT_ERROR):
            status, report = examine()
            assert (status, "peer, because NCCL failed to connect" in report) == (1, True)
            monkeypatch.setenv("GPUCOMM_NCCL_DISABLE", "1")
            status, report = examine()
            assert (status, "Note Copies stand in for NCCL" in report) == (0, True)

    def test_lost_lanes_and_links_are_notes(self, examine, monkeypatch):
        whole = {"pcie_width": 16, "pcie_max_width": 16, "nvswitch_links": 18}
        changes = [whole, whole | {"pcie_width": 4}, whole | {"nvswitch_links": 17}]
        pairs = zip(gpucomm.topology().gpus, changes, strict=True)
        amend(monkeypatch, gpus=[dataclasses.replace(gpu, **change) for gpu, change in pairs])
        status, report = examine()
        assert (status, report.count("Note")) == (0, 2)
        assert "GPU 1 uses 4 of 16 PCIe lanes" in report
        assert "GPU 2 has 17 active NVLinks, and others 18" in report
