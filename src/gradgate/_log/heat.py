"""The numbers of the heat map: each layer's norm over its usual norm, against time."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.run import Floats

# Fewer columns than the image is wide in pixels, so that a browser's scaling cannot drop one.
_COLUMNS = 480
_MAX_LAYERS, _MIN_LAYERS = 160, 16
_MAX_RATIO = 1e100  # keeps sums of ratios finite, since inf marks a non-finite gradient
_MAX_MODULE_DEPTH = 12  # bounds the search for a level of modules to group the tensors by
# A cell shows the mean of its ordinary records, or their peak if that is above this ratio.
_PEAK_RATIO = 4


class Heat(NamedTuple):
    """The heat map's row labels, and each cell's norm over the layer's usual norm."""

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
        finite = np.fmin(row.values / analysis.usual[row.tensors], _MAX_RATIO) * (row.values > 0)
        ratios, column = np.zeros(len(layers)), columns[update]
        np.maximum.at(ratios, layer_of[row.tensors], np.where(row.values < np.inf, finite, np.inf))
        if not is_event[update]:
            sums[column] += ratios
            counts[column] += 1
        is_peak = is_event[update] or ratios > _PEAK_RATIO
        np.fmax(peaks[column], ratios, out=peaks[column], where=is_peak)
    # An ordinary record fills the columns up to the next one. A spike or a skip fills just one.
    last_filled = np.maximum.accumulate(np.where(counts[:, 0], np.arange(width), 0))
    means = sums / np.where(counts, counts, np.nan)
    return Heat(layers, np.fmax(means[last_filled], peaks).T)


def _layers(names: list[str]) -> tuple[list[str], list[int]]:
    """Group consecutive tensors into rows. Returns each row's label and first tensor.

    A row is one tensor if they all fit, or else a module at the deepest level that fits.
    """
    if len(names) <= _MAX_LAYERS:
        return names, list(range(len(names)))
    paths = [name.split(".") for name in names]
    for depth in range(min(_MAX_MODULE_DEPTH, max(map(len, paths))), 0, -1):
        modules = [".".join(path[:-1][:depth] or path) for path in paths]
        runs = [(module, len(list(members))) for module, members in groupby(modules)]
        if _MIN_LAYERS <= len(runs) <= _MAX_LAYERS:
            starts = np.cumsum([0] + [size for _, size in runs[:-1]]).tolist()
            return [module for module, _ in runs], starts
    size = -(-len(names) // _MAX_LAYERS)
    starts = list(range(0, len(names), size))
    return [f"{names[i]} +{len(names[i : i + size]) - 1}" for i in starts], starts
