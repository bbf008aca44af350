"""``torchprune-ds compress``, on a tiny model in a folder."""

import json
import math
import random

import pytest
import torch
from support import assert_equal

import torchprune_ds as tds
from torchprune_ds.cli import main
from torchprune_ds.experiments import text as texts
from torchprune_ds.experiments.text import read_documents, token_windows

transformers = pytest.importorskip("transformers")
WORDS = ["<s>", "</s>", "?", "é", "a", "b", "c", "d"]
LINES = [" ".join(random.Random(line).choices(WORDS[3:], k=20)) for line in range(40)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder = tmp_path_factory.mktemp("base")
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, max_position_embeddings=16, initializer_range=0.5
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options", ["--pattern 2:4", "--amount 0.5 --pattern 2x4 --blockwise --train-weights"]
)
def test_the_folder_loads_with_stock_code_and_the_ticket_agrees(base, tmp_path, capsys, options):
    (tmp_path / "text.txt").write_text("\n".join(LINES), encoding="utf-8")
    out = tmp_path / "models" / "pruned"
    command = f"compress {base} --text {tmp_path}/text.txt --out {out} --steps 4 --json {options}"
    assert main(command.split()) == 0
    figures = json.loads(capsys.readouterr().out)
    pruned = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert pruned.dtype == torch.bfloat16 and pruned.config.use_cache
    matrices = [p for p in pruned.model.layers.parameters() if p.dim() == 2]
    assert sum(int((p == 0).sum()) for p in matrices) * 2 == sum(p.numel() for p in matrices)
    assert pruned.lm_head.weight.all()
    assert_equal(tds.from_ticket(out).state_dict(), pruned.state_dict())
    tokens = transformers.AutoTokenizer.from_pretrained(out)(" ".join(LINES)).input_ids[1:]
    last = torch.nn.functional.pad(torch.tensor(tokens[720:795]).view(5, 15), (1, 0))
    for key, folder in {"perplexity_before": base, "perplexity": out}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert figures[key] == pytest.approx(
            math.exp(model(last, labels=last).loss.item()), rel=0.01
        )


def jsonl(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


RECORDS = [{"id": "first", "text": "é a\u2028b"}, {"id": "second", "text": "c"}]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", jsonl(RECORDS)),
        ("a.JSONL", "\ufeff" + jsonl(RECORDS, ensure_ascii=False).replace("\n", "\r\n\r\n")),
        ("joined.jsonl", "".join("\ufeff" + jsonl([record]) for record in RECORDS)),
        ("misnamed.txt", jsonl(RECORDS).strip()),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("strings.ndjson", jsonl(record["text"] for record in RECORDS)),
        ("other.jsonl", jsonl({"n": 1, "body": record["text"]} for record in RECORDS)),
        ("holes.jsonl", jsonl([RECORDS[0], {"text": None}, {"text": ""}, RECORDS[1]])),
        (
            "chat.jsonl",
            jsonl({"messages": [{"role": "user", "content": r["text"]}]} for r in RECORDS),
        ),
        ("plain.txt", "\ufeffé a\r\nb </s> c"),
    ],
)
def test_text_as_people_save_it(base, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    windows = token_windows(read_documents(tmp_path / name), tokenizer, 4, 100)
    assert windows.tolist() == [[0, 3, 4, 5], [0, 1, 6, 1]]


def test_only_the_beginning_of_a_huge_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MOST_CHARACTERS", 40)
    (tmp_path / "a.jsonl").write_text(jsonl([{"text": "abc"}] * 9))
    assert list(read_documents(tmp_path / "a.jsonl")) == ["abc"] * 2


@pytest.mark.parametrize(
    "content, options, message",
    [
        (b"a b c", "", "too little text"),
        (b"", "", "too little text"),
        (b"a " * 900, "--tokens 100", "too little text: --tokens 100"),
        ("a é".encode("utf-16"), "", "save it as UTF-8"),
        ("a b".encode("utf-16-le"), "", "save it as UTF-8"),
        ("a é".encode("cp1252"), "", "save it as UTF-8"),
        (b'{"text": "a"}\n{"text": a}\n', "", "line 2 of"),
        (b'{"prompt": "a", "answer": "b"}', "", "['prompt', 'answer']; name its text with --field"),
        (b'{"text": "a"}', "--field body", "fields ['text']"),
        (b'{"text": [1, 2]}', "", "not text"),
        (b"a " * 900, "--pattern 3x3", "needs a multiple of 3"),
        (b"a " * 900, "--out .", "it exists"),
        (b"a " * 900, "--out text/inside", "no folder can be made"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_its_cause_and_writes_nothing(
    base, tmp_path, monkeypatch, capsys, content, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_bytes(content)
    assert main(f"compress {base} --text text --out out --amount 0.5 {options}".split()) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


@pytest.mark.parametrize("uniform", [False, True])
def test_channels_give_a_smaller_model(base, tmp_path, capsys, uniform):
    (tmp_path / "text.txt").write_text("\n".join(LINES), encoding="utf-8")
    command = f"compress {base} --text {tmp_path}/text.txt --out {tmp_path}/out --steps 2"
    command += " --pattern channels --amount 0.4 --multiple 1" + " --uniform" * uniform
    assert main(command.split()) == 0
    loader = transformers.AutoModelForCausalLM.from_pretrained if uniform else tds.from_ticket
    assert f"{loader.__name__} loads" in capsys.readouterr().out
    small = loader(tmp_path / "out")
    kept = sum(p.numel() for p in small.model.layers.parameters() if p.dim() == 2)
    assert 0.55 < kept / 1280 <= 0.6 and small.dtype == torch.bfloat16
    assert small(torch.tensor([[0, 3]])).logits.isfinite().all()
