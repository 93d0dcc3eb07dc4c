"""A clip that follows an unclipped step, with no backward pass in between.

A second clip that only logs the norm, or one in an iteration that skipped its batch, is not that.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding, short
from gradgate.torch._watch.events import Clip, Slot, Step
from gradgate.torch._watch.watcher import Watcher


class ClipAfterStep(Check):
    code, topic = "clip-after-step", "clip"

    def __init__(self, watcher: Watcher) -> None:
        self._tally = Tally()
        self._update = 0
        self._greatest = self._limit = 0.0
        self._stepped_at = ""

    def after_step(self, step: Step) -> None:
        self._update = step.update

    def after_clip(self, clip: Clip, slots: Sequence[Slot]) -> None:
        stepped = [slot for slot in slots if slot.was_clipped is not None]
        if not stepped or any(slot.was_clipped for slot in stepped):
            return
        passes = 0 if clip.after is None else clip.after.number
        if any(slot.edited or slot.stepped_after < passes for slot in stepped):
            return
        # Gradients that no step has used may be for an optimizer that starts late.
        if any(not each.used_by for slot in slots for each in slot.passes[-1:]):
            return
        self._tally.add(self._update, clip.where)
        self._stepped_at = self._stepped_at or str(stepped[0].stepped_at)
        if clip.norm is not None and clip.norm > max(self._greatest, clip.limit):
            self._greatest, self._limit = clip.norm, clip.limit

    def finding(self, updates: int) -> Finding | None:
        if not self._tally:
            return None
        evidence = f"The clip ran after the step {self._tally.of(updates)}"
        if self._greatest:
            evidence += f", so norms up to {self._greatest:.3g} passed a limit of {self._limit:g}"
        return self._found(
            self._tally.where,
            f"{evidence}.",
            f"clip between the last backward() and the step at {short(self._stepped_at)}.",
            "pass clip=.",
        )
