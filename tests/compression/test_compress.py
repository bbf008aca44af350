import copy
import itertools
import signal

import pytest
import torch
from support import assert_equal, masked_by_hand, tiny_gpt2, unchanged
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, TensorDataset

import torchprune_ds as tds
from torchprune_ds.compression import calibration

FORMS = [
    {},
    {"train_weights": True},
    {"blockwise": True},
    {"blockwise": True, "train_weights": True},
]
FORM_IDS = ["frozen", "trained", "blocks", "trained blocks"]


def mlp():
    return nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8))


def cnn():
    layers = (
        nn.Conv2d(4, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, groups=2),
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 4)).eval()


def correlated(count=12, size=32, shape=(16,)):
    """As real inputs are: a few directions hold most of the energy."""
    width, generator = torch.Size(shape).numel(), torch.Generator().manual_seed(1)
    mixing = torch.randn(width, width, generator=generator) * 0.7 ** torch.arange(width)[:, None]
    return list((torch.randn(count, size, width, generator=generator) @ mixing).unflatten(2, shape))


def texts(count=8):
    return [{"input_ids": rows} for rows in torch.randint(20, (count, 4, 16))]


def compressed(model, batches, amount=None, **options):
    reports = []
    assert (
        tds.compress(model, batches, amount, report=reports.append, progress=False, **options)
        is model
    )
    return reports[0]


def relative_error(model, dense, x):
    with torch.no_grad():
        return float((model(x) - dense(x)).square().sum() / dense(x).square().sum())


def kept(model):
    return sum(int(mask.sum()) for mask in tds.masks(model).values())


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
@pytest.mark.parametrize("amount", [0.5, 0.9, 101])
def test_the_amount_is_exact_and_the_report_is_true(form, amount):
    model, (*batches, held_out) = mlp(), correlated()
    dense = copy.deepcopy(model)
    report = compressed(model, batches, amount, held_out=[held_out], **form)
    assert 576 - kept(model) == (amount if amount > 1 else round(576 * amount))
    assert report.divergence == pytest.approx(relative_error(model, dense, held_out), rel=1e-4)
    assert (report.outputs, report.held_out_batches) == ("features", 1)
    assert all(mask.any() for mask in tds.masks(model).values())


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_it_is_far_closer_to_the_dense_model_than_magnitude_pruning(form):
    model, (*batches, unseen) = mlp(), correlated(40)
    dense, rival = copy.deepcopy(model), copy.deepcopy(model)
    prune.global_unstructured(
        [(rival[0], "weight"), (rival[2], "weight")], prune.L1Unstructured, amount=0.6
    )
    compressed(model, batches, 0.6, **form)
    assert relative_error(model, dense, unseen) < 0.4 * relative_error(rival, dense, unseen)


@pytest.mark.parametrize(
    "options", [{"amount": 0.85}, {"pattern": "2:4"}, {"amount": 0.8, "pattern": (2, 2)}]
)
@pytest.mark.parametrize("train_weights", [False, True])
def test_training_improves_on_the_start(options, train_weights):
    report = compressed(mlp(), correlated(), steps=100, train_weights=train_weights, **options)
    assert report.divergence < 0.9 * report.start_divergence


@pytest.mark.parametrize("blockwise", [False, True])
def test_frozen_means_that_no_weight_changes(blockwise):
    model, batches = tiny_gpt2(), texts()
    dense = copy.deepcopy(model)
    compressed(model, batches, 0.5, blockwise=blockwise)
    masks = tds.masks(model)
    assert sorted(masks) == sorted(
        n for n, p in dense.named_parameters() if ".h." in n and p.dim() == 2
    )
    assert_equal(dict(tds.baked_state_dict(model)), dict(masked_by_hand(dense, masks).state_dict()))
    assert model.config.use_cache and not any(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_patterns_follow_the_true_inputs(form):
    model, network = tiny_gpt2(), cnn()
    compressed(model, texts(4), pattern="2:4", **form)
    assert all((m.T.reshape(-1, 4).sum(1) == 2).all() for m in tds.masks(model).values())
    compressed(network, correlated(4, 8, (4, 4, 4)), pattern="1:4", **form)
    assert all((m.unflatten(1, (-1, 4)).sum(2) == 1).all() for m in tds.masks(network).values())
    compressed(model := mlp(), correlated(4), 0.75, pattern=(2, 4), **form)
    tiles = [
        m.view(-1, 2, m.shape[1] // 4, 4).sum((1, 3)).flatten() for m in tds.masks(model).values()
    ]
    assert sorted(torch.cat(tiles).tolist()) == [0] * 54 + [8] * 18


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_a_ruinous_rate_leaves_the_start(form):
    ruined = mlp()
    start = copy.deepcopy(ruined)
    compressed(start, correlated(), 0.5, steps=0, **form)
    report = compressed(ruined, correlated(), 0.5, lr=300, weight_lr=10, **form)
    assert_equal(dict(tds.baked_state_dict(ruined)), dict(tds.baked_state_dict(start)))
    assert report.start_divergence in (None, report.divergence)


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
@pytest.mark.parametrize("calls", [1, 9, 25])
def test_ctrl_c_leaves_the_model_as_it_was(form, calls):
    model, counter = cnn().train(), itertools.count(1)

    def interrupt(*_):
        if next(counter) == calls:
            signal.raise_signal(signal.SIGINT)

    model[3].register_forward_hook(interrupt)
    with unchanged(model), pytest.raises(KeyboardInterrupt):
        compressed(model, correlated(8, 8, (4, 4, 4)), 0.5, **form)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"amount": None}, ValueError, "say how much"),
        ({"amount": 1.5}, ValueError, "between 0 and 1"),
        ({"pattern": "2:4"}, ValueError, "takes no amount"),
        ({"amount": None, "pattern": "2:5"}, ValueError, "0.weight has 16 inputs"),
        ({"steps": -1}, ValueError, "steps"),
        ({"lr": 0}, ValueError, "learning rate"),
        ({"outputs": "scores"}, ValueError, "outputs must be"),
        ({"autocast": True}, ValueError, "autocast"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"held_out": []}, ValueError, "held_out is empty"),
        ({"batches": ["text"] * 3}, TypeError, "a batch must be"),
        ({"batches": [torch.full((2, 16), torch.nan)] * 3}, ValueError, "input of 0.weight is NaN"),
        ({"held_out": [torch.full((2, 16), torch.nan)]}, ValueError, "held-out batches is NaN"),
        ({"batches": itertools.repeat(torch.ones(2**10, 16))}, ValueError, "stay in memory"),
        ({"loss_fn": functional.mse_loss}, ValueError, "needs labels"),
        ({"loss_fn": functional.mse_loss, "blockwise": True}, ValueError, "blockwise"),
        ({"exclude": "missing"}, ValueError, "matches no parameter"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    model = mlp()
    with unchanged(model), pytest.raises(error, match=message):
        compressed(model, **{"batches": correlated(3), "amount": 0.5} | options)


def test_a_masked_model_is_refused_and_can_be_pruned_further_once_plain():
    compressed(model := mlp(), correlated(), 0.5)
    with unchanged(model), pytest.raises(ValueError, match="remove"):
        compressed(model, correlated(), 0.8)
    compressed(tds.remove(model), correlated(), 0.8)
    assert kept(model) == 115


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_the_ends_of_the_range(form):
    model, x = mlp(), correlated(1)[0]
    dense = copy.deepcopy(model)
    assert compressed(model, [x], 0.0, **form)[::3] == (0, 0)
    assert_equal(model(x), dense(x))
    compressed(dense, [x], 1.0, **form)
    assert kept(dense) == 0


def test_every_shape_of_batch_gives_the_same_masks():
    model, batches, found = mlp(), correlated(4), []
    noise = torch.randn(32)
    for form in (
        batches,
        torch.stack(batches),
        iter(batches),
        [(x, noise) for x in batches],
        [{"input": x, "labels": noise} for x in batches],
        [{"pixels": x} for x in batches],
        DataLoader(TensorDataset(torch.cat(batches)), 32),
    ):
        twin = copy.deepcopy(model)
        with torch.inference_mode():
            compressed(twin, form, 0.8, steps=7)
        found.append(tds.masks(twin))
    assert_equal(found, found[:1] * len(found))


def test_two_inputs_are_not_taken_for_an_input_and_a_label():
    class Pair(nn.Linear):
        def forward(self, first, second):
            return super().forward(first - second)

    assert compressed(Pair(16, 4), list(itertools.pairwise(correlated(5))), 0.5).divergence < 0.1


def test_held_out_examples_never_train_though_the_loader_shuffles(monkeypatch):
    model, seen = mlp(), {False: set(), True: set()}
    rows = torch.cat([torch.arange(80.0)[:, None], torch.randn(80, 15)], 1)

    def note(module, inputs, output):
        seen[output.requires_grad].update(inputs[0][:, 0].tolist())

    model.register_forward_hook(note)
    loader = DataLoader(TensorDataset(rows), 8, shuffle=True)
    compressed(model, loader, 0.5, steps=40)
    assert (len(seen[True]), len(seen[False])) == (72, 80)
    monkeypatch.setattr(calibration, "MOST_REMEMBERED_BYTES", 1000)
    with pytest.raises(ValueError, match="pass held_out="):
        compressed(mlp(), loader, 0.5, steps=40)


def test_a_loss_of_your_own_trains_on_the_labels():
    model, inputs = mlp(), correlated(20)
    batches = [(x, -model(x).detach()) for x in inputs]
    distilled = copy.deepcopy(model)
    compressed(distilled, batches, 0.5, train_weights=True)
    compressed(
        model,
        batches,
        0.5,
        train_weights=True,
        loss_fn=functional.mse_loss,
        steps=60,
        weight_lr=0.03,
    )
    ours, theirs = (tds.evaluate(m, batches, functional.mse_loss).loss for m in (model, distilled))
    assert ours < 0.1 * theirs


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_what_lies_under_the_padding_does_not_matter(form):
    model, found = tiny_gpt2(), []
    real = torch.arange(16) < torch.randint(3, 17, (4, 4, 1))
    tokens = torch.randint(20, (4, 4, 16))
    for filler in (0, 7):
        padded = tokens.masked_fill(~real, filler)
        batches = [
            {"input_ids": x, "attention_mask": m.long()} for x, m in zip(padded, real, strict=True)
        ]
        report = compressed(twin := copy.deepcopy(model), batches, 0.5, **form)
        found.append((report.divergence, dict(tds.baked_state_dict(twin))))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_a_ticket_and_the_base_give_the_result_back(form, tmp_path):
    model, batches = cnn().requires_grad_(False), correlated(20, 16, (4, 4, 4))
    base = copy.deepcopy(model)
    compressed(model, batches, 0.9, exclude="0", **form)
    assert_equal(model[0].state_dict(), base[0].state_dict())
    tds.save_ticket(model, tmp_path / "ticket")
    assert_equal(tds.load_ticket(base, tmp_path / "ticket")(batches[0]), model(batches[0]))


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_dtype_stays(form, dtype):
    model = nn.Sequential(mlp(), nn.LayerNorm(8)).to(dtype)
    assert compressed(model, [x.to(dtype) for x in correlated()], 0.5, **form).divergence < 0.06
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


class Medley(nn.Module):
    """Layers whose inputs are seen in unusual ways or not at all, a tie, and one that is unused."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.recurrent, self.up = (
            nn.GRU(16, 8, batch_first=True),
            nn.ConvTranspose1d(8, 8, 2, groups=2),
        )
        self.normed = parametrizations.weight_norm(nn.Linear(8, 8))
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.up(self.recurrent(self.attention(x, x, x)[0])[0].mT).mT
        return {"mixed": self.second(self.first(self.normed(x)).relu_()), "count": len(x)}


@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_unusual_layers(form):
    model, (*batches, x) = Medley().eval(), correlated(5, 8, (3, 16))
    expected = model(x)["mixed"].detach()
    report = compressed(model, batches, pattern="2:4", held_out=[x], **form)
    error = (model(x)["mixed"].detach() - expected).square().sum() / expected.square().sum()
    assert report.divergence == pytest.approx(float(error), rel=1e-3) and error < 0.2
    assert [float(mask.float().mean()) for mask in tds.masks(model).values()] == [0.5] * 8


def test_the_teacher_shares_the_weights_and_the_report_is_printed(capsys):
    model, addresses = mlp(), set()

    def note(layer, *_):
        addresses.update(p.data_ptr() for p in layer.parameters() if not p.requires_grad)

    model[0].register_forward_hook(note)
    tds.compress(model, correlated(), 0.5)
    assert addresses == {p.data_ptr() for p in model[0].parameters()}
    assert "relative squared error from the dense model on 2 held-out" in capsys.readouterr().err


@pytest.mark.skipif("not torch.cuda.is_available()")
@pytest.mark.parametrize("form", FORMS, ids=FORM_IDS)
def test_the_work_can_be_done_on_another_device(form):
    model, batches = tiny_gpt2(), texts()
    expected = compressed(copy.deepcopy(model), batches, 0.5, **form).divergence
    assert compressed(model, batches, 0.5, device="cuda", **form).divergence < 1.5 * expected
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
