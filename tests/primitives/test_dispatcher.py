"""The calls are ordinary ops to the rest of PyTorch."""

import pytest
import torch
from calls import CALLS, call_all, call_all_with_out, each_call
from hypothesis import given
from hypothesis import strategies as st
from samples import layouts, place, values
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import gpucomm
from gpucomm import collectives, primitives
from machine import CPU, gpu, on_gpus

COALESCED = {"gpucomm::broadcast_coalesced", "gpucomm::reduce_add_coalesced"}
OTHERS = ["broadcast", "scatter", "gather", "reduce_add", "all_reduce", "all_gather_into_tensor"]
OTHERS += ["reduce_scatter", "all_to_all_single"]
EAGER_OPS = COALESCED | {f"gpucomm::{name}_" for name in OTHERS}
TRACED_OPS = COALESCED | {f"gpucomm::{name}" for name in OTHERS}
# opcheck adds up an op's results, so they must share a device.
few_ranks = pytest.mark.parametrize(
    "devices",
    [
        pytest.param([CPU] * 3, id="cpu"),
        pytest.param([gpu(0)] * 3, id="gpu", marks=on_gpus(1)),
    ],
)


class Spy(TorchDispatchMode):
    """Keeps the last arguments of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gpucomm":
            self.calls[op.name()] = (op, args)
        return op(*args, **(kwargs or {}))


@pytest.fixture
def as_if_compiling(monkeypatch):
    for module in (primitives, collectives):
        monkeypatch.setattr(module, "is_compiling", lambda: True)


def inputs_on(ranks, rows=None):
    return [values((rows or len(ranks), 3)).to(rank) for rank in ranks]


def test_torch_dispatch_sees_every_call(four_ranks):
    inputs = inputs_on(four_ranks)
    with Spy() as spy:
        results = call_all(inputs, four_ranks)
    assert set(spy.calls) == EAGER_OPS
    torch.testing.assert_close(results, call_all(inputs, four_ranks))


def test_the_profiler_sees_every_call():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_all(inputs_on([CPU] * 4), [CPU] * 4)
    assert {event.name for event in profile.events()} >= EAGER_OPS


def test_an_op_called_directly_checks_its_arguments():
    with pytest.raises(ValueError, match=r"out\[0\] has shape \[3\]"):
        torch.ops.gpucomm.broadcast_(torch.ones(2), [torch.ones(3)])
    with pytest.raises(RuntimeError, match="not differentiable"):
        torch.ops.gpucomm.broadcast_(torch.ones(2, requires_grad=True), [torch.ones(2)])
    with pytest.raises(ValueError, match="ranks is 2, but must divide the 3 inputs"):
        torch.ops.gpucomm.reduce_add_coalesced([torch.ones(2)] * 3, 2, CPU, 0)


def test_autocast_changes_no_dtype(four_ranks):
    halves = [tensor.half() for tensor in inputs_on(four_ranks)]
    with torch.autocast(four_ranks[0].type, torch.bfloat16):
        by_rank = gpucomm.broadcast_coalesced([halves[0]] * 2, four_ranks)
        results = [*by_rank[1], gpucomm.gather(halves), *gpucomm.reduce_add_coalesced(by_rank)]
        results += gpucomm.all_reduce(halves, "prod")
    assert {result.dtype for result in results} == {torch.float16}


@few_ranks
@pytest.mark.parametrize("name", sorted(EAGER_OPS | TRACED_OPS))
def test_opcheck(devices, name, request):
    if name in TRACED_OPS:
        request.getfixturevalue("as_if_compiling")
    inputs = [tensor.requires_grad_(name in TRACED_OPS) for tensor in inputs_on(devices, rows=6)]
    with Spy() as spy:
        call_all(inputs, devices)
    assert set(torch.library.opcheck(*spy.calls[name]).values()) == {"SUCCESS"}


@each_call
@pytest.mark.usefixtures("as_if_compiling")
def test_the_traced_ops_have_first_and_second_derivatives(call):
    def function(*inputs):
        return torch.cat([(result * result).flatten() for result in call(inputs, [CPU] * 3)])

    inputs = [torch.randn(3, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def layout_of(tensor):
    """A stride counts only if it is ever taken."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.shape, tensor.dtype, [step for size, step in steps if size > 1 and tensor.numel()]


@pytest.mark.usefixtures("as_if_compiling")
@given(
    data=st.data(), row=st.lists(st.integers(1, 3), min_size=1, max_size=3), expand=st.booleans()
)
def test_tracing_foresees_the_strides_of_results(data, row, expand):
    inputs = [place(values((6, *row)), CPU, data.draw(layouts)) for _ in range(3)]
    if expand:
        inputs[0] = inputs[0][:, :1].expand(6, *row)
    with FakeTensorMode() as mode:
        foreseen = call_all([mode.from_tensor(tensor) for tensor in inputs], [CPU] * 3)
    assert list(map(layout_of, foreseen)) == list(map(layout_of, call_all(inputs, [CPU] * 3)))


@each_call
@pytest.mark.parametrize("named", ["meta", "cpu", "cuda:7"])
def test_meta_tensors_give_shapes_and_gradients(call, named):
    inputs = [torch.empty(8, 3, device="meta", requires_grad=True) for _ in range(4)]
    results = call(inputs, [named] * 4)
    expected = call(inputs_on([CPU] * 4, rows=8), [CPU] * 4)
    assert [result.shape for result in results] == [result.shape for result in expected]
    sum(result.sum() for result in results).backward()
    assert all(tensor.is_meta for tensor in [*results, inputs[0].grad])


def test_meta_tensors_are_checked():
    meta = [torch.empty(8, 3, device="meta") for _ in range(4)]
    assert [piece.shape for piece in call_all_with_out(meta)] == [(2, 3)] * 4
    with pytest.raises(ValueError, match=r"out\[0\] has shape \[7, 3\]"):
        gpucomm.all_reduce(meta[:1], out=[meta[1][1:]])
    with pytest.raises(ValueError, match="on cpu and another on meta, but all must be on meta"):
        gpucomm.all_reduce([torch.ones(8, 3), meta[0]])
    with pytest.raises(ValueError, match=r"devices\[0\] is meta, but only cpu and cuda"):
        gpucomm.broadcast(torch.ones(1), ["meta"])


@pytest.mark.parametrize("name", [name for name in CALLS if name != "all_gather_uneven"])
def test_a_device_type_with_no_kernel_is_named(name):
    with FakeTensorMode():
        inputs = [torch.empty(2, 2, device="mps") for _ in range(2)]
        with pytest.raises(ValueError, match=r"is on mps.*, but only cpu and cuda"):
            CALLS[name](inputs, [CPU] * 2)
