"""Which runs a verdict needs. None is made before it is needed, and none twice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from gradgate._diff import wording
from gradgate._diff.comparison import Judgement, compare
from gradgate._diff.floors import BACKWARD_FACTOR, add_backward_floors, add_floors, has_high_floor
from gradgate._diff.lining_up import comparable_rows
from gradgate._diff.merging import merged
from gradgate._diff.recording import Recording
from gradgate._diff.runs import PLACES, Result, Run, nudge_for


class Source(Protocol):
    def run(self, is_pinned: bool, with_floors: bool = False) -> Run:
        """Where there is no draw to pin, the pinned run is the plain one."""


class Recorded:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def run(self, is_pinned: bool, with_floors: bool = False) -> Run:
        return (is_pinned and self.recording.pinned) or self.recording.plain


class Live:
    """``start(settings, purpose)`` runs a command under the observer, and gives its results."""

    def __init__(self, start: Callable[[dict[str, Any], str], list[Result]], updates: int) -> None:
        self._start, self._updates = start, updates
        self._runs: dict[bool, Run] = {}
        self._spared: list[str] = []

    def run(self, is_pinned: bool, with_floors: bool = False) -> Run:
        if is_pinned not in self._runs:
            self._runs[is_pinned] = self._pinned() if is_pinned else self._made("as it is")
        run = self._runs[is_pinned]
        if with_floors and run.varies_in is None:
            purpose = "with its weights nudged, to measure rounding"
            add_floors(run, self._made(purpose, bool(run.pinned), nudge=nudge_for(run.dtype)))
            if has_high_floor(run):
                purpose = "for one update, to measure the rounding of its backward pass"
                changed = {"updates": 1, "factor": BACKWARD_FACTOR}
                add_backward_floors(run, self._made(purpose, bool(run.pinned), **changed))
        return run

    def recording(self) -> Recording:
        plain, pinned = (self.run(is_pinned, with_floors=True) for is_pinned in (False, True))
        return Recording(self._updates, plain, pinned if pinned.pinned else None)

    def _pinned(self) -> Run:
        """A draw that never recurs only sets the run up, as for synthetic data.

        Pinning it would make all rows equal and hide faults, so the command runs again without.
        """
        results = self._results("with its draws pinned", True)
        longer = [result for result in results if len(result["updates"]) > 1]
        if spared := {line for result in longer for line in result["set_up_draws"]}:
            self._spared = sorted(spared)
            results = self._results("with its draws pinned, but for those of its set-up", True)
        run, plain = merged(results, self._updates), self.run(is_pinned=False)
        run.is_compiled = plain.is_compiled
        return run if run.pinned else plain

    def _made(self, purpose: str, is_pinned: bool = False, **changed: float) -> Run:
        return merged(self._results(purpose, is_pinned, **changed), self._updates)

    def _results(self, purpose: str, is_pinned: bool, **changed: float) -> list[Result]:
        settings = {
            "updates": max(self._updates, 2) if is_pinned else self._updates,  # to see draws recur
            "spared": self._spared if is_pinned else None,
            "nudge": 0.0,
            "factor": 1.0,
        }
        return self._start(settings | changed, purpose)


def judge(a: Source, b: Source, updates: int) -> Judgement:
    first, second = a.run(is_pinned=False), b.run(is_pinned=False)
    found = compare(first, second, updates)
    if found.update != 0 or found.cause not in ("data", "random", "gradients"):
        return _with_floors(a, b, updates, is_pinned=False)
    if wording.unaveraged(first.updates[0].facts, second.updates[0].facts):
        return _with_floors(a, b, updates, is_pinned=False)  # pins may give all ranks one batch
    # A sampler may have a generator of its own, so other rows may be other draws too.
    has_other_states = first.updates[0].facts.states != second.updates[0].facts.states
    if found.cause == "data" or has_other_states:
        first, second = a.run(is_pinned=True), b.run(is_pinned=True)
    if not (first.pinned or second.pinned):
        return _with_floors(a, b, updates, is_pinned=False)
    if (unlike := _unlike_draws(first, second, found)) is not None:
        plain = _with_floors(a, b, updates, is_pinned=False)
        return plain if plain.update != 0 else unlike
    if (unlike := _unlike_amounts(first, second)) is not None:
        return unlike
    plain, found = found, _with_floors(a, b, updates, is_pinned=True)
    if found.verdict == "same" and (hidden := _hidden_by_pins(a, b, plain)):
        return hidden
    found.message += f" {wording.pinned(first, second)}"
    return found


def _with_floors(a: Source, b: Source, updates: int, is_pinned: bool) -> Judgement:
    found = compare(a.run(is_pinned), b.run(is_pinned), updates)
    if not found.may_be_noise:
        return found
    first, second = (source.run(is_pinned, with_floors=True) for source in (a, b))
    found = compare(first, second, updates)
    for name, run in (("A", first), ("B", second)):
        if found.may_be_noise and run.varies_in:
            message = f"{wording.INCOMPARABLE} {wording.does_not_repeat(name, run.varies_in)}"
            return Judgement("incomparable", message, 0, run.varies_in)
    return found


def _unlike_draws(a: Run, b: Run, plain: Judgement) -> Judgement | None:
    """Pinning must not hide that only one run shuffles, or that their dropout differs."""
    kinds = ("dropout", "shuffling") if plain.cause == "data" else ("dropout",)
    first, second = ({kind for kind in run.pinned if kind.startswith(kinds)} for run in (a, b))
    if first == second:
        return None
    text = wording.other_draws(sorted(first - second), sorted(second - first))
    cause = "data" if "shuffling" in first ^ second else "random"
    return Judgement(
        "incomparable", f"{wording.INCOMPARABLE} {text}", 0, cause, None, plain.tensors
    )


def _hidden_by_pins(a: Source, b: Source, plain: Judgement) -> Judgement | None:
    """Finds what pinning hides: a draw in one more place, or uneven counts under a mask."""
    first, second = ({k for k in s.run(True).pinned if k.endswith(PLACES)} for s in (a, b))
    if first != second:
        text = wording.other_places(sorted(first - second), sorted(second - first))
        return Judgement("incomparable", f"{wording.INCOMPARABLE} {text}", 0, "random")
    as_it_is, pinned = ([s.run(x).updates[0].facts for s in (a, b)] for x in (False, True))
    if (uneven := wording.means_of_means(*as_it_is)) and not wording.means_of_means(*pinned):
        text = f"Update 0 differs, though not with the draws pinned. {uneven[0]}"
        return Judgement("differs", text, 0, "gradients", None, plain.tensors)
    return None


def _unlike_amounts(a: Run, b: Run) -> Judgement | None:
    """Where pins have made all rows alike, a batch of any size has the same gradient."""
    if all(kind.startswith(("dropout", "shuffling")) for kind in a.pinned + b.pinned):
        return None
    first, second = a.updates[0], b.updates[0]
    noun, amounts = "targets", [sum(each.facts.targets) for each in (first, second)]
    if "inputs" in comparable_rows(first, second):
        noun, amounts = "rows", [each.rows["inputs"].number for each in (first, second)]
    if not all(amounts) or amounts[0] == amounts[1]:
        return None
    message = f"{wording.INCOMPARABLE} {wording.other_amounts(noun, *amounts)}"
    return Judgement("incomparable", message, 0, "data")
