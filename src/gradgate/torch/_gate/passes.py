"""The forward and backward passes of one window whose batches the gate holds."""

from __future__ import annotations

import gc
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gradgate._core.windows import Budget, FixedLength
from gradgate.torch._diagnosis.explain import examine_error
from gradgate.torch._diagnosis.holders import holds_nan
from gradgate.torch._diagnosis.raising import may_come_from_nan
from gradgate.torch._diagnosis.rerun import Pass
from gradgate.torch._distributed.status import gather
from gradgate.torch._gate.accumulator import Accumulator
from gradgate.torch._gate.counting import ALIKE, ZERO, Count
from gradgate.torch._gate.cut_check import CutCheck
from gradgate.torch._gate.losses import checked_losses, loss_value
from gradgate.torch._gate.metrics import Metrics, checked_metrics
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.plan import HeldBatch, WindowPlan
from gradgate.torch._gate.reruns import RerunCheck
from gradgate.torch._gate.splitting import REMEDY, Piece, is_out_of_memory
from gradgate.torch._gate.task import Task
from gradgate.torch._gate.turns import Turn, Turns
from gradgate.torch._gate.weighting import ExactWeighting, Weighting, Weights
from gradgate.torch._gate.window import Verdict, Window
from gradgate.torch._passes import graphs
from gradgate.torch._passes.losses import without_metrics
from gradgate.torch._passes.random_state import RandomState

T = TypeVar("T")
Losses = dict[Any, torch.Tensor]

_UNTIL_CLOSED = FixedLength(sys.maxsize)


class WindowPasses:
    """Runs a window's batches as often as it is asked to, each time from the same start."""

    def __init__(
        self,
        parts: Parts,
        accumulator: Accumulator,
        task: Task,
        held: Sequence[HeldBatch],
        spare: HeldBatch | None,
        devices: Sequence[torch.device],
        budget: Budget | None,
    ) -> None:
        """With a ``budget``, ``held`` grows until the counts of its losses fill that."""
        self._budget, self._passes_made, self._watched = budget, 0, len(held)
        self._parts, self._accumulator, self._task = parts, accumulator, task
        self._held, self._devices = held, devices
        self.snapshot = parts.snapshots.take(task.loss_of, task.may_repeat)
        if task.may_repeat:
            parts.snapshots.add_batch(self.snapshot, [batch.value for batch in held])
        # An explanation must not change the run, so it does not widen what a skip takes back.
        self._after_skip = self.snapshot
        if task.may_repeat and not (task.splitter.enabled or parts.skips.drops):
            self._after_skip = parts.snapshots.take(task.loss_of, may_repeat=False, aside=True)
        self._check = RerunCheck(self.snapshot, task.reruns)
        self._keys: list[Any] | None = None
        self.turns = Turns(parts, task, held, spare, devices, self._check, bool(budget))
        self._random_state_after: RandomState | None = None
        self._raised: set[int] = set()
        """The batches in which a NaN has set off an error, until they are dropped."""
        parts.recovery.before_window()
        self._has_run = self._has_filled = False

    def fill(self, plan: WindowPlan, goes_on: bool = False) -> Exception | None:
        """Leave the batches' sums in the accumulator's window; if it ``goes_on``, the new ones'.

        On several ranks an error is returned and not raised, since the others must first learn of
        it when they close their windows.
        """
        ranks, failure = self._parts.ranks, None
        if self._task.may_repeat and len(self._held) > self._watched:
            self._parts.snapshots.add_batch(self.snapshot, self._held[-1].value)
        self._watched = len(self._held)
        if self._task.splitter.enabled or plan.some_idle:
            ranks.ddp.forgo_static_graph()
        try:
            while True:
                window = self._in_memory(lambda: self._run_batches(plan), goes_on)
                goes_on = False
                window.verdict = Verdict.RAISED if self._raised else self._check.verdict()
                # With split the passes need no other rank, so this one can prove them alone.
                if window.verdict is not Verdict.UNPROVEN or not self._task.splitter.enabled:
                    break
        except Exception as error:
            if not ranks.groups or ranks.fsdp:
                raise
            failure = error
            (self._accumulator.window or self._open(plan)).verdict = Verdict.FAILED
        # What follows the window gets the same random numbers, however often it was run.
        if self._random_state_after is not None:
            self._random_state_after.restore()
        self._has_filled = True
        return failure

    def to_drop(self, bad_losses: Sequence[int]) -> Sequence[int]:
        """A NaN that a pass has left in the model's state makes the later batches look bad too."""
        every, self._raised = sorted({*bad_losses, *self._raised}), set()
        bad_losses = [position for position in every if not self._held[position].is_dropped]
        is_carried = len(bad_losses) > 1 and self.snapshot.has_changed(records=True)
        return bad_losses[:1] if is_carried else bad_losses

    def bad_gradients(self, plan: WindowPlan) -> list[int]:
        """The batches whose own gradients are not finite, before any are added or communicated."""
        flags = self._in_memory(lambda: self._probe(plan))
        bad, groups = {position for position, flag in flags if flag}, self._parts.ranks.model_groups
        if not self._held:
            return []
        # Ranks that hold parts of one model see different gradients of the same batch.
        rows = gather([position in bad for position in range(len(self._held))], groups)
        return [position for position, is_bad in enumerate(rows.any(0)) if is_bad]

    def go_back(self, after_skip: bool = False) -> None:
        """Put the model and the batches back as they were before the first pass."""
        snapshot = self._after_skip if after_skip else self.snapshot
        snapshot.restore(self._task.reruns.restore_records)
        self._parts.buffers.after_batch()

    def _in_memory(self, work: Callable[[], T], goes_on: bool = False) -> T:
        """Do all of ``work`` again with smaller pieces, for as long as memory runs out."""
        if self._has_filled and self._random_state_after is None and not goes_on:
            self._random_state_after = RandomState(self._devices)
        if self._has_run and not goes_on:
            self._rewind()
        while True:
            self._has_run, self.turns.current = True, None
            try:
                if self._task.splitter.is_unproven and not goes_on:
                    self._check_cut()
                return work()
            except Exception as error:
                splitter, turn = self._task.splitter, self.turns.current
                if not (splitter.enabled and turn and is_out_of_memory(error)):
                    if turn and len(turn.pieces) > 1 and splitter.is_unproven:
                        raise TypeError(
                            f"Memory ran out, and a piece that split=True cut from the batch has "
                            f"raised {error!r}. The first axis of its tensors may not be that of "
                            f"the samples. {REMEDY}"
                        ) from error
                    raise
                traceback.clear_frames(error.__traceback__)  # which hold the pass's activations
                self._rewind()
                gc.collect()
                # The piece is cut anew, since the pass may have changed it.
                pieces = splitter.pieces(self._held[turn.position or 0])
                if not splitter.shrink(pieces[turn.number]):
                    raise
            self._parts.skips.log.warn(
                "split",
                f"Memory ran out in step {self._parts.engine.step}, so its batches are cut into "
                "smaller pieces.",
            )

    def _check_cut(self) -> None:
        """Before a run, while there are no sums."""
        splitter = self._task.splitter
        check = CutCheck(self._parts, self._accumulator, self._task.loss_of, self._weighed)
        for batch in self._held:
            for candidate in () if batch.is_dropped else splitter.to_check(batch):
                if (has_passed := check.passes(*candidate)) is not None:
                    splitter.note_check(has_passed)
                    break

    def _weighed(self, piece: Piece) -> tuple[dict[Any, torch.Tensor], Weights]:
        losses, _ = self._forward(piece, torch.is_grad_enabled())
        weights, count = self._weights(losses, piece), self._count(losses, piece, 2)
        if count is None or count.form == ALIKE:
            return losses, weights
        return losses, dict.fromkeys(weights, count.exact().size * (count.form != ZERO))

    def _rewind(self) -> None:
        self._accumulator.discard()
        self._check.before_restoring()
        self._passes_made = 0
        self.go_back()

    def _drops_at_once(self, plan: WindowPlan) -> bool:
        """Several losses with their own totals cannot be put right by one factor afterwards."""
        drops, reruns = self._parts.skips.drops, self._task.reruns
        return drops and not reruns.are_possible and len(plan.totals) == 1

    def _open(self, plan: WindowPlan) -> Window:
        accumulator, ranks = self._accumulator, self._parts.ranks
        weighting: Weighting = ExactWeighting(plan.totals, ranks.size, self._drops_at_once(plan))
        if self._task.counts:
            policy = self._budget or FixedLength(max(plan.passes, 1))
            weighting = accumulator.guessed(policy, self._parts.scale.current())
        window = accumulator.open(_UNTIL_CLOSED, self._task.basis, weighting)
        window.keys, window.some_idle = self._keys, plan.some_idle
        window.columns = max(len(self._keys or ()), len(plan.totals))
        window.dropped = {i: b.has_bad_loss for i, b in enumerate(self._held) if b.is_dropped}
        return window

    def _run_batches(self, plan: WindowPlan) -> Window:
        parts, task, accumulator = self._parts, self._task, self._accumulator
        window = accumulator.window if self._passes_made and accumulator.window else None
        is_new, window = window is None, window or self._open(plan)
        explainer, drops_at_once = parts.explainer, self._drops_at_once(plan)
        if explainer is not None and is_new:
            explainer.start_window(self.snapshot, keep=window.dropped)
            explainer.shares_are_weights = task.counts
            explainer.restores_records = task.reruns.restore_records
        if is_new:
            parts.health.before_forward()
        for turn in self.turns.of(plan, self._passes_made):
            position, piece, index, pieces, is_last = turn
            parts.ranks.ddp.set_sync(is_last)
            may_drop = drops_at_once and position is not None and len(pieces) == 1
            before = parts.snapshots.take(task.loss_of, aside=True) if may_drop else None
            random_state = None if explainer is None else self._random_state(position, index)
            try:
                losses, metrics = self._forward(piece)
            except Exception as error:
                if not self._is_bad_batch(error, turn):
                    raise
                continue
            window.columns = max(window.columns, len(losses))
            weights = counted = self._weights(losses, piece)
            count = self._count(losses, piece, plan.passes)
            if (
                may_drop
                and not all(math.isfinite(loss_value(losses[k])) for k in losses if weights[k])
                and (count is None or count.exact().size)
            ):
                window.dropped[position or 0], counted = True, dict.fromkeys(weights, 0.0)
            values = accumulator.add(
                losses, counted, position, 1 if is_last else None, {}, count, metrics
            )
            if len(losses) > 1:
                parts.coverage.note_losses(losses, weights)
            del losses
            if before is not None and position in window.dropped:
                before.restore(task.reruns.restore_records)
            if task.may_repeat and position is not None:
                self._check.note(turn.key, values)
            if explainer is not None and random_state is not None:
                if count is None:
                    shares = window.weighting.shares(weights)
                else:
                    size = window.weigh(count, piece.weights[None])[0] * (position is not None)
                    shares = dict.fromkeys(weights if size else (), size)
                one = Pass(position, piece.batch, task.loss_of, random_state, shares, values)
                explainer.keep(one._replace(first_row=piece.first_row))
        self._passes_made = plan.passes
        return window

    def _is_bad_batch(self, error: Exception, turn: Turn) -> bool:
        """Whether the window goes on without it. Otherwise the error may have gained a note."""
        parts, position, piece = self._parts, turn.position, turn.piece
        parts.health.stop_watching()
        if position is None or parts.ranks.passes_meet or not may_come_from_nan(error):
            return False
        random_state = self._random_state(position, turn.number)
        one = Pass(
            position, piece.batch, self._task.loss_of, random_state, first_row=piece.first_row
        )
        goes_on = parts.skips.drops or (parts.recovery.is_on and not holds_nan(piece.batch))
        is_set_off = examine_error(error, parts.ranks.model, one, parts.weights(), not goes_on)
        if is_set_off and goes_on:
            self._raised.add(position)
            if parts.explainer is not None:
                parts.explainer.keep(one)
        return is_set_off and goes_on

    def _count(self, losses: dict[Any, Any], piece: Piece, passes: int) -> Count | None:
        if not self._task.counts:
            return None
        is_whole = passes == 1 and not self._task.splitter.enabled
        policy = self._budget or (FixedLength(1) if is_whole else _UNTIL_CLOSED)
        first = next((loss for loss in losses.values() if loss.requires_grad), None)
        first = next(iter(losses.values())) if first is None else first
        return self._accumulator.count(first, piece.batch, policy)

    def _probe(self, plan: WindowPlan) -> list[tuple[int, torch.Tensor]]:
        """Under a scaler each pass starts from 0. Then nothing can overflow, while a NaN or an inf
        that the batch itself makes still comes out as NaN."""
        parts, flags = self._parts, []
        weighting = ExactWeighting(plan.totals, parts.ranks.size)
        factor = 1.0 if parts.scale.current() is None else 0.0
        parts.ranks.ddp.set_sync(False)
        for position, piece, *_ in self.turns.of(plan, self._passes_made):
            losses, _ = self._forward(piece)
            count = self._count(losses, piece, plan.passes)
            has_weight = count is None or count.size
            shares = weighting.shares(self._weights(losses, piece)) if has_weight else {}
            leaves = parts.ranks.leaves(parts.parameters.tensors)
            with graphs.noting_nonfinite(losses.values(), leaves) as found:
                shares = {key: share * factor for key, share in shares.items()}
                self._accumulator.backpropagate(losses, shares, None, {})
            self._accumulator.discard()
            flags += [] if position is None else [(position, flag) for flag in found]
            del losses
        return flags

    def _random_state(self, position: int | None, index: int) -> RandomState:
        known = self._held[position].random_state if position is not None and not index else None
        return known or RandomState(self._devices)

    def _forward(self, piece: Piece, needs_graph: bool = True) -> tuple[Losses, Metrics]:
        task, ranks = self._task, self._parts.ranks
        try:
            with ranks.in_pass():
                value, given = without_metrics(task.loss_of(piece.batch))
            losses = checked_losses(
                value, piece.weights, task.is_weighted, ranks.wrapped, needs_graph
            )
            metrics = checked_metrics(given, losses)
            if self._keys is not None and losses.keys() != set(self._keys):
                raise ValueError(
                    f"loss_of returned the keys {self._keys} for one batch and {list(losses)} for "
                    "another. Return the same for all, and give weight= to say which count."
                )
        except Exception as error:
            ranks.after_failed_pass(error)
            raise
        self._keys = self._keys or list(losses)
        return losses, metrics

    def _weights(self, losses: dict[Any, torch.Tensor], piece: Piece) -> Weights:
        """Each loss's weight, with the one that ``report.weight`` counts first."""
        if not self._task.is_weighted:
            return dict.fromkeys(losses, piece.weights[None])
        first = self._held[0].weights if self._held else piece.weights
        return piece.weights if len(first) == 1 else {key: piece.weights[key] for key in first}
