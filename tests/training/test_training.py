import copy
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_equal, batches_of, small_cnn, small_mlp, train, unchanged
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import torchprune_ds as tds
from torchprune_ds.experiments import TensorBatches, load_images, mlp
from torchprune_ds.experiments.batch_norm import recompute_batch_norm
from torchprune_ds.experiments.data import tuning_splits


@pytest.fixture(scope="module")
def fashion():
    return tuning_splits(load_images(), seed=0)


def ticket(**options):
    return tds.double_score(tds.init_weights(mlp(784, 128, 10), 0), seed=0, **options)


def test_fit_finds_a_ticket_in_real_data_and_leaves_the_weights(fashion):
    model = ticket()
    frozen = {k: v.clone() for k, v in model.state_dict().items() if "scores" not in k}
    history = tds.fit(model, fashion.train, epochs=5, validation=fashion.test)
    assert_equal({key: model.state_dict()[key] for key in frozen}, frozen)
    right = (model(fashion.test.inputs).argmax(1) == fashion.test.targets).double().mean().item()
    assert history.validation_accuracy[-1] == pytest.approx(right) and right > 0.8
    assert len(history.accuracy) == 5 and history.loss[-1] < history.loss[0]
    assert history.density["1.weight"][-1] == pytest.approx(
        (model[1].weight != 0).float().mean().item()
    )


@pytest.mark.parametrize("decays", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "decay"),
    [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}, 5e-4),
        (torch.optim.Adam, {"lr": 1e-3}, 1e-4),
        (torch.optim.AdamW, {"lr": 1e-3}, 1e-2),
    ],
)
def test_a_users_own_loop(fashion, kind, options, decay, decays):
    model = ticket()
    optimizer = kind(model.parameters(), **options, weight_decay=decay * decays)
    train(model, optimizer, list(fashion.train), epochs=3)
    assert tds.evaluate(model, fashion.test).accuracy > 0.7
    assert 0.05 < tds.summary(model).density < 0.95


@pytest.mark.parametrize("density", [0.05, 0.2, 0.8, 0.95])
def test_a_planted_mask_is_recovered(density):
    student = tds.init_weights(nn.Linear(64, 32, bias=False), 0)
    truth, inputs = torch.rand(32, 64) < density, torch.randn(2048, 64)
    batches = TensorBatches(inputs, inputs @ (student.weight.detach() * truth).T, seed=0)
    tds.fit(tds.double_score(student), batches, epochs=20, loss_fn=nn.functional.mse_loss)
    assert (tds.masks(student)["weight"] == truth).float().mean() >= 0.98


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, y: [x, y],
        lambda x, y: {"input": x, "labels": y},
        lambda x, y: {"image": x, "label": y},
        lambda x, y: ({"input": x}, y),
    ],
)
def test_batch_shapes_train_alike(shape):
    model = tds.double_score(small_mlp())
    twin = copy.deepcopy(model)
    expected = tds.fit(twin, batches_of(), epochs=2)
    assert tds.fit(model, [shape(*batch) for batch in batches_of()], epochs=2) == expected
    assert_equal(model.state_dict(), twin.state_dict())


def test_a_model_that_computes_its_own_loss():
    class Own(nn.Linear):
        def forward(self, first, second, labels=None):
            logits = super().forward(first + second)
            return {"logits": logits, "loss": None if labels is None else 0 * logits.sum() + 7}

    batches = [{"first": x, "second": x, "labels": y} for x, y in batches_of()]
    assert tds.fit(Own(6, 3), batches, epochs=1).loss == [7]
    assert tds.fit(Own(6, 3), batches, epochs=1, loss_fn=nn.functional.cross_entropy).loss != [7]


class Recorder(tds.Hook):
    def __init__(self):
        self.events, self.rates = [], []

    def before_step(self, state):
        self.events.append(f"before {state.step}")
        self.rates.append(state.optimizers[0].param_groups[0]["lr"])

    def after_backward(self, state):
        self.events.append("backward")

    def after_step(self, state):
        self.events.append(f"after {state.step}")

    def after_epoch(self, state):
        self.events.append(f"epoch {state.epoch}")


def test_hooks_run_in_order():
    recorder = Recorder()
    tds.fit(small_mlp(), batches_of(count=1), epochs=2, hooks=[recorder])
    assert recorder.events == [
        *("before 0", "backward", "after 1", "epoch 1"),
        *("before 1", "backward", "after 2", "epoch 2"),
    ]


def test_a_hook_can_skip_updates():
    class Skip(tds.Hook):
        def after_backward(self, state):
            state.skip_update = True

    model = tds.double_score(small_mlp()).eval()
    with unchanged(model):
        tds.fit(model, batches_of(), epochs=1, hooks=[Skip()])


def test_a_given_optimizer_is_scheduled_and_restored():
    model, recorder = small_mlp(), Recorder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tds.fit(model, batches_of(count=50), epochs=2, optimizer=optimizer, hooks=[recorder])
    assert (
        recorder.rates[0] < 0.011
        and 0.09 < max(recorder.rates) <= 0.1
        and recorder.rates[-1] < 1e-3
    )
    assert optimizer.param_groups[0]["lr"] == 0.1


class Stream(IterableDataset):
    def __iter__(self):
        return iter(batches_of())


@pytest.mark.parametrize(
    ("batches", "options", "steps"),
    [
        (lambda: DataLoader(Stream(), batch_size=None), {"epochs": 3}, 12),
        (lambda: iter(batches_of()), {"epochs": 1}, 4),
        (lambda: itertools.cycle(batches_of()), {"epochs": 2, "steps_per_epoch": 5}, 10),
        (batches_of, {"epochs": 3, "steps_per_epoch": 3}, 9),
    ],
)
def test_any_iterable(batches, options, steps):
    recorder = Recorder()
    history = tds.fit(tds.double_score(small_mlp()), batches(), hooks=[recorder], **options)
    assert len(recorder.rates) == steps and len(history.loss) == options["epochs"]


def test_a_distributed_sampler_is_reshuffled():
    sampler = DistributedSampler(batches_of(), num_replicas=1, rank=0)
    tds.fit(small_mlp(), DataLoader(batches_of(), batch_size=None, sampler=sampler), epochs=3)
    assert sampler.epoch == 2


def test_kept_parameters_train_beside_the_scores():
    model = tds.double_score(small_mlp(), keep_trainable="2")
    head = model[2].weight.detach().clone()
    tds.fit(model, batches_of(), epochs=1)
    assert not torch.equal(model[2].weight, head)


def test_evaluate_weights_batches_by_their_size():
    model, ((x, y),) = small_cnn(), batches_of((2, 5, 5), count=1)
    with unchanged(model):
        metrics = tds.evaluate(model, [(x[:3], y[:3]), (x[3:], y[3:])])
    logits = model.eval()(x).detach()
    expected = nn.functional.cross_entropy(logits, y), (logits.argmax(1) == y).float().mean()
    assert metrics == pytest.approx(list(map(float, expected)))
    assert tds.evaluate(model, [(x, logits)], nn.functional.mse_loss) == (0, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_losses_are_not_lost_beside_a_large_one(dtype):
    losses = torch.tensor([2.0**30] + [1.0] * 1023, dtype=dtype)
    batches = [(torch.ones(3, 1), loss) for loss in losses]
    metrics = tds.evaluate(nn.Linear(1, 1), batches, lambda _, loss: loss)
    assert metrics.loss == (2**30 + 1023) / 1024


@pytest.mark.parametrize("run", [tds.evaluate, lambda *args: tds.fit(*args, epochs=1)])
def test_a_long_epoch_holds_no_more_tensors_than_a_short_one(run):
    alive = []

    def stream():
        for step in range(101):
            if step in (20, 100):
                gc.collect()
                alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
            yield torch.randn(4, 3), torch.randint(2, (4,))

    run(tds.double_score(nn.Linear(3, 2)), stream())
    assert alive[1] <= alive[0]


def test_recomputed_statistics_are_the_averages():
    model, batches = small_cnn(), batches_of((2, 5, 5))
    recompute_batch_norm(model, batches)
    expected = model[0](torch.cat([x for x, _ in batches])).mean((0, 2, 3))
    torch.testing.assert_close(model[1].running_mean, expected)
    assert model[1].momentum == 0.1


X = torch.ones(2, 6)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (batches_of(), {"epochs": 0}, "epochs"),
        (batches_of(), {"lr": -1.0}, "rate"),
        (iter(batches_of()), {"epochs": 2}, "used up"),
        ([], {}, "empty"),
        ([X], {}, "must be .inputs, target."),
        ([{"input": X}], {}, "no target"),
        ([(X, torch.randn(2, 3))], {}, "pass a loss_fn"),
        ([(X * torch.nan, torch.tensor([0, 1]))], {}, "loss is NaN"),
        (batches_of(), {"loss_fn": nn.CrossEntropyLoss(reduction="none")}, "scalar"),
    ],
)
def test_bad_input_changes_nothing(batches, options, message):
    model = tds.double_score(small_mlp())
    with unchanged(model), pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        tds.fit(model, batches, **({"epochs": 1} | options))


def test_nothing_to_train():
    with pytest.raises(ValueError, match="nothing to train"):
        tds.fit(small_mlp().requires_grad_(False), batches_of(), epochs=1)


def test_the_progress_bar_shows_on_a_terminal_only(capsys, monkeypatch):
    tds.fit(small_mlp(), batches_of(), epochs=2)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    tds.fit(small_mlp(), batches_of(), epochs=2)
    assert "epoch 2/2" in capsys.readouterr().err


@pytest.mark.parametrize("masked", [False, True])
def test_fit_inside_autocast_learns(masked):
    model = tds.init_weights(mlp(6, 64, 3), 0)
    with torch.autocast("cpu", torch.bfloat16), tds.use_kernels("portable"):
        history = tds.fit(
            tds.double_score(model) if masked else model, batches_of(count=40), epochs=3
        )
    assert history.loss[-1] < 0.8 * history.loss[0]


def test_an_evaluation_serves_no_stale_weights_to_another_thread():
    layer, seen = tds.double_score(nn.Linear(6, 3), start="dense"), []

    def batches():
        for batch in batches_of(count=2):
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(lambda: bool(layer.weight.any())).result())
            tds.score_parameters(layer)[0].data.zero_()
            yield batch

    tds.evaluate(layer, batches())
    assert seen == [True, False]
