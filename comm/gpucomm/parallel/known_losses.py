"""PyTorch's own losses, and what each one's mean divides by."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import _reduction
from torch.nn import functional as F

from gpucomm.parallel.markers import Whole

_Loss = Callable[..., Tensor]

_ELEMENTWISE: dict[type[nn.Module], _Loss] = {
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
    nn.HuberLoss: F.huber_loss,
    nn.KLDivLoss: F.kl_div,
    nn.L1Loss: F.l1_loss,
    nn.MSELoss: F.mse_loss,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
}
# Their `weight` is by class.
_ONE_CLASS: dict[type[nn.Module], _Loss] = {
    nn.CrossEntropyLoss: F.cross_entropy,
    nn.MultiMarginLoss: F.multi_margin_loss,
    nn.NLLLoss: F.nll_loss,
}
_MANY_CLASSES: dict[type[nn.Module], _Loss] = {
    nn.MultiLabelMarginLoss: F.multilabel_margin_loss,
    nn.MultiLabelSoftMarginLoss: F.multilabel_soft_margin_loss,
}
_BY_FORWARD = {
    cls.forward: loss for cls, loss in (_ELEMENTWISE | _ONE_CLASS | _MANY_CLASSES).items()
}
_OPTION_NAMES = {
    loss: list(inspect.signature(loss).parameters)[2:] for loss in _BY_FORWARD.values()
}


class KnownLoss(NamedTuple):
    function: _Loss
    options: dict[str, Any]
    reduction: str

    def marked_options(self, target: Any, dim: int) -> dict[str, Any]:
        """The options as DataParallel's arguments: split only if they have the target's rows."""
        if dim != 0 and (self.reduction == "batchmean" or not self._is_elementwise):
            raise ValueError(
                f"gpucomm.DataParallel.loss: dim is {dim}, but {self.function.__name__} has its "
                "batch along dim 0. Use a criterion that returns the losses of each row"
            )
        return {
            name: value if self._has_rows(value, target, dim) else Whole(value)
            for name, value in self.options.items()
        }

    def _has_rows(self, option: Any, target: Any, dim: int) -> bool:
        return (
            self.function not in _ONE_CLASS.values()
            and isinstance(option, Tensor)
            and isinstance(target, Tensor)
            and option.dim() == target.dim() > 0
            and option.size(dim) == target.size(dim)
        )

    @property
    def _is_elementwise(self) -> bool:
        return self.function in _ELEMENTWISE.values()

    def unreduced(self, output: Any, target: Any) -> Tensor:
        for name, value in (("the module's output", output), ("target", target)):
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"gpucomm.DataParallel.loss: {name} is a {type(value).__name__}, but "
                    f"{self.function.__name__} needs a tensor"
                )
        if self._is_elementwise and target.dim() not in (0, output.dim()):
            raise ValueError(
                f"gpucomm.DataParallel.loss: the output has shape {list(output.shape)} and target "
                f"has {list(target.shape)}, but they must have equally many dimensions, or "
                "broadcasting would pair each row with all the others"
            )
        return self.function(output, target, reduction="none", **self.options)

    def weight_of(self, losses: Tensor, target: Tensor) -> Tensor | int:
        weight: Tensor | None = self.options.get("weight")
        if self.reduction == "batchmean":
            return len(losses)
        if self.function in (F.cross_entropy, F.nll_loss) and not target.is_floating_point():
            target = target.long()
            counts = target != self.options.get("ignore_index", -100)
            return (
                counts.sum()
                if weight is None
                else weight[target * counts].double().where(counts, 0).sum()
            )
        if self.function in (F.l1_loss, F.mse_loss) and weight is not None:
            return weight.double().sum()
        return losses.numel()


def recognise(criterion: Any) -> KnownLoss | None:
    """A loss module with its own forward, a loss function, or a partial with keywords of one."""
    options: dict[str, Any] = {}
    if isinstance(criterion, functools.partial) and not criterion.args:
        criterion, options = criterion.func, dict(criterion.keywords)
    elif isinstance(criterion, nn.Module):
        module, criterion = criterion, _BY_FORWARD.get(getattr(criterion.forward, "__func__", None))  # type: ignore[arg-type]
        if criterion is None or module._forward_hooks or module._forward_pre_hooks:
            return None
        names = _OPTION_NAMES[criterion]
        options = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if not inspect.isfunction(criterion) or criterion not in _OPTION_NAMES:
        return None
    reduction = options.pop("reduction", "mean")
    legacy = options.pop("size_average", None), options.pop("reduce", None)
    if legacy != (None, None):
        reduction = _reduction.legacy_get_string(*legacy)
    allowed = ["mean", "sum", "none", *(["batchmean"] if criterion is F.kl_div else [])]
    if reduction not in allowed:
        raise ValueError(
            f"gpucomm.DataParallel.loss: reduction is {reduction!r}, but must be one of {allowed}"
        )
    return KnownLoss(criterion, options, reduction)
