"""Masks and gradients on tensors large and small, and the memory that they leave alone."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_equal, sorted_top_k
from torch import nn

import torchprune_ds as tds
from torchprune_ds.masking.straight_through import straight_through
from torchprune_ds.patterns.entries import Entries

SHAPES = [(5, 3, 2, 2), (173, 171, 3, 3), (64, 1024, 1, 1), (37, 67, 3, 3, 3)]


def laid_out(tensor, channels_last):
    last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return tensor.clone(memory_format=last if channels_last else torch.contiguous_format)


@settings(max_examples=40)
@given(st.data(), st.sampled_from(SHAPES), st.sampled_from([1, 4, 3000, 10**7]), st.booleans())
def test_masks_and_gradients_against_the_definition(two_threads, data, shape, levels, last):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def values():
        return torch.randint(levels, shape).add(1).float()

    W = draw(torch.sign, torch.clone, torch.Tensor.bfloat16, torch.Tensor.half)(torch.randn(shape))
    W = laid_out(W, last).requires_grad_(draw(False, True))
    S = laid_out(values() * torch.randn(shape).sign(), last).requires_grad_()
    T = draw(lambda t: None, torch.clone, lambda t: t.view(-1).sort().values.view(shape).clone())(
        values()
    )
    signed = draw(False, True)
    keep = round(S.numel() * draw(0, 0.1, 0.5, 1))
    # The second step starts from the first one's threshold, and the third has to leave it.
    for shift in (0, 1, levels // 3):
        ranked = [S if signed else S.abs(), *([] if T is None else [T])]
        mask = sorted_top_k(ranked, keep)[0]
        masked = straight_through(W, S, T, keep, Entries(signed))
        assert_equal(masked, W * mask)
        slope = laid_out(torch.randn(shape), draw(last, not last)).to(W.dtype)
        W.grad = S.grad = None
        (masked * slope).sum().backward()
        signs = 1 if signed else torch.where(S < 0, -1, 1)
        assert_equal(S.grad, slope.float() * W.float() * signs)
        assert_equal(W.grad, slope * mask if W.requires_grad else None)
        S.data[::2] += shift


@pytest.fixture
def layer():
    return tds.double_score(tds.init_weights(nn.Linear(520, 520, bias=False), 0))


class Giving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, grad):
        ctx.grad = grad
        return x.sum()

    @staticmethod
    def backward(ctx, _):
        return ctx.grad(), None


def hooked(register):
    def backward(weight, slope, held):
        register(weight, held.append)
        (weight * slope).sum().backward()

    return backward


def given_as(alias):
    def backward(weight, slope, held):
        held.append(slope.clone())
        Giving.apply(weight, lambda: alias(held[0])).backward()

    return backward


def passed_to_backward(weight, slope, held):
    held.append(slope.clone())
    weight.backward(held[0])


def shared_by_a_sum(weight, slope, held):
    other = torch.zeros_like(weight, requires_grad=True)
    ((other * 1 + weight) * slope).sum().backward()
    held.append(other.grad)


def asked_for_too(weight, slope, held):
    (scores,) = [node.variable for node, _ in weight.grad_fn.next_functions if node]
    grad, scores.grad = torch.autograd.grad((weight * slope).sum(), [weight, scores])
    held.append(grad)


def retained(weight, slope, held):
    weight.retain_grad()
    (weight * slope).sum().backward()
    held.append(weight.grad)


HOLDERS = [
    hooked(lambda weight, hold: weight.register_hook(hold)),
    hooked(lambda weight, hold: weight.register_hook(lambda g: hold(g.detach()))),
    hooked(lambda weight, hold: weight.register_hook(lambda g: hold(g.untyped_storage()))),
    hooked(lambda weight, hold: weight.register_hook(lambda g: hold(torch.from_dlpack(g)))),
    hooked(lambda weight, hold: weight.grad_fn.register_prehook(lambda gs: hold(gs[0]))),
    hooked(lambda weight, hold: weight.grad_fn.register_hook(lambda _, gs: hold(gs[0].clone()))),
    given_as(lambda grad: grad),
    given_as(lambda grad: grad.t().t()),
    given_as(torch.Tensor.detach),
    given_as(lambda grad: torch.from_numpy(grad.numpy())),
    given_as(torch.from_dlpack),
    passed_to_backward,
    shared_by_a_sum,
    asked_for_too,
    retained,
]


@pytest.mark.parametrize("backward", HOLDERS)
def test_a_gradient_that_anyone_else_can_see_is_left_alone(layer, backward):
    slope, held = torch.randn(520, 520), []
    backward(layer.weight, slope, held)
    original = layer.parametrizations.weight.original
    assert_equal(tds.score_parameters(layer)[0].grad, slope * original)
    layer.zero_grad()
    layer(torch.ones(520))
    seen = torch.tensor([]).set_(held[0]) if isinstance(held[0], torch.UntypedStorage) else held[0]
    assert_equal(seen.view(520, 520), slope)


def test_a_loss_that_is_kept_holds_no_mask(layer):
    weight = layer.weight
    bits, loss = weakref.ref(weight.grad_fn.saved_tensors[1].untyped_storage()), weight.sum()
    del weight
    loss.backward(retain_graph=True)
    loss.backward()
    gc.collect()
    assert bits() is None
    original = layer.parametrizations.weight.original
    assert_equal(tds.score_parameters(layer)[0].grad, 2 * original)


def test_a_second_derivative_uses_the_same_mask():
    S = laid_out(torch.randint(3, (6, 4, 2, 2)).float(), True)
    W = torch.randn_like(S).requires_grad_()
    mask = sorted_top_k([S], 40)[0]
    cubes = straight_through(W, S, None, 40) ** 3
    (first,) = torch.autograd.grad(cubes.sum(), W, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), W)[0], 6 * W * mask)


def test_a_tensor_that_is_still_held_is_never_overwritten():
    layer = tds.double_score(nn.Linear(520, 520, bias=False))
    (scores,) = tds.score_parameters(layer)
    held = []
    for hold in (lambda: layer.weight, lambda: layer.weight.detach()[1:], lambda: scores.grad):
        for _ in range(2):
            layer.zero_grad()
            scores.data.uniform_(0, 0.06)
            layer(torch.randn(2, 520)).sum().backward()
            held.append((tensor := hold(), tensor.clone()))
    assert all(torch.equal(tensor, copy) for tensor, copy in held)


def test_a_change_of_layout_between_the_passes_keeps_the_gradient_right():
    conv = tds.double_score(nn.Conv2d(4, 6, 3, bias=False))
    (scores,), slope = tds.score_parameters(conv), torch.randn(6, 4, 3, 3)
    scores.data.normal_()
    loss = (conv.weight * slope).sum()
    conv.to(memory_format=torch.channels_last)
    loss.backward()
    assert_equal(scores.grad, slope * conv.parametrizations.weight.original * scores.sign())
