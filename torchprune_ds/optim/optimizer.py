"""One optimizer for scores and for whatever else trains, and its default rates."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.adam import adam

from ..masking.learned import LearnedMask
from ..model.axes import is_bias
from ..model.freshness import looks_drawn
from ..model.targets import Target, targets_of
from ..patterns.amounts import check_positive
from ..sharding import gathered, reshard
from .schedules import WarmupDecay
from .scores import ScoreUpdate, score_updates
from .steering import steer, steering_settings

# Fresh scores move as a random walk does, so their rate is this over the root of the steps.
RANDOM_START_RATE = 0.012
# The fraction of its distance by which a score nears the threshold in a step, at the peak rate.
PULL = 1.2e-3
# Safe for a trained model. Past LONG_RUN steps it falls as a random walk's does.
WARM_START_LR = 1e-4
LONG_RUN = 1000
WEIGHT_LR = 1e-3
TRAINED_WEIGHT_LR = 5e-5
# Adam's first steps move every weight by the whole rate, which a trained model does not survive.
LEAST_WARMUP = 10

Group = dict[str, Any]


class MaskOptimizer(torch.optim.Optimizer):
    """Groups of scores come first. Any other group, one that you add too, gets AdamW."""

    def __init__(self, groups: list[Group], updates: list[list[ScoreUpdate]]) -> None:
        defaults = {"lr": WEIGHT_LR, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(groups, defaults | {"fused": True})
        self.updates = updates

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"updates": self.updates}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
            for group, updates in zip(self.param_groups, self.updates, strict=False):
                if "steer_every" in group:
                    steer(group, updates, [self.state[scores] for scores in group["params"]])
                for scores, update in zip(group["params"], updates, strict=True):
                    if scores.grad is not None:
                        update(scores, self.state[scores], group)
            for group in self.param_groups[len(self.updates) :]:
                self._adam(group)
        return loss

    def _adam(self, group: Group) -> None:
        params = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in params]
        for parameter, state in zip(params, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state.update(
                    {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                )
        adam(
            params,
            [parameter.grad for parameter in params],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=group["fused"],
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def make_optimizer(
    model: nn.Module,
    steps: int,
    *,
    lr: float | None = None,
    weight_lr: float | None = None,
    weight_decay: float = 0.0,
) -> tuple[MaskOptimizer, WarmupDecay]:
    """An optimizer for all that is trainable in `model`, and a schedule to step after each update.

    Args:
        model: a masked or plain model. It may be compiled, or wrapped by DDP or FSDP2.
        steps: how many updates there will be.
        lr: the peak rate of the scores, or of the weights if there are no scores. From a random
            start it defaults to 0.012 / √steps. From a dense or given start it is 0.0001, and in
            layers under BatchNorm grows up to tenfold while the masks' changes are seen to help.
        weight_lr: the peak rate of every other parameter. It defaults to 0.001, or to 0.00005
            for trained matrices beside a dense or given start.
        weight_decay: for the matrices among those, as in AdamW.

    Example:
        >>> import torchprune_ds as tds
        >>> model = tds.double_score(nn.Linear(4, 2))
        >>> optimizer, scheduler = make_optimizer(model, steps=100)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> scheduler.step()
    """
    check_positive(steps=steps)
    check_rates(lr, weight_lr)
    if not 0 <= weight_decay < math.inf:
        raise ValueError(f"weight_decay must be finite and not negative, got {weight_decay!r}")
    reshard(model)
    targets = targets_of(model)
    masks = [m for m in model.modules() if isinstance(m, LearnedMask) and m.scores.requires_grad]
    update_of = score_updates(masks, {target.site.masking: target.site for target in targets})
    groups, updates = [], []
    for warm in sorted({mask.warm_start for mask in masks}):
        members = [mask for mask in masks if mask.warm_start == warm]
        settings = (warm_start_settings if warm else _random_start_settings)(lr, steps)
        groups.append({"params": [mask.scores for mask in members], **settings})
        updates.append([update_of[mask] for mask in members])
    scores = {id(mask.scores) for mask in masks}
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in scores]
    if not masks and not others:
        raise ValueError("there is nothing to train; call torchprune_ds.double_score(model) first")
    rate, warm = weight_lr or (None if masks else lr), any(mask.warm_start for mask in masks)
    trained = _trained_matrices(targets) if warm and rate is None else set()
    kinds: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for parameter in others:
        decay = weight_decay if parameter.dim() > 1 else 0.0
        kinds.setdefault((id(parameter) in trained, decay), []).append(parameter)
    for (is_trained, decay), params in kinds.items():
        settings = {"lr": TRAINED_WEIGHT_LR if is_trained else rate or WEIGHT_LR}
        settings |= {"least_warmup": LEAST_WARMUP if warm else 1}
        groups.append({"params": params, "weight_decay": decay, **settings})
    optimizer = MaskOptimizer(groups, updates)
    return optimizer, WarmupDecay(optimizer, steps)


def check_rates(*rates: float | None) -> None:
    for rate in rates:
        if rate is not None and not 0 < rate < math.inf:
            raise ValueError(f"a learning rate must be positive and finite, got {rate!r}")


def score_lr(steps: int) -> float:
    """The default peak rate from a random start."""
    return RANDOM_START_RATE / math.sqrt(steps)


def _random_start_settings(lr: float | None, steps: int) -> Group:
    lr = lr or score_lr(steps)
    # Without the pull, a score that was useful early drifts too far away ever to flip again.
    # A mask needs longer than weights do to stop flipping, so its rate decays as a square.
    return {
        "lr": lr,
        "betas": (0.8, 0.99),
        "pull_per_lr": PULL / lr,
        "decay_power": 2,
    }


def warm_start_settings(lr: float | None, steps: int) -> Group:
    return ({} if lr else steering_settings(steps)) | {
        "lr": lr or WARM_START_LR * min(math.sqrt(LONG_RUN / steps), 1),
        # A score adds its gradients up anyway, and momentum would only make it overshoot.
        "betas": (0.0, 0.99),
        # The pull would in time erase a start that is worth keeping.
        "pull_per_lr": 0.0,
        "decay_power": 1,
    }


def _trained_matrices(targets: list[Target]) -> set[int]:
    """The ids of the trainable tensors that are not new, and their layers' biases."""
    sites = [t.site for t in targets if any(p.requires_grad for p in t.site.originals.values())]
    trained = {
        site.module
        for site in sites
        if not is_bias(site)
        and site.weight.any()
        and not looks_drawn(gathered(site.weight.detach()))
    }
    return {id(p) for site in sites if site.module in trained for p in site.originals.values()}
