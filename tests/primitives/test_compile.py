"""torch.compile traces every call into one graph, which gives what the eager calls give."""

import pytest
import torch
from calls import call_all, call_all_with_out
from samples import values

import gpucomm
from machine import CPU, IS_SIMULATED, gpu, on_gpus

# Inductor does not run on the simulator.
BACKEND = "aot_eager" if IS_SIMULATED else "inductor"
each_setting = pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(["cpu", " CPU", CPU], id="cpu"),
        pytest.param([2, "cuda:0", gpu(1)], id="gpus", marks=on_gpus(3)),
    ],
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs_on(ranks, rows):
    return [gpucomm.broadcast(values((rows, 5)), [rank])[0] for rank in ranks]


# Compiled code is one autograd node with one stream, of which torch 2.11 warns.
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
@each_setting
def test_results_and_gradients_for_any_number_of_rows(ranks):
    compiled = torch.compile(call_all, fullgraph=True, backend=BACKEND)
    for rows, stance in [(6, "default"), (12, "fail_on_recompile")]:
        inputs = [tensor.requires_grad_() for tensor in inputs_on(ranks, rows)]
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.compiler.set_stance(stance):
            results = compiled(inputs, ranks)
        expected = call_all(inputs, ranks)
        torch.testing.assert_close(results, expected)
        weights = [values(result.shape).to(result.device) for result in results]
        torch.testing.assert_close(
            torch.autograd.grad(results, inputs, weights),
            torch.autograd.grad(expected, inputs, weights),
        )


@each_setting
def test_out_is_written(ranks):
    inputs = inputs_on(ranks, 6)
    twins = [tensor.clone() for tensor in inputs]
    pieces = torch.compile(call_all_with_out, fullgraph=True, backend=BACKEND)(inputs)
    torch.testing.assert_close([pieces, inputs], [call_all_with_out(twins), twins])


@on_gpus(2)
def test_the_default_destination_is_the_current_gpu():
    compiled = torch.compile(gpucomm.compat.gather, fullgraph=True, backend="aot_eager")
    for current in (1, 0):
        with torch.cuda.device(current):
            assert compiled(inputs_on([0, 1], 2)).device == gpu(current)


@on_gpus(3)
def test_integer_arguments_may_be_dynamic():
    def there_and_back(x, ranks, dim):
        return gpucomm.gather(gpucomm.scatter(x, ranks, [1, x.size(dim) - 1], dim), dim, ranks[0])

    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager", dynamic=True)
    whole = values((3, 4, 5))
    torch.testing.assert_close(compiled(whole, [2, 1], 2), whole.to(2))


@on_gpus(1)
def test_scatter_onto_streams_runs_outside_the_graph():
    stream = torch.cuda.Stream(0)
    compiled = torch.compile(
        lambda x: gpucomm.scatter(x + 1, [0], streams=[stream]), backend="eager"
    )
    (piece,) = compiled(torch.ones(2))
    stream.synchronize()
    assert piece.tolist() == [2, 2]


def test_only_results_of_tracked_tensors_are_tracked():
    def there_and_back(tensors):
        return gpucomm.reduce_add_coalesced(gpucomm.broadcast_coalesced(tensors, [CPU] * 2))

    tensors = [torch.ones(2), torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.int)]
    totals = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")(tensors)
    assert [total.requires_grad for total in totals] == [False, True, False]
    assert torch.autograd.grad(totals[1].sum(), tensors[1])[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: gpucomm.all_reduce(x, "max"), "op 'max' is not differentiable"),
        (lambda x: gpucomm.all_reduce(x, out=x), "not differentiable"),
        (lambda x: gpucomm.reduce_scatter(x), "must split equally among the 2 ranks"),
        (lambda x: gpucomm.all_to_all_single(x, [[1, 1], [1, 2]]), "must add up to 3"),
    ],
)
def test_bad_calls_still_raise(call, message):
    inputs = [torch.ones(3, requires_grad=True) for _ in range(2)]
    with pytest.raises((RuntimeError, ValueError), match=message):
        torch.compile(call, fullgraph=True, backend="aot_eager")(inputs)


def test_an_exported_program_keeps_the_op():
    class Average(torch.nn.Module):
        def forward(self, x):
            return gpucomm.all_reduce(gpucomm.scatter(x, ["cpu"] * 2), "mean")

    program = torch.export.export(Average(), (torch.ones(4),))
    assert torch.ops.gpucomm.all_reduce.default in {node.target for node in program.graph.nodes}
    assert program.module()(torch.arange(4.0))[1].tolist() == [1, 2]
