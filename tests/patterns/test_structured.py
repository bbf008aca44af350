"""N:M and blocks: every mask that a pattern allows is reachable, and no other."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Conv1D, assert_equal, batches_of, masked_by_hand, sorted_mask, unchanged
from torch import nn

import torchprune_ds as tds
from torchprune_ds import kernels, testing
from torchprune_ds.experiments import mlp
from torchprune_ds.kernels.bits import unpack_bits, with_signs


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.is_transposed = nn.Parameter(torch.randn(2, 8, 6)), True

    def forward(self, x):
        return x @ self.weight


def channels_last(layer):
    return layer.to(memory_format=torch.channels_last)


# A layer of 6 outputs and 8 inputs a group, its weight as (..., outputs, inputs), and an input.
LAYERS = {
    "Linear": (lambda: nn.Linear(8, 6), lambda w: w, (3, 8)),
    "Conv1D": (lambda: Conv1D(8, 6), torch.t, (3, 8)),
    "Conv2d": (lambda: nn.Conv2d(8, 6, 3), lambda w: w.permute(2, 3, 0, 1), (2, 8, 4, 4)),
    "channels last": (
        lambda: channels_last(nn.Conv2d(8, 6, 2)),
        lambda w: w.permute(2, 3, 0, 1),
        (2, 8, 3, 3),
    ),
    "ConvTranspose": (
        lambda: channels_last(nn.ConvTranspose2d(16, 12, 2, groups=2)),
        lambda w: w.unflatten(0, (2, 8)).permute(0, 3, 4, 2, 1),
        (2, 16, 3, 3),
    ),
    "experts": (Experts, lambda w: w.mT, (3, 8)),
}


def largest_in_groups(scores, keep, size):
    """Along the last axis, by Python's stable sort."""
    rows = scores.abs().reshape(-1, size).tolist()
    tops = [sorted(range(size), key=lambda i, row=row: -row[i])[:keep] for row in rows]
    return torch.tensor([[i in top for i in range(size)] for top in tops]).view(scores.shape)


def tiles(matrix, outputs, inputs):
    return matrix.unfold(-2, outputs, outputs).unfold(-2, inputs, inputs).flatten(-2)


def method_of(layer):
    return layer.parametrizations.weight[0]


@settings(max_examples=40)
@pytest.mark.parametrize("choice", ["auto", "portable"])
@given(
    data=st.data(),
    size=st.sampled_from([2, 3, 4, 8, 40]),
    axis=st.integers(0, 1),
    last=st.booleans(),
)
def test_the_kernel_against_a_stable_sort(choice, two_threads, data, size, axis, last):
    shape = [data.draw(st.sampled_from([1, 3, 37])) for _ in range(2)] + [2, 1]
    shape[axis] *= size
    scores, keep = data.draw(testing.scores(tuple(shape))), data.draw(st.integers(1, size - 1))
    with tds.use_kernels(choice):
        bits = kernels.select_in_groups(scores, keep, size, axis, last)
    expected = largest_in_groups(scores.movedim(axis, -1), keep, size).movedim(-1, axis)
    assert_equal(unpack_bits(bits, scores.shape, last), expected)
    assert_equal(with_signs(torch.ones(shape), bits, last) < 0, scores < 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_kernel_on_several_threads_and_on_a_nan(axis, two_threads):
    scores = torch.randint(-3, 4, (404, 1004)).float()
    expected = largest_in_groups(scores.movedim(axis, -1), 2, 4).movedim(-1, axis)
    assert_equal(
        unpack_bits(kernels.select_in_groups(scores, 2, 4, axis, False), scores.shape), expected
    )
    scores[-1, -1] = torch.nan
    with pytest.raises(RuntimeError, match="finite"):
        kernels.select_in_groups(scores, 2, 4, axis, False)


@settings(max_examples=10)
@pytest.mark.parametrize("name", LAYERS)
@given(data=st.data(), group=st.sampled_from([(2, 4), (1, 2), (3, 8)]))
def test_any_scores_give_n_of_every_m_inputs(name, data, group):
    build, as_matrix, _ = LAYERS[name]
    layer = tds.double_score(build(), pattern="{}:{}".format(*group))
    scores = method_of(layer).scores
    scores.data.copy_(data.draw(testing.scores(tuple(scores.shape))))
    assert_equal(as_matrix(layer.weight != 0), largest_in_groups(as_matrix(scores), *group))


@settings(max_examples=10)
@pytest.mark.parametrize("name", LAYERS)
@given(data=st.data(), block=st.sampled_from([(2, 4), (3, 2), (1, 8), (6, 1)]))
def test_any_scores_give_whole_blocks(name, data, block):
    build, as_matrix, _ = LAYERS[name]
    layer = tds.double_score(build(), pattern=block)
    scores, rivals = method_of(layer).scores, method_of(layer).competitors
    scores.data.copy_(data.draw(testing.scores(tuple(scores.shape))))
    kept = tiles(as_matrix(layer.weight != 0), *block)
    assert_equal(kept.all(-1), kept.any(-1))
    assert kept.all(-1).sum() == sorted_mask(scores, rivals).sum()


@pytest.mark.parametrize(
    ("pattern", "count"), [("2:4", 6**2), ("1:2", 2**4), ((2, 2), 2**2), ((1, 2), 2**4)]
)
def test_exactly_the_allowed_masks_are_reached(pattern, count):
    reached = set()
    for flags in itertools.product([False, True], repeat=8):
        wanted = torch.tensor(flags).view(2, 4)
        layer = tds.double_score(nn.Linear(4, 2), pattern=pattern, start={"weight": wanted})
        mask = tds.masks(layer)["weight"]
        assert method_of(layer).pattern.allows(wanted) == torch.equal(mask, wanted)
        reached.add(tuple(mask.flatten().tolist()))
    assert len(reached) == count


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("pattern", ["2:4", (2, 4)])
@pytest.mark.parametrize("route", ["eager", "compiled", "bfloat16"])
def test_the_output_and_both_gradients(name, pattern, route):
    build, as_matrix, shape = LAYERS[name]
    dtype = torch.bfloat16 if route == "bfloat16" else torch.float32
    plain, x = build().to(dtype), torch.randn(shape, dtype=dtype)
    layer = tds.double_score(copy.deepcopy(plain), pattern=pattern, train_weights=True)
    masks = tds.masks(layer)
    twin = masked_by_hand(plain, masks)
    torch.compiler.reset()
    runner = (
        torch.compile(layer, fullgraph=True, backend="aot_eager") if route == "compiled" else layer
    )
    outputs = [model(x) for model in (runner, twin)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()
    assert list(masks) == ["weight"]
    original = layer.parametrizations.weight.original
    torch.testing.assert_close(original.grad, twin.weight.grad * masks["weight"])
    slope = as_matrix(twin.weight.grad.float() * plain.weight.float())
    slope = slope if pattern == "2:4" else tiles(slope, *pattern).sum(-1)
    actual = method_of(layer).scores.grad
    torch.testing.assert_close(
        actual.flatten().sort().values, slope.flatten().sort().values, rtol=1e-4, atol=1e-4
    )


def test_a_dense_start_keeps_the_largest_weights():
    layer = nn.Linear(8, 6)
    expected = largest_in_groups(layer.weight, 2, 4)
    assert_equal(tds.masks(tds.edge_popup(layer, pattern="2:4", start="dense"))["weight"], expected)
    layer = nn.Linear(8, 6)
    sizes = tiles(layer.weight.abs(), 2, 2).sum(-1)
    mask = tds.masks(tds.edge_popup(layer, pattern=(2, 2), start="dense"))["weight"]
    assert_equal(tiles(mask, 2, 2).all(-1), sizes > sizes.median())


CASES = [
    (tds.double_score, {"pattern": "2:4"}, 0.5),
    (tds.edge_popup, {"pattern": "1:4", "start": "dense"}, 0.25),
    (tds.double_score, {"pattern": (2, 2), "amount": 0.75}, 0.25),
    (tds.edge_popup, {"pattern": (1, 4)}, 0.5),
    (tds.double_score, {"pattern": (4, 4)}, None),
]


@pytest.mark.parametrize(("attach", "options", "density"), CASES)
def test_it_learns_is_exact_at_every_step_and_goes_through_a_ticket(
    attach, options, density, tmp_path
):
    def build():
        return mlp(8, 128, 4)

    def check(state):
        assert density in (None, tds.summary(model).density)
        assert all(m.pattern.allows(m.mask) for m in map(method_of, (model[1], model[3])))

    model, hook = attach(tds.init_weights(build(), 0), **options), tds.Hook()
    hook.after_step, batches = check, batches_of((8,), count=30)
    before = tds.evaluate(model, batches).loss
    tds.fit(model, batches, epochs=3, hooks=[hook])
    assert tds.evaluate(model, batches).loss < 0.9 * before
    tds.save_ticket(model, tmp_path / "ticket")
    for other in (build(), attach(build(), **options)):
        assert_equal(
            tds.load_ticket(other, tmp_path / "ticket")(batches[0][0]), model(batches[0][0])
        )
    with (
        unchanged(other := attach(build(), pattern="7:8")),
        pytest.raises(tds.TicketError, match="7:8"),
    ):
        tds.load_ticket(other, tmp_path / "ticket")


@pytest.mark.parametrize(("pattern", "bits"), [("2:4", 0.68), ((16, 16), 0.04)])
def test_a_ticket_is_as_much_smaller_as_the_pattern_allows(pattern, bits, tmp_path):
    tds.save_ticket(tds.double_score(nn.Linear(1024, 1024), pattern=pattern), tmp_path / "ticket")
    assert 8 * (tmp_path / "ticket").stat().st_size < bits * 1024**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "2:4"}, "3.weight has 6 inputs"),
        ({"pattern": (4, 2)}, "1.weight has 6 outputs"),
        ({"pattern": "1:2", "include": "*.bias"}, "1.bias is not a matrix"),
        ({"pattern": "1:2", "amount": 0.5}, "takes no amount"),
        ({"pattern": (2, 2), "amount": 3}, "multiple of a block's 4"),
        *(({"pattern": bad}, "0 < N < M") for bad in ("0:2", "4:2", "1:1000")),
        *(({"pattern": bad}, "pattern must be") for bad in ("2x4", 4, (2,), (0, 2), (2.0, 2))),
    ],
)
@pytest.mark.parametrize("attach", [tds.double_score, tds.edge_popup])
def test_a_misfit_is_named_and_changes_nothing(attach, options, message):
    with unchanged(model := mlp(8, 6, 2)), pytest.raises(ValueError, match=message):
        attach(model, **options)


def test_one_tensor_and_torch_func():
    layer = Conv1D(8, 6)
    method = tds.DoubleScorePruning.apply(layer, "weight", pattern="1:4")
    assert_equal(method.mask.T, largest_in_groups(method.scores.T, 1, 4))
    stack = torch.randn(3, 8, 6)
    masked = torch.vmap(
        lambda s: torch.func.functional_call(method, {"scores": s}, torch.ones(8, 6))
    )(stack)
    assert_equal(masked.mT.bool(), largest_in_groups(stack.mT, 1, 4))
