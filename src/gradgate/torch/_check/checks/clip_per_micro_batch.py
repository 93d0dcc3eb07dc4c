"""A clip on a sum that more micro-batches are then added to, or the other ranks' gradients.

A loop that clips each batch and moves it to a buffer of its own, as DP-SGD does, clears the sum.
One that clips a first loss before it adds a second does so at another line, and only once.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from gradgate._log.wording import counted
from gradgate.torch._check.base import Check, Pair, Tally
from gradgate.torch._check.findings import Finding
from gradgate.torch._private_ranks import is_flat_shard
from gradgate.torch._watch.events import SAME_SHARE, Clip, Slot, Step
from gradgate.torch._watch.watcher import Watcher

_KEPT = 16
"""The updates that the ranks compare."""


class ClipPerMicroBatch(Check):
    code, topic = "clip-per-micro-batch", "clip"

    def __init__(self, watcher: Watcher) -> None:
        self._tally = Tally()
        self._early = self._changed = 0
        self._at_clip: dict[Slot, bytes] = {}
        self._clips: list[dict[str, Any]] = []

    def after_clip(self, clip: Clip, slots: Sequence[Slot]) -> None:
        if len(self._clips) < _KEPT:
            self._at_clip.update({slot: slot.sample for slot in slots})

    def _note_for_ranks(self, step: Step) -> None:
        clipped = [slot for slot in step.slots if slot.clips and slot in self._at_clip]
        if clipped and len(self._clips) < _KEPT:
            clip = clipped[0].clips[-1][0]
            has_shards = any(is_flat_shard(step.slots[slot]) for slot in clipped)
            self._clips.append(
                {
                    "where": clip.where,
                    "at_clip": _checksum(map(self._at_clip.pop, clipped)),
                    "at_step": _checksum(slot.sample for slot in clipped),
                    "edited": any(slot.edited_after_clip for slot in clipped),
                    "norm_of_shards": clip.norm if has_shards else None,
                }
            )

    def shared(self) -> Any:
        return self._clips

    @classmethod
    def compare(cls, pair: Pair) -> Finding | None:
        for ours, theirs in zip(pair.first, pair.second, strict=False):
            were_joined = (
                ours["at_clip"] != theirs["at_clip"] and ours["at_step"] == theirs["at_step"]
            )
            norms = ours["norm_of_shards"], theirs["norm_of_shards"]
            if were_joined and ours["edited"]:
                what = "their own gradients, and averaged them only afterwards"
                fix = "clip after the all-reduce, just before the step."
            elif None not in norms and abs(norms[0] - norms[1]) > SAME_SHARE * max(norms):
                what = f"by the norms of their own shards, {norms[0]:.3g} and {norms[1]:.3g}"
                fix = "call the FSDP wrapper's clip_grad_norm_, or that of gradgate.torch."
            else:
                continue
            return cls._found(
                ours["where"], f"Ranks {pair.ranks} clipped {what}.", fix, "pass clip=."
            )
        return None

    def after_step(self, step: Step) -> None:
        self._note_for_ranks(step)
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


def _checksum(samples: Iterable[bytes]) -> int:
    return zlib.crc32(b"".join(samples))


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
