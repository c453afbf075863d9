"""Every kind of call, with known inputs and results. They are the benchmark's cases."""

import gc

import torch

from gpucomm import _C
from gpucomm.cli.bench import plan
from machine import cudasim


def every_case(ranks, size=4096):
    return plan.one_of_each(tuple(ranks), size)


def case_named(name, ranks, size=4096):
    return next(case for case in every_case(ranks, size) if case.name == name)


def wrong_cases(ranks, size=4096, seed=0):
    trials = [
        (case.name, trial)
        for case in every_case(ranks, size)
        for trial in (case.out_of_place(seed), case.in_place(seed))
        if trial
    ]
    return [name for name, trial in trials if trial.count_wrong(trial.call())]


def transports_of(call):
    _C.health.take_transports()
    call()
    return _C.health.take_transports()


def in_use():
    """What tensors and communicators hold. Caches are left out, since they may grow once."""
    gc.collect()
    devices = range(torch.cuda.device_count())
    return [*map(torch.cuda.memory_allocated, devices), cudasim.held().communicators]
