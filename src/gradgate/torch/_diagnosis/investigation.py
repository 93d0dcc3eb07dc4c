"""From a window's passes to an explanation: which micro-batch, which operator, which rows."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gradgate._core.explanation import Explanation
from gradgate._core.names import without_wrappers
from gradgate.torch._diagnosis import holders, wording
from gradgate.torch._diagnosis.halving import filled, rows_to_blame
from gradgate.torch._diagnosis.lockstep import Lockstep, Team
from gradgate.torch._diagnosis.origins import Doubt, Origin, OriginTracker
from gradgate.torch._diagnosis.rerun import Pass, PassResult, Rerunner
from gradgate.torch._diagnosis.wording import Culprit
from gradgate.torch._passes.losses import are_same_losses
from gradgate.torch._passes.rows import count_rows, rows_of, take_rows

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

    def __init__(self, rerunner: Rerunner, passes: Sequence[Pass], team: Team) -> None:
        self._model, self._passes, self._team = rerunner.model, passes, team
        self._undo = rerunner.undo
        self.lockstep = Lockstep(rerunner, passes, team)
        self._outcomes: list[PassResult] = []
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
        _, winner, origin, repeats = min(ranked, key=lambda each: (each[0], each[1] or 0))

        def conclude() -> Explanation:
            if not repeats:
                return wording.transient(self._culprit(index, None))
            rows, suspects = None, []
            if origin is None or origin.held_by in (None, "input"):
                name = None if origin is None else origin.name
                suspects = holders.nonfinite_rows(self._passes[index].batch, name)
                rows = self._rows(index, lambda outcome: outcome.is_bad, suspects)
            loss_is_finite = self._outcomes[index].loss_is_finite
            return wording.nonfinite(self._culprit(index, rows), origin, loss_is_finite, suspects)

        return self._from_one_rank(index, conclude if winner == rank else None)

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

    def _locate(self, index: int) -> tuple[int, int | None, Origin | None, bool]:
        """How doubtful the origin is, this rank, the origin, and whether the fault repeats."""
        origin, repeats = None, True
        with self.lockstep.surviving():
            outcome = self._tracked(index, frozenset())
            origin, repeats = self._harmful(index, outcome.origins), outcome.is_bad
        return len(Doubt) if origin is None else origin.doubt, self._team.rank, origin, repeats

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
