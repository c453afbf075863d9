"""What a step asks of the GPUs, by the simulator's exact counts."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential
from twins import Calls

import gpucomm
from machine import cudasim, gpu, gpus, on_gpus, run_python

pytestmark = [on_gpus(8), pytest.mark.simulator]


def stack(layers, width=32):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).cuda()


def report_of_step(model, rows=16, width=32):
    """The third step's, since the first two also connect the GPUs and create events."""
    x = torch.randn(rows, width, device=gpu(0), requires_grad=True)
    for _ in range(3):
        model.zero_grad()
        with cudasim.watch() as report:
            model(x).sum().backward()
        assert report.races == []
    return report


@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_step_goes_through_nccl_and_never_waits_on_the_host(count):
    report = report_of_step(gpucomm.DataParallel(stack(3), gpus(count)))
    assert (report.nccl_collectives, report.nccl_inits, report.host_waits) == (2, 0, 0)


def test_event_calls_do_not_grow_with_the_layers():
    few, many = (report_of_step(gpucomm.DataParallel(stack(n))).event_calls for n in (2, 40))
    assert few == many
    assert 10 * many < report_of_step(nn.DataParallel(stack(40))).event_calls


def test_a_short_batch_makes_no_communicator():
    model = gpucomm.DataParallel(stack(2))
    with cudasim.watch() as report:
        model(torch.randn(7, 32, device=gpu(0))).sum().backward()
    assert (report.nccl_inits, report.races) == (0, [])


def test_buckets_are_reduced_while_backward_runs():
    model = gpucomm.DataParallel(stack(16, width=1024), gpus(2))
    launched = []

    def note_launches(replica, _):
        replica.weight.register_hook(lambda _: launched.append(cudasim.take_report()))

    model.module[0].register_forward_pre_hook(note_launches)
    loss = model(torch.randn(2, 1024, device=gpu(0))).sum()
    with cudasim.watch() as after:
        loss.backward()
    assert sum(report.nccl_collectives for report in launched) >= 1
    assert after.nccl_collectives == 1
    assert not any(report.races for report in [*launched, after])


def test_reentrant_checkpointing_sends_about_one_models_worth():
    def traffic(forward):
        model = Calls(forward)
        model.a = stack(16, width=128)
        report = report_of_step(gpucomm.DataParallel(model.cuda(), gpus(4)), width=128)
        return report.bytes_peer + report.bytes_to_host

    checkpointed = traffic(lambda self, x: checkpoint_sequential(self.a, 8, x, use_reentrant=True))
    assert checkpointed <= 1.1 * traffic(lambda self, x: self.a(x))


def test_memory_is_flat():
    model, readings = gpucomm.DataParallel(stack(3), gpus(4)), []
    for _ in range(20):
        report_of_step(model)
        readings.append(
            [(torch.cuda.memory_allocated(i), torch.cuda.memory_reserved(i)) for i in range(4)]
        )
    assert readings[-1] == readings[2]


def test_no_other_gpu_is_touched():
    program = """
        with cudasim.watch() as report:
            layers = torch.nn.Sequential(torch.nn.Linear(4, 4), gpucomm.SyncBatchNorm(4))
            model = gpucomm.DataParallel(layers.to(5), [5, 2, 6], output_device="cpu")
            for rows in (6, 2):
                model(torch.randn(rows, 4)).sum().backward()
        print(sorted(report.devices), report.races)
    """
    assert run_python(program) == "[2, 5, 6] []"


def test_the_device_calls_of_a_graphed_step_do_not_grow_with_the_layers():
    def device_calls(layers):
        model = gpucomm.DataParallel(stack(layers), graphs=True)
        report_of_step(model)
        report = report_of_step(model)
        assert (report.graph_launches, report.host_waits, report.allocations) == (16, 0, 0)
        return report.device_calls

    assert device_calls(2) == device_calls(30)
