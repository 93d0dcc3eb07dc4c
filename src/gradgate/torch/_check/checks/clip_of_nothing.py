"""A clip that is given no tensor, or none that ever has a gradient, beside an unclipped step.

A loop over groups of parameters may have an empty one, while its other calls clip all the rest.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._watch.events import Clip, Slot, Step
from gradgate.torch._watch.watcher import Watcher


class ClipOfNothing(Check):
    code, topic = "clip-of-nothing", "clip"

    def __init__(self, watcher: Watcher) -> None:
        self._tally = Tally()
        self._idle: Clip | None = None
        """A clip of nothing, if there was one since the last step."""
        self._was_empty = False
        self._clipped_last = 0
        """The last update in which any clip had gradients."""

    def after_clip(self, clip: Clip, slots: Sequence[Slot]) -> None:
        is_idle = not any(slot.received or slot.stamp or slot.stepped_at for slot in slots)
        # Before the first backward pass, no tensor has had a gradient yet.
        if is_idle and (clip.after is not None or not slots):
            self._idle, self._was_empty = clip, not slots

    def after_step(self, step: Step) -> None:
        idle, self._idle = self._idle, None
        if any(slot.clips for slot in step.slots):
            self._clipped_last = step.update
        elif idle is not None and any(step.norms.values()):
            self._tally.add(step.update, idle.where)

    def finding(self, updates: int) -> Finding | None:
        # A used-up iterator has clipped the first update.
        if not self._tally or self._clipped_last > self._tally.first:
            return None
        what, fix = (
            (
                "no tensor",
                "an iterator such as model.parameters() is used up by its first use. "
                "Call it anew for each clip, or keep a list.",
            )
            if self._was_empty
            else ("only tensors that never get a gradient", "clip what the optimizer holds.")
        )
        evidence = f"The clip was given {what} {self._tally.of(updates)}, so it did nothing."
        return self._found(self._tally.where, evidence, fix, "pass clip=.")
