"""The passes by which an explanation is found: as they were, tracked, or with other rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradgate._core.explanation import Explanation
from gradgate.torch._diagnosis import holders
from gradgate.torch._diagnosis.halving import filled, rows_to_blame
from gradgate.torch._diagnosis.lockstep import Lockstep, Team
from gradgate.torch._diagnosis.origins import Origin, OriginTracker
from gradgate.torch._diagnosis.rerun import Pass, PassResult, Rerunner
from gradgate.torch._diagnosis.wording import Culprit
from gradgate.torch._passes.peaks import PeakWatch, by_name
from gradgate.torch._passes.rows import count_rows, rows_of, take_rows


class Trials:
    """For use inside a step of ``lockstep``, in which any rank may run any number of them."""

    def __init__(self, rerunner: Rerunner, passes: Sequence[Pass], team: Team) -> None:
        self.rerunner, self.model, self.passes, self.team = rerunner, rerunner.model, passes, team
        self.lockstep = Lockstep(rerunner, passes, team)
        self.outcomes: list[PassResult] = []
        """Of the survey."""

    def survey(self) -> int | None:
        """Run the window in order, up to the first bad pass, so that each finds what it found."""
        for index in range(len(self.passes)):
            self.outcomes.append(self.lockstep.run(index, stays=True))
            if self.outcomes[-1].is_bad:
                return index
        return None

    def tracked(self, index: int, healed: frozenset[Origin]) -> PassResult:
        model, batch = self.model, self.passes[index].batch
        known, converted = holders.known_tensors(model, batch), holders.nonfinite_array(batch)
        return self.lockstep.run(index, tracker=OriginTracker(model, known, converted, healed))

    def with_peaks(self, index: int) -> tuple[bool, dict[str, float]]:
        watch = PeakWatch(self.model, runs_eagerly=True)
        watch.start()
        try:
            return self.lockstep.run(index).is_bad, by_name(*watch.take())
        finally:
            watch.stop()

    def rows(
        self, index: int, is_bad: Callable[[PassResult], bool], suspects: Sequence[int] = ()
    ) -> list[int] | None:
        one = self.passes[index]
        if self.team.shares_batches or one.first_row is None:
            return None
        # A batch may have no rows, and a model may refuse copies. Either costs only the rows.
        with self.lockstep.surviving(notes=False):
            count, sample_lists = rows_of(one.batch)
            suspects = () if sample_lists or holders.has_graphs(one.batch) else suspects

            def fails(rows: list[int]) -> bool:
                return is_bad(
                    self.lockstep.run(index, batch=take_rows(one.batch, filled(rows, count)))
                )

            return rows_to_blame(count, fails, suspects)
        return None

    def fails_without(self, index: int, rows: Sequence[int]) -> bool:
        batch = self.passes[index].batch
        others = [row for row in range(count_rows(batch)) if row not in rows]
        trial = take_rows(batch, filled(others, count_rows(batch))) if others else None
        return not others or self.lockstep.run(index, batch=trial).is_bad

    def culprit(self, index: int, rows: list[int] | None) -> Culprit:
        one = self.passes[index]
        in_batch = None if rows is None else tuple(row + (one.first_row or 0) for row in rows)
        return Culprit(one.position, self.team.rank, bool(self.team.groups), in_batch)

    def from_one_rank(
        self, index: int, conclude: Callable[[], Explanation] | None
    ) -> Explanation | None:
        found = next(filter(None, self.lockstep.together(conclude or (lambda: None))), None)
        if found is None or conclude is None or found.rows is None:
            return found
        one = self.passes[index]
        rows = [row - (one.first_row or 0) for row in found.rows]
        return replace(found, inputs=take_rows(one.batch, rows))
