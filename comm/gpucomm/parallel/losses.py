"""Computing a loss on each replica, in parts that add up to the whole batch's."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gpucomm.parallel import known_losses
from gpucomm.parallel.inputs import rows_in
from gpucomm.parallel.markers import Split

# Keywords that no module takes.
_OPTIONS = "the criterion's options"
_ROWS = "an empty tensor with the batch's rows"


def loss_of(
    step: Callable[[nn.Module, dict[str, Any]], Any],
    module: nn.Module,
    criterion: Callable[..., Any],
    target: Any,
    dim: int,
    arguments: Any,
) -> Tensor:
    """`step(module, keywords)` runs a module on the replicas, and joins its outputs."""
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(
            f"gpucomm.DataParallel.loss: criterion is {criterion!r}, but must be a function or a "
            "module, such as torch.nn.CrossEntropyLoss()"
        )
    known = known_losses.recognise(criterion)
    if known is None:
        rows = rows_in((arguments, target), dim)
        counter = None if rows is None else Split(torch.empty(rows, 0, device="cpu"), 0)
        parts = step(_WithCriterion(module, criterion, dim), {"target": target, _ROWS: counter})
    else:
        options = known.marked_options(target, dim)
        with_loss = _WithKnownLoss(module, known.function, known.reduction)
        parts = step(with_loss, {"target": target, _OPTIONS: options})
    if isinstance(parts, Tensor):
        return parts
    pairs, dtype = parts
    total, weight = pairs.sum(0).unbind()
    loss: Tensor = total if known and known.reduction == "sum" else total / weight
    return loss.to(dtype)


class _WithKnownLoss(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[..., Tensor], reduction: str) -> None:
        super().__init__()
        self.module, self._function, self._reduction = module, function, reduction

    def forward(self, /, *inputs: Any, target: Tensor, **kwargs: Any) -> Any:
        loss = known_losses.KnownLoss(self._function, kwargs.pop(_OPTIONS), self._reduction)
        output = self.module(*inputs, **kwargs)
        losses = loss.unreduced(output, target)
        if self._reduction == "none":
            return losses
        return _part(losses, loss.weight_of(losses, target))


class _WithCriterion(nn.Module):
    def __init__(self, module: nn.Module, criterion: Callable[..., Any], dim: int) -> None:
        super().__init__()
        self.module, self.criterion, self._dim = module, criterion, dim

    def forward(self, /, *inputs: Any, target: Any, **kwargs: Any) -> Any:
        rows = kwargs.pop(_ROWS)
        result = self.criterion(self.module(*inputs, **kwargs), target)
        match result:
            case (Tensor(ndim=0) as total, (Tensor(ndim=0) | Real()) as weight):
                return _part(total, weight)  # type: ignore[arg-type]
            case Tensor() if result.dim() > 0 and self._are_by_row(result, target, rows):
                return _part(result, result.numel())
        found = (
            f"a tensor of shape {list(result.shape)}"
            if isinstance(result, Tensor)
            else f"a {type(result).__name__}"
        )
        raise ValueError(
            f"gpucomm.DataParallel.loss: criterion returned {found}, whose weight in the whole "
            "batch is unknown. It must return the losses of each row, or a pair of scalars "
            "(sum of the losses, what to divide it by)"
        )

    def _are_by_row(self, losses: Tensor, target: Any, rows: Tensor | None) -> bool:
        """Averaging anything else, such as a loss for each class, would depend on the split."""
        if rows is None or (isinstance(target, Tensor) and losses.numel() == target.numel()):
            return True
        return losses.size(self._dim if losses.dim() > abs(self._dim) else 0) == len(rows)


def _part(losses: Tensor, weight: Tensor | float) -> tuple[Split, torch.dtype]:
    """A replica's sum and weight, as one row. float64 holds any count exactly."""
    if losses.is_complex():
        raise TypeError(
            f"gpucomm.DataParallel.loss: the loss has dtype {losses.dtype}, but must be real"
        )
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    dtype = losses.dtype if losses.is_floating_point() else total.dtype
    total = total.double()
    weight = weight.to(total) if isinstance(weight, Tensor) else total.new_full((), weight)
    return Split(torch.stack([total, weight])[None], 0), dtype
