"""`graphs=True` gives the numbers of eager mode."""

import copy
import dataclasses
import gc
import pickle
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from twins import WIDTH, Calls, Twins, batch, loss_of, mlp, warmed, wrap

import gpucomm
from gpucomm.parallel.graphs.cache import MAX_GRAPHS
from machine import CPU, gpu, gpus, on_gpus

pytestmark = pytest.mark.filterwarnings("error:gpucomm.DataParallel runs without graphs")


def beside_eager(model, ranks):
    """For models whose numbers depend on how the batch is split."""
    twins = Twins(model, ranks, graphs=True)
    return twins, gpucomm.DataParallel(twins.plain, ranks)


@pytest.mark.parametrize(
    "optimizer",
    [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.AdamW(p, fused=True)],
    ids=["sgd", "fused_adamw"],
)
def test_training_with_accumulation_and_clipping(ranks, optimizer, replays, monkeypatch):
    monkeypatch.setattr(gpucomm._C, "DEFAULT_BUFFER_SIZE", 100)  # a bucket for each layer

    def train(call, model):
        steps, losses = optimizer(model.parameters()), []
        for step in range(8):
            losses.append(call(batch(16, ranks[0])).square().mean())
            losses[-1].backward()
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                steps.step()
                steps.zero_grad()
        return losses

    Twins(mlp(), ranks, graphs=True).check_program(train)
    assert len(replays) == (0 if CPU in ranks else 7 * 2 * len(ranks))


@on_gpus(1)
def test_one_gpu_alone(replays):
    twins = warmed(Calls(lambda self, x: self.a(x).sum()), [gpu(0)], replays)
    assert twins.check_step().shape == ()
    assert len(replays) == 2


@on_gpus(1)
@given(st.lists(st.tuples(st.sampled_from([1, 7, 8]), st.booleans(), st.booleans()), min_size=8))
def test_any_mix_of_sizes_and_modes_keeps_batch_norm_as_in_eager_mode(calls):
    ranks = [gpu(0), gpu(torch.cuda.device_count() - 1)]
    model = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), mlp())
    twins, eager = beside_eager(model, ranks)
    for rows, trains, needs_gradient in calls[:20]:
        x = batch(rows, ranks[0])
        with torch.enable_grad() if needs_gradient else torch.no_grad():
            outputs = [wrapper.train(trains)(x) for wrapper in (twins.wrapped, eager)]
        assert_close(*outputs)
        if needs_gradient:
            loss_of(outputs).backward()
        twins.check_state()


def test_dropout_draws_fresh_masks_and_backward_uses_them(gpu_ranks, replays):
    model = wrap(lambda self, x: F.dropout(x), gpu_ranks, graphs=True)
    masks = set()
    for _ in range(5):
        x = torch.ones(8, 16, device=gpu_ranks[0], requires_grad=True)
        output = model(x)
        output.sum().backward()
        assert_close(x.grad, output)
        masks.add(str(output.tolist()))
    assert len(masks) == 5
    assert len(replays) == 4 * 8


def test_capturing_consumes_no_random_numbers(gpu_ranks):
    results = []
    for graphs in (False, True):
        torch.manual_seed(0)
        model = wrap(lambda self, x: F.dropout(self.a(x)), gpu_ranks, graphs=graphs)
        results.append([model(batch(8, gpu_ranks[0])).detach() for _ in range(4)])
    assert_close(*results)


def test_autocast_with_a_scaler(gpu_ranks, replays):
    twins, eager = beside_eager(mlp(), gpu_ranks)
    batches = [batch(8, gpu_ranks[0]) for _ in range(5)]
    for wrapper in (twins.wrapped, eager):
        scaler = torch.amp.GradScaler(init_scale=8)
        optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
        for x in batches:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                output = wrapper(x)
            scaler.scale(output.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert output.dtype == torch.float16
    twins.check_state()
    assert len(replays) == 4 * 8


def test_inference_mode_and_then_training(gpu_ranks, replays):
    twins = Twins(mlp(), gpu_ranks, graphs=True)
    with torch.inference_mode():
        for _ in range(3):
            x = batch(8, gpu_ranks[0])
            assert_close(twins.wrapped(x), twins.plain(x))
    for _ in range(3):
        twins.check_step()
    assert len(replays) == 2 * 4 + 2 * 8


@dataclasses.dataclass
class Settings:
    scale: float


def scaled(self, x, factor=1):
    return self.b(self.a(x)) * self.settings.scale * self.offsets[0] * self.tensor * factor


CHANGES = {
    "config": lambda m: setattr(m.settings, "scale", 3.0),
    "list": lambda m: m.offsets.insert(0, 5),
    "cpu_scalar": lambda m: m.tensor.data.fill_(4),
    "submodule": lambda m: setattr(m, "a", nn.Linear(WIDTH, WIDTH).to(m.b.weight.device)),
    "parameter": lambda m: setattr(m.a, "bias", nn.Parameter(m.a.bias * 2)),
    "data": lambda m: setattr(m.a.bias, "data", m.a.bias.data * 2),
    "values": lambda m: m.a.bias.data.add_(1),
    "frozen": lambda m: m.a.requires_grad_(False),
    "forward_hook": lambda m: m.a.register_forward_hook(lambda _, __, output: output * 2),
    "gradient_hook": lambda m: m.a.weight.register_hook(lambda gradient: gradient * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_followed(gpu_ranks, change, replays):
    model = Calls(scaled)
    model.settings, model.offsets, model.tensor = Settings(2.0), [1], torch.tensor(2.0)
    twins = warmed(model, gpu_ranks, replays)
    twins.change(CHANGES[change])
    for _ in range(3):
        twins.check_step()
    assert len(replays) >= 2 * 8


TEMPERATURE = 1


def test_arguments_and_globals_select_their_own_graphs(gpu_ranks, replays, monkeypatch):
    twins = Twins(Calls(lambda self, x, k: self.a(x) * k / TEMPERATURE), gpu_ranks, graphs=True)
    for temperature in (1, 2):
        monkeypatch.setitem(globals(), "TEMPERATURE", temperature)
        for k in (-1, -2) * 3:
            twins.check_step(batch(8, gpu_ranks[0]), k=k)
    assert len({id(graph()) for graph in replays}) == 4 * 8


class Scheduled(nn.Linear):
    strength = 1.0

    def forward(self, x):
        return x @ self.weight.t() * self.strength


def test_a_class_attribute_is_followed_and_other_state_is_no_obstacle(
    gpu_ranks, replays, monkeypatch
):
    twins = Twins(Scheduled(WIDTH, WIDTH), gpu_ranks, graphs=True)
    twins.change(
        lambda m: vars(m).update(optimizer=torch.optim.Adam(m.parameters()), raw=memoryview(b""))
    )
    for step in range(6):
        monkeypatch.setitem(globals(), "t", step)  # has the name of a method that forward calls
        monkeypatch.setattr(Scheduled, "strength", 1.0 + step // 3)
        twins.check_step()
        twins.change(lambda model: model.optimizer.step())
    assert len(replays) == 4 * 8


def test_unused_outputs_and_layers_get_no_gradient(gpu_ranks, replays):
    def program(call, model):
        found = []
        model.b.weight.register_hook(lambda gradient: gradient + 1)
        for key in "aababb":
            model.zero_grad()
            x = batch(8, gpu_ranks[0]).requires_grad_()
            loss_of(call(x)[key]).backward()
            found.append([x.grad, *(p.grad for p in model.parameters())])
        return found

    model = Calls(lambda self, x: {"a": self.a(x), "b": self.b(x), "top": x.argmax(1), "s": "text"})
    Twins(model, gpu_ranks, graphs=True).check_program(program)
    assert len(replays) == 5 * 8


def test_two_forwards_before_a_backward_and_a_retained_graph(gpu_ranks, replays):
    def program(call, model):
        first, second = (call(batch(7, gpu_ranks[0])) for _ in range(2))
        with torch.no_grad():
            call(batch(7, gpu_ranks[0]))
        loss = loss_of([first, second])
        loss.backward(retain_graph=True)
        call(batch(7, gpu_ranks[0]))
        return torch.autograd.grad(loss, list(model.parameters()))

    twins = warmed(mlp(), gpu_ranks, replays)
    twins.check_program(program)
    twins.check_step()
    assert len(replays) == 3 * 4 + 2 * 4


def test_what_the_user_holds_is_not_overwritten(gpu_ranks, replays):
    def program(call, model):
        held = []
        for _ in range(4):
            model.zero_grad()
            output = call(batch(8, gpu_ranks[0]), gpucomm.Whole(1))
            loss_of(output).backward()
            held.append([output, model.a.weight.grad])
        return held

    Twins(Calls(lambda self, x, _: self.a(x)), gpu_ranks, graphs=True).check_program(program)
    assert replays


def test_backwards_that_cannot_be_right_raise(gpu_ranks, replays):
    twins = warmed(mlp(), gpu_ranks, replays)
    x = batch(7, gpu_ranks[0])
    with pytest.raises(RuntimeError, match="create_graph is True"):
        torch.autograd.grad(twins.wrapped(x).sum(), twins.inner[0].weight, create_graph=True)
    gc.collect()
    loss = twins.wrapped(x).sum()
    twins.change(lambda m: m[2].weight.detach().mul_(2))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    del loss
    gc.collect()
    output = twins.check_step()
    with pytest.raises(RuntimeError, match="a second time"):
        output.sum().backward()
    assert len(replays) == 4 * 4


@on_gpus(2)
def test_the_streams_may_change_between_steps(replays):
    twins = warmed(mlp(), gpus(2), replays)
    x, outputs = batch(7, gpu(0)), []
    torch.cuda.synchronize()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.stream(torch.cuda.Stream(0)):
            outputs.append(twins.wrapped(x).detach())
    torch.cuda.synchronize()
    assert_close(outputs, [twins.plain(x)] * 3)
    assert len(replays) == 3 * 2


@on_gpus(1)
def test_the_cache_is_bounded_and_can_be_released(replays):
    gc.collect()
    torch.cuda.empty_cache()
    model = gpucomm.DataParallel(mlp().cuda(), [0, 0], graphs=True)
    before = torch.cuda.memory_reserved()
    for rows in range(2, 2 + MAX_GRAPHS + 3):
        for _ in range(4):
            output = model(batch(rows, gpu(0)))
            output.sum().backward()
        assert replays[-1]()
    assert len({id(graph()) for graph in replays if graph()}) == 4 * MAX_GRAPHS
    held = torch.cuda.memory_reserved()
    pending = model(batch(rows, gpu(0)))
    model.release_graphs()
    pending.sum().backward()
    assert not any(graph() for graph in replays)
    model.release_graphs()
    assert torch.cuda.memory_reserved() - before < held - before


@on_gpus(1)
def test_new_signatures_displace_stale_ones_by_their_fourth_call(replays):
    model = gpucomm.DataParallel(nn.ReLU(), [0, 0], graphs=True)
    for rows in [*range(2, 2 + MAX_GRAPHS)] * 2 + [20, 21, 22, 23] * 3:
        model(batch(rows))
    replays.clear()
    for rows in (20, 21, 22, 23):
        model(batch(rows))
    assert len(replays) == 4 * 2


@on_gpus(1)
def test_on_a_full_gpu_the_graphs_make_way_for_an_eager_step(replays, monkeypatch):
    twins = warmed(mlp(), [gpu(0)] * 2, replays)
    twins.check_step()
    twins.check_step(batch(5, gpu(0)))
    assert replays[0]()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 1 << 30))
    twins.check_step(batch(3, gpu(0)))
    assert not replays[0]()


@on_gpus(1)
def test_a_capture_survives_a_thread_that_pins_memory(replays):
    def pin_and_wait():
        torch.ones(1 << 20).pin_memory()
        with torch.cuda.stream(stream):
            stream.record_event().synchronize()

    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=pin_and_wait)
            thread.start()
            thread.join()
        return self.a(x)

    stream = torch.cuda.Stream(priority=-1)
    warmed(Calls(forward), [gpu(0)] * 2, replays)


@on_gpus(1)
def test_copies_capture_their_own_graphs_and_nothing_is_left_behind(replays):
    gc.collect()
    gc.disable()
    try:
        model = warmed(mlp(), [gpu(0)] * 2, replays).wrapped
        x = batch(7, gpu(0))
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close([other(x).detach() for _ in range(2)][1], model(x))
        assert len(replays) == 4 * 2
        del model, other
        assert not any(graph() for graph in replays)
    finally:
        gc.enable()


def test_graphs_must_be_a_bool():
    with pytest.raises(TypeError, match="graphs is 'no'"):
        gpucomm.DataParallel(mlp(), ["cpu"], graphs="no")
