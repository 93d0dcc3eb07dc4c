"""Updates too small to change a 16-bit weight.

The run is cut into periods, and a tensor must be stuck in most of those with a steady learning
rate. That leaves out a warm-up and the end of a decay.
"""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from gradgate._core.errors import listing
from gradgate.torch._check.base import Check
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.unmoved import LOOK_EVERY, PERIOD, Watched, watch
from gradgate.torch._check.windows import rate_of
from gradgate.torch._watch.events import Step
from gradgate.torch._watch.program import names_of
from gradgate.torch._watch.watcher import Watcher

_MOST = 0.75


@dataclass
class _Period:
    watched: list[Watched]
    rate: float
    steps: int = 0


class UpdatesRoundedAway(Check):
    code, topic = "updates-rounded-away", "precision"

    def __init__(self, watcher: Watcher) -> None:
        self._periods: weakref.WeakKeyDictionary[Any, _Period] = weakref.WeakKeyDictionary()
        self._names: dict[int, str] = {}
        self._judged: Counter[int] = Counter()
        self._stuck: Counter[int] = Counter()
        """The updates over which each tensor was judged, and those over which it did not move."""
        self._where = ""
        self._any_watched = False

    def after_step(self, step: Step) -> None:
        if step.decision is not None and step.decision.rounds:
            return
        period = self._periods.get(step.optimizer)
        rate = rate_of(step.optimizer) or 0.0
        # Within a warm-up it begins anew: early on at each step, and later at each look.
        may_restart = step.update < PERIOD or step.update % LOOK_EVERY == 0
        if period is None or period.steps == PERIOD or (may_restart and rate > period.rate):
            period = self._periods[step.optimizer] = _Period(watch(step.optimizer), rate)
            self._any_watched = self._any_watched or bool(period.watched)
            return
        period.steps += 1
        if period.steps % LOOK_EVERY == 0:
            for watched in period.watched:
                self._look(watched, step)

    def _look(self, watched: Watched, step: Step) -> None:
        steady = watched.look()
        for parameter, is_stuck in steady:
            self._judged[id(parameter)] += LOOK_EVERY
            self._stuck[id(parameter)] += LOOK_EVERY * is_stuck
        if new := [p for p, is_stuck in steady if is_stuck and id(p) not in self._names]:
            self._names.update(zip(map(id, new), names_of(new), strict=True))
            self._where = self._where or step.where

    def finding(self, updates: int) -> Finding | None:
        keys = [key for key in self._names if self._stuck[key] > _MOST * self._judged[key]]
        if not keys:
            return None
        names = listing([self._names[key] for key in keys], 3)
        stuck = max(self._stuck[key] for key in keys)
        return self._found(
            self._where,
            f"The 16-bit weights of {names} got gradients, "
            f"yet nine in ten of those sampled did not move in {stuck:,} of {updates:,} updates.",
            "keep the weights in float32, and compute under torch.autocast.",
            "nothing to do: it steps such weights in float32.",
        )

    def unchecked(self) -> str | None:
        if self._any_watched and not self._judged:
            return f"it takes {LOOK_EVERY + 1} updates at a learning rate that is not rising"
        return None
