"""Targets that weigh unequally: a mean of means, or a short window that is divided as a full one.

Only those two patterns count, as other weights may be meant. Passes from different lines, through
different heads or of different operators are different losses, and are not compared. Ranks
that each take their own mean are a mean of means too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradgate._log.wording import counted
from gradgate.torch._check.base import Check, Pair, Tally
from gradgate.torch._check.findings import Finding, short
from gradgate.torch._check.windows import alike, by_loss, is_rescaled, is_whole, main_terms, uneven
from gradgate.torch._watch.events import Backward, Slot, Step, Term
from gradgate.torch._watch.ledger import LONGEST_WINDOW
from gradgate.torch._watch.watcher import Watcher

_KEPT = 64
"""The updates that the ranks compare."""
_FIX = "multiply each mean by its count of targets, over the total of the window and all ranks."
_WITH_GATE = "pass that count as weight=. It reads the count of a plain mean by itself."
_MOST_SITES = 256


@dataclass
class _Means:
    """The windows of one loss."""

    windows: int = 0
    unequal: int = 0
    """The windows whose micro-batches had different counts."""
    uneven: Tally = field(default_factory=Tally)
    """The unequal windows whose micro-batches still had equal shares."""
    one_smaller: int = 0
    """The uneven windows in which just one batch was smaller, as at an epoch's end."""
    worst: tuple[int, int] = (1, 1)

    def add(self, terms: Sequence[Term], update: int, where: str) -> None:
        counts = [term.targets for term in terms]
        least, most = min(counts), max(counts)
        self.windows += 1
        if not uneven(counts):
            return
        self.unequal += 1
        if alike([term.share for term in terms]):
            self.uneven.add(update, where)
            self.one_smaller += counts.count(most) == len(counts) - 1
            if most / least > self.worst[1] / self.worst[0]:
                self.worst = least, most

    @property
    def is_fault(self) -> bool:
        uneven = self.uneven.updates
        only_last_batches = self.one_smaller == uneven and uneven <= self.windows / 2
        return uneven > self.unequal / 2 and not only_last_batches


class UnevenWeights(Check):
    code, topic = "uneven-weights", "window"

    def __init__(self, watcher: Watcher) -> None:
        self._means: dict[tuple[int, ...], _Means] = {}
        self._lengths: dict[tuple[int, int], dict[int, Tally]] = {}
        """For some parameters and a divisor, the windows of each length that were divided by it."""
        self._unchecked: str | None = None
        self._job = watcher.job
        self._updates: list[dict[str, Any]] = []
        self._own: tuple[Slot, bytes] | None = None
        """A sample of one gradient, as the last pass has left it."""

    def after_backward(self, backward: Backward, slots: Sequence[Slot]) -> None:
        if self._job.size > 1 and len(self._updates) < _KEPT and slots:
            slot = max(slots, key=lambda slot: len(slot.sample))
            self._own = slot, slot.sample

    def _note_for_ranks(self, step: Step) -> None:
        if self._own is None or len(self._updates) == _KEPT:
            return
        terms = [term for each in step.window for term in main_terms(each)[:1]]
        if terms and not (
            is_rescaled(step) and step.decision is not None and step.decision.batches
        ):
            samples = (self._own[1], self._own[0].sample) if is_rescaled(step) else (b"", b"")
            own, used = (np.frombuffer(sample).tolist() for sample in samples)
            targets, share = sum(t.targets for t in terms), sum(t.share for t in terms)
            facts = {"update": step.update, "where": step.window[0].place.where}
            term = [terms[0].kind, terms[0].named, targets, share]
            self._updates.append(
                {**facts, "term": term, "edited": is_rescaled(step), "own": own, "used": used}
            )

    def shared(self) -> Any:
        return self._updates

    @classmethod
    def compare(cls, pair: Pair) -> Finding | None:
        means, others = _Means(), {(each["update"], each["term"][0]): each for each in pair.second}
        for ours in pair.first:
            if (theirs := others.get((ours["update"], ours["term"][0]))) is None:
                continue
            if _were_averaged_alike(ours, theirs) if ours["edited"] else pair.are_wrapped:
                terms = [Term(*each["term"]) for each in (ours, theirs)]
                means.add(terms, ours["update"], ours["where"])
        if not means.is_fault:
            return None
        evidence = (
            f"Ranks {pair.ranks} each took the mean of their own targets, which so weighed up to "
            f"{_ratio(means)} times differently {means.uneven.of(means.windows)}: means over "
            f"{means.worst[0]:,} and {means.worst[1]:,}."
        )
        return cls._found(means.uneven.where, evidence, _FIX, _WITH_GATE)

    def after_step(self, step: Step) -> None:
        window = step.window
        if not window or window[-1].used_by:
            return
        if len(window) >= LONGEST_WINDOW:
            self._unchecked = f"a window has {LONGEST_WINDOW} micro-batches or more"
            return
        groups = by_loss(step)
        if len(groups) == 1:
            self._note_for_ranks(step)
        for key, passes in groups.items():
            if len(self._means) + len(self._lengths) < _MOST_SITES:
                self._judge(step, key, passes, whole=len(groups) == 1 and is_whole(step))

    def _judge(self, step: Step, key: tuple[int, int], passes: list[Backward], whole: bool) -> None:
        where, terms = passes[0].place.where, [main_terms(each) for each in passes]
        if not terms[0]:
            if len(passes) > 1 and not passes[0].place.in_gate:
                self._unchecked = (
                    f"a loss that is not recognised, at {short(where)}: if it is compiled, check "
                    "once without torch.compile"
                )
            return
        for index, column in enumerate(zip(*terms, strict=True)):
            if len(passes) > 1 and (passes[0].place.in_gate or not step.reweighted):
                self._means.setdefault((*key, index), _Means()).add(column, step.update, where)
            shares = [term.share for term in column]
            if whole and not is_rescaled(step) and alike(shares) and (divisor := column[0].divisor):
                lengths = self._lengths.setdefault((key[1], divisor), {})
                lengths.setdefault(len(passes), Tally()).add(step.update, where)

    def finding(self, updates: int) -> Finding | None:
        evidence, places = [], []
        if faults := [means for means in self._means.values() if means.is_fault]:
            means = max(faults, key=lambda means: means.worst[1] / means.worst[0])
            least, most = means.worst
            places.append(means.uneven.where)
            evidence.append(
                f"Targets weighed up to {_ratio(means)} times differently "
                f"{means.uneven.of(updates)}: means over {least:,} and {most:,}."
            )
        for (_, divisor), lengths in self._lengths.items():
            others = sorted(lengths.keys() - {divisor})
            # Unless most windows have that length, the divisor is just a factor of the loss.
            full = lengths.get(divisor, Tally()).updates
            if 0 < sum(lengths[length].updates for length in others) <= full:
                length = max(others, key=lambda length: lengths[length].updates)
                places.append(lengths[length].where)
                evidence.append(
                    f"A window of {counted(length, 'micro-batch')} was divided by "
                    f"{divisor} {lengths[length].of(updates)}, so its gradient was "
                    f"{length / divisor:.2g} times the mean."
                )
                break
        if not evidence:
            return None
        return self._found(places[0], " ".join(evidence), _FIX, _WITH_GATE)

    def unchecked(self) -> str | None:
        return self._unchecked


def _ratio(means: _Means) -> str:
    least, most = means.worst
    return f"{round(most / least, 1 if most < 10 * least else 0):g}"


def _were_averaged_alike(ours: Any, theirs: Any) -> bool:
    """Whether the step's gradient is a multiple of the sum of these two ranks' gradients."""
    if not (len(ours["own"]) == len(theirs["own"]) == len(ours["used"]) > 1):
        return False
    total, used = np.add(ours["own"], theirs["own"]), np.array(ours["used"])
    with np.errstate(all="ignore"):
        cosine = total @ used / np.linalg.norm(total) / np.linalg.norm(used)
    return bool(ours["used"] == theirs["used"] and cosine > 1 - 1e-6)
