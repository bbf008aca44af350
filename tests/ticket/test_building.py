"""Tickets that name their base. Every base here is a folder, or a cache that the test fills."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
from support import assert_equal, run_python, small_mlp, tiny_gpt2
from test_file import read, write

import torchprune_ds as tds
from torchprune_ds.cli import main

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(1, 7)[None]
COMMIT = "ab" * 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ticket.safetensors"


@pytest.fixture
def folder(tmp_path):
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 20}
    config = transformers.DistilBertConfig(**sizes, max_position_embeddings=8)
    transformers.DistilBertForMaskedLM(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder's files where the Hub's client would have cached them."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(folder, name, commit=COMMIT):
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    return publish


def classifier(name, **options):
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(name, num_labels=3, **options)


def adapt(model):
    return tds.double_score(model, keep_trainable="classifier")


def stored(path):
    return {entry.name for entry in tds.read_ticket(path).tensors if entry.data is not None}


def test_layers_that_the_checkpoint_lacks_are_stored(folder, path):
    model, state = adapt(classifier(folder)), torch.get_rng_state()
    tds.save_ticket(model, path)
    assert_equal(torch.get_rng_state(), state)
    assert stored(path) == {"pre_classifier.weight", "classifier.weight", "classifier.bias"}
    for loaded in (tds.load_ticket(classifier(folder), path), tds.from_ticket(path.parent)):
        assert_equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_another_process_needs_only_the_ticket(folder, path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model = adapt(classifier(folder.name))
    tds.save_ticket(model, path)
    code = "import sys, torch, torchprune_ds as t\n"
    code += "print(t.from_ticket(sys.argv[1])(torch.arange(1, 7)[None]).logits.tolist())"
    assert run_python("-c", code, path, cwd=folder).strip() == str(model(TOKENS).logits.tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_before_masking_are_stored(folder, path, dtype):
    model = classifier(folder).to(dtype)
    model.resize_token_embeddings(25, mean_resizing=False)
    model.distilbert.transformer.layer[0].ffn.lin1.weight.data *= 2
    tds.save_ticket(adapt(model), path)
    assert_equal(tds.from_ticket(path)(TOKENS).logits, model(TOKENS).logits)
    assert len(stored(path)) == 5


def test_the_hub_name_and_the_revision_in_use(folder, path, publish, tmp_path, capsys):
    publish(folder, "someone/base")
    model = adapt(classifier("someone/base"))
    classifier(folder).apply(lambda m: getattr(m, "reset_parameters", int)()).save_pretrained(
        folder
    )
    publish(folder, "someone/base", commit="cd" * 20)
    (tmp_path / "task").mkdir()
    tds.save_ticket(model, tmp_path / "task" / path.name)
    publish(tmp_path / "task", "someone/task")
    assert_equal(tds.from_ticket("someone/task")(TOKENS).logits, model(TOKENS).logits)

    origin = f"DistilBertForSequenceClassification from someone/base@{COMMIT}"
    with pytest.raises(tds.TicketError, match=f"other weights.*{origin}"):
        tds.load_ticket(classifier("someone/base"), tmp_path / "task")
    main(["inspect", str(tmp_path / "task")])
    assert origin in capsys.readouterr().out


def test_a_base_that_moved(folder, path):
    model = adapt(classifier(folder))
    tds.save_ticket(model, path)
    moved = folder.rename(folder.with_name("moved"))
    with pytest.raises(FileNotFoundError, match="base="):
        tds.from_ticket(path)
    assert_equal(tds.from_ticket(path, base=moved)(TOKENS).logits, model(TOKENS).logits)


def test_a_model_from_a_configuration(path):
    model = tds.double_score(tds.init_weights(tiny_gpt2(), 0))
    tds.save_ticket(model, path)
    assert_equal(tds.from_ticket(path)(TOKENS).logits, model(TOKENS).logits)
    tds.save_ticket(tds.double_score(tiny_gpt2()), path)
    with pytest.raises(tds.TicketError, match="no name or folder"):
        tds.from_ticket(path)


def test_tickets_that_name_no_model(path):
    tds.save_ticket(tds.double_score(small_mlp()), path)
    with pytest.raises(tds.TicketError, match="does not name its model"):
        tds.from_ticket(path)
    for mistyped in ("missing", "results/missing.safetensors", path.with_name("missing")):
        with pytest.raises(FileNotFoundError, match="no ticket"):
            tds.from_ticket(mistyped)


def test_a_class_of_the_users_is_not_built(folder, path):
    class DistilBertModel(transformers.DistilBertModel):
        pass

    tds.save_ticket(tds.double_score(DistilBertModel.from_pretrained(folder)), path)
    with pytest.raises(tds.TicketError, match="not a model class"):
        tds.from_ticket(path)


def forge(path, settings=(), **fields):
    manifest, *sections = read(path)
    base = manifest["base"]
    base.update(fields, settings=json.dumps(json.loads(base["settings"]) | dict(settings)))
    return write(path, manifest, *sections, version="2")


@pytest.mark.parametrize(
    "name", ["pipeline", "AutoModel", "Trainer", "os.system", "PreTrainedModel"]
)
def test_a_ticket_names_only_model_classes(folder, path, name):
    tds.save_ticket(adapt(classifier(folder)), path)
    with pytest.raises(tds.TicketError, match="not a model class"):
        tds.from_ticket(forge(path, architecture=name))


def test_no_code_runs_and_no_pickle_opens(path, tmp_path, publish):
    folder = tmp_path / "base"
    tiny_gpt2().save_pretrained(folder)
    model = tds.double_score(transformers.AutoModelForCausalLM.from_pretrained(folder))
    tds.save_ticket(model, path)
    (folder / "custom_generate").mkdir()
    for file in ("code.py", "custom_generate/generate.py"):
        (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = dict.fromkeys(["attn_implementation", "_attn_implementation"], "someone/kernel")
    settings |= {"auto_map": {"AutoConfig": "code.Config"}, "transformers_weights": "other.bin"}
    assert_equal(tds.from_ticket(forge(path, settings))(TOKENS).logits, model(TOKENS).logits)
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(OSError, match="model.safetensors"):
        tds.from_ticket(path)


def test_timm(path, tmp_path, publish):
    timm, name = pytest.importorskip("timm"), "test_resnet.r160_in1k"
    (folder := tmp_path / "base").mkdir()
    safetensors.torch.save_model(timm.create_model(name), folder / "model.safetensors")
    publish(folder, f"timm/{name}")
    model = timm.create_model(name, pretrained=True, num_classes=4, in_chans=1).eval()
    tds.save_ticket(tds.double_score(model), path)
    assert str(tds.read_ticket(path).base) == f"timm {name} from timm/{name}@{COMMIT}"
    assert {key for key in stored(path) if key.endswith(("weight", "bias"))} == {
        "fc.weight",
        "fc.bias",
    }
    x = torch.randn(2, 1, 32, 32)
    tds.save_ticket(tds.from_ticket(path), path)
    assert_equal(tds.from_ticket(path)(x), model(x))
    with pytest.raises(tds.TicketError, match="checkpoint_path"):
        tds.from_ticket(forge(path, {"checkpoint_path": "weights.pth"}))
    with pytest.raises(tds.TicketError, match="not a model of timm"):
        tds.from_ticket(forge(path, architecture="hf-hub:someone/model"))

    tds.save_ticket(tds.double_score(timm.create_model(name)), path)
    assert tds.read_ticket(path).base.name is None
