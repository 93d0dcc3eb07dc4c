"""What follows a skipped update: counting it, warning of it, and giving up."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradgate._core.errors import NonFiniteGradientError, TooManySkipsError, listing
from gradgate._core.explanation import OF_THE_WEIGHTS
from gradgate._core.report import Report
from gradgate._core.schema import INTEGER

_logger = logging.getLogger("gradgate")

_SECONDS_BETWEEN_WARNINGS = 60.0

_TOLERATED_LOSS, _LEAST_PATIENCE = 0.8, 100
"""Losing more than this share of the batches runs up a debt, and losing less pays it off. A skip
adds 1. The run ends once the debt is above ``max_consecutive_skips``, and above this patience."""

STATE_SCHEMA = {"total": INTEGER, "in_a_row": INTEGER}
"""What ``SkipPolicy.state`` returns."""


class RateLimitedLog:
    """Warnings to the ``gradgate`` logger, at most one a minute of each kind.

    Each kind has a clock of its own, so that routine overflows cannot hide a NaN batch.
    """

    def __init__(self) -> None:
        self._warned_at: dict[str, float] = {}
        self._suppressed: Counter[str] = Counter()

    def warn(self, kind: str, message: str, always: bool = False) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(kind, -math.inf) < _SECONDS_BETWEEN_WARNINGS and not always:
            self._suppressed[kind] += 1
            return
        self._warned_at[kind] = now
        if suppressed := self._suppressed.pop(kind, 0):
            message += f" This happened {suppressed} more times since the last warning."
        _logger.warning(message)


class SkipPolicy:
    """Counts the skips, calls ``on_skip``, and raises where the run should not go on."""

    def __init__(
        self,
        on_nonfinite: str,
        max_consecutive_skips: int | None,
        on_skip: Callable[[Report], object] | None,
    ) -> None:
        self._on_nonfinite, self.drops = on_nonfinite, on_nonfinite == "drop"
        self._max_in_a_row, self._on_skip = max_consecutive_skips, on_skip
        self.total = self._in_a_row = 0
        self._debt = 0.0
        self.log = RateLimitedLog()

    @property
    def shows_gradients(self) -> bool:
        """Whether a skip leaves the user a chance to look at its gradients."""
        return self._on_skip is not None or self._on_nonfinite == "raise"

    def ends_run(self, report: Report) -> bool:
        """Whether ``apply`` will raise for this skip."""
        if not report.skipped or report.recovered is not None:
            return False
        if self._on_nonfinite == "raise" and _cause(report)[0] == "nonfinite":
            return True
        return self.is_at_limit

    @property
    def is_at_limit(self) -> bool:
        """Whether one more skip is too many."""
        limit = self._max_in_a_row
        return limit is not None and (
            self._in_a_row >= limit or self._debt + 1 > max(limit, _LEAST_PATIENCE)
        )

    def apply(self, report: Report, cause: str | None = None, lost: float = 0.0) -> None:
        """Act on a decision. Every rank has the same one, so all raise or none does.

        ``cause`` is the wording of a skip's cause, where the report does not show it. ``lost``
        is the share of the window's micro-batches that were dropped.
        """
        record = report._record()
        if record.recovered is not None:
            self._count_recovery(report)
            return
        if self._debt or lost or record.skipped:
            excess = (1.0 if record.skipped else lost) - _TOLERATED_LOSS
            self._debt = max(0.0, round(self._debt + excess / (1 - _TOLERATED_LOSS), 9))
        if record.tensor_norms and not (
            record.skipped
            or record.nonfinite_batches
            or lost
            or record.dropped
            or record.explanation
        ):
            self._in_a_row = 0
            return
        explanation = report.explanation  # explanations have a limit of their own
        if report.dropped:
            dropped = f"Step {report.step} dropped micro-batch {listing(report.dropped)}"
            if explanation is None or (report.skipped and report.reason != "spike"):
                self.log.warn("drop", f"{dropped}, whose loss or gradients were not finite.")
            else:
                self.log.warn("drop", f"{dropped}. {explanation}", always=True)
                explanation = None
        elif explanation is not None and lost and not report.skipped:
            message = f"Step {report.step} dropped a micro-batch on another rank. {explanation}"
            self.log.warn("drop", message, always=True)
        if not report.skipped:
            self._in_a_row = 0
            if set(report.nonfinite_batches) - set(report.dropped):
                message = f"Step {report.step} had finite gradients{_losses(report)}."
                self.log.warn("loss", message if report.dropped else message + _explained(report))
            if not report.tensor_norms:
                self.log.warn(
                    "idle",
                    f"Step {report.step} had no gradient at all. Remove zero_grad() from the loop, "
                    "and give the optimizer the parameters that the loss is computed from.",
                )
            self._check_debt(report)
            return
        self.total += 1
        self._in_a_row += 1
        if self._on_skip is not None:
            self._on_skip(report)
        kind, why = _cause(report) if cause is None else (cause, cause)
        if self._on_nonfinite == "raise" and kind == "nonfinite":
            raise nonfinite_error(report)
        if self._max_in_a_row is not None and self._in_a_row > self._max_in_a_row:
            raise TooManySkipsError(
                f"{self._in_a_row} updates in a row were skipped, the last because {why}."
                + _remedy(report, "raise max_consecutive_skips")
            )
        self._check_debt(report)
        if explanation is None:
            self.log.warn(kind, f"Step {report.step} was skipped because {why}.")
        else:
            self.log.warn(kind, f"Step {report.step} was skipped. {explanation}", always=True)

    def state(self) -> dict[str, Any]:
        debt = {} if self._debt == self._in_a_row else {"debt": self._debt}
        return {"total": self.total, "in_a_row": self._in_a_row, **debt}

    def load(self, state: Mapping[str, Any]) -> None:
        self.total, self._in_a_row = state["total"], state["in_a_row"]
        self._debt = float(state.get("debt", self._in_a_row))

    def _count_recovery(self, report: Report) -> None:
        self.total, self._in_a_row, self._debt = self.total + 1, 0, 0.0
        if self._on_skip is not None:
            self._on_skip(report)

    def _check_debt(self, report: Report) -> None:
        if self._max_in_a_row is not None and self._debt > max(self._max_in_a_row, _LEAST_PATIENCE):
            raise TooManySkipsError(
                f"By step {report.step} the run has skipped or dropped more than "
                f"{_TOLERATED_LOSS:.0%} of its batches for over {self._debt - 1:.0f} updates, so "
                f"it learns next to nothing.{_remedy(report, 'pass max_consecutive_skips=None')}"
            )


def nonfinite_error(report: Report) -> NonFiniteGradientError:
    return NonFiniteGradientError(
        f"NaN or inf in the gradients of {nearest_the_loss(report.nonfinite)}, at step "
        f"{report.step}. They are left as found. To skip such updates and go on, pass "
        f'on_nonfinite="skip".{_explained(report)}'
    )


def nearest_the_loss(names: Sequence[str]) -> str:
    """A NaN flows from where it began to the input, so the model's last such tensor comes first."""
    return listing(names[::-1])


def is_overflow(report: Report) -> bool:
    """Whether a skip looks like one of those by which a scaler finds its scale."""
    scaled = report.reason == "nonfinite" and report.loss_scale is not None
    return scaled and report.loss is not None and math.isfinite(report.loss)


def _explained(report: Report) -> str:
    return "" if report.explanation is None else f" {report.explanation}"


def _remedy(report: Report, otherwise: str) -> str:
    if (found := report.explanation) is not None and found.cause in OF_THE_WEIGHTS:
        return f" {found}"
    return f" Look at the data, and at the weights for NaN; or {otherwise}.{_explained(report)}"


def _cause(report: Report) -> tuple[str, str]:
    """The kind of a skip, which tells a scaler's routine overflow apart, and its wording."""
    if report.reason == "empty":
        return "empty", "its window had no weight"
    if report.reason == "failed":
        return "failed", "a backward pass failed on some rank"
    if report.reason == "spike":
        return "spike", f"its norm of {report.norm:.4g} was a spike"
    if not report.weight and report.weight is not None:
        return "nonfinite", "all its micro-batches were dropped"
    where = f"the gradients of {nearest_the_loss(report.nonfinite)}"
    if is_overflow(report):
        return "overflow", f"{where} overflowed under a loss scale of {report.loss_scale:g}"
    return "nonfinite", f"{where} held NaN or inf{_losses(report)}"


def _losses(report: Report) -> str:
    if not report.nonfinite_batches:
        return ""
    return f", and the loss was not finite in micro-batch {listing(report.nonfinite_batches)}"
