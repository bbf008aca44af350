"""What a mask step is compared with, written without this library."""

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import torchprune_ds as tds


def by_sort(scores, keep):
    """As edge-popup's authors select: sort everything, then write zeros and ones by index."""
    mask = scores.clone().view(-1)
    order = mask.sort().indices
    mask[order[: len(order) - keep]] = 0
    mask[order[len(order) - keep :]] = 1
    return mask.view_as(scores)


def by_kthvalue(scores, keep):
    return scores.ge_(scores.view(-1).kthvalue(scores.numel() - keep + 1).values)


def by_topk(scores, keep):
    return scores.ge_(scores.view(-1).topk(keep, sorted=False).values.min())


class Popup(torch.autograd.Function):
    """One node, with no temporary that can be avoided."""

    @staticmethod
    def forward(ctx, scores, weight, select):
        ctx.save_for_backward(scores, weight)
        return select(scores.abs(), (scores.numel() + 1) // 2).mul_(weight)

    @staticmethod
    def backward(ctx, grad):
        scores, weight = ctx.saved_tensors
        return scores.sign().mul_(weight).mul_(grad), None, None


class EdgePopup(nn.Module):
    def __init__(self, weight, select):
        super().__init__()
        self.select = select
        self.scores = nn.Parameter(torch.empty_like(weight).uniform_(-0.05, 0.05))

    def forward(self, weight):
        return Popup.apply(self.scores, weight, self.select)


def pairs_of(model):
    """The tensors that double_score would mask, so that every rival masks the same."""
    names = (target.name.rpartition(".") for target in tds.model.selectors.choose(model)[0])
    return [(model.get_submodule(path), name) for path, _, name in names]


def edge_popup(select):
    def attach(model):
        model.requires_grad_(False)
        for module, name in pairs_of(model):
            parametrize.register_parametrization(
                module, name, EdgePopup(getattr(module, name), select)
            )
        return model

    return attach


def fixed_mask(model):
    """Torch's format. Ours is used to get there, as it keeps attention's output layer fresh."""
    for module, name in pairs_of(model):
        prune.random_unstructured(module, name, 0.5)
    masks = tds.masks(model)
    return tds.to_prune(tds.apply_masks(model, masks, train_weights=True))
