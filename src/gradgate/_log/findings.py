"""A run in plain sentences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from gradgate._core.errors import listing
from gradgate._log.analysis import Analysis

_LONGEST_NAME = 160
# Thresholds for what is worth a sentence. They change only the wording of the report.
_MOSTLY_CLIPPED = 0.9  # fraction of updates
_STALLED_SKIPS = 10  # consecutive skips at the end of the run
_DOMINANT_SHARE = 0.8  # of the squared norm
_DOMINANT_MIN_TENSORS = 8  # among fewer tensors, a dominant one is no surprise
_TREND_MIN_UPDATES = 5  # in each of the two tenths of the run that are compared
_TREND_RISE, _TREND_FALL = 3, 10  # factors by which the median norm changed
_MAX_SENTENCES = 5  # of one kind
_REASONS = {
    "nonfinite": "NaN or inf",
    "spike": "a spike",
    "empty": "a window of weight 0",
    "failed": "a failed backward pass",
}


def percent(share: float) -> str:
    """Format a fraction, without rounding it to 0% or 100% unless it is exactly that."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < min(share, 1 - share) < 0.01 else f"{share:.0%}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shown(name: str) -> str:
    """Shorten text from the log, and escape characters that are not printable."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"
    return name if name.isprintable() else repr(name)[1:-1]


def why(reason: str) -> str:
    return _REASONS.get(reason) or shown(reason)


def headline(analysis: Analysis) -> dict[str, str]:
    run = analysis.run
    figures = {
        "updates": f"{len(run.steps):,}",
        "clipped": percent(float(run.clipped.mean())),
        "spikes": f"{len(analysis.spikes):,}",
        "skipped": f"{len(run.skips):,}",
    }
    if len(analysis.norms):
        figures["median norm"] = figure(float(np.median(analysis.norms)))
    if len(losses := run.loss[np.isfinite(run.loss)]):
        figures["last loss"] = figure(losses[-1])
    return figures


def findings(analysis: Analysis) -> list[str]:
    finders = (_clips, _spikes, _skips, _idle_tensors, _dominant, _trends, _continuity)
    return [sentence for finder in finders for sentence in finder(analysis)]


def _names(names: list[str]) -> str:
    return listing([shown(name) for name in names], 3)


def _clips(analysis: Analysis) -> Iterator[str]:
    run = analysis.run
    if not run.clipped.any():
        yield "No update was clipped."
        return
    share = float(run.clipped.mean())
    sentence = f"Clipped on {percent(share)} of updates"
    kept = (run.norm_after / run.norm)[run.clipped]
    if len(kept := kept[np.isfinite(kept)]):
        sentence += f", typically to {percent(float(np.median(kept)))} of the norm"
    if share >= _MOSTLY_CLIPPED:
        sentence += ". At that rate the clip sets the step size, rather than catching outliers"
    yield sentence + "."


def _spikes(analysis: Analysis) -> Iterator[str]:
    if not (spikes := analysis.spikes):
        return
    run, worst = analysis.run, max(spikes, key=spikes.__getitem__)
    sentence = (
        f"{count(len(spikes), 'spike')}{', the greatest' * (len(spikes) > 1)} at update "
        f"{run.steps[worst]}: {figure(spikes[worst])} times the usual norm"
    )
    if rises := analysis.top_rises(worst):
        # If all tensors rose by similar amounts, as after a bad batch, naming the top one would
        # mislead. "Similar" is a median rise above 2, and above a quarter of the top one's.
        ratios = np.sort(analysis.norm_ratios(worst))
        others = ratios[ratios > 0][:-1]
        if len(others) and (middle := np.median(others)) > max(2, rises[0].ratio / 4):
            sentence += f", across the model (the median tensor rose {figure(middle)}-fold)"
        else:
            sentence += f", led by {_names([rises[0].name])}"
    yield sentence + "."
    if passed := int((analysis.spiked & ~run.clipped & ~analysis.skipped).sum()):
        yield f"{count(passed, 'spike')} reached the optimizer unclipped."


def _skips(analysis: Analysis) -> Iterator[str]:
    run = analysis.run
    for reason, number in Counter(skip.reason for skip in run.skips.values()).most_common(
        _MAX_SENTENCES
    ):
        update, first = next(pair for pair in run.skips.items() if pair[1].reason == reason)
        sentence = (
            f"{count(number, 'update')} skipped for {why(reason)}"
            f"{', first' * (number > 1)} at update {run.steps[update]}"
        )
        if first.nonfinite:
            everywhere = len(first.nonfinite) == len(run.names) > 3
            sentence += f", in {'every tensor' if everywhere else _names(list(first.nonfinite))}"
        yield sentence + "."
    applied = np.flatnonzero(~analysis.skipped)
    since = applied[-1] + 1 if len(applied) else 0
    if len(run.steps) - since >= _STALLED_SKIPS:
        yield f"Every update since {run.steps[since]} was skipped: the run has stopped learning."


def _idle_tensors(analysis: Analysis) -> Iterator[str]:
    """Tensors with no gradient in at least the last two records. One could be chance."""
    run, ordinary = analysis.run, analysis.ordinary
    firsts = np.searchsorted(ordinary, analysis.last_gradient, side="right")
    idle = np.unique(firsts[firsts < len(ordinary) - 1])
    for first in idle[:_MAX_SENTENCES]:
        names = [run.names[i] for i in np.flatnonzero(firsts == first)]
        verb = "has" if len(names) == 1 else "have"
        since = f"since update {run.steps[ordinary[first]]} ({len(ordinary) - first:,} records)"
        yield f"{_names(names)} {verb} had no gradient {since}."
    if later := int(np.isin(firsts, idle[_MAX_SENTENCES:]).sum()):
        yield f"{count(later, 'more tensor')} stopped getting a gradient later."


def _dominant(analysis: Analysis) -> Iterator[str]:
    usual = analysis.usual
    if len(usual) >= _DOMINANT_MIN_TENSORS and usual.any():
        share = 1 / float(np.sum((usual / usual.max()) ** 2))
        if share > _DOMINANT_SHARE:
            name = _names([analysis.run.names[usual.argmax()]])
            yield (
                f"{name} usually makes up {percent(share)} of the squared norm, so a joint limit "
                "follows that one tensor."
            )


def _trends(analysis: Analysis) -> Iterator[str]:
    run, tenth = analysis.run, len(analysis.norms) // 10
    if tenth >= _TREND_MIN_UPDATES:
        early, late = np.median(analysis.norms[:tenth]), np.median(analysis.norms[-tenth:])
        if late > _TREND_RISE * early or late < early / _TREND_FALL:
            yield (
                f"The median norm {'rose' if late > early else 'fell'} from {figure(early)} in "
                f"the first tenth of the run to {figure(late)} in the last."
            )
    if len(low := np.flatnonzero(run.loss_scale < 1)):
        yield (
            f"The loss scale fell below 1 at update {run.steps[low[0]]}, so the NaN or inf does "
            "not come from scaling."
        )


def _continuity(analysis: Analysis) -> Iterator[str]:
    run = analysis.run
    for step, last_step, ended in run.rollbacks[:_MAX_SENTENCES]:
        yield f"A rollback from update {last_step} to {step} ended {count(ended, 'record')}."
    if missing := run.span - len(run.steps):
        gap = run.steps[np.argmax(np.diff(run.steps) > 1)] + 1
        yield f"The log lacks {count(missing, 'update')}, from update {gap}."
