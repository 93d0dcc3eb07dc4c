"""``Gate.train`` and ``Gate.update``: read, run, decide; drop or split and repeat; apply."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from gradgate._core.report import Report
from gradgate._core.signals import DeferredSignals
from gradgate._core.windows import Budget, FixedLength, WindowPolicy
from gradgate.torch._distributed.status import Phase
from gradgate.torch._gate.accumulator import Accumulator
from gradgate.torch._gate.counting import Basis
from gradgate.torch._gate.losses import check_same_keys, weigh
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.passes import WindowPasses
from gradgate.torch._gate.plan import (
    HeldBatch,
    WindowPlan,
    agree_on_plan,
    announcing_failure,
    failed_elsewhere,
)
from gradgate.torch._gate.position import LoaderPosition
from gradgate.torch._gate.reader import LoaderReader
from gradgate.torch._gate.reruns import Reruns
from gradgate.torch._gate.splitting import CutRecord, SplitLimit, Splitter
from gradgate.torch._gate.task import Task
from gradgate.torch._gate.update import Update
from gradgate.torch._gate.updater import Updater
from gradgate.torch._gate.weighting import Weights
from gradgate.torch._gate.window_sums import WindowSums
from gradgate.torch._passes.holding import BatchHolder
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._passes.rows import RowsForLen


class WindowRunner:
    """Runs whole windows. If one fails before its update is decided, nothing has changed."""

    def __init__(
        self, parts: Parts, accumulator: Accumulator, updater: Updater, position: LoaderPosition
    ) -> None:
        self._parts, self._accumulator = parts, accumulator
        self._updater, self._position = updater, position
        self.split_limit, self.reruns = SplitLimit(), Reruns()
        self._cut_records: dict[str, CutRecord] = defaultdict(CutRecord)
        self.is_running = False
        """Whether a window's passes are under way."""
        self._spare: HeldBatch | None = None
        """Under FSDP, the last batch: a rank that has run out must still run the model."""

    def task(self, loss_of: Any, weight: Any, split: Any) -> Task:
        """Check the arguments of ``train`` or ``update``."""
        parts = self._parts
        parts.require_open()
        if not callable(loss_of):
            raise TypeError(
                f"loss_of must be a function from a batch to its loss, not {loss_of!r}."
            )
        basis = Basis.LOSS if weight is None else Basis.GIVEN
        if type(weight) in (int, float) and weight == 1:
            basis, weight = Basis.BATCHES, None
        elif weight is len:
            weight = RowsForLen()
        elif weight is not None and not callable(weight):
            raise TypeError(
                f"weight must be a function of the batch, such as lambda batch: len(batch[0]), not "
                f"{weight!r}. For equal weights, pass 1."
            )
        source = str(getattr(loss_of, "__code__", type(loss_of)))  # a lambda may be made anew
        splitter = Splitter(split, weight, self.split_limit, self._cut_records[source])
        if splitter.enabled and parts.ranks.lockstep:
            raise ValueError(
                "split= cannot be right under FSDP or SyncBatchNorm: every pass needs all ranks, "
                "and one that runs out of memory leaves the others waiting. Use smaller batches."
            )
        may_repeat = splitter.enabled or parts.skips.drops or parts.explainer is not None
        return Task(loss_of, weight, splitter, self.reruns, may_repeat, basis)

    def start_loop(self) -> None:
        self._parts.buffers.check_now()

    def end_loop(self) -> None:
        self._spare = None

    def windows_in(self, batches: int) -> int:
        epoch, updates = self._position.finished, self._updater.updates
        return self._accumulator.schedule._windows_in(batches, epoch, updates)

    def next_window(self, task: Task, reader: LoaderReader) -> Report | None:
        """None once no rank has a batch left."""
        start = self._position.before_window()
        policy = self._accumulator.policy(self._position.finished, self._updater.updates)
        budget = policy if isinstance(policy, Budget) and task.counts else None
        held, plan = self._read(task, reader, FixedLength(1) if budget else policy, start)
        if not plan.passes:
            return None
        if budget and held:
            held[0].value = reader.take_over(0)
        return self._run(task, held, plan, start, reader, budget)

    def update(self, task: Task, batches: Iterable[Any]) -> Report:
        if isinstance(batches, Mapping | torch.Tensor) or not isinstance(batches, Iterable):
            raise TypeError(
                f"update() takes a window's batches, not a {type(batches).__name__}. For one "
                "batch, pass [batch]."
            )
        self.require_no_window()
        start = RandomState(self._parts.parameters.devices_with_generators())
        reader = LoaderReader(batches, BatchHolder(), leaves_trail=False)
        try:
            return self._run(task, *self._read(task, reader, None, start), start)
        finally:
            self._spare = None

    def _read(
        self, task: Task, reader: LoaderReader, policy: WindowPolicy | None, start: RandomState
    ) -> tuple[list[HeldBatch], WindowPlan]:
        """Read until the window is full, or with no policy to the end."""
        ranks = self._parts.ranks
        weights: list[Weights] = []
        # The ranks share a budget, so they take one batch each and then add up.
        in_turn = isinstance(policy, Budget) and bool(ranks.groups)
        passes_before, weight_before, idle = 0, 0.0, 0
        try:
            while True:
                with announcing_failure(ranks):
                    total = 0.0
                    while reader.has(len(weights) + 1):
                        weights.append(weigh(reader.held[len(weights)].value, task.weight))
                        if in_turn:
                            break
                        total += (weight := weights[-1].get(next(iter(weights[0])), 0.0))
                        idle = 0 if weight else idle + 1
                        if policy is not None and policy._is_full(len(weights), total, idle):
                            break
                    check_same_keys(weights)
                    held = list(map(HeldBatch, reader.values(), weights))
                if ranks.fsdp and held:
                    self._spare = HeldBatch(copy.copy(held[-1].value), held[-1].weights)
                plan = agree_on_plan(ranks, held, self._spare is not None)
                if not in_turn or plan.passes == passes_before:
                    return held, plan
                idle = 0 if plan.weight > weight_before else idle + 1
                if policy is not None and policy._is_full(0, plan.weight, idle):
                    return held, plan
                passes_before, weight_before = plan.passes, plan.weight
        except BaseException:
            start.restore()
            raise

    def _fill_budget(
        self,
        passes: WindowPasses,
        held: list[HeldBatch],
        plan: WindowPlan,
        reader: LoaderReader,
        budget: Budget,
    ) -> tuple[WindowPlan, Exception | None]:
        """Run a batch and read the next, until their losses have counted enough."""
        accumulator, ranks = self._accumulator, self._parts.ranks
        error, before, idle = passes.fill(plan), 0.0, 0
        while True:
            total = accumulator.weight_on_all_ranks()
            before, idle = total, 0 if total > before else idle + 1
            if budget._is_full(0, total, idle):
                return plan, error
            with announcing_failure(ranks):
                if reader.has(len(held) + 1):
                    held.append(HeldBatch(None, {None: 1.0}))
                    reader.take_over(len(held) - 1)
                for batch, value in zip(held, reader.values(), strict=False):
                    batch.value = value
            if (
                longer := agree_on_plan(ranks, held, self._spare is not None)
            ).passes == plan.passes:
                return plan, error
            plan, error = longer, passes.fill(longer, goes_on=True)

    def _run(
        self,
        task: Task,
        held: list[HeldBatch],
        plan: WindowPlan,
        start: RandomState,
        reader: LoaderReader | None = None,
        budget: Budget | None = None,
    ) -> Report:
        parts, updater = self._parts, self._updater
        with DeferredSignals(), parts.host.operating():
            try:
                with parts.ranks.together(meets=True):
                    update = self._run_until_decided(task, held, plan, start, reader, budget)
                    updater.prepare(update)
                return updater.apply(update, self._position.finished)
            finally:
                self._accumulator.prepare_ddp(self._position.finished, updater.updates)

    def _run_until_decided(
        self,
        task: Task,
        held: list[HeldBatch],
        plan: WindowPlan,
        start: RandomState,
        reader: LoaderReader | None,
        budget: Budget | None,
    ) -> Update:
        parts, accumulator, updater = self._parts, self._accumulator, self._updater
        position, limit = self._position, vars(self.split_limit).copy()
        passes = WindowPasses(parts, accumulator, task, held, self._spare, start.devices, budget)
        try:
            self.is_running = True
            if reader is None or budget is None:
                error = passes.fill(plan)
            else:
                plan, error = self._fill_budget(passes, held, plan, reader, budget)
            update, sums = self._decide(passes, held, plan, error)
        except BaseException:
            if updater.unfinished is not None:
                updater.discard(updater.unfinished)
            accumulator.discard()
            passes.go_back()
            parts.forget_passes()
            start.restore()
            vars(self.split_limit).update(limit)
            raise
        finally:
            self.is_running = False
        accumulator.hand_over(sums)
        sums.held = [batch.value for batch in held]
        position.after_window(len(held), from_loader=reader is not None)
        position.is_uneven |= reader is not None and plan.batches != plan.passes * parts.ranks.size
        self.split_limit.after_window(passes.turns.was_cut)
        if update.skip:
            passes.go_back(after_skip=True)
        return update

    def _decide(
        self,
        passes: WindowPasses,
        held: Sequence[HeldBatch],
        plan: WindowPlan,
        error: Exception | None,
    ) -> tuple[Update, WindowSums]:
        """Run the window again until a decision can stand. All ranks see and do the same."""
        parts, accumulator, updater = self._parts, self._accumulator, self._updater
        may_drop, may_probe = parts.skips.drops and self.reruns.are_possible, True
        while True:
            self._spare = passes.turns.spare
            accumulator.agree_to_close(Phase.CLOSE, accumulator.policy(0, 0))
            update = updater.decide(sums := accumulator.close())
            report, totals = update.report, sums.totals
            if totals.failed:
                raise error or failed_elsewhere()
            if totals.unrepeatable or totals.incomplete:
                self.reruns.are_possible &= not (totals.unrepeatable or parts.snapshots.is_full)
                if parts.explainer is not None and not self.reruns.are_possible:
                    parts.explainer.give_up()
                return update, sums
            may_drop &= bool(totals.weight or totals.raised)
            has_bad_loss = may_drop and not math.isfinite(report.loss or 0.0)
            has_bad_gradients = may_drop and may_probe and report.reason == "nonfinite"
            is_unproven = totals.unproven and not totals.raised
            if not (is_unproven or has_bad_loss or has_bad_gradients):
                return update, sums

            updater.discard(update)
            accumulator.discard()
            parts.ranks.ddp.rebuild_buckets()
            if is_unproven:
                error = passes.fill(plan)
                continue
            if has_bad_loss:
                bad = passes.to_drop(report.nonfinite_batches)
            else:
                may_probe, bad = False, self._probe(passes, plan)
            for position in bad:
                held[position].is_dropped, held[position].has_bad_loss = True, has_bad_loss
            batches_before = plan.batches
            plan = agree_on_plan(parts.ranks, held, self._spare is not None)
            # Finite losses can have a sum that is not, and then no batch is to blame.
            may_drop = not has_bad_loss or plan.batches < batches_before
            error = passes.fill(plan)

    def _probe(self, passes: WindowPasses, plan: WindowPlan) -> list[int]:
        ranks = self._parts.ranks
        with nullcontext() if ranks.fsdp else announcing_failure(ranks):
            return passes.bad_gradients(plan)

    def require_no_window(self) -> None:
        self._parts.require_open()
        if self._updater.unfinished is not None:
            with DeferredSignals():
                self._updater.give_up()
        if self._accumulator.window is not None:
            raise RuntimeError(
                "A window that backward() opened is still open. Call gate.flush() before train() "
                "or update(), which run whole windows."
            )
        self._updater.adopt_next_rules()
