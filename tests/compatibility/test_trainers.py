"""Lightning's pruning callback and resuming with the Trainer. The docs hold the plain examples."""

import pytest
import torch
from support import assert_equal, batches_of, small_mlp
from torch import nn

import torchprune_ds as tds


def lightning_fit(model, **callback_options):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback = lightning.pytorch.callbacks.ModelPruning(tds.DoubleScorePruning, **callback_options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(batches_of(), batch_size=None))


def test_lightnings_model_pruning_passes_its_amount():
    model = small_mlp()
    with pytest.warns(UserWarning, match="ranked by magnitude"):
        lightning_fit(model, amount=20)
    assert sum(int((p == 0).sum()) for p in model.parameters()) == 20


def test_the_hugging_face_trainer_resumes_exactly(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.BertConfig(**sizes, intermediate_size=8)
    data = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(20, (32, 5))]

    def run(checkpoint):
        model = transformers.BertForSequenceClassification(config)
        tds.double_score(model, start="dense", keep_trainable="classifier")
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, **settings, report_to=[])
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model

    whole = run(None)
    assert tds.summary(whole).density < 1
    assert_equal(run(str(tmp_path / "checkpoint-2")).state_dict(), whole.state_dict())
