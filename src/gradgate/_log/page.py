"""The page: one file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import html
import math
from collections.abc import Iterable, Iterator
from importlib import resources
from itertools import islice

from gradgate._log import charts
from gradgate._log.analysis import Analysis, Event
from gradgate._log.findings import count, figure, findings, headline, percent, shown, why
from gradgate._log.heat import heat

# Size budgets for the two long tables, which keep the page under 10 MB.
_EVENT_BYTES, _TENSOR_BYTES = 5_000_000, 2_000_000
_MOST_EVENTS = 10_000
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(analysis: Analysis, title: str) -> str:
    figures = (f"<div><dt>{k}</dt><dd>{v}</dd></div>" for k, v in headline(analysis).items())
    sentences = (f"<li>{html.escape(sentence)}</li>" for sentence in findings(analysis))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{_text(title)} · gradgate report</title>
<style>{resources.files(__package__).joinpath("page.css").read_text("utf-8")}</style>
</head>
<body>
<h1>{_text(title)} <small>gradgate report</small></h1>
<dl>{"".join(figures)}</dl>
<ul id="findings">{"".join(sentences)}</ul>
<h2>Update by update</h2>
<div role="img" aria-label="Loss, gradient norm, clips and skips against the update">
{charts.timeline(analysis)}</div>
<h2>Layer by layer</h2>
{_heat(analysis)}
<h2>Spikes and skips</h2>
{_events(analysis)}
<h2>What a fixed limit would have clipped</h2>
{_limits(analysis)}
</body>
</html>
"""


def _text(name: str) -> str:
    return html.escape(shown(name))


def _table(name: str, columns: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    return (
        f'<div class="scroll"><table id="{name}"><thead><tr>{head}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )


def _row(*cells: str) -> str:
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>\n"


def _take_within_bytes(budget: int, rows: Iterable[str]) -> Iterator[str]:
    for row in rows:
        if (budget := budget - len(row.encode())) < 0:
            return
        yield row


def _heat(analysis: Analysis) -> str:
    run = analysis.run
    if not run.names:
        return "<p>This log holds no norms of single tensors.</p>"
    layers, ratios = heat(analysis)
    labels = (f'<div title="{_text(name)}"><bdi>{_text(name)}</bdi></div>' for name in layers)
    png = base64.b64encode(charts.heat_png(ratios)).decode()
    shares = {step: (step - run.steps[0] + 0.5) / run.span for step in charts.ticks(run)}
    ticks = (f'<span style="left:{share:.2%}">{step:,}</span>' for step, share in shares.items())
    merged = " A row shows the greatest of its tensors." * (len(layers) < len(run.names))
    return f"""<p>Each tensor's norm over its own median, in the model's order.{merged}</p>
<div class="heat" style="--left:{charts.LEFT:.0%};--width:{charts.RIGHT - charts.LEFT:.0%}">
<div class="layers">{"".join(labels)}</div>
<img alt="Heat map of layer against update" src="data:image/png;base64,{png}">
<div class="ticks">{"".join(ticks)}</div>
<p class="key">a tenth<i class="scale"
style="background:linear-gradient(90deg,{",".join(charts.heat_scale())})"></i>ten times
<i style="background:{charts.NONFINITE}"></i>NaN or inf
<i style="background:{charts.NO_GRADIENT}"></i>no gradient</p>
</div>
{_tensors(analysis)}"""


def _tensors(analysis: Analysis) -> str:
    run = analysis.run
    each = zip(run.names, analysis.usual.tolist(), analysis.last_gradient.tolist(), strict=True)
    rows = (
        _row(f"<code>{_text(name)}</code>", figure(usual), f"{run.steps[last]}" * (last >= 0))
        for name, usual, last in each
    )
    kept = list(_take_within_bytes(_TENSOR_BYTES, rows))
    table = _table("tensors", ("tensor", "median norm", "last gradient on record"), kept)
    summary = f"The norms of {count(len(kept), 'tensor')}"
    return f"<details><summary>{summary}</summary>{table}</details>"


def _events(analysis: Analysis) -> str:
    if not (events := analysis.events()):
        return "<p>There were none.</p>"
    rows = _take_within_bytes(
        _EVENT_BYTES, (_event(analysis, e) for e in islice(events, _MOST_EVENTS))
    )
    listed = sorted(zip((event.update for event in events), rows, strict=False))
    note = (
        "A spike is a norm far above those just before it. Each tensor is compared with its "
        "recent norms."
    )
    if len(listed) < len(events):
        note += (
            f" Of {len(events):,}, the table has room for {len(listed):,}: the greatest spikes and "
            "the first skips. The charts cover all."
        )
    columns = ("update", "what happened", "norm", "× usual", "loss", "tensors that moved most")
    return f"<p>{note}</p>" + _table("events", columns, (row for _, row in listed))


def _event(analysis: Analysis, event: Event) -> str:
    run, update, skip = analysis.run, event.update, event.skip
    if skip:
        what = f"skipped for {html.escape(why(skip.reason))}"
    else:
        what = "spike, clipped" if run.clipped[update] else "spike, not clipped"
    if skip and skip.nonfinite:
        tensors = [f"<code>{_text(name)}</code>" for name in skip.nonfinite[:3]]
        if more := len(skip.nonfinite[3:]):
            tensors[-1] += f" and {more:,} more"
    else:
        tensors = [
            f"<code>{_text(name)}</code> " + (f"{figure(ratio)}×" if ratio < math.inf else "from 0")
            for name, ratio in analysis.top_rises(update)
        ]
    ratio, loss = ("" if math.isnan(x) else figure(x) for x in (event.ratio, run.loss[update]))
    norm = figure(run.norm[update])
    return _row(f"{run.steps[update]}", what, norm, ratio, loss, "<br>".join(tensors))


def _limits(analysis: Analysis) -> str:
    if not (limits := analysis.limits()):
        return "<p>No update has a finite norm above 0.</p>"
    rows = (
        _row(f"{limit:g}", percent(share), f'<span class="bar" style="width:{share:.1%}"></span>')
        for limit, share in limits.items()
    )
    return (
        "<p>The share of this run's finite norms that lie above each limit. Under another limit "
        "the run, and so its norms, would have gone differently.</p>"
    ) + _table("limits", ("limit", "would have clipped", ""), rows)
