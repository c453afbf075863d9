"""Giving the master the counters and buffers that forward has assigned on the replicas.

A module's assignments are kept all together or not at all: a cached length without the table that
goes with it would be worse than neither.
"""

from typing import Any

from torch import Tensor, nn

from gpucomm import _C
from gpucomm.parallel.rebinding import Rank

# What every replica has its own of.
_PRIVATE = ("_parameters", "_buffers", "_modules", "_is_replica", "register_parameter")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def write_back(blueprint: _C.Blueprint, ranks: list[Rank]) -> None:
    first = ranks[0]
    blueprint.adopt_data(first.tensors)
    for index in blueprint.find_assigned(first.modules, first.tensors):
        master, shell = blueprint.modules[index], first.modules[index]
        numbers = {
            name: value
            for name, value in vars(shell).items()
            if name not in _PRIVATE
            and not name.startswith(_HOOK_TABLES)
            and value is not first.rebound.get((index, name), vars(master).get(name))
        }
        buffers = {
            name: buffer
            for name, buffer in shell._buffers.items()
            if buffer is not master._buffers.get(name)
        }
        others = [rank.modules[index] for rank in ranks[1:]]
        if all(_is_agreed_number(master, others, *entry) for entry in numbers.items()) and all(
            _can_replace(master._buffers.get(name), buffer) for name, buffer in buffers.items()
        ):
            vars(master).update(numbers)
            master._buffers.update(buffers)


def _is_agreed_number(master: nn.Module, others: list[nn.Module], name: str, value: Any) -> bool:
    return (
        type(value) in (int, float)
        and type(vars(master).get(name)) in (int, float)
        and all(vars(other).get(name) == value for other in others)
    )


def _can_replace(old: Tensor | None, new: Tensor | None) -> bool:
    """Whether an in-place update could have done the same."""
    return (
        old is not None
        and new is not None
        and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
        and not new.requires_grad
        and new.is_inference() == old.is_inference()
    )
