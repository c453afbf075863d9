"""Several micro-batches with one broadcast of the parameters, and one reduction of gradients."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from gpucomm import _C


class _Resident(NamedTuple):
    """A parameter that stays on the ranks."""

    master: Tensor
    state: tuple[int, int, bool]
    copies: list[Tensor]  # whose history leads to the master
    leaves: list[Tensor]  # in which the ranks' gradients add up


class Accumulation:
    def __init__(self, devices: list[torch.device]) -> None:
        self._devices = devices
        self._residents: dict[int, _Resident] = {}

    def supply(self, ranks: int, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Return each rank's version of `tensors`. Buffers may change, so they are sent again."""
        self._check_unchanged()
        self._settle([t for t in tensors if id(t) not in self._residents and _can_stay(t)])
        passing = [tensor for tensor in tensors if id(tensor) not in self._residents]
        with _C.PassingDeviceSet(ranks < len(self._devices)):
            sent = _C.send_to_replicas(passing, self._devices[:ranks], _C.DEFAULT_BUFFER_SIZE)
        residents = [self._residents.get(id(tensor)) for tensor in tensors]
        return [
            [resident.leaves[rank] if resident else next(copies) for resident in residents]
            for rank, copies in enumerate(map(iter, sent))
        ]

    def _settle(self, masters: list[Tensor]) -> None:
        copies = _C.send_to_replicas(masters, self._devices, _C.DEFAULT_BUFFER_SIZE)
        leaves = [_C.leaves_like(rank, masters) for rank in copies]
        for i, master in enumerate(masters):
            self._residents[id(master)] = _Resident(
                master,
                _state_of(master),
                [rank[i] for rank in copies],
                [rank[i] for rank in leaves],
            )

    def deliver(self) -> None:
        """Add the ranks' gradients to the model's."""
        self._check_unchanged()
        found = [
            (copy, leaf.grad)
            for resident in self._residents.values()
            for copy, leaf in zip(resident.copies, resident.leaves, strict=True)
            if leaf.grad is not None
        ]
        if found:
            torch.autograd.backward([copy for copy, _ in found], [grad for _, grad in found])

    def close(self) -> None:
        for resident in self._residents.values():
            if (leaf := resident.leaves[0]).requires_grad:
                leaf.register_hook(_refuse_late_backward)
        self._residents.clear()

    def _check_unchanged(self) -> None:
        if any(_state_of(master) != state for master, state, _, _ in self._residents.values()):
            raise RuntimeError(
                "gpucomm.DataParallel: a parameter has changed inside accumulate(), but the "
                "replicas keep its first value. Step the optimizer after the block"
            )


def _can_stay(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and _C.fits_in_bucket(tensor)


def _state_of(tensor: Tensor) -> tuple[int, int, bool]:
    return tensor._version, tensor.data_ptr(), tensor.requires_grad


def _refuse_late_backward(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "gpucomm.DataParallel: backward was called after accumulate() had ended, but a forward "
        "inside the block must have its backward inside it too"
    )
