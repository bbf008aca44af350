"""Any order of attach, step, copy, save, load, cast and remove, against a plain shadow model."""

import copy
import pickle
import tempfile
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support import (
    assert_equal,
    batches_of,
    masked_by_hand,
    methods_of,
    small_mlp,
    sorted_mask,
    sorted_top_k,
    train,
)

import torchprune_ds as tds

NAMES = ["0.weight", "0.bias", "2.weight", "2.bias"]
live = precondition(lambda self: self.live)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = small_mlp()
        self.shadow = copy.deepcopy(self.model)
        self.live, self.amount, self.dtype, self.saved = False, None, torch.float32, None

    def expected_masks(self):
        methods = methods_of(self.model)
        if not self.live:
            return {}
        if self.amount is None:
            masks = [sorted_mask(m.scores, m.competitors) for m in methods]
        else:
            masks = sorted_top_k([m.scores.abs() for m in methods], 93 - self.amount)
        return dict(zip(NAMES, masks, strict=True))

    @precondition(lambda self: not self.live)
    @rule(amount=st.none() | st.integers(0, 93), start=st.sampled_from(["random", "dense"]))
    def attach(self, amount, start):
        tds.double_score(self.model, amount=amount, start=start)
        self.live, self.amount = True, amount

    @live
    @rule()
    def step(self):
        train(self.model, batches=[(x.to(self.dtype), y) for x, y in batches_of(count=1)])

    @rule(how=st.sampled_from([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]))
    def continue_with_a_copy(self, how):
        old, self.model = self.model, how(self.model)
        tds.remove(old)

    @live
    @rule()
    def save(self):
        self.saved = copy.deepcopy((self.model.state_dict(), self.shadow.state_dict()))
        self.saved_masks = self.expected_masks()

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        self.model.load_state_dict(self.saved[0])
        self.shadow.load_state_dict(self.saved[1])
        assert_equal(self.expected_masks(), self.saved_masks)

    @live
    @rule()
    def through_a_ticket(self):
        masks = self.expected_masks()
        with tempfile.TemporaryDirectory() as folder:
            tds.save_ticket(self.model, Path(folder, "t"))
            self.step()
            tds.load_ticket(self.model, Path(folder, "t"))
        assert_equal(self.expected_masks(), masks)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    def cast(self, dtype):
        masks = self.expected_masks()
        self.model.to(dtype)
        self.shadow.to(dtype)
        self.dtype = dtype
        assert_equal(self.expected_masks(), masks)

    @live
    @rule()
    def remove(self):
        self.shadow = masked_by_hand(self.shadow, self.expected_masks())
        tds.remove(self.model)
        self.live, self.saved = False, None

    @invariant()
    def computes_with_the_masked_frozen_weights(self):
        x, masks = torch.linspace(-1, 1, 6, dtype=self.dtype), self.expected_masks()
        assert_equal(self.model(x), masked_by_hand(self.shadow, masks)(x))
        assert_equal(tds.masks(self.model), masks)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=30, stateful_step_count=15)
