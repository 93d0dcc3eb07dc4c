"""A scheduler that steps for each micro-batch, or a run that goes on at a rate of 0.

A schedule whose length was counted in micro-batches is meant to step that often. A rate of 0 for
one of several optimizers is a way to freeze it.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.windows import by_loss, rate_of
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.wrappers import living
from gradgate.torch._watch.events import Backward, Epoch, Step
from gradgate.torch._watch.watcher import Watcher

_NOTHING = 1e-6
"""A rate that has fallen to this share of its peak counts as 0."""
_LEAST_IDLE, _LEAST_IDLE_SHARE = 4, 0.05
_MOST_OPTIMIZERS = 16
_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps", "t_total", "max_steps")


@dataclass
class _Rate:
    """Of one optimizer."""

    steps: int = 0
    peak: float = 0.0
    idle: Tally = field(default_factory=Tally)
    has_scheduler: bool = False
    has_searched: bool = False


class SchedulePace(Check):
    code, topic = "schedule-pace", "schedule"

    def __init__(self, watcher: Watcher) -> None:
        self._rates: list[_Rate] = []
        self._by_optimizer: weakref.WeakKeyDictionary[Any, _Rate] = weakref.WeakKeyDictionary()
        self._schedulers: list[weakref.ref[Any]] = []
        self._counts: weakref.WeakKeyDictionary[Backward, dict[int, int]]
        self._counts = weakref.WeakKeyDictionary()
        """At each pass, the steps that the scheduler of each optimizer had made, by its ``id``."""
        self._hasty, self._evidence = Tally(), ""

    def after_backward(self, backward: Backward, slots: Any) -> None:
        if schedulers := [s for each in self._schedulers if (s := each()) is not None]:
            self._counts[backward] = {id(s): s.last_epoch for s in schedulers}

    def after_step(self, step: Step) -> None:
        if step.optimizer not in self._by_optimizer:
            if len(self._rates) == _MOST_OPTIMIZERS:
                return
            self._rates.append(self._by_optimizer.setdefault(step.optimizer, _Rate()))
        record, rate = self._by_optimizer[step.optimizer], rate_of(step.optimizer)
        record.steps += 1
        record.has_scheduler = "initial_lr" in step.optimizer.param_groups[0]
        if rate is not None and any(step.norms.values()):
            record.peak = max(record.peak, rate)
            if rate <= _NOTHING * record.peak:
                record.idle.add(step.update, step.where)
        passes = max(by_loss(step).values(), key=len, default=[])
        if len(passes) > 1 and record.has_scheduler:
            if not record.has_searched:
                record.has_searched = True
                self._schedulers += map(weakref.ref, _schedulers_of(step))
            self._judge_pace(step, passes)

    def _judge_pace(self, step: Step, passes: list[Backward]) -> None:
        for scheduler in (each() for each in self._schedulers):
            if scheduler is None or not _is_for(scheduler, step):
                continue
            counts = [self._counts.get(each, {}).get(id(scheduler)) for each in passes]
            if all(a is not None and b is not None and a < b for a, b in pairwise(counts)):
                name, length = type(scheduler).__name__, _length_of(scheduler)
                self._hasty.add(step.update, step.where)
                self._evidence = (
                    ""
                    if _is_meant(length, scheduler, passes)
                    else (f"{name} stepped for each of {len(passes)} micro-batches")
                )

    def finding(self, updates: int) -> Finding | None:
        if self._evidence and 2 * (self._hasty.updates + 1) > updates:
            return self._found(
                self._hasty.where,
                f"{self._evidence} {self._hasty.of(updates)}, so the schedule runs that many times "
                "as fast as the optimizer.",
                "call scheduler.step() once for each update, and count its length in updates.",
                "pass scheduler=.",
            )
        for record in self._rates:
            is_long = record.idle.updates >= max(_LEAST_IDLE, _LEAST_IDLE_SHARE * record.steps)
            all_are_idle = all(other.idle for other in self._rates)
            if is_long and (all_are_idle or (record.peak and record.has_scheduler)):
                fallen = f" or under a millionth of its peak of {record.peak:.3g}" * (
                    record.peak > 0
                )
                return self._found(
                    record.idle.where,
                    f"The learning rate was 0{fallen} {record.idle.of(updates)}, first in update "
                    f"{record.idle.first:,}.",
                    "give the schedule the length of the run, and step it in its own unit: once "
                    "for each update, or once for each epoch.",
                    "pass scheduler=, which then steps once for each update.",
                )
        return None


def _schedulers_of(step: Step) -> list[Any]:
    return living(LRScheduler, lambda each: "last_epoch" in vars(each) and _is_for(each, step))


def _is_for(scheduler: Any, step: Step) -> bool:
    """It may have been given a wrapper of the optimizer."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return groups is step.optimizer.param_groups


def _length_of(scheduler: Any) -> int | None:
    """The number of steps for which it was made, if it or its function names that."""
    settings = dict(vars(scheduler))
    for function in settings.get("lr_lambdas", ())[:1]:
        cells = zip(
            getattr(getattr(function, "__code__", None), "co_freevars", ()),
            getattr(function, "__closure__", None) or (),
            strict=False,
        )
        settings |= {name: cell.cell_contents for name, cell in cells}
        settings |= getattr(function, "keywords", {})
    return next((settings[n] for n in _LENGTHS if type(settings.get(n)) is int), None)


def _is_meant(length: int | None, scheduler: Any, passes: list[Backward]) -> bool:
    """Whether that length is whole epochs of micro-batches, or just those that have run."""
    if length is None or scheduler.last_epoch > length:
        return False
    has_just_ended = length - scheduler.last_epoch <= len(passes)
    return has_just_ended or any(length % each == 0 for each in _batches_in(passes[-1].epoch))


def _batches_in(epoch: Epoch | None) -> set[int]:
    if epoch is None or not epoch.rows or not epoch.batch_size:
        return set()
    ranks = torch.distributed.get_world_size() if layout.running() else 1
    batches = [epoch.rows / epoch.batch_size / each for each in (1, ranks)]
    return {rounded(each) for each in batches for rounded in (math.floor, math.ceil)} - {0}
