import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Calls, Twins, batch, mlp

import gpucomm
from gpucomm import SyncBatchNorm
from machine import CPU, cudasim, gpus, on_gpus


def synchronised(model, ranks):
    twins = Twins(model, ranks)
    SyncBatchNorm.convert(twins.wrapped)
    twins.inner = twins.wrapped.module
    return twins


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_equals_batch_norm_on_one_device(ranks, options):
    layers = [nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, **options), nn.Tanh(), nn.BatchNorm2d(3)]
    twins = synchronised(nn.Sequential(*layers).double(), ranks)
    for rows in (16, 13, 2):
        twins.check_step(torch.randn(rows, 2, 3, 3, dtype=torch.double, device=ranks[0]))
    twins.change(nn.Module.eval)
    twins.check_step(torch.randn(5, 2, 3, 3, dtype=torch.double, device=ranks[0]))


def test_one_row_in_each_replica(four_ranks):
    synchronised(nn.BatchNorm1d(WIDTH), four_ranks).check_step(batch(4, four_ranks[0]))


def test_a_large_mean_costs_no_precision(four_ranks):
    x = batch(64, four_ranks[0]) + 1e4
    output = synchronised(nn.BatchNorm1d(WIDTH), four_ranks).wrapped(x)
    expected = nn.functional.batch_norm(x.double(), None, None, training=True)
    assert_close(output, expected.float(), rtol=0, atol=1e-4)


def with_batch_norm(forward):
    model = Calls(forward)
    model.b = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))
    return model.double()


def test_under_checkpointing(four_ranks):
    model = with_batch_norm(lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=False))
    synchronised(model, four_ranks).check_step(batch(7, four_ranks[0]).double())


@pytest.mark.parametrize(
    ("otherwise", "error", "message"),
    [(lambda x: x, RuntimeError, "finished without this layer"), (int, ValueError, "replica 3")],
    ids=["skips", "raises"],
)
def test_a_replica_that_never_arrives_releases_the_others(four_ranks, otherwise, error, message):
    model = with_batch_norm(lambda self, x: self.b(x) if len(x) > 1 else otherwise(x))
    twins = synchronised(model, four_ranks)
    with pytest.raises((error, RuntimeError), match=message):
        twins.wrapped(batch(7).double())
    twins.check_step(batch(8, four_ranks[0]).double())


def test_convert_keeps_the_parameters_and_the_keys():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Sequential(nn.BatchNorm3d(2)))
    params, keys = list(model.parameters()), list(model.state_dict())
    assert isinstance(SyncBatchNorm.convert(model)[1][0], SyncBatchNorm)
    assert all(new is old for new, old in zip(model.parameters(), params, strict=True))
    assert list(model.state_dict()) == keys


def test_convert_refuses_a_subclass():
    class Scaled(nn.BatchNorm1d):
        pass

    with pytest.raises(TypeError, match="0 is a Scaled"):
        SyncBatchNorm.convert(nn.Sequential(Scaled(2)))


def test_a_wrong_number_of_channels_is_refused():
    with pytest.raises(ValueError, match=r"must have shape \(N, 3, ...\)"):
        gpucomm.DataParallel(SyncBatchNorm(3), [CPU] * 2)(batch(4))


@on_gpus(4)
@pytest.mark.simulator
def test_one_collective_each_way_for_each_layer():
    def count(layers):
        norms = [SyncBatchNorm(WIDTH) for _ in range(layers)]
        model = gpucomm.DataParallel(nn.Sequential(mlp(), *norms).cuda(), gpus(4))
        with cudasim.watch() as forward:
            loss = model(batch(8)).square().sum()
        with cudasim.watch() as backward:
            loss.backward()
        assert forward.races == backward.races == []
        return torch.tensor([forward.nccl_collectives, backward.nccl_collectives])

    assert (count(4) - count(1)).tolist() == [3, 3]
