import json

import pytest
import torch
from PIL import Image
from support import TESTS, run_python

from torchprune_ds.cli import main
from torchprune_ds.experiments import build_model

QUICK = ["--epochs", "1", "--model", "mlp-16"]


@pytest.fixture
def run(capsys):
    def call(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_the_main_job_with_no_arguments(tmp_path):
    lines = run_python("-m", "torchprune_ds", "extract", cwd=tmp_path).splitlines()
    before, after = (float(line.split()[3].rstrip("%")) for line in lines[:2])
    assert before < 30 and after > 82
    assert sum(".weight" in line for line in lines) == 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["double_score", "edge_popup", "snip"])
def test_a_ticket_rebuilds_its_model(run, tmp_path, method, capsys):
    path = tmp_path / "ticket"
    found = run("extract", *QUICK, "--method", method, "--amount", 0.8, "--seed", 3, "--out", path)
    assert found["density"] == pytest.approx(0.2, abs=1e-4)
    assert run("evaluate", path)["accuracy"] == found["accuracy"]
    facts = run("inspect", path)
    assert facts["densities"] == found["densities"] and facts["seeds"] == [3]
    assert main(["inspect", str(path)]) == 0 and "1.weight" in capsys.readouterr().out


def test_a_seed_repeats_the_run(run):
    first, second = (run("extract", *QUICK) for _ in range(2))
    assert first["densities"] == second["densities"]


@pytest.mark.parametrize("model", ["mlp-32", "conv2", "resnet18"])
def test_an_image_folder(run, tmp_path, model):
    for name, colour in {"rouge": "red", "bleu": "blue"}.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(6):
            Image.new("RGB", (9 + index, 9), colour).save(tmp_path / f"images/{name}/{index}.JPG")
    epochs = 2 if model == "resnet18" else 30
    options = "--data", tmp_path / "images", "--image-size", 8, "--epochs", epochs, "--model", model
    found = run("extract", *options, "--out", tmp_path / "ticket")
    assert run("evaluate", tmp_path / "ticket")["accuracy"] == found["accuracy"]
    assert model == "resnet18" or found["accuracy"] == 1
    assert main(["evaluate", str(tmp_path / "ticket"), "--data", "sample"]) == 1


@pytest.mark.parametrize(("name", "convolutions"), [("conv2", 2), ("conv4", 4), ("conv6", 6)])
def test_conv_models(name, convolutions):
    model = build_model(name, 1, 28, 7)
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in model) == convolutions
    assert model(torch.ones(1, 1, 28, 28)).shape == (1, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["extract", "--amount", "1.5"], "amount"),
        (["extract", "--amount", "half"], "--amount"),
        (["extract", "--epochs", "0"], "epochs"),
        (["extract", "--lr", "nan"], "rate"),
        (["extract", "--seed", "-1"], "seed"),
        (["extract", "--model", "resnet81"], "resnet18"),
        (["extract", "--model", "mlp-0"], "hidden widths"),
        (["extract", "--model", "mlp-999999-999999"], "over the limit"),
        (["extract", "--model", "alexnet"], "--image-size"),
        (["extract", "--method", "magic"], "double_score"),
        (["extract", "--data", "nowhere"], "nowhere"),
        (["extract", "--device", "abacus"], "abacus"),
        (["extract", "--out", "nowhere/ticket"], "folder that exists"),
        (["inspect", "missing"], "no ticket"),
        (["inspect", __file__], "not a ticket"),
        (["evaluate", str(TESTS / "fixtures/v1-seeded.safetensors")], "load_ticket"),
        ([], "required"),
    ],
)
def test_bad_input_prints_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        raise SystemExit(main(arguments))
    output, error = capsys.readouterr()
    assert stopped.value.code and not output
    assert error.count("\n") == 1 and message in error
