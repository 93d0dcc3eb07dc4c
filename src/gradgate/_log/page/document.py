"""The page's HTML. What can be read without a script is written here, and the rest is data."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template

from plotly.offline import get_plotlyjs

from gradgate._log.page.summary import RunSummary
from gradgate._log.wording import counted, percent

_SCRIPTS = ("shared.js", "charts.js", "tooltips.js", "heat.js", "events.js", "main.js")
_COLORS = 8  # that page.css has for runs


def page(runs: Sequence[RunSummary], watching: bool = False) -> str:
    """A page that is ``watching`` loads itself again now and then."""
    plotly, own = get_plotlyjs(), "\n".join(map(_asset, _SCRIPTS))
    data = {"runs": [run.data for run in runs], "watching": watching, "written": time.time()}
    headlines = [run.headline for run in runs]
    return Template(_asset("page.html")).substitute(
        scripts=" ".join(map(_hash, (plotly, own))),
        title=html.escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
        style=_asset("page.css"),
        headline=_list(headlines[0], "tiles") if len(runs) == 1 else _table(runs, headlines),
        findings="".join(_findings(runs, index) for index in range(len(runs))),
        limits=_limits(runs),
        facts="".join(_label(runs, i) + _list(run.facts, "facts") for i, run in enumerate(runs)),
        # With no "<" in it, no name can end the element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        plotly=plotly,
        own=own,
    )


def _asset(name: str) -> str:
    return resources.files("gradgate._log.page").joinpath(name).read_text("utf-8")


def _hash(script: str) -> str:
    """The page's security policy lets only these scripts run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _name(runs: Sequence[RunSummary], index: int) -> str:
    return f'<i class="dot run-{index % _COLORS}"></i>{html.escape(runs[index].name)}'


def _label(runs: Sequence[RunSummary], index: int) -> str:
    return f"<h3>{_name(runs, index)}</h3>" if len(runs) > 1 else ""


def _list(entries: Mapping[str, str], style: str) -> str:
    items = (f"<div><dt>{k}</dt><dd>{html.escape(v)}</dd></div>" for k, v in entries.items())
    return f'<dl class="{style}">{"".join(items)}</dl>'


def _table(
    runs: Sequence[RunSummary], rows: Sequence[Mapping[str, str]], corner: str = "run"
) -> str:
    """A row for each run, and a column for each key."""
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    head = "".join(f"<th>{key}</th>" for key in [corner, *keys])
    cells = ("".join(f"<td>{row.get(key, '')}</td>" for key in keys) for row in rows)
    body = "".join(f"<tr><th>{_name(runs, i)}</th>{own}</tr>" for i, own in enumerate(cells))
    return f'<div class="scroll"><table class="runs"><tr>{head}</tr>{body}</table></div>'


def _limits(runs: Sequence[RunSummary]) -> str:
    if not (limits := sorted({limit for run in runs for limit in run.limits})):
        return "<p>No update has a finite norm above 0.</p>"
    shares = [
        {f"{limit:g}": percent(run.shares_above[limit]) for limit in limits if run.shares_above}
        for run in runs
    ]
    return _table(runs, shares, corner="limit")


def _findings(runs: Sequence[RunSummary], index: int) -> str:
    items = []
    for (level, text, _, tensor), step in runs[index].findings:
        target = f'data-run="{index}" data-step="{step}" data-heat="{tensor[0] if tensor else ""}"'
        button = f' <button class="link" {target}>Show</button>' * (step is not None)
        sentence = re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(text))
        items.append(f'<li class="{level}"><b>{level}</b><span>{sentence}{button}</span></li>')
    listed = f'<ul class="findings">{"".join(items)}</ul>'
    if len(runs) == 1:
        return listed
    # With several runs the charts matter most, so only a run with a problem starts open.
    levels = Counter(finding.level for finding, _ in runs[index].findings)
    counts = ", ".join(counted(number, level) for level, number in levels.items())
    return (
        f"<details{' open' * ('problem' in levels)}><summary><b>{_name(runs, index)}</b> {counts}"
        f"</summary>{listed}</details>"
    )
