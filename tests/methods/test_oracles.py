"""Each method against a hand-worked case or a brute-force formula."""

import copy

import pytest
import torch
from support import assert_equal, batches_of, small_mlp, sorted_top_k
from torch import nn
from torch.nn.functional import cross_entropy

import torchprune_ds as tds
from torchprune_ds import methods


def flat(masks):
    return torch.cat([mask.flatten() for mask in masks.values()])


def flat_loss(model, batches, temperature=1):
    """The loss on all batches at once, as a function of one vector of weights."""
    x, y = map(torch.cat, zip(*batches, strict=True))

    def loss(vector):
        w1, b1, w2, b2 = vector.split([54, 9, 27, 3])
        return cross_entropy(
            (torch.tanh(x @ w1.view(9, 6).T + b1) @ w2.view(3, 9).T + b2) / temperature, y
        )

    return loss, nn.utils.parameters_to_vector(model.parameters()).detach()


def uneven_batches():
    return [
        (x[:size].double(), y[:size])
        for (x, y), size in zip(batches_of(count=3), (16, 3, 9), strict=True)
    ]


def test_random_is_uniform():
    model = small_mlp()
    frequency = torch.stack([flat(methods.random(model, amount=0.75, seed=s)) for s in range(300)])
    assert (frequency.float().mean(0) - 0.25).abs().max() < 0.1
    per_layer = methods.random(model, amount=2 / 3, per_layer=True)
    assert [int(mask.sum()) for mask in per_layer.values()] == [18, 3, 9, 1]


def test_snip_is_the_sensitivity_to_each_connection():
    model, batches = small_mlp().double(), uneven_batches()
    loss, weights = flat_loss(model, batches)
    nudges = 1e-6 * weights.diag()
    sensitivity = torch.stack([loss(weights + nudge) - loss(weights - nudge) for nudge in nudges])
    assert_equal(
        flat(methods.snip(model, batches, cross_entropy, 60)),
        sorted_top_k([sensitivity.abs()], 33)[0],
    )


def test_grasp_against_the_full_hessian():
    model, batches = small_mlp().double(), uneven_batches()
    loss, weights = flat_loss(model, batches, temperature=200)
    scores = weights * (
        torch.autograd.functional.hessian(loss, weights) @ torch.func.grad(loss)(weights)
    )
    assert_equal(
        flat(methods.grasp(model, batches, cross_entropy, 60)), sorted_top_k([scores], 33)[0]
    )


def test_synflow_against_sums_over_paths():
    model = nn.Sequential(nn.Linear(6, 9, bias=False), nn.ReLU(), nn.Linear(9, 3, bias=False))
    first, second = (layer.weight.detach().double().abs() for layer in model[::2])
    for done in range(1, 101):
        paths = second[:, :, None] * first[None]
        masks = sorted_top_k([paths.sum(0), paths.sum(2)], round(81 * (36 / 81) ** (done / 100)))
        first, second = first * masks[0], second * masks[1]
    assert_equal(list(methods.synflow(model, batches_of(), None, 45).values()), masks)
    assert not torch.equal(
        methods.synflow(model, batches_of(), None, 45, rounds=1)["0.weight"], masks[0]
    )


def test_synflow_does_not_overflow_in_a_deep_network():
    model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(30)))
    for layer in model:
        layer.weight.data *= 100
    assert all(mask.any() for mask in methods.synflow(model, batches_of(), None, 0.8).values())


def row_of(*weights):
    """A layer and a loss whose gradient with respect to the weights is the batch's input."""
    layer = nn.Linear(len(weights), 1, bias=False)
    layer.weight.data = torch.tensor([weights], dtype=torch.float32)
    return layer


def gradient_of(*values):
    return torch.tensor([values], dtype=torch.float32), torch.zeros(1)


def output_sum(output, target):
    return output.sum()


class Log(tds.Hook):
    """The mask and weights before and after every step."""

    def __init__(self):
        self.before, self.after, self.states = [], [], []

    def look(self, state):
        original = next(p for name, p in state.model.named_parameters() if "original" in name)
        self.states.append(copy.deepcopy(state.optimizers[0].state.get(original)))
        return flat(tds.masks(state.model)), original.detach().flatten().clone()

    def before_step(self, state):
        self.before.append(self.look(state))

    def after_step(self, state):
        self.after.append(self.look(state))


@pytest.mark.parametrize("rewind_step", [0, 1])
def test_imp_removes_a_fifth_of_the_remaining_and_rewinds(rewind_step):
    layer, log = row_of(*range(1, 101)), Log()
    # Training lifts the ten smallest weights over the next ones.
    batches = [gradient_of(*[-1] * 10, *[0] * 90)] * 4
    found = methods.imp(
        layer,
        batches,
        output_sum,
        0.5,
        epochs=1,
        weight_lr=100.0,
        rewind_step=rewind_step,
        hooks=[log],
    )
    assert [int(mask.sum()) for mask, _ in log.before[::4]] == [100, 80, 64, 51, 50]
    assert flat(found).tolist() == [True] * 10 + [False] * 50 + [True] * 40
    start = log.before[rewind_step][1]
    assert all(torch.equal(weights, start) for _, weights in log.before[4::4])
    assert all(state is None for state in log.states[::8])
    assert_equal(found.rewound.weight[0], start * flat(found))


def test_set_drops_both_signs_and_regrows_from_zero():
    layer, log = (
        row_of(*torch.cat([torch.linspace(1, 2, 100), torch.linspace(-9, -5, 100)]).tolist()),
        Log(),
    )
    found = methods.set_(layer, [gradient_of(*[1] * 200)], output_sum, 0.5, epochs=2, hooks=[log])
    (old, weights), (new, new_weights) = log.after[0], log.before[1]
    for side in (weights > 0, weights < 0):
        active = (old & side).nonzero()[:, 0]
        nearest = active[weights[active].abs().argsort()[: round(0.3 * len(active))]]
        assert (old & ~new & side).nonzero()[:, 0].tolist() == sorted(nearest.tolist())
    grown = new & ~old
    assert int(new.sum()) == 100 and not new_weights[grown].any()
    assert_equal(flat(found), new)


@pytest.mark.parametrize(
    ("method", "expected"), [(methods.set_, [101, 19]), (methods.rigl, [57, 63])], ids=["ER", "ERK"]
)
def test_layer_budgets_of_sparse_training(method, expected):
    # 120 entries are split as (8 + 4) * 9 to 12 + 8 under ER, and as 8 + 4 + 3 + 3 to 20 under ERK.
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 12)
    )
    found = method(model, batches_of((4, 3, 3)), None, 264, epochs=1, exclude="*.bias")
    assert [int(mask.sum()) for mask in found.values()] == expected


def test_rigl_grows_by_the_dense_gradient_in_place_of_a_step():
    layer, log = row_of(*range(1, 41)), Log()
    batches = [gradient_of(*range(-40, 0))] * 8
    methods.rigl(layer, batches, output_sum, 0.5, epochs=1, interval=2, seed=0, hooks=[log])
    changed = [not torch.equal(a[0], b[0]) for a, b in zip(log.before, log.after, strict=True)]
    assert changed[1] and not any(changed[::2]) and not changed[7]
    (old, weights), (new, new_weights) = log.before[1], log.after[1]
    # 0.15 * (1 + cos(pi / 6)) of 20 is 5. The first entries are smallest and have most gradient.
    survivors = old.nonzero()[5:, 0].tolist()
    grown = [index for index in range(40) if index not in survivors][:5]
    assert new.nonzero()[:, 0].tolist() == sorted(survivors + grown)
    assert_equal(new_weights[survivors], weights[survivors])
    assert (new & ~old).any() and not new_weights[new & ~old].any()


@pytest.mark.parametrize("method", [methods.set_, methods.rigl])
def test_grown_weights_have_no_optimizer_history(method):
    log = Log()
    options = {"interval": 3} if method is methods.rigl else {}
    batches = [gradient_of(*row.tolist()) for row in torch.randn(2, 50)]
    method(
        row_of(*torch.randn(50).tolist()),
        batches,
        output_sum,
        0.5,
        epochs=12,
        hooks=[log],
        **options,
    )
    masks = [mask for pair in zip(log.before, log.after, strict=True) for mask, _ in pair]
    regrown = 0
    for index in range(1, len(masks)):
        grown = masks[index] & ~masks[index - 1]
        regrown += int((grown & torch.stack(masks[:index]).any(0)).sum())
        if grown.any():
            assert not log.states[index]["exp_avg_sq"][0, grown].any()
    assert regrown


def test_movement_keeps_what_moves_away_from_zero_on_a_cubic_schedule():
    # Signed scores follow -g * w: up for the second and third entry, down for the two largest.
    layer, log = row_of(9, 1, -1, -9, *[0.5] * 96), Log()
    batches = [gradient_of(5, -1, 1, -5, *[0] * 96)] * 20
    found = methods.movement(layer, batches, output_sum, 0.98, epochs=1, hooks=[log])
    assert flat(found).nonzero()[:, 0].tolist() == [1, 2]
    cubic = [round(2 + 98 * (1 - (step - 2) / 14) ** 3) for step in range(3, 16)]
    assert [int(mask.sum()) for mask, _ in log.before] == [100] * 3 + cubic + [2] * 4


@pytest.mark.parametrize(
    ("method", "amount"), [(methods.edge_popup, 0.5), (methods.double_score, None)]
)
def test_score_methods_keep_what_lowers_the_loss(method, amount):
    batches = [gradient_of(1, -1, 1, -1, 1, -1)] * 200
    found = method(row_of(1, 1, -1, -1, 1, 1), batches, output_sum, amount, epochs=1)
    assert flat(found).tolist() == [False, True, True, False, False, True]
