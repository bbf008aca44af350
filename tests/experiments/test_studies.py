import json

import pytest
import torch
from support import batches_of, small_mlp

import torchprune_ds as tds
from torchprune_ds.cli import main
from torchprune_ds.experiments.runs import Runs
from torchprune_ds.experiments.studies import STUDIES

pytest.importorskip("matplotlib")


@pytest.mark.parametrize("name", STUDIES)
def test_a_quick_study_writes_its_results_and_resumes(name, tmp_path):
    command = ["experiment", name, "--quick", "--out", str(tmp_path)]
    assert main(command) == 0
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    table = (tmp_path / f"{name}.md").read_text(encoding="utf-8")
    assert "±" in table
    data = json.loads((tmp_path / f"{name}.json").read_bytes())
    if name == "ablation":
        hashes = {variant: result["masks_sha256"] for variant, result in data.items()}
        assert hashes["Adam: edge-popup on (W, 0)"] == hashes["Adam: double scoring"]
        assert hashes["Adam with decay: T trainable"] != hashes["Adam with decay: T frozen"]
    if name == "strong":
        half = {method: cells[0] for method, cells in data["methods"].items()}
        assert len(half) == 10 and all(cell["density"] == 0.5 for cell in half.values())
        assert min(half["double_score"]["test"]) > 2 * max(half["random"]["test"])

    *kept, lost = sorted((tmp_path / "runs").glob("*.json"), key=lambda p: p.stat().st_mtime_ns)
    lost.unlink()
    stamps = [path.stat().st_mtime_ns for path in kept]
    assert main(command) == 0
    assert lost.exists() and [path.stat().st_mtime_ns for path in kept] == stamps
    if name != "landscape":  # Its table holds timings.
        assert (tmp_path / f"{name}.md").read_text(encoding="utf-8") == table


def test_runs_with_other_settings_are_kept_apart(tmp_path):
    def noise(seed):
        return torch.rand(()).item()

    first = Runs(tmp_path, "a")
    assert first.get(noise, seed=0) != first.get(noise, seed=1)
    assert Runs(tmp_path, "b").get(noise, seed=1) == first.get(noise, seed=1)
    assert len(list(first.directory.iterdir())) == 3


def test_compare_chooses_on_validation_and_reports_test():
    train, validation = batches_of(count=30), batches_of(seed=1)
    # Whatever does best on validation does badly here.
    test = [(x, (y + 1) % 3) for x, y in validation]
    report = tds.experiments.compare(
        small_mlp,
        train,
        validation,
        test,
        epochs=3,
        methods=["edge_popup"],
        seeds=[0],
        densities=[0.01, 0.5],
        tune=False,
    )
    best = report.data["methods"]["edge_popup"][2]
    assert best["settings"]["density"] == 0.5 and best["test"][0] < 25
    assert "edge_popup" in str(report)
