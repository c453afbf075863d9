"""Training through the wrapper gives the numbers that training the model itself gives."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Calls, Twins, batch, gradients_of, loss_of, mlp, wrap

import gpucomm
from machine import CPU, gpu, gpus, on_gpus


@pytest.mark.parametrize(
    "make_optimizer",
    [
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    ],
    ids=["sgd", "fused_adamw"],
)
def test_weights_after_even_uneven_and_short_batches(ranks, make_optimizer):
    def train(call, model):
        optimizer = make_optimizer(model.parameters())
        outputs = []
        for rows in (16, 13, 3, 1, 8):
            optimizer.zero_grad()
            outputs.append(call(batch(rows, ranks[0])))
            outputs[-1].square().mean().backward()
            optimizer.step()
        return outputs

    Twins(mlp(), ranks).check_program(train)


@pytest.mark.parametrize("count", [pytest.param(n, marks=on_gpus(n)) for n in (2, 4, 8)])
def test_batch_norm_equals_pytorchs_wrapper(count):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()).to(gpu(0))
    theirs = nn.DataParallel(copy.deepcopy(model), range(count))
    ours = gpucomm.DataParallel(model, range(count))
    for rows in (16, 13, 3):
        images = torch.randn(rows, 2, 5, 5)
        outputs = [wrapper(images) for wrapper in (ours, theirs)]
        assert_close(*outputs)
        for output in outputs:
            loss_of(output).backward()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(gradients_of(ours), gradients_of(theirs), rtol=1e-4, atol=1e-4)


def test_a_layer_that_is_never_called_gets_no_gradient(four_ranks):
    twins = Twins(Calls(lambda self, x: self.a(x)), four_ranks)
    twins.check_step()
    assert twins.inner.b.weight.grad is None


def test_a_layer_that_only_some_replicas_call(four_ranks):
    def forward(self, x, is_special):
        return torch.where(is_special, self.b(x), self.a(x)) if is_special.any() else self.a(x)

    is_special = torch.arange(8, device=four_ranks[0]).view(8, 1) == 5
    Twins(Calls(forward), four_ranks).check_step(batch(8, four_ranks[0]), is_special)


def test_tied_weights_and_shared_layers(four_ranks):
    model = mlp()
    model[2].weight = model[0].weight
    Twins(model.append(model[0]), four_ranks).check_step()


def test_mixed_dtypes_and_memory_formats(four_ranks):
    model = Calls(lambda self, x: (self.a(x.flatten(1)[:, :WIDTH].double()), self.b(x)))
    model.a.double()
    model.b = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    twins = Twins(model, four_ranks)
    twins.check_step(torch.randn(5, 2, 3, 3, device=four_ranks[0]))
    assert twins.inner.b.weight.grad.stride() == twins.inner.b.weight.stride()


def test_sparse_gradients_stay_sparse(four_ranks):
    twins = Twins(nn.Sequential(nn.Embedding(9, WIDTH, sparse=True), mlp()), four_ranks)
    tokens = torch.tensor([1, 5, 1, 8, 0], device=four_ranks[0])
    for call in (twins.plain, twins.wrapped):
        loss_of(call(tokens)).backward()
    assert twins.inner[0].weight.grad.is_sparse
    assert_close(*(model[0].weight.grad.cpu().to_dense() for model in (twins.inner, twins.plain)))


def several_forwards(call, model, x):
    (loss_of(call(x)) + loss_of(call(call(x[:3])))).backward()


def retained_graph(call, model, x):
    loss = loss_of(call(x))
    loss.backward(retain_graph=True)
    loss.backward()


def gradients_of_some_tensors(call, model, x):
    return torch.autograd.grad(loss_of(call(x.requires_grad_())), [x, model[2].bias])


def gradient_penalty(call, model, x):
    (slope,) = torch.autograd.grad(loss_of(call(x.requires_grad_())), x, create_graph=True)
    slope.square().sum().backward()


def second_derivative_of_weights(call, model, x):
    (slope,) = torch.autograd.grad(loss_of(call(x)), model[0].weight, create_graph=True)
    slope.square().sum().backward()


def parameter_hooks(call, model, x):
    seen = []
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    model[2].bias.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.clone()))
    loss_of(call(x)).backward()
    return seen


def checkpoint_around(call, model, x):
    loss_of(checkpoint(call, x, use_reentrant=False)).backward()


def reentrant_checkpoint_around(call, model, x):
    loss_of(checkpoint(call, x.requires_grad_(), use_reentrant=True)).backward()
    return x.grad


def held_gradients(call, model, x):
    loss_of(call(x)).backward()
    held = gradients_of(model)
    model.zero_grad()
    loss_of(call(2 * x)).backward()
    return held


def offloaded_activations(call, model, x):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(call(x))
    loss.backward()


@pytest.mark.parametrize(
    "program",
    [
        several_forwards,
        retained_graph,
        gradients_of_some_tensors,
        gradient_penalty,
        second_derivative_of_weights,
        parameter_hooks,
        checkpoint_around,
        reentrant_checkpoint_around,
        held_gradients,
        offloaded_activations,
    ],
)
def test_uses_of_autograd(four_ranks, program):
    twins = Twins(mlp(), four_ranks)
    twins.check_program(lambda call, model: program(call, model, batch(7, four_ranks[0])))


def test_the_hook_of_an_unused_parameter_is_not_called(four_ranks):
    model = wrap(lambda self, x: self.a(x), four_ranks)
    seen = []
    model.module.b.weight.register_hook(seen.append)
    model(batch(8)).sum().backward()
    assert seen == []


def test_backward_after_a_weight_has_changed_raises(four_ranks):
    model = gpucomm.DataParallel(mlp().to(four_ranks[0]), four_ranks)
    loss = model(batch(8)).sum()
    with torch.no_grad():
        model.module[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_inside_recomputes_the_same_dropout(four_ranks, use_reentrant):
    def forward(self, x):
        return checkpoint(nn.functional.dropout, x, use_reentrant=use_reentrant)

    x = torch.ones(16, 32, device=four_ranks[0], requires_grad=True)
    output = wrap(forward, four_ranks)(x)
    output.sum().backward()
    assert_close(x.grad, output)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_around_recomputes_the_same_dropout(four_ranks, use_reentrant):
    model = wrap(lambda self, x: nn.functional.dropout(x), four_ranks)

    def run(call):
        torch.manual_seed(0)
        x = torch.ones(16, 32, device=four_ranks[0], requires_grad=True)
        sum(call(lambda x: model(x).square(), x) for _ in range(2)).sum().backward()
        return x.grad, model(x)

    checkpointed = run(functools.partial(checkpoint, use_reentrant=use_reentrant))
    assert_close(checkpointed, run(lambda function, x: function(x)))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "function", lambda self, x: self.b(x)),
        lambda model: setattr(model, "a", nn.Linear(WIDTH, WIDTH).to(model.b.weight.device)),
        lambda model: model.a.register_forward_hook(lambda layer, args, output: output * 3),
        lambda model: model.b.register_full_backward_hook(lambda layer, into, out: (into[0] * 2,)),
        lambda model: model.a.weight.requires_grad_(False),
        lambda model: model.a.weight.data.mul_(2),
        lambda model: setattr(model.a.weight, "data", model.b.weight.data + 1),
    ],
    ids=["attribute", "submodule", "hook", "backward_hook", "frozen", "data_edited", "data_set"],
)
def test_a_change_between_steps_is_seen(four_ranks, change):
    twins = Twins(Calls(lambda self, x: self.b(self.a(x))), four_ranks)
    twins.check_step()
    twins.change(change)
    twins.check_step()


def test_evaluation_after_training(four_ranks):
    twins = Twins(nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH), nn.Dropout()), four_ranks)
    twins.wrapped(batch(16))
    twins.plain.load_state_dict(twins.inner.state_dict())
    assert twins.plain[1].num_batches_tracked == 1
    twins.change(nn.Module.eval)
    twins.check_step()


@pytest.mark.parametrize(
    "devices", [[CPU], pytest.param(gpus(1), marks=on_gpus(1))], ids=["cpu", "gpu"]
)
def test_a_single_rank_runs_the_module_itself(devices):
    model = wrap(lambda self, x: (self, x + 1), devices)
    module, output = model(torch.zeros(3))
    assert module is model.module
    assert_close(output, torch.ones(3, device=devices[0]))
