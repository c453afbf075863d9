"""Gathering across processes, on any `torch.distributed` backend. See docs/distributed.md."""

import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gpucomm._arguments import CPU, as_int, as_tensor

__all__ = ["gather"]


class _Offer(NamedTuple):
    """What all ranks must agree on. A rank with a bad argument has only a complaint."""

    complaint: str = ""
    dst: int = 0
    dtype: str = ""
    shape: str = ""


def gather(tensor: Tensor, dst: int = 0, group: "dist.ProcessGroup | None" = None) -> list[Tensor]:
    """Return every rank's `tensor` on the global rank `dst`, and an empty list on the others.

    Every rank of `group` must call it. First dimensions may differ. The results are in the group's
    order, on the device of `dst`'s tensor. With no process group, it returns `[tensor]`.

    If an argument is bad on any rank, or the ranks disagree, every rank raises `ValueError`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return [as_tensor(tensor, "tensor")]
    if dist.get_rank(group) < 0:
        return []
    members = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    offer = _offer(tensor, dst, members)
    rows, all_on_gpus = _agree(offer, tensor, members, group, "cpu" in backends)

    # gloo would only take a GPU's tensor to the CPU itself.
    by_gpu = "cpu" not in backends or (all_on_gpus and backends.get("cuda", "gloo") != "gloo")
    wire = _gpu_for(tensor) if by_gpu else CPU
    shapes = [(count, *tensor.shape[1:]) if tensor.dim() else () for count in rows]
    sizes = [torch.Size(shape).numel() * tensor.itemsize for shape in shapes]
    is_dst = dist.get_rank() == offer.dst
    sent = _as_bytes(tensor).to(wire)
    received = sent.new_empty(sum(sizes) if is_dst else 0)
    if any(sizes):
        # Unlike `dist.gather`, this takes pieces of different sizes without padding them.
        dist.all_to_all_single(
            received,
            sent,
            [size if is_dst else 0 for size in sizes],
            [sent.numel() if member == offer.dst else 0 for member in members],
            group,
        )
    if not is_dst:
        return []
    pieces = received.to(tensor.device).split(sizes)
    return [
        piece.view(tensor.dtype).view(shape) for piece, shape in zip(pieces, shapes, strict=True)
    ]


def _offer(tensor: Any, dst: Any, members: list[int]) -> _Offer:
    """Raising here would leave the other ranks waiting."""
    try:
        tensor, dst = as_tensor(tensor, "tensor"), as_int(dst, "dst")
    except (TypeError, ValueError) as error:
        return _Offer(str(error).removeprefix("gpucomm: "))
    if dst not in members:
        return _Offer(f"dst is {dst}, but must be one of the group's global ranks, {members}")
    if not (tensor.is_cpu or tensor.is_cuda):
        return _Offer(f"tensor is on {tensor.device}, but only cpu and cuda devices are supported")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return _Offer("tensor is sparse, nested or quantized, but must be dense")
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Offer("tensor requires grad, but no gradient comes back; pass tensor.detach()")
    shape = ", ".join(["*", *map(str, tensor.shape[1:])][: tensor.dim()])
    return _Offer("", dst, str(tensor.dtype), f"[{shape}]")


def _agree(
    offer: _Offer, tensor: Tensor, members: list[int], group: Any, has_cpu_backend: bool
) -> tuple[list[int], bool]:
    """Return each rank's first dimension, and whether all their tensors are on GPUs."""
    digest = int.from_bytes(hashlib.blake2b(repr(offer).encode(), digest_size=7).digest())
    numbers = [digest, 0, False]
    if not offer.complaint:
        numbers[1:] = tensor.size(0) if tensor.dim() else 1, tensor.is_cuda
    own = torch.tensor(numbers, device=CPU if has_cpu_backend else _gpu_for(tensor))
    everyone = own.new_empty(len(members), len(own))
    dist.all_gather(list(everyone), own, group)
    digests, rows, on_gpus = everyone.cpu().T.tolist()
    if offer.complaint or len(set(digests)) > 1:
        offers = [offer] * len(members)
        with torch.cuda.device(own.get_device()):  # where NCCL sends objects
            dist.all_gather_object(offers, offer, group)
        raise ValueError(f"gpucomm.distributed.gather: {_disagreement(offers, members)}")
    return rows, all(on_gpus)


def _disagreement(offers: list[_Offer], members: list[int]) -> str:
    by_rank = dict(zip(members, offers, strict=True))
    for rank, offer in by_rank.items():
        if offer.complaint:
            return f"on rank {rank}, {offer.complaint}"
    return next(
        f"{field} is {value} on rank {rank} and {first} on rank {members[0]}, but they must match"
        for rank, offer in by_rank.items()
        for field, value, first in zip(_Offer._fields, offer, offers[0], strict=True)
        if value != first
    )


def _gpu_for(tensor: object) -> torch.device:
    return tensor.device if isinstance(tensor, Tensor) and tensor.is_cuda else torch.device("cuda")


def _as_bytes(tensor: Tensor) -> Tensor:
    """No backend has every dtype, but all have this one."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
