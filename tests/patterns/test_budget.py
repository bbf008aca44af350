"""One amount for many tensors."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_equal,
    batches_of,
    methods_of,
    pairs_of,
    run_python,
    small_mlp,
    sorted_top_k,
    train,
    unchanged,
)
from torch import nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

import torchprune_ds as tds
from torchprune_ds.experiments import mlp


def used_and_expected(model, keep):
    """The masks that a forward pass reads, and those of one sort over all the scores."""
    used = [getattr(model[i], name) != 0 for i in (0, 2) for name in ("weight", "bias")]
    return used, sorted_top_k([method.scores.abs() for method in methods_of(model)], keep)


def by_optimizer(model, optimizer):
    optimizer.step()


def by_hand(model, optimizer):
    for scores in tds.score_parameters(model):
        scores.data -= 0.1 * scores.grad


@pytest.mark.parametrize("update", [by_optimizer, by_hand])
def test_the_count_is_exact_at_every_step_and_the_split_is_learned(update):
    model = tds.double_score(small_mlp(), amount=60)
    assert all(method.competitors is None for method in methods_of(model))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    splits = set()
    for x, y in batches_of(count=12):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        update(model, optimizer)
        used, expected = used_and_expected(model, 33)
        assert_equal(used, expected)
        splits.add(tuple(int(mask.sum()) for mask in used))
    assert len(splits) > 1


@given(st.integers(0, 93), st.integers(1, 5))
def test_edits_and_ties_follow_one_global_ranking(amount, levels):
    model = tds.double_score(small_mlp(), amount=amount)
    for _ in range(2):
        for method in methods_of(model):
            method.scores.data.copy_(torch.randint(-levels, levels, method.shape))
        used, expected = used_and_expected(model, 93 - amount)
        assert_equal(used, expected)
        assert_equal(list(tds.masks(model).values()), expected)


def test_a_peek_at_a_later_layer_does_not_leave_the_split_behind():
    model = tds.double_score(small_mlp(), amount=60)
    model[2].weight.sum()
    for x, _ in batches_of():
        model(x).square().sum().backward()
        by_hand(model, None)
        assert_equal(*used_and_expected(model, 33))


@pytest.mark.parametrize("start", ["random", "dense"])
@pytest.mark.parametrize("seeded_weights", [False, True])
def test_no_layer_starts_empty(start, seeded_weights):
    model = mlp(784, 64, 64, 10)
    if seeded_weights:
        tds.init_weights(model, 0)
    tds.global_unstructured(pairs_of(model), amount=0.9, start=start)
    low, high = (0.05, 0.15) if start == "random" else (0.01, 1)
    assert all(low <= density <= high for density in tds.summary(model).densities.values())


@pytest.mark.parametrize("amount", [0, 0.3, 0.6, 1.0])
def test_the_global_call_starts_from_torchs_mask(amount):
    ours = small_mlp()
    theirs = copy.deepcopy(ours)
    tds.global_unstructured(pairs_of(ours), amount=amount)
    prune.global_unstructured(pairs_of(theirs), prune.L1Unstructured, amount=amount)
    assert_equal(tds.masks(ours), tds.masks(theirs))


def test_but_a_layer_of_small_weights_keeps_its_largest():
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 10))
    small = model[1].weight.data.mul_(1e-6).abs()
    tds.global_unstructured(pairs_of(model), amount=0.5)
    assert_equal(tds.masks(model)["1.weight"], sorted_top_k([small], 10)[0])
    assert tds.summary(model).density == 0.5


def test_importance_scores_start_where_torch_would_prune():
    ours = small_mlp()
    theirs = copy.deepcopy(ours)
    importance = torch.randn(9, 6) ** 3 / 10
    for model, call, method in (
        (ours, tds.global_unstructured, tds.DoubleScorePruning),
        (theirs, prune.global_unstructured, prune.L1Unstructured),
    ):
        call(
            pairs_of(model),
            method,
            importance_scores={(model[0], "weight"): importance},
            amount=0.7,
        )
    assert_equal(tds.masks(ours), tds.masks(theirs))


def test_tensors_need_no_common_parent_and_can_leave_one_by_one():
    first, second = nn.Linear(6, 6), nn.Linear(6, 3)
    tds.global_unstructured(iter([(first, "weight"), (second, "weight")]), amount=0.5)
    train(nn.Sequential(first, second))
    assert first.bias.requires_grad
    prune.remove(first, "weight")
    train(second)
    assert int(first.weight.count_nonzero() + second.weight.count_nonzero()) == 27


def test_a_copy_has_its_own_budget():
    model = tds.double_score(small_mlp(), amount=60)
    with unchanged(model):
        twin = train(copy.deepcopy(model))
    assert_equal(*used_and_expected(twin, 33))


def test_without_an_amount_each_tensor_finds_its_own_density():
    model = small_mlp()
    tds.global_unstructured(pairs_of(model), pruning_method=tds.DoubleScorePruning)
    assert tds.summary(model).density == 1
    assert tds.summary(train(model, epochs=3)).density < 1


def test_prune_then_fine_tune():
    model = small_mlp()
    weight = model[0].weight
    before = weight.detach().clone()
    tds.global_unstructured(pairs_of(model), amount=0.4, train_weights=True)
    assert tds.summary(train(model)).total.kept == 81 - 32
    assert not torch.equal(weight, before)


def test_other_methods_go_to_torch():
    model = small_mlp()
    tds.global_unstructured(pairs_of(model), prune.L1Unstructured, amount=3)
    assert int(model[0].weight_mask.sum() + model[2].weight_mask.sum()) == 78


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tds.global_unstructured([]), "empty"),
        (lambda m: tds.global_unstructured([*pairs_of(m), (m[1], "weight")]), "Tanh.weight"),
        (lambda m: tds.global_unstructured(pairs_of(m), amuont=0.5), "amuont"),
        (
            lambda m: tds.global_unstructured(pairs_of(m), importance_scores={"0": m[0].weight}),
            "not among",
        ),
    ],
)
def test_bad_input_changes_nothing(call, message):
    model = small_mlp()
    with unchanged(model), pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_a_tensor_that_parametrize_strips_takes_its_share_with_it():
    model = tds.double_score(small_mlp(), amount=60)
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    train(model, epochs=3)
    assert int(model[0].weight.count_nonzero()) + tds.summary(model).total.kept == 33


def test_importance_scores_without_an_amount_start_dense_and_in_their_order():
    model, importance = small_mlp(), torch.randn(9, 6)
    tds.global_unstructured(pairs_of(model), importance_scores={(model[0], "weight"): importance})
    assert tds.summary(model).density == 1
    scores = tds.score_parameters(model)[0].flatten()[importance.abs().flatten().argsort()]
    assert (scores.diff() >= 0).all() and scores[0] < scores[-1]


class Branches(nn.ModuleList):
    def forward(self, order):
        return [self[index].weight for index in order]


@pytest.mark.parametrize("route", ["eager", "compiled", "compiled inside"])
def test_any_layer_may_run_first_and_see_an_edit(route):
    model = tds.double_score(Branches(nn.Linear(5, 5, bias=False) for _ in range(3)), amount=40)
    torch.compiler.reset()
    options, run = {"fullgraph": True, "backend": "aot_eager"}, model
    if route == "compiled":
        run = torch.compile(model, **options)
    elif route == "compiled inside":
        model.forward = torch.compile(model.forward, **options)
    for order in ([0, 1], [2, 1], [1, 1, 0], [2], [0, 2, 1]):
        for scores in tds.score_parameters(model):
            scores.data.uniform_(0, torch.rand(()).item())
        expected = sorted_top_k(tds.score_parameters(model), 35)
        assert_equal([weight != 0 for weight in run(order)], [expected[i] for i in order])


def test_listed_tensors_follow_updates_by_hand_in_any_order():
    model = Branches(nn.Linear(5, 5, bias=False) for _ in range(3))
    tds.global_unstructured(pairs_of(model), amount=40)
    for order in ([0, 1], [2, 1], [1, 1, 0], [2], [0, 2, 1]):
        weights, expected = model(order), sorted_top_k(tds.score_parameters(model), 35)
        assert_equal([weight != 0 for weight in weights], [expected[i] for i in order])
        sum(weights).sum().backward()
        for scores in tds.score_parameters(model):
            scores.data.uniform_(0, torch.rand(()).item())


def entries_ranked(call):
    """How many scores the selections of `call` are given, whichever kernels make them."""
    sizes = []

    class Count(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.isfinite:
                sizes.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    with tds.use_kernels("portable"), Count():
        call()
    return sum(sizes)


def test_removing_tensor_by_tensor_ranks_each_score_only_twice():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))
    tds.global_unstructured(pairs_of(model), amount=0.5)
    assert entries_ranked(lambda: [prune.remove(*pair) for pair in pairs_of(model)]) == 2 * 320
    assert sum(int(layer.weight.count_nonzero()) for layer in model) == 160


def test_a_pass_ranks_the_scores_together_once():
    model = tds.double_score(Branches(nn.Linear(5, 5, bias=False) for _ in range(3)), amount=40)
    assert entries_ranked(lambda: model([0, 1, 1, 1, 2])) == 75 + 5 * 25


ONE_HOOK = """
import gc, pickle, torch, torchprune_ds as tds
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
counts = []
free = tds.double_score(torch.nn.Linear(3, 3))
counts.append(len(hooks))
first, second = (tds.double_score(torch.nn.Linear(3, 3), amount=0.5) for _ in range(2))
counts.append(len(hooks))
assert b"torchprune_ds" not in pickle.dumps(tds.remove(first))
counts.append(len(hooks))
del second
gc.collect()
print(counts + [len(hooks)])
"""


def test_optimizers_have_a_hook_only_while_a_budget_lives():
    assert run_python("-c", ONE_HOOK) == "[0, 1, 1, 0]\n"
