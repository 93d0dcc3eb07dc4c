"""A window of micro-batches, as the pipeline's source of gradients."""

from __future__ import annotations

from typing import Any

import torch

from gradgate._core.engine import Outcome
from gradgate._core.report import Report, report_of
from gradgate._core.skips import RateLimitedLog
from gradgate._core.windows import WindowPolicy
from gradgate.torch._gradients.collect import collect
from gradgate.torch._update.accumulate import GradientAccumulator
from gradgate.torch._update.loss_scale import LossScale
from gradgate.torch._update.parameters import ParameterSet
from gradgate.torch._update.reduce import DataParallel
from gradgate.torch._update.source import GradientSource
from gradgate.torch._update.totals import WindowTotals
from gradgate.torch._update.update import Update
from gradgate.torch._update.window import Window


class WindowSource(GradientSource):
    """Runs each backward pass with its share of the window, and later works out the true mean."""

    def __init__(
        self,
        parameters: ParameterSet,
        accumulator: GradientAccumulator,
        ranks: DataParallel,
        scale: LossScale,
        log: RateLimitedLog,
    ) -> None:
        self._parameters, self._accumulator, self._ranks = parameters, accumulator, ranks
        self._scale, self._log = scale, log
        self.window: Window | None = None
        self.usual_weight: float | None = None
        """The last window's mean weight, from which the next window's total is guessed."""

    def open(self, policy: WindowPolicy, left: int | None, weighted: bool) -> Window:
        """Start a window, or start it again. It becomes ``window`` with its first micro-batch."""
        self.window = None
        self._accumulator.start()
        # Ranks must all expect the same, and their loaders need not be of one length.
        expected = (
            policy.length if self._ranks.groups else min(policy.length, left or policy.length)
        )
        return Window(policy, expected, weighted, self._scale.current())

    def add(
        self, window: Window, loss: torch.Tensor, weight: float, options: Any, last: bool
    ) -> None:
        if self.usual_weight is None and self._ranks.groups:
            self.usual_weight = self._ranks.agree_on_weight(weight)
        try:
            if weight > 0:
                shared = bool(self._ranks.groups)
                self._accumulator.scale(window.settle_divisor(weight, self.usual_weight, shared))
                loss.backward(window.seed(loss, weight), **options)
            else:
                self._ranks.backward_with_zeros(loss, self._parameters.tensors, options)
            self._accumulator.absorb()
        except BaseException:
            # Some gradients have this batch in them and some do not, and nothing says which.
            self.discard("A backward pass failed, so {} earlier micro-batches were dropped.")
            raise
        self._ranks.note_backward()
        window.add(loss, weight, last)
        self.window = window
        if not window.due:
            self._accumulator.separate_new_gradients()

    def prepare_flush(self, policy: WindowPolicy) -> bool:
        """Whether any rank has a window. If so, a rank without one gets an empty one."""
        anywhere, agreed = self._ranks.any_has_window(self.window is not None)
        self.usual_weight = self.usual_weight or agreed
        if anywhere:
            self.window = self.window or self.open(policy, None, weighted=False)
            self.window.due = self.window.awaits_step = True  # so that step() can try it again
        return anywhere

    def average_now(self) -> None:
        """Give every replica the mean of their open sums, which leads to the same update."""
        with torch.no_grad():
            sums = self._accumulator.sums()
            self._ranks.average(self._parameters.tensors, sums, self._accumulator.summing_dtype)
            self._accumulator.keep(sums)

    def accumulate(self) -> Update:
        self._parameters.refresh()
        return Update(self._parameters.names, self._parameters.tensors, self._accumulator.sums())

    def reduce(self, update: Update) -> None:
        assert self.window is not None
        parameters, accumulator = update.parameters, self._accumulator
        self._ranks.average(parameters, update.grads, accumulator.summing_dtype)
        accumulator.keep(update.grads)
        update.gradients = collect(parameters, update.grads, self._parameters.model)
        update.in_place = accumulator.keep(update.grads)
        self._totals = WindowTotals(self.window, self._ranks)
        update.unscale = accumulator.unscale(self._totals.factor, update.gradients.kernels.backend)

    def report(self, update: Update, outcome: Outcome) -> Report:
        record = self._totals.fetch_record(outcome)  # the one wait for the device
        if self._totals.mixed:
            self.discard(None)
            raise ValueError(
                "Some ranks gave weight= in this window and others did not, so it has no mean and "
                "was dropped. Give weight= on all ranks, or on none."
            )
        self.usual_weight = self._totals.mean_weight or self.usual_weight
        return report_of(record)

    def deliver(self) -> None:
        self._accumulator.deliver()

    def discard(
        self, message: str | None = "An update failed, so its {} micro-batches were dropped."
    ) -> None:
        dropped, self.window = self.window, None
        self._accumulator.clear()
        if dropped is not None and message is not None:
            self._log.warn("dropped", message.format(len(dropped.weights)))
