"""Building a module's replicas for one step."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel import special_modules
from gpucomm.parallel.rebinding import Builder, Rank, Rebinder
from gpucomm.parallel.streaming import Streaming
from gpucomm.parallel.sync_batch_norm import have_meetings
from gpucomm.parallel.write_back import write_back

# Takes the model's tensors, and returns each rank's versions of them.
Supply = Callable[[list[Tensor]], list[list[Tensor]]]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class Replicas(list[Any]):
    """The root module of each replica, with what is known of the model behind them.

    Without a `supply`, the model's tensors are broadcast and their gradients flow back to it.
    """

    def __init__(
        self, module: nn.Module, devices: list[torch.device], supply: Supply | None = None
    ) -> None:
        # These thousands of objects die by reference count within the step. Collections while they
        # are made would only promote them, and so bring on full collections of the whole heap.
        with collector_paused():
            self._build_ranks(module, devices, supply)
        super().__init__(rank.modules[-1] for rank in self._ranks)

    def _build_ranks(
        self, module: nn.Module, devices: list[torch.device], supply: Supply | None
    ) -> None:
        classes: set[type[nn.Module]] = set()
        self._blueprint = blueprint = _C.Blueprint(module, functools.partial(_classify, classes))
        rebinder = Rebinder(blueprint, devices[0])
        for index in blueprint.opaque:
            for tensor in special_modules.tensors_of_script(blueprint.modules[index]):
                rebinder.index_of(tensor)
        if blueprint.find_misplaced(devices[0]) is not None:
            check_placement(module, devices[0])
        for tensor in blueprint.hooked:
            spare_hooks_missing_gradients(tensor)
        builders = [
            (index, name, build)
            for index, name, value in blueprint.references
            if (build := rebinder.plan_attribute(index, value))
        ]
        self.has_weak_links = rebinder.has_weak_links
        self.meets = have_meetings(classes)

        streaming = None
        if supply:
            self.tensors = supply(blueprint.tensors)
        elif Streaming.suits(blueprint.tensors, devices, classes):
            streaming = Streaming(blueprint, devices, rebinder.exposed)
            self.tensors = streaming.copies
        else:
            self.tensors = _C.send_to_replicas(blueprint.tensors, devices, _C.DEFAULT_BUFFER_SIZE)
        self._ranks = [
            _build(blueprint, rebinder, builders, Rank(number, device, tensors, [], {}))
            for number, (device, tensors) in enumerate(zip(devices, self.tensors, strict=True))
        ]
        if streaming:
            for rank in self._ranks[1:]:
                streaming.guard(rank.number, rank.modules)

    def write_back(self) -> None:
        write_back(self._blueprint, self._ranks)


def check_placement(module: nn.Module, device: torch.device) -> None:
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.device != device:
            raise RuntimeError(
                f"gpucomm.DataParallel: module.{name} is on {tensor.device}, but the module must "
                f"have its parameters and buffers on device_ids[0], which is {device}"
            )


def _classify(seen: set[type[nn.Module]], cls: type[nn.Module]) -> _C.Kind:
    seen.add(cls)
    return special_modules.kind_of(cls)


def _build(
    blueprint: _C.Blueprint,
    rebinder: Rebinder,
    builders: list[tuple[int, str, Builder]],
    rank: Rank,
) -> Rank:
    def make_shell(module: nn.Module) -> nn.Module:
        return special_modules.make_shell(module, lambda t: rank.tensors[rebinder.index_of(t)])

    rank.modules.extend(blueprint.build(rank.tensors, make_shell, _register_parameter))
    for index, name, build in builders:
        shell = rank.modules[index]
        vars(shell)[name] = rank.rebound[index, name] = build(rank)
        if name == "_flat_weight_refs" and rank.number > 0:
            # Stale references make an RNN lay its weights out for cuDNN, as the master's are.
            vars(shell)[name] = rank.rebound[index, name] = vars(blueprint.modules[index])[name]
    return rank


def _register_parameter(parameters: dict[str, Any], name: str, param: Tensor | None) -> None:
    """A replica's parameters have a history, which Module's own method refuses."""
    parameters[name] = param


def spare_hooks_missing_gradients(tensor: Tensor) -> None:
    """Backward reaches all tensors of a bucket, and would call an unused one's hooks with None."""
    hooks: dict[int, Any] = tensor._backward_hooks or {}
    for key, hook in list(hooks.items()):
        if not isinstance(hook, _HookOnGradient):
            hooks[key] = _HookOnGradient(hook)


class _HookOnGradient:
    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        functools.update_wrapper(self, hook)
        self._hook = hook

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self._hook(gradient)
