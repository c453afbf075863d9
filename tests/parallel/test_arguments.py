"""How a call's arguments reach the replicas."""

import collections
import dataclasses
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from twins import WIDTH, Calls, Twins, batch, wrap

from gpucomm import Split, Whole
from machine import CPU

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


def batch_encoding(**items):
    return pytest.importorskip("transformers").BatchEncoding(items)


def rows_per_replica(self, x):
    return torch.tensor(len(x))


@pytest.mark.parametrize(
    "make",
    [
        dict,
        collections.OrderedDict,
        collections.UserDict,
        types.SimpleNamespace,
        Pair,
        Record,
        batch_encoding,
    ],
)
def test_a_container_is_split_and_keeps_its_type(four_ranks, make):
    argument = make(x=batch(7, four_ranks[0]), name="seven")

    def forward(self, part):
        assert type(part) is type(argument)
        x, name = part.values() if hasattr(part, "values") else (part.x, part.name)
        assert name == "seven"
        return self.a(x)

    Twins(Calls(forward), four_ranks).check_step(argument)


def test_unequal_rows_are_refused_by_name(four_ranks):
    model = wrap(lambda self, x, extra: x + extra["bias"], four_ranks)
    with pytest.raises(ValueError, match=r"args\[0\] has 8 rows and extra\['bias'\] has 1"):
        model(batch(8), extra={"bias": batch(1)})
    assert model(batch(8), extra={"bias": Whole(batch(1))}).shape == (8, WIDTH)


@pytest.mark.parametrize("rows", [2, 7])
def test_trainers_count_has_one_row_for_each_device(four_ranks, rows):
    model = wrap(lambda self, x, num_items_in_batch: num_items_in_batch, four_ranks)
    counts = torch.arange(4).view(4, 1)
    assert model(batch(rows), num_items_in_batch=counts).tolist() == counts[:rows].tolist()


def test_only_replicas_with_rows_run(four_ranks):
    Twins(Calls(lambda self, x, k: self.a(x) * k), four_ranks).check_step(
        batch(2, four_ranks[0]), k=2.0
    )


def test_an_empty_batch(four_ranks):
    Twins(Calls(lambda self, x: self.a(x)), four_ranks).check_step(batch(0, four_ranks[0]))


def test_a_scalar_tensor_is_copied_and_gets_its_gradient(four_ranks):
    def program(call, model):
        scale = torch.tensor(3.0, device=four_ranks[0], requires_grad=True)
        call(batch(7, four_ranks[0]), scale).sum().backward()
        return scale.grad

    Twins(Calls(lambda self, x, scale: self.a(x) * scale), four_ranks).check_program(program)


def test_a_marked_list_is_split_with_the_rows(four_ranks):
    def forward(self, x, samples):
        return self.a(x) * torch.stack([sample.sum() for sample in samples])[:, None]

    samples = [torch.randn(length, device=four_ranks[0]) for length in range(7)]
    Twins(Calls(forward), four_ranks).check_step(batch(7, four_ranks[0]), Split(samples))


def test_a_recurrent_state_with_its_batch_on_dim_1(four_ranks):
    def forward(self, x, state):
        output, state = self.a(x, state)
        return output, Split(state, dim=1)

    model = Calls(forward)
    model.a = nn.GRU(WIDTH, 3, num_layers=2, batch_first=True)
    x, state = (torch.randn(shape, device=four_ranks[0]) for shape in [(7, 5, WIDTH), (2, 7, 3)])
    Twins(model, four_ranks).check_step(x, Split(state, dim=1))


def test_the_batch_may_be_on_another_dim(four_ranks):
    twins = Twins(nn.LSTM(WIDTH, 3), four_ranks, dim=1)
    twins.check_step(torch.randn(5, 7, WIDTH, device=four_ranks[0]))


def test_a_packed_sequence_is_refused():
    with pytest.raises(TypeError, match=r"args\[0\] is a PackedSequence"):
        wrap(rows_per_replica, [CPU] * 2)(pack_sequence([batch(3), batch(2)]))


def test_one_tensor_passed_twice_is_one_tensor_in_each_replica(four_ranks):
    x = batch(8)
    assert wrap(lambda self, query, key: query is key, four_ranks)(x, key=x) is True


def test_a_replica_may_edit_its_own_list():
    def forward(self, x, notes):
        notes.append("seen")
        return len(notes)

    assert wrap(forward, [CPU] * 2)(batch(2), ["first"]) == 2


def test_weights_set_each_ranks_share(four_ranks):
    assert wrap(rows_per_replica, four_ranks, weights=[4, 2, 1, 1])(batch(16)).tolist() == [
        8,
        4,
        2,
        2,
    ]
    Twins(Calls(lambda self, x: self.a(x)), four_ranks, weights=[1, 5, 0.1, 2]).check_step()


@given(rows=st.integers(1, 40), weights=st.lists(st.floats(0.01, 100), min_size=2, max_size=5))
def test_weighted_shares_keep_every_row_in_order(rows, weights):
    model = wrap(lambda self, x: (x, torch.tensor(len(x))), [CPU] * len(weights), weights=weights)
    x = batch(rows)
    output, shares = model(x)
    assert_close(output, x)
    assert len(shares) == min(rows, len(weights))
    assert shares.min() >= 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Split(3), TypeError, "value is a int"),
        (lambda: Split([1], dim=1), ValueError, "dim is 1, but a list is split by item"),
        (lambda: wrap(None, [CPU] * 2, dim=2)(batch(4)), ValueError, "cannot be split along dim 2"),
        (lambda: wrap(None, [CPU] * 2)(batch(4), Split([1])), ValueError, "at least one of both"),
        (lambda: wrap(None, [CPU] * 2, weights=[1]), ValueError, "one entry for each of the 2"),
        (lambda: wrap(None, [CPU] * 2, weights=[1, 0]), ValueError, r"weights\[1\] is 0"),
        (lambda: wrap(None, [CPU, "nowhere"]), ValueError, r"device_ids\[1\] is 'nowhere'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
