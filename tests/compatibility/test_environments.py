"""Other default devices, devices with limits, and a torch that lacks a private name."""

import copy
import os

import pytest
import torch
from support import PretendMps, assert_equal, batches_of, pairs_of, run_python, small_cnn
from torch.utils._python_dispatch import TorchDispatchMode

import torchprune_ds as tds
from torchprune_ds.experiments import TensorBatches

BATCHES = batches_of((2, 5, 5))


def ticket_round_trip(model, path):
    tds.save_ticket(tds.double_score(copy.deepcopy(model), keep_trainable="4", seed=0), path)
    tds.load_ticket(model, path)


JOBS = {
    "fit": lambda m, _: tds.fit(
        tds.double_score(tds.init_weights(m, 0), seed=0),
        TensorBatches(*BATCHES[0], 4, seed=0),
        epochs=2,
        validation=BATCHES,
    ),
    "seeded amount": lambda m, _: tds.double_score(m, amount=0.5, start="dense", seed=0),
    "importance": lambda m, _: tds.global_unstructured(
        pairs_of(m), importance_scores={(m[0], "weight"): m[0].weight}, amount=0.5, seed=0
    ),
    "ticket": ticket_round_trip,
    "rigl": lambda m, _: tds.apply_masks(m, tds.methods.rigl(m, BATCHES, epochs=1, seed=0)),
    "synflow": lambda m, _: tds.apply_masks(m, tds.methods.synflow(m, BATCHES, rounds=2)),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_default_device_does_not_matter(job, tmp_path):
    model = small_cnn()
    twin = copy.deepcopy(model)
    JOBS[job](twin, tmp_path / "ticket")
    with torch.device("meta"):
        JOBS[job](model, tmp_path / "ticket")
    assert_equal(model.state_dict(), twin.state_dict())


def test_mps_is_spared_float64():
    layer = torch.nn.Linear(4, 1)
    importance = torch.tensor([[1.0, -9.0, 3.0, 2.0]]).as_subclass(PretendMps)
    method = tds.DoubleScorePruning.apply(layer, "weight", amount=2, importance_scores=importance)
    assert method.mask.tolist() == [[False, True, True, False]]


def test_only_a_copy_to_cuda_runs_ahead_of_the_host():
    copies = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and "device" in kwargs:
                copies.append(kwargs.get("non_blocking", False))
            return func(*args, **kwargs)

    def stop(output, target):
        raise KeyboardInterrupt

    with Record(), pytest.raises(KeyboardInterrupt):
        tds.evaluate(torch.nn.Linear(6, 3, device="meta"), batches_of(), stop)
    assert copies == [False, False]


WITHOUT_PRIVATE_NAMES = """
import torch
names = [(torch, "_assert_async"), (torch._C, "_are_functorch_transforms_active")]
saved = [getattr(*name) for name in names]
for name in names:
    delattr(*name)
import torchprune_ds as tds
# Torch itself needs them back.
for name, value in zip(names, saved):
    setattr(*name, value)

layer = tds.double_score(tds.init_weights(torch.nn.Linear(8, 8), 0), amount=0.5)
x = torch.randn(64, 8)
history = tds.fit(layer, [(x, x.argmax(1))], epochs=20)
assert history.loss[-1] < history.loss[0] and tds.summary(layer).density == 0.5
tds.score_parameters(layer)[0].data[0] = torch.nan
try:
    with tds.use_kernels("portable"):
        layer(x)
except RuntimeError as error:
    print(error)
"""


def test_a_torch_without_the_private_names():
    assert "must be finite" in run_python("-c", WITHOUT_PRIVATE_NAMES)


def test_training_without_numbas_compiler():
    code = "import torch, torchprune_ds as t; layer = t.double_score(torch.nn.Linear(8, 8))\n"
    code += "print(len(t.fit(layer, [(torch.eye(8), torch.arange(8))], epochs=2).loss))"
    assert run_python("-c", code, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}) == "2\n"
