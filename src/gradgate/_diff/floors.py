"""How far rounding alone can move a gradient or a step, and whether two lie further apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradgate._diff.lining_up import lined_up, other_rows
from gradgate._diff.runs import ROUNDING, RecordedUpdate, Run, coarsest, nudge_for
from gradgate._diff.sketches import Floats, norms, whole

GRADIENTS, CHANGES = 0, 1
"""The columns of ``Update.floors``."""
FLOAT32_FLOOR = 128 * ROUNDING["float32"]
"""About 8e-6: what long sums in another order can do."""

BACKWARD_FACTOR = 0.73
"""No power of two, so that each product rounds anew, and below 1, so that none overflows."""
APART = 0.3
"""Gradients that differ by more are not called alike, whatever rounding could explain."""
MARGIN = 3
"""A difference must exceed this many floors to count."""

_TURNS_SIGNS, _TURNED = 1e-4, 3
"""Gradients this far apart may differ in sign: in a share of their elements, plus 3 more."""
_NO_ROUNDING = 100
"""A gradient that moves by this many floors has moved by more than rounding."""
_ONE_KINK = 2
"""One of N ReLUs that flips changes a gradient by about 1.4 / √N. This allows for 2 / √N."""
_MARGIN_OF_ONE_NUMBER = 30
"""A nudge may leave a tensor of a few elements nearly where it was, by chance."""


def add_floors(run: Run, nudged: Run) -> None:
    """Note in ``run`` how far the nudge has moved it."""
    ours, theirs, alike = lined_up(run, nudged, slack=8 * nudge_for(run.dtype))
    count = len(run.tensors)
    run.varies_in = "" if alike[:count][is_trained(run)].all() else "weights"
    pairs = zip(run.updates, ours.updates, theirs.updates, strict=False)
    for update, first, second in () if run.varies_in else pairs:
        with np.errstate(all="ignore"):
            moved = norms(first.gradients - second.gradients), norms(first.changes - second.changes)
        # A step that only the nudged run has skipped is no rounding error.
        if first.facts.skips != second.facts.skips:
            break
        update.floors = np.nan_to_num(np.stack(moved, 1)[:count], posinf=0.0)


def add_backward_floors(run: Run, rescaled: Run) -> None:
    """From a run whose backward passes began with ``BACKWARD_FACTOR`` in the place of 1."""
    if run.updates[0].facts.skips != rescaled.updates[0].facts.skips:
        return  # a smaller gradient has escaped an overflow
    ours, theirs, _ = lined_up(run, rescaled)
    with np.errstate(all="ignore"):
        first, second = ours.updates[0].gradients, theirs.updates[0].gradients / BACKWARD_FACTOR
        run.backward_floors = np.nan_to_num(norms(first - second)[: len(run.tensors)], posinf=0.0)
    if other_rows(run.updates[0], rescaled.updates[0]):
        run.varies_in = "data"
    elif whole(run.backward_floors) > _NO_ROUNDING * least_floor(run.dtype) * whole(first):
        run.varies_in = "random"
    for update in run.updates if run.varies_in else ():
        update.floors = None


def has_high_floor(run: Run) -> bool:
    """A high floor comes from ReLUs that flip, from 16 bits, or from an unseeded generator."""
    first = run.updates[0]
    size = _NO_ROUNDING * FLOAT32_FLOOR * whole(first.gradients)
    return first.floors is not None and whole(first.floors[:, GRADIENTS]) > size


def gradient_floors(a: Run, b: Run, index: int) -> list[Floats]:
    """For each of two runs. In 16 bits, rounding flips ReLUs, which may hide a fault of 10%.

    But if the first forward passes gave the very same outputs, only the backward passes can have
    rounded differently.
    """
    outputs = [run.updates[0].facts.outputs for run in (a, b)]
    is_same_forward = not index and a.dtype == b.dtype and outputs[0] == outputs[1] != 0
    found = []
    for run in (a, b):
        floors, update = measured_floors(run, index, GRADIENTS), run.updates[index]
        if run.dtype != "float32" and update.floors is not None:
            if is_same_forward and run.backward_floors is not None:
                floors = np.minimum(floors, 2 * run.backward_floors)
            elif kinks := update.facts.kinks:  # allow for one more ReLU than the nudge flipped
                floors = np.hypot(floors, _sizes(update, GRADIENTS) * _ONE_KINK / np.sqrt(kinks))
        found.append(floors)
    return found


def is_trained(run: Run) -> Floats:
    return np.any([update.gradients.any(1) for update in run.updates], 0)  # type: ignore[no-any-return]


def least_floor(dtype: str) -> float:
    """The relative floor that follows from the dtype alone."""
    return max(FLOAT32_FLOOR, ROUNDING[dtype] * 2 / 3)


def measured_floors(run: Run, index: int, column: int) -> Floats:
    """For each tensor, the greatest of several estimates, as one nudge is but one sample."""
    update, found = run.updates[index], np.zeros(len(run.tensors))
    for each in run.updates[max(index - 1, 0) : index + 1]:
        if each.floors is not None:
            found = np.maximum(found, each.floors[:, column])
    if update.floors is None:
        return found
    sizes, shares = _sizes(update, column), _shares(update, column)
    if sizes.any():  # the median leaves out tensors whose gradient is all noise
        found = np.maximum(found, sizes * np.median(shares[sizes > 0]))
    if run.dtype != "float32":
        # The nudge is then no larger than rounding, and in some updates it flips no ReLU by chance.
        table = [_shares(each, column) for each in run.updates if each.floors is not None]
        found = np.maximum(found, sizes * np.max([np.median(table, 0), *table[: index + 1]], 0))
    return found


def _sizes(update: RecordedUpdate, column: int) -> Floats:
    return np.nan_to_num(norms(update.changes if column == CHANGES else update.gradients))


def _shares(update: RecordedUpdate, column: int) -> Floats:
    assert update.floors is not None
    sizes = _sizes(update, column)
    return np.minimum(update.floors[:, column] / np.where(sizes > 0, sizes, np.inf), 1.0)


class Gap(NamedTuple):
    """The difference of two sets of sketches. Each array has an absolute number per tensor."""

    distances: Floats
    sizes: Floats
    floors: Floats
    limits: Floats

    @property
    def beyond(self) -> list[int]:
        """The tensors that differ, the one with the greatest relative difference first."""
        found = np.flatnonzero((self.distances > self.limits) | ~np.isfinite(self.distances))
        # Rank by the excess over the limit, so that a near-zero gradient does not come first.
        excess = (self.distances - self.limits)[found] / self.sizes[found]
        return found[np.argsort(-np.nan_to_num(excess, nan=np.inf), kind="stable")].tolist()  # type: ignore[no-any-return]

    def relative(self, lines: slice | list[int] = slice(None)) -> tuple[float, float]:
        """The difference and the floor, over these tensors together."""
        size = whole(self.sizes[lines]) or 1.0
        return whole(self.distances[lines]) / size, whole(self.floors[lines]) / size


def gap_between(a: Floats, b: Floats, elements: Floats, least: float, floors: Floats) -> Gap:
    """``least`` is a relative floor for all tensors, and ``floors`` an absolute one for each."""
    sizes = np.maximum(norms(a), norms(b))
    # A gradient that is zero on paper, as a bias's is before a norm, holds the others' noise.
    noise = (
        4 * ROUNDING["float32"] * whole(np.nan_to_num(sizes)) * np.sqrt(elements / sum(elements))
    )
    given = np.maximum(least * sizes, noise)
    margins = MARGIN + _MARGIN_OF_ONE_NUMBER / np.maximum(elements, 1)
    limits = np.maximum(MARGIN * given, margins * floors)
    return Gap(norms(a - b), sizes, np.maximum(given, floors), limits)


def are_equal(gaps: Sequence[Gap]) -> bool:
    return not any(gap.distances.any() for gap in gaps)


def step_gap(
    a: Run, b: Run, index: int, gradients: Sequence[Gap], stored: Floats, is_certain: bool
) -> Gap:
    """``gradients`` are the gaps so far, and ``stored`` is what storing each weight may round."""
    first, second = (run.updates[index].changes for run in (a, b))
    elements = np.array([max(tensor.elements, 1) for tensor in a.tensors], float)
    least = least_floor(coarsest(a.dtype, b.dtype))
    floors = np.maximum(*(measured_floors(run, index, CHANGES) for run in (a, b)))
    if are_equal(gradients):  # only the optimizer's arithmetic is left: 16 bits in Muon
        own = 0.0 if is_certain else 2 * ROUNDING["bfloat16"] * norms(first)
        least, floors = FLOAT32_FLOOR, np.minimum(floors, own)
    gap = gap_between(first, second, elements, least, floors)
    # Adam turns a gradient that is all noise into a full step, in any direction.
    apart = np.nan_to_num([each.distances / each.sizes for each in gradients]).max(0)
    stored = np.where(apart > APART, np.maximum(gap.sizes, stored), stored)
    # It also steps an element the other way if noise has turned the sign of its gradient.
    turned = 2 * gap.sizes * np.sqrt(apart / math.pi + _TURNED / elements)
    limits = np.maximum(gap.limits + np.where(apart > _TURNS_SIGNS, turned, 0.0), 2 * stored)
    return gap._replace(floors=np.maximum(gap.floors, stored), limits=limits)
