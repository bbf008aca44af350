import math

import numpy as np
import pytest
import torch
from support import assert_equal, small_mlp, unchanged
from torch import nn

import torchprune_ds as tds
from torchprune_ds.model import weights
from torchprune_ds.model.axes import fan_in
from torchprune_ds.model.targets import Site


def test_before_and_after_masking_give_the_same_weights():
    early = tds.double_score(tds.init_weights(small_mlp(), 3), seed=0)
    late = tds.init_weights(tds.double_score(small_mlp(), seed=0), 3)
    assert_equal(early.state_dict(), late.state_dict())
    other = tds.init_weights(tds.double_score(small_mlp(), seed=0), 4)
    assert not torch.equal(other[0].weight, early[0].weight)


@pytest.mark.parametrize(
    ("distribution", "kurtosis"),
    [("signed_constant", 1), ("kaiming_uniform", 1.8), ("kaiming_normal", 3)],
)
def test_distributions(distribution, kurtosis):
    model = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 400), nn.Linear(400, 2))
    tds.init_weights(model, 0, distribution=distribution)
    values = model[0].weight.detach() / math.sqrt(2 / (400 * 0.5))
    moments = [float(values.pow(power).mean()) for power in (1, 2, 4)]
    assert moments == pytest.approx([0, 1, kurtosis], abs=0.05)
    assert all(p.all() for p in model.parameters())
    assert abs(np.corrcoef(values.flatten(), model[1].weight.detach().flatten())[0, 1]) < 0.01


def test_the_scale_follows_the_density_and_is_smaller_in_the_last_layer():
    model = tds.init_weights(small_mlp(), 0, density=1 / 16)
    sizes = [model[i].weight.abs().unique().item() for i in (0, 2)]
    assert sizes == pytest.approx([4 / math.sqrt(6), 0.7 * 4 / 3])
    assert model[0].bias.abs().max() < sizes[0] and len(model[0].bias.unique()) == 9


def test_the_stream_is_the_documented_one():
    recipe = {"distribution": "signed_constant", "seed": 7, "stream": 2, "scale": 0.25}
    words = np.random.PCG64([7, 2]).random_raw(weights.CHUNK // 4 + 2).tolist()
    expected = [0.25 if word >> (16 * i + 15) & 1 else -0.25 for word in words for i in range(4)]
    assert weights.draw(recipe, torch.Size([weights.CHUNK + 5])).tolist() == expected[:-3]


def test_the_normal_table_is_safe_from_a_platforms_rounding():
    exact = weights.unit_values("kaiming_normal")
    for error in (1 - 1e-14, 1 + 1e-14):
        assert np.array_equal((exact * error).astype(np.float32), exact.astype(np.float32))
    quantiles = (torch.arange(65536, dtype=torch.float64) + 0.5) / 65536
    assert_equal(torch.from_numpy(exact).float(), torch.special.ndtri(quantiles).float())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(5, 3), (1, 5)),
        (nn.Conv2d(6, 4, 3, groups=2), (1, 6, 5, 5)),
        (nn.ConvTranspose1d(6, 4, 3, groups=2), (1, 6, 9)),
        (nn.ConvTranspose2d(3, 8, 4, stride=2), (1, 3, 5, 5)),
    ],
)
def test_fan_in_counts_the_inputs_to_one_output(layer, shape):
    nn.init.ones_(layer.weight)
    nn.init.zeros_(layer.bias)
    counted = int(layer(torch.ones(shape)).max())
    assert fan_in(Site(layer, "weight")) == fan_in(Site(layer, "bias")) == counted


def test_fan_in_of_recurrent_biases_and_gpt2():
    assert [fan_in(Site(nn.GRU(5, 3), name)) for name in ("bias_ih_l0", "bias_hh_l0")] == [5, 3]
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(nf=7, nx=2)
    assert fan_in(Site(layer, "weight")) == fan_in(Site(layer, "bias")) == 2


@pytest.mark.parametrize(
    "options", [{"seed": -1}, {"seed": 0.5}, {"density": 0}, {"density": 2}, {"distribution": "x"}]
)
def test_bad_input_changes_nothing(options):
    model = small_mlp()
    with unchanged(model), pytest.raises(ValueError, match=next(iter(options))):
        tds.init_weights(model, **({"seed": 0} | options))
