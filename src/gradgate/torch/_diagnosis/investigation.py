"""From a window's passes to an explanation: which micro-batch, which operator, which rows."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from gradgate._core.explanation import Explanation
from gradgate._core.names import without_wrappers
from gradgate.torch._diagnosis import holders, wording
from gradgate.torch._diagnosis.halving import filled, rows_to_blame
from gradgate.torch._diagnosis.history import Condition, Grown
from gradgate.torch._diagnosis.lockstep import Lockstep, Team
from gradgate.torch._diagnosis.origins import Doubt, Origin, OriginTracker, worst_value
from gradgate.torch._diagnosis.rerun import Pass, PassResult, Rerunner
from gradgate.torch._diagnosis.tables import OddRows, looking_up
from gradgate.torch._diagnosis.weights import Weights
from gradgate.torch._diagnosis.wording import Culprit
from gradgate.torch._passes.losses import are_same_losses
from gradgate.torch._passes.peaks import PeakWatch
from gradgate.torch._passes.rows import count_rows, rows_of, take_rows

T = TypeVar("T")

_MEANS = ("mean", "nll_loss")
_MOST_TRIALS = 3
"""Tracked passes that tell harmful origins from harmless ones."""
_STANDS_OUT = 3.0
"""A micro-batch or a row carries a spike if the gradient is this many times smaller without it."""
_STANDS_OUT_ALONE = 8.0
"""The same for a row, where its micro-batch does not stand out."""


class _Size(NamedTuple):
    """Of a pass's gradient: its norm in the window's, and that of its own mean."""

    contribution: float
    own: float
    rank: int | None
    place: int


class Investigation:
    """Every rank of the team makes one, and calls the same method."""

    def __init__(
        self, rerunner: Rerunner, passes: Sequence[Pass], team: Team, weights: Weights
    ) -> None:
        self._model, self._passes, self._team = rerunner.model, passes, team
        self._rerunner, self._weights, self._odd_rows = rerunner, weights, OddRows()
        self._undo = rerunner.undo
        self.lockstep = Lockstep(rerunner, passes, team)
        self._outcomes: list[PassResult] = []
        self._found_rows: dict[int, list[int] | None] = {}
        self.is_repeatable = True
        """False if a good batch has given two different losses from the same start, on any rank."""

    def nonfinite(self) -> Explanation | None:
        """Of the first pass whose loss or gradients are not finite, or None if there is none."""
        surveys = list(filter(None, self.lockstep.together(self._checked_survey)))
        firsts = [first for first, _ in surveys if first is not None]
        self.is_repeatable = all(repeats for _, repeats in surveys)
        if not self.is_repeatable:
            return wording.unrepeatable()
        if not firsts:
            return None
        index, rank = min(firsts), self._team.rank
        is_ours = len(self._outcomes) == index + 1 and self._outcomes[index].is_bad
        found = self.lockstep.together(lambda: self._locate(index) if is_ours else None)
        # Where ranks exchange activations, a NaN is on all of them, and was made on one.
        ranked = [each for each in found if each is not None]
        _, winner, origin, repeats, is_empty = min(ranked, key=lambda each: (each[0], each[1] or 0))

        is_winner, condition = winner == rank, Condition({}, set(), [])
        if repeats and not is_empty and self._may_be_the_weights(origin):
            condition = self._weights.examine()
        is_made = origin is None or origin.held_by is None
        grown = condition.grown if is_made and not condition.broken else []
        if grown and (diverged := self._diverged(index, is_winner, origin, grown)):
            return diverged

        def conclude() -> Explanation:
            if not repeats:
                return wording.transient(self._culprit(index, None))
            if is_empty:
                return wording.empty(self._culprit(index, None))
            if origin is not None and origin.held_by == "weight" and origin.name:
                return self._bad_weight(index, origin, condition)
            if is_made and (absurd := self._absurd(condition)):
                return self._weights.broken(absurd, condition)
            rows, suspects = None, []
            if origin is None or origin.held_by in (None, "input"):
                name = None if origin is None else origin.name
                suspects = holders.nonfinite_rows(self._passes[index].batch, name)
                rows = self._bad_rows(index, suspects)
            culprit = self._culprit(index, rows)
            if is_made and origin is not None and (table := self._table_of_zeros(index)):
                return wording.table_rows(culprit, table, self._odd_rows.zero[table], origin)
            return wording.nonfinite(
                culprit, origin, self._outcomes[index].loss_is_finite, suspects
            )

        return self._from_one_rank(index, conclude if is_winner else None)

    def is_set_off_by_nan(self, index: int) -> bool:
        """Whether this pass raises, and no longer does so once its NaN and inf are made finite."""
        first = self._tracked(index, frozenset())
        if first.error is None or not first.origins:
            return False
        healed = self._tracked(index, first.origins).error
        return healed is None or str(healed) != str(first.error)

    def no_repeat(self, position: int | None) -> Explanation | None:
        """After ``nonfinite`` has found nothing. ``position`` is where this rank saw a bad loss."""
        ours = self._overflowing_sum()
        if ours is None and position is not None:
            ours = wording.transient(Culprit(position, self._team.rank, bool(self._team.groups)))
        found = next(
            filter(None, self.lockstep.together(lambda: ours)), wording.transient(Culprit())
        )
        return found if self.lockstep.is_complete else None

    def spike(self, norm: float) -> Explanation | None:
        """``norm`` is the window's."""
        sizes = [size for part in self.lockstep.together(self._sizes) for size in part or ()]
        if not (self.lockstep.is_complete and sizes):
            return None
        if sum(size.contribution for size in sizes) / self._team.replicas < norm / _STANDS_OUT:
            return wording.transient(Culprit(), "spike")  # the norm of a sum is at most this
        largest = max(sizes, key=lambda size: size.contribution)
        others = [
            size for size in sizes if size.place != largest.place or size.rank != largest.rank
        ]
        times, alike = None, 0
        if others and not (self._team.shares_batches and len({s.place for s in sizes}) == 1):
            typical = statistics.median_low(size.own for size in others)
            if largest.own > _STANDS_OUT * typical:
                times = largest.own / typical if typical else math.inf
                alike = sum(
                    size.own > max(largest.own / 10, _STANDS_OUT * typical) for size in others
                )

        def conclude() -> Explanation:
            limit = largest.contribution / (_STANDS_OUT if times else _STANDS_OUT_ALONE)
            rows = self._rows(largest.place, lambda outcome: not outcome.norm <= limit)
            if rows and 2 * len(rows) > count_rows(self._passes[largest.place].batch):
                rows = None  # most of them do not stand out from the rest
            return wording.spike(self._culprit(largest.place, rows), times, alike)

        is_ours = largest.rank == self._team.rank
        return self._from_one_rank(largest.place, conclude if is_ours else None)

    # The steps. In each, any rank may run any number of passes.

    def _checked_survey(self) -> tuple[int | None, bool]:
        """The first bad pass, and whether the good ones before it can be repeated.

        Another loss than in training may come from ``torch.compile``, whose dropout is not that of
        an eager pass. So such a pass is judged by two more, which must agree with each other.
        """
        first = self._survey()
        error = None if first is None else self._outcomes[first].error
        if error is not None and not self.is_set_off_by_nan(first or 0):
            raise error
        for index, (one, found) in enumerate(zip(self._passes, self._outcomes, strict=False)):
            is_known = one.losses and found.loss_is_finite and not found.is_bad
            if is_known and not are_same_losses(one.losses, found.losses):
                self._undo.keeps_logs = False
                again, last = (self.lockstep.run(index, records=True).losses for _ in range(2))
                is_finite = all(map(math.isfinite, again))
                return first, not is_finite or are_same_losses(again, last)
        return first, True

    def _survey(self) -> int | None:
        """Run the window in order, up to the first bad pass, so that each finds what it found."""
        for index in range(len(self._passes)):
            self._outcomes.append(self.lockstep.run(index, stays=True))
            if self._outcomes[-1].is_bad:
                return index
        return None

    def _sizes(self) -> list[_Size]:
        self._survey()
        pairs = enumerate(zip(self._passes, self._outcomes, strict=False))
        return [
            _Size(outcome.norm, outcome.norm / share, self._team.rank, index)
            for index, (one, outcome) in pairs
            if (share := 1.0 if one.shares is None else next(iter(one.shares.values()), 0.0))
        ]

    def _locate(self, index: int) -> tuple[int, int | None, Origin | None, bool, bool]:
        """How doubtful the origin is, this rank, the origin, and whether the fault repeats and is
        a mean of nothing."""
        origin, repeats = None, True
        with self.lockstep.surviving():
            with looking_up(self._model) as self._odd_rows:
                outcome = self._tracked(index, frozenset())
            origin, repeats = self._harmful(index, outcome.origins), outcome.is_bad
        doubt = len(Doubt) if origin is None else origin.doubt
        # A mean makes NaN of finite numbers only if there are none.
        is_empty = origin is not None and origin.site.operator in _MEANS and origin.value == "NaN"
        return doubt, self._team.rank, origin, repeats, is_empty or self._outcomes[index].is_empty

    def _may_be_the_weights(self, origin: Origin | None) -> bool:
        """A division by 0 is the operator's fault, unless the loss shows that the run is lost."""
        if origin is None or origin.held_by is not None:
            return origin is None or origin.held_by == "weight"
        return not origin.at_pole or self._weights.history.course.has_exploded

    def _diverged(
        self, index: int, is_winner: bool, origin: Origin | None, grown: Sequence[Grown]
    ) -> Explanation | None:
        """The batch must pass with the weights at their earlier size, and must be ordinary.

        It is, if the loss has risen already, or its other rows fail at twice the weights.
        """

        def on_winner(step: Callable[[], T]) -> T | None:
            results = self.lockstep.together(lambda: step() if is_winner else None)
            return next((each for each in results if each is not None), None)

        with self._rerunner.scaled([(each.parameter, 1 / each.times) for each in grown]):
            is_bad, shrunk_peaks = on_winner(lambda: self._with_peaks(index)) or (True, {})
        if is_bad:
            return None
        if self._weights.history.course.is_calm and (
            rows := on_winner(lambda: self._bad_rows(index))
        ):
            with self._rerunner.scaled([(each.parameter, 2.0) for each in grown]):
                if not on_winner(lambda: self._fails_without(index, rows)):
                    return None
        _, peaks = on_winner(lambda: self._with_peaks(index)) or (True, {})
        return self._weights.diverged(grown, peaks, shrunk_peaks, origin)

    def _with_peaks(self, index: int) -> tuple[bool, dict[str, float]]:
        watch = PeakWatch(self._model, runs_eagerly=True)
        watch.start()
        try:
            return self.lockstep.run(index).is_bad, watch.peaks()
        finally:
            watch.stop()

    def _fails_without(self, index: int, rows: Sequence[int]) -> bool:
        batch = self._passes[index].batch
        others = [row for row in range(count_rows(batch)) if row not in rows]
        trial = take_rows(batch, filled(others, count_rows(batch))) if others else None
        return not others or self.lockstep.run(index, batch=trial).is_bad

    def _bad_weight(self, index: int, origin: Origin, condition: Condition) -> Explanation:
        found = self._weights.broken(origin.name or "", condition, origin.value)
        table = origin.site.module or ""
        ids = self._odd_rows.nonfinite.get(table)
        if found.cause == "weights" and ids and (rows := self._bad_rows(index)):
            return wording.table_rows(self._culprit(index, rows), table, ids, origin)
        return found

    def _absurd(self, condition: Condition) -> str | None:
        """A finite weight that is too large to be meant. A NaN would have been the origin."""
        return next((name for name, p in condition.broken.items() if not worst_value(p)), None)

    def _table_of_zeros(self, index: int) -> str | None:
        """The embedding whose rows of zeros make the pass fail, if they do."""
        if self._odd_rows.zero:
            with looking_up(self._model, fills_zeros=True):
                if not self.lockstep.run(index).is_bad:
                    return next(iter(self._odd_rows.zero))
        return None

    def _bad_rows(self, index: int, suspects: Sequence[int] = ()) -> list[int] | None:
        """They are searched for only once."""
        if index not in self._found_rows:
            self._found_rows[index] = self._rows(index, lambda outcome: outcome.is_bad, suspects)
        return self._found_rows[index]

    def _harmful(self, index: int, origins: frozenset[Origin]) -> Origin | None:
        """Of those that arrive together, the first that still arrives with the others healed."""
        ordered = sorted(origins, key=lambda origin: (origin.doubt, origin.order, str(origin)))
        for origin in ordered[:_MOST_TRIALS] if len(ordered) > 1 else ():
            if origin in self._tracked(index, origins - {origin} - origin.masks).origins:
                return origin
        return next(iter(ordered), None)

    def _rows(
        self, index: int, is_bad: Callable[[PassResult], bool], suspects: Sequence[int] = ()
    ) -> list[int] | None:
        one = self._passes[index]
        if self._team.shares_batches or one.first_row is None:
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

    def _overflowing_sum(self) -> Explanation | None:
        sums: dict[torch.Tensor, float] = defaultdict(float)
        for outcome in self._outcomes:
            for parameter, norm in outcome.norms:
                sums[parameter] += norm
        for name, parameter in self._model.named_parameters():
            if parameter in sums and sums[parameter] > torch.finfo(parameter.dtype).max:
                return wording.overflowing_sum(without_wrappers(name), parameter.dtype)
        return None

    def _culprit(self, index: int, rows: list[int] | None) -> Culprit:
        one = self._passes[index]
        in_batch = None if rows is None else tuple(row + (one.first_row or 0) for row in rows)
        return Culprit(one.position, self._team.rank, bool(self._team.groups), in_batch)

    def _from_one_rank(
        self, index: int, conclude: Callable[[], Explanation] | None
    ) -> Explanation | None:
        found = next(filter(None, self.lockstep.together(conclude or (lambda: None))), None)
        if found is None or conclude is None or found.rows is None:
            return found
        one = self._passes[index]
        rows = [row - (one.first_row or 0) for row in found.rows]
        return replace(found, inputs=take_rows(one.batch, rows))

    def _tracked(self, index: int, healed: frozenset[Origin]) -> PassResult:
        model, batch = self._model, self._passes[index].batch
        known, converted = holders.known_tensors(model, batch), holders.nonfinite_array(batch)
        return self.lockstep.run(index, tracker=OriginTracker(model, known, converted, healed))
