"""What the checker saw, in two lines that a user can hold against what they meant."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradgate.torch._check.findings import counted
from gradgate.torch._check.windows import alike, main_terms, rate_of, uneven
from gradgate.torch._watch.events import SAME_SHARE, Listener, Step

_MOST_OPTIMIZERS = 8
_MOST_KINDS = 64


class _Course:
    """The steps of one optimizer."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.steps = self.skipped = self.clipped = self.shrunk = 0
        self.windows: Counter[int] = Counter()
        self.weightings: Counter[str] = Counter()
        self.clip: str | None = None
        self.rates: list[float] = []
        """The first, the greatest, the least since then, and the last."""

    def add(self, step: Step) -> None:
        self.steps += 1
        decision = step.decision
        self.windows[(decision and decision.batches) or len(step.window)] += 1
        weighting = _weighting(step)
        if len(self.weightings) < _MOST_KINDS or weighting in self.weightings:
            self.weightings[weighting] += 1
        if clips := {clip for slot in step.slots for clip, _ in slot.clips}:
            last = max(clips, key=lambda clip: clip.limit)
            self.clip = f"{'value' if last.is_by_value else 'norm'} {last.limit:g}"
            self.shrunk += any(clip.changed for clip in clips)
        elif decision is not None and decision.rules:
            self.clip = ", ".join(map(repr, decision.rules))
            self.shrunk += decision.report.clipped
        if (rate := rate_of(step.optimizer)) is not None:
            first, top, bottom, _ = self.rates or [rate] * 4
            self.rates = [first, max(top, rate), rate if rate > top else min(bottom, rate), rate]


class Summary(Listener):
    """Of several optimizers it describes that with the most steps, or else the largest."""

    def __init__(self) -> None:
        self._courses: dict[tuple[str, int], _Course] = {}

    def after_step(self, step: Step) -> None:
        self._course_of(step).add(step)

    def after_skip(self, step: Step) -> None:
        self._course_of(step).skipped += 1

    def _course_of(self, step: Step) -> _Course:
        key = type(step.optimizer).__name__, sum(p.numel() for p in step.slots.values())
        if key not in self._courses and len(self._courses) < _MOST_OPTIMIZERS:
            self._courses[key] = _Course(*key)
        return self._courses.get(key) or _Course(*key)

    def facts(self) -> dict[str, Any] | None:
        courses = [course for course in self._courses.values() if course.steps]
        if not courses:
            return None
        course = max(courses, key=lambda course: (course.steps, course.size))
        return {
            "whose": f" of the largest {course.name}" if len(courses) > 1 else "",
            "windows": [length for length, _ in course.windows.most_common()],
            "weighting": course.weightings.most_common(1)[0][0],
            "clip": course.clip
            and f"{course.clip}, which acted in {course.shrunk:,} of {course.steps:,}",
            "skipped": course.skipped,
            "rates": course.rates,
        }


def lines(facts: dict[str, Any] | None, ranks: int) -> list[str]:
    if facts is None:
        return []
    usual, *others = facts["windows"]
    window = counted(usual, "micro-batch", "micro-batches") if usual else "no backward()"
    if others:
        least, most = min(others), max(others)
        window += f" (at times {least:,}{f' to {most:,}' * (most > least)})"
    on_ranks = f"on each of {ranks} ranks" if ranks > 1 else "on 1 rank"
    skipped = f" Skipped: {facts['skipped']:,}." if facts["skipped"] else ""
    return [
        f"Update{facts['whose']}: {window} {on_ranks}. Loss: {facts['weighting']}.",
        f"Clip: {facts['clip'] or 'none seen'}. Rate: {_course(facts['rates'])}.{skipped}",
    ]


def _weighting(step: Step) -> str:
    """By the first term of each pass."""
    terms = [found[0] for each in step.window if (found := main_terms(each))]
    if step.decision is not None and step.decision.batches and step.decision.weights is None:
        return "weighted by the callback"
    if not terms or len(terms) < len(step.window):
        return "not recognised"
    shares, counts = [term.share for term in terms], [term.targets for term in terms]
    by_hand = ", then changed by hand" * step.edited
    if len({each.place.site for each in step.window if not each.unsynced}) > 1:
        return f"{len(terms)} losses, added up{by_hand}"
    if alike([share / count for share, count in zip(shares, counts, strict=True)]):
        if _is_about(sum(shares), sum(counts)) and max(counts) > 1:
            return f"the sum over all targets{by_hand}"
        kind = "the mean over all targets"
    elif alike(shares):
        kind = "a mean of means" if uneven(counts) else "the mean over all targets"
    else:
        return f"micro-batches of unequal weight{by_hand}"
    total = sum(shares)
    return f"{kind}{'' if _is_about(total, 1) else f', times {total:.2g}'}{by_hand}"


def _is_about(value: float, other: float) -> bool:
    return math.isclose(value, other, rel_tol=SAME_SHARE)


def _course(rates: Sequence[float]) -> str:
    if not rates:
        return "not seen"
    first, top, bottom, last = rates
    if first == top == bottom:
        return f"{first:.3g} throughout"
    turns = [("up", first, top), ("down", top, bottom), ("up", bottom, last)]
    return ", ".join(
        [f"{first:.3g}", *(f"{way} to {to:.3g}" for way, was, to in turns if to != was)]
    )
