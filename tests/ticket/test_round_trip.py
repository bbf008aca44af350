import copy

import pytest
import torch
from support import (
    Remembering,
    assert_equal,
    batches_of,
    methods_of,
    run_python,
    small_cnn,
    small_mlp,
    train,
    unchanged,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchprune_ds as tds

X = torch.linspace(-2, 2, 100).view(2, 2, 5, 5)
BATCHES = batches_of((2, 5, 5))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ticket.safetensors"


@pytest.fixture
def base():
    return small_cnn().eval()


def adapted(base, **options):
    model = tds.double_score(copy.deepcopy(base), start="dense", **options)
    return train(model.train(), batches=BATCHES).eval()


@pytest.mark.parametrize("distribution", ["signed_constant", "kaiming_normal", "kaiming_uniform"])
def test_a_seeded_ticket_is_the_whole_model(base, path, distribution):
    base[1].weight.data.uniform_()
    model = adapted(tds.init_weights(base, 5, distribution=distribution))
    tds.save_ticket(model, path, metadata={"task": "é"})
    loaded = tds.load_ticket(small_cnn().eval(), path)
    assert_equal(loaded(X), model(X))
    assert tds.read_ticket(path).metadata == {"task": "é"}
    tds.save_ticket(loaded, path)
    assert_equal(tds.load_ticket(small_cnn().eval(), path)(X), model(X))


def test_another_process_gives_bit_identical_outputs(path):
    model = train(tds.double_score(tds.init_weights(nn.Linear(6, 3), 1)))
    tds.save_ticket(model, path)
    code = "import sys, torch, torchprune_ds as t\n"
    code += "print(t.load_ticket(torch.nn.Linear(6, 3), sys.argv[1])(torch.arange(6.0)).tolist())"
    assert run_python("-c", code, path).strip() == str(model(torch.arange(6.0)).tolist())


@pytest.mark.parametrize(
    "options",
    [{}, {"keep_trainable": ["4", nn.BatchNorm2d]}, {"amount": 0.5}, {"train_weights": True}],
)
def test_a_base_model_gets_everything_that_training_changed(base, path, options):
    model = adapted(base, **options)
    tds.save_ticket(model.requires_grad_(False), path)
    assert_equal(tds.load_ticket(base, path)(X), model(X))
    assert not methods_of(base)


def test_other_weights_are_refused_by_name(base, path):
    tds.save_ticket(adapted(base), path)
    base[4].weight.data[0, 0] += 1e-6
    base[4].bias.data += 1
    with unchanged(base), pytest.raises(tds.TicketError, match="4.weight differs"):
        tds.load_ticket(base, path)


def test_changed_weights_do_not_claim_the_seed(base, path):
    tds.init_weights(base, 0)[0].weight.data[0] *= 2
    model = adapted(base)
    tds.save_ticket(model, path)
    assert not tds.read_ticket(path).tensors[0].recipe
    assert_equal(tds.load_ticket(base, path)(X), model(X))


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_before_saving_or_loading(base, path, seeded, dtype):
    model = adapted(tds.init_weights(base, 0) if seeded else base)
    cast = copy.deepcopy(model).to(dtype)
    for saved in (model, cast):
        tds.save_ticket(saved, path)
        for loading in (dtype, torch.float32):
            fresh = small_cnn().eval() if seeded else copy.deepcopy(base)
            loaded = tds.load_ticket(fresh.to(loading), path).to(dtype)
            assert_equal(loaded(X.to(dtype)), cast(X.to(dtype)))


def test_switching_tasks_and_going_back(base, tmp_path):
    tasks = {"a": adapted(base, keep_trainable="4"), "b": adapted(base, exclude="0", amount=0.3)}
    for name, model in tasks.items():
        tds.save_ticket(model, tmp_path / name)
    with unchanged(base):
        for name in "abba":
            assert_equal(tds.load_ticket(base, tmp_path / name)(X), tasks[name](X))
            assert_equal(tds.masks(base), tds.masks(tasks[name]))
        tds.unload_ticket(base)


@pytest.mark.parametrize("amount", [None, 0.5])
@pytest.mark.parametrize("mask_first", [False, True])
def test_training_goes_on_from_a_ticket(base, path, amount, mask_first):
    model, resumed = adapted(base, amount=amount), copy.deepcopy(base)
    tds.save_ticket(model, path)
    if mask_first:
        tds.load_ticket(tds.double_score(resumed, amount=amount), path)
    else:
        tds.double_score(tds.load_ticket(resumed, path), amount=amount)
    assert_equal(resumed(X), model(X))
    train(resumed, batches=BATCHES)
    assert not torch.equal(tds.masks(resumed)["4.weight"], tds.masks(model)["4.weight"])
    tds.save_ticket(resumed, path)
    assert_equal(tds.load_ticket(base, path)(X), resumed(X))


def test_a_trained_head_stays_in_the_ticket_after_it_is_masked(base, path):
    tds.save_ticket(adapted(base, keep_trainable="4"), path)
    model = tds.double_score(tds.load_ticket(copy.deepcopy(base), path))
    tds.save_ticket(model, path)
    assert_equal(tds.load_ticket(base, path)(X), model(X))


@pytest.mark.parametrize("options", [{"amount": 0.9}, {"exclude": "0"}])
def test_a_live_model_that_cannot_take_the_masks_is_refused(base, path, options):
    tds.save_ticket(adapted(base), path)
    with (
        unchanged(tds.double_score(base, **options)),
        pytest.raises(tds.TicketError, match="plain model"),
    ):
        tds.load_ticket(base, path)


def test_torchs_masks_ties_and_weight_norm(path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2))
        model[1].weight = model[0].weight
        parametrizations.weight_norm(model[2])
        return model

    model = tds.double_score(build(), exclude="3")
    prune.l1_unstructured(model[3], "weight", 0.5)
    tds.save_ticket(model, path)
    assert_equal(tds.load_ticket(build(), path)(torch.ones(6)), model(torch.ones(6)))
    half_masked = build()
    tds.DoubleScorePruning.apply(half_masked[0], "weight")
    with pytest.raises(ValueError, match="tied"):
        tds.save_ticket(half_masked, path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (small_mlp, r"0.weight is \(4, 2, 3, 3\)"),
        (lambda: small_cnn()[:2], "model has no 4.weight"),
        (lambda: small_cnn().append(nn.Linear(3, 3)), "it has no 5.weight"),
    ],
)
def test_another_architecture_is_refused(base, path, other, message):
    tds.save_ticket(adapted(tds.init_weights(base, 0)), path)
    with unchanged(model := other()), pytest.raises(tds.TicketError, match=message):
        tds.load_ticket(model, path)


@pytest.mark.parametrize(("density", "bits"), [(0.5, 1), (0.02, 0.25)])
def test_size(path, density, bits):
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(50)))
    tds.save_ticket(tds.edge_popup(model, 1 - density), path)
    assert path.stat().st_size <= 50 * 40_200 * bits / 8 + (4096 if bits == 1 else 0)


def test_a_failed_save_keeps_the_old_file(base, path, monkeypatch):
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="no masks"):
        tds.save_ticket(base, path)
    with pytest.raises(TypeError, match="JSON"):
        tds.save_ticket(adapted(base), path, metadata={"model": base})

    def disk_full(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        tds.save_ticket(adapted(base), path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    "memory", [torch.arange(5.0), {"a": (1, None), 2: [torch.ones(2), -1e999]}]
)
def test_extra_state_is_restored_and_put_back(path, memory):
    tds.save_ticket(tds.double_score(tds.init_weights(Remembering(memory), 0)), path)
    model = tds.load_ticket(Remembering("base"), path)
    assert repr(tds.load_ticket(model, path).memory) == repr(memory)
    assert tds.unload_ticket(model).memory == "base"
    with pytest.raises(tds.TicketError, match="_extra_state"):
        tds.load_ticket(nn.Linear(6, 3), path)
    with pytest.raises(TypeError, match="_extra_state holds a set"):
        tds.save_ticket(tds.double_score(Remembering({1})), path)


def test_trained_weights_are_stored_only_where_they_are_kept(path):
    model = tds.edge_popup(nn.Linear(500, 500), 0.98, train_weights=True)
    tds.save_ticket(model, path)
    assert path.stat().st_size < 0.03 * 4 * 500 * 500
    assert_equal(tds.load_ticket(nn.Linear(500, 500), path).weight, model.weight)
