"""The open window, and the backward passes that fill it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from gradgate._core.schedule import as_schedule
from gradgate._core.windows import Budget, WindowPolicy
from gradgate.torch._distributed.status import Phase, Status
from gradgate.torch._gate.gradient_sums import GradientSums
from gradgate.torch._gate.losses import loss_value
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.weighting import (
    Circumstances,
    GuessedWeighting,
    Weighting,
    Weights,
    sorted_keys,
)
from gradgate.torch._gate.window import LossTerm, Verdict, Window
from gradgate.torch._gate.window_sums import WindowSums
from gradgate.torch._passes import graphs

Losses = Mapping[Any, torch.Tensor]


class Accumulator:
    """The only owner of the open window, from ``open`` until ``hand_over`` or ``discard``."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._ranks = parts, parts.ranks
        self.store = GradientSums(parts.parameters, parts.options.accumulate_dtype)
        parts.ranks.take_control(self.store.widens)
        self.store.monitor.moved_in_forward = (
            parts.ranks.ddp.moves_gradients or parts.ranks.fsdp.moves_gradients
        )
        self.schedule = as_schedule(parts.options.accumulate)
        self.window: Window | None = None
        self.usual_weight: float | None = None
        """The last window's mean weight, from which the next window's total is guessed."""

    def policy(self, epochs: int, updates: int) -> WindowPolicy:
        """When the open window ends, or else the next one."""
        return self.schedule._policy(epochs, updates) if self.window is None else self.window.policy

    def next_batch_fills(self, epochs: int, updates: int) -> bool:
        count = 0 if self.window is None else len(self.window.weights)
        return self.policy(epochs, updates)._next_fills(count)

    def admit(self, epochs: int, updates: int, is_weighted: bool) -> Window:
        """The window for one more batch from ``backward``: the open one, or a new one."""
        if (window := self.window) is None:
            return self.open(self.schedule._policy(epochs, updates), is_weighted)
        if window.is_full:
            raise RuntimeError(
                f"The window of {len(window.weights)} is full. Call step() after each backward(), "
                "also after loading a state that was saved between the two, and add up the "
                "losses of one batch before passing them."
            )
        if is_weighted != window.is_weighted:
            raise ValueError(
                "This window has micro-batches both with and without weight=. Give it to all of "
                "them, or to none."
            )
        return window

    def open(
        self, policy: WindowPolicy, is_weighted: bool, weighting: Weighting | None = None
    ) -> Window:
        """Without a ``weighting``, the window's total weight is guessed."""
        parts = self._parts
        parts.parameters.refresh()
        parts.health.start_window()
        self.store.monitor.before_batch(opens=True)
        self.store.start()
        scale = parts.scale.current()
        weighting = weighting or self.guessed(policy, is_weighted, scale)
        self.window = Window(policy, weighting, is_weighted, scale)
        return self.window

    def guessed(
        self, policy: WindowPolicy, is_weighted: bool, scale: torch.Tensor | None
    ) -> GuessedWeighting:
        ranks, store = self._ranks, self.store
        known = Circumstances(
            self.usual_weight,
            ranks.size,
            ranks.shares_divisor,
            scale is not None,
            store.has_float16,
            store.sums_in_float16,
        )
        return GuessedWeighting(policy, is_weighted, known)

    def add(
        self,
        losses: Losses,
        weights: Weights,
        position: int | None,
        left: int | None,
        options: Mapping[str, Any],
    ) -> list[Any]:
        """Backpropagate one batch into the window. Returns the values of the losses that count.

        ``weights`` has the keys of ``losses``, and its first is the batch's weight. A pass that
        is run only for FSDP's collectives has no ``position``. ``left`` counts this batch and those
        that can still follow it, if that is known. ``options`` are for ``Tensor.backward``.
        """
        window, ranks, weight = self.window, self._ranks, next(iter(weights.values()))
        assert window is not None
        if window.weights:
            self._parts.parameters.refresh(only_if_grown=True)
            self.store.note_joined()
            self._refuse_unscaled()
            self.store.monitor.before_batch(opens=False)
        reduces, everywhere = self._fit_divisor(window, weight, left)
        shares = window.weighting.shares(weights)
        try:
            self._backward(window, losses, shares, weight, position, left == 1, options)
            if reduces:
                ranks.ddp.check_finished()
            self.store.absorb()
        except BaseException:
            self._fail(window, reduces, left == 1, everywhere)
            raise
        if ranks.groups:
            ranks.after_backward(reduces)
            if ranks.fsdp.holds_gradients and isinstance(window.weighting, GuessedWeighting):
                window.weighting.is_pinned = True

        values = []
        for column, key in enumerate(sorted_keys(losses) if len(losses) > 1 else losses):
            value = loss_value(losses[key], is_needed=key in shares)
            if key in shares:
                window.terms.append(LossTerm(position or 0, column, weights[key], value))
                values.append(value)
        window.keys, window.columns = window.keys or list(losses), max(window.columns, len(losses))
        _count(window, weight, left == 1, everywhere)
        if not window.is_due:
            self.store.separate_new_gradients()
        self.store.monitor.after_batch()
        self._parts.buffers.after_batch(values)
        return values

    def agree_to_close(self, phase: Phase, policy: WindowPolicy) -> bool:
        """Wait until no rank is adding to its window. Says whether any has one.

        If so, a rank without a window gets an empty one, with which it takes part in the update.
        """
        window, ranks, all_flush = self.window, self._ranks, phase == Phase.FLUSH
        if window is not None:
            self._refuse_unscaled()
            ranks.fsdp.check(ranks.size)
            self._parts.host.before_decision()
            self.store.monitor.before_close(flushed=all_flush)
            if window.is_agreed:
                return True
        # Under FSDP all ranks are at the same micro-batch, or its collectives would have hung.
        if ranks.groups and (all_flush or not ranks.fsdp):
            while (status := self._exchange(window, _status(phase, window))).any_in(Phase.BATCH):
                pass
            if window is None and status.has_window.any():
                window = self.open(policy, is_weighted=False)
            all_flush = not status.any_in(Phase.CLOSE)
        if window is not None:
            window.is_due = window.awaits_step = window.is_agreed = True
            window.all_flush = all_flush
        return window is not None

    def close(self) -> WindowSums:
        """The window's sums over all ranks. It stays open until ``hand_over`` or ``discard``."""
        assert self.window is not None
        self._parts.parameters.refresh()
        return WindowSums(self.window, self.store, self._ranks)

    def hand_over(self, sums: WindowSums) -> None:
        """The decision on these sums stands, and they now belong to its update."""
        if sums.totals.weight:
            self.usual_weight = sums.totals.weight / sums.totals.batches
        self.window = None
        self.store.monitor.end_window()

    def discard(self, warning: str | None = None) -> None:
        """``warning`` is a template for the number of micro-batches, if there were any."""
        window, self.window = self.window, None
        self.store.clear()
        if warning and window and window.weights:
            self._parts.skips.log.warn("dropped", warning.format(len(window.weights)))

    def replace(
        self, window: Window | None, sums: Mapping[torch.Tensor, torch.Tensor], stale: list[str]
    ) -> None:
        """Take a window that was loaded."""
        self.store.replace(sums, stale)
        self.window = window
        self._ranks.ddp.synced = False
        self._ranks.fsdp.forget_reduction()

    def average_now(self) -> None:
        """Give every replica the mean of their open sums, which leads to the same update."""
        self._exchange(self.window, _status(Phase.BATCH, self.window))
        with torch.no_grad():
            sums = self.store.current()
            self._ranks.average(self._parts.parameters.tensors, sums, self.store.summing_dtype)
            self.store.keep(sums)
        self.store.monitor.remember()

    def backpropagate(
        self,
        losses: Losses,
        shares: Mapping[Any, float],
        scale: torch.Tensor | None,
        options: Mapping[str, Any],
    ) -> None:
        """One backward pass for all losses. Other ranks may be waiting even if none has a share."""
        counted = [(losses[k], share) for k, share in shares.items() if losses[k].requires_grad]
        silent = [loss for key, loss in losses.items() if key not in shares]
        if counted:
            graphs.backward_terms(counted, silent if self._ranks.wrapped else [], scale, options)
        else:
            self._ranks.backward_with_zeros(silent, self._parts.parameters.tensors, options)

    def _backward(
        self,
        window: Window,
        losses: Losses,
        shares: Mapping[Any, float],
        weight: float,
        position: int | None,
        is_last: bool,
        options: Mapping[str, Any],
    ) -> None:
        parts, fsdp, is_first = self._parts, self._ranks.fsdp, not window.weights
        watches_steps = is_first and parts.coverage.samples
        measures = position is not None and parts.health.is_due
        if not (fsdp or watches_steps or measures):
            self.backpropagate(losses, shares, window.scale, options)
            return
        with ExitStack() as stack:
            if fsdp:
                is_whole_window = is_first and (is_last or window.policy._next_fills(0))
                stack.enter_context(fsdp.in_backward(is_whole_window))
            if watches_steps:
                stack.enter_context(parts.coverage.watching_backward(weight > 0))
            if measures and position is not None:
                # A loss that has weight in other batches has the share 0 in this one.
                absent = sum(map(bool, window.weighting.totals(weight))) - len(shares)
                every = [*shares.values(), *[0.0] * absent]
                stack.enter_context(parts.health.measuring(position, weight, every, window.scale))
            self.backpropagate(losses, shares, window.scale, options)

    def _fit_divisor(self, window: Window, weight: float, left: int | None) -> tuple[bool, float]:
        """Fit the divisor to this weight, with the other ranks if the pass will communicate.

        Returns whether DDP is going to reduce in it, and the window's weight on all ranks where a
        budget needs that.
        """
        ranks, has_budget = self._ranks, isinstance(window.policy, Budget)
        divisor, must_agree = window.weighting.propose(window.weights, weight, left)
        total = sum(window.weights) + weight if has_budget or ranks.groups else 0.0
        if not (must_agree or ranks.ddp.may_reduce or (ranks.groups and has_budget)):
            self._use_divisor(window, divisor)
            return False, total
        closes = left == 1 or window.policy._next_fills(len(window.weights))
        phase = Phase.CLOSE if closes else Phase.BATCH
        status = self._exchange(
            window, Status(phase, before_backward=True, divisor=divisor, weight=total)
        )
        window.is_agreed = closes and not status.any_in(Phase.BATCH)
        return bool(status.will_reduce.all()), float(status.weight.sum())

    def _use_divisor(self, window: Window, divisor: float) -> None:
        weighting = window.weighting
        if weighting.divisor and divisor != weighting.divisor:
            self.store.scale(weighting.divisor / divisor)
        weighting.divisor = divisor

    def _exchange(self, window: Window | None, ours: Status) -> Status:
        """The greatest divisor is safe from overflow on every rank, so all take that."""
        status = self._ranks.agree(
            ours._replace(
                parameters=len(self._parts.parameters.tensors),
                has_window=window is not None,
                batches=(len(window.weights) if window else 0) + ours.before_backward,
                terms=window.columns if window else 0,
            )
        )
        self._ranks.note_active(status.batches > 0)
        if window is not None:
            self._use_divisor(window, float(status.divisor.max()))
            window.columns = int(status.terms.max())
        return status

    def _fail(self, window: Window, reduces: bool, is_last: bool, everywhere: float) -> None:
        """Some gradients have this micro-batch in them and some do not, and nothing says which."""
        ranks = self._ranks
        if ranks.fsdp or not ranks.groups:
            self.discard()
            if ranks.fsdp:
                ranks.fsdp.recover(ranks.groups)
            return
        # The other ranks know nothing yet. Keep in step, and all will skip at the window's end.
        if reduces:
            ranks.ddp.finish_failed_backward()
        ranks.after_backward(reduces)
        self.store.clear()
        _count(window, 0.0, is_last, everywhere)
        window.verdict = Verdict.FAILED

    def _refuse_unscaled(self) -> None:
        parts = self._parts
        if parts.scale.has_unscaled(parts.stepper.every_form):
            raise RuntimeError(
                "The scaler has unscaled these gradients, and the gate would unscale them twice. "
                f"Remove {parts.host.unscaling_calls} from the loop, and give the gate clip=."
            )


def _count(window: Window, weight: float, is_last: bool, everywhere: float) -> None:
    """``everywhere`` is the window's weight on all ranks, with this micro-batch."""
    window.weights.append(weight)
    window.is_full = window.policy._is_full(len(window.weights), everywhere)
    window.is_due, window.awaits_step = is_last or window.is_full, True


def _status(phase: Phase, window: Window | None) -> Status:
    if window is None:
        return Status(phase)
    return Status(phase, divisor=window.weighting.divisor, weight=sum(window.weights))
