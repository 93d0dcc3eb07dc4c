"""Findings on single updates: clips, spikes, skips, drops and their explanations."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.run import Explained
from gradgate._log.wording import (
    MAX_SENTENCES,
    RunFinding,
    counted,
    figure,
    percent,
    shown,
    shown_text,
    some_names,
    why,
)

_MOSTLY_CLIPPED = 0.9  # share of updates
_STALLED_SKIPS = 10  # consecutive skips at the end of the run
_FIRST_OVERFLOWS, _OVERFLOW_SHARE = 16, 0.02  # from 2^16 down to 1, and then one for each growth
_SCALE_DRIFT = 16  # a scale that has fallen further from the first that worked is no routine
_LEADING_SHARE = 0.5  # of the rise in the squared norm
_BROAD_RISE = 2  # three quarters of the tensors rose more than this
_STANDS_OUT = 4  # times the median tensor's rise
_REPEATED_DROPS = 3  # updates
_MAX_EXPLANATIONS = 10


def _clips(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    if not run.clipped.any():
        yield RunFinding("note", "No update was clipped.")
        return
    share = float(run.clipped.mean())
    sentence = f"Clipped on {percent(share)} of updates"
    kept = (run.norm_after / run.norm)[run.clipped]
    if len(kept := kept[np.isfinite(kept)]):
        sentence += f", typically to {percent(float(np.median(kept)))} of the norm"
    if share < _MOSTLY_CLIPPED:
        yield RunFinding("note", sentence + ".")
    else:
        yield RunFinding(
            "warning", f"{sentence}. So the clip acts on usual updates, not on outliers."
        )


def _spikes(analysis: Analysis) -> Iterator[RunFinding]:
    if not (spikes := analysis.spikes):
        return
    run, worst = analysis.run, max(spikes, key=spikes.__getitem__)
    sentence = (
        f"{counted(len(spikes), 'spike')}{', the greatest' * (len(spikes) > 1)} at update "
        f"{run.steps[worst]}: {figure(spikes[worst])} times the usual norm"
    )
    yield RunFinding("warning", ", ".join([sentence, *spread(analysis, worst)]) + ".", worst)
    if len(passed := np.flatnonzero(analysis.spiked & ~run.clipped & ~analysis.skipped)):
        sentence = f"{counted(len(passed), 'spike')} reached the optimizer unclipped."
        yield RunFinding("warning", sentence, int(passed[0]))


def spread(analysis: Analysis, update: int) -> list[str]:
    """Phrases that say where a spike was: everywhere, in one tensor, or in one module."""
    if (rise := analysis.rise(update)) is None:
        return []
    names, top = analysis.run.names, int(rise.shares.argmax())
    ratios = rise.ratios[np.isfinite(rise.ratios) & (rise.ratios > 0)]
    if len(ratios) > 1 and np.quantile(ratios, 0.25, method="lower") > _BROAD_RISE:
        median = float(np.median(ratios))
        phrases = [f"across the model (the median tensor rose {figure(median)}-fold)"]
        if rise.shares[top] > _LEADING_SHARE and rise.ratios[top] > _STANDS_OUT * median:
            phrases.append(f"and most in {some_names([names[top]])}")
        return phrases
    if rise.shares[top] > _LEADING_SHARE:
        return [f"led by {some_names([names[top]])}"]
    module = shown(names[top])
    while module := module.rpartition(".")[0]:
        inside = np.array([name.startswith(module + ".") for name in names])
        if rise.shares[inside].sum() > _LEADING_SHARE and inside.mean() <= 0.5:
            return [f"led by the module {module!r}"]
    return []


def _skips(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    routine = _scaler_overflows(analysis)
    if routine:
        sentence = (
            f"{counted(len(routine), 'update')} skipped while the loss scaler sought its scale, "
            "as is usual in float16."
        )
        yield RunFinding("note", sentence, min(routine))
    told = routine | run.recoveries.keys()
    skips = {update: skip for update, skip in run.skips.items() if update not in told}
    reasons = Counter(skip.reason for skip in skips.values())
    for reason, number in reasons.most_common(MAX_SENTENCES):
        update = next(update for update, skip in skips.items() if skip.reason == reason)
        sentence = (
            f"{counted(number, 'update')} skipped for {why(reason)}"
            f"{', first' * (number > 1)} at update {run.steps[update]}"
        )
        yield RunFinding(
            "warning", ", ".join([sentence, *nonfinite(analysis, update)]) + ".", update
        )
    applied = np.flatnonzero(~analysis.skipped)
    since = int(applied[-1]) + 1 if len(applied) else 0
    if len(run.steps) - since >= _STALLED_SKIPS:
        sentence = (
            f"Every update since {run.steps[since]} was skipped: the run has stopped learning."
        )
        yield RunFinding("problem", sentence, since)


def nonfinite(analysis: Analysis, update: int) -> list[str]:
    """A phrase that says which tensors of a skip held NaN or inf, if any did."""
    run, names = analysis.run, analysis.run.skips[update].nonfinite
    if update in run.rows and len(names) == len(run.rows[update].tensors) > 3:
        return ["in every tensor"]
    # NaN spreads towards the input, so it began at the last tensor that has it.
    order = " (from the end of the model back)" * (len(names) > 1)
    return [f"in {some_names(names[::-1])}{order}"] if names else []


def _scaler_overflows(analysis: Analysis) -> set[int]:
    """Skips with a finite loss, after which updates went on at a lower scale that is still high.

    A scaler seeks its scale at the start, and again once it has grown it.
    """
    run, applied = analysis.run, np.flatnonzero(~analysis.skipped)
    scale, found = run.loss_scale, set()
    first_growth = min(np.flatnonzero(np.diff(scale) > 0), default=len(scale))
    for update, skip in run.skips.items():
        if skip.reason != "nonfinite" or not np.isfinite(run.loss[update]):
            continue
        if (at := int(np.searchsorted(applied, update))) == len(applied):
            break
        after = scale[applied[at]]
        is_high = after >= max(1, scale[applied[0]] / _SCALE_DRIFT)
        if is_high and after < scale[update] and (at < _FIRST_OVERFLOWS or update > first_growth):
            found.add(update)
    return found if len(found) <= _FIRST_OVERFLOWS + _OVERFLOW_SHARE * len(applied) else set()


def _loss_scale(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    low = np.flatnonzero(run.loss_scale < 1)
    if len(low) and (run.loss_scale[: low[0]] >= 1).any():
        sentence = f"The loss scale fell below 1 at update {run.steps[low[0]]}"
        if any(
            skip.reason == "nonfinite" and run.loss_scale[i] < 1 for i, skip in run.skips.items()
        ):
            sentence += ", and the NaN or inf went on, so it does not come from scaling"
        yield RunFinding("problem", sentence + ".", int(low[0]))


def _drops(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    if not (drops := run.drops):
        return
    first, last = next(iter(drops)), next(reversed(drops))
    total = counted(sum(drop.batches for drop in drops.values()), "micro-batch")
    if len(drops) < _REPEATED_DROPS:
        where = " and ".join(str(run.steps[update]) for update in drops)
        yield RunFinding(
            "warning", f"{total} dropped, at update{'s' * (first != last)} {where}.", first
        )
        return
    yield RunFinding(
        "warning",
        f"Batches were dropped repeatedly: {total} in {counted(len(drops), 'update')} "
        f"({percent(len(drops) / len(run.steps))} of all), from update {run.steps[first]} to "
        f"{run.steps[last]}.",
        first,
    )


def _recoveries(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    if run.recoveries:
        update, last = next(reversed(run.recoveries.items()))
        times = f" {len(run.recoveries):,} times, last" * (len(run.recoveries) > 1)
        yield RunFinding(
            "warning",
            f"The weights went bad{times} at update {run.steps[update]}. The run went back to "
            f"those of update {last.step}, with {figure(last.lr_factor)} times the learning rate.",
            update,
        )


def _explanations(analysis: Analysis) -> Iterator[RunFinding]:
    """Each one, or if there are many, the first of each kind."""
    run, kinds = analysis.run, defaultdict(list)
    for update, explained in run.explanations.items():
        kind = [explained.fields.get(key) for key in ("cause", "module", "operator", "where")]
        few = len(run.explanations) <= _MAX_EXPLANATIONS
        kinds[repr(kind), explanation_text(explained) if few else ""].append(update)
    groups = list(kinds.values())
    for first, *others in groups[:_MAX_EXPLANATIONS]:
        more = f", and {len(others):,} more like it" * bool(others)
        text = explanation_text(run.explanations[first])
        yield RunFinding("warning", f"Update {run.steps[first]}{more}: {text}", first)
    if rest := groups[_MAX_EXPLANATIONS:]:
        others_count = counted(sum(map(len, rest)), "more update")
        yield RunFinding(
            "warning", f"Other explanations are on record for {others_count}.", rest[0][0]
        )


def explanation_text(explained: Explained) -> str:
    known = (f"{key}: {value}" for key, value in explained.fields.items() if value is not None)
    return shown_text(explained.text or ", ".join(known))


def what_happened(analysis: Analysis, update: int) -> str:
    """A few words for an update that is a spike, was skipped, or dropped batches."""
    run, parts = analysis.run, []
    if recovered := run.recoveries.get(update):
        parts.append(f"went back to the weights of update {recovered.step}")
    elif skip := run.skips.get(update):
        parts.append(f"skipped for {why(skip.reason)}")
    elif update in analysis.spikes:
        parts.append("spike, clipped" if run.clipped[update] else "spike, not clipped")
    if drop := run.drops.get(update):
        parts.append(f"{counted(drop.batches, 'micro-batch')} dropped")
    return "; ".join(parts) or "explained"


FINDERS = (_clips, _spikes, _skips, _loss_scale, _drops, _recoveries, _explanations)
