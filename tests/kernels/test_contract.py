"""Every implementation against the stable sort."""

import importlib.util

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_equal, sorted_mask, sorted_top_k

import torchprune_ds as tds
from torchprune_ds import kernels, testing
from torchprune_ds.kernels import portable
from torchprune_ds.kernels.bits import has_channels_last

GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
SHAPES = testing.shapes() | st.sampled_from([(64,), (65,), (1500,), (3, 3000)])


@pytest.fixture(
    params=[
        ("auto", "cpu"),
        ("portable", "cpu"),
        pytest.param(("portable", "cuda"), marks=needs_gpu),
        pytest.param(("triton", "cuda" if GPU else "cpu"), marks=needs_triton),
    ],
    ids="-".join,
)
def device(request):
    name, device = request.param
    with tds.use_kernels(name):
        yield device


def keep_top_k(values, scores, competitors, keep, signed):
    last = has_channels_last(scores)
    return kernels.apply(values, kernels.select(scores, competitors, keep, signed, last), last)


def laid_out(tensor, channels_last):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


@settings(max_examples=30)
@given(st.data(), SHAPES, st.booleans(), st.booleans())
def test_a_selection_has_the_documented_bits(device, data, shape, signed, last):
    scores, last = data.draw(testing.scores(shape)), last and len(shape) == 4
    keep = data.draw(st.integers(0, scores.numel()))
    rows = sorted_top_k([scores if signed else scores.abs()], keep)[0], (scores < 0) & (not signed)
    bits = kernels.select(scores.to(device), None, torch.tensor(keep), signed, last).cpu().numpy()
    for row, flags in zip(bits.reshape(2, -1), rows, strict=True):
        flat = (flags.permute(0, 2, 3, 1) if last else flags).flatten().tolist()
        assert np.unpackbits(row, bitorder="little").tolist() == flat + [0] * (-len(flat) % 64)


@settings(max_examples=40)
@given(st.data(), SHAPES, st.booleans(), st.booleans(), st.sampled_from(testing.FLOAT_DTYPES))
def test_keep_top_k(device, data, shape, signed, competes, dtype):
    tensors = data.draw(testing.scores((1 + competes, *shape))).unbind()
    keep = data.draw(st.integers(0, sum(t.numel() for t in tensors)))
    values = torch.randn(shape).to(dtype)
    mask = sorted_top_k([t if signed else t.abs() for t in tensors], keep)[0]
    rivals = tensors[1].to(device) if competes else None
    result = keep_top_k(values.to(device), tensors[0].to(device), rivals, keep, signed).cpu()
    assert_equal(result, torch.where(mask, values, 0))
    assert not result.signbit()[~mask].any()


@settings(max_examples=25)
@given(
    st.data(), st.lists(st.integers(0, 90) | st.just(5000), min_size=1, max_size=4), st.booleans()
)
def test_split(device, data, sizes, signed):
    tensors = data.draw(testing.scores((sum(sizes),))).split(sizes)
    keep = data.draw(st.integers(0, sum(sizes)))
    masks = sorted_top_k([t if signed else t.abs() for t in tensors], keep)
    counts = kernels.split([t.to(device) for t in tensors], keep, signed)
    assert counts.tolist() == [int(mask.sum()) for mask in masks]


@settings(max_examples=20)
@given(st.data(), SHAPES, st.sampled_from(testing.FLOAT_DTYPES), st.booleans())
def test_score_gradient(device, data, shape, dtype, last):
    scores, last = data.draw(testing.scores(shape)), last and len(shape) == 4
    grad, weight = torch.randn(2, *shape).to(dtype)
    selection = kernels.select(scores.to(device), None, 0, False, last)
    given = grad.to(device), laid_out(weight, last).to(device)
    result = kernels.score_gradient(*given, selection, last)
    assert_equal(result.cpu(), grad.float() * weight.float() * ((scores >= 0) * 2 - 1))


@pytest.mark.parametrize("levels", [3, 10_000])
def test_layout_does_not_change_the_tie_rule(device, levels):
    S, T, W = torch.randint(1, levels, (3, 8, 6, 3, 3)).float().to(device)
    expected = W.cpu() * sorted_mask(S, T)
    last = [t.contiguous(memory_format=torch.channels_last) for t in (W, S, T)]
    transposed = [t.mT.contiguous().mT for t in (W, S, T)]
    for tensors in (last, transposed, [last[0], S, T], [W, *last[1:]]):
        result = keep_top_k(*tensors, S.numel(), False)
        assert_equal(result.cpu(), expected)
        assert result.stride() == tensors[0].stride()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", [(0, 3), (0, 199), (1, 70)])
def test_a_non_finite_score_is_an_error(device, bad, where):
    if device == "cuda":
        pytest.skip("a failed assertion on the device ends the CUDA context")
    scores = torch.rand(2, 200)
    scores[where] = bad
    with pytest.raises(RuntimeError, match="must be finite"):
        keep_top_k(torch.ones(200), *scores, 200, False)
    with pytest.raises(RuntimeError, match="must be finite"):
        kernels.split(list(scores), 200, True)


@needs_gpu
@pytest.mark.parametrize("name", ["portable", "triton"])
@pytest.mark.parametrize("amount", [None, 0.9])
def test_a_cuda_step_never_waits_for_the_device(name, amount):
    model = tds.double_score(torch.nn.Linear(300, 300).cuda(), amount=amount)
    x = torch.randn(4, 300, device="cuda")
    with tds.use_kernels(name):
        model(x).sum().backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert tds.score_parameters(model)[0].grad.any()


@needs_gpu
@pytest.mark.parametrize("name", ["portable", "triton"])
def test_a_cuda_graph_follows_the_scores(name):
    W, S, T = torch.rand(3, 100_000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with tds.use_kernels(name):
        keep_top_k(W, S, T, len(S), False)
        with torch.cuda.graph(graph):
            result = keep_top_k(W, S, T, len(S), False)
    S.normal_()
    graph.replay()
    assert_equal(result.cpu(), W.cpu() * sorted_mask(S, T))


def test_the_portable_path_reads_no_value_on_the_host():
    # A meta tensor has no values, so any read would raise.
    W, S, T = torch.empty(3, 5, 7, device="meta")
    assert portable.apply(W, portable.select(S, T, 35, False, False), False).shape == (5, 7)
    assert portable.split([S, T], 9, False).shape == (2,)


@pytest.mark.parametrize("last", [False, True])
def test_the_operators_are_well_formed(last):
    W, S, T = (laid_out(torch.rand(2, 3, 4, 5), last) for _ in range(3))
    bits, ops = kernels.select(S, T, 120, False, last), torch.ops.torchprune_ds
    for operator, *arguments in (
        (ops.select, S, T, torch.tensor(120), False, last),
        (ops.split, [S, T], 20, False),
        (ops.apply, W, bits, last),
        (ops.score_gradient, T.contiguous(), W, bits, last),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_unknown_kernels():
    with pytest.raises(ValueError, match="portable"), tds.use_kernels("fast"):
        pass
