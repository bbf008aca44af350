"""Channel masks while they are live, and in ``compress``."""

import copy

import numpy as np
import pytest
import torch
from architectures import Joined, family
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, unchanged
from torch import nn

import torchprune_ds as tds
from torchprune_ds.patterns.channels import Channels, Cost, Group

X = torch.randn(30, 32, 6, generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(
        nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 3)
    )


def live(model, **options):
    return tds.double_score(model, pattern="channels", example=X[0], **options)


def widths(model):
    return [row.kept for row in tds.summary(model).widths.rows]


def test_a_scores_gradient_is_that_of_a_gate_on_its_channel_dropped_or_not():
    dense = mlp()
    model = live(copy.deepcopy(dense))
    masks = tds.masks(model)
    gates = [masks[name][0].float().requires_grad_() for name in ("2.weight", "4.weight")]
    dense[4](dense[2:4](dense[:2](X[0]) * gates[0]) * gates[1]).square().sum().backward()
    model(X[0]).square().sum().backward()
    (scores,) = tds.score_parameters(model)
    torch.testing.assert_close(scores.grad, torch.cat([gate.grad for gate in gates]))
    assert scores.grad.all() and not masks["2.weight"].all()
    assert [p for p in model.parameters() if p.requires_grad] == [scores]


@pytest.mark.parametrize("count", [2, 13])
def test_without_an_amount_the_width_of_a_planted_network_is_found(count):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 20))
    planted = torch.randperm(16) < count
    batches = [(x, model[2](model[:2](x) * planted).detach()) for x in X]
    tds.fit(live(model), batches, epochs=6, loss_fn=nn.functional.mse_loss, progress=False)
    assert_equal(tds.masks(model)["2.weight"][0], planted)


def test_a_budget_holds_at_every_step_and_through_a_state_dict():
    model = live(mlp(), amount=0.6, multiple=2, keep_trainable="4")
    optimizer, seen = torch.optim.Adam(model.parameters(), 2e-3), set()
    for x in X:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :3]).backward()
        optimizer.step()
        first, second = (int(mask[0].sum()) for mask in tds.masks(model).values())
        assert 205 < 7 * first + (first + 4) * second + 3 <= 238 and first % 2 == second % 2 == 0
        seen.add(tuple(tds.masks(model)["4.weight"][0].tolist()))
    assert len(seen) > 1 and model[4].parametrizations.weight.original.grad.any()
    other = live(mlp(), amount=0.1, multiple=2)
    other.load_state_dict(model.state_dict())
    assert_equal(other(X[0]), model(X[0]))


def test_a_dense_start_changes_nothing_and_an_edit_is_seen():
    model = mlp()
    expected = model(X[0])
    assert_equal(live(model, start="dense")(X[0]), expected)
    tds.score_parameters(model)[0].data.zero_()
    assert widths(model) == [1, 1]


@given(st.data())
def test_selection_fits_the_budget_and_no_step_more_would(data):
    sizes = data.draw(st.lists(st.integers(2, 9), min_size=1, max_size=4))
    step = data.draw(st.integers(1, 3))
    groups = [Group("", "", n, (*range(step, n, step), n), i) for i, n in enumerate(sizes)]
    axes = np.eye(len(sizes))
    terms = [
        (n * m, [axes[i], axes[i + 1]])
        for i, (n, m) in enumerate(zip(sizes, sizes[1:], strict=False))
    ]
    terms += [(3 * n, [axes[i]]) for i, n in enumerate(sizes)]

    def cost(kept):
        return 3 * sum(kept) + sum(a * b for a, b in zip(kept, kept[1:], strict=False))

    budget = data.draw(st.integers(cost([g.widths[0] for g in groups]), cost(sizes)))
    values = st.lists(
        st.sampled_from([0.0, -1.0, 1.0, 2.5]), min_size=sum(sizes), max_size=sum(sizes)
    )
    scores = torch.tensor(data.draw(values))
    flags = Channels(groups, {}, {"flops": Cost(groups, terms)}, {}).within(scores, budget, "flops")
    kept = [int(part.sum()) for part in flags.split(sizes)]
    assert cost(kept) <= budget
    for i, (part, own) in enumerate(
        zip(flags.split(sizes), scores.abs().split(sizes), strict=True)
    ):
        assert kept[i] in groups[i].widths and (own[~part] <= own[part].min()).all()
        wider = [*kept[:i], min(kept[i] + step, sizes[i]), *kept[i + 1 :]]
        assert wider == kept or cost(wider) > budget


@pytest.mark.parametrize("train_weights", [False, True])
def test_compress_finds_the_channels_that_do_nothing(train_weights):
    model, idle = mlp().requires_grad_(False), torch.arange(24) % 2 == 0
    # They have the largest weights, but are never active.
    model[3], model[2].bias[idle], model[4].weight[:, idle] = nn.ReLU(), -99, 5
    model[2].bias[~idle] = 1
    expected = model(X[0])
    tds.compress(model, X, 12 * 20, pattern="channels", train_weights=train_weights, progress=False)
    assert widths(model) == [16, 12]
    assert not tds.masks(model)["2.weight"][idle].any()
    torch.testing.assert_close(tds.shrink(model)(X[0]), expected)


def test_training_improves_on_the_start_and_the_report_holds_for_the_shrunk_model():
    model, _ = family("llama")
    *batches, held_out = [{"input_ids": rows} for rows in torch.randint(19, (41, 8, 8))]
    dense, reports = model(**held_out).logits.softmax(2).detach(), []
    options = {"held_out": [held_out], "report": reports.append, "progress": False}
    tds.compress(model, batches, 0.5, pattern="channels", train_weights=True, **options)
    logits = tds.shrink(model)(**held_out).logits.detach()
    divergence = (dense * (dense.log() - logits.log_softmax(2))).sum(2).mean()
    assert reports[0].divergence == pytest.approx(float(divergence), rel=1e-3)
    assert reports[0].divergence < 0.95 * reports[0].start_divergence


def test_an_excluded_layer_keeps_its_size():
    model = live(mlp(), amount=0.3, exclude="4")
    assert tds.summary(model).widths.whole == {"2": "4.weight is not selected"}
    assert tds.shrink(model)[4].in_features == 24


def test_the_plot_has_a_bar_for_each_width():
    pytest.importorskip("matplotlib")
    model = live(mlp(), amount=0.5)
    bars = tds.plots.widths(model).axes[0].containers[1]
    kept = [float(mask[0].float().mean()) for mask in tds.masks(model).values()]
    assert [bar.get_width() for bar in bars] == pytest.approx(kept)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda m: live(m, amount=0.99), "no more than 98.0% of the parameters can go"),
        (lambda m: live(m, cost="watts"), "cost must be"),
        (lambda m: live(m, multiple=0), "multiple must be"),
        (lambda m: live(m, include="2"), "no channel of this model can be removed; 0: 0.weight"),
        (lambda m: live(Joined(lambda y: y if y.sum() > 0 else -y, m)), "cannot trace this model"),
        (lambda m: tds.double_score(m, pattern="channels"), "needs a batch as example="),
        (lambda m: tds.double_score(m, uniform=True), 'options of pattern="channels"'),
        (lambda m: tds.edge_popup(m, pattern="channels"), "double_score or compress"),
        (lambda m: tds.compress(m, X, pattern="channels"), "needs an amount"),
        (lambda m: tds.compress(m, X, 0.5, pattern="channels", blockwise=True), "blockwise"),
        (lambda m: tds.shrink(m, X[0]), "nothing can be cut"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    model = mlp()
    with unchanged(model), pytest.raises(ValueError, match=message):
        call(model)
