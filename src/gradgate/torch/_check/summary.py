"""What the checker saw, in two lines that a user can hold against what they meant."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradgate._log.wording import counted
from gradgate.torch._check.windows import (
    alike,
    is_about,
    is_rescaled,
    main_terms,
    rate_of,
    share_of,
    uneven,
)
from gradgate.torch._watch.events import Listener, Step

_MOST_OPTIMIZERS = 8
_KEPT = 64


class _Course:
    """The steps of one optimizer."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.steps = self.skipped = self.shrunk = 0
        self.windows: Counter[int] = Counter()
        self.weightings: Counter[str] = Counter()
        self.factors: list[float] = []
        self.clip: str | None = None
        self.rates: list[float] = []
        """The first, the greatest, the least since then, and the last."""

    def add(self, step: Step) -> None:
        self.steps += 1
        decision = step.decision
        self.windows[(decision and decision.batches) or len(step.window)] += 1
        weighting, factor = _weighting(step)
        self.weightings[weighting] += 1
        if factor is not None and len(self.factors) < _KEPT:
            self.factors.append(factor)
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
            "factors": course.factors,
            "clip": course.clip
            and f"{course.clip}, which acted in {course.shrunk:,} of {course.steps:,}",
            "skipped": course.skipped,
            "rates": course.rates,
        }


def lines(seen: Sequence[dict[str, Any] | None], ranks: int) -> list[str]:
    """From the facts of a job's ranks."""
    if not (known := [facts for facts in seen if facts is not None]):
        return []
    facts = known[0]
    usual, *others = facts["windows"]
    window = counted(usual, "micro-batch") if usual else "no micro-batch with a gradient"
    if others:
        least, most = min(others), max(others)
        window += f" (at times {least:,}{f' to {most:,}' * (most > least)})"
    on_ranks = f"on each of {ranks} ranks" if ranks > 1 else "on 1 rank"
    skipped = f" Skipped: {facts['skipped']:,}." if facts["skipped"] else ""
    return [
        f"Update{facts['whose']}: {window} {on_ranks}. Loss: {_loss(known)}.",
        f"Clip: {facts['clip'] or 'none before a step'}. Rate: {_course(facts['rates'])}.{skipped}",
    ]


def _weighting(step: Step) -> tuple[str, float | None]:
    """By the first term of each pass. The number is the factor on this rank's mean, if any."""
    found = [(terms[0], each) for each in step.window if (terms := main_terms(each))]
    if step.decision is not None and step.decision.batches and step.decision.weights is None:
        return "weighted by the callback", None
    if not found or len(found) < len(step.window):
        return "not recognised", None
    shares, counts = [share_of(*each) for each in found], [term.targets for term, _ in found]
    by_hand = ", then changed by hand" * is_rescaled(step)
    if len({each.place.site for each in step.window if not each.unsynced}) > 1:
        return f"{len(found)} losses, added up{by_hand}", None
    by_target = alike([share / count for share, count in zip(shares, counts, strict=True)])
    if by_target and is_about(sum(shares), sum(counts)) and max(counts) > 1:
        return f"the sum over all targets{by_hand}", None
    if not (by_target or alike(shares)):
        return f"micro-batches of unequal weight{by_hand}", None
    kind = "the mean over {whose} targets" if by_target or not uneven(counts) else "a mean of means"
    if len(main_terms(found[0][1])) > 1 and not is_about(sum(shares), 1):
        return f"{kind}, in several terms{by_hand}", None
    return f"{kind}{{times}}{by_hand}", sum(shares)


def _loss(ranks: Sequence[dict[str, Any]]) -> str:
    """A rank with more targets than the others has a greater factor, if all targets weigh alike."""
    updates = list(zip(*(each["factors"] for each in ranks), strict=False))
    factor = statistics.median(map(statistics.fmean, updates)) if updates else 1.0
    whose = "each rank's" if len(ranks) > 1 and all(map(alike, updates)) else "all"
    times = "" if is_about(factor, 1) else f", times {factor:.3g}"
    return str(ranks[0]["weighting"]).format(whose=whose, times=times)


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
