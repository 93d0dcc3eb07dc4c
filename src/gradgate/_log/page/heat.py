"""The numbers of the heat map: a row for each tensor, and a column for each record."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.page.curves import rounded
from gradgate._log.run import Floats, LoggedRun, Row
from gradgate._log.wording import shown

_MAX_COLUMNS = 3000
_MIN_GROUPS = 16
_MAX_MODULE_DEPTH = 12  # bounds the search for a level of modules to group the tensors by
_PEAK_RATIO = 4  # an ordinary record with a norm this many times the usual one is kept as a peak
_HUGE = 1e38  # the end of the range of the codes, which also keeps squares finite
# A value is stored in 16 bits, as 256 × its binary logarithm. heat.js has the inverse.
_ABSENT, _ZERO, _NONFINITE, _ONE = 0, 1, 65535, 32768


def heat(analysis: Analysis, cells: int, most_rows: int) -> dict[str, Any] | None:
    """The maps of the gradients' norms and the update ratios, with about ``cells`` in all."""
    run = analysis.run
    if not run.names:
        return None
    labels, starts = group_tensors(run.names, most_rows)
    kinds = {key: rows for key, rows in (("norms", run.rows), ("ratios", run.ratios)) if rows}
    width = int(np.clip(cells // (len(labels) * len(kinds)), 2, _MAX_COLUMNS))
    maps = {}
    for key, rows in kinds.items():
        join = np.hypot if key == "norms" else np.fmax
        columns = list(_columns(analysis, rows, width, is_norms=key == "norms"))
        matrix = np.array([join.reduceat(values, starts) for _, _, values in columns])
        maps[key] = {
            "steps": [int(run.steps[update]) for update, _, _ in columns],
            "peaks": [int(is_peak) for _, is_peak, _ in columns],
            "codes": base64.b64encode(_codes(matrix).tobytes()).decode(),
        }
    usual = np.hypot.reduceat(np.fmin(analysis.usual, _HUGE), starts).tolist()
    return {"names": list(map(shown, labels)), "usual": list(map(rounded, usual)), "maps": maps}


def _columns(
    analysis: Analysis, rows: dict[int, Row], width: int, is_norms: bool
) -> Iterator[tuple[int, bool, Floats]]:
    """(update, whether a peak, values). A peak is drawn at its step, and others up to the next.

    If the records do not fit, each stretch gives the mean of its ordinary ones, and one peak.
    """
    run, updates = analysis.run, np.array(list(rows))
    is_event = analysis.spiked | analysis.skipped
    bins = updates if len(updates) <= width else run.columns(width // 2)[updates]
    for members in np.split(updates, np.flatnonzero(np.diff(bins)) + 1):
        values = run.matrix([rows[update] for update in members], absent=-np.inf)
        absent = np.isneginf(values)
        values = np.where(values < np.inf, np.clip(values, 0, _HUGE), np.inf)
        values[[is_norms and _has_only_bad_batches(run, update) for update in members]] = np.inf
        peaks = is_event[members] if is_norms else np.zeros(len(members), bool)
        if is_norms:
            peaks = peaks | np.isinf(values).any(axis=1)
        if not peaks.all():
            counts = (~absent[~peaks] | is_norms).sum(axis=0)
            yield int(members[~peaks][0]), False, values[~peaks].sum(axis=0) / counts
        if is_norms and len(members) > 1:
            peaks = peaks | (values > _PEAK_RATIO * analysis.usual).any(axis=1)
        if peaks.any():
            greatest = members[peaks][np.argmax(run.norm[members[peaks]])]  # a NaN is greatest
            yield int(greatest), True, values[peaks].max(axis=0)


def _has_only_bad_batches(run: LoggedRun, update: int) -> bool:
    """Whether all its batches were dropped, so that the record lists no tensor."""
    skip = run.skips.get(update)
    return skip is not None and skip.reason == "nonfinite" and not len(run.rows[update].tensors)


def _codes(matrix: Floats) -> Any:
    codes = np.clip(np.rint(256 * np.log2(matrix)) + _ONE, _ZERO + 1, _NONFINITE - 1)
    special = [np.isnan(matrix), matrix == 0, np.isinf(matrix)]
    return np.select(special, [_ABSENT, _ZERO, _NONFINITE], codes).astype("<u2")


def group_tensors(names: list[str], most: int) -> tuple[list[str], list[int]]:
    """Group consecutive tensors into rows. Returns each row's label and first tensor.

    A row is one tensor if they all fit, or else a module at the deepest level that fits.
    """
    if len(names) <= most:
        return names, list(range(len(names)))
    paths = [name.split(".") for name in names]
    for depth in range(min(_MAX_MODULE_DEPTH, max(map(len, paths))), 0, -1):
        modules = [".".join(path[:-1][:depth] or path) for path in paths]
        runs = [(module, len(list(members))) for module, members in groupby(modules)]
        if _MIN_GROUPS <= len(runs) <= most:
            starts = np.cumsum([0] + [size for _, size in runs[:-1]]).tolist()
            return [module for module, _ in runs], starts
    size = -(-len(names) // most)
    starts = list(range(0, len(names), size))
    return [f"{names[i]} +{len(names[i : i + size]) - 1}" for i in starts], starts
