"""Means that are never divided by their window, or are divided by it twice.

A sum of two passes may be meant, and so may one of unlike losses, or of a number of passes that
varies. So all passes must be of one loss, and most windows of one length. A step whose condition
is inverted leaves a pattern of its own, and so does a loss that is passed as its own gradient.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from gradgate._log.wording import counted
from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.windows import (
    by_loss,
    is_about,
    is_rescaled,
    is_whole,
    main_terms,
    share_of,
)
from gradgate.torch._passes.nodes import BY_CLASS
from gradgate.torch._watch.events import SAME_SHARE, Backward, Slot, Step
from gradgate.torch._watch.watcher import Watcher

_MOST_SITES, _RECENT = 256, 256
_LEAST = 3


@dataclass
class _Loss:
    lengths: Counter[int] = field(default_factory=Counter)
    wrong: dict[tuple[int, bool], Tally] = field(default_factory=dict)
    """By the window's length, and by whether it was divided twice."""
    line: str | None = None
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT))
    """The lengths of the last windows."""
    where: str = ""
    divisors: Counter[int | None] = field(default_factory=Counter)
    """The whole number by which each window's means were divided, if any."""

    @property
    def unused_divisor(self) -> int | None:
        """A divisor of 3 or more that every window had, though none was that long."""
        divisor = next(iter(self.divisors)) if len(self.divisors) == 1 else None
        is_unused = divisor is not None and divisor > max(2, *self.lengths)
        return divisor if is_unused and self.lengths.total() >= _LEAST else None

    @property
    def inverted(self) -> int | None:
        """The window that was meant, if it steps on all its micro-batches but one."""
        pairs = [place for place, length in enumerate(self.recent) if length == 2]
        gaps = {later - earlier for earlier, later in pairwise(pairs)}
        is_regular = len(pairs) >= 3 and len(gaps) == 1 and max(self.recent) == 2
        return min(gaps) + 1 if is_regular and min(gaps) > 1 else None


class WindowScale(Check):
    code, topic = "window-scale", "window"

    def __init__(self, watcher: Watcher) -> None:
        self._losses: dict[tuple[int, int], _Loss] = {}
        self._host: str | None = None
        self._seeded: set[float] = set()
        """A few loss values that were also the seed of their pass, as in loss.backward(loss)."""
        self._seeded_at = ""

    def after_backward(self, backward: Backward, slots: Sequence[Slot]) -> None:
        loss = backward.loss
        if loss and backward.factor != 1 and math.isclose(backward.factor, abs(loss), rel_tol=1e-6):
            self._seeded_at = backward.place.where
            self._seeded.update([loss][: _LEAST - len(self._seeded)])
        elif backward.place.where == self._seeded_at and backward.factor:
            self._seeded.clear()

    def after_step(self, step: Step) -> None:
        groups = by_loss(step)
        if is_rescaled(step) or len(self._losses) >= _MOST_SITES:
            return
        for key, passes in groups.items():
            if any(each.used_by for each in passes) or not main_terms(passes[0]):
                continue
            loss = self._losses.setdefault(key, _Loss())
            loss.lengths[len(passes)] += 1
            loss.recent.append(len(passes))
            loss.where, first = step.where, passes[0]
            is_plain = first.is_divided and len(first.terms) == 1 and not first.place.in_gate
            is_plain = is_plain and len(groups) == 1 and is_whole(step)
            loss.divisors[first.terms[0].divisor if is_plain else None] += 1
            if (is_twice := _divided_twice(passes)) is not None:
                tally = loss.wrong.setdefault((len(passes), is_twice), Tally())
                tally.add(step.update, passes[0].place.where)
                self._host = "gate" if passes[0].place.in_gate else None
                if passes[0].place.in_trainer:
                    self._host = "trainer"
                    loss.line = loss.line or main_terms(passes[0])[0].where
                    self.wants_lines = loss.line is None

    def finding(self, updates: int) -> Finding | None:
        for loss in self._losses.values():
            if meant := loss.inverted:
                return self._found(
                    loss.where,
                    f"The optimizer stepped after {meant - 1} of every {meant} micro-batches, so "
                    f"updates had one or two of them, and never {meant}.",
                    "invert the condition of the step.",
                    "pass accumulate=.",
                )
            for (length, is_twice), tally in loss.wrong.items():
                if 2 * tally.updates >= loss.lengths.total() and len(loss.lengths) <= 3:
                    evidence, fix = self._wording(length, is_twice, tally.of(updates))
                    with_gate = (
                        None if self._host == "gate" else "pass accumulate=, and divide by nothing."
                    )
                    return self._found(loss.line or tally.where, evidence, fix, with_gate)
            if divisor := loss.unused_divisor:
                longest = counted(max(loss.lengths), "micro-batch")
                return self._found(
                    loss.where,
                    f"The mean was divided by {divisor}, but no update had more than {longest}.",
                    f"step once in {divisor} micro-batches, or divide by their real number.",
                    "pass accumulate=, and divide by nothing.",
                )
        if len(self._seeded) >= _LEAST:
            return self._found(
                self._seeded_at,
                "Each gradient was multiplied by the value of its loss, as by loss.backward(loss).",
                "call backward() with no argument.",
            )
        return None

    def _wording(self, length: int, is_twice: bool, when: str) -> tuple[str, str]:
        means = f"The means of {length} micro-batches were"
        if is_twice:
            return (
                f"{means} divided by {length} twice {when}, so the gradient was 1/{length} of the "
                "large batch's.",
                "divide once. A Gate, a trainer and accelerator.backward do so themselves.",
            )
        fix = f"divide the loss by {length} before backward()."
        if self._host == "trainer":
            fix = (
                "with gradient_accumulation_steps, the Trainer expects this loss to be divided by "
                "num_items_in_batch. Set trainer.model_accepts_loss_kwargs = False, or add "
                "gradgate.transformers.GateCallback."
            )
        evidence = f"{means} added up and never divided {when}, so the gradient was {length} times"
        return f"{evidence} the large batch's.", fix


def _divided_twice(passes: list[Backward]) -> bool | None:
    """False if they were never divided, and None if nothing is plainly wrong."""
    length, first = len(passes), passes[0]
    # Two passes are a window only if a trainer, no_sync or a batch for each says so.
    has_own_batches = len({each.batches_before for each in passes}) == length
    is_window = has_own_batches or first.unsynced or first.place.in_trainer or first.place.in_gate
    if length < (2 if is_window else 3):
        return None
    shares = [[share_of(term, each) for term in main_terms(each)] for each in passes]
    factors = [each.factor for each in passes]
    # A term may have the window's length for its weight, in a loss that is divided.
    is_divided = any(is_about(each, 1 / length) for each in (*factors, *shares[0]))
    if not is_divided and all(any(is_about(share, 1) for share in own) for own in shares):
        return False
    if length == 2 and main_terms(first)[0].kind not in BY_CLASS:
        return None  # a squared error is often halved
    is_one_loss = len(shares[0]) == 1 or is_about(sum(factors), 1 / length)
    is_small = is_about(sum(map(max, shares)), 1 / length) and sum(factors) <= 1 + SAME_SHARE
    return True if is_small and is_one_loss else None
