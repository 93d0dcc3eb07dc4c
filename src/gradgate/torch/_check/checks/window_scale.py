"""Means that are never divided by their window, or are divided by it twice.

A sum of two passes may be meant, and so may one of unlike losses, or of a number of passes that
varies. So all passes must be of one loss, and most windows of one length. A step whose condition
is inverted leaves a pattern of its own.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._check.windows import by_loss, is_about, is_rescaled, main_terms, share_of
from gradgate.torch._passes.nodes import BY_CLASS
from gradgate.torch._watch.events import SAME_SHARE, Backward, Step
from gradgate.torch._watch.watcher import Watcher

_MOST_SITES, _RECENT = 256, 256


@dataclass
class _Loss:
    lengths: Counter[int] = field(default_factory=Counter)
    wrong: dict[tuple[int, bool], Tally] = field(default_factory=dict)
    """By the window's length, and by whether it was divided twice."""
    line: str | None = None
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT))
    """The lengths of the last windows."""
    where: str = ""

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
            loss.where = step.where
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
