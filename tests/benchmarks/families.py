"""Whether shrink is right on other people's models: python tests/benchmarks/families.py [NAME ...]

Each has random weights, with no branch at zero. The shrunk model is compared, on inputs that it was
not traced with, with a dense copy into which the masks were multiplied.
"""

import copy
import sys
from pathlib import Path

import timm
import torch
import transformers
from timing import show

import torchprune_ds as tds

sys.path.insert(0, str(Path(__file__).parents[1] / "channels"))
from architectures import UNet, lively

AMOUNT = 0.3
# Those that the rules were written for, at their full sizes.
KNOWN = "resnet50 mobilenetv3_large_100 densenet121 convnext_tiny unet vit_small_patch16_224"
KNOWN += " hf:bert hf:gpt2 hf:llama"
TIMM = """efficientnet_b0 regnety_004 rexnet_100 ghostnet_100 mixnet_s res2net50_26w_4s dla34
cspresnet50 hrnet_w18_small nf_regnet_b0 inception_v3 repvgg_a0 convnextv2_atto mobilevit_xxs
swin_tiny_patch4_window7_224 levit_128s poolformer_s12 mixer_s32_224"""
TRANSFORMERS = (
    "distilbert roberta deberta-v2 modernbert t5 bart opt gpt_neox bloom qwen3 gemma2 phi3"
)
UNSEEN = TIMM.split() + [f"hf:{name}" for name in TRANSFORMERS.split()]
SMALL = {
    ("hidden_size", "d_model", "dim", "word_embed_proj_dim", "pooler_hidden_size"): 96,
    ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"): 2,
    ("num_attention_heads", "decoder_attention_heads"): 12,
    (
        "intermediate_size",
        "d_ff",
        "ffn_dim",
        "encoder_ffn_dim",
        "decoder_ffn_dim",
        "hidden_dim",
    ): 256,
    ("num_key_value_heads",): 4,
    ("head_dim", "d_kv"): 16,
}


def build(name):
    """A model, and a function that draws a batch of some size."""
    if not name.startswith("hf:"):
        model = UNet() if name == "unet" else timm.create_model(name)
        config = getattr(model, "pretrained_cfg", {})
        side = config["input_size"][-1] if config.get("fixed_input_size") else 96
        return model, lambda count: torch.randn(count, 3, side, side)
    config = transformers.AutoConfig.for_model(name[3:])
    if name not in KNOWN.split() or name == "hf:llama":
        sizes = {key: size for keys, size in SMALL.items() for key in keys if hasattr(config, key)}
        config = transformers.AutoConfig.for_model(name[3:], **sizes)
    keys = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    model = transformers.AutoModel.from_config(config)
    return model, lambda count: {key: torch.randint(5, 99, (count, 4 + count)) for key in keys}


def run(model, batch):
    return model(**batch)[0] if isinstance(batch, dict) else model(batch)


@torch.no_grad()
def outcome(name):
    torch.manual_seed(0)
    dense, draw = build(name)
    if not isinstance(lively(dense), transformers.PreTrainedModel):
        # Statistics that fit, so that the signal neither fades nor explodes on its way.
        for module in dense.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.train().momentum = 1.0
        run(dense, draw(4))
    try:
        model = copy.deepcopy(dense.eval())
        tds.double_score(model, pattern="channels", amount=AMOUNT, example=draw(1))
        small = tds.shrink(model)
    except (ValueError, RuntimeError) as error:
        return ["refused", "", "", str(error)[:150]]
    for key, mask in tds.masks(model).items():
        dense.get_parameter(key).mul_(mask)
    ours, expected = run(small, batch := draw(2)), run(dense, batch)
    error = float((ours - expected).norm() / expected.norm())
    # In a language model, the amount is a share of the blocks.
    is_language = isinstance(batch, dict)
    counted = sum(
        p.numel()
        for key, p in dense.named_parameters()
        if not is_language or any(map(str.isdigit, key.split(".")))
    )
    removed = sum(map(torch.numel, dense.parameters())) - sum(map(torch.numel, small.parameters()))
    widths = tds.summary(small).widths
    groups = (
        f"{len(widths.rows)} groups, {sum(row.kind == 'heads' for row in widths.rows)} of heads"
    )
    return [
        "works" if error < 1e-3 else "WRONG",
        f"{removed / counted:.3f}",
        f"{error:.0e}",
        groups,
    ]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    rows = []
    for name in sys.argv[1:] or KNOWN.split() + UNSEEN:
        rows.append([name, *outcome(name)])
        print(*rows[-1], file=sys.stderr, flush=True)
    show(f"Amount {AMOUNT}", ["family", "outcome", "removed", "error", "note"], rows)
