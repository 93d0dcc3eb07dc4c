"""A window of micro-batches, as the pipeline's source of gradients."""

from __future__ import annotations

from typing import Any

import torch

from gradgate._core.arrays import ArrayBackend
from gradgate._core.engine import Outcome, RuleEngine
from gradgate._core.pending import Unscale
from gradgate._core.report import Report, report_of
from gradgate._core.skips import RateLimitedLog
from gradgate._core.windows import WindowPolicy
from gradgate.torch._gradients.collect import collect
from gradgate.torch._update.accumulate import GradientAccumulator
from gradgate.torch._update.agreement import Agreement
from gradgate.torch._update.loss_scale import LossScale
from gradgate.torch._update.parameters import ParameterSet
from gradgate.torch._update.reduce import DataParallel
from gradgate.torch._update.source import GradientSource
from gradgate.torch._update.status import Phase, Status
from gradgate.torch._update.totals import WindowTotals
from gradgate.torch._update.update import Update
from gradgate.torch._update.window import Window, expected_batches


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
        self.window: Window | None = None
        self.usual_weight: float | None = None
        """The last window's mean weight, from which the next window's total is guessed."""

    # Filling the window.

    def open(self, policy: WindowPolicy, left: int | None, weighted: bool) -> Window:
        """Start a window, or start it again. It becomes ``window`` with its first micro-batch."""
        self.window = None
        self._accumulator.start()
        # Ranks that share a divisor must expect the same, and their loaders may differ in length.
        left = None if self._ranks.shares_divisor else left
        expected = expected_batches(policy, left, self._accumulator.has_float16)
        return Window(policy, expected, weighted, self._scale.current())

    def add(
        self, window: Window, loss: torch.Tensor, weight: float, options: Any, last: bool
    ) -> None:
        ranks = self._ranks
        reduces = self._settle_divisor(window, weight, last)
        try:
            if weight > 0:
                loss.backward(window.seed(loss, weight), **options)
            else:
                ranks.backward_with_zeros(loss, self._parameters.tensors, options)
            if reduces:
                ranks.ddp.check_finished()
            self._accumulator.absorb()
        except BaseException:
            self._fail(window, reduces, last)
            raise
        if ranks.groups:
            ranks.after_backward(reduces)
            window.pinned |= ranks.fsdp.holds_gradients
        window.add(loss, weight, last)
        self.window = window
        if not window.due:
            self._accumulator.separate_new_gradients()

    def _settle_divisor(self, window: Window, weight: float, last: bool) -> bool:
        """Fit the divisor to this weight, with the other ranks if the pass will communicate.

        Returns whether DDP is going to reduce in it.
        """
        ranks, usual = self._ranks, self.usual_weight
        divisor = window.divisor_for(weight, usual, self._accumulator.sums_in_float16)
        if window.pinned and window.divisor and ranks.shares_divisor:
            return False
        if ranks.shares_divisor and usual and not self._has_narrow_range(window):
            # float32 and bfloat16 have room for any swing, so no exchange is needed.
            divisor = window.divisor or window.expected * (usual if window.weighted else 1.0)
        elif ranks.shares_divisor or ranks.ddp.may_reduce:
            closes = last or window.policy.is_full([*window.weights, weight])
            status = self._exchange(window, Phase.CLOSE if closes else Phase.BATCH, divisor, True)
            window.agreed = closes and not status.in_batch
            return not status.will_not_reduce
        self._use_divisor(window, divisor)
        return False

    def _has_narrow_range(self, window: Window) -> bool:
        return window.scale is not None or self._accumulator.has_float16

    def _use_divisor(self, window: Window, divisor: float) -> None:
        if window.divisor and divisor != window.divisor:
            self._accumulator.scale(window.divisor / divisor)
        window.divisor = divisor

    def _exchange(
        self, window: Window | None, phase: Phase, divisor: float, before_backward: bool
    ) -> Status:
        """The greatest divisor is safe from overflow on every rank, so all take that."""
        count = len(self._parameters.tensors)
        status = self._ranks.agree(phase, count, window is not None, divisor, before_backward)
        if window is not None:
            self._use_divisor(window, status.divisor)
        return status

    def _fail(self, window: Window, reduces: bool, last: bool) -> None:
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
        window.add(None, 0.0, last)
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
            status = Status(in_batch=True)
            while status.in_batch:
                status = self._exchange(window, phase, window.divisor if window else 0.0, False)
            if window is None and status.has_window:
                window = self.open(policy, None, weighted=False)
            all_flush = not status.closing
        if window is not None:
            window.due = window.awaits_step = window.agreed = True
            self.window, window.all_flush = window, all_flush
        return window is not None

    def average_now(self) -> None:
        """Give every replica the mean of their open sums, which leads to the same update."""
        assert self.window is not None
        self._exchange(self.window, Phase.BATCH, self.window.divisor, False)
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
                update, self._engine, window.scale, ranks.groups, ranks.device
            )

    def unscale(self, update: Update, backend: ArrayBackend) -> Unscale:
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
        self._ranks.after_window(failed=bool(sums.failed))

    def report(self, update: Update, outcome: Outcome) -> Report:
        sums = self._totals.fetched
        self.usual_weight = sums.weight / sums.batches if sums.weight else self.usual_weight
        return report_of(self._totals.record(outcome))

    def deliver(self) -> None:
        self._accumulator.deliver()

    def discard(
        self, message: str | None = "An update failed, so its {} micro-batches were dropped."
    ) -> None:
        dropped, self.window = self.window, None
        self._accumulator.clear()
        if dropped is not None and message is not None:
            self._log.warn("dropped", message.format(len(dropped.weights)))
