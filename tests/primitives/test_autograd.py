import pytest
import torch
from calls import each_call
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import gpucomm


@each_call
def test_first_and_second_derivatives(ranks, call):
    check_derivatives(ranks, call, torch.float64)


@each_call
def test_complex_derivatives(four_ranks, call):
    check_derivatives(four_ranks, call, torch.complex128)


def check_derivatives(ranks, call, dtype):
    def function(*inputs):
        results = call([x.to(rank) for x, rank in zip(inputs, ranks, strict=True)], ranks)
        return torch.cat([(result * result).flatten().cpu() for result in results])

    inputs = [torch.randn(len(ranks), 3, dtype=dtype, requires_grad=True) for _ in ranks]
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@each_call
def test_a_loss_on_one_result_alone(ranks, call):
    def loss(*inputs):
        return (
            call([x.to(rank) for x, rank in zip(inputs, ranks, strict=True)], ranks)[-1].sum().cpu()
        )

    inputs = [torch.randn(len(ranks), 3, dtype=torch.float64, requires_grad=True) for _ in ranks]
    assert gradcheck(loss, inputs, fast_mode=True)


def test_unused_pieces_count_as_zeros(four_ranks):
    x = torch.ones(4, device=four_ranks[0], requires_grad=True)
    gpucomm.scatter(x, four_ranks)[2].sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 0]


def test_results_may_be_changed_in_place(four_ranks):
    x = torch.ones(4, device=four_ranks[0], requires_grad=True)
    copies = [*gpucomm.broadcast(x, four_ranks), *gpucomm.scatter(x, four_ranks)]
    copies += gpucomm.broadcast_coalesced([x, x], four_ranks)[0]
    gpucomm.gather([copy.mul_(2) for copy in copies], 0, None).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1] * 4, [14] * 4)


def test_only_results_of_tracked_tensors_are_tracked(four_ranks):
    tensors = [torch.ones(2, device=four_ranks[0], requires_grad=flag) for flag in (True, False)]
    by_rank = gpucomm.broadcast_coalesced(tensors, four_ranks)
    for results in [*by_rank, gpucomm.reduce_add_coalesced(by_rank, None)]:
        assert [result.requires_grad for result in results] == [True, False]


def test_writing_out_invalidates_a_saved_tensor(four_ranks):
    saved = torch.ones(2, device=four_ranks[1])
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    gpucomm.broadcast(torch.zeros(2, device=four_ranks[0]), out=[saved])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", ["prod", "min", "max"])
@pytest.mark.parametrize("call", [gpucomm.all_reduce, gpucomm.reduce_scatter])
def test_a_reduction_with_no_gradient_raises(call, op):
    inputs = [torch.ones(2), torch.ones(2, requires_grad=True)]
    with pytest.raises(ValueError, match=f"op '{op}' is not differentiable"):
        call(inputs, op)
    with torch.no_grad():
        assert call(inputs, op)[0][0] == 1


def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="tensor has a tangent"):
        gpucomm.broadcast(forward_ad.make_dual(torch.ones(2), torch.ones(2)), ["cpu"] * 2)
