"""A layer trains alike however it stores its matrix."""

import pytest
import torch
from support import Conv1D
from torch import nn

import torchprune_ds as tds


class Experts(nn.Module):
    def __init__(self, shape, is_transposed):
        super().__init__()
        self.up_proj, self.is_transposed = nn.Parameter(torch.randn(shape)), is_transposed

    def forward(self, x):
        return (
            (x @ (self.up_proj if self.is_transposed else self.up_proj.mT)).movedim(0, 1).flatten(1)
        )


def regrouped(tensor):
    """A transposed convolution's (2 groups of inputs, outputs, 1) as a convolution's."""
    return tensor.view(2, 6, 10, 1).transpose(1, 2).reshape(20, 6, 1)


# The layer, the usual one that it is compared with, its weight as that one's, an input's shape.
CASES = {
    "Conv1D": (lambda: Conv1D(12, 20), lambda: nn.Linear(12, 20, bias=False), torch.t, (12,)),
    "ConvTranspose": (
        lambda: nn.ConvTranspose1d(12, 20, 1, groups=2, bias=False),
        lambda: nn.Conv1d(12, 20, 1, groups=2, bias=False),
        regrouped,
        (12, 3),
    ),
    "experts": (
        lambda: Experts((2, 10, 12), False),
        lambda: nn.Linear(12, 20, bias=False),
        lambda tensor: tensor.flatten(0, 1),
        (12,),
    ),
    "transposed experts": (
        lambda: Experts((2, 12, 10), True),
        lambda: nn.Linear(12, 20, bias=False),
        lambda tensor: tensor.mT.flatten(0, 1),
        (12,),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("start", ["random", "dense"])
@pytest.mark.parametrize("choice", ["auto", "portable"])
def test_fit_takes_the_steps_of_the_usual_layer(name, start, choice):
    build, build_usual, as_usual, shape = CASES[name]
    layer, usual = (tds.double_score(b(), start=start, include="*") for b in (build, build_usual))
    for ours, theirs in zip(layer.parameters(), usual.parameters(), strict=True):
        theirs.data.copy_(as_usual(ours))
    x = torch.randn(32, *shape)
    batches = [(x, torch.randn_like(usual(x)))]
    for model in (layer, usual):
        with tds.use_kernels(choice):
            tds.fit(model, batches, epochs=4, loss_fn=nn.functional.mse_loss)
    (ours,), (theirs,) = tds.score_parameters(layer), tds.score_parameters(usual)
    torch.testing.assert_close(as_usual(ours), theirs, rtol=0, atol=2e-5)
