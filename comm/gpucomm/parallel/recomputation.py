"""Staying right when `torch.utils.checkpoint` runs a whole call of the wrapper again."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._C import _autograd

# How many calls may lie between a forward and its recomputation. A record is 16 bytes a GPU.
_REMEMBERED_CALLS = 4096


def has_saved_tensor_hooks() -> bool:
    return _autograd._top_saved_tensors_default_hooks(False) is not None


@contextlib.contextmanager
def outside_checkpoint() -> Iterator[None]:
    """Lets replicas keep their activations, as PyTorch's do.

    Each GPU's backward thread would otherwise start a recomputation of its own, on wrong streams.
    """
    with contextlib.ExitStack() as stack:
        while (hooks := _autograd._top_saved_tensors_default_hooks(False)) and (
            hooks[0].__module__ == "torch.utils.checkpoint"
        ):
            _autograd._pop_saved_tensors_default_hooks()
            stack.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield


class RandomStates:
    """Checkpointing rewinds the generator of its inputs' GPU only. This rewinds the others too."""

    def __init__(self) -> None:
        self._by_first_state: OrderedDict[tuple[int, int], list[Tensor]] = OrderedDict()

    @contextlib.contextmanager
    def follow_first(self, devices: list[torch.device]) -> Iterator[None]:
        is_recomputing = torch._C._current_graph_task_id() != -1
        may_recompute = not torch.is_grad_enabled() or has_saved_tensor_hooks()
        gpus = dict.fromkeys(device.index for device in devices if device.type == "cuda")
        if len(gpus) < 2 or not (is_recomputing or may_recompute):
            yield
            return
        first, *others = (torch.cuda.default_generators[gpu] for gpu in gpus)
        key = first.initial_seed(), first.get_offset()
        now = [generator.get_state() for generator in others]
        if not is_recomputing or key not in self._by_first_state:
            self._by_first_state[key] = now
            if len(self._by_first_state) > _REMEMBERED_CALLS:
                self._by_first_state.popitem(last=False)
            yield
            return
        _set_states(others, self._by_first_state[key])
        try:
            yield
        finally:
            _set_states(others, now)


def _set_states(generators: list[torch.Generator], states: list[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
