"""Hugging Face's ``Trainer``, with our optimizer and with tickets in place of whole models."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from .._compat import unwrap
from ..optim.optimizer import MaskOptimizer, make_optimizer
from ..optim.schedules import WarmupDecay
from ..ticket import load_ticket, read_ticket
from ..ticket.file import FILE_NAME, write_ticket
from ..ticket.resuming import load_training_state, save_training_state
from ..ticket.save import ticket_of

# In a checkpoint, beside the ticket.
STATE_NAME = "training_state.safetensors"


class Trainer(transformers.Trainer):
    """Trains a masked model with :func:`make_optimizer`. ``save_model`` writes a ticket.

    Of the training arguments, ``learning_rate`` is `make_optimizer`'s `lr`, and ``weight_decay`` is
    its own. The rate and the schedule are ours for as long as their arguments are the defaults.

    Args:
        weight_lr: as in :func:`make_optimizer`. All else is as in ``transformers.Trainer``.
    """

    lr_scheduler: Any

    def __init__(self, *args: Any, weight_lr: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise ValueError("DeepSpeed flattens the scores; use DDP or FSDP2")
        self.weight_lr = weight_lr
        self.planned_steps: int | None = None

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(*args, **kwargs)
        self.planned_steps = values[-1]
        return values

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.planned_steps = num_training_steps
        super().create_optimizer_and_scheduler(num_training_steps)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            return super().create_optimizer(model)
        if self.planned_steps is None:
            raise ValueError("the rate depends on the steps; call create_optimizer_and_scheduler")
        self.optimizer, _ = make_optimizer(
            self._masked_model if model is None else model,
            self.planned_steps,
            lr=self.args.learning_rate if self._is_set("learning_rate") else None,
            weight_lr=self.weight_lr,
            weight_decay=self.args.weight_decay,
        )
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        optimizer = optimizer or self.optimizer
        is_ours = isinstance(getattr(optimizer, "optimizer", optimizer), MaskOptimizer)
        if self.lr_scheduler is None and is_ours:
            for group in optimizer.param_groups:
                group["lr"] = group.get("initial_lr", group["lr"])
            if not self._is_set("lr_scheduler_type") and not self._is_set("warmup_steps"):
                self.lr_scheduler = WarmupDecay(optimizer, num_training_steps)
                self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write ``ticket.safetensors`` and the tokenizer. :func:`from_ticket` opens the folder."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if self.args.should_save or self.is_fsdp_enabled:
            ticket = ticket_of(self._masked_model)
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            write_ticket(ticket, folder / FILE_NAME)
            if tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                tokenizer.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        # Under FSDP, that call has saved the model too.
        if self.args.should_save and not self.is_fsdp_enabled:
            ticket = read_ticket(output_dir)
            save_training_state(self._masked_model, ticket, Path(output_dir, STATE_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self.is_fsdp_enabled or not (folder / FILE_NAME).exists():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not (folder / STATE_NAME).exists():
            raise ValueError(
                f"{folder} holds only a ticket; load that with load_ticket, and train anew"
            )
        else:
            load_training_state(self._masked_model, read_ticket(folder), folder / STATE_NAME)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self.is_fsdp_enabled or best is None:
            super()._load_best_model()
        elif self.args.save_only_model:
            load_ticket(self._masked_model, best)
        else:
            self._load_from_checkpoint(best)

    @property
    def _masked_model(self) -> nn.Module:
        assert self.model is not None
        return unwrap(self.model)

    def _is_set(self, name: str) -> bool:
        default = transformers.TrainingArguments.__dataclass_fields__[name].default
        return getattr(self.args, name) != default
