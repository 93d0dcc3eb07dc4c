"""What several checks read off a step's window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradgate.torch._passes.nodes import BY_CLASS
from gradgate.torch._watch.events import SAME_SHARE, Backward, Step, Term

_SMOOTHED = 0.75
_UNEVEN = 1.1
"""The least ratio of two counts that is worth a finding."""


def main_terms(backward: Backward) -> list[Term]:
    """Beside one of PyTorch's losses, a bare mean is likely a regulariser."""
    return [term for term in backward.terms if term.named] or backward.terms


def share_of(term: Term, backward: Backward) -> float:
    """The term's share, including the part that label smoothing has split off."""
    is_smoothed = term.kind in BY_CLASS and _SMOOTHED <= term.share / (backward.factor or 1) < 1
    return backward.factor if is_smoothed else term.share


def is_about(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=SAME_SHARE)


def by_loss(step: Step) -> dict[tuple[int, int], list[Backward]]:
    """Group the window's passes by their line, their head and their loss operators."""
    unsynced = any(each.unsynced for each in step.window)
    groups: dict[tuple[int, int], list[Backward]] = {}
    for each in step.window:
        site = 0 if unsynced else each.place.site
        kinds = tuple(term.kind for term in main_terms(each))
        groups.setdefault((hash((site, kinds)), each.nearest), []).append(each)
    return groups


def is_whole(step: Step) -> bool:
    """False if a part of the window was cleared, as for a bad batch."""
    sites = {each.place.site for each in step.window}
    return not any(each.place.site in sites for slot in step.slots for each in slot.cleared)


def is_rescaled(step: Step) -> bool:
    """Whether the program or a callback has changed the sums after the passes."""
    if (decision := step.decision) is not None and decision.batches:
        return decision.weights is None
    return step.edited


def alike(shares: Sequence[float]) -> bool:
    finite = all(0 < share < math.inf for share in shares)
    return finite and max(shares) <= min(shares) * (1 + SAME_SHARE)


def uneven(counts: Sequence[int]) -> bool:
    return max(counts) >= _UNEVEN * min(counts)


def rate_of(optimizer: Any) -> float | None:
    """The greatest of its groups' learning rates."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return None if not rates or any(rate is None for rate in rates) else max(map(float, rates))
