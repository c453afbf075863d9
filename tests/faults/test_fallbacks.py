"""A route that fails its check is replaced, with one warning, and every value stays right."""

import contextlib
import copy
import itertools
import os
import shlex
import subprocess
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trials import case_named, every_case, transports_of, wrong_cases

import gpucomm
from gpucomm import _C
from machine import CPU, cudasim, gpu, gpus, on_gpus, run_python

pytestmark = [on_gpus(4), pytest.mark.simulator, pytest.mark.usefixtures("unchecked")]
RELAY_BYTES = 8 << 20


@contextlib.contextmanager
def warns_once(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    assert sum("gpucomm" in str(warning.message) for warning in caught) == 1


@pytest.fixture
def zeros(unchecked):
    with cudasim.inject(cudasim.Fault.PEER_ZEROS):
        with warns_once("wrong data"):
            gpucomm.explain_route(gpus(4))
        yield


@pytest.mark.parametrize(
    "ranks", [gpus(2), [gpu(3), gpu(1), gpu(2)], [gpu(1), gpu(0), gpu(1), CPU]], ids=str
)
def test_peers_that_deliver_zeros(ranks):
    message = r"test copy from GPU \d to GPU \d delivered wrong data.*through the host.*ACS.*IOMMU"
    with cudasim.inject(cudasim.Fault.PEER_ZEROS), warns_once(message), cudasim.watch() as report:
        assert wrong_cases(ranks) == []
    assert (report.races, report.nccl_inits) == ([], 0)


@settings(max_examples=12)
@given(st.sets(st.sampled_from(list(itertools.permutations(range(4), 2))), min_size=1), st.data())
def test_any_set_of_broken_directions(broken, data):
    _C.health.forget()
    case = data.draw(st.sampled_from(every_case(data.draw(st.permutations(gpus(4))), 256)[:8]))
    with contextlib.ExitStack() as stack, warns_once("wrong data"):
        for pair in broken:
            stack.enter_context(cudasim.inject(cudasim.Fault.PEER_ZEROS, pair))
        trial = case.out_of_place(0)
        assert trial.count_wrong(trial.call()) == 0


@pytest.mark.parametrize("graphs", [False, True])
def test_training_on_peers_that_deliver_zeros(graphs):
    norm = torch.nn.Identity() if graphs else torch.nn.BatchNorm1d(4)
    plain = torch.nn.Sequential(torch.nn.Linear(4, 4), norm, torch.nn.Tanh()).to(gpu(1))
    inner = gpucomm.SyncBatchNorm.convert(copy.deepcopy(plain))
    wrapper = gpucomm.DataParallel(inner, [1, 3, 0], output_device=2, graphs=graphs)
    with cudasim.inject(cudasim.Fault.PEER_ZEROS), warns_once("wrong data"):
        for batch in torch.randn(4, 7, 4, device=gpu(1)):
            for model in (plain, wrapper):
                model.zero_grad()
                model(batch).exp().mean().backward()
                torch.optim.SGD(model.parameters(), 0.5).step()
    torch.testing.assert_close(inner.state_dict(), plain.state_dict())


def test_only_the_broken_direction_is_relayed():
    tensor = torch.ones(256, device=gpu(0))
    with cudasim.inject(cudasim.Fault.PEER_ZEROS, (0, 2)):
        with warns_once("from GPU 0 to GPU 2"):
            assert gpucomm.explain_route(gpus(3))[0] == "relay"
        assert gpucomm.explain_route([0, 1, 3])[0] == "nccl"
        with cudasim.watch() as report:
            gpucomm.broadcast(tensor, gpus(3))
    assert report.bytes_peer == report.bytes_to_host == report.bytes_from_host == tensor.nbytes


@pytest.mark.usefixtures("zeros")
class TestRelay:
    @pytest.mark.parametrize("name", ["broadcast", "reduce_add", "all_to_all_single"])
    def test_past_its_buffer_it_neither_waits_nor_grows(self, name):
        case_named(name, gpus(2)).out_of_place(0).call()
        trial = case_named(name, gpus(2), 2 * RELAY_BYTES + 4000).out_of_place(1)
        pinned = cudasim.held().pinned_bytes
        with cudasim.watch() as report:
            result = trial.call()
        assert (report.races, report.host_waits, report.bytes_peer) == ([], 0, 0)
        assert cudasim.held().pinned_bytes == pinned
        assert trial.count_wrong(result) == 0

    def test_a_broadcast_is_downloaded_once(self):
        tensor = torch.ones(256, device=gpu(0))
        with cudasim.watch() as report:
            gpucomm.broadcast(tensor, gpus(4))
        assert (report.bytes_to_host, report.bytes_from_host) == (1024, 3 * 1024)

    def test_calls_on_other_streams_share_the_buffer_safely(self):
        results = []
        for value in range(9):
            with torch.cuda.stream(torch.cuda.Stream(0)), torch.cuda.stream(torch.cuda.Stream(1)):
                tensor = torch.full((3,), value, device=gpu(0))
                results.append(gpucomm.broadcast(tensor, [1])[0])
        torch.cuda.synchronize(1)
        assert [result.tolist() for result in results] == [[value] * 3 for value in range(9)]

    @pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128])
    def test_strided_tensors(self, dtype):
        whole = torch.arange(48).view(4, 12).remainder(5).to(dtype)
        pieces = gpucomm.scatter(whole.to(gpu(3))[:, ::2], gpus(3), dim=1)
        out = torch.zeros(6, 8, dtype=dtype, device=gpu(3)).T[::2]
        assert gpucomm.gather(pieces, 1, out=out).cpu().equal(whole[:, ::2])


def test_avoiding_peers_keeps_nccl_and_tries_no_direct_copy(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with cudasim.inject(cudasim.Fault.PEER_STALL):
        assert wrong_cases(gpus(3)) == wrong_cases([gpu(0), gpu(1), gpu(0)]) == []
    assert gpucomm.explain_route(gpus(3))[0] == "nccl"
    assert gpucomm.explain_route([0, 1, 0]) == ("relay", "NCCL_P2P_DISABLE=1 is set")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("NCCL_INIT_ERROR", r"NCCL failed to connect GPUs \[0, 1, 2\]: unhandled system error"),
        ("NCCL_LAUNCH_ERROR", r"NCCL failed to launch on GPUs \[0, 1, 2\]"),
        ("NCCL_ZEROS", r"a test sum by NCCL on GPUs \[0, 1, 2\] came out wrong"),
    ],
)
def test_nccl_that_fails_its_check(fault, reason):
    communicators = cudasim.held().communicators
    with cudasim.inject(cudasim.Fault[fault]), warns_once(f"copies in place of NCCL.*{reason}"):
        assert wrong_cases(gpus(3)) == []
    assert cudasim.held().communicators == communicators
    transport, why = gpucomm.explain_route(gpus(3))
    assert (transport, "NCCL" in why) == ("peer", True)
    assert gpucomm.explain_route(gpus(2))[0] == "nccl"


def test_doing_without_nccl(monkeypatch):
    monkeypatch.setenv("GPUCOMM_NCCL_DISABLE", "1")
    assert gpucomm.explain_route(gpus(3)) == ("peer", "GPUCOMM_NCCL_DISABLE=1 is set")
    assert transports_of(case_named("all_reduce", gpus(3)).out_of_place(0).call) == ["peer"]


def test_a_warning_that_is_an_error_leaves_the_fallback_in_place():
    trial = case_named("all_reduce", gpus(2)).out_of_place(0)
    with cudasim.inject(cudasim.Fault.PEER_ZEROS), warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="wrong data"):
            trial.call()
        assert trial.count_wrong(trial.call()) == 0


class TestInAFreshProcess:
    """PyTorch, or the core, decides each of these once."""

    PROGRAM = """
        import warnings
        with warnings.catch_warnings(record=True) as caught, {context}:
            warnings.simplefilter("always")
            for _ in range(2):
                totals = gpucomm.all_reduce([torch.ones(1, device=i) for i in range(3)])
        print([total.item() for total in totals], gpucomm.explain_route([0, 1, 2])[0], len(caught))
        print(caught[0].message)
    """

    def run(self, context="torch.no_grad()", **environment):
        return run_python(self.PROGRAM.format(context=context), **environment).splitlines()

    def test_blocking_launches(self):
        outcome, warning = self.run(CUDA_LAUNCH_BLOCKING="1")
        assert outcome == "[3.0, 3.0, 3.0] peer 1"
        assert "because CUDA_LAUNCH_BLOCKING=1" in warning

    def test_missing_nccl(self, tmp_path):
        # The symbol is found first in this library, where its address is null.
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        library = tmp_path / "no_nccl.so"
        flags = ["-shared", "-xc++", os.devnull, "-Wl,--defsym,ncclCommAbort=0", "-o", library]
        subprocess.run([*compiler, *flags], check=True)
        outcome, warning = self.run(LD_PRELOAD=f"{library} {os.environ['LD_PRELOAD']}")
        assert outcome == "[3.0, 3.0, 3.0] peer 1"
        assert "because this PyTorch has no NCCL" in warning

    def test_too_many_peers(self):
        refusal = "cudasim.inject(cudasim.Fault.PEER_REFUSAL, (0, 2))"
        outcome, warning = self.run(refusal, GPUCOMM_NCCL_DISABLE="1")
        assert outcome == "[3.0, 3.0, 3.0] relay 1"
        assert "from GPU 0 to GPU 2 failed (CUDA error: peer mapping resources" in warning
