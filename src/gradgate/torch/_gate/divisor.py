"""Keeping a window's shares on one scale: from batch to batch, and from rank to rank."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gradgate._core.windows import Budget
from gradgate.torch._distributed.status import Phase, Status
from gradgate.torch._gate.counting import ALIKE, ZERO, Basis, Count
from gradgate.torch._gate.gradient_sums import GradientSums
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.window import Verdict, Window


class Fitted(NamedTuple):
    """What is settled about a pass before it is made."""

    weight: float
    ratio: torch.Tensor | None
    """The true weight over ``weight``, where that is an estimate."""
    reduces: bool
    """Whether DDP is going to reduce in it."""
    everywhere: float
    """The window's weight on all ranks, where a budget needs that."""


class Divisor:
    """Chooses what a window's weights are divided by, and rescales the sums when that changes."""

    def __init__(self, parts: Parts, store: GradientSums) -> None:
        self._parts, self._ranks, self._store = parts, parts.ranks, store

    def fit(self, window: Window, weight: float, count: Count | None, left: int | None) -> Fitted:
        """For one more pass. With a ``count``, ``weight`` is the share of a batch that it is."""
        batches, ratio, found = weight, None, None
        if count is not None and batches and count.size:
            self._note_form(window, count.form, count.basis)
        while found is None:  # the ranks may find that their losses are unlike
            if count is not None and batches:
                weight, ratio = window.weigh(count, batches)
            found = self._fit(window, weight, left)
        return Fitted(weight, ratio, *found)

    def agree(self, window: Window | None, phase: Phase) -> Status:
        """With the other ranks, between two passes."""
        while (status := self._exchange(window, _status(phase, window))) is None:
            pass
        return status

    def wait_for_ranks(self, window: Window | None, phase: Phase) -> Status:
        """Take part in the other ranks' exchanges, until none is at a micro-batch."""
        while (status := self.agree(window, phase)).any_in(Phase.BATCH):
            pass
        return status

    def _note_form(self, window: Window, form: int, basis: Basis) -> None:
        if window.form in (form, ALIKE) or (window.form and form == ZERO):
            return
        if window.form in (0, ZERO) and form != ALIKE:
            window.count_by(form, basis)
        else:
            self._count_alike(window)

    def _count_alike(self, window: Window) -> None:
        """A budget stays in the units of the first loss, and so do sums that the ranks share."""
        if window.form not in (0, ZERO):
            self._parts.health.note_unlike_losses()
            self._parts.shares.pass_over_window()
        window.count_alike(not (self._ranks.shares_divisor or isinstance(window.policy, Budget)))
        if window.unit == 1:
            window.weighting.forget_usual()

    def _fit(self, window: Window, weight: float, left: int | None) -> tuple[bool, float] | None:
        """Fit the divisor to this weight, with the other ranks if the pass will communicate.

        Returns ``reduces`` and ``everywhere``; or None if the weight has changed meanwhile.
        """
        ranks, has_budget = self._ranks, isinstance(window.policy, Budget)
        divisor, must_agree = window.weighting.propose(window.weights, weight, left)
        total = sum(window.weights) + weight if has_budget or ranks.groups else 0.0
        if not (must_agree or ranks.ddp.may_reduce or (ranks.groups and has_budget)):
            self._use(window, divisor)
            return False, total
        closes = left == 1 or window.policy._next_fills(len(window.weights))
        phase = Phase.CLOSE if closes else Phase.BATCH
        status = self._exchange(
            window, Status(phase, before_backward=True, divisor=divisor, weight=total)
        )
        if status is None:
            return None
        window.is_agreed = closes and not status.any_in(Phase.BATCH)
        return bool(status.will_reduce.all()), float(status.weight.sum())

    def _use(self, window: Window, divisor: float) -> None:
        weighting = window.weighting
        if weighting.divisor and divisor != weighting.divisor:
            self._store.scale(weighting.divisor / divisor)
        weighting.divisor = divisor

    def _exchange(self, window: Window | None, ours: Status) -> Status | None:
        """The greatest divisor is safe from overflow on every rank, so all take that.

        If the ranks' losses are unlike, all count alike and return None, to exchange again.
        """
        status = self._ranks.agree(
            ours._replace(
                parameters=len(self._parts.parameters.tensors),
                has_window=window is not None,
                batches=(len(window.weights) if window else 0) + ours.before_backward,
                terms=window.columns if window else 0,
                keys=window.form if window and not self._ranks.shares_divisor else 0,
            )
        )
        if len(forms := set(map(int, status.keys)) - {0}) > 1:
            if window is not None and window.form:
                forms.discard(ZERO)
                self._note_form(window, forms.pop() if len(forms) == 1 else ALIKE, Basis.LOSS)
            return None
        self._ranks.note_active(status.batches > 0)
        if window is not None:
            with self._ranks.together():  # the other ranks are about to reduce
                self._use(window, float(status.divisor.max()))
            window.columns = int(status.terms.max())
        return status


def _status(phase: Phase, window: Window | None) -> Status:
    if window is None:
        return Status(phase)
    has_failed = window.verdict is Verdict.FAILED
    divisor, weight = window.weighting.divisor, sum(window.weights)
    return Status(phase, divisor=divisor, weight=weight, failed=has_failed)
