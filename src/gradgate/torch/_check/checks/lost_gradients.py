"""A backward pass that is cleared before anything has used it.

Many right loops clear a pass with no step. SAM and a Fisher estimate read it first, PCGrad writes
its own gradients, an attack wants those of the input, and a bad batch is dropped only now and then.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradgate._log.wording import counted
from gradgate.torch._check.base import Check, Tally
from gradgate.torch._check.findings import Finding, short
from gradgate.torch._guards.coverage import held_by_any_optimizer
from gradgate.torch._watch.events import Backward, Slot, Step
from gradgate.torch._watch.watcher import Watcher

_MOST_SITES = 256
_NEARLY_ALL = 0.9


@dataclass
class _Fate:
    """What one optimizer did with the backward passes from one line."""

    backward_at: str
    lost: Tally = field(default_factory=Tally)
    passes_lost: int = 0
    leftovers: bool = False
    """Whether less than a window was lost, just before a full one."""
    empty_steps: int = 0
    """The steps that found no gradient at all, after a pass from this line."""
    windows: Counter[int] = field(default_factory=Counter)
    """For each number of passes, how many steps used that many."""
    named: bool = False
    """Whether the lost ones were plainly for training: of one of PyTorch's losses, with no hook."""

    @property
    def usual(self) -> int:
        return max(self.windows, key=self.windows.__getitem__)


class LostGradients(Check):
    code = "lost-gradients"

    def __init__(self, watcher: Watcher) -> None:
        self._sites: dict[tuple[int, int], _Fate] = {}
        self._steps: Counter[int] = Counter()
        self._will_step: weakref.WeakKeyDictionary[Slot, bool] = weakref.WeakKeyDictionary()

    def after_step(self, step: Step) -> None:
        owner = id(next(iter(step.slots.values()), None))
        if len(self._sites) >= _MOST_SITES or (step.edited and not step.window):
            return
        cleared = {each for slot in step.slots for each in slot.cleared}.difference(step.window)
        self._steps[owner] += bool(cleared or step.window)
        used = _by_site(step.window)
        for (site, where), passes in used.items():
            self._sites.setdefault((owner, site), _Fate(where)).windows[len(passes)] += 1
        empty = not any(step.norms.values())
        if empty and step.last is not None and not (step.last in cleared or step.last.used_by):
            return  # this optimizer's own pass came after the clearing, and has missed it
        for (site, where), passes in _by_site(cleared).items():
            kept = used.get((site, where), [])
            lost = passes if empty else self._unused(passes, kept, step)
            if not lost or lost[0].place.in_gate:
                continue
            record = self._sites.setdefault((owner, site), _Fate(where))
            record.lost.add(step.update, lost[0].cleared_at or where)
            record.passes_lost += len(lost)
            record.empty_steps += empty
            record.named |= any(term.named for term in lost[0].terms) and not lost[0].opaque
            record.leftovers |= len(lost) < len(kept) == record.usual

    def _unused(self, passes: list[Backward], kept: list[Backward], step: Step) -> list[Backward]:
        """Those of one line's cleared passes that nothing used. The step used ``kept``."""
        unused = [each for each in passes if not each.used_by]
        # Losses that were each divided by their number were meant to be summed.
        divisors = {term.divisor for each in passes for term in each.terms}
        if not (len(kept) == 1 and len(passes) + 1 in divisors and not step.edited):
            if any(each.read for each in passes):  # then the rest were given up with it
                return []
            unused = [each for each in unused if not each.opaque]
        holders = [slot for slot in step.others if not set(unused).isdisjoint(slot.passes)]
        if new := [slot for slot in holders if slot not in self._will_step]:
            held = held_by_any_optimizer()
            self._will_step.update({slot: id(slot.parameter()) in held for slot in new})
        waiting = {each for slot in holders if self._will_step[slot] for each in slot.passes}
        return [each for each in unused if each not in waiting]

    def finding(self, updates: int) -> Finding | None:
        for (owner, _), site in self._sites.items():
            if site.lost and (fix := _fix(site, self._steps[owner])):
                passes = counted(site.passes_lost, "backward pass")
                return self._found(
                    site.lost.where,
                    f"The gradients of {passes} at {short(site.backward_at)} were cleared before "
                    f"any step used them, {site.lost.of(updates)}.",
                    fix,
                    "nothing is cleared by hand, and epoch() applies a short last window.",
                )
        return None


def _by_site(passes: Iterable[Backward]) -> dict[tuple[int, str], list[Backward]]:
    found: dict[tuple[int, str], list[Backward]] = {}
    for each in sorted(passes, key=lambda each: each.number):
        found.setdefault((each.place.site, each.place.where), []).append(each)
    return found


def _fix(site: _Fate, steps: int) -> str | None:
    """The remedy, if the losses have the pattern of a mistake."""
    if site.empty_steps >= _NEARLY_ALL * steps:
        return "call zero_grad() after the step, and not between backward() and the step."
    regular = site.lost.updates - site.empty_steps > steps / 2
    if regular and (site.windows or (site.named and site.lost.updates > 1)):
        return "call zero_grad() once for each update, after the step."
    if site.leftovers:
        return "step on the micro-batches that are left over, as at the end of an epoch."
    return None
