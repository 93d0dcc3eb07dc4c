"""The point that a checkpoint holds, at whatever moment it is saved.

A *mark* is set before the start of an epoch, a batch and a validation. A checkpoint that is saved
in the middle of one, as on an exception, holds the mark, and the resumed run does that work again.
An epoch that is stopped early keeps a mark too, since Lightning counts it as ended.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from gradgate._core.signals import DeferredSignals
from gradgate.lightning._gate import TrainerGate
from gradgate.lightning._place import Place, PlaceCopy
from gradgate.lightning._point import FitPoint, Stage
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._passes.copies import Copies


class _FitMark(NamedTuple):
    point: FitPoint
    snapshot: PlaceCopy
    buffers: Copies
    # The rest is the gate's.
    decisions: int
    batches: int
    has_window: bool
    usual_weight: float | None


class Marks:
    def __init__(self, trainer: Any, place: Place, gate: Callable[[], TrainerGate | None]) -> None:
        self._trainer, self._internals = trainer, TrainerInternals(trainer)
        self._place, self._gate = place, gate
        self._deferred: ExitStack | None = None
        self.start_at("epoch", self._internals.point("epoch").epoch)

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        return self._internals.around(
            begin_epoch=self._begin_epoch,
            batch=self._run_batch,
            forward=self._forward,
            validate=self._validate,
            after_batch=self._after_batch,
            end_epoch=self._end_epoch,
        )

    def start_at(self, stage: Stage, epoch: int) -> None:
        self._stage, self._epoch = stage, epoch
        self._mark: _FitMark | None = None
        """That of the work under way."""
        self._batch: _FitMark | None = None
        """That of the last batch."""
        self._window: _FitMark | None = None
        """That of the first batch of the last window."""
        self._stop: _FitMark | None = None
        """That of the moment at which this epoch was stopped."""

    def defer_signals(self) -> None:
        """From a backward pass to the end of its batch's hooks, none of which can be repeated."""
        if self._deferred is not None:
            self._deferred.enter_context(DeferredSignals())

    def note_validated(self) -> None:
        self._place.note_validated()
        if self._stage == "validation" and not self._internals.validates_only_to_stop:
            self._stage, self._mark = "plateaus", None

    def stored(self, gate: TrainerGate) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's place, and what goes back with it in the gate's state."""
        if (saved := self._place.saved) is not None:
            return dict(saved), {}
        mark = self._to_resume_from(gate)
        place = self._place.stored(mark.snapshot)
        place.update(point=mark.point._asdict(), buffers=gate.buffers.changed_since(mark.buffers))
        if mark is not self._window:
            return place, {}
        return place, {"window": None, "batches": mark.batches, "usual_weight": mark.usual_weight}

    def _to_resume_from(self, gate: TrainerGate) -> _FitMark:
        internals, batch, window = self._internals, self._batch, self._window
        if self._stop is not None:
            return self._stop
        point = internals.point(self._stage)
        has_ended = point.epoch > self._epoch
        now = self._take(gate, internals.point_between_epochs() if has_ended else point)
        mark = None if has_ended else self._mark
        if batch is None:
            return mark or now
        is_added = now.batches != batch.batches
        is_processed = internals.batches_processed > batch.point.used
        # A failed backward pass or step loses the window, and an unfinished batch leaves it half
        # made. Ranks that fail are at the same point only at a window's start.
        is_lost = not now.has_window and (is_added or batch.has_window)
        is_broken = now.decisions == batch.decisions and (is_lost or is_added > is_processed)
        may_differ = now.has_window and self._trainer.interrupted and self._trainer.world_size > 1
        if (is_broken or may_differ) and window and window.decisions == now.decisions:
            return window
        if is_broken:
            raise RuntimeError(
                "The fit failed in a window whose first batches it cannot read again, so a "
                "checkpoint saved now would lose them. Resume from the last one."
            )
        if mark is batch and (is_added or is_processed):
            stage: Stage = "validation" if is_processed else "schedulers"
            return now._replace(point=point._replace(stage=stage))
        return mark or now

    def _take(self, gate: TrainerGate, point: FitPoint, before_read: bool = False) -> _FitMark:
        return _FitMark(
            point,
            self._place.snapshot(before_read),
            gate.buffers.copy(),
            gate.updates + gate.skips + gate.recoveries,
            gate.batches,
            gate.has_window,
            gate.usual_weight,
        )

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        if (gate := self._gate()) is not None:
            point = self._internals.point("epoch")
            self.start_at("epoch", point.epoch)
            self._mark = self._take(gate, point)
        begin()

    def _run_batch(self, run: Callable[[], None]) -> None:
        if (gate := self._gate()) is None:
            return run()
        self._mark = self._batch = self._take(gate, self._internals.point("batch"), True)
        self._window = self._window if gate.has_window else self._batch
        self._stage = "validation"
        with ExitStack() as self._deferred:
            try:
                run()
            finally:
                self._deferred = None
            self._mark = None

    def _forward(self, forward: Callable[[], Any]) -> Any:
        result = forward()
        self.defer_signals()
        return result

    def _validate(self, validate: Callable[[], Any]) -> Any:
        if (gate := self._gate()) is not None:
            self._stage = "validation"
            self._mark = self._take(gate, self._internals.point("validation"))
        return validate()

    def _after_batch(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except SystemExit:  # Lightning answers SIGTERM with one, as the last thing that it does
            if self._trainer.received_sigterm and self._mark is None:
                self._stage = "batch"
            raise
        # A validation that only the stop has asked for leaves its mark, so its draws do not count.
        self._stage = "batch"
        self._mark = self._mark and self._mark._replace(point=self._internals.point("batch"))

    def _end_epoch(self, end: Callable[[], None]) -> None:
        # The mark of a batch remains if the loader has ended, or a hook has ended the epoch.
        has_ended = self._internals.epoch_is_over or (self._mark and self._mark is self._batch)
        if (gate := self._gate()) is not None and not has_ended:
            self._stop = self._mark or self._take(gate, self._internals.point("batch"))
        self._place.note_epoch_end()
        end()
