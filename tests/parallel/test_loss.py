"""`DataParallel.loss` equals the criterion on the whole batch."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from twins import WIDTH, Calls, Twins, batch, mlp

import gpucomm
from machine import CPU, gpus, on_gpus

pytestmark = pytest.mark.filterwarnings("error:gpucomm.DataParallel runs without graphs")

ROWS = 7
BY_CLASS = torch.tensor([0.5, 2, 0, 3])
BY_ELEMENT = torch.linspace(0.1, 2, ROWS * WIDTH).view(ROWS, WIDTH)
CLASSES = torch.tensor([0, 1, 3, 3, 2, 1, 0])
PADDED = torch.tensor([-100, -100, 3, -100, 2, 1, 0])
SHARES = BY_ELEMENT / BY_ELEMENT.sum(1, keepdim=True)
SIGNS = (BY_ELEMENT - 1).sign()


class Renamed(nn.CrossEntropyLoss):
    pass


def partial(function, **options):
    return lambda device: functools.partial(
        function, **{k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    )


KNOWN = {
    "cross_entropy": (nn.CrossEntropyLoss().to, PADDED),
    "subclass": (Renamed(BY_CLASS, label_smoothing=0.1).to, PADDED),
    "function": (lambda _: F.cross_entropy, PADDED),
    "partial": (partial(F.cross_entropy, weight=BY_CLASS, ignore_index=3), CLASSES),
    "probabilities": (nn.CrossEntropyLoss(BY_CLASS).to, SHARES),
    "nll": (nn.NLLLoss(BY_CLASS, ignore_index=0).to, CLASSES),
    "sum": (nn.CrossEntropyLoss(reduction="sum").to, PADDED),
    "none": (nn.CrossEntropyLoss(reduction="none").to, PADDED),
    "mse": (nn.MSELoss().to, SHARES),
    "weighted_mse": (partial(F.mse_loss, weight=BY_ELEMENT), SHARES),
    "weighted_l1": (partial(F.l1_loss, weight=BY_ELEMENT), SHARES),
    "weighted_huber": (partial(F.huber_loss, weight=BY_ELEMENT, delta=0.2), SHARES),
    "smooth_l1": (nn.SmoothL1Loss(beta=0.3).to, SHARES),
    "bce": (nn.BCEWithLogitsLoss(BY_ELEMENT, pos_weight=BY_CLASS).to, SHARES),
    "batchmean": (nn.KLDivLoss(reduction="batchmean", log_target=True).to, SHARES),
    "poisson": (nn.PoissonNLLLoss(full=True).to, BY_ELEMENT),
    "hinge": (nn.HingeEmbeddingLoss(0.3).to, SIGNS),
    "soft_margin": (nn.SoftMarginLoss().to, SIGNS),
    "multi_margin": (nn.MultiMarginLoss(2, weight=BY_CLASS).to, CLASSES),
    "multilabel": (nn.MultiLabelSoftMarginLoss(BY_CLASS).to, SHARES),
    "multilabel_margin": (nn.MultiLabelMarginLoss().to, SIGNS.long()),
}


def check(twins, criterion, target, whole=None, x=None):
    x, target = batch(len(target), twins.device) if x is None else x, target.to(twins.device)
    expected = (whole or criterion)(twins.plain(x), target)
    loss = twins.wrapped.loss(criterion, x, target=target)
    assert_close(loss, expected, equal_nan=True)
    if not loss.isnan().any():
        (loss + expected).sum().backward()
        twins.check_state()


@pytest.mark.parametrize("name", KNOWN)
def test_the_losses_of_pytorch(four_ranks, name):
    criterion_on, target = KNOWN[name]
    twins = Twins(mlp(), four_ranks, graphs=True)
    for _ in range(3):  # eagerly, captured and replayed
        check(twins, criterion_on(four_ranks[0]), target)


@given(st.lists(st.sampled_from([-100, 0, 1, 2, 3]), min_size=1, max_size=12), st.integers(1, 5))
def test_any_padding_on_any_number_of_ranks(classes, count):
    check(Twins(mlp(), [CPU] * count), nn.CrossEntropyLoss(BY_CLASS), torch.tensor(classes))


def test_losses_by_row_and_pairs(ranks):
    def by_row(output, target):
        return (output - target).square().sum(1)

    def weighed(output, target):
        weights = output.sigmoid()[:, 0]
        return (by_row(output, target) * weights).sum(), weights.sum()

    twins = Twins(mlp(), ranks)
    check(twins, by_row, SHARES, lambda *both: by_row(*both).mean())
    check(twins, weighed, SHARES, lambda *both: torch.div(*weighed(*both)))
    check(twins, lambda o, t: (o.sum(), len(t)), SHARES, lambda o, t: o.sum() / ROWS)


def test_a_criterion_with_parameters_is_trained(four_ranks):
    head = Calls(lambda self, output, target: self.a(output) * target).to(four_ranks[0])
    model = gpucomm.DataParallel(nn.Identity(), four_ranks)
    x, target = batch(ROWS, four_ranks[0]), batch(ROWS, four_ranks[0])
    losses = model.loss(head, x, target=target), head(x, target).mean()
    assert_close(*(torch.autograd.grad(loss, head.a.weight) for loss in losses))


def test_half_precision_is_summed_without_overflow():
    x = torch.full((64, 64), 8.0, dtype=torch.float16)
    loss = gpucomm.DataParallel(nn.Identity(), [CPU] * 2).loss(F.mse_loss, x, target=0 * x)
    assert_close(loss, torch.tensor(64, dtype=torch.float16))


def test_a_batch_along_dim_1_and_keywords():
    model = Calls(lambda self, x, criterion: self.a(x) * criterion)
    x = torch.randn(2, 5, WIDTH)
    wrapped = gpucomm.DataParallel(model, [CPU] * 2, dim=1)
    assert_close(wrapped.loss(F.l1_loss, x, target=x, criterion=3), F.l1_loss(model(x, 3), x))
    with pytest.raises(ValueError, match="dim is 1, but cross_entropy"):
        wrapped.loss(F.cross_entropy, x, target=x, criterion=3)


def test_on_one_rank_and_with_no_devices():
    check(Twins(mlp(), [CPU]), F.cross_entropy, PADDED)
    model, x = mlp(), batch(ROWS)
    for device_ids in ([CPU], []):
        wrapper = gpucomm.DataParallel(model, [CPU])
        wrapper.device_ids = device_ids  # empty, as on a machine with no GPU
        assert_close(wrapper.loss(F.nll_loss, x, target=PADDED), F.nll_loss(model(x), PADDED))


@pytest.mark.parametrize(
    ("criterion", "target", "message"),
    [
        (lambda o, t: F.mse_loss(o, t), SHARES, r"shape \[\], whose weight"),
        (lambda o, t: F.mse_loss(o, t)[None], SHARES, r"shape \[1\], whose weight"),
        (lambda o, t: (o - t["y"]).mean()[None], {"y": SHARES}, r"shape \[1\], whose weight"),
        (lambda o, t: (o * t).mean(0), SHARES, r"shape \[4\], whose weight"),
        (lambda o, t: None, SHARES, "a NoneType, whose weight"),
        (nn.MSELoss, SHARES, "criterion is <class"),
        (F.mse_loss, CLASSES.float(), "equally many dimensions"),
        (F.mse_loss, SHARES[:3], "has 7 rows and target has 3"),
        (F.mse_loss, None, "target is a NoneType"),
        (nn.MSELoss(reduction="avg"), SHARES, "reduction is 'avg'"),
    ],
)
def test_what_cannot_be_weighed_is_refused(criterion, target, message):
    twins = Twins(mlp(), [CPU] * 2)
    with pytest.raises((TypeError, ValueError), match=message):
        twins.wrapped.loss(criterion, batch(ROWS), target=target)
    check(twins, F.mse_loss, SHARES)


@on_gpus(2)
def test_the_first_gpu_needs_no_more_memory_than_the_second():
    model = gpucomm.DataParallel(nn.Linear(16, 4096).cuda(), gpus(2))
    x, target = torch.randn(256, 16), torch.randint(4096, (256,))
    before = [torch.cuda.memory_allocated(index) for index in range(2)]
    before[0] -= sum(parameter.nbytes for parameter in model.parameters())
    for index in range(2):
        torch.cuda.reset_peak_memory_stats(index)
    model.loss(F.cross_entropy, x, target=target).backward()
    first, second = (torch.cuda.max_memory_allocated(i) - before[i] for i in range(2))
    assert first < 1.1 * second
