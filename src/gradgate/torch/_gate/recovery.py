"""``recover=``: deciding that the weights have gone bad, and going back to earlier ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn.parameter import is_lazy

from gradgate._core.engine import RuleEngine
from gradgate._core.errors import TooManySkipsError
from gradgate._core.explanation import OF_THE_WEIGHTS
from gradgate._core.loss_course import LossCourse
from gradgate._core.record import Record
from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.schema import INTEGER, NUMBER
from gradgate._core.skips import RateLimitedLog
from gradgate.torch._diagnosis.history import Condition, RunHistory
from gradgate.torch._diagnosis.weights import WeightExaminer
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._distributed.status import gather
from gradgate.torch._gate.earlier_weights import EarlierWeights
from gradgate.torch._gate.rates import rates_of, require_rates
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
_PATIENCE, _PATIENCE_AFTER_SIGNS, _PATIENCE_IF_SCATTERED = 20, 3, 10
"""In failing windows. The signs are a loss that has risen, or weights that have grown."""


class _Failures:
    """Two counts of the windows that have failed, less what the good ones make up for."""

    def __init__(self) -> None:
        self.dense = 0.0
        """It grows where more than three windows in four fail."""
        self.scattered = 0.0
        """It grows where more than one in five does, as when logits come near to overflowing."""

    def add(self, share: float) -> None:
        self.dense = max(self.dense + share - 3 * (1 - share), 0.0)
        self.scattered = max(self.scattered + share - (1 - share) / 4, 0.0)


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
    _failures: _Failures
    _has_newer: bool
    _is_broken: bool
    """Whether the weights were found to hold NaN when a snapshot was due."""
    _factor_before: float | None
    """The factor before the last recoveries, until a window has passed after them."""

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
        if options and options.lr_factor != 1:
            require_rates(parameters.optimizers)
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
        self._factor_before, self._has_failed_since = None, False
        self._judge = RiseJudge(*saved.get("rises", ())[:2])
        self._start_afresh()

    def before_window(self, rules: tuple[Any, ...] | None = None) -> None:
        """``rules`` is the engine's snapshot, where it has decided on the window already."""
        if self.is_on and not self._has_trusted:
            if rules is None and any(map(is_lazy, self._parameters.tensors)):
                return
            rules = rules or self._engine.snapshot()
            self._trusted.take(rules[0], rules, None, self._history.course)
            self._has_trusted = True

    def why_go_back(
        self, record: Record, sums: Sums, weights: WeightExaminer, ends_run: bool
    ) -> str | None:
        """For each window that is decided. A collective, where anything is amiss."""
        failed = 1.0 if _has_failed(record) else sums.lost
        self._failures.add(failed)
        if self._factor_before is not None:
            self._note_outcome(has_failed=failed == 1)
        if self._is_broken:
            return "The weights hold NaN or inf."
        if failed and self._failures.scattered and self._keeps_failing(sums, weights, ends_run):
            return "The windows keep failing with NaN or inf."
        self._has_newer &= self._failures.scattered < _PATIENCE_AFTER_SIGNS
        return self._why_risen(record, sums) if math.isfinite(record.norm) else None

    def go_back(self, record: Record, why: str, weights: WeightExaminer) -> float | None:
        """Turn the update into a skip. Returns the loss scale that those weights had, if known."""
        options, trusted, history = self._options, self._trusted, self._history
        if (found := record.explanation) is None or found.cause not in OF_THE_WEIGHTS:
            found = weights.explain_recovery(why)
        trusted.restore()
        history.go_back_to(trusted.step, trusted.course)
        self._judge.note_recovery()
        self._start_afresh()
        record.skipped, record.reason, record.recovered = True, "diverged", trusted.step
        record.clipped, record.norm_after, record.explanation = False, record.norm, found
        self._gives_up = self._tries >= options.tries
        if not self._gives_up:
            self.count, self._tries = self.count + 1, self._tries + 1
            self._factor_before = self._factor_before or self.lr_factor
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

    def after_update(self, record: Record, weights: Callable[[], WeightExaminer]) -> None:
        """After one that was applied, and after ``on_update``, in which an EMA has moved."""
        if not self._has_stepped:  # the optimizers have now made their state
            self._has_stepped = True
            self._reserve()
        self._updates += 1
        every = self._options.every or max(_EVERY, record.step // _SNAPSHOTS_IN_A_RUN)
        if (
            self._updates < every
            or self._failures.scattered > 1
            or not self._history.course.is_calm
        ):
            return
        # A NaN does not show in the loss while it is in a row or an expert that no batch uses.
        self._is_broken = bool(gather([weights().examine().has_broken], self._groups).any())
        if self._is_broken:
            return
        if self._has_newer:
            self._trusted, self._newer, self._tries = self._newer, self._trusted, 0
            self._judge.note_trust()
        self._has_newer = False  # in case taking it fails
        self._newer.take(
            self._engine.step, self._engine.snapshot(), record.loss_scale, self._history.course
        )
        self._has_newer, self._updates = True, 0

    def _start_afresh(self) -> None:
        self._has_newer = self._is_broken = False
        self._updates, self._failures = 0, _Failures()

    def _note_outcome(self, has_failed: bool) -> None:
        """Windows that fail with the trusted weights too, and then pass, were bad data."""
        if has_failed:
            self._has_failed_since = True
            return
        if self._has_failed_since and self._factor_before is not None:
            self.lr_factor = self._factor_before
        self._factor_before, self._has_failed_since = None, False

    def _reserve(self) -> None:
        for each in (self._trusted, self._newer) if self.is_on else ():
            each.reserve()

    def _keeps_failing(self, sums: Sums, weights: WeightExaminer, ends_run: bool) -> bool:
        condition, failures = weights.examine(start=self._trusted.step), self._failures
        has_signs = _has_grown(condition) or not self._history.course.is_calm
        is_due = ends_run or failures.dense >= (_PATIENCE_AFTER_SIGNS if has_signs else _PATIENCE)
        if failures.scattered >= _PATIENCE_IF_SCATTERED:
            is_due |= _has_grown(weights.examine())
        is_hopeless = bool(condition.born_broken) and not self._has_stepped
        ours = [condition.has_broken, is_hopeless, is_due, sums.batches_hold_nan()]
        is_broken, is_hopeless, is_due, is_the_data = gather(ours, self._groups).any(0)
        if is_the_data:
            self._failures = _Failures()
        return bool((is_broken or (is_due and not is_the_data)) and not is_hopeless)

    def _why_risen(self, record: Record, sums: Sums) -> str | None:
        course, judge = self._history.course, self._judge
        rate = max(rates_of(self._parameters.optimizers), default=0.0)
        is_edited = self._history.has_stepped and not self._history.step_wrote_last(sums.parameters)
        judge.note(record.step, course, rate, is_edited)
        if course.is_calm or record.loss is None or not math.isfinite(record.loss):
            return None
        if judge.believes(course):
            slope = slope_along(self._trusted.distances(), sums, record.norm, self._groups)
            judge.add_slope(course, slope)
        if not course.stays_up:
            return None
        if not gather([judge.is_excused(course)], self._groups).any() and judge.convicts(course):
            return "The loss has risen and stays up."
        self._history.course = course.anew()
        return None


def _has_grown(condition: Condition) -> bool:
    """A tensor that starts at 0 grows manifold in good health."""
    return any(each.before for each in condition.grown)


def _has_failed(record: Record) -> bool:
    """A scaler's overflow is routine, until the scale has fallen below 1."""
    has_loss = record.loss is not None and math.isfinite(record.loss)
    is_routine = has_loss and record.loss_scale is not None and record.loss_scale >= 1
    return record.reason == "nonfinite" and not is_routine
