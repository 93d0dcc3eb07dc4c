"""Means that are never divided by their window, or are divided by it twice.

A sum of two passes may be meant, and so may one of unlike losses, or of a number of passes that
varies. So all passes must be of one loss, and most windows of one length.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.windows import by_loss, is_rescaled, main_terms
from gradgate.torch._passes.nodes import BY_CLASS
from gradgate.torch._watch.events import SAME_SHARE, Backward, Step
from gradgate.torch._watch.watcher import Watcher

_MOST_SITES = 256
_SMOOTHED = 0.75
"""Label smoothing takes up to this much less than the whole of a cross-entropy's share."""


@dataclass
class _Loss:
    lengths: Counter[int] = field(default_factory=Counter)
    wrong: dict[tuple[int, bool], Tally] = field(default_factory=dict)
    """By the window's length, and by whether it was divided twice."""
    line: str | None = None


class WindowScale(Check):
    code, topic = "window-scale", "window"

    def __init__(self, watcher: Watcher) -> None:
        self._losses: dict[tuple[int, int], _Loss] = {}
        self._host: str | None = None

    def after_step(self, step: Step) -> None:
        groups = by_loss(step)
        if is_rescaled(step) or len(self._losses) >= _MOST_SITES:
            return
        for key, passes in groups.items():
            if any(each.used_by for each in passes) or not main_terms(passes[0]):
                continue
            loss = self._losses.setdefault(key, _Loss())
            loss.lengths[len(passes)] += 1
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
            for (length, is_twice), tally in loss.wrong.items():
                if 2 * tally.updates >= loss.lengths.total() and len(loss.lengths) <= 3:
                    evidence, fix = self._wording(length, is_twice, tally.of(updates))
                    with_gate = (
                        None if self._host == "gate" else "pass accumulate=, and divide by nothing."
                    )
                    return self._found(loss.line or tally.where, evidence, fix, with_gate)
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
    terms = [max(main_terms(each), key=lambda term: term.share) for each in passes]
    total, factors = sum(term.share for term in terms), [each.factor for each in passes]
    if all(_is_about(f, 1) for f in factors) and all(_is_most_of(t.share, 1) for t in terms):
        return False
    may_be_halved = length == 2 and terms[0].kind not in BY_CLASS  # as a squared error often is
    is_small = _is_about(total, 1 / length) or (
        all(_is_about(f, length**-2) for f in factors) and _is_most_of(total, 1 / length)
    )
    is_divided = sum(factors) <= 1 + SAME_SHARE
    is_one_loss = len(main_terms(first)) == 1 or _is_about(sum(factors), 1 / length)
    return True if is_small and is_divided and is_one_loss and not may_be_halved else None


def _is_about(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=SAME_SHARE)


def _is_most_of(value: float, whole: float) -> bool:
    return _SMOOTHED * whole <= value <= (1 + SAME_SHARE) * whole
