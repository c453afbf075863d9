"""Subclasses of the wrapper, and code that builds PyTorch's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DataParallel as ImportedEarlier
from twins import Twins, batch, mlp

import gpucomm
from machine import CPU, gpus, on_gpus


class ByHand(gpucomm.DataParallel):
    def forward(self, x):
        inputs, kwargs = self.scatter((x,), {}, self.device_ids)
        replicas = self.replicate(self.module, self.device_ids[: len(inputs)])
        return self.gather(self.parallel_apply(replicas, inputs, kwargs), self.output_device)


class OwnScatter(gpucomm.DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return [(part,) for part in gpucomm.scatter(inputs[0], device_ids, [4, 1, 1, 1])], [{}] * 4


class PlainList(gpucomm.DataParallel):
    def replicate(self, module, device_ids):
        return list(super().replicate(module, device_ids))


class OwnApply(gpucomm.DataParallel):
    def parallel_apply(self, replicas, inputs, kwargs):
        return [replica(*args) for replica, args in zip(replicas, inputs, strict=True)]


class OwnGather(gpucomm.DataParallel):
    def gather(self, outputs, output_device):
        return torch.cat([output.to(output_device) for output in outputs])


@pytest.mark.parametrize("cls", [ByHand, OwnScatter, PlainList, OwnApply, OwnGather])
def test_subclasses(four_ranks, cls):
    twins = Twins(mlp(), four_ranks)
    twins.wrapped = cls(twins.inner, four_ranks)
    twins.check_step()


@on_gpus(2)
@pytest.mark.parametrize("method", ["scatter", "replicate", "parallel_apply", "gather"])
def test_each_stage_may_be_pytorchs_own(method):
    twins = Twins(mlp(), gpus(2))
    mixed = type("Mixed", (gpucomm.DataParallel,), {method: getattr(nn.DataParallel, method)})
    twins.wrapped = mixed(twins.inner, [0, 1])
    twins.check_step()


def test_patch_gives_ours_until_it_is_undone():
    before = nn.DataParallel(mlp())
    with gpucomm.patch():
        during = ImportedEarlier(mlp(), [CPU] * 2)
        assert type(during) is gpucomm.DataParallel
        assert during(batch(3)).shape == (3, 4)
        assert isinstance(before, nn.DataParallel)
        assert isinstance(during, nn.DataParallel)
        assert not isinstance(before, gpucomm.DataParallel)
        assert type(copy.deepcopy(before)) is nn.DataParallel
    assert type(nn.DataParallel(mlp())) is nn.DataParallel


def test_patches_may_overlap_and_leave_subclasses_alone():
    class Theirs(nn.DataParallel):
        pass

    first, second = gpucomm.patch(), gpucomm.patch()
    first.undo()
    assert type(nn.DataParallel(module=mlp())) is gpucomm.DataParallel
    assert type(Theirs(mlp())) is Theirs
    second.undo()
    assert type(nn.DataParallel(mlp())) is nn.DataParallel
