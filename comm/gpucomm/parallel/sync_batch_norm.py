"""Batch normalisation over the whole batch of a DataParallel."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gpucomm.parallel.meeting import current_seat

M = TypeVar("M", bound=nn.Module)
_CONVERTIBLE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class SyncBatchNorm(_BatchNorm):
    """BatchNorm whose statistics cover all the replicas of a `gpucomm.DataParallel`.

    It takes the arguments of `torch.nn.BatchNorm1d`, and inputs of shape (N, C, ...). In evaluation
    mode, and outside DataParallel, it is ordinary BatchNorm.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._identity = object()  # what the replicas of one layer have in common

    @classmethod
    def convert(cls, module: M) -> M:
        """Return `module` with each BatchNorm1d, 2d and 3d in it replaced by this class.

        The new layers keep the old ones' parameters, buffers and hooks, so optimizers and
        checkpoints stay valid.
        """
        replacements: dict[nn.Module, Any] = {
            layer: cls._from_layer(layer, name or "module")
            for name, layer in module.named_modules()
            if isinstance(layer, _BatchNorm) and not isinstance(layer, cls | nn.SyncBatchNorm)
        }
        for parent in list(module.modules()):
            for name, child in list(parent._modules.items()):
                if child in replacements:
                    setattr(parent, name, replacements[child])
        converted: M = replacements.get(module, module)
        return converted

    @classmethod
    def _from_layer(cls, layer: _BatchNorm, name: str) -> nn.Module:
        if type(layer) not in _CONVERTIBLE:
            raise TypeError(
                f"gpucomm.SyncBatchNorm.convert: {name} is a {type(layer).__name__}, but only "
                "BatchNorm1d, 2d and 3d themselves can be replaced without changing the model"
            )
        converted = copy.copy(layer)
        converted.__class__ = cls
        vars(converted)["_identity"] = object()
        return converted

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.size(1) != self.num_features:
            raise ValueError(
                f"gpucomm.SyncBatchNorm: the input has shape {list(input.shape)}, "
                f"but must have shape (N, {self.num_features}, ...)"
            )

    @property
    def uses_batch(self) -> bool:
        return self.training or self.running_mean is None

    def forward(self, input: Tensor) -> Tensor:
        if not self.uses_batch or not vars(self).get("_is_replica"):
            return super().forward(input)
        self._check_input_dim(input)
        dims = [0, *range(2, input.dim())]
        by_channel = [1, -1] + [1] * (input.dim() - 2)

        # Centring first avoids cancellation, and leaves one tensor for backward to keep.
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        origin = wide.detach().mean(dims).nan_to_num()
        centred = wide - origin.view(by_channel)
        count, mean, variance = self._statistics(centred, origin, dims)

        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        shift = (origin - mean) * scale
        if self.bias is not None:
            shift = shift + self.bias
        if self.training and self.track_running_stats:
            self._update_running_statistics(count, mean, variance)
        scale, shift = (factor.to(wide.dtype).view(by_channel) for factor in (scale, shift))
        return torch.addcmul(shift, centred, scale).to(input.dtype)

    def _statistics(self, centred: Tensor, origin: Tensor, dims: list[int]) -> tuple[Tensor, ...]:
        """The count, mean and biased variance of each channel, over all replicas."""
        origin = origin.double()
        count = centred.numel() // self.num_features
        first = centred.sum(dims).double()
        second = centred.square().sum(dims).double()
        sums = [
            torch.full_like(first, count),
            first + count * origin,
            second + origin * (2 * first + count * origin),
        ]
        counts, total, total_of_squares = self._sum_over_replicas(torch.stack(sums))
        mean = total / counts
        return counts, mean, (total_of_squares / counts - mean.square()).clamp(min=0)

    def _sum_over_replicas(self, sums: Tensor) -> Tensor:
        earlier: list[Tensor] = vars(self).setdefault("_totals", [])
        if seat := current_seat.get():
            total = seat.meeting.sum(seat.rank, self._identity, sums)
            earlier.append(total.detach().requires_grad_(total.requires_grad))
            return total
        # Checkpointing is running this replica again, alone. The non-reentrant kind needs only the
        # same values, since backward follows the first run's graph.
        if len(earlier) == 1 and earlier[0].requires_grad == sums.requires_grad:
            return earlier[0]
        raise RuntimeError(
            "gpucomm.SyncBatchNorm: a replica ran without the others. Use gpucomm.DataParallel, "
            "and checkpoint with use_reentrant=False, with each layer called once in a forward"
        )

    @torch.no_grad()
    def _update_running_statistics(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        unbiased = variance * count / (count - 1)
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            assert running is not None
            running.add_(((value - running) * weight).to(running.dtype))


def have_meetings(classes: Iterable[type]) -> bool:
    """Whether the replicas of a model with these classes of layers wait for each other."""
    return any(issubclass(cls, SyncBatchNorm) for cls in classes)
