"""Masks against fine-tuning on pretrained models: python tests/benchmarks/pretrained.py TASK

image: timm/resnet18.a1_in1k on FashionMNIST.
text:  sentence-transformers/all-MiniLM-L6-v2 on Li and Roth's question classes. Pass the folder of
       NLTK's "qc" corpus as --data-dir.
"""

import argparse
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from timing import show

import torchprune_ds as tds
from torchprune_ds.experiments import TensorBatches, load_images
from torchprune_ds.experiments.runs import Runs, mean_and_spread

STEPS = 200
# Every rival gets the best of its rates on the validation split. Masks use fit's default.
RATES = {
    "masks": [None],
    "full fine-tuning": [1e-3, 3e-3, 1e-2],
    "linear probe": [3e-3, 1e-2, 3e-2],
}
TEXT_RATES = RATES | {
    "full fine-tuning": [3e-5, 1e-4, 3e-4, 1e-3],
    "linear probe": [0.1, 0.3, 1.0, 3.0],
    "LoRA, rank 8": [3e-4, 1e-3, 3e-3, 1e-2],
}


class ImageTask:
    rates, head = RATES, "fc"

    def __init__(self, directory):
        self.images = load_images("FashionMNIST", directory, size=32, channels=3)

    def model(self):
        import timm

        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def splits(self, seed):
        def batches(pixels, labels, size, seed=None):
            return TensorBatches((pixels / 255 - 0.45) / 0.225, labels, size, seed)

        (pixels, labels), test = self.images.train, self.images.test
        train = batches(pixels[:55_000], labels[:55_000], 64, seed)
        return train, batches(pixels[55_000:], labels[55_000:], 500), batches(*test, 500)


class TextTask:
    rates, head, name = TEXT_RATES, "classifier", "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self, directory):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        self.train, self.test = (
            [line.split(" ", 1) for line in Path(directory, name).read_text("latin-1").splitlines()]
            for name in ("train.txt", "test.txt")
        )
        self.classes = sorted({label.split(":")[0] for label, _ in self.train})

    def model(self):
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=6)

    def batches(self, rows):
        for start in range(0, len(rows), 16):
            labels, texts = zip(*rows[start : start + 16], strict=True)
            batch = self.tokenizer(list(texts), padding=True, return_tensors="pt")
            labels = torch.tensor([self.classes.index(label.split(":")[0]) for label in labels])
            yield {**batch, "labels": labels}

    def splits(self, seed):
        rows = self.train[:-500]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        parts = [rows[i] for i in order], self.train[-500:], self.test
        return [list(self.batches(part)) for part in parts]


def prepare(model, method, head, seed):
    if method == "masks":
        return tds.double_score(model, start="dense", keep_trainable=head, seed=seed)
    if method == "linear probe":
        model.requires_grad_(False).get_submodule(head).requires_grad_(True)
    if method.startswith("LoRA"):
        import peft

        config = peft.LoraConfig(
            task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear"
        )
        return peft.get_peft_model(model, config)
    return model


def file_size(model, method):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        if method == "masks":
            tds.save_ticket(model, path)
        else:
            changed = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
            statistics = {name: b for name, b in model.named_buffers() if "running" in name}
            safetensors.torch.save_file(changed | statistics, path)
        return path.stat().st_size


def main(args):
    task = {"image": ImageTask, "text": TextTask}[args.task](args.data_dir)

    def adapt(method, rate, seed):
        model = prepare(task.model(), method, task.head, seed)
        train, validation, test = task.splits(seed)
        tds.fit(model, train, epochs=1, steps_per_epoch=STEPS, lr=rate, progress=False)
        return {
            "validation": tds.evaluate(model, validation).accuracy,
            "test": 100 * tds.evaluate(model, test).accuracy,
            "bytes": file_size(model, method),
            "density": tds.summary(model).density,
        }

    runs, rows = Runs(Path(args.out), args.task), []
    for method, rates in task.rates.items():
        merit = {r: runs.get(adapt, method=method, rate=r, seed=0)["validation"] for r in rates}
        rate = max(rates, key=merit.get)
        results = [runs.get(adapt, method=method, rate=rate, seed=seed) for seed in range(3)]
        accuracy, first = mean_and_spread([r["test"] for r in results]), results[0]
        size, density = f"{first['bytes'] / 1e6:.2f} MB", f"{first['density']:.3f}"
        rows.append([method, rate or "default", accuracy, size, density])
    show(
        f"{args.task}, {STEPS} steps",
        ["method", "rate", "test accuracy (%)", "file", "density"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["image", "text"])
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--out", default="results", help="keeps finished runs, for resuming")
    torch.set_flush_denormal(True)
    main(parser.parse_args())
