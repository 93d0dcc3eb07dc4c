"""A window of micro-batches, as the pipeline's source of gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradgate._core.arrays import ArrayBackend
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.errors import warn
from gradgate._core.pending import Unscale
from gradgate._core.report import Report, report_of
from gradgate._core.skips import RateLimitedLog
from gradgate._core.windows import Budget, WindowPolicy
from gradgate.torch._distributed.agreement import Agreement
from gradgate.torch._distributed.ranks import DataParallel
from gradgate.torch._distributed.status import Phase, Status
from gradgate.torch._gate.gradient_sums import GradientAccumulator
from gradgate.torch._gate.loss_scale import LossScale
from gradgate.torch._gate.sums import GradientSource
from gradgate.torch._gate.totals import WindowTotals
from gradgate.torch._gate.update import Update
from gradgate.torch._gate.window import Window
from gradgate.torch._gradients.collect import collect
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._passes import graphs


class WindowSource(GradientSource):
    """Runs each backward pass with its share of the window, and later works out the true mean."""

    def __init__(
        self,
        parameters: ParameterSet,
        accumulator: GradientAccumulator,
        ranks: DataParallel,
        scale: LossScale,
        engine: RuleEngine,
        log: RateLimitedLog,
    ) -> None:
        self._parameters, self._accumulator, self._ranks = parameters, accumulator, ranks
        self._scale, self._engine, self._log = scale, engine, log
        self._warned = False
        self.window: Window | None = None
        self.usual_weight: float | None = None
        """The last window's mean weight, from which the next window's total is guessed."""

    # Filling the window.

    def open(self, policy: WindowPolicy, weighted: bool) -> Window:
        """Start a window, or start it again. It becomes ``window`` with its first micro-batch."""
        self.window = None
        self._accumulator.start()
        return Window(policy, 1, weighted, self._scale.current())

    def backward(self, window: Window, loss: torch.Tensor, weight: float, options: Any) -> None:
        """The backward pass of a window whose total weight is not known yet."""
        if weight > 0:
            loss.backward(graphs.seed(loss, weight / window.divisor, window.scale), **options)
        else:
            self._ranks.backward_with_zeros([loss], self._parameters.tensors, options)

    def add(
        self,
        window: Window,
        backward: Callable[[], None],
        loss: torch.Tensor | None,
        weight: float,
        left: int | None,
    ) -> None:
        """``left`` counts this micro-batch and those that can still follow it, if that is known."""
        ranks, last = self._ranks, left == 1
        if not window.divisor and window.shares is None:
            # Ranks that share a divisor must expect the same, and their loaders may differ.
            typical = (self.usual_weight or weight) if window.weighted else 1.0
            window.expect(
                typical * ranks.size,
                None if ranks.shares_divisor else left,
                self._accumulator.has_float16,
            )
        reduces, everywhere = self._settle_divisor(window, weight, last)
        try:
            if ranks.fsdp:
                ranks.fsdp.backward(
                    backward, not window.weights and (last or window.policy._next_fills(0))
                )
            else:
                backward()
            if reduces:
                ranks.ddp.check_finished()
            self._accumulator.absorb()
        except BaseException:
            self._fail(window, reduces, last, everywhere)
            raise
        if ranks.groups:
            ranks.after_backward(reduces)
            window.pinned |= ranks.fsdp.holds_gradients
        window.add(loss, weight, last, everywhere)
        self.window = window
        if not window.due:
            self._accumulator.separate_new_gradients()

    def _settle_divisor(self, window: Window, weight: float, last: bool) -> tuple[bool, float]:
        """Fit the divisor to this weight, with the other ranks if the pass will communicate.

        Returns whether DDP is going to reduce in it, and the window's weight on all ranks where a
        budget needs that.
        """
        ranks, usual, total = self._ranks, self.usual_weight, window.total + weight
        divisor, must_ask = window.divisor, ranks.ddp.may_reduce
        if window.shares is None and not (window.pinned and divisor):
            if ranks.shares_divisor and usual and not self._has_narrow_range(window):
                # float32 and bfloat16 have room for any swing, so no exchange is needed.
                divisor = divisor or window.expected * (usual if window.weighted else 1.0)
            else:
                divisor = window.divisor_for(weight, usual, self._accumulator.sums_in_float16)
                must_ask |= ranks.shares_divisor
        if not (must_ask or (ranks.groups and isinstance(window.policy, Budget))):
            self._use_divisor(window, divisor)
            return False, total
        closes = last or window.policy._next_fills(len(window.weights))
        phase = Phase.CLOSE if closes else Phase.BATCH
        status = self._exchange(
            window, Status(phase, before_backward=True, divisor=divisor, weight=total)
        )
        window.agreed = closes and not status.any_in(Phase.BATCH)
        return bool(status.will_reduce.all()), float(status.weight.sum())

    def _has_narrow_range(self, window: Window) -> bool:
        return window.scale is not None or self._accumulator.has_float16

    def _use_divisor(self, window: Window, divisor: float) -> None:
        if window.divisor and divisor != window.divisor:
            self._accumulator.scale(window.divisor / divisor)
        window.divisor = divisor

    def _exchange(self, window: Window | None, ours: Status) -> Status:
        """The greatest divisor is safe from overflow on every rank, so all take that."""
        ours = ours._replace(
            parameters=len(self._parameters.tensors), has_window=window is not None
        )
        ours = ours._replace(batches=(len(window.weights) if window else 0) + ours.before_backward)
        if window is not None and window.shares is not None:
            ours = ours._replace(terms=window.shares.columns)
        status = self._ranks.agree(ours)
        self._ranks.note_active(status.batches > 0)
        if window is not None:
            self._use_divisor(window, float(status.divisor.max()))
            if window.shares is not None:
                window.shares.columns_elsewhere = int(status.terms.max())
        return status

    def _fail(self, window: Window, reduces: bool, last: bool, everywhere: float) -> None:
        """Some gradients have this micro-batch in them and some do not, and nothing says which."""
        ranks = self._ranks
        if ranks.fsdp or not ranks.groups:
            self.discard("A backward pass failed, so {} earlier micro-batches were dropped.")
            if ranks.fsdp:
                ranks.fsdp.recover(ranks.groups)
            return
        # The other ranks know nothing yet. Keep in step, and all will skip at the window's end.
        if reduces:
            ranks.ddp.finish_failed_backward()
        ranks.after_backward(reduces)
        self._accumulator.clear()
        window.add(None, 0.0, last, everywhere)
        self.window, window.failed = window, True

    def agree_to_close(self, phase: Phase, policy: WindowPolicy) -> bool:
        """Wait until no rank is adding to its window. Says whether any has one.

        If so, a rank without a window gets an empty one, with which it takes part in the update.
        """
        window, all_flush = self.window, phase == Phase.FLUSH
        if window is not None and window.agreed:
            return True
        # Under FSDP all ranks are at the same micro-batch, or its collectives would have hung.
        if self._ranks.groups and (phase == Phase.FLUSH or not self._ranks.fsdp):
            ours = self._status(phase, window)
            while (status := self._exchange(window, ours)).any_in(Phase.BATCH):
                ours = self._status(phase, window)
            if window is None and status.has_window.any():
                window = self.open(policy, weighted=False)
            all_flush = not status.any_in(Phase.CLOSE)
        if window is not None:
            window.due = window.awaits_step = window.agreed = True
            self.window, window.all_flush = window, all_flush
        return window is not None

    def _status(self, phase: Phase, window: Window | None) -> Status:
        return (
            Status(phase, divisor=window.divisor, weight=window.total) if window else Status(phase)
        )

    def average_now(self) -> None:
        """Give every replica the mean of their open sums, which leads to the same update."""
        assert self.window is not None
        self._exchange(self.window, self._status(Phase.BATCH, self.window))
        with torch.no_grad():
            self._average(self._accumulator.sums())

    def _average(self, sums: list[torch.Tensor | None]) -> None:
        if self._ranks.groups:
            self._ranks.average(self._parameters.tensors, sums, self._accumulator.summing_dtype)
            self._accumulator.keep(sums)

    # The pipeline's calls.

    def accumulate(self) -> Update:
        self._parameters.refresh()
        return Update(self._parameters.names, self._parameters.tensors, self._accumulator.sums())

    def reduce(self, update: Update) -> None:
        window, ranks = self.window, self._ranks
        assert window is not None
        self._average(update.grads)
        update.gradients = collect(update.parameters, update.grads, self._parameters.model)
        update.in_place = self._accumulator.keep(update.grads)
        self._totals, self._agreement = WindowTotals(window, ranks, update), None
        if ranks.size > 1:
            self._agreement = Agreement(
                update, self._engine, window.scale, self._parameters.optimizers, ranks
            )

    def unscale(self, update: Update, backend: ArrayBackend) -> Unscale | None:
        return self._accumulator.unscale(self._totals.factor(backend), backend)

    def check_answers(self) -> None:
        """All ranks have the same answers, so all raise or none does."""
        sums = self._totals.fetched
        try:
            if 0 < sums.weighted_batches < sums.batches:
                raise ValueError(
                    "Some ranks gave weight= in this window and others did not, so it has no mean "
                    "and was dropped. Give weight= on all ranks, or on none."
                )
            if self._agreement is not None and not sums.failed:
                self._agreement.check()
        except (ValueError, RuntimeError):
            self.discard(None)
            raise
        self._ranks.ddp.after_reducing(failed=bool(sums.failed))
        if self._agreement is not None and not self._warned and self._agreement.weights_differ():
            self._warned = True
            warn(
                "The ranks have different weights, so they average the gradients of different "
                "models. Load a checkpoint on every rank, and change the weights alike on all."
            )

    def report(self, update: Update, outcome: Outcome) -> Report:
        sums = self._totals.fetched
        self.usual_weight = sums.weight / sums.batches if sums.weight else self.usual_weight
        record, update.drops = self._totals.record(outcome), int(sums.dropped)
        if self.window is not None and self.window.shares is not None:
            self.window.shares.review(record)
        return report_of(record)

    def deliver(self) -> None:
        self._accumulator.deliver()

    def discard(
        self, message: str | None = "An update failed, so its {} micro-batches were dropped."
    ) -> None:
        dropped, self.window = self.window, None
        self._accumulator.clear()
        # Batches that the gate holds are not lost: they are run again, or stay the loader's next.
        if dropped and message and (dropped.shares is None or dropped.decided):
            self._log.warn("dropped", message.format(len(dropped.weights)))
