"""``recover=``: deciding that the weights have gone bad, and going back to earlier ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gradgate._core.engine import RuleEngine
from gradgate._core.errors import TooManySkipsError
from gradgate._core.explanation import OF_THE_WEIGHTS
from gradgate._core.loss_course import LossCourse
from gradgate._core.record import Record
from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.schema import INTEGER, NUMBER
from gradgate._core.skips import RateLimitedLog
from gradgate.torch._diagnosis.history import RunHistory
from gradgate.torch._diagnosis.weights import Weights
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._distributed.status import gather
from gradgate.torch._gate.earlier_weights import EarlierWeights
from gradgate.torch._gate.rates import rates_of
from gradgate.torch._gate.rise import RiseJudge, slope_along
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gradients.parameters import ParameterSet

SCHEMA = {
    "count": INTEGER,
    "tries": INTEGER,
    "lr_factor": NUMBER,
    "loss": [NUMBER],
    "rises": [INTEGER],
}
"""``loss`` has the arguments of ``LossCourse``, if any, and ``rises`` those of ``RiseJudge``."""

_EVERY, _SNAPSHOTS_IN_A_RUN = 25, 100
_GOOD_WINDOW = 3
"""A window that does not fail makes up for so many that do."""
_PATIENCE, _PATIENCE_AFTER_SIGNS = 20, 3
"""In failing windows. The signs are a loss that has risen, or weights that have grown."""


class Recovery:
    """All ranks have the same losses, and agree on anything else, so they decide alike.

    Without ``options`` it only keeps the count and the factor of a run that it has resumed.
    """

    count: int
    lr_factor: float
    _tries: int
    """The recoveries since a snapshot was last trusted."""
    _updates: int
    """Since the last snapshot."""
    _failing: float
    """The windows that have failed, less what the good ones make up for."""
    _has_newer: bool

    def __init__(
        self,
        options: Recover | None,
        parameters: ParameterSet,
        engine: RuleEngine,
        ranks: Ranks,
        history: RunHistory,
    ) -> None:
        if options and ranks.fsdp.moves_gradients:
            raise ValueError(
                "recover= cannot be used under FullyShardedDataParallel, which keeps moving its "
                "parameters' memory. Use fully_shard."
            )
        self.is_on, self._options = options is not None, options or Recover()
        self._parameters, self._engine, self._history = parameters, engine, history
        self._groups = [*ranks.groups, *ranks.model_groups]
        self._trusted, self._newer = (
            EarlierWeights(parameters, engine, self._options.also) for _ in range(2)
        )
        self.load({})
        self._reserve()

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "count": self.count,
            "tries": self._tries,
            "lr_factor": self.lr_factor,
        }
        course = self._history.course
        state["loss"] = [] if math.isnan(course.first) else [course.first, course.size]
        state["rises"] = [self._judge.healthy_rises, self._judge.distrust]
        return {"recovery": state} if self.count or self.is_on else {}

    def load(self, state: Mapping[str, Any]) -> None:
        """The weights that the next window meets become the first snapshot."""
        saved = state.get("recovery") or {"count": 0, "tries": 0, "lr_factor": 1.0}
        self.count, self._tries, self.lr_factor = saved["count"], saved["tries"], saved["lr_factor"]
        self._history.start_afresh()
        self._history.course = LossCourse(*saved.get("loss", ())[:2])
        self._has_trusted = self._has_stepped = self._gives_up = False
        self._judge = RiseJudge(*saved.get("rises", ())[:2])
        self._start_afresh()

    def before_window(self, rules: tuple[Any, ...] | None = None) -> None:
        """``rules`` is the engine's snapshot, where it has decided on the window already."""
        if self.is_on and not self._has_trusted:
            rules = rules or self._engine.snapshot()
            self._trusted.take(rules[0], rules, None)
            self._has_trusted = True

    def why_go_back(
        self, record: Record, sums: Sums, weights: Weights, ends_run: bool
    ) -> str | None:
        """For each window that is decided. A collective, where anything is amiss."""
        failed = 1.0 if _has_failed(record) else sums.lost
        self._failing = max(self._failing + failed - (1 - failed) * _GOOD_WINDOW, 0.0)
        if failed and self._failing and (why := self._why_failing(sums, weights, ends_run)):
            return why
        return self._why_risen(record, sums) if math.isfinite(record.norm) else None

    def go_back(self, record: Record, why: str, weights: Weights) -> float | None:
        """Turn the update into a skip. Returns the loss scale that those weights had, if known."""
        options, trusted, history = self._options, self._trusted, self._history
        if (found := record.explanation) is None or found.cause not in OF_THE_WEIGHTS:
            found = weights.explain_recovery(why)
        trusted.restore()
        history.go_back_to(trusted.step)
        self._start_afresh()
        record.skipped, record.reason, record.recovered = True, "diverged", trusted.step
        record.clipped, record.norm_after, record.explanation = False, record.norm, found
        self._gives_up = self._tries >= options.tries
        if not self._gives_up:
            self.count, self._tries = self.count + 1, self._tries + 1
            self.lr_factor *= options.lr_factor
        return trusted.loss_scale

    def announce(self, report: Report, log: RateLimitedLog) -> None:
        """Once the update that has gone back is on record."""
        if self._gives_up:
            raise TooManySkipsError(
                f"The run went back to the weights of step {report.recovered} {self._tries} times, "
                f"at last with {self.lr_factor:.3g} times the learning rate, and failed each time. "
                f"The model has those weights again. {report.explanation}"
            )
        message = (
            f"Step {report.step} went back to the weights of step {report.recovered}, and the "
            f"learning rate is now multiplied by {self.lr_factor:.3g}. {report.explanation}"
        )
        log.warn("recovery", message, always=True)

    def after_update(self, record: Record) -> None:
        """After one that was applied, and after ``on_update``, in which an EMA has moved."""
        if not self._has_stepped:  # the optimizers have now made their state
            self._has_stepped = True
            self._reserve()
        self._updates += 1
        every = self._options.every or max(_EVERY, record.step // _SNAPSHOTS_IN_A_RUN)
        if self._updates < every or self._failing or not self._history.course.is_calm:
            return
        if self._has_newer:
            self._trusted, self._newer, self._tries = self._newer, self._trusted, 0
        self._has_newer = False  # in case taking it fails
        self._newer.take(self._engine.step, self._engine.snapshot(), record.loss_scale)
        self._has_newer, self._updates = True, 0

    def _start_afresh(self) -> None:
        self._has_newer, self._updates, self._failing = False, 0, 0.0

    def _reserve(self) -> None:
        for each in (self._trusted, self._newer) if self.is_on else ():
            each.reserve()

    def _why_failing(self, sums: Sums, weights: Weights, ends_run: bool) -> str | None:
        condition = weights.examine(start=max(self._trusted.step, 1))
        has_signs = condition.grown or not self._history.course.is_calm
        is_due = ends_run or self._failing >= (_PATIENCE_AFTER_SIGNS if has_signs else _PATIENCE)
        ours = [
            bool(condition.broken),
            bool(condition.born_broken),
            is_due,
            sums.batches_hold_nan(),
        ]
        is_broken, is_hopeless, is_due, is_the_data = gather(ours, self._groups).any(0)
        if is_the_data:
            self._failing = 0.0
        goes_back = (is_broken or (is_due and not is_the_data)) and not is_hopeless
        return "The windows keep failing with NaN or inf." if goes_back else None

    def _why_risen(self, record: Record, sums: Sums) -> str | None:
        course, judge = self._history.course, self._judge
        rate = max(rates_of(self._parameters.optimizers), default=0.0)
        judge.note(course, rate)
        if course.is_calm or record.loss is None or not math.isfinite(record.loss):
            return None
        if judge.believes(course):
            slope = slope_along(self._trusted.distances(), sums, record.norm, self._groups)
            judge.add_slope(course, slope)
        if not course.stays_up:
            return None
        is_restart = gather([judge.is_restarting], self._groups).any()
        if judge.convicts(course, is_restart):
            return "The loss has risen and stays up."
        self._history.course = course.anew(accepts=True)
        return None


def _has_failed(record: Record) -> bool:
    """A scaler's overflow is routine, until the scale has fallen below 1."""
    has_loss = record.loss is not None and math.isfinite(record.loss)
    is_routine = has_loss and record.loss_scale is not None and record.loss_scale >= 1
    return record.reason == "nonfinite" and not is_routine
