"""Targets that weigh unequally: a mean of means, or a short window that is divided as a full one.

Only those two patterns count, as other weights may be meant. Passes from different lines, through
different heads or of different operators are different losses, and are not compared.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding, counted, short
from gradgate.torch._watch.events import SAME_SHARE, Backward, Step, Term
from gradgate.torch._watch.ledger import LONGEST_WINDOW
from gradgate.torch._watch.watcher import Watcher

_UNEVEN = 1.1
"""The least ratio of two counts that is worth a finding."""
_MOST_SITES = 256


@dataclass
class _Means:
    """The windows of one loss."""

    windows: int = 0
    unequal: int = 0
    """Those whose micro-batches had different counts."""
    uneven: Tally = field(default_factory=Tally)
    """Those of them whose micro-batches had equal shares all the same."""
    one_smaller: int = 0
    """Those of them in which just one was smaller, as at the end of an epoch."""
    worst: tuple[int, int] = (1, 1)

    def add(self, terms: Sequence[Term], update: int, where: str) -> None:
        counts = [term.targets for term in terms]
        least, most = min(counts), max(counts)
        self.windows += 1
        if most < _UNEVEN * least:
            return
        self.unequal += 1
        if _alike([term.share for term in terms]):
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

    def after_step(self, step: Step) -> None:
        window = step.window
        if not window or window[-1].used_by:
            return
        if len(window) >= LONGEST_WINDOW:
            self._unchecked = f"a window has {LONGEST_WINDOW} micro-batches or more"
            return
        # A window that was given up in part, for a bad batch, is short on purpose.
        sites = {each.place.site for each in window}
        cut = any(each.place.site in sites for slot in step.slots for each in slot.cleared)
        unsynced = any(each.unsynced for each in window)
        groups: dict[tuple[int, int], list[Backward]] = {}
        for each in window:
            site = 0 if unsynced else each.place.site
            kinds = tuple(term.kind for term in _main_terms(each))
            groups.setdefault((hash((site, kinds)), each.nearest), []).append(each)
        for key, passes in groups.items():
            if len(self._means) + len(self._lengths) < _MOST_SITES:
                self._judge(step, key, passes, whole=len(groups) == 1 and not cut)

    def _judge(self, step: Step, key: tuple[int, int], passes: list[Backward], whole: bool) -> None:
        where, terms = passes[0].place.where, [_main_terms(each) for each in passes]
        if not terms[0]:
            self._unchecked = f"a loss that is not recognised, at {short(where)}"
            return
        for index, column in enumerate(zip(*terms, strict=True)):
            if len(passes) > 1 and not step.reweighted:
                self._means.setdefault((*key, index), _Means()).add(column, step.update, where)
            shares = [term.share for term in column]
            if whole and not step.edited and _alike(shares) and (divisor := column[0].divisor):
                lengths = self._lengths.setdefault((key[1], divisor), {})
                lengths.setdefault(len(passes), Tally()).add(step.update, where)

    def finding(self, updates: int) -> Finding | None:
        evidence, places = [], []
        if faults := [means for means in self._means.values() if means.is_fault]:
            means = max(faults, key=lambda means: means.worst[1] / means.worst[0])
            least, most = means.worst
            ratio = round(most / least, 1 if most < 10 * least else 0)
            places.append(means.uneven.where)
            evidence.append(
                f"Targets weighed up to {ratio:g} times differently {means.uneven.of(updates)}: "
                f"means over {least:,} and {most:,}."
            )
        for (_, divisor), lengths in self._lengths.items():
            others = sorted(lengths.keys() - {divisor})
            # Unless most windows have that length, the divisor is just a factor of the loss.
            full = lengths.get(divisor, Tally()).updates
            if 0 < sum(lengths[length].updates for length in others) <= full:
                length = max(others, key=lambda length: lengths[length].updates)
                places.append(lengths[length].where)
                evidence.append(
                    f"A window of {counted(length, 'micro-batch', 'micro-batches')} was divided by "
                    f"{divisor} {lengths[length].of(updates)}, so its gradient was "
                    f"{length / divisor:.2g} times the mean."
                )
                break
        if not evidence:
            return None
        return self._found(
            places[0],
            " ".join(evidence),
            "multiply each mean by its count of targets, over the window's total.",
            "pass that count as weight=.",
        )

    def unchecked(self) -> str | None:
        return self._unchecked


def _main_terms(backward: Backward) -> list[Term]:
    """Beside one of PyTorch's losses, a bare mean is likely a regulariser."""
    return [term for term in backward.terms if term.named] or backward.terms


def _alike(shares: Sequence[float]) -> bool:
    finite = all(0 < share < math.inf for share in shares)
    return finite and max(shares) <= min(shares) * (1 + SAME_SHARE)
