"""Finding the rows to blame, by halving."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence

MOST_PASSES = 20
"""Enough for one bad row among 512, two among 32, or three among 16."""


class _OutOfPasses(Exception):
    pass


def filled(rows: Sequence[int], count: int) -> list[int]:
    """A batch of ``count`` rows: these in their own places, and copies of them in the others.

    With its shape unchanged, each row meets the random numbers that it met before, batch norm has
    its batch, and a collective in the loss finds the same size on all ranks.
    """
    kept, spare = set(rows), itertools.cycle(rows)
    return [row if row in kept else next(spare) for row in range(count)]


def rows_to_blame(
    count: int, is_bad: Callable[[list[int]], bool], suspects: Sequence[int] = ()
) -> list[int] | None:
    """The rows that are bad by themselves, and without which the batch is good. None if unknown.

    ``is_bad`` tries a batch of some rows. ``suspects`` are the rows that hold NaN or inf.
    """
    if count == 1:
        return [0]
    search = _Search(count, is_bad)
    try:
        return search.run(list(suspects))
    except _OutOfPasses:
        # The batch is good without the suspects, and they do hold NaN or inf.
        return search.confirmed_suspects


class _Search:
    def __init__(self, count: int, is_bad: Callable[[list[int]], bool]) -> None:
        self._count, self._is_bad = count, is_bad
        self._good: list[int] = []
        """Rows that were good together. Each part is tried beside them, since a part on its own
        can fail for another reason: one that has only padding has a mean over nothing."""
        self._tried = {frozenset(range(count)): True}
        self.confirmed_suspects: list[int] | None = None

    def run(self, suspects: list[int]) -> list[int] | None:
        rows = list(range(self._count))
        others = [row for row in rows if row not in set(suspects)]
        if suspects and others and not self._fails(others):
            self._good, rows, self.confirmed_suspects = others, suspects, suspects
        blamed, parts = [], deque([(rows, bool(self._good))])
        while parts:
            part, had_company = parts.popleft()
            if len(part) > 1:
                halves = [part[: len(part) // 2], part[len(part) // 2 :]]
            elif self._good and not had_company:
                halves = [part]
            else:
                blamed += part
                continue
            for half in halves:
                if self._fails(half + self._good):
                    parts.append((half, bool(self._good)))
                else:
                    self._good = self._good + half
        return sorted(blamed) if blamed and self._good and self._suffice(blamed) else None

    def _suffice(self, rows: list[int]) -> bool:
        """False if they are bad only beside certain others. Any company at all may be needed."""
        company = dict.fromkeys([self._good[0], self._good[-1]])
        if self._fails(rows):
            return True
        return len(company) > 1 and all(self._fails([*rows, other]) for other in company)

    def _fails(self, rows: list[int]) -> bool:
        if (key := frozenset(rows)) not in self._tried:
            if len(self._tried) > MOST_PASSES:
                raise _OutOfPasses
            self._tried[key] = self._is_bad(sorted(rows))
        return self._tried[key]
