"""Telling a rank that is slow from one that cannot come, by where two stalled ranks are.

gloo holds up the thread in each collective, so a rank's stack shows where it waits. NCCL only
enqueues, so there the counts of collectives show it.
"""

from __future__ import annotations

from typing import NamedTuple

EXCHANGE = "a call of its gate, such as flush()"
_HAVE_A_ROOT = ("broadcast()", "gather()", "reduce()", "scatter()")
"""One rank may finish these before another has begun."""

REMEDY = (
    "If a rank has run out of batches or skipped one: under FSDP or SyncBatchNorm, give each rank "
    "as many, as DistributedSampler does, or pad with batches of weight 0; under DDP, end the "
    "loop with flush() on every rank, and keep collectives out of its body"
)


class RankPlace(NamedTuple):
    """Where a rank is. It goes through the store as JSON."""

    rank: int
    counts: list[int]
    """What it has started on each back end of the watched group. gloo counts sends too."""
    exact_counts: dict[str, list[int]]
    """By the name of each of its groups, the same for the back ends other than gloo."""
    may_wait: bool = False
    """Whether it is in its gate, or in a pass that has collectives."""
    call: str = ""
    """The collective that it is blocked in, where that can be seen."""
    group: str = ""
    """The group of that collective."""
    end: str = ""
    """How it has ended, if it can never use the group again."""
    gates: int = 0
    """How many it has made on the group."""
    gate_lost: str = ""
    """Why it has none of them left, if so."""

    def waits_for(self, other: RankPlace, group: str) -> bool:
        """Whether this rank has started a collective there that cannot end without the other."""
        if group not in other.exact_counts:
            return False
        pairs = zip(self.exact_counts.get(group, ()), other.exact_counts[group], strict=False)
        is_blocked = self.group == group and self.call not in _HAVE_A_ROOT
        is_alone = is_blocked and (other.group, other.call) != (group, self.call)
        return is_alone or any(ours > theirs for ours, theirs in pairs)


def absent(cause: str) -> str:
    """A rank that went ``with`` an error needs no guess at the reason."""
    return cause if " with " in cause else f"{cause}. {REMEDY}"


def why_stuck(one: RankPlace, other: RankPlace, group: str) -> str | None:
    """Why these ranks cannot go on, if that is sure. Neither has lately started a collective."""
    return _waits_in_vain(one, other, group) or _waits_in_vain(other, one, group)


def _waits_in_vain(ours: RankPlace, theirs: RankPlace, group: str) -> str | None:
    if _is_mismatch(ours, theirs, group):
        return _apart(ours, theirs)
    if not ours.waits_for(theirs, group):
        return None
    # A rank that has yet to make its next gate is only slow.
    needs_gate = not ours.gate_lost and ours.gates <= theirs.gates
    if ours.may_wait and (why := theirs.end or (needs_gate and theirs.gate_lost)):
        return absent(f"Rank {theirs.rank} {why}, while rank {ours.rank} waits for it")
    return _apart(theirs, ours) if theirs.waits_for(ours, theirs.group) else None


def _is_mismatch(ours: RankPlace, theirs: RankPlace, group: str) -> bool:
    """Whether the other rank has started another collective in the place of the one we are in."""
    if ours.group != group or ours.counts != theirs.counts or ours.call == theirs.call:
        return False
    return theirs.group == group or ours.counts == ours.exact_counts[group] != []


def _apart(blocked: RankPlace, other: RankPlace) -> str:
    return (
        f"The ranks wait for each other: rank {blocked.rank} in {blocked.call}, and rank "
        f"{other.rank} in {other.call or 'another collective'}. {REMEDY}"
    )
