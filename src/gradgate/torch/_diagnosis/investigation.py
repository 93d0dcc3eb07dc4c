"""Explaining a NaN or an inf: which micro-batch, which operator, which rows or weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from gradgate._core.explanation import Explanation
from gradgate._core.names import without_wrappers
from gradgate.torch._diagnosis import holders, wording
from gradgate.torch._diagnosis.history import Condition, Grown
from gradgate.torch._diagnosis.origins import Doubt, Origin, worst_value
from gradgate.torch._diagnosis.raising import place_of
from gradgate.torch._diagnosis.tables import OddRows, looking_up
from gradgate.torch._diagnosis.trials import Trials
from gradgate.torch._diagnosis.weights import WeightExaminer
from gradgate.torch._diagnosis.wording import Culprit
from gradgate.torch._passes.losses import are_same_losses

T = TypeVar("T")

_MEANS = ("mean", "nll_loss")
_MOST_TRIALS = 3
"""Tracked passes that tell harmful origins from harmless ones."""


class _Located(NamedTuple):
    """What one rank has found of the bad pass."""

    doubt: int
    rank: int | None
    origin: Origin | None
    repeats: bool
    is_empty: bool


class Investigation:
    """Every rank of the team makes one, and calls the same method."""

    def __init__(self, trials: Trials, weights: WeightExaminer) -> None:
        self._trials, self._weights, self._odd_rows = trials, weights, OddRows()
        self.lockstep = trials.lockstep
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
        index, rank = min(firsts), self._trials.team.rank
        is_ours = len(self._trials.outcomes) == index + 1 and self._trials.outcomes[index].is_bad
        found = self.lockstep.together(lambda: self._locate(index) if is_ours else None)
        # Where ranks exchange activations, a NaN is on all of them, and was made on one.
        ranked = [each for each in found if each is not None]
        _, winner, origin, repeats, is_empty = min(
            ranked, key=lambda each: (each.doubt, each.rank or 0)
        )

        is_winner, condition = winner == rank, Condition({}, set(), [])
        if repeats and not is_empty and self._may_be_the_weights(origin):
            condition = self._weights.examine()
        is_made = origin is None or origin.held_by is None
        grown = condition.grown if is_made and not condition.broken else []
        if grown and (diverged := self._diverged(index, is_winner, origin, grown)):
            return diverged

        def conclude() -> Explanation:
            if not repeats:
                return wording.transient(self._trials.culprit(index, None))
            if is_empty:
                return wording.empty(self._trials.culprit(index, None), origin)
            if origin is not None and origin.held_by == "weight" and origin.name:
                return self._bad_weight(index, origin, condition)
            if is_made and (absurd := self._absurd(condition)):
                return self._weights.broken(absurd, condition)
            rows, suspects = None, []
            if origin is None or origin.held_by in (None, "input"):
                name = None if origin is None else origin.name
                suspects = holders.nonfinite_rows(self._trials.passes[index].batch, name)
                rows = self._bad_rows(index, suspects)
            culprit = self._trials.culprit(index, rows)
            if is_made and origin is not None and (table := self._table_of_zeros(index)):
                return wording.table_rows(culprit, table, self._odd_rows.zero[table], origin)
            return wording.nonfinite(
                culprit, origin, self._trials.outcomes[index].loss_is_finite, suspects
            )

        return self._trials.from_one_rank(index, conclude if is_winner else None)

    def is_set_off_by_nan(self, index: int) -> bool:
        """Whether this pass raises, and no longer does so once its NaN and inf are made finite."""
        first = self._trials.tracked(index, frozenset())
        if first.error is None or not first.origins:
            return False
        healed = self._trials.tracked(index, first.origins).error
        return healed is None or place_of(healed) != place_of(first.error)

    def no_repeat(self, position: int | None) -> Explanation | None:
        """After ``nonfinite`` has found nothing. ``position`` is where this rank saw a bad loss."""
        ours = self._overflowing_sum()
        if ours is None and position is not None:
            ours = wording.transient(
                Culprit(position, self._trials.team.rank, bool(self._trials.team.groups))
            )
        found = next(
            filter(None, self.lockstep.together(lambda: ours)), wording.transient(Culprit())
        )
        return found if self.lockstep.is_complete else None

    # The steps. In each, any rank may run any number of passes.

    def _checked_survey(self) -> tuple[int | None, bool]:
        """The first bad pass, and whether the good ones before it can be repeated.

        Another loss than in training may come from ``torch.compile``, whose dropout is not that of
        an eager pass. So such a pass is judged by two more, which must agree with each other.
        """
        first = self._trials.survey()
        error = None if first is None else self._trials.outcomes[first].error
        if error is not None and not self.is_set_off_by_nan(first or 0):
            raise error
        for index, (one, found) in enumerate(
            zip(self._trials.passes, self._trials.outcomes, strict=False)
        ):
            is_known = one.losses and found.loss_is_finite and not found.is_bad
            if is_known and not are_same_losses(one.losses, found.losses):
                self._trials.rerunner.undo.keeps_logs = False
                again, last = (self.lockstep.run(index, records=True).losses for _ in range(2))
                is_finite = all(map(math.isfinite, again))
                return first, not is_finite or are_same_losses(again, last)
        return first, True

    def _locate(self, index: int) -> _Located:
        origin, repeats = None, True
        with self.lockstep.surviving():
            with looking_up(self._trials.model) as self._odd_rows:
                outcome = self._trials.tracked(index, frozenset())
            origin, repeats = self._harmful(index, outcome.origins), outcome.is_bad
        doubt = len(Doubt) if origin is None else origin.doubt
        # A mean makes NaN of finite numbers only if there are none.
        is_empty = origin is not None and origin.site.operator in _MEANS and origin.value == "NaN"
        is_empty |= self._trials.outcomes[index].is_empty
        return _Located(doubt, self._trials.team.rank, origin, repeats, is_empty)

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

        with self._trials.rerunner.scaled([(each.parameter, 1 / each.times) for each in grown]):
            is_bad, shrunk_peaks = on_winner(lambda: self._trials.with_peaks(index)) or (True, {})
        if is_bad:
            return None
        if self._weights.history.course.is_calm and (
            rows := on_winner(lambda: self._bad_rows(index))
        ):
            with self._trials.rerunner.scaled([(each.parameter, 2.0) for each in grown]):
                if not on_winner(lambda: self._trials.fails_without(index, rows)):
                    return None
        _, peaks = on_winner(lambda: self._trials.with_peaks(index)) or (True, {})
        return self._weights.diverged(grown, peaks, shrunk_peaks, origin)

    def _bad_weight(self, index: int, origin: Origin, condition: Condition) -> Explanation:
        found = self._weights.broken(origin.name or "", condition, origin.value)
        table = origin.site.module or ""
        ids = self._odd_rows.nonfinite.get(table)
        if found.cause == "weights" and ids and (rows := self._bad_rows(index)):
            return wording.table_rows(self._trials.culprit(index, rows), table, ids, origin)
        return found

    def _absurd(self, condition: Condition) -> str | None:
        """A finite weight that is too large to be meant. A NaN would have been the origin."""
        return next((name for name, p in condition.broken.items() if not worst_value(p)), None)

    def _table_of_zeros(self, index: int) -> str | None:
        """The embedding whose rows of zeros make the pass fail, if they do."""
        if self._odd_rows.zero:
            with looking_up(self._trials.model, fills_zeros=True):
                if not self.lockstep.run(index).is_bad:
                    return next(iter(self._odd_rows.zero))
        return None

    def _bad_rows(self, index: int, suspects: Sequence[int] = ()) -> list[int] | None:
        """They are searched for only once."""
        if index not in self._found_rows:
            self._found_rows[index] = self._trials.rows(
                index, lambda outcome: outcome.is_bad, suspects
            )
        return self._found_rows[index]

    def _harmful(self, index: int, origins: frozenset[Origin]) -> Origin | None:
        """Of those that arrive together, the first that still arrives with the others healed."""
        ordered = sorted(origins, key=lambda origin: (origin.doubt, origin.order, str(origin)))
        for origin in ordered[:_MOST_TRIALS] if len(ordered) > 1 else ():
            if origin in self._trials.tracked(index, origins - {origin} - origin.masks).origins:
                return origin
        return next(iter(ordered), None)

    def _overflowing_sum(self) -> Explanation | None:
        sums: dict[torch.Tensor, float] = defaultdict(float)
        for outcome in self._trials.outcomes:
            for parameter, norm in outcome.norms:
                sums[parameter] += norm
        for name, parameter in self._trials.model.named_parameters():
            if parameter in sums and sums[parameter] > torch.finfo(parameter.dtype).max:
                return wording.overflowing_sum(without_wrappers(name), parameter.dtype)
        return None
