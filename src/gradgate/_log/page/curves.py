"""The lines of the charts, thinned so that no peak is lost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.run import Floats, Ints, Series
from gradgate._log.wording import shown

MOST_NAMED_CURVES = 48
"""Of each kind whose names are the user's: numbers, losses and parameter groups."""

_MOST_GROWN = 4  # of the peaks, and of the weights' norms: one for each kind of dash
_MAIN_CHARTS = ("loss", "norm")
_MAIN_WEIGHT = 5  # their lines get this many times the points of another
_TREND_BLOCKS, _MIN_BLOCK = 150, 5
_MAX_PLOTTED = 1e100  # values are clamped to this, so that an axis' arithmetic cannot overflow


class _Curve(NamedTuple):
    chart: str
    name: str
    series: Series
    has_trend: bool = False


def curves(analysis: Analysis, points: int) -> list[dict[str, Any]]:
    """Each line as the page's script takes it, with about ``points`` points in all."""
    found = [curve for curve in _all(analysis) if np.isfinite(curve.series.values).any()]
    lines = []
    for (chart, name, (updates, values), has_trend), most in zip(
        found, _shares(found, points), strict=True
    ):
        steps, kept = analysis.run.steps[updates], envelope(values, most)
        line = {"chart": chart, "name": name, **_points(steps[kept], values[kept])}
        line["thinned"] = len(kept) < len(values)
        if has_trend and len(trend := _blocks(np.flatnonzero(np.isfinite(values)))):
            middles = steps[trend[:, trend.shape[1] // 2]]
            line["trend"] = _points(middles, np.median(values[trend], axis=1))
        lines.append(line)
    return lines


def _shares(found: list[_Curve], points: int) -> list[int]:
    """How many points each line may have. What a short one leaves goes to the others."""
    weights = [_MAIN_WEIGHT if curve.chart in _MAIN_CHARTS else 1 for curve in found]
    lengths, shares = [len(curve.series.values) for curve in found], [0] * len(found)
    unserved = sum(weights)
    for i in sorted(range(len(found)), key=lambda i: lengths[i] / weights[i]):
        shares[i] = min(lengths[i], points * weights[i] // unserved)
        points, unserved = points - shares[i], unserved - weights[i]
    return shares


def envelope(values: Floats, most: int) -> Ints:
    """At most about ``most`` positions: the ends, and the least and greatest of each stretch."""
    if len(values) <= most:
        return np.arange(len(values))
    size = math.ceil(2 * len(values) / max(most, 2))
    padded = np.append(values, np.full(-len(values) % size, np.nan)).reshape(-1, size)
    finite, starts = np.isfinite(padded), np.arange(0, len(values), size)
    least = starts + np.where(finite, padded, np.inf).argmin(axis=1)
    greatest = starts + np.where(finite, padded, -np.inf).argmax(axis=1)
    return np.unique(np.concatenate([[0, len(values) - 1], least, greatest]))


def rounded(value: float) -> float | None:
    """Five digits, and None for what JSON cannot hold."""
    if not math.isfinite(value):
        return None
    return float(f"{max(-_MAX_PLOTTED, min(value, _MAX_PLOTTED)):.5g}")


def _points(steps: Ints, values: Floats) -> dict[str, Any]:
    """Steps are stored as differences, which are far shorter."""
    return {"dx": np.diff(steps, prepend=0).tolist(), "y": [rounded(y) for y in values.tolist()]}


def _blocks(positions: Ints) -> Ints:
    """Rows of equally many positions that reach to the last; none if there are too few."""
    size = max(_MIN_BLOCK, len(positions) // _TREND_BLOCKS)
    blocks = positions[len(positions) % size :].reshape(-1, size)
    return blocks if len(blocks) >= 20 else blocks[:0]


def _all(analysis: Analysis) -> Iterator[_Curve]:
    run, every = analysis.run, np.arange(len(analysis.run.steps))

    def known(values: Floats) -> Series:
        updates = np.flatnonzero(~np.isnan(values))
        return Series(updates, values[updates])

    def named(key: str) -> list[tuple[str, Series]]:
        found = [(shown(name), series) for (k, name), series in run.series.items() if k == key]
        return found[:MOST_NAMED_CURVES]

    yield _Curve("loss", "loss", known(run.loss), has_trend=True)
    yield _Curve("norm", "norm", Series(every, run.norm))
    if run.clipped.any():
        after = np.where(analysis.skipped, np.nan, run.norm_after)
        yield _Curve("norm", "after the rules", Series(every, after))
    for name, series in named("losses"):
        yield _Curve("losses", name, series)
    yield _Curve("lr", "group 0" if named("lrs") else "lr", known(run.lr))
    for name, series in named("lrs")[1:]:
        yield _Curve("lr", name, series)
    for name, series in named("numbers"):
        yield _Curve(f"numbers.{name}", name, series, has_trend=True)
    for key in ("peaks", "weight_norms"):
        for growth in analysis.growth(key)[:_MOST_GROWN]:
            yield _Curve(key, shown(growth.name) or "the model", growth.series)
    for _, series in named("noise_scale"):
        yield _Curve("noise_scale", "noise scale", series)
    if any(len(norms) > 1 for norms in run.batch_norms.values()):
        updates = np.array(list(run.batch_norms))
        for name, pick in (("greatest", np.fmax.reduce), ("least", np.fmin.reduce)):
            values = np.array([pick(norms) for norms in run.batch_norms.values()])
            yield _Curve("batch_norms", name, Series(updates, values))
    if run.clipped.any() and len(blocks := _blocks(every)):
        shares = 100 * run.clipped[blocks].mean(axis=1)
        yield _Curve("clipped", "clipped, %", Series(blocks[:, blocks.shape[1] // 2], shares))
    yield _Curve("loss_scale", "loss scale", known(run.loss_scale))
    for chart, values in (("weight", run.weight), ("epoch", run.epoch)):
        if len(np.unique((series := known(values)).values)) > 1:
            yield _Curve(chart, chart, series, has_trend=chart == "weight")
    yield _Curve("seconds", "seconds", known(seconds_per_update(analysis)), has_trend=True)


def seconds_per_update(analysis: Analysis) -> Floats:
    """NaN at each start of the run, since the pause before it is no update's time."""
    run = analysis.run
    seconds = np.diff(run.time, prepend=np.nan) / np.diff(run.steps, prepend=-1)
    seconds[list(run.versions)] = np.nan
    return np.where(seconds >= 0, seconds, np.nan)
