"""A replica behaves as the model does, and leaves the model intact."""

import functools
import gc
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from twins import WIDTH, Calls, Twins, batch, loss_of, mlp, wrap

import gpucomm
from machine import CPU, with_torchscript


def test_a_replica_lists_its_own_parameters(four_ranks):
    def forward(self, x):
        assert next(self.parameters()) is self.a.weight
        assert all(isinstance(p, nn.Parameter) and p.device == x.device for p in self.parameters())
        return [name for name, _ in self.named_parameters()]

    assert wrap(forward, four_ranks)(batch(8)) == ["a.weight", "a.bias", "b.weight", "b.bias"]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda model: model.a.forward, lambda f, x: f(x)),
        (lambda model: model.a.__call__, lambda f, x: f(x)),
        (lambda model: [model.a, model.b], lambda stages, x: stages[1](stages[0](x))),
        (lambda model: {"first": (model.a,)}, lambda stages, x: stages["first"][0](x)),
        (lambda model: [model.a.weight], lambda weights, x: x @ weights[0]),
        (lambda model: functools.partial(nn.Linear.forward, model.b), lambda f, x: f(x)),
        (lambda model: lambda x: model.a(x), lambda f, x: f(x)),
        (lambda model: types.MethodType(lambda self, x: self.b(x), model), lambda f, x: f(x)),
        (lambda model: model.a.bias.detach() * 2, lambda offset, x: x + offset),
        (lambda model: [model.a.bias.detach() * 2], lambda offsets, x: x + offsets[0]),
    ],
    ids=[
        "method",
        "call",
        "list",
        "dict",
        "parameter_list",
        "partial",
        "closure",
        "own_method",
        "tensor",
        "tensor_list",
    ],
)
def test_an_attribute_that_leads_to_the_model_leads_to_the_replica(four_ranks, make, use):
    twins = Twins(Calls(lambda self, x: self.b(use(self.extra, x))), four_ranks)
    twins.change(lambda model: setattr(model, "extra", make(model)))
    twins.check_step()


def test_a_method_is_bound_to_the_replica_but_not_inside_another_object():
    model = wrap(lambda self, x: (self.f.__self__ is self.a, self.helper.f.__self__), [CPU] * 2)
    master = model.module
    master.f, master.helper = master.a.forward, types.SimpleNamespace(f=master.a.forward)
    assert model(batch(2)) == (True, master.a)


def test_a_hook_that_a_replica_adds_stays_on_it(four_ranks):
    def forward(self, x):
        self.a.register_forward_hook(lambda _, args, kwargs, out: out + 1, with_kwargs=True)
        return self.a(x)

    model = wrap(forward, four_ranks)
    model.module.a.register_forward_hook(lambda _, args, kwargs, out: out * 0, with_kwargs=True)
    for _ in range(2):
        assert model(batch(8)).unique().tolist() == [1]
    assert len(model.module.a._forward_hooks) == len(model.module.a._forward_hooks_with_kwargs) == 1


def test_a_hook_may_collect_results_in_a_list(four_ranks):
    model, seen = wrap(lambda self, x: self.a(x), four_ranks), []
    model.module.a.register_forward_hook(lambda layer, args, output: seen.append(len(output)))
    model(batch(7))
    assert sorted(seen) == [1, 2, 2, 2]


def test_counters_and_assigned_buffers_reach_the_model(four_ranks):
    def forward(self, x):
        self.calls += 1
        self.scale = self.scale * 0.5
        return self.a(x) * self.scale * self.calls

    model = Calls(forward)
    model.calls, model.scale = 0, nn.Buffer(torch.ones(()))
    twins = Twins(model, four_ranks)
    twins.check_step()
    twins.check_step()
    assert twins.inner.calls == 2


def test_autocast_keeps_its_dtype(four_ranks):
    model = wrap(lambda self, x: self.a(x), four_ranks)
    with torch.autocast(four_ranks[0].type, dtype=torch.bfloat16):
        output = model(torch.full((8, WIDTH), 1e6))
    assert output.dtype == torch.bfloat16
    assert output.isfinite().all()
    output.float().sum().backward()
    assert_close(model.module.a.bias.grad.cpu(), torch.full((WIDTH,), 8.0))


def test_modes_reach_the_replicas(four_ranks):
    def forward(self, x):
        default = torch.empty(0).device.type
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), default

    model, x = wrap(forward, four_ranks), batch(8)
    with torch.no_grad():
        assert model(x) == (False, False, "cpu")
    with torch.inference_mode(), torch.device("meta"):
        assert model(x) == (False, True, "meta")
    assert model(x) == (True, False, "cpu")


def test_a_replica_may_turn_gradients_on_again(four_ranks):
    @torch.enable_grad()
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.a(x).square().sum(), [x, self.a.weight])[0]

    with torch.no_grad():
        twins = Twins(Calls(forward), four_ranks)
        twins.check_program(lambda call, _: call(batch(7, four_ranks[0])))


def compiled_in_place():
    model = mlp()
    model.compile(backend="eager")
    return model


@pytest.mark.parametrize(
    "make",
    [lambda: torch.compile(mlp(), backend="eager"), compiled_in_place],
    ids=["call", "method"],
)
def test_a_compiled_module(four_ranks, make):
    twins = Twins(make, four_ranks)
    with pytest.warns(UserWarning, match="uncompiled"):
        twins.check_step()
    assert len(list(twins.inner.parameters())) == 4


def test_compiling_the_wrapper(four_ranks):
    twins = Twins(mlp(), four_ranks)
    twins.wrapped = torch.compile(twins.wrapped, backend="eager")
    twins.check_step()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.jit.script(mlp()), marks=with_torchscript),
        pytest.param(lambda: torch.jit.trace(mlp(), batch(2)), marks=with_torchscript),
        pytest.param(lambda: nn.Sequential(torch.jit.script(mlp()), mlp()), marks=with_torchscript),
        lambda: torch.fx.symbolic_trace(mlp()),
        lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)),
        lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    ],
    ids=["script", "trace", "script_inside", "fx", "weight_norm", "spectral", "parametrized"],
)
def test_special_modules(four_ranks, make):
    twins = Twins(make, four_ranks)
    twins.check_step()
    twins.check_step()


def test_only_the_model_itself_is_finalised(four_ranks):
    """A replica's `__del__` would remove the model's hook, and later steps would run without it."""
    finalised = []

    class Doubling(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(WIDTH, WIDTH))
            self.handle = self[0].register_forward_hook(lambda module, args, output: 2 * output)

        def __del__(self):
            finalised.append(id(self))
            self.handle.remove()

    twins = Twins(Doubling, four_ranks)
    twins.check_step()
    twins.check_step()
    models = {id(twins.plain), id(twins.inner)}
    del twins
    gc.collect()
    assert sorted(finalised) == sorted(models)


def test_cached_parametrizations_are_each_replicas_own(four_ranks):
    def program(call, model):
        with parametrize.cached():
            output = call(batch(7, four_ranks[0]))
        loss_of(output).backward()
        return output

    def make():
        layer = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        return nn.Sequential(layer, layer)

    Twins(make, four_ranks).check_program(program)


def test_a_parameter_on_another_device_is_named(four_ranks):
    model = gpucomm.DataParallel(mlp().to(four_ranks[0]), four_ranks)
    model.module[2].to("meta")
    with pytest.raises(RuntimeError, match=r"module\.2\.weight is on meta"):
        model(batch(8))
