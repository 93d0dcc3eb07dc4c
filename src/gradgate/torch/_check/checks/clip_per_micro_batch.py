"""A clip on a sum that more micro-batches are then added to.

A loop that clips each batch and moves it to a buffer of its own, as DP-SGD does, clears the sum.
One that clips a first loss before it adds a second does so at another line, and only once.
"""

from __future__ import annotations

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding, counted
from gradgate.torch._watch.events import Clip, Slot, Step
from gradgate.torch._watch.watcher import Watcher


class ClipPerMicroBatch(Check):
    code, topic = "clip-per-micro-batch", "clip"

    def __init__(self, watcher: Watcher) -> None:
        self._tally = Tally()
        self._early = self._changed = 0

    def after_step(self, step: Step) -> None:
        early = {clip for slot in step.slots if slot.clips for clip in _early_clips(slot)}
        for clip in sorted(early, key=lambda clip: clip.where):
            self._tally.add(step.update, clip.where)
            self._early += 1
            self._changed += clip.changed

    def finding(self, updates: int) -> Finding | None:
        if not self._tally:
            return None
        return self._found(
            self._tally.where,
            f"The clip ran before all micro-batches were summed {self._tally.of(updates)}. Of "
            f"{counted(self._early, 'such call')}, {self._changed:,} shrank the earlier batches "
            "against the later ones.",
            "clip once, just before the step.",
            "pass clip= and accumulate=.",
        )


def _early_clips(slot: Slot) -> list[Clip]:
    fresh, early = slot.fresh, []
    for clip, _ in slot.clips:
        if (before := clip.after) is None or before not in fresh[:-1]:
            continue
        later = fresh[fresh.index(before) + 1]
        same_loop = later.place.site == before.place.site or before.unsynced
        clipped_again = slot.clips[-1][0].after is fresh[-1]
        if same_loop or (clipped_again and later.steps_before == before.steps_before):
            early.append(clip)
    return early
