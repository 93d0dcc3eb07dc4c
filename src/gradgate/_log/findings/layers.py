"""Findings on tensors: those with no gradient, or most of it, and those that move oddly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gradgate._log.analysis import Analysis, Growth
from gradgate._log.run import Floats, Ints
from gradgate._log.wording import MAX_SENTENCES, RunFinding, figure, percent, some_names

_CHANCE = 0.01  # of a false finding, if the tensors get their gradients at random
_MIN_RECORDS = 3
_DOMINANT_SHARE = 0.8  # of the squared norm
_DOMINANT_MIN_TENSORS = 8  # among fewer tensors, a dominant one is no surprise
_RECENT_RATIOS = 64  # records of the update ratios
_FAR_MORE, _FAR_LESS = 20, 1000  # a norm's weights, which start at 1, move 50 times less anyway
_GREW, _GREW_MANIFOLD = 10, 100  # times the first record: for logits, and for anything else
_LOGITS, _LARGE_LOGITS = ":logits", 1000  # runs fail above 10,000: Wortsman, arXiv 2309.14322


def _idle_tensors(analysis: Analysis) -> Iterator[RunFinding]:
    """Tensors that have been silent for longer than their own past makes likely.

    An expert may get a gradient only now and then. Records in which no tensor has one say
    nothing about any of them, and are left out.
    """
    run, ordinary, size = analysis.run, analysis.ordinary, len(analysis.run.names)
    last, active = np.full(size, -1), np.zeros(size)
    listed = np.zeros(size, bool)
    is_ordinary = set(ordinary.tolist())
    for update, row in run.rows.items():
        with_gradient = row.tensors[row.values != 0]
        last[with_gradient], listed[row.tensors] = update, True
        if update in is_ordinary:
            active[with_gradient] += 1
    firsts = np.searchsorted(ordinary, last, side="right")
    silent = len(ordinary) - firsts
    rate = (active + 0.5) / (firsts + 1)
    unlikely = (last < 0) | ((1 - rate) ** silent < _CHANCE / max(size, 1))
    is_idle = listed & unlikely & (silent >= _MIN_RECORDS)
    starts = np.unique(firsts[is_idle])
    for first in starts[:MAX_SENTENCES]:
        names = [run.names[i] for i in np.flatnonzero(is_idle & (firsts == first))]
        yield RunFinding(
            "warning",
            f"{some_names(names)} {_verb(names, 'has', 'have')} had no gradient since update "
            f"{run.steps[ordinary[first]]} ({len(ordinary) - first:,} records).",
            int(ordinary[first]),
            ("norms", names[0]),
        )
    if later := int((is_idle & np.isin(firsts, starts[MAX_SENTENCES:])).sum()):
        yield RunFinding("warning", f"{later:,} more stopped getting a gradient later.")


def _dominant(analysis: Analysis) -> Iterator[RunFinding]:
    usual = analysis.usual
    if np.count_nonzero(usual) >= _DOMINANT_MIN_TENSORS:
        share = 1 / float(np.sum((usual / usual.max()) ** 2))
        if share > _DOMINANT_SHARE:
            yield RunFinding(
                "note",
                f"{some_names([analysis.run.names[usual.argmax()]])} usually makes up "
                f"{percent(share)} of the squared norm, so a joint limit follows that one tensor.",
            )


def _movement(analysis: Analysis) -> Iterator[RunFinding]:
    """From the later half of the records, as weights that start at 0 move fast at first."""
    run = analysis.run
    updates = [
        update
        for update, row in run.ratios.items()
        if not analysis.skipped[update]
        and run.norm[update] > 0
        and (run.lr[update] != 0 or row.values.any())
    ]
    updates = updates[-min(_RECENT_RATIOS, max(_MIN_RECORDS, len(updates) // 2)) :]
    if len(updates) < _MIN_RECORDS:
        return
    ratios = run.matrix([run.ratios[update] for update in updates], absent=np.nan)
    measured = np.isfinite(ratios).sum(axis=0) >= _MIN_RECORDS
    still = measured & ~(ratios > 0).any(axis=0)
    if names := [run.names[i] for i in np.flatnonzero(still)]:
        yield RunFinding(
            "warning",
            f"The weights of {some_names(names)} did not move in any update that measured them "
            f"since update {run.steps[updates[0]]}.",
            updates[0],
            ("ratios", names[0]),
        )
    moving = np.flatnonzero(measured & ~still)
    typical = np.nanmedian(np.where(np.isfinite(ratios), ratios, np.nan)[:, moving], axis=0)
    moving, typical = moving[typical > 0], typical[typical > 0]
    usual = _peers_median([run.names[i] for i in moving], typical)
    for word, times, limit in [
        ("more", typical / usual, _FAR_MORE),
        ("less", usual / typical, _FAR_LESS),
    ]:
        if len(odd := _above(times, limit)):
            names = [run.names[i] for i in moving[odd]]
            yield RunFinding(
                "warning",
                f"{some_names(names)} {_verb(names, 'moves', 'move')} far {word} than the rest: "
                f"{_verb(names, '', 'the first ')}by {figure(typical[odd[0]])} of its norm in an "
                f"update, against {figure(usual[odd[0]])}.",
                updates[0],
                ("ratios", names[0]),
            )


def _growth(analysis: Analysis) -> Iterator[RunFinding]:
    """Finds large logits, and anything that has grown a hundredfold and is still growing."""
    for key in ("peaks", "weight_norms"):
        grown = [each for each in analysis.growth(key) if _is_alarming(each)]
        if grown:
            name, (updates, values), _ = max(grown, key=lambda each: each.name.endswith(_LOGITS))
            is_finite = np.isfinite(values)
            updates, values = updates[is_finite], values[is_finite]
            start = int(updates[np.flatnonzero(values < 2 * values[0])[-1]])
            module = some_names([name.removesuffix(_LOGITS)])
            subject = "The logits in" if name.endswith(_LOGITS) else "The output of"
            more = f", and {len(grown) - 1:,} more grew too" * (len(grown) > 1)
            yield RunFinding(
                "warning",
                f"{subject if key == 'peaks' else 'The norm of'} {module} grew from "
                f"{figure(values[0])} to {figure(values[-1])} after update "
                f"{analysis.run.steps[start]}{more}. Such growth often ends in NaN: consider a "
                "lower learning rate.",
                start,
            )


def _is_alarming(growth: Growth) -> bool:
    if growth.times < _GREW:
        return False
    values = growth.series.values[np.isfinite(growth.series.values)]
    if growth.name.endswith(_LOGITS):
        return bool(values[-1] > max(_LARGE_LOGITS, _GREW * values[0]))
    return bool(values[-1] > max(_GREW_MANIFOLD * values[0], 2 * values[len(values) // 2]))


def _peers_median(names: list[str], values: Floats) -> Floats:
    """For each tensor, the median of its kind, or NaN if there are too few of that.

    A bias is compared with biases, since it often starts at 0 and so has a far greater ratio.
    """
    kinds = defaultdict(list)
    for index, name in enumerate(names):
        kinds[name.endswith("bias")].append(index)
    medians = np.full(len(names), np.nan)
    for members in kinds.values():
        if len(members) >= 3:
            medians[members] = np.median(values[members])
    return medians


def _above(values: Floats, limit: float) -> Ints:
    """The positions of the values above ``limit``, from the greatest down."""
    found = np.flatnonzero(values > limit)
    return found[np.argsort(-values[found], kind="stable")]


def _verb(names: list[str], one: str, several: str) -> str:
    return one if len(names) == 1 else several


FINDERS = (_idle_tensors, _movement, _growth, _dominant)
