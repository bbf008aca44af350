"""``torchprune-ds compress --images``."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

import torchprune_ds as tds
from torchprune_ds.cli import main


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    (folder / "deeper").mkdir()
    for index in range(70):
        image = Image.fromarray(generator.integers(256, size=(20, 9 + index, 3), dtype=np.uint8))
        image.convert(["RGB", "L", "P"][index % 3]).save(
            folder / f"{'deeper/' * (index % 2)}{index}.PNG"
        )
    return folder


@pytest.mark.parametrize("name", ["test_resnet", "torchvision:squeezenet1_1"])
def test_the_ticket_builds_the_smaller_model(images, tmp_path, capsys, name):
    if name.startswith("torchvision"):
        dense = torchvision.models.squeezenet1_1(num_classes=7)
    else:
        dense = pytest.importorskip("timm").create_model(name, num_classes=7)
    safetensors.torch.save_model(dense, tmp_path / "weights")
    command = f"compress {name} --images {images} --weights {tmp_path}/weights --out {tmp_path}/out"
    command += " --pattern channels --amount 0.5 --image-size 32 --steps 1"
    assert main([*command.split(), *["--json"] * (name == "test_resnet")]) == 0
    printed, small = capsys.readouterr().out, tds.from_ticket(tmp_path / "out")
    before, after = (sum(map(torch.numel, model.parameters())) for model in (dense, small))
    assert after / before == pytest.approx(0.5, abs=0.02)
    assert small(torch.zeros(1, 3, 32, 32)).shape == (1, 7)
    if name == "test_resnet":
        assert json.loads(printed)["widths"]["parameters"] == [before, after]
        assert small.num_features == small.fc.in_features
    else:
        assert f"{after:,}" in printed and "latency at batch 7" in printed
    assert main(["inspect", f"{tmp_path}/out"]) == 0


@pytest.mark.parametrize(
    "options, message",
    [
        ("torchvision:resnet18 --images missing", "too few images: missing has 0"),
        ("torchvision:nothing --images {images}", "no classifier 'nothing'"),
        ("torchvision:resnet18 --images {images} --weights {images}/0.PNG", "not a safetensors"),
        ("torchvision:resnet18", "either --text or --images"),
    ],
)
def test_an_error_names_its_cause(images, tmp_path, capsys, options, message):
    command = f"compress --amount 0.5 --out {tmp_path}/out {options.format(images=images)}"
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
