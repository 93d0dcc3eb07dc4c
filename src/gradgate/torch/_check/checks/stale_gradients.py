"""A backward pass that is used in two updates.

Two optimizers may each step once on one pass, and a gradient that is decayed by hand is meant to
stay. But a pass that only went through a model, to train another behind it, is not for that model.
"""

from __future__ import annotations

import torch

from gradgate._core.errors import listing
from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding, short
from gradgate.torch._watch.events import Backward, Step
from gradgate.torch._watch.program import names_of
from gradgate.torch._watch.watcher import Watcher


class StaleGradients(Check):
    code = "stale-gradients"

    def __init__(self, watcher: Watcher) -> None:
        self._repeated, self._leaked = Tally(), Tally()
        self._names: list[str] = []
        self._source = ""
        self._early: Finding | None = None

    def after_step(self, step: Step) -> None:
        key = id(step.optimizer)
        stale = {
            slot: p
            for slot, p in step.slots.items()
            if slot.sample and slot.passes and key in slot.passes[0].used_by and _trains(step, p)
        }
        if stale:
            if not self._repeated and len(stale) < sum(bool(slot.sample) for slot in step.slots):
                self._names = names_of(stale.values())
            self._repeated.add(step.update, step.where)
        elif (leaked := _leaked(step)) is not None:
            self._leaked.add(step.update, step.where)
            self._source = leaked.place.where
        elif self._early is None and (early := _from_before(step)) is not None:
            self._early = self._found(
                step.where,
                f"The optimizer's first step also used the backward pass at "
                f"{short(early.place.where)}, from before the optimizer was made.",
                "call optimizer.zero_grad() before the loop.",
                "each window starts from zero.",
            )

    def finding(self, updates: int) -> Finding | None:
        if tally := self._repeated:
            whose = f" of {listing(self._names, 3)}" if self._names else ""
            evidence = f"Old gradients{whose} were stepped on again {tally.of(updates)}."
            fix = "call optimizer.zero_grad() after each step."
        elif (tally := self._leaked).updates > 1:
            evidence = (
                f"The step also used the backward pass at {short(self._source)}, which had gone "
                f"through this model to train another, {tally.of(updates)}."
            )
            fix = "call this optimizer's zero_grad() just before its own backward()."
        else:
            return self._early
        return self._found(tally.where, evidence, fix, "each window starts from zero.")


def _trains(step: Step, parameter: torch.Tensor) -> bool:
    """A rate of 0 is a way to freeze a group."""
    groups = [group for group in step.optimizer.param_groups if group.get("lr", 1) == 0]
    return not any(parameter is other for group in groups for other in group["params"])


def _from_before(step: Step) -> Backward | None:
    """A loop that makes a new optimizer for each step has no pass after making it."""
    if step.window and step.window[0].number <= step.made_after < step.window[-1].number:
        first, later = (
            step.window[0],
            {each.place.site for each in step.window if each.number > step.made_after},
        )
        return None if first.place.site in later else first
    return None


def _leaked(step: Step) -> Backward | None:
    """A pass that another optimizer had finished with before this one's own pass began."""
    window, held = step.window, set(map(id, step.slots.values()))
    for earlier in window[:-1]:
        own = window[-1]
        finished = any(passes < own.number for passes in earlier.used_by.values())
        apart = not own.used_by and own.place.site != earlier.place.site
        if finished and apart and earlier.nearest in held:
            return earlier
    return None
