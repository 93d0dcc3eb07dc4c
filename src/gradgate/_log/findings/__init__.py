"""A run in plain sentences. Each claims only what the records support.

The thresholds in these modules say what is worth a sentence, and change nothing else.
"""

from __future__ import annotations

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.findings import course, layers, updates
from gradgate._log.wording import RunFinding, figure, percent

_LEVELS = ("problem", "warning", "note")


def findings(analysis: Analysis) -> list[RunFinding]:
    """The gravest first."""
    finders = (*updates.FINDERS, *layers.FINDERS, *course.FINDERS)
    found = [finding for finder in finders for finding in finder(analysis)]
    return sorted(found, key=lambda finding: _LEVELS.index(finding.level))


def headline(analysis: Analysis) -> dict[str, str]:
    run = analysis.run
    figures = {
        "updates": f"{len(run.steps):,}",
        "clipped": percent(float(run.clipped.mean())),
        "spikes": f"{len(analysis.spikes):,}",
        "skipped": f"{len(run.skips):,}",
    }
    if run.drops:
        figures["dropped batches"] = f"{sum(drop.batches for drop in run.drops.values()):,}"
    if len(analysis.norms):
        figures["median norm"] = figure(float(np.median(analysis.norms)))
    if len(finite := np.flatnonzero(np.isfinite(run.loss))):
        when = f" at {run.steps[finite[-1]]}" * bool(finite[-1] < len(run.steps) - 1)
        figures["last loss"] = figure(run.loss[finite[-1]]) + when
    return figures
