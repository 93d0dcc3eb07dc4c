"""The open window, and the backward passes that fill it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from gradgate._core.schedule import as_schedule
from gradgate._core.windows import Budget, WindowPolicy
from gradgate.torch._distributed.status import Phase
from gradgate.torch._gate.counting import Basis, Count, Counter
from gradgate.torch._gate.divisor import Divisor
from gradgate.torch._gate.gradient_sums import LONG_WINDOW, GradientSums
from gradgate.torch._gate.metrics import Metrics
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.weighting import (
    Circumstances,
    GuessedWeighting,
    Weighting,
    Weights,
)
from gradgate.torch._gate.window import Verdict, Window
from gradgate.torch._gate.window_sums import WindowSums
from gradgate.torch._passes import graphs

Losses = Mapping[Any, torch.Tensor]


class Accumulator:
    """The only owner of the open window, from ``open`` until ``hand_over`` or ``discard``."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._ranks = parts, parts.ranks
        self.store = GradientSums(parts.parameters, parts.options.accumulate_dtype)
        parts.ranks.take_control(parts.parameters.tensors, self.store.widens)
        self.store.monitor.moved_in_forward = (
            parts.ranks.ddp.moves_gradients or parts.ranks.fsdp.moves_gradients
        )
        if parts.ranks.fsdp.moves_gradients:
            self.store.monitor.watch_forward(parts.ranks.model)
        self.store.monitor.watch_steps(parts.stepper.optimizers)
        self.schedule = as_schedule(parts.options.accumulate)
        self.window: Window | None = None
        self.usual_weight: float | None = None
        """The last window's mean weight, from which the next window's total is guessed."""
        self.last_basis: Basis | None = None
        self._metric_names: list[str] = []
        """Those that all ranks know, in an order that they share."""
        self._counter, self._divisor = Counter(parts.parameters), Divisor(parts, self.store)

    def policy(self, epochs: int, updates: int) -> WindowPolicy:
        """When the open window ends, or else the next one."""
        return self.schedule._policy(epochs, updates) if self.window is None else self.window.policy

    def next_batch_fills(self, epochs: int, updates: int) -> bool:
        count = 0 if self.window is None else len(self.window.weights)
        return self.policy(epochs, updates)._next_fills(count)

    def prepare_ddp(self, epochs: int, updates: int, is_last: bool = False) -> None:
        """Tell DDP whether to reduce in the batch that the user may run next."""
        if (ddp := self._ranks.ddp) and not self._parts.closed:
            ddp.set_sync(is_last or self.next_batch_fills(epochs, updates))

    def admit(self, epochs: int, updates: int, is_weighted: bool) -> Window:
        """The window for one more batch from ``backward``: the open one, or a new one."""
        if (window := self.window) is None:
            basis = Basis.GIVEN if is_weighted else Basis.LOSS
            return self.open(self.schedule._policy(epochs, updates), basis)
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
        self, policy: WindowPolicy, basis: Basis, weighting: Weighting | None = None
    ) -> Window:
        """Without a ``weighting``, the window's total weight is guessed."""
        parts = self._parts
        parts.parameters.refresh()
        parts.ranks.before_window(parts.parameters.tensors)
        parts.health.start_window()
        parts.shares.start_window()
        self.store.monitor.before_batch(opens=True)
        self.store.start()
        scale = parts.scale.current()
        weighting = weighting or self.guessed(policy, scale)
        self.window = Window(policy, weighting, basis, scale)
        return self.window

    def guessed(self, policy: WindowPolicy, scale: torch.Tensor | None) -> GuessedWeighting:
        ranks, store = self._ranks, self.store
        known = Circumstances(
            self.usual_weight,
            ranks.size,
            ranks.shares_divisor,
            scale is not None,
            store.has_float16,
            store.sums_in_float16,
        )
        return GuessedWeighting(policy, known)

    def count(self, loss: torch.Tensor, batch: Any, policy: WindowPolicy) -> Count:
        """For a loss without a weight. A budget must know the count, and so may wait for it."""
        is_alone = policy._next_fills(0) and not self._ranks.groups
        count = self._counter.count(loss, batch, self.usual_weight, is_alone)
        return count.exact() if isinstance(policy, Budget) else count

    def add(
        self,
        losses: Losses,
        weights: Weights,
        position: int | None,
        left: int | None,
        options: Mapping[str, Any],
        count: Count | None = None,
        metrics: Metrics | None = None,
    ) -> list[Any]:
        """Backpropagate one batch into the window. Returns the values of the losses that count.

        ``weights`` has the keys of ``losses``, and its first is the batch's weight. A pass that
        is run only for FSDP's collectives has no ``position``. ``left`` counts this batch and those
        that can still follow it, if that is known. ``options`` are for ``Tensor.backward``.
        With a ``count``, ``weights`` only say which share of a batch the pass is.
        """
        window, ranks, weight = self.window, self._ranks, next(iter(weights.values()))
        assert window is not None
        if window.weights:
            self._parts.parameters.refresh(only_if_grown=True)
            self.store.note_joined()
            self._refuse_unscaled()
            self.store.monitor.before_batch(opens=False)
        batches, earlier = weight, len(window.weights)
        weight, ratio, reduces, everywhere = self._divisor.fit(window, weight, count, left)
        if count is not None and batches:
            weights = dict.fromkeys(weights, weight)
        is_reducing = reduces
        try:
            if count is not None and batches and self._parts.shares.looks:
                is_last = left == 1 or window.policy._next_fills(0)
                if earlier or ranks.groups or not is_last:
                    self._parts.shares.note(losses.values(), weight, ratio)
            if earlier >= LONG_WINDOW:
                self.store.absorb(is_long=not reduces)
            if reduces:
                self.store.round_long_sums()
            shares = window.weighting.shares(weights)
            with ranks.in_pass(reduces):
                self._backward(window, losses, shares, ratio, weight, position, left == 1, options)
            if reduces:
                ranks.ddp.check_finished()
            is_reducing = False
            if ranks.groups:
                ranks.after_backward(reduces)
                if ranks.fsdp.holds_gradients and isinstance(window.weighting, GuessedWeighting):
                    window.weighting.is_pinned = True
            values = window.note_losses(losses, weights, position, ratio)
            window.batches += batches * bool(weight)
            window.note_pass(weight, left == 1, everywhere)
            if metrics:
                window.note_metrics(metrics, ratio)
            self._after_pass(window)
            self._parts.buffers.after_batch(values)
        except BaseException as error:
            if len(window.weights) == earlier and ranks.groups and not ranks.fsdp:
                window.note_pass(0.0, left == 1, everywhere)
            self._fail(window, error, reduces, is_reducing)
            raise
        return values

    def _after_pass(self, window: Window) -> None:
        store, ranks = self.store, self._ranks
        store.after_pass()
        if ranks.fsdp.moves_gradients and len(window.weights) >= LONG_WINDOW:
            store.absorb(is_long=True)
        if window.is_due:
            store.round_long_sums()
        if not window.is_due or (ranks.groups and not (ranks.ddp.synced or ranks.fsdp)):
            store.separate_new_gradients()
        store.monitor.after_batch()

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
            status = self._divisor.wait_for_ranks(window, phase)
            if window is None and status.has_window.any():
                window = self.open(policy, self.last_basis or Basis.LOSS)
            all_flush = not status.any_in(Phase.CLOSE)
        if window is not None:
            window.is_due = window.awaits_step = window.is_agreed = True
            window.all_flush = all_flush
        return window is not None

    def weight_on_all_ranks(self) -> float:
        """Of the open window, between two passes. It is inf once a pass has failed on any rank."""
        assert self.window is not None
        if not self._ranks.groups:
            return math.fsum(self.window.weights)
        status = self._divisor.wait_for_ranks(self.window, Phase.CLOSE)
        self.store.monitor.remember()  # the sums may have got another divisor
        return math.inf if status.failed.any() else float(status.weight.sum())

    def close(self) -> WindowSums:
        """The window's sums over all ranks. It stays open until ``hand_over`` or ``discard``."""
        assert self.window is not None
        self._parts.parameters.refresh()
        spread = self._parts.shares.spread()
        return WindowSums(self.window, self.store, self._ranks, self._metric_names, spread)

    def hand_over(self, sums: WindowSums) -> None:
        """The decision on these sums stands, and they now belong to its update."""
        if sums.totals.weight:
            self.usual_weight = sums.totals.weight / sums.totals.batches
        self._metric_names = sums.metric_names
        self.last_basis, self.window = sums.window.basis, None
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
        self._parts.shares.pass_over_window()
        self._ranks.ddp.synced = False
        self._ranks.fsdp.forget_reduction()

    def average_now(self) -> None:
        """Give every replica the mean of their open sums, which leads to the same update."""
        self._divisor.agree(self.window, Phase.BATCH)
        with torch.no_grad(), self._ranks.together():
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
        ratio: torch.Tensor | None,
        weight: float,
        position: int | None,
        is_last: bool,
        options: Mapping[str, Any],
    ) -> None:
        parts, fsdp, is_first = self._parts, self._ranks.fsdp, not window.weights
        watches_steps = is_first and parts.coverage.samples
        measures = position is not None and parts.health.is_due
        scale = window.scale
        if ratio is not None:
            scale = ratio if scale is None else ratio * scale.to(ratio.device)
        if not (fsdp or watches_steps or measures):
            self.backpropagate(losses, shares, scale, options)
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
                factor = 1.0 if ratio is None else ratio.item()
                every = [*(share * factor for share in shares.values()), *[0.0] * absent]
                measuring = parts.health.measuring(position, weight * factor, every, window.scale)
                stack.enter_context(measuring)
            self.backpropagate(losses, shares, scale, options)

    def _fail(self, window: Window, error: BaseException, reduces: bool, is_reducing: bool) -> None:
        """Some gradients have this micro-batch in them and some do not, and nothing says which."""
        ranks = self._ranks
        if ranks.fsdp or not ranks.groups:
            self.discard()
            ranks.after_failed_pass(error)
            return
        # The other ranks know nothing yet. Keep in step, and all will skip at the window's end.
        window.verdict = Verdict.FAILED
        ranks.after_failed_pass(error, is_reducing)
        ranks.after_backward(reduces)
        self.store.clear()

    def _refuse_unscaled(self) -> None:
        parts = self._parts
        if parts.scale.has_unscaled(parts.stepper.every_form):
            raise RuntimeError(
                "The scaler has unscaled these gradients, and the gate would unscale them twice. "
                f"Remove {parts.host.unscaling_calls} from the loop, and give the gate clip=."
            )
