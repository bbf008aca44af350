"""How far a pruned model's outputs are from the dense model's."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..training.calls import Call, copied_to, tensors_in

Outputs = Literal["logits", "features"]

# Logits are compared in pieces of this many, as a vocabulary's would fill the memory several times.
PIECE = 2**20
# Logits over the positions of a sequence.
SPAN_KEYS = "start_logits", "end_logits"


def kind_of_outputs(model: nn.Module, call: Call, output: Any) -> Outputs:
    """Logits only where something says so, since matching features is right for any output."""
    if isinstance(output, Mapping):
        problem = getattr(getattr(model, "config", None), "problem_type", None)
        has_classes = problem in (None, "single_label_classification")
        return "logits" if has_classes and _logit_keys(output) else "features"
    if not isinstance(output, Tensor) or output.dim() < 2:
        return "features"
    sizes = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    if output.shape[-1] in (*sizes[:1], getattr(model, "num_classes", None)):
        return "logits"
    target, guesses = call.target, _classes_last(output).argmax(-1).cpu()
    if isinstance(target, Tensor) and target.shape == guesses.shape:
        is_class = not target.is_floating_point() and target.any()
        if is_class and (guesses == target.cpu()).float().mean() > 0.5:
            return "logits"
    return "features"


def divergence(output: Any, dense: Any, call: Call, kind: Outputs) -> Tensor:
    """KL(dense ‖ pruned) for logits, or else the squared error over the dense output's square."""
    terms = []
    for (key, ours), (_, theirs) in zip(_parts(output), _parts(dense), strict=True):
        if is_logits := _are_logits(key, ours, kind):
            ours, theirs = _classes_last(ours), _classes_last(theirs)
        if key in SPAN_KEYS and call.real:
            padding = ~call.real[0].to(ours.device)
            ours, theirs = (logits.masked_fill(padding, -torch.inf) for logits in (ours, theirs))
        ours, theirs = call.without_padding(ours), call.without_padding(theirs)
        if is_logits:
            terms.append(_KL.apply(*(t.reshape(-1, t.shape[-1]) for t in (ours, theirs))))
        else:
            size = theirs.float().square().sum()
            terms.append((ours.float() - theirs).square().sum() / torch.where(size > 0, size, 1))
    if not terms:
        raise TypeError(
            f"the model returns a {type(dense).__name__} with no floating-point tensor in it; "
            "wrap it in a module that returns its logits or features"
        )
    return torch.stack(terms).mean()


def sampled(output: Any, kind: Outputs, generator: torch.Generator) -> Any:
    """Outputs drawn from the model's own. The divergence from them has the Fisher's gradients."""
    drawn = copied_to(output, None)
    for key, part in _parts(drawn):
        if _are_logits(key, part, kind):
            logits = _classes_last(part)
            level = torch.rand(*logits.shape[:-1], 1, generator=generator, device="cpu")
            below = logits.float().softmax(-1).cumsum_(-1)[..., :-1] < level.to(part.device)
            logits.fill_(-torch.inf).scatter_(-1, below.sum(-1, keepdim=True), 0)
        else:
            noise = torch.randn(part.shape, generator=generator, device="cpu").to(part.device)
            part += noise * part.float().square().mean().sqrt()
    return drawn


def _are_logits(key: str, part: Tensor, kind: Outputs) -> bool:
    is_named = kind == "logits" and key.endswith("logits")
    return is_named and part.dim() > 0 and _classes_last(part).shape[-1] > 1


def _logit_keys(output: Mapping[str, Any]) -> list[str]:
    return [key for key in output if str(key).endswith("logits")]


def _parts(output: Any) -> list[tuple[str, Tensor]]:
    """The tensors that count, each under its key."""
    if not isinstance(output, Mapping):
        named = [("logits", output)]
    else:
        # Beside logits, a model's inner states are of no account.
        inner = ("hidden_state", "attentions") if _logit_keys(output) else ()
        named = [(str(k), v) for k, v in output.items() if not any(w in str(k) for w in inner)]
    parts = [(key, tensor) for key, value in named for tensor in tensors_in(value)]
    return [(key, part) for key, part in parts if key != "loss" and part.is_floating_point()]


def _classes_last(logits: Tensor) -> Tensor:
    """Images have their classes on the channel axis, and sequences on the last."""
    return logits.movedim(1, -1) if logits.dim() > 3 else logits


class _KL(torch.autograd.Function):
    """The mean over rows. Autograd would keep four tensors of this size, and this keeps one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, dense: Tensor) -> Tensor:
        total, gradient = logits.new_zeros((), dtype=torch.float32), torch.empty_like(logits)
        rows = max(PIECE // logits.shape[1], 1)
        pieces = (tensor.split(rows) for tensor in (logits, dense, gradient))
        for ours, theirs, piece in zip(*pieces, strict=True):
            log_q, log_p = ours.float().log_softmax(1), theirs.float().log_softmax(1)
            p = theirs.float().softmax(1)
            total += log_p.sub_(log_q).masked_fill_(p == 0, 0).mul_(p).sum()
            piece.copy_(ours.float().softmax(1).sub_(p))
        ctx.save_for_backward(gradient)
        return total / max(len(logits), 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * (grad / max(len(gradient), 1)), None
