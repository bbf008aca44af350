import collections
import gc

import pytest
import torch
import torchvision
from torch import nn

import torchprune_ds as tds
from torchprune_ds.compression.blocks import Walk
from torchprune_ds.kernels.bits import pack_bits
from torchprune_ds.masking.learned import LearnedMask
from torchprune_ds.model.prunable import targets_to_prune
from torchprune_ds.training.calls import call_for, tensors_in

SIZES = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 20}


def from_transformers(name, **settings):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    batch = {
        "input_ids": torch.randint(20, (2, 6)),
        "attention_mask": torch.arange(6) < torch.tensor([[6], [4]]),
    }
    if name.startswith("T5"):
        batch["labels"] = torch.randint(20, (2, 5))
    return kind(kind.config_class(**SIZES | settings)), batch


class Skipping(nn.Module):
    """The last block needs the first one's output too, as in a U-Net."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[3](self.blocks[2](self.blocks[1](first)) + first)


def resnet():
    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], 3)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 3)
    return model, torch.randn(2, 3, 16, 16)


# Each with its number of blocks, and whether they replay.
CASES = {
    "llama": (lambda: from_transformers("LlamaForCausalLM", intermediate_size=8), 3, True),
    "bert": (lambda: from_transformers("BertForMaskedLM", intermediate_size=8), 3, True),
    "t5": (
        lambda: from_transformers(
            "T5ForConditionalGeneration",
            d_ff=8,
            d_kv=4,
            num_decoder_layers=2,
            decoder_start_token_id=0,
        ),
        5,
        True,
    ),
    "albert": (
        lambda: from_transformers("AlbertModel", intermediate_size=8, embedding_size=8),
        1,
        True,
    ),
    "resnet": (resnet, 5, True),
    "skips": (lambda: (Skipping(), torch.randn(5, 4)), 4, False),
}


@pytest.mark.parametrize("case", CASES)
def test_each_block_gets_what_it_would_in_the_model_pruned_so_far(case):
    build, count, replays = CASES[case]
    model, batch = build()
    call, seen = call_for(model.eval(), batch), []
    walk = Walk(model, targets_to_prune(model, None, None)[0], call, None)
    assert (len(walk.blocks), walk.replays) == (count, replays)
    for block, (reached,) in walk([call]):
        seen.append(tensors_in((reached.args, reached.kwargs)))
        for target in block.targets:
            walk.changes.masks.append((target, pack_bits(target.site.weight > 0)))
    expected = []
    for block in walk.blocks:
        block.module.register_forward_pre_hook(
            lambda _, *inputs: expected.append(tensors_in(inputs)), with_kwargs=True
        )
        for target in block.targets:
            target.site.weight.data.clamp_(min=0)
    call.run(model, torch.device("cpu"))
    torch.testing.assert_close(seen, expected)


def test_work_is_linear_in_depth_and_one_block_has_scores_at_a_time():
    def work(depth):
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth)]
        calls, alive = collections.Counter(), []

        def note(module, inputs, output):
            calls.update([output.requires_grad])
            if output.requires_grad:
                gc.collect()
                alive.append(
                    sum(issubclass(type(thing), LearnedMask) for thing in gc.get_objects())
                )

        for block in blocks:
            block[1].register_forward_hook(note)
        gc.freeze()
        try:
            tds.compress(nn.Sequential(*blocks), torch.randn(3, 8, 4), 0.5, blockwise=True)
        finally:
            gc.unfreeze()
        assert set(alive) == {1}
        return calls.total()

    few, more, most = map(work, (2, 4, 6))
    assert most - more == more - few


def test_blocks_that_pass_on_more_than_their_outputs_are_refused():
    class Noting(nn.Linear):
        def forward(self, x, notes):
            notes.append(x := super().forward(x))
            return x

    class Summing(nn.ModuleList):
        def forward(self, x):
            notes = []
            return self[1](self[0](x, notes), notes) + sum(notes)

    with pytest.raises(ValueError, match="cannot run one at a time"):
        tds.compress(
            Summing([Noting(4, 4), Noting(4, 4)]), torch.randn(3, 8, 4), 0.5, blockwise=True
        )


def test_the_report_on_a_deep_model_is_its_true_divergence():
    model, batch = from_transformers("GPT2LMHeadModel", num_hidden_layers=5, initializer_range=0.5)
    real, reports = batch["attention_mask"], []
    dense = model.eval()(**batch).logits[real].softmax(1).detach()
    tds.compress(model, [batch] * 30, 0.5, steps=0, blockwise=True, report=reports.append)
    pruned = model(**batch).logits[real].log_softmax(1)
    expected = nn.functional.kl_div(pruned, dense, reduction="batchmean")
    assert reports[0].divergence == pytest.approx(float(expected), rel=1e-4)
