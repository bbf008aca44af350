"""``save_pretrained``, the stock Trainer and ours."""

import copy
import shutil

import pytest
import safetensors.torch
import torch
from support import TESTS, assert_equal, tiny_gpt2

import torchprune_ds as tds

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

TOKENS = torch.tensor([[3, 4]])
ROWS = torch.arange(32 * 4).view(32, 4) ** 2 % 7
TEXT = [{"input_ids": row, "labels": row} for row in ROWS]
CLASSES = [{"input_ids": row, "labels": row[0] % 2} for row in ROWS]


def layer_of(model):
    return model.transformer.h[0].mlp.c_fc


def some_masks(model):
    weights = {name: p for name, p in model.named_parameters() if "c_fc" in name or "wte" in name}
    return {name: torch.arange(p.numel()).view_as(p) % 3 > 0 for name, p in weights.items()}


FIXED = {
    "fixed": lambda model: tds.apply_masks(model, some_masks(model), train_weights=True),
    "torch's": lambda model: tds.to_prune(tds.edge_popup(model)),
}
LIVE = {
    "model": tds.double_score,
    "body": lambda model: tds.double_score(model.transformer),
    "layer": lambda model: tds.double_score(layer_of(model)),
    "global": lambda model: tds.global_unstructured([(layer_of(model), "weight")], amount=0.5),
    "apply": lambda model: tds.DoubleScorePruning.apply(layer_of(model), "weight"),
}
ROUTES = [
    lambda model, folder: model.save_pretrained(folder),
    lambda model, folder: model.save_pretrained(folder, True, model.state_dict()),
    lambda model, folder: model.save_pretrained(folder, state_dict=tds.baked_state_dict(model)),
    lambda model, folder: model.save_pretrained(folder, max_shard_size=2000),
    lambda model, folder: torch.compile(model).save_pretrained(folder),
    lambda model, folder: transformers.Trainer(model, arguments(folder)).save_model(),
]


def arguments(folder, **options):
    settings = {"max_steps": 12, "save_steps": 6, "use_cpu": True, "disable_tqdm": True}
    return transformers.TrainingArguments(folder, report_to=[], **settings | options)


@pytest.mark.parametrize("kind", FIXED | LIVE)
def test_save_pretrained_reloads_with_the_masked_logits(kind, tmp_path):
    model = tiny_gpt2()
    model.save_pretrained(tmp_path / "dense")
    (FIXED | LIVE)[kind](model)
    for index, route in enumerate(ROUTES):
        route(model, tmp_path / str(index))
        reloaded = type(model).from_pretrained(tmp_path / str(index))
        torch.testing.assert_close(reloaded(TOKENS).logits, model(TOKENS).logits)
    if kind in FIXED:
        files = [tmp_path / name / "model.safetensors" for name in ("dense", "0", "1")]
        assert (
            len({(file.stat().st_size, *safetensors.torch.load_file(file)) for file in files}) == 1
        )
    if kind != "torch's":
        assert "save_pretrained" not in vars(tds.remove(model))
        assert not model._load_state_dict_pre_hooks


def test_a_copy_saves_its_own_weights(tmp_path):
    twin = copy.deepcopy(tds.double_score(tiny_gpt2()))
    tds.score_parameters(twin)[0].data.zero_()
    twin.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(TOKENS).logits, twin(TOKENS).logits)


@pytest.mark.parametrize("kind", [*FIXED, "model"])
@pytest.mark.parametrize("ours", [False, True])
def test_the_hugging_face_trainer_resumes_exactly(kind, ours, tmp_path):
    tiny_gpt2().save_pretrained(tmp_path / "base")

    def run(checkpoint):
        torch.manual_seed(0)
        model = (FIXED | LIVE)[kind](
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        )
        trainer = tds.interop.Trainer if ours else transformers.Trainer
        trainer(model, arguments(tmp_path, learning_rate=1e-2), train_dataset=TEXT).train(
            checkpoint
        )
        return model.state_dict()

    whole = run(None)
    assert_equal(run(str(tmp_path / "checkpoint-6")), whole)


def classifier(folder, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return tds.double_score(model, keep_trainable="classifier", **{"start": "dense"} | options)


@pytest.fixture
def base(tmp_path):
    sizes = {"dim": 128, "hidden_dim": 512, "n_layers": 6, "n_heads": 2, "vocab_size": 5000}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained(
        tmp_path / "base"
    )
    return tmp_path / "base"


@pytest.mark.parametrize("options", [{}, {"start": "random"}, {"amount": 0.3}])
def test_checkpoints_are_small_and_the_saved_folder_is_a_ticket(base, tmp_path, options):
    def run(checkpoint):
        model = classifier(base, **options)
        trainer = tds.interop.Trainer(model, arguments(tmp_path), train_dataset=CLASSES)
        trainer.train(checkpoint)
        trainer.save_model(tmp_path / "task")
        return model.eval()

    whole = run(None)
    size = sum(file.stat().st_size for file in (tmp_path / "checkpoint-6").iterdir())
    assert size <= 9 * tds.summary(whole).total.entries and tds.summary(whole).density < 1
    # This draws another pre_classifier and other scores.
    assert_equal(run(str(tmp_path / "checkpoint-6")).state_dict(), whole.state_dict())
    assert [file.name for file in (tmp_path / "task").iterdir()] == ["ticket.safetensors"]
    assert_equal(tds.from_ticket(tmp_path / "task")(TOKENS).logits, whole(TOKENS).logits)

    other = classifier(base, **options)
    other.distilbert.embeddings.LayerNorm.bias.data += 1
    with pytest.raises(tds.TicketError, match="other weights"):
        tds.interop.Trainer(other, arguments(tmp_path), train_dataset=CLASSES).train(True)


def test_our_trainer_takes_the_steps_of_fit(tmp_path):
    model = tds.double_score(tiny_gpt2().train())
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    twin, row = copy.deepcopy(model), ROWS[:1].expand(8, 4)
    tds.interop.Trainer(
        model, arguments(tmp_path, max_grad_norm=0), train_dataset=TEXT[:1] * 8
    ).train()
    tds.fit(twin, [{"input_ids": row, "labels": row}], epochs=12)
    # A key's bias has no gradient but for rounding, which the two do differently.
    ours, theirs = (layer_of(each).parametrizations.weight[0].scores for each in (model, twin))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_arguments_that_are_set_are_followed(tmp_path):
    settings = arguments(tmp_path, learning_rate=0.5, lr_scheduler_type="constant")
    trainer = tds.interop.Trainer(tds.double_score(tiny_gpt2()), settings)
    trainer.create_optimizer_and_scheduler(100)
    assert trainer.lr_scheduler.get_last_lr() == [0.5]


@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end(tmp_path, only_model):
    model, scores = tds.double_score(tds.init_weights(tiny_gpt2(), 0)), iter([0, 1])
    options = {"eval_strategy": "steps", "eval_steps": 6, "save_only_model": only_model}
    options |= {
        "load_best_model_at_end": True,
        "metric_for_best_model": "error",
        "greater_is_better": False,
    }
    data = {
        "train_dataset": TEXT,
        "eval_dataset": TEXT,
        "compute_metrics": lambda _: {"error": next(scores)},
    }
    tds.interop.Trainer(model, arguments(tmp_path, **options), **data).train()
    best, last = (tds.masks(tds.from_ticket(tmp_path / f"checkpoint-{n}")) for n in (6, 12))
    assert_equal(tds.masks(model), best)
    assert any(not torch.equal(best[name], last[name]) for name in best)


def stored_run(folder, checkpoint):
    model = classifier(TESTS / "fixtures/v2-bert-base")
    settings = arguments(folder, learning_rate=1e-3)
    tds.interop.Trainer(model, settings, train_dataset=CLASSES).train(checkpoint)
    return model


def test_a_stored_checkpoint_of_the_trainer_resumes(tmp_path):
    folder = shutil.copytree(TESTS / "fixtures/v1-trainer", tmp_path / "checkpoint-6")
    model = stored_run(tmp_path, str(folder))
    expected = safetensors.torch.load_file(TESTS / "fixtures/v1-trainer-expected.safetensors")
    torch.testing.assert_close(model.classifier.weight, expected["head"], rtol=0, atol=1e-4)
