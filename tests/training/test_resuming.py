import copy
import itertools
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from support import TESTS, Interrupt, Remembering, assert_equal, batches_of, small_mlp, unchanged
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchprune_ds as tds
from torchprune_ds.experiments import TensorBatches

((X, Y),) = batches_of(count=1, size=56)
pytestmark = pytest.mark.filterwarnings("error:the batches are not")


class Augmented(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * (torch.rand(()) + random.random() + np.random.rand()), Y[index]


class CountsItsEpochs:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return ((X[i], Y[i]) for i in self.generator.permutation(56).reshape(7, 8))


PAIRS = list(zip(X, Y, strict=True))
FEEDS = {
    "shuffled": lambda: (DataLoader(Augmented(), 8, shuffle=True), {}),
    "own generator": lambda: (
        DataLoader(PAIRS, 8, True, generator=torch.Generator().manual_seed(1)),
        {},
    ),
    "tensors": lambda: (TensorBatches(X, Y, 8, seed=1), {"accumulate": 2}),
    "own state": lambda: (CountsItsEpochs(), {}),
    "stream": lambda: (itertools.cycle(batches_of(count=5)), {"steps_per_epoch": 6}),
    "short epochs": lambda: (
        DataLoader(Augmented(), 8, True),
        {"steps_per_epoch": 4, "accumulate": 3},
    ),
    "workers": lambda: (DataLoader(Augmented(), 8, True, num_workers=1), {}),
    "kept workers": lambda: (
        DataLoader(PAIRS, 8, True, num_workers=1, persistent_workers=True),
        {},
    ),
}


def run(feed, seed, masking=(), **options):
    """Only the first seed counts: a resumed run must take everything from the file."""
    for library in (torch.random.manual_seed, random.seed, np.random.seed):
        library(seed)
    layers = nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Dropout(0.2), nn.Linear(20, 3)
    model = tds.double_score(nn.Sequential(*layers), keep_trainable="1", **dict(masking))
    batches, own = FEEDS[feed]()
    history = tds.fit(model, batches, epochs=4, validation=batches_of(), **own, **options)
    return model.state_dict(), vars(history)


def check(feed, interrupts, path, **options):
    for seed, hook in enumerate(interrupts):
        with pytest.raises(KeyboardInterrupt):
            run(feed, seed, checkpoint=path, hooks=[hook], **options)
    expected = run(feed, 0, **options)
    # The second time, the file holds a finished run.
    for _ in range(2):
        assert_equal(run(feed, 9, checkpoint=path, **options), expected)


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(
    ("place", "count"),
    [
        ("before_step", 2),
        ("after_backward", 10),
        ("after_step", 4),
        ("after_step", 14),
        ("after_epoch", 3),
    ],
)
def test_an_interrupted_fit_ends_as_a_whole_one(feed, place, count, tmp_path):
    check(feed, [Interrupt(place, count)], tmp_path / "run")


@pytest.mark.parametrize(
    "options",
    [
        {"masking": {"amount": 0.7}},
        {"masking": {"start": "dense", "train_weights": True}},
        {"patience": 1, "monitor": "accuracy"},
        {"keep_best": True, "lr": 0.1},
        {"autocast": torch.float16, "max_grad_norm": 0.1},
    ],
)
def test_two_interruptions_under_each_option(options, tmp_path):
    check(
        "shuffled",
        [Interrupt("after_backward", 5), Interrupt("after_step", 5)],
        tmp_path / "run",
        **options,
    )


def test_ctrl_c_waits_for_an_update_to_finish(tmp_path):
    class DuringTheUpdate(tds.Hook):
        def before_step(self, state):
            if state.step == 9:
                state.optimizers[0].register_step_post_hook(
                    lambda *_: signal.raise_signal(signal.SIGINT)
                )

    steps, handler = [], signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run("shuffled", 0, checkpoint=tmp_path / "run", hooks=[DuringTheUpdate()])
    recorder = tds.Hook()
    recorder.before_step = lambda state: steps.append(state.step)
    assert_equal(
        run("shuffled", 1, checkpoint=tmp_path / "run", hooks=[recorder]), run("shuffled", 0)
    )
    assert steps[0] == 10 and signal.getsignal(signal.SIGINT) is handler


def test_a_crash_resumes_from_the_last_epoch(tmp_path):
    crash = tds.Hook()
    crash.after_step = lambda state: 1 / (state.step - 17)
    with pytest.raises(ZeroDivisionError):
        run("shuffled", 0, checkpoint=tmp_path / "run", hooks=[crash])
    assert_equal(run("shuffled", 1, checkpoint=tmp_path / "run"), run("shuffled", 0))


def test_a_given_optimizer_resumes(tmp_path):
    def fit(model, **options):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        tds.fit(model, batches_of(), epochs=2, optimizer=optimizer, **options)
        assert optimizer.param_groups[0]["lr"] == 0.01
        return model.state_dict()

    model = small_mlp()
    with pytest.raises(KeyboardInterrupt):
        fit(copy.deepcopy(model), checkpoint=tmp_path / "run", hooks=[Interrupt("after_step", 3)])
    assert_equal(fit(small_mlp(), checkpoint=tmp_path / "run"), fit(model))


def test_a_file_for_another_run_is_refused_and_kept(tmp_path):
    path = tmp_path / "run"
    tds.fit(tds.double_score(small_mlp()), batches_of(), epochs=2, checkpoint=path)
    content = path.read_bytes()
    for model, options, message in (
        (tds.double_score(small_mlp()), {"epochs": 3}, "epochs=2, not 3"),
        (tds.double_score(small_mlp()), {"epochs": 2, "lr": 0.1}, "rates="),
        (tds.double_score(small_mlp(), exclude="0"), {"epochs": 2}, "only one of"),
    ):
        with unchanged(model), pytest.raises(ValueError, match=message):
            tds.fit(model, batches_of(), checkpoint=path, **options)
    with pytest.warns(UserWarning, match="batches are not those"):
        tds.fit(tds.double_score(small_mlp()), batches_of(seed=1), epochs=2, checkpoint=path)
    assert path.read_bytes() == content
    for foreign in (b"", content[:-9], (TESTS / "fixtures/v2-seeded.safetensors").read_bytes()):
        path.write_bytes(foreign)
        with pytest.raises(ValueError, match="another path"):
            tds.fit(small_mlp(), batches_of(), epochs=2, checkpoint=path)
        assert path.read_bytes() == foreign
    with unchanged(model), pytest.raises(FileNotFoundError, match="no folder"):
        tds.fit(model, batches_of(), epochs=2, checkpoint=tmp_path / "missing/run")


def test_extra_state_that_cannot_be_stored_is_refused_before_training(tmp_path):
    model = Remembering({1})
    weight = model.weight.detach().clone()
    with pytest.raises(TypeError, match="_extra_state holds a set"):
        tds.fit(model, batches_of(), epochs=1, checkpoint=tmp_path / "run")
    assert_equal(model.weight, weight)


def stored_run(start, **options):
    torch.manual_seed(0)
    model = tds.double_score(tds.init_weights(small_mlp(), 0), start=start, keep_trainable="2.bias")
    batches = [(torch.arange(24.0).view(4, 6) % (5 + i) - 2, torch.arange(4) % 3) for i in range(4)]
    return tds.fit(model, batches, epochs=3, lr=1e-3, weight_lr=1e-3, **options).loss


@pytest.mark.parametrize("start", ["random", "dense"])
def test_a_stored_checkpoint_of_fit_resumes(start, tmp_path):
    path = shutil.copy(TESTS / f"fixtures/v1-fit-{start}.safetensors", tmp_path)
    assert stored_run(start, checkpoint=path) == pytest.approx(stored_run(start), rel=1e-4)
