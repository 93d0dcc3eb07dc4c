"""The numbers of the heat map: each layer's norm over its usual norm, against time."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.run import Floats

# Fewer columns than the page has pixels, so that no browser scales one away.
_COLUMNS = 480
_MOST_LAYERS, _LEAST_LAYERS = 160, 16
_GREATEST = 1e100
# A cell is the mean of its calm records, unless one of them is this many times the usual norm.
_STANDS_OUT = 4


class Heat(NamedTuple):
    layers: list[str]
    times: Floats
    """Layers by columns, with inf for NaN or inf, 0 for no gradient and NaN for no record."""


def heat(analysis: Analysis) -> Heat:
    run = analysis.run
    layers, starts = _layers(run.names)
    layer_of = np.searchsorted(starts, np.arange(len(run.names)), side="right") - 1
    width = min(_COLUMNS, run.span)
    columns, is_event = run.columns(width), analysis.spiked | analysis.skipped
    sums, counts = np.zeros((width, len(layers))), np.zeros((width, 1))
    peaks = np.full((width, len(layers)), np.nan)
    for update, row in run.rows.items():
        finite = np.fmin(row.norms / analysis.usual[row.tensors], _GREATEST) * (row.norms > 0)
        times, column = np.zeros(len(layers)), columns[update]
        np.maximum.at(times, layer_of[row.tensors], np.where(row.norms < np.inf, finite, np.inf))
        if not is_event[update]:
            sums[column] += times
            counts[column] += 1
        shows = is_event[update] or times > _STANDS_OUT
        np.fmax(peaks[column], times, out=peaks[column], where=shows)
    # A calm record stands for the updates until the next one; a spike or a skip only for itself.
    held = np.maximum.accumulate(np.where(counts[:, 0], np.arange(width), 0))
    means = sums / np.where(counts, counts, np.nan)
    return Heat(layers, np.fmax(means[held], peaks).T)


def _layers(names: list[str]) -> tuple[list[str], list[int]]:
    """Labels for runs of neighbouring tensors, and where each run starts.

    A run is one tensor if there is room, or else the smallest kind of module that fits.
    """
    if len(names) <= _MOST_LAYERS:
        return names, list(range(len(names)))
    paths = [name.split(".") for name in names]
    for depth in range(min(12, max(map(len, paths))), 0, -1):
        modules = [".".join(path[:-1][:depth] or path) for path in paths]
        runs = [(module, len(list(members))) for module, members in groupby(modules)]
        if _LEAST_LAYERS <= len(runs) <= _MOST_LAYERS:
            starts = np.cumsum([0] + [size for _, size in runs[:-1]]).tolist()
            return [module for module, _ in runs], starts
    size = -(-len(names) // _MOST_LAYERS)
    starts = list(range(0, len(names), size))
    return [f"{names[i]} +{len(names[i : i + size]) - 1}" for i in starts], starts
