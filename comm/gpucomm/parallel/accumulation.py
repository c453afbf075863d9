"""Several micro-batches with one broadcast of the parameters, and one reduction of gradients."""

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpucomm import _C
from gpucomm.parallel.gradient_sums import GradientSums

_State = tuple[int, int, bool]


class _Resident(NamedTuple):
    """A parameter that stays on the ranks."""

    copies: list[Tensor]  # whose history leads to the master
    leaves: list[Tensor]  # in which the ranks' gradients add up


class Accumulation:
    def __init__(self, devices: list[torch.device]) -> None:
        self.is_open = True
        # For calls that replay graphs: the mirrors that are up to date, and the gradients so far.
        self.filled: set[object] = set()
        self.sums: dict[tuple[int, ...], GradientSums] = {}
        self._devices = devices
        self._residents: dict[int, _Resident] = {}
        self._watched: dict[int, tuple[Tensor, _State]] = {}
        self._written_by_forward: set[int] = set()
        # A fused optimizer changes weights without a trace in their versions.
        self._guard = register_optimizer_step_pre_hook(self._refuse_step)

    def supply(self, ranks: int, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Return each rank's version of `tensors`. Those that may change are sent again."""
        staying = [tensor for tensor in tensors if self._can_stay(tensor)]
        self.watch(staying)
        self._settle([tensor for tensor in staying if id(tensor) not in self._residents])
        residents = [self._residents[id(t)] if self._can_stay(t) else None for t in tensors]
        passing = [tensor for tensor, stays in zip(tensors, residents, strict=True) if not stays]
        with _C.PassingDeviceSet(ranks < len(self._devices)):
            sent = _C.send_to_replicas(passing, self._devices[:ranks], _C.DEFAULT_BUFFER_SIZE)
        return [
            [resident.leaves[rank] if resident else next(copies) for resident in residents]
            for rank, copies in enumerate(map(iter, sent))
        ]

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Call before a forward, with the parameters that it will not send again."""
        if self._changed():
            _refuse_change()
        self._watched |= {id(tensor): (tensor, _state_of(tensor)) for tensor in parameters}

    def note_forward(self) -> None:
        """Call after a forward, which may write a parameter, as an embedding's `max_norm` does."""
        for key in self._changed():
            self._written_by_forward.add(key)
            self.filled.clear()
            del self._watched[key]

    def deliver(self) -> None:
        """Add the ranks' gradients to the model's."""
        self.watch([])
        self.is_open = False
        pairs = [
            (copy, leaf.grad)
            for resident in self._residents.values()
            for copy, leaf in zip(*resident, strict=True)
        ]
        for sums in self.sums.values():
            pairs += zip(sums.parameters, sums.totals(), strict=True)
        if found := [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]:
            torch.autograd.backward([tensor for tensor, _ in found], [grad for _, grad in found])

    def close(self) -> None:
        self.is_open = False
        self._guard.remove()
        for resident in self._residents.values():
            if (leaf := resident.leaves[0]).requires_grad:
                leaf.register_hook(_refuse_late_backward)
        for table in (self._residents, self.sums, self.filled):
            table.clear()

    def _can_stay(self, tensor: Tensor) -> bool:
        is_plain = isinstance(tensor, nn.Parameter) and _C.fits_in_bucket(tensor)
        return is_plain and id(tensor) not in self._written_by_forward

    def _settle(self, masters: list[Tensor]) -> None:
        copies = _C.send_to_replicas(masters, self._devices, _C.DEFAULT_BUFFER_SIZE)
        leaves = [_C.leaves_like(rank, masters) for rank in copies]
        for i, master in enumerate(masters):
            self._residents[id(master)] = _Resident(
                [rank[i] for rank in copies], [rank[i] for rank in leaves]
            )

    def _changed(self) -> list[int]:
        return [key for key, (t, state) in self._watched.items() if _state_of(t) != state]

    def _refuse_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        stepped = (tensor for group in optimizer.param_groups for tensor in group["params"])
        if any(id(tensor) in self._watched for tensor in stepped):
            _refuse_change()


def _state_of(tensor: Tensor) -> _State:
    return tensor._version, tensor.data_ptr(), tensor.requires_grad


def _refuse_change() -> NoReturn:
    raise RuntimeError(
        "gpucomm.DataParallel: a parameter is changed inside accumulate(), but the replicas keep "
        "its first value. Step the optimizer after the block"
    )


def _refuse_late_backward(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "gpucomm.DataParallel: backward was called after accumulate() had ended, but a forward "
        "inside the block must have its backward inside it too"
    )
