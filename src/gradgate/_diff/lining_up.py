"""Which tensor of one run is which of another, and which row is which.

Tensors are known by their first values, so that a wrapper or a refactoring may rename them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradgate._diff.runs import ROUNDING, RecordedUpdate, RowHashes, Run
from gradgate._diff.sketches import Floats, norms

_SAME_DIRECTION = 0.99
_START_ROUNDINGS = 64
"""First weights may differ by this many float32 roundings, as after an orthogonal init."""


def lined_up(a: Run, b: Run, slack: float = 0.0) -> tuple[Run, Run, Floats]:
    """Both runs with the same tensors in the same order, and which of these start alike.

    A tensor that one run lacks is all zero there. ``slack`` widens what counts as alike.
    """
    partners: dict[int, int] = {}
    taken, alike = set(), set()
    for is_unlike, *_, i, j in sorted(_candidates(a, b, slack)):
        if i not in partners and j not in taken:
            partners[i] = j
            taken.add(j)
            alike.update([] if is_unlike else [i])
    extra = [j for j in range(len(b.tensors)) if j not in taken]
    tensors = a.tensors + [b.tensors[j] for j in extra]
    of_a = [*range(len(a.tensors)), *[-1] * len(extra)]
    of_b = [partners.get(i, -1) for i in range(len(a.tensors))] + extra
    in_b = [tensors[i] if j < 0 else b.tensors[j] for i, j in enumerate(of_b)]
    starts_alike = np.array([i in alike for i in range(len(tensors))])
    return _ordered(a, of_a, tensors), _ordered(b, of_b, in_b), starts_alike


def _candidates(a: Run, b: Run, slack: float) -> list[Any]:
    """Possible pairs, as tuples that sort the best first.

    Among equal starts, such as the ones of all layer norms, the first gradient decides, then the
    name, and then the order.
    """
    by_size, found = defaultdict(list), []
    for j, tensor in enumerate(b.tensors):
        by_size[tensor.elements].append(j)
    with np.errstate(all="ignore"):
        first_a, first_b = (run.updates[0].gradients for run in (a, b))
        first_a, first_b = (each / norms(each)[:, None] for each in (first_a, first_b))
    for i, tensor in enumerate(a.tensors):
        others, size = by_size[tensor.elements], norms(a.start[i])
        distances, cosines = norms(b.start[others] - a.start[i]), first_b[others] @ first_a[i]
        for j, distance, cosine in zip(others, distances, cosines, strict=True):
            other, limit = b.tensors[j], _START_ROUNDINGS * ROUNDING["float32"] + slack
            if other.dtype != tensor.dtype:
                limit += 2 * max(ROUNDING[tensor.dtype], ROUNDING[other.dtype])
            is_unlike, shared = distance > limit * size, _shared_ending(tensor.name, other.name)
            is_parallel = cosine > _SAME_DIRECTION and tensor.elements > 1 and not is_unlike
            if not is_unlike or shared:
                closeness = round(float(cosine), 3) if is_parallel else 0.0
                found.append((is_unlike, -closeness, -shared, abs(i - j), i, j))
    return found


def _shared_ending(first: str, second: str) -> int:
    count = 0
    for one, other in zip(first.split(".")[::-1], second.split(".")[::-1], strict=False):
        if one != other:
            break
        count += 1
    return count + (first == second)


def _ordered(run: Run, lines: Sequence[int], tensors: Any) -> Run:
    def taken(array: Any, absent: float = 0.0) -> Any:
        if array is None:
            return None
        return np.concatenate([array, np.full((1, *array.shape[1:]), absent)])[list(lines)]

    def ordered(u: RecordedUpdate) -> RecordedUpdate:
        arrays = taken(u.gradients), taken(u.changes), taken(u.rates, np.nan), taken(u.kept, 1.0)
        return RecordedUpdate(*arrays, taken(u.clamped), u.rows, u.facts, taken(u.floors))

    updates = list(map(ordered, run.updates))
    start, floors = taken(run.start), taken(run.backward_floors)
    return replace(run, tensors=tensors, start=start, updates=updates, backward_floors=floors)


def rows_in_common(a: RowHashes, b: RowHashes) -> int:
    """A row matches one that is equal to it, with or without the padding of either."""
    if (a.number, a.total) == (b.number, b.total):
        return a.number
    by_hash, partners = defaultdict(set), dict[int, int]()
    for other, hashes in enumerate(b.hashes.tolist()):
        for each in hashes:
            by_hash[each].add(other)
    fitting = [set().union(*(by_hash[each] for each in row)) for row in a.hashes.tolist()]

    def place(row: int, tried: set[int]) -> bool:
        """A row may fit several, so this moves others out of its way (Kuhn's matching)."""
        for other in sorted(fitting[row] - tried, key=partners.__contains__):
            if other not in tried:
                tried.add(other)
                if other not in partners or place(partners[other], tried):
                    partners[other] = row
                    return True
        return False

    tried: set[int] = set()
    for row in range(len(fitting)):
        if place(row, tried):
            tried = set()
    return len(partners)


def comparable_rows(a: RecordedUpdate, b: RecordedUpdate) -> list[str]:
    """If as many elements make another number of rows, the first axis is not the batch's."""
    pairs = {kind: (a.rows[kind], b.rows[kind]) for kind in sorted(a.rows.keys() & b.rows.keys())}
    return [k for k, (x, y) in pairs.items() if x.number == y.number or x.elements != y.elements]


def other_rows(a: RecordedUpdate, b: RecordedUpdate) -> tuple[str, int] | None:
    """The first kind of row that differs, and how many of them the runs share."""
    for kind in comparable_rows(a, b):
        common = rows_in_common(a.rows[kind], b.rows[kind])
        if common < max(a.rows[kind].number, b.rows[kind].number):
            return kind, common
    return None
