"""Lightning and Accelerate."""

import pytest
import torch
from support import batches_of, small_mlp
from torch import nn

import torchprune_ds as tds


def lightning_fit(model, configure, checkpoint=None, **options):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return configure(self)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", **quiet, **options)
    loader = torch.utils.data.DataLoader(batches_of(), batch_size=None)
    trainer.fit(Task(), loader, ckpt_path=checkpoint)
    return trainer


def masked():
    return tds.double_score(tds.init_weights(small_mlp(), 0), keep_trainable="2.bias", seed=0)


def fitted(**options):
    model = masked()
    tds.fit(model, batches_of(), epochs=4, loss_fn=nn.functional.cross_entropy, **options)
    return model.state_dict()


def test_lightning_takes_the_steps_of_fit_and_resumes(tmp_path):
    def configure(task):
        optimizer, scheduler = tds.make_optimizer(task, steps=8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
    lightning_fit(masked(), configure, max_epochs=2, **options).save_checkpoint(tmp_path / "half")
    lightning_fit(model := masked(), configure, tmp_path / "half", max_epochs=4, **options)
    torch.testing.assert_close(model.state_dict(), fitted(accumulate=2, max_grad_norm=0.05))


def test_accelerate_takes_the_steps_of_fit():
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    model = masked()
    model, optimizer, scheduler = accelerator.prepare(model, *tds.make_optimizer(model, steps=8))
    for x, y in batches_of() * 4:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), fitted(accumulate=2))


def test_lightnings_model_pruning_passes_its_amount():
    model, callbacks = small_mlp(), pytest.importorskip("lightning.pytorch.callbacks")
    options = {
        "max_epochs": 1,
        "callbacks": [callbacks.ModelPruning(tds.DoubleScorePruning, amount=20)],
    }
    with pytest.warns(UserWarning, match="ranked by magnitude"):
        lightning_fit(model, lambda task: torch.optim.Adam(task.parameters()), **options)
    assert sum(int((p == 0).sum()) for p in model.parameters()) == 20
