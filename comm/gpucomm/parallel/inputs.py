"""Dividing a call's arguments among the replicas."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpucomm import _C
from gpucomm.parallel import containers
from gpucomm.parallel.markers import Split, Whole
from gpucomm.parallel.shares import by_weight, shares_of

Arguments = tuple[tuple[Any, ...], ...]
Keywords = tuple[dict[str, Any], ...]


class _Batched(NamedTuple):
    """An argument, or a part of one, that is to be split."""

    path: str
    rows: int
    is_marked: bool


class Division:
    """A call's arguments, checked and ready to be sent to the replicas that get any rows."""

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        devices: list[torch.device],
        dim: int,
        weights: Sequence[float] | None,
    ) -> None:
        self._args, self._devices, self._dim = args, devices, dim
        self._per_device = {
            name: value for name, value in kwargs.items() if _is_per_device(name, value, devices)
        }
        self._kwargs = {name: kwargs[name] for name in kwargs if name not in self._per_device}
        named = [*((f"args[{i}]", value) for i, value in enumerate(args)), *self._kwargs.items()]
        batched = [part for path, value in named for part in _find_batched(value, path, dim)]
        if batched:
            self._shares = _shares_by_rows(batched, len(devices), weights)
            self.ranks = len(self._shares[batched[0].rows])
        else:
            self._shares, self.ranks = {}, len(devices) if named else 1

    def is_on_cpu(self) -> bool:
        return all(tensor.is_cpu for tensor in containers.tensors_in((self._args, self._kwargs)))

    def send(self) -> tuple[Arguments, Keywords]:
        devices, ranks = self._devices[: self.ranks], range(self.ranks)
        with _C.PassingDeviceSet(self.ranks < len(self._devices)):
            divider = _Divider(devices, self._dim, self._shares)
            by_arg = [divider.divide(value) for value in self._args]
            by_keyword = {name: divider.divide(value) for name, value in self._kwargs.items()}
            for name, tensor in self._per_device.items():
                by_keyword[name] = _C.scatter(tensor[: self.ranks], devices, None, 0, [])
        return (
            tuple(tuple(parts[rank] for parts in by_arg) for rank in ranks),
            tuple({name: parts[rank] for name, parts in by_keyword.items()} for rank in ranks),
        )


def rows_in(arguments: Any, dim: int) -> int | None:
    """The size of the batch, or None if nothing is split."""
    batched = list(_find_batched(arguments, "arguments", dim))
    return _leader_of(batched).rows if batched else None


def _leader_of(batched: list[_Batched]) -> _Batched:
    return min(batched, key=lambda part: part.is_marked)


def _is_per_device(name: str, value: Any, devices: list[torch.device]) -> bool:
    """transformers' Trainer repeats this count for each GPU, and cannot be told to mark it."""
    return (
        name == "num_items_in_batch"
        and isinstance(value, Tensor)
        and value.shape[:1] == (len(devices),)
    )


def _find_batched(value: Any, path: str, dim: int) -> Iterator[_Batched]:
    if isinstance(value, Tensor):
        if value.dim() > 0:
            yield _Batched(path, _rows_of(value, path, dim), is_marked=False)
    elif isinstance(value, Split):
        containers.refuse_packed(value.value, path)
        rows = _rows_of(value.value, path, dim if value.dim is None else value.dim)
        yield _Batched(path, rows, is_marked=True)
    elif not isinstance(value, Whole) and (items := containers.items_of(value)):
        containers.refuse_packed(value, path)
        for key, item in items.items():
            yield from _find_batched(item, containers.path_to(path, value, key), dim)


def _rows_of(value: Tensor | Sequence[Any], path: str, dim: int) -> int:
    if not isinstance(value, Tensor):
        return len(value)
    if not -value.dim() <= dim < value.dim():
        raise ValueError(
            f"gpucomm.DataParallel: {path} has shape {list(value.shape)}, so it cannot be split "
            f"along dim {dim}. Mark it with gpucomm.Split(tensor, dim) or gpucomm.Whole(tensor)"
        )
    return value.size(dim)


def _shares_by_rows(
    batched: list[_Batched], ranks: int, weights: Sequence[float] | None
) -> dict[int, list[int]]:
    """For each number of rows among the arguments, how many of them each replica gets."""
    batch = _leader_of(batched)
    shares = {batch.rows: shares_of(batch.rows, ranks, weights)}
    running = shares[batch.rows]
    for part in batched:
        if part.rows == batch.rows:
            continue
        sizes = f"{batch.path} has {batch.rows} rows and {part.path} has {part.rows}"
        if not part.is_marked:
            raise ValueError(
                f"gpucomm.DataParallel: {sizes}, but tensors that are split must have equally "
                "many. Mark one with gpucomm.Whole(tensor) to give every replica all of it, or "
                "with gpucomm.Split(tensor, dim) to split it anyway"
            )
        if part.rows < len(running):
            raise ValueError(
                f"gpucomm.DataParallel: {sizes}, but each of the {len(running)} replicas must get "
                "at least one of both"
            )
        shares[part.rows] = by_weight(part.rows, running) if batch.rows else [part.rows]
    return shares


class _Divider:
    """Turns a value into a list with each replica's version of it."""

    def __init__(self, devices: list[torch.device], dim: int, shares: dict[int, list[int]]) -> None:
        self._devices = devices
        self._dim = dim
        self._shares = shares
        # A tensor that is passed twice travels once, and is still one tensor in each replica.
        self._sent: dict[tuple[int, int | None], tuple[Tensor, list[Tensor]]] = {}

    def divide(self, value: Any, *, is_whole: bool = False) -> list[Any]:
        if isinstance(value, Tensor):
            return self._send(value, None if is_whole or value.dim() == 0 else self._dim)
        if isinstance(value, Whole):
            return self.divide(value.value, is_whole=True)
        if isinstance(value, Split):
            if is_whole:
                raise ValueError("gpucomm.DataParallel: Split cannot stand inside another marker")
            if isinstance(value.value, Tensor):
                return self._send(value.value, self._dim if value.dim is None else value.dim)
            return self._split_samples(value.value)
        items = containers.items_of(value)
        if not items:
            return [value] * len(self._devices)
        parts = {key: self.divide(item, is_whole=is_whole) for key, item in items.items()}
        # A replica may edit its own lists and dicts. Other objects, such as a config, are shared.
        if not isinstance(value, list | dict) and all(
            part is item for key, item in items.items() for part in parts[key]
        ):
            return [value] * len(self._devices)
        return [
            containers.rebuild(value, {key: by_rank[rank] for key, by_rank in parts.items()})
            for rank in range(len(self._devices))
        ]

    def _send(self, tensor: Tensor, dim: int | None) -> list[Tensor]:
        key = id(tensor), dim
        if key not in self._sent:
            if dim is None:
                parts = _C.broadcast(tensor, self._devices)
            else:
                parts = _C.scatter(tensor, self._devices, self._shares[tensor.size(dim)], dim, [])
            self._sent[key] = tensor, parts  # holding the tensor keeps its id from being reused
        return self._sent[key][1]

    def _split_samples(self, samples: Sequence[Any]) -> list[Any]:
        remaining = iter(samples)
        parts = []
        for device, share in zip(self._devices, self._shares[len(samples)], strict=True):
            own = containers.like_sequence(samples, list(itertools.islice(remaining, share)))
            parts.append(move_whole(own, device))
        return parts


def move_whole(value: Any, device: torch.device) -> Any:
    """`value`, with its tensors on `device`."""
    return _Divider([device], 0, {}).divide(value, is_whole=True)[0]
