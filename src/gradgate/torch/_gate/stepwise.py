"""``Gate.backward`` and ``Gate.step``: windows whose forward passes the user runs."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar, cast

import torch

from gradgate._core.report import Report
from gradgate._core.signals import DeferredSignals
from gradgate._core.windows import WindowPolicy
from gradgate.torch._distributed.status import Phase
from gradgate.torch._gate.accumulator import Accumulator
from gradgate.torch._gate.epoch import Epoch
from gradgate.torch._gate.losses import check_options, checked_weight
from gradgate.torch._gate.metrics import checked_metrics
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.position import LoaderPosition
from gradgate.torch._gate.updater import DROPPED, Updater
from gradgate.torch._gate.window import Verdict
from gradgate.torch._gate.window_sums import WindowSums
from gradgate.torch._gradients.dtensors import whole
from gradgate.torch._passes.graphs import checked_loss

T = TypeVar("T")


class StepwiseLoop:
    """Takes one micro-batch at a time, where ``WindowRunner`` takes a window. It has no state."""

    def __init__(
        self, parts: Parts, accumulator: Accumulator, updater: Updater, position: LoaderPosition
    ) -> None:
        self._parts, self._accumulator = parts, accumulator
        self._updater, self._position = updater, position

    def operate(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run something that changes the gate's state, with signals deferred. Then ``settle``."""
        self._parts.require_open()
        ranks = self._parts.ranks
        try:
            with DeferredSignals():
                ranks.enter()
                try:
                    return work(*arguments)
                finally:
                    self.settle()
        except BaseException as error:
            ranks.leave(error)
            raise

    def backward(
        self,
        loss: torch.Tensor,
        weight: Any,
        metrics: Any,
        options: Mapping[str, Any],
        batch: Any = None,
    ) -> None:
        """A host that has the ``batch`` gives it, for its rows."""
        self.operate(self._backward, loss, weight, metrics, options, batch)

    def step(self) -> Report | None:
        self._parts.require_open()
        window, monitor = self._accumulator.window, self._accumulator.store.monitor
        if self._updater.unfinished is not None or (
            window and window.awaits_step and window.is_due
        ):
            return self.operate(self._close_and_update)
        if window is None or not window.awaits_step:
            raise RuntimeError(
                "gate.step() has no new micro-batch. Call gate.backward(loss) before each step, in "
                "place of loss.backward(); to close a short window, call gate.flush()."
            )
        window.awaits_step = False
        if monitor.moved_in_forward:
            monitor.check("between two micro-batches of a window")
        return None

    def flush(self) -> Report | None:
        return self.operate(self._flush)

    def batches_of(self, epoch: Epoch) -> Generator[Any]:
        parts, accumulator, is_early = self._parts, self._accumulator, False
        try:
            parts.ranks.enter()
            parts.buffers.check_now()
            while True:
                parts.require_open()
                window = accumulator.window
                # The state may have been saved between backward() and step().
                if epoch.is_starting and (self._updater.unfinished or (window and window.is_due)):
                    self.operate(self._close_and_update)
                fills = accumulator.next_batch_fills(self._position.finished, self._updater.updates)
                if not epoch.advance(accumulator.window is None, fills):
                    break
                if parts.ranks.ddp:
                    self.settle()
                parts.traces.mark(parts.buffers.latest, is_close=True)
                yield epoch.batch()
                parts.ranks.enter()
            self.operate(self._finish_epoch)
        except BaseException as error:
            is_early = True
            if not isinstance(error, GeneratorExit):
                parts.ranks.leave(error)
            raise
        finally:
            epoch.leave(is_early)
            self.settle()
        epoch.finish_zipped()

    def policy(self) -> WindowPolicy:
        return self._accumulator.policy(self._position.finished, self._updater.updates)

    def settle(self) -> None:
        """Adopt rules that were waiting, and make ready for the user's next forward pass."""
        updater = self._updater
        if updater.next_rules is not None and not (self._accumulator.window or updater.unfinished):
            updater.adopt_next_rules()
        if self._parts.options.health and not (self._accumulator.window or self._parts.closed):
            self._parts.health.before_forward(again=False)
        position = self._position
        is_last = position.left == 1 and position.in_hand == position.used
        self._accumulator.prepare_ddp(position.finished, updater.updates, is_last)

    def _backward(
        self, loss: torch.Tensor, weight: Any, metrics: Any, options: Mapping[str, Any], batch: Any
    ) -> None:
        with self._parts.ranks.in_lockstep():
            self._add(loss, weight, checked_metrics(metrics), options, batch)

    def _add(
        self, loss: torch.Tensor, weight: Any, metrics: Any, options: Mapping[str, Any], batch: Any
    ) -> None:
        parts, accumulator, position = self._parts, self._accumulator, self._position
        parts.host.before_backward(loss)
        size = checked_weight(weight)
        checked_loss(loss, needs_graph=size > 0 or parts.ranks.wrapped)
        check_options(options)
        if self._updater.unfinished is not None:
            self._updater.give_up()
        window = accumulator.admit(position.finished, self._updater.updates, weight is not None)
        earlier = len(window.weights)
        parts.traces.note_batch(opens_window=not earlier)
        try:
            count = accumulator.count(loss, batch, window.policy) if weight is None else None
            is_dropped = parts.skips.drops and size > 0 and not whole(loss).isfinite()
            is_dropped = is_dropped and (count is None or count.exact().size > 0)
            weights = {None: 0.0 if is_dropped else size}
            with parts.host.operating():
                accumulator.add(
                    {None: loss}, weights, earlier, position.left, options, count, metrics
                )
        except BaseException:
            self._after_failure(earlier, has_counted=len(window.weights) > earlier)
            raise
        position.batches += 1
        position.note_used()
        if is_dropped:
            window.dropped[earlier] = True
            parts.buffers.check_now(bad_batch=True)
        parts.traces.after_batch(parts.skips.drops, is_dropped)
        parts.host.after_backward(loss)

    def _after_failure(self, earlier: int, has_counted: bool) -> None:
        window = self._accumulator.window
        if window is None:
            self._position.note_lost_window()
            if earlier:
                message = (
                    f"A backward pass failed, so {earlier} earlier micro-batches were dropped."
                )
                self._parts.skips.log.warn("dropped", message)
        elif has_counted and window.verdict is Verdict.FAILED:
            # The caller will not call step() for this batch, but the other ranks do.
            self._position.note_used()
            if window.is_due:
                self.operate(self._close_and_update)
        elif not window.weights:
            self._accumulator.discard()

    def _close_and_update(self) -> Report:
        if self._updater.unfinished is None:
            self._accumulator.agree_to_close(Phase.CLOSE, self.policy())
        return self._update()[0]

    def _update(self) -> tuple[Report, WindowSums]:
        """Decide on the closed window and apply that; or finish an update whose step has failed."""
        accumulator, updater = self._accumulator, self._updater
        if (update := updater.unfinished) is None:
            with self._parts.ranks.together(meets=True):
                sums = accumulator.close()
                try:
                    update = updater.decide(sums)
                except BaseException:
                    if sums.is_spoiled:  # otherwise the window stays, for another step()
                        accumulator.discard(DROPPED)
                    raise
                accumulator.hand_over(sums)
                size = self._parts.ranks.size
                self._position.is_uneven |= sums.totals.batches != sums.batches * size
                updater.prepare(update)
        return updater.apply(update, self._position.finished), cast(WindowSums, update.sums)

    def _finish_epoch(self) -> None:
        self._position.at_end()
        self.flush()  # in case the last batch was passed over, or len() was wrong
        self._parts.buffers.check_now()
        self._position.finish()

    def _flush(self) -> Report | None:
        report = None
        # A rank stays here, taking part in the others' updates, until all of them flush.
        while self._updater.unfinished or self._accumulator.agree_to_close(
            Phase.FLUSH, self.policy()
        ):
            report, sums = self._update()
            if sums.window.all_flush:
                break
        return report
