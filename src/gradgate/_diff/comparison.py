"""Whether two runs train alike, and if not, the first thing that differs.

Only the weights, gradients, rates and steps can make runs differ. Rows and random states just name
the cause, so a fingerprint that a refactoring has changed raises no alarm.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from gradgate._diff import wording
from gradgate._diff.floors import (
    APART,
    FLOAT32_FLOOR,
    Gap,
    are_equal,
    gap_between,
    gradient_floors,
    is_trained,
    least_floor,
    step_gap,
)
from gradgate._diff.lining_up import lined_up, other_rows
from gradgate._diff.runs import ROUNDING, RecordedUpdate, Run, coarsest
from gradgate._diff.sketches import Floats, coarse, norms, whole

_SAME_RATE = 1e-6
_MANY, _SHORT_STEP = 100, 0.6
"""A step is lost to rounding if 100 weights should have moved, and it has under 60% of its size."""
_LEAP = 0.1
"""Runs that have agreed to float32's precision do not part by this much through rounding."""


@dataclass
class Judgement:
    verdict: str
    message: str
    update: int | None = None
    cause: str | None = None
    factor: float | None = None
    tensors: list[str] = field(default_factory=list)
    may_be_noise: bool = False
    """Whether measured floors could change it. This one field is not public."""


def compare(a: Run, b: Run, most: int) -> Judgement:
    with np.errstate(all="ignore"):
        return _Comparison(a, b).verdict(most)


class _Comparison:
    def __init__(self, a: Run, b: Run) -> None:
        self._a, self._b, self._starts_alike = lined_up(a, b)
        self._runs = self._a, self._b
        self._names = [tensor.name for tensor in self._a.tensors]
        self._elements = np.array([tensor.elements for tensor in self._a.tensors], float)
        self._dtype = coarsest(a.dtype, b.dtype)
        self._weight_rounding = np.max(
            [[ROUNDING[tensor.dtype] for tensor in run.tensors] for run in self._runs], 0
        )
        self._weights = self._a.start
        self._gradient_gaps: list[Gap] = []
        self._step_gaps: list[Gap] = []
        """Both lists hold the updates that have agreed so far."""

    def verdict(self, most: int) -> Judgement:
        a, b = self._runs
        if (~self._starts_alike & (is_trained(a) | is_trained(b))).any():
            return self._other_start()
        counts = [min(most, len(run.updates)) for run in self._runs]
        for index in range(min(counts)):
            if found := self._gradients(index) or self._rates(index) or self._step(index):
                return found
        if counts[0] != counts[1]:
            return self._found(min(counts), "data", wording.ends_early(counts))
        return self._same(wording.both_ended(counts[0]) if counts[0] < most else "")

    def _same(self, remark: str) -> Judgement:
        message = wording.same(self._gradient_gaps, self._step_gaps, self._dtype)
        return Judgement("same", f"{message} {remark}".strip())

    def _found(
        self, index: int, cause: str, text: str, lines: list[int] | None = None
    ) -> Judgement:
        is_incomparable = index == 0 and cause in ("weights", "data", "random")
        lead = wording.INCOMPARABLE if is_incomparable else f"Update {index} differs:"
        verdict = "incomparable" if is_incomparable else "differs"
        names = [self._names[line] for line in lines or ()]
        return Judgement(verdict, f"{lead} {text}", index, cause, None, names)

    def _other_start(self) -> Judgement:
        a, b = self._runs
        sizes = np.maximum(norms(a.start), norms(b.start))
        apart = np.nan_to_num(norms(a.start - b.start) / sizes)
        lines = sorted(np.flatnonzero(~self._starts_alike).tolist(), key=lambda line: -apart[line])
        return self._found(0, "weights", wording.other_start(a, b, lines, apart[lines[0]]), lines)

    # The gradients.

    def _gradient_gap(self, index: int, a: Floats, b: Floats, factor: float = 1.0) -> Gap:
        first, second = gradient_floors(self._a, self._b, index)
        floors = np.maximum(first, second / abs(factor))
        return gap_between(a, b / factor, self._elements, least_floor(self._dtype), floors)

    def _gradients(self, index: int) -> Judgement | None:
        a, b = (run.updates[index] for run in self._runs)
        if not (np.isfinite(a.gradients).all() or np.isfinite(b.gradients).all()):
            return self._cannot_tell(index, wording.both_nonfinite(index), None)
        gap = self._gradient_gap(index, a.gradients, b.gradients)
        is_averaged_late = any(u.facts.ranks > 1 and u.clamped is not None for u in (a, b))
        if gap.beyond and (bool(a.facts.clips) != bool(b.facts.clips) or is_averaged_late):
            # A clip by hand cannot be seen, so only what the optimizers got can be compared.
            after = self._gradient_gap(index, _clipped(a), _clipped(b))
            gap = after if after.relative()[0] < gap.relative()[0] / 2 and not after.beyond else gap
        difference, floor = gap.relative()
        is_leap = self._is_leap(index, gap, a, b)
        if is_leap and not gap.beyond:
            gap = gap._replace(limits=_LEAP * gap.sizes)
        if gap.beyond:
            found = self._cause(index, gap, a, b)
            found.may_be_noise &= not is_leap
            return found
        if difference > APART:
            return self._cannot_tell(index, wording.too_noisy(index, difference, floor), "random")
        self._gradient_gaps.append(gap)
        return None

    def _is_leap(self, index: int, gap: Gap, a: RecordedUpdate, b: RecordedUpdate) -> bool:
        """A run with unseeded draws has a high floor, which must not excuse a sudden difference."""
        if not gap.relative()[0] > _LEAP:
            return False
        if index == 0:
            return self._a.dtype == self._b.dtype and other_rows(a, b) is not None
        has_vanished = whole(gap.sizes) < 1e-3 * whole(self._gradient_gaps[-1].sizes)
        earlier = max(each.relative()[0] for each in self._gradient_gaps)
        is_exact = self._dtype == "float32" or are_equal(self._gradient_gaps + self._step_gaps)
        return earlier <= FLOAT32_FLOOR and is_exact and not has_vanished

    def _cannot_tell(self, index: int, text: str, cause: str | None) -> Judgement:
        if index:
            return self._same(f"But {text}")
        return Judgement("incomparable", f"{wording.INCOMPARABLE} {text}", 0, cause)

    def _cause(self, index: int, gap: Gap, a: RecordedUpdate, b: RecordedUpdate) -> Judgement:
        lines, evidence = gap.beyond, wording.evidence(gap, self._names, "gradients")
        factor = float(np.vdot(a.gradients, b.gradients) / np.vdot(a.gradients, a.gradients))
        if math.isfinite(factor) and factor:
            rest = self._gradient_gap(index, a.gradients, b.gradients, factor)
            is_clear = 3 * rest.relative()[0] < min(gap.relative()[0], APART)
            is_one_number = self._elements[gap.sizes > 0].sum() == 1
            if is_clear and not rest.beyond and not (is_one_number and other_rows(a, b)):
                text = wording.scale(factor, a.facts, b.facts, gap)
                found = self._found(index, "scale", text, lines)
                found.factor, found.may_be_noise = factor, gap.relative()[0] < _LEAP
                return found
        if a.facts.skips != b.facts.skips:
            found = self._found(index, "step", wording.skips(a.facts, b.facts))
        elif index == 0 and not self._starts_alike.all():
            found = self._other_start()
        elif text := wording.unaveraged(a.facts, b.facts):
            found = self._found(index, "gradients", f"{text} {evidence}", lines)
        elif rows := other_rows(a, b):
            found = self._found(index, "data", wording.data(index, *rows, a, b, evidence), lines)
        elif not self._a.pinned + self._b.pinned and _drew_differently(a, b):
            found = self._found(index, "random", wording.draws(index, a, b, evidence), lines)
        else:
            text = wording.gradients(a, b, gap, self._names, evidence)
            found = self._found(index, "gradients", text, lines)
        is_plain = wording.unaveraged(a.facts, b.facts) and gap.relative()[0] > APART
        found.may_be_noise = not is_plain
        return found

    # The rates and the step.

    def _rates(self, index: int) -> Judgement | None:
        a, b = (run.updates[index] for run in self._runs)
        apart = abs(a.rates - b.rates) / np.maximum(abs(a.rates), abs(b.rates))
        lines = np.flatnonzero((apart > _SAME_RATE) & a.gradients.any(1)).tolist()
        if not lines:
            return None
        lines.sort(key=lambda line: -apart[line])
        return self._found(index, "rate", wording.rate(index, a, b, lines, self._names), lines)

    def _step(self, index: int) -> Judgement | None:
        a, b = (run.updates[index] for run in self._runs)
        self._weights = self._weights + a.changes
        sizes, earlier = norms(self._weights), self._gradient_gaps
        # With the very same gradients, rounding does not excuse another set-up of the optimizer.
        is_certain = are_equal(earlier) and bool(wording.other_set_up(index, a, b))
        rounding = ROUNDING["float32"] if is_certain else self._weight_rounding
        gap = step_gap(self._a, self._b, index, earlier, rounding * sizes, is_certain)
        if not gap.beyond:
            if found := self._lost_steps(index):
                return found
            self._step_gaps.append(gap)
            return None
        for name, run in zip("AB", self._runs, strict=True):
            following = run.updates[index + 1 : index + 2]
            jump = following[0].facts.jump if following else None
            if jump and jump * whole(sizes) > whole(gap.distances) / 2:
                found = self._found(index + 1, "weights", wording.jump(name, jump), gap.beyond)
                break
        else:
            text = wording.step(index, a, b, wording.evidence(gap, self._names, "steps"))
            found = self._found(index, "step", text, gap.beyond)
        found.may_be_noise = not (is_certain and gap.relative()[0] > _LEAP)
        return found

    def _lost_steps(self, index: int) -> Judgement | None:
        """Finds steps that 16-bit weights round away, though each is within the floor."""
        for name, own, other in (("B", self._b, self._a), ("A", self._a, self._b)):
            lines = [line for line, tensor in enumerate(own.tensors) if tensor.dtype != "float32"]
            moved, wanted = (norms(run.updates[index].changes)[lines] for run in (own, other))
            # How many elements a fair rounding would have moved, to rule out chance.
            elements = self._elements[lines]
            units = 2 * (self._weight_rounding * norms(self._weights))[lines] / np.sqrt(elements)
            is_wide = np.array([other.tensors[line].dtype == "float32" for line in lines], bool)
            due = np.where(is_wide, wanted / units * np.sqrt(elements), (wanted / units) ** 2)
            if np.nansum(due) > _MANY and whole(moved) < _SHORT_STEP * whole(wanted):
                text = wording.lost_steps(name, whole(moved) / whole(wanted))
                order = np.argsort(moved - wanted, kind="stable")
                return self._found(index, "step", text, [lines[place] for place in order])
        return None


def _drew_differently(a: RecordedUpdate, b: RecordedUpdate) -> bool:
    return (a.facts.drew or b.facts.drew) and a.facts.states != b.facts.states


def _clipped(update: RecordedUpdate) -> Floats:
    if update.clamped is not None:
        return update.clamped
    return coarse(update.gradients * update.kept[:, None])
