"""What follows a skipped update: counting it, saying so, and giving up."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from gradgate._core import checks
from gradgate._core.engine import nonfinite_error
from gradgate._core.errors import TooManySkipsError, listing
from gradgate._core.report import Report

_logger = logging.getLogger("gradgate")

_SECONDS_BETWEEN_WARNINGS = 60.0


class SkipPolicy:
    def __init__(
        self, on_nonfinite: str, most: int | None, on_skip: Callable[[Report], object] | None
    ) -> None:
        self._raises = checks.choice("on_nonfinite", on_nonfinite, "skip", "raise") == "raise"
        self._most = None if most is None else checks.integer("max_consecutive_skips", most, 0)
        if on_skip is not None and not callable(on_skip):
            raise TypeError(f"on_skip must be a function of the report, not {on_skip!r}.")
        self._on_skip = on_skip
        self.total = self._in_a_row = 0
        self._warned_at: dict[str, float] = {}
        self._unsaid: Counter[str] = Counter()

    def note(self, report: Report) -> None:
        """Take note of a decision. Every rank has the same one, so all raise or none does."""
        if not report.skipped:
            self._in_a_row = 0
            if report.nonfinite_batches:
                self._warn("loss", f"Step {report.step} had finite gradients{_losses(report)}.")
            if not report.tensor_norms:
                self._warn(
                    "idle",
                    f"Step {report.step} had no gradient at all. Remove zero_grad() from the loop, "
                    "and give the optimizer the parameters that the loss is computed from.",
                )
            return
        self.total += 1
        self._in_a_row += 1
        if self._on_skip is not None:
            self._on_skip(report)
        kind, why = _cause(report)
        if self._raises and kind == "nonfinite":
            raise nonfinite_error(report)
        if self._most is not None and self._in_a_row > self._most:
            raise TooManySkipsError(
                f"{self._in_a_row} updates in a row were skipped, the last because {why}. Look at "
                "the data, and at the weights for NaN; or raise max_consecutive_skips."
            )
        self._warn(kind, f"Step {report.step} was skipped because {why}.")

    def note_dropped(self, batches: int) -> None:
        self._warn(
            "dropped",
            f"A backward pass failed, so {batches} earlier micro-batches were dropped.",
        )

    def _warn(self, kind: str, message: str) -> None:
        """Each kind has a clock of its own, so that routine overflows cannot hide a NaN batch."""
        now = time.monotonic()
        if now - self._warned_at.get(kind, -math.inf) < _SECONDS_BETWEEN_WARNINGS:
            self._unsaid[kind] += 1
            return
        self._warned_at[kind] = now
        unsaid = self._unsaid.pop(kind, 0)
        _logger.warning(
            message + f" So it went {unsaid} more times since the last warning." * (unsaid > 0)
        )

    def state(self) -> dict[str, Any]:
        return {"total": self.total, "in_a_row": self._in_a_row}

    def load(self, state: Mapping[str, Any]) -> None:
        self.total, self._in_a_row = state["total"], state["in_a_row"]


def _cause(report: Report) -> tuple[str, str]:
    if report.reason == "empty":
        return "empty", "its window had no weight"
    if report.reason == "spike":
        return "spike", f"its norm of {report.norm:.4g} was a spike"
    where = f"the gradients of {listing(report.nonfinite)}"
    if report.loss_scale is not None and math.isfinite(report.loss or 0.0):
        return "overflow", f"{where} overflowed under a loss scale of {report.loss_scale:g}"
    return "nonfinite", f"{where} held NaN or inf{_losses(report)}"


def _losses(report: Report) -> str:
    if not report.nonfinite_batches:
        return ""
    return f", and the loss was not finite in micro-batch {listing(report.nonfinite_batches)}"
