"""The updates that get a mark: spikes, skips and drops, each with what is known of it."""

from __future__ import annotations

import json
import math
from collections.abc import Container
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.findings.updates import explanation_text, nonfinite, spread, what_happened
from gradgate._log.page.curves import rounded
from gradgate._log.run import LoggedRun
from gradgate._log.wording import figure, percent, shown, shown_text

_BYTES_PER_MARK = 40
_MAX_TENSORS = 4  # listed for one event
_MIN_RISE = 1.1  # a tensor is listed only if its norm is above this multiple of its usual norm
_MAX_POSITIONS = 16


def events(analysis: Analysis, budget: int) -> dict[str, Any]:
    """Marks for all that fit in half of ``budget`` bytes, and details in what is left."""
    run, ranked = analysis.run, _by_priority(analysis)
    kept = _spread_over_the_run(analysis, ranked, budget // 2 // _BYTES_PER_MARK)
    labels: dict[str, int] = {}
    marks = [
        [
            int(run.steps[update]),
            _kind(run, update),
            labels.setdefault(what_happened(analysis, update), len(labels)),
            rounded(run.norm[update]),
            rounded(analysis.spikes.get(update, math.nan)),
        ]
        for update in kept
    ]
    budget -= len(json.dumps(marks))
    details = []
    for update in kept:
        detail = _detail(analysis, update)
        if (budget := budget - len(json.dumps(detail))) < 0:
            break
        details.append(detail)
    return {"marks": marks, "labels": list(labels), "details": details, "total": len(ranked)}


def _kind(run: LoggedRun, update: int) -> str:
    kinds: dict[str, Container[int]] = {
        "recovery": run.recoveries,
        "skip": run.skips,
        "drop": run.drops,
    }
    return next((kind for kind, updates in kinds.items() if update in updates), "spike")


def _by_priority(analysis: Analysis) -> list[int]:
    """The recoveries. Then in turn the explained updates, spikes by size, skips and drops."""
    run = analysis.run
    spikes = sorted(analysis.spikes, key=analysis.spikes.__getitem__, reverse=True)
    in_turn = chain.from_iterable(zip_longest(run.explanations, spikes, run.skips, run.drops))
    return [update for update in dict.fromkeys([*run.recoveries, *in_turn]) if update is not None]


def _spread_over_the_run(analysis: Analysis, ranked: list[int], most: int) -> list[int]:
    """If not all fit, keep the foremost of each kind in each stretch, and the foremost of all."""
    if len(ranked) <= most:
        return ranked
    updates = np.array(ranked)
    kinds = 2 * analysis.skipped[updates] + analysis.spiked[updates]
    stretches = analysis.run.columns(max(1, most // 8))[updates]
    firsts = np.unique(4 * stretches + kinds, return_index=True)[1]
    return [ranked[i] for i in np.union1d(firsts, np.arange(most - len(firsts)))]


def _detail(analysis: Analysis, update: int) -> dict[str, Any]:
    run, facts = analysis.run, {}
    for name, column in (("loss", run.loss), ("learning rate", run.lr), ("epoch", run.epoch)):
        if not math.isnan(column[update]):
            facts[name] = figure(column[update])
    if run.clipped[update] and not math.isnan(run.norm_after[update]):
        facts["norm after the rules"] = figure(run.norm_after[update])
    if not math.isnan(run.loss_scale[update]):
        facts["loss scale"] = figure(run.loss_scale[update])
    if (drop := run.drops.get(update)) and drop.positions:
        facts["dropped positions"] = _few(list(map(str, drop.positions)))
    if update in run.batch_norms:
        facts["micro-batches' norms"] = _few(list(map(figure, run.batch_norms[update])), "; ")
    detail: dict[str, Any] = {"facts": facts, "tensors": _tensors(analysis, update)}
    if update in analysis.spikes and (phrases := spread(analysis, update)):
        detail["summary"] = (
            f"The norm rose{',' * phrases[0].startswith('led')} {', '.join(phrases)}."
        )
    if update in run.skips and len(run.skips[update].nonfinite) > 1:
        detail["summary"] = f"NaN or inf {nonfinite(analysis, update)[0]}."
    if explained := run.explanations.get(update):
        # Where a batch was dropped and the rest was a spike, the explanation is of the drop alone.
        is_both = update in analysis.spikes and explained.fields.get("cause") != "spike"
        spike = detail.get("summary", "The norm was a spike.") if is_both else ""
        detail["summary"] = f"{explanation_text(explained)} {spike}".strip()
        for key in ("cause", "batch", "rank", "rows", "module", "operator", "where"):
            if (value := explained.fields.get(key)) is not None:
                items = value if isinstance(value, list) else [value]
                facts[key] = shown_text(_few(list(map(str, items))))
    return detail


def _tensors(analysis: Analysis, update: int) -> list[list[str]]:
    """Names, each with a remark: those with NaN or inf, or else those that made the norm rise."""
    run = analysis.run
    if (skip := run.skips.get(update)) and (names := skip.nonfinite[::-1]):
        listed = [[shown(name), "NaN or inf"] for name in names[:_MAX_TENSORS]]
        more = len(names) - len(listed)
        return listed + [[f"and {more:,} more", "nearer the input"]] * bool(more)
    if not (skip or update in analysis.spikes) or (rise := analysis.rise(update)) is None:
        return []
    # Those that add most to the norm, and the one that rose most, which may be small.
    by_share = np.argsort(-rise.shares, kind="stable")[: _MAX_TENSORS - 1].tolist()
    ratios = run.norms_at([update])[0] / analysis.usual  # as the heat map has them
    return [
        [shown(run.names[i]), f"{_times(ratios[i])}, {percent(rise.shares[i])} of the rise"]
        for i in dict.fromkeys([*by_share, int(rise.ratios.argmax())])
        if rise.ratios[i] > _MIN_RISE
    ]


def _times(ratio: float) -> str:
    return f"{figure(float(f'{ratio:.2g}'))}×" if ratio < math.inf else "from 0"


def _few(items: list[str], separator: str = ", ") -> str:
    more = len(items) - _MAX_POSITIONS
    return separator.join(items[:_MAX_POSITIONS]) + f" and {more:,} more" * (more > 0)
