"""Findings on the run as a whole: its trends, and where it started, went back or has gaps."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gradgate._core.loss_course import LossCourse
from gradgate._log.analysis import Analysis
from gradgate._log.run import Floats, Ints
from gradgate._log.wording import MAX_SENTENCES, RunFinding, counted, figure, percent, shown_text

_LONGEST_COURSE = 2000  # a longer run's loss is judged by the medians of so many blocks
_EXPLODED_END = 3  # this many exploded losses at the end are enough for a finding
_TREND_MIN_UPDATES = 5  # in each of the two tenths of the run that are compared
_TREND_RISE, _TREND_FALL = 3, 10  # factors by which the median norm changed
_OFTEN_ZERO = 0.1  # share of updates
_MIN_ZEROS, _CHANCE = 10, 1e-4  # a last stretch of zeros is this long, and this unlikely


def _loss_rose(analysis: Analysis) -> Iterator[RunFinding]:
    """Looks only at the updates since the last recovery."""
    run, course = analysis.run, LossCourse()
    is_known = np.isfinite(run.loss) & (run.norm != 0)
    is_known[: max(run.recoveries, default=-1) + 1] = False
    updates = np.flatnonzero(is_known)
    size = len(updates) // _LONGEST_COURSE + 1
    blocks = updates[len(updates) % size :].reshape(-1, size)
    for index, loss in enumerate(np.median(run.loss[blocks], axis=1).tolist()):
        course.add(index, loss)
    if not (course.stays_up or (course.has_exploded and course.high >= _EXPLODED_END)):
        return
    onset = _onset(run.loss, blocks, course)
    yield RunFinding(
        "problem",
        f"The loss rose at about update {run.steps[onset]} and stayed up: its running median was "
        f"{figure(min(course.best, course.first))} at best, and is {figure(course.present)} at the "
        "end.",
        onset,
    )


def _loss_ended(analysis: Analysis) -> Iterator[RunFinding]:
    updates, losses = analysis.run.recorded("loss")
    since = int(finite[-1]) + 1 if len(finite := np.flatnonzero(np.isfinite(losses))) else 0
    if len(losses) - since >= _EXPLODED_END:
        update = int(updates[since])
        sentence = f"The loss has been NaN or inf since update {analysis.run.steps[update]}."
        yield RunFinding("problem", sentence, update)


def _onset(losses: Floats, blocks: Ints, course: LossCourse) -> int:
    """The update at which the rise began, which may be before the loss counted as high."""
    excess, since = np.median(losses[blocks], axis=1) - course.best, course.since
    while since and 2 * excess[since - 1] > excess[since] > 0:
        since -= 1
    near = blocks[max(since - 1, 0) : since + 1].ravel()
    sides = np.where(losses[near] - course.best > excess[since] / 2, 1, -1)
    return int(near[np.argmin(np.cumsum([0, *sides[:-1]]))])


def _norm_trend(analysis: Analysis) -> Iterator[RunFinding]:
    norms = analysis.norms[analysis.norms > 0]
    if (tenth := len(norms) // 10) < _TREND_MIN_UPDATES:
        return
    early, late = np.median(norms[:tenth]), np.median(norms[-tenth:])
    if late > _TREND_RISE * early or late < early / _TREND_FALL:
        which = "nonzero " * (len(norms) < len(analysis.norms))
        yield RunFinding(
            "warning" if late > early else "note",
            f"The median {which}norm {'rose' if late > early else 'fell'} from {figure(early)} "
            f"in the first tenth of the run to {figure(late)} in the last.",
        )


def _zero_gradients(analysis: Analysis) -> Iterator[RunFinding]:
    run, applied = analysis.run, np.flatnonzero(~analysis.skipped)
    if not (is_zero := run.norm[applied] == 0).any():
        return
    since = int(np.flatnonzero(~is_zero)[-1]) + 1 if not is_zero.all() else 0
    rate, stretch = (is_zero[:since].sum() + 0.5) / (since + 1), len(applied) - since
    if stretch >= _MIN_ZEROS and (since == 0 or rate**stretch < _CHANCE):
        update = int(applied[since])
        sentence = f"The gradient has been exactly 0 since update {run.steps[update]}."
        yield RunFinding("problem", sentence, update)
    elif (share := float(is_zero.mean())) >= _OFTEN_ZERO:
        yield RunFinding(
            "note", f"The gradient was exactly 0 in {percent(share)} of applied updates."
        )


def _zero_rate(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    moves = run.lr != 0
    for (key, _), (updates, rates) in run.series.items():
        if key == "lrs":
            moves[updates[rates != 0]] = True
    since = int(np.flatnonzero(moves)[-1]) + 1 if moves.any() else 0
    if len(moves) - since >= _MIN_ZEROS:
        sentence = f"The learning rate has been 0 since update {run.steps[since]}."
        yield RunFinding("warning", sentence, since)


def _rollbacks(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    if run.earlier:
        sentence = "The run started afresh on this path, so what was recorded before is left out."
        yield RunFinding("note", sentence)
    for step, last_step, ended in run.rollbacks[-MAX_SENTENCES:]:
        yield RunFinding(
            "note",
            f"A rollback: the run went back to update {step} after update {last_step}, so "
            f"{counted(ended, 'record')} from there on {'is' if ended == 1 else 'are'} left out.",
            int(np.searchsorted(run.steps, step)),
        )
    if earlier := len(run.rollbacks[:-MAX_SENTENCES]):
        yield RunFinding("note", f"Before those, the run had {counted(earlier, 'more rollback')}.")


def _changed_rules(analysis: Analysis) -> Iterator[RunFinding]:
    run = analysis.run
    changes = [(i, new) for (_, old), (i, new) in pairwise(run.rules.items()) if new != old]
    if changes:
        update, rules = changes[-1]
        times = f" {len(changes):,} times, last" * (len(changes) > 1)
        text = shown_text(", ".join(rules) or "none")
        sentence = f"The rules changed{times} at update {run.steps[update]}, to {text}."
        yield RunFinding("note", sentence, update)


def _gaps(analysis: Analysis) -> Iterator[RunFinding]:
    run, strides = analysis.run, np.diff(analysis.run.steps)
    if not (missing := run.span - len(run.steps)):
        return
    if len(strides) > 1 and (strides == strides[0]).all():
        yield RunFinding("note", f"The log holds one update in {strides[0]:,}.")
    else:
        before = int(np.argmax(strides > 1))
        sentence = (
            f"The log lacks {counted(missing, 'update')}, from update {run.steps[before] + 1}."
        )
        yield RunFinding("note", sentence, before)


FINDERS = (
    _loss_rose,
    _loss_ended,
    _norm_trend,
    _zero_gradients,
    _zero_rate,
    _rollbacks,
    _changed_rules,
    _gaps,
)
