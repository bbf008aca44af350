"""Learning a mask inside torch's own ``prune.global_unstructured``."""

import functools
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..masking.learned import LearnedMask, build_masks
from ..model.selectors import targets_at
from ..model.targets import Site, join, sites_of
from ..patterns.amounts import Amount
from ..training.batches import LossFn
from ..training.evaluation import in_mode
from ..training.loop import fit


class Search:
    """What torch's ``prune.global_unstructured`` needs in order to learn its one fixed mask.

    The search changes nothing in `model`, BatchNorm statistics included.

    Args:
        model: the module to run.
        parameters: the same ``(module, name)`` pairs as in torch's call, in the same order.
        batches: as for :func:`fit`.
        loss_fn: as for :func:`fit`.
        epochs: as for :func:`fit`, which also gets any other keyword.
        start: ``"dense"`` or ``"random"``. The call's ``importance_scores`` take precedence.
        seed: for the scores.

    Example:
        >>> from torch.nn.utils import prune
        >>> from torchprune_ds import DoubleScorePruning
        >>> model, batches = nn.Linear(4, 2), [(torch.randn(8, 4), torch.randint(2, (8,)))]
        >>> parameters = [(model, "weight")]
        >>> search = Search(model, parameters, batches)
        >>> prune.global_unstructured(parameters, DoubleScorePruning, amount=3, search=search)
        >>> int(model.weight_mask.sum())
        5
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Iterable[tuple[nn.Module, str]],
        batches: Iterable[Any],
        loss_fn: LossFn | None = None,
        *,
        epochs: int = 1,
        start: Literal["random", "dense"] = "dense",
        seed: int | None = None,
        **fit_options: Any,
    ) -> None:
        pairs = list(parameters)
        self.model, self.batches, self.start, self.seed = model, batches, start, seed
        self.sites = [Site(*pair) for pair in pairs]
        self.fit_options = {"epochs": epochs, "loss_fn": loss_fn, **fit_options}
        if len(targets_at(pairs)) < len(pairs):
            raise ValueError(
                "torch's pruning would untie a weight that is listed twice; "
                "use torchprune_ds.global_unstructured"
            )
        modules = set(model.modules())
        for site in self.sites:
            if site.module not in modules:
                raise ValueError(f"{site} is not in the model")
            if site.chain:
                raise ValueError(
                    f"{site} is parametrized, which torch's pruning does not support; "
                    "see torchprune_ds.to_prune"
                )

    def learn_mask(self, importance: Tensor, amount: Amount | None) -> Tensor:
        """The mask of the entries that are not yet pruned, joined as `importance` is."""
        weights = [_survivors(site, site.weight.detach()) for site in self.sites]
        given = _given_importance(importance.detach(), weights)
        methods = build_masks(
            LearnedMask, weights, [self.start] * len(weights), amount, self.seed, given
        )
        trial = _Trial(self.model, self.sites, methods)
        hooked = {s: getattr(s.module, s.attribute) for s in trial.pruned_by_torch}
        try:
            fit(trial, self.batches, **self.fit_options)
        finally:
            # Torch's hooks have left the trial's weights on their modules.
            for site, weight in hooked.items():
                setattr(site.module, site.attribute, weight)
        if methods[0].budget is not None:
            methods[0].budget.renew()
        joined = torch.cat([method.mask_for_share() for method in methods])
        for method in methods:
            method.release()
        return joined


def _survivors(site: Site, tensor: Tensor) -> Tensor:
    return tensor.reshape(-1) if site.torch_mask is None else tensor[site.torch_mask == 1]


def _given_importance(joined: Tensor, weights: list[Tensor]) -> list[Tensor] | None:
    """Torch passes the weights themselves unless the user gave importance scores."""
    sizes = [weight.numel() for weight in weights]
    if joined.numel() == sum(sizes):
        parts = list(joined.split(sizes))
        if all(map(torch.equal, parts, weights)):
            return None
        if not torch.equal(joined.sort().values, torch.cat(weights).sort().values):
            return parts
    raise ValueError("Search needs the same parameters as global_unstructured, in the same order")


class _Trial(nn.Module):
    """The user's model, run with masked stand-ins for its weights and copies of its buffers."""

    model: nn.Module

    def __init__(self, model: nn.Module, sites: list[Site], methods: list[LearnedMask]) -> None:
        super().__init__()
        self.methods = nn.ModuleList(methods)
        # Not a submodule, so that its parameters are not trained.
        vars(self)["model"] = model
        # Batches are matched to the model's arguments by name.
        vars(self)["forward"] = functools.wraps(model.forward)(functools.partial(self.forward))
        paths = {module: path for path, module in model.named_modules()}
        self.keys = {site: join(paths[site.module], next(iter(site.originals))) for site in sites}
        self.constants = {name: p.detach() for name, p in model.named_parameters()}
        self.constants |= {name: buffer.clone() for name, buffer in model.named_buffers()}
        every_site = (site for module in paths for site in sites_of(module))
        self.pruned_by_torch = [site for site in every_site if site.torch_mask is not None]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = dict(self.constants)
        for (site, key), method in zip(self.keys.items(), self.methods, strict=True):
            weight = site.weight.detach()
            masked = method(_survivors(site, weight))
            if site.torch_mask is None:
                tensors[key] = masked.view(weight.shape)
            else:
                tensors[key] = weight.masked_scatter(site.torch_mask == 1, masked)
        with in_mode(self.model, self.training):
            return torch.func.functional_call(self.model, tensors, args, kwargs)
