import pytest
import torch
from support import batches_of, small_mlp
from torch import nn

import torchprune_ds as tds

ODD_NAME = "<b>|[red]$\\x$"


def odd_model():
    return tds.edge_popup(nn.ModuleDict({ODD_NAME: nn.Linear(4, 2)}), 0.5)


def test_summary_counts():
    model = tds.apply_masks(small_mlp(), {"0.bias": torch.arange(9) < 2, "2.bias": torch.ones(3)})
    table = tds.summary(model)
    assert table.densities == {"0.bias": 2 / 9, "2.bias": 1} and table.density == 5 / 12
    assert str(table).splitlines()[-1].split() == [
        "|",
        "total",
        "|",
        "|",
        "5",
        "|",
        "12",
        "|",
        "0.417",
        "|",
    ]


@pytest.mark.parametrize("masked", [False, True])
def test_zeros_that_the_weights_hold_are_not_counted_as_kept(masked):
    model = small_mlp().append(nn.LayerNorm(3))
    model[0].weight.data[:6] = 0
    table = tds.summary(tds.double_score(model, start="dense") if masked else model)
    assert table.densities == {"0.weight": 1 / 3, "0.bias": 1, "2.weight": 1, "2.bias": 1}


def test_names_stay_text():
    table = tds.summary(odd_model())
    assert "&lt;b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()
    assert r"\<b\>\|\[red\]" in str(table)


def test_plots_show_the_right_numbers(tmp_path):
    pytest.importorskip("matplotlib")
    model = tds.double_score(small_mlp())
    history = tds.fit(model, batches_of(), epochs=3, validation=batches_of())
    masks = tds.masks(model)
    bars = tds.plots.density_per_layer(model).axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx(
        [m.float().mean().item() for m in masks.values()]
    )
    curves = tds.plots.training_curves(history)
    assert list(curves.axes[0].lines[1].get_ydata()) == history.validation_accuracy
    image = tds.plots.mask_image(masks["0.weight"])
    assert image.axes[0].images[0].get_array().tolist() == masks["0.weight"].float().tolist()
    for figure in (curves, image, tds.plots.density_per_layer(odd_model())):
        figure.savefig(tmp_path / "figure.png")
