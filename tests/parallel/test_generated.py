"""Generated models and training programs, against the unwrapped model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Twins, batch, loss_of


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        # Recomputations on several threads would each rewind PyTorch's one CPU generator.
        return checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)


class Skipped(nn.Sequential):
    def forward(self, x):
        return x


class Twice(nn.Sequential):
    def forward(self, x):
        return super().forward(super().forward(x).tanh())


class Aliased(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.steps = [layer.forward for layer in layers]

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "gru": lambda: nn.GRUCell(WIDTH, WIDTH),
    "prelu": nn.PReLU,
    "tanh": nn.Tanh,
}
BLOCKS = [nn.Sequential, Residual, Checkpointed, Skipped, Twice, Aliased]

recipes = st.recursive(
    st.sampled_from(sorted(LAYERS)),
    lambda inner: st.tuples(st.sampled_from(BLOCKS), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=6,
)
ACTIONS = ["backward", "add_to_loss", "infer", "step", "zero", "toggle", "edit_data", "hook"]
programs = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 9)), min_size=2, max_size=8)


def build(recipe):
    if isinstance(recipe, str):
        return LAYERS[recipe]()
    block, inner = recipe
    return block(*map(build, inner))


def run(program, call, model):
    params = list(model.parameters())
    optimizer = torch.optim.SGD(params, lr=0.01, weight_decay=0.5)
    outputs, losses = [], []

    def forward(rows):
        outputs.append(call(batch(rows, params[0].device).double().requires_grad_()))
        return outputs[-1]

    for action, number in [*program, ("backward", 7)]:
        param = params[number % len(params)]
        if action in ("backward", "add_to_loss"):
            losses.append(loss_of(forward(number)))
        if action not in ("add_to_loss", "infer") and losses:
            sum(losses).backward()
            losses.clear()
        if action == "infer":
            with torch.inference_mode() if number % 2 else torch.no_grad():
                forward(number)
        elif action == "step":
            optimizer.step()
        elif action == "zero":
            optimizer.zero_grad(set_to_none=number % 2)
        elif action == "toggle":
            param.requires_grad_(not param.requires_grad)
        elif action == "edit_data":
            param.data.mul_(0.5)
        elif action == "hook":
            model[0].register_forward_hook(lambda layer, args, output: output.sin())
    return outputs


@given(recipe=recipes, program=programs)
def test_any_program_on_any_model(four_ranks, recipe, program):
    twins = Twins(lambda: nn.Sequential(LAYERS["linear"](), build(recipe)).double(), four_ranks)
    twins.check_program(lambda call, model: run(program, call, model))


@pytest.mark.filterwarnings("ignore:gpucomm.DataParallel runs without graphs")
@settings(max_examples=10)
@given(recipe=recipes, program=programs)
def test_any_program_on_any_model_with_graphs(gpu_ranks, recipe, program):
    twins = Twins(
        lambda: nn.Sequential(LAYERS["linear"](), build(recipe)).double(), gpu_ranks, graphs=True
    )
    repeated = [step for step in program for _ in range(3)]  # so that each is captured
    twins.check_program(lambda call, model: run(repeated, call, model))
