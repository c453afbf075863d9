"""How the replicas' outputs are joined."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close
from twins import WIDTH, Calls, Twins, batch, loss_of, mlp, wrap

from gpucomm import Split, Whole
from machine import CPU


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    label: str
    rows: int
    missing: None = None


def test_a_dataclass_is_joined_by_field_and_loses_no_value(four_ranks):
    model = Calls(lambda self, x: Result(self.a(x), "cat", len(x)))
    output = Twins(model, four_ranks).check_step()
    assert (type(output), output.label, output.missing) == (Result, "cat", None)
    assert output.rows == [2, 2, 2, 1]


def test_nested_containers(four_ranks):
    model = Calls(lambda self, x: {"a": [self.a(x), (x, None)], "b": self.b(x).max(dim=1)})
    output = Twins(model, four_ranks).check_step()
    assert output["a"][1][1] is None
    assert output["b"].indices.shape == (7,)


def test_scalars_become_a_vector(four_ranks):
    output = wrap(lambda self, x: x.sum(), four_ranks)(torch.arange(8.0))
    assert output.tolist() == [1, 5, 9, 13]


def test_marked_outputs(four_ranks):
    model = Calls(lambda self, x: (Whole(self.a.weight * 2), Split(list(self.b(x)))))
    table, samples = Twins(model, four_ranks).check_step()
    assert (table.shape, len(samples)) == ((WIDTH, WIDTH), 7)


@pytest.mark.parametrize("name", ["cpu", " CPU ", -1, CPU])
def test_outputs_may_be_joined_on_the_cpu(four_ranks, name):
    twins = Twins(mlp(), four_ranks, output_device=name)
    x = batch(7, four_ranks[0])
    output, expected = twins.wrapped(x), twins.plain(x)
    assert_close(output, expected.cpu())
    (loss_of(output) + loss_of(expected).cpu()).backward()
    twins.check_state()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: {"y": x.T}, r"output\['y'\] cannot be joined along dim 0"),
        (lambda self, x: list(x), "output has length 2 in replica 0 and 1 in replica 1"),
        (lambda self, x: x if len(x) > 1 else None, "type Tensor in replica 0 and NoneType"),
        (lambda self, x: {len(x): x}, "output has keys"),
    ],
)
def test_outputs_that_do_not_match_are_refused(forward, message):
    with pytest.raises(ValueError, match=message):
        wrap(forward, [CPU] * 2)(batch(3))
