"""All that the page needs of one run, so that the run itself can be let go."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

import numpy as np

from gradgate._log.analysis import Analysis
from gradgate._log.findings import findings, headline
from gradgate._log.page.curves import MOST_NAMED_CURVES, curves, seconds_per_update
from gradgate._log.page.events import events
from gradgate._log.page.heat import heat
from gradgate._log.wording import RunFinding, shown, shown_text

# All runs share these. With Plotly's 4.7 MB they keep the page under 10 MB.
_POINTS, _HEAT_CELLS, _HEAT_ROWS, _EVENT_BYTES = 130_000, 450_000, 1500, 1_500_000
_MAX_STARTS = 50
_LAST_TIME = 2**35  # in seconds, about the year 3000


class RunSummary(NamedTuple):
    name: str
    headline: dict[str, str]
    findings: list[tuple[RunFinding, int | None]]
    """Each with its step."""
    facts: dict[str, str]
    limits: list[float]
    shares_above: dict[float, float]
    data: dict[str, Any]
    """What the page's script draws."""


def summarize(analysis: Analysis, name: str, runs: int = 1) -> RunSummary:
    """``runs`` is the number of runs that will share the page."""
    run = analysis.run
    starts = {int(run.steps[update]): "resumed" for update in run.versions if update}
    starts |= {rollback.step: "rollback" for rollback in run.rollbacks}
    found = findings(analysis)
    data = {
        "name": shown(name),
        "range": [int(run.steps[0]), int(run.steps[-1])],
        "starts": sorted(starts.items())[-_MAX_STARTS:],
        "curves": curves(analysis, _POINTS // runs),
        "heat": heat(analysis, _HEAT_CELLS // runs, max(1, _HEAT_ROWS // runs)),
        "noted": [shown(finding.tensor[1]) for finding in found if finding.tensor],
        "events": events(analysis, _EVENT_BYTES // runs),
    }
    return RunSummary(
        name=shown(name),
        headline=headline(analysis),
        findings=[(f, None if f.update is None else int(run.steps[f.update])) for f in found],
        facts=_facts(analysis),
        limits=analysis.limits(),
        shares_above=analysis.shares_above(),
        data=data,
    )


def _facts(analysis: Analysis) -> dict[str, str]:
    run, facts = analysis.run, {}
    if run.rules:
        facts["rules"] = shown_text(", ".join(next(reversed(run.rules.values()))) or "none")
    if len(times := run.time[(run.time > 0) & (run.time < _LAST_TIME)]):
        for key, seconds in (("first record", times[0]), ("last record", times[-1])):
            facts[key] = f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
        each = seconds_per_update(analysis) * np.diff(run.steps, prepend=0)
        facts["time in training"] = str(timedelta(seconds=round(min(np.nansum(each), _LAST_TIME))))
    if run.versions:
        versions = next(reversed(run.versions.values()))
        facts["starts"] = f"{len(run.versions):,}"
        facts["versions"] = shown_text(", ".join(f"{k} {v}" for k, v in versions.items()))
    if run.names:
        facts["tensors"] = f"{len(run.names):,}, with their norms in {len(run.rows):,} records"
    kinds = Counter(key for key, _ in run.series if key in ("numbers", "losses", "lrs"))
    if beyond := sum(max(0, number - MOST_NAMED_CURVES) for number in kinds.values()):
        facts["not drawn"] = f"{beyond:,} more series, which gradgate.read_log returns"
    return facts
