"""``explain=True``: keeping a window's passes, and running them again after a skip or a drop."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gradgate._core.explanation import Explanation
from gradgate._core.report import Report
from gradgate._core.skips import RateLimitedLog, is_overflow
from gradgate.torch._diagnosis.explain import refuse_flat_shards
from gradgate.torch._diagnosis.investigation import Investigation
from gradgate.torch._diagnosis.lockstep import OutOfStep, Team
from gradgate.torch._diagnosis.rerun import Pass, Rerunner
from gradgate.torch._distributed.topology import Topology
from gradgate.torch._gate.update import Observer, Update
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._guards.buffers import BufferGuard
from gradgate.torch._passes.random_state import RandomState, devices_with_generators
from gradgate.torch._passes.rows import disposable

# The limit counts steps and not seconds, so that all ranks come to the same decision.
_IN_A_BURST, _STEPS_FOR_ONE = 5, 100
_PRICE_OF_AN_OVERFLOW = 0.1
"""A scaler's overflow is run once more, unscaled, since a NaN in backward looks just the same."""


class Explainer(Observer):
    """Explains before the step, while the weights are those that the batches met."""

    def __init__(
        self,
        parameters: ParameterSet,
        ranks: Topology,
        buffers: BufferGuard,
        log: RateLimitedLog,
    ) -> None:
        refuse_flat_shards(ranks.model)
        self._parameters, self._ranks, self._buffers, self._log = parameters, ranks, buffers, log
        self._passes: dict[int | None, list[Pass]] = {}
        self._allowance = float(_IN_A_BURST)
        self._seen: Update | None = None
        self.owners: Sequence[object] = ()
        """The host's objects in which a pass may keep records, as the modules may."""
        self.silenced: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Keeps the second run out of the host's logs."""
        self.shares_are_weights = False
        """For a host that knows a window's total weight only at its end."""

    def about_to_run(self, position: int | None, batch: Any, loss_of: Callable[[Any], Any]) -> Pass:
        """Just before a forward pass. Give the result to ``keep``, once its shares are known."""
        devices = devices_with_generators(self._parameters.tensors)
        return Pass(position, disposable(batch), loss_of, RandomState(devices))

    def keep(self, one: Pass) -> None:
        if one.position is None:  # under FSDP, one with which to take part in the others' passes
            self._passes[None] = [one]
        else:
            self._passes.setdefault(one.position, []).append(one)

    def forget(self, positions: Sequence[int] | None = None) -> None:
        """Those that are going to be run again, or else all."""
        for position in list(self._passes) if positions is None else positions:
            self._passes.pop(position, None)

    def before_step(self, update: Update) -> None:
        if update is self._seen:
            return
        self._seen, report = update, update.report
        if self._allowance < 1 or not (update.drops or report.reason in ("nonfinite", "spike")):
            return
        explanation = None
        try:
            explanation = update.record.explanation = self._explain(report, bool(update.drops))
        except OutOfStep:
            raise
        except Exception as error:
            self._warn(report, error)
        routine = explanation is None and is_overflow(report) and not update.drops
        self._allowance -= _PRICE_OF_AN_OVERFLOW if routine else 1

    def after_update(self, update: Update) -> None:
        self._allowance = min(self._allowance + 1 / _STEPS_FOR_ONE, _IN_A_BURST)
        self._passes, self._seen = {}, None

    def _explain(self, report: Report, has_drops: bool) -> Explanation | None:
        ranks = self._ranks
        groups = [*ranks.groups, *ranks.model_groups]
        team = Team(groups, ranks.place[0], ranks.size, bool(ranks.model_groups), self._recover)
        passes = self._in_order(report)
        rerunner = Rerunner(
            ranks.model, self._parameters.tensors, self.owners, bool(groups), has_drops
        )
        with rerunner, self.silenced():
            with rerunner.undo:
                self._buffers.restore_marked()
            investigation = Investigation(rerunner, passes, team)
            explanation = _investigate(investigation, passes, report, has_drops)
        if (error := investigation.lockstep.error) is not None:
            self._warn(report, error)
        return explanation

    def _in_order(self, report: Report) -> list[Pass]:
        """Under a scale below 1, a gradient may be finite only because of the scale."""
        factor = min(report.loss_scale or 1.0, 1.0) if report.reason != "spike" else 1.0
        if self.shares_are_weights and report.weight:
            factor *= self._ranks.size / report.weight
        positions = sorted(self._passes, key=lambda each: math.inf if each is None else each)
        passes = [one for position in positions for one in self._passes[position]]
        return [one._replace(shares=_times(one.shares, factor)) for one in passes]

    def _recover(self) -> None:
        if self._ranks.fsdp:
            try:
                self._ranks.fsdp.recover(self._ranks.groups)
            except RuntimeError as error:
                raise OutOfStep(
                    f"A pass failed while a step was being explained. {error}"
                ) from error

    def _warn(self, report: Report, error: Exception) -> None:
        self._log.warn(
            "explain",
            f"Step {report.step} could not be explained in full, as running it again raised "
            f"{type(error).__name__}: {error}",
        )


def _investigate(
    investigation: Investigation, passes: Sequence[Pass], report: Report, has_drops: bool
) -> Explanation | None:
    if (has_drops or report.reason != "spike") and (found := investigation.nonfinite()):
        return found
    # A window that was resumed in its middle lacks its first passes, which may have the fault.
    starts = investigation.lockstep.together(lambda: passes[0].position if passes else None)
    if set(starts) - {None} != {0}:
        return None
    if report.reason == "spike" and not has_drops:
        return investigation.spike(report.norm)
    if is_overflow(report) and not has_drops:
        return None
    return investigation.no_repeat(min(report.dropped + report.nonfinite_batches, default=None))


def _times(shares: Mapping[Any, float] | None, factor: float) -> Mapping[Any, float] | None:
    return shares and {key: share * factor for key, share in shares.items()}
