"""``explain=True``: keeping a window's passes, and running them again after a skip or a drop."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from gradgate._core.explanation import Explanation
from gradgate._core.report import Report
from gradgate._core.skips import RateLimitedLog, is_overflow
from gradgate.torch._diagnosis import wording
from gradgate.torch._diagnosis.explain import refuse_flat_shards
from gradgate.torch._diagnosis.investigation import Investigation
from gradgate.torch._diagnosis.lockstep import OutOfStep, Team
from gradgate.torch._diagnosis.rerun import Pass, Rerunner
from gradgate.torch._diagnosis.spikes import explain_spike
from gradgate.torch._diagnosis.trials import Trials
from gradgate.torch._diagnosis.weights import WeightExaminer
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._gate.losses import loss_value
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._hosts.base import Host
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._passes.snapshot import Snapshot, Snapshots

# The limit counts steps and not seconds, so that all ranks come to the same decision.
MAX_BURST, REFILL_STEPS = 5, 100
"""So many steps in a row are explained, and after that one in every ``REFILL_STEPS``."""
_OVERFLOW_COST = 0.1
"""A scaler's overflow is run once more, unscaled, since a NaN in backward looks just the same."""


class Explainer:
    """Explains before the step, while the weights are those that the batches met."""

    def __init__(
        self,
        parameters: ParameterSet,
        ranks: Ranks,
        host: Host,
        snapshots: Snapshots,
        log: RateLimitedLog,
    ) -> None:
        refuse_flat_shards(ranks.model)
        self._parameters, self._ranks, self._log = parameters, ranks, log
        self._host, self._snapshots = host, snapshots
        self._snapshot: Snapshot | None = None
        self._passes: dict[int | None, list[Pass]] = {}
        self._allowance = float(MAX_BURST)
        self._is_repeatable = True
        self.restores_records = False
        """Whether the loss is known to depend on the lists and numbers that it refers to."""
        self.shares_are_weights = False
        """For a host that knows a window's total weight only at its end."""

    def start_window(self, snapshot: Snapshot, keep: Collection[int] = ()) -> None:
        """Also when a window starts again. It then keeps the passes of its dropped batches."""
        self._snapshot = snapshot
        self._passes = {k: each for k, each in self._passes.items() if k in keep or k is None}

    def before_pass(self, position: int, batch: Any, loss_of: Callable[[Any], Any]) -> Pass:
        """For a host that runs the forward pass itself. Give the result to ``after_pass``."""
        if position == 0 or self._snapshot is None:
            self.start_window(self._snapshots.take(loss_of))
        assert self._snapshot is not None
        self._snapshots.add_batch(self._snapshot, batch)
        random_state = RandomState(self._parameters.devices_with_generators())
        return Pass(position, batch, loss_of, random_state)

    def after_pass(self, one: Pass, loss: torch.Tensor, share: float) -> None:
        shares, losses = ({None: share}, [loss_value(loss)]) if share else ({}, [])
        self.keep(one._replace(shares=shares, losses=losses))

    def keep(self, one: Pass) -> None:
        if one.position is None:  # under FSDP, one with which to take part in the others' passes
            self._passes[None] = [one]
        else:
            self._passes.setdefault(one.position, []).append(one)

    def forget(self) -> None:
        self._snapshot, self._passes = None, {}

    def explain(
        self, report: Report, drops: int, weights: Callable[[], WeightExaminer], is_last: bool
    ) -> Explanation | None:
        """Call this for every update. It returns None for a healthy one, or over the limit.

        The one that ``is_last`` in the run is explained whatever the limit.
        """
        has_bad_loss = not math.isfinite(report.loss or 0.0)
        if has_bad_loss and report.reason == "empty":
            return wording.empty(wording.Culprit())
        is_bad = (
            drops
            or report.reason in ("nonfinite", "spike")
            or (has_bad_loss and not report.skipped)
        )
        explanation = None
        if is_bad and (self._allowance >= 1 or is_last) and self._is_repeatable:
            try:
                explanation = self._explain(report, bool(drops) or not report.skipped, weights())
            except OutOfStep:
                raise
            except Exception as error:
                self._warn(report, error)
            is_routine = explanation is None and is_overflow(report) and not drops
            self._allowance -= _OVERFLOW_COST if is_routine else 1
        self._allowance = min(self._allowance + 1 / REFILL_STEPS, MAX_BURST)
        return explanation

    def give_up(self) -> None:
        """For good, since each further pass would move a state that cannot be put back."""
        self._is_repeatable = False

    def _explain(
        self, report: Report, has_drops: bool, weights: WeightExaminer
    ) -> Explanation | None:
        """Where it ``has_drops``, or was applied all the same, a loss that is not finite counts."""
        ranks, snapshot = self._ranks, self._snapshot
        groups = [*ranks.groups, *ranks.model_groups]
        team = Team(groups, ranks.place[0], ranks.size, bool(ranks.model_groups), self._recover)
        passes = self._in_order(report)
        rerunner = Rerunner(
            ranks.model,
            self._parameters.tensors,
            passes,
            self._host.metric_holders(),
            bool(groups),
            has_drops,
        )
        with rerunner:
            if snapshot is not None:
                rerunner.go_back_to(snapshot, self.restores_records)
            investigation = Investigation(trials := Trials(rerunner, passes, team), weights)
            with self._host.silenced():
                explanation = _investigate(investigation, trials, report, has_drops)
        if not investigation.is_repeatable:
            self.give_up()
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
                self._ranks.after_failed_pass(sys.exc_info()[1] or RuntimeError())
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
    investigation: Investigation, trials: Trials, report: Report, has_drops: bool
) -> Explanation | None:
    if (has_drops or report.reason != "spike") and (found := investigation.nonfinite()):
        return found
    # A window that was resumed in its middle lacks its first passes, which may have the fault.
    passes = trials.passes
    starts = investigation.lockstep.together(lambda: passes[0].position if passes else None)
    if set(starts) - {None} != {0}:
        return None
    if report.reason == "spike" and not has_drops:
        return explain_spike(trials, report.norm)
    if is_overflow(report) and not has_drops:
        return None
    return investigation.no_repeat(min(report.dropped + report.nonfinite_batches, default=None))


def _times(shares: Mapping[Any, float] | None, factor: float) -> Mapping[Any, float] | None:
    return shares and {key: share * factor for key, share in shares.items()}
