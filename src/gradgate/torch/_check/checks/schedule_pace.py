"""A scheduler that steps too often, or a run that goes on at a rate of 0.

A schedule whose length was counted in micro-batches is meant to step for each, and a cyclic one
may reach its floor in every epoch. A rate of 0 for one of several optimizers freezes it.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.schedules import counts_micro_batches, schedulers_of
from gradgate.torch._check.windows import by_loss, rate_of
from gradgate.torch._watch.events import Backward, LoaderRun, Step
from gradgate.torch._watch.watcher import Watcher

_NOTHING, _SPENT = 1.001e-6, 0.01001
"""Shares of its peak: at the first a rate counts as 0, and at the second its schedule as over.
Six decays by 0.1 come to a little more than 1e-6."""
_LEAST_IDLE, _LEAST_IDLE_SHARE = 4, 0.05
_MOST_OPTIMIZERS = 16
_FIX = (
    "give the schedule the length of the run, and step it in its own unit: once for each update, "
    "or once for each epoch."
)
_WITH_GATE = "pass scheduler=, which then steps once for each update."


@dataclass
class _Rate:
    """The course of one optimizer's learning rate."""

    where: str
    first_epoch: LoaderRun | None
    steps: int = 0
    peak: float = 0.0
    idle: Tally = field(default_factory=Tally)
    has_scheduler: bool = False
    schedulers: list[weakref.ref[Any]] | None = None
    hasty: Tally = field(default_factory=Tally)
    """The updates in which a scheduler stepped for each micro-batch."""
    evidence: str = ""
    spent_at: int = 0
    """The step of the first epoch at which the schedule was over, unless it has begun again."""
    first_epoch_steps: int = 0

    def scheduled_by(self, step: Step) -> list[Any]:
        if self.schedulers is None:
            self.schedulers = list(map(weakref.ref, schedulers_of(step.optimizer)))
        return [scheduler for each in self.schedulers if (scheduler := each()) is not None]


class SchedulePace(Check):
    code, topic = "schedule-pace", "schedule"

    def __init__(self, watcher: Watcher) -> None:
        self._rates: dict[int, _Rate] = {}
        self._counts: weakref.WeakKeyDictionary[Backward, dict[int, int]]
        self._counts = weakref.WeakKeyDictionary()
        """At each pass, the steps that each scheduler had made, by its ``id``."""
        self._epoch: LoaderRun | None = None

    def after_backward(self, backward: Backward, slots: Any) -> None:
        self._epoch = backward.epoch
        known = (each() for record in self._rates.values() for each in record.schedulers or ())
        if counts := {id(each): each.last_epoch for each in known if each is not None}:
            self._counts[backward] = counts

    def after_step(self, step: Step) -> None:
        if step.optimizer_number >= _MOST_OPTIMIZERS:
            return
        record = self._rates.setdefault(step.optimizer_number, _Rate(step.where, self._epoch))
        rate = rate_of(step.optimizer)
        record.steps += 1
        record.has_scheduler = "initial_lr" in step.optimizer.param_groups[0]
        if rate is not None and any(step.norms.values()):
            record.peak = max(record.peak, rate)
            if rate <= _NOTHING * record.peak:
                record.idle.add(step.update, step.where)
            if record.has_scheduler and record.first_epoch is not None and record.peak:
                self._follow_first_epoch(record, step, rate)
        passes = max(by_loss(step).values(), key=len, default=[])
        for scheduler in record.scheduled_by(step) if record.has_scheduler and passes[1:] else ():
            counts = [self._counts.get(each, {}).get(id(scheduler)) for each in passes]
            if all(a is not None and b is not None and a < b for a, b in pairwise(counts)):
                record.hasty.add(step.update, step.where)
                name, length = type(scheduler).__name__, len(passes)
                is_meant = counts_micro_batches(scheduler, length, self._epoch)
                record.evidence = "" if is_meant else f"{name} stepped for each of {length}"

    def _follow_first_epoch(self, record: _Rate, step: Step, rate: float) -> None:
        if self._epoch is record.first_epoch:
            record.first_epoch_steps = record.steps
            if rate <= _SPENT * record.peak:
                record.spent_at = record.spent_at or record.steps
        # PyTorch's cosine goes up again past its end.
        if record.spent_at and rate > 10 * _SPENT * record.peak:
            is_cosine = any(type(each) is CosineAnnealingLR for each in record.scheduled_by(step))
            record.spent_at *= is_cosine

    def finding(self, updates: int) -> Finding | None:
        for record in self._rates.values():
            if evidence := self._evidence(record, updates):
                return self._found(record.where, evidence, _FIX, _WITH_GATE)
        return None

    def _evidence(self, record: _Rate, updates: int) -> str | None:
        if record.evidence and 2 * (record.hasty.updates + 1) > record.steps:
            return (
                f"{record.evidence} micro-batches {record.hasty.of(updates)}, so the schedule runs "
                "that many times as fast as the optimizer."
            )
        is_long = record.idle.updates >= max(_LEAST_IDLE, _LEAST_IDLE_SHARE * record.steps)
        all_are_idle = all(other.idle for other in self._rates.values())
        if is_long and (all_are_idle or (record.peak and record.has_scheduler)):
            fallen = f" or under a millionth of its peak of {record.peak:.3g}" * (record.peak > 0)
            first = record.idle.first
            return f"The rate was 0{fallen} {record.idle.of(updates)}, first in update {first:,}."
        is_early = 0 < record.spent_at <= 0.8 * record.first_epoch_steps
        if is_early and record.steps >= record.first_epoch_steps + _LEAST_IDLE:
            return (
                f"The rate had fallen to a hundredth of its peak by step {record.spent_at:,} of "
                f"the first epoch's {record.first_epoch_steps:,}, and more epochs followed."
            )
        return None
