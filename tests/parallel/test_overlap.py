"""Sending less often, and while the replicas compute."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import WIDTH, Calls, Twins, batch, loss_of, mlp

import gpucomm
from machine import CPU, cudasim, gpu, gpus, on_gpus


@pytest.mark.parametrize("graphs", [False, True])
def test_accumulating_gives_the_gradients_of_separate_steps(ranks, graphs):
    model = Calls(lambda self, x: self.a(self.norm(x.view(-1, 2, 2)).flatten(1)) + self.frozen(x))
    model.norm, model.frozen = nn.BatchNorm1d(2), mlp().requires_grad_(False)
    twins = Twins(model, ranks, graphs=graphs)
    separate = gpucomm.DataParallel(twins.plain, ranks)
    for _ in range(2):
        with twins.wrapped.accumulate(), twins.wrapped.accumulate():
            for rows in (1, 16, 16, 7):
                x = batch(rows, ranks[0])
                for wrapper in (twins.wrapped, separate):
                    loss_of(wrapper(x)).backward()
        twins.check_state()
        twins.change(lambda model: torch.optim.SGD(model.parameters(), 0.01).step())
    assert twins.inner.b.weight.grad is None


@on_gpus(4)
@pytest.mark.simulator
@pytest.mark.parametrize("graphs", [False, True])
def test_micro_batches_share_one_broadcast_and_one_reduce(graphs):
    model = gpucomm.DataParallel(mlp().cuda(), gpus(4), graphs=graphs)
    for _ in range(2):
        with cudasim.watch() as report, model.accumulate():
            for _ in range(3):
                model.loss(nn.MSELoss(), batch(8), target=batch(8)).backward()
    assert (report.nccl_collectives, report.races) == (2, [])


@pytest.mark.parametrize("graphs", [False, True])
def test_inside_the_block_forward_may_write_a_parameter_and_grad_adds_nothing(four_ranks, graphs):
    def halve(self, x):
        self.b.bias.detach().mul_(0.5)
        return self.a(x) * self.b.bias

    def program(call, model):
        with getattr(call, "accumulate", contextlib.nullcontext)():
            for _ in range(3):
                x = batch(8, four_ranks[0]).requires_grad_()
                loss = loss_of(call(x))
                torch.autograd.grad(loss, x, retain_graph=True)
                loss.backward()

    Twins(Calls(halve), four_ranks, graphs=graphs).check_program(program)


def test_misusing_accumulate_raises():
    twins = Twins(mlp(), [CPU] * 2)
    with twins.wrapped.accumulate():
        late = twins.wrapped(batch(4)).sum()
    with pytest.raises(RuntimeError, match=r"after accumulate\(\) had ended"):
        late.backward()
    with pytest.raises(RuntimeError, match="Step the optimizer after"), twins.wrapped.accumulate():  # noqa: PT012
        twins.wrapped(batch(4)).sum().backward()
        twins.change(lambda model: model[0].bias.detach().add_(1))
    with pytest.raises(RuntimeError, match="Step the optimizer after"), twins.wrapped.accumulate():  # noqa: PT012
        twins.wrapped(batch(4)).sum().backward()
        torch.optim.SGD(twins.inner.parameters(), fused=True).step()
    twins.check_step()


def large(function):
    """Its tables make it worth streaming, and put the layers `c` and `d` in later buckets."""

    def build():
        model = Calls(function)
        for name in "cd":
            model.add_module(f"table_{name}", nn.Embedding(1 << 10, 1 << 13).requires_grad_(False))
            model.add_module(f"gap_{name}", nn.ParameterList([torch.zeros(7 << 20)]))
            model.add_module(name, nn.Linear(WIDTH, WIDTH))
        model.register_buffer("scale", torch.rand(WIDTH))
        model.listed = [model.c.bias]
        return model

    return build


def on_a_side_stream(self, x):
    current, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(current)
    self.d(x)
    with torch.cuda.stream(side), torch.no_grad():
        result = self.d(x)
    current.wait_stream(side)
    return result + self.a(x)


USES = {
    "in_order": lambda self, x: self.d(self.c(self.a(x * self.scale))),
    "attribute": lambda self, x: x + self.listed[0],
    "parameters": lambda self, x: x + list(self.parameters())[-1],
    "copy": lambda self, x: self.a(x) + dict(self.d._parameters)["bias"],
    "nested": lambda self, x: gpucomm.DataParallel(self.d, [x.device] * 2)(x),
    "side_stream": on_a_side_stream,
}


@pytest.mark.parametrize("use", USES)
def test_a_streamed_parameter_has_arrived_however_it_is_reached(use, two_gpus):
    twins = Twins(large(USES[use]), two_gpus)
    x = batch(7, gpu(0))
    outputs = twins.wrapped(x), twins.plain(x)
    assert_close(*outputs)
    loss_of(outputs[:1]).backward()
    loss_of(outputs[1:]).backward()
    assert_close(twins.inner.d.bias.grad, twins.plain.d.bias.grad)


@on_gpus(2)
def test_a_module_that_switches_streams_gets_its_parameters_beforehand():
    class Forks(Calls):
        def forward(self, x):
            current, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(current)
            bias = self.d.bias
            with torch.cuda.stream(side):
                result = x + bias
            current.wait_stream(side)
            return result

    model, x = large(None)().cuda(), batch(4, gpu(0))
    model.__class__ = Forks
    with torch.no_grad():
        assert_close(gpucomm.DataParallel(model, gpus(2))(x), model(x))


@on_gpus(2)
def test_the_first_replica_may_write_a_parameter_that_is_being_sent():
    def shrink(self, x):
        return x + self.table_d.weight.mul_(0.5)[0, :WIDTH]

    model, x = large(shrink)().cuda(), batch(4, gpu(0))
    assert_close(gpucomm.DataParallel(copy.deepcopy(model), gpus(2))(x), model(x))


@on_gpus(2)
@pytest.mark.simulator
def test_forward_starts_before_the_last_bucket_arrives():
    def stamp(self, x):
        for layer in (self.a, self.d):
            layer(x)
            events[x.device.index].append(torch.cuda.Event(enable_timing=True))
            events[x.device.index][-1].record()
        return x

    model, events = large(stamp)().cuda(), [[], []]
    with torch.no_grad():
        gpucomm.DataParallel(model, gpus(2))(batch(4, gpu(0)))
    first, last = events[1]
    last.synchronize()
    assert first.elapsed_time(last) > 0.05  # modelled ms, of which the layer itself takes 0.01
