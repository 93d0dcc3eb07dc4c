"""The pictures, drawn with Matplotlib. No text from the log passes through here."""

from __future__ import annotations

import io

import numpy as np
from matplotlib import colormaps, image, style, ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba
from matplotlib.figure import Figure

from gradgate._log.analysis import Analysis
from gradgate._log.run import Flags, Floats, Run

LEFT, RIGHT = 0.25, 0.98
"""The ends of the time axis, as shares of the page's width. The heat map has the same."""
NONFINITE, NO_GRADIENT = "#111111", "#a3a9b1"

_COLUMNS = 1500  # a long run is reduced to this many positions on the time axis, to bound the SVG
_MAX_PLOTTED = 1e100  # values are clamped to this, so that axis arithmetic cannot overflow
_INK, _BEFORE, _AFTER, _CLIP, _SPIKE = "#30363d", "#9db4cf", "#1f5fa8", "#e3a008", "#c62f2f"
_HEAT = colormaps["RdBu_r"]
_METADATA = ("Creator", "Date", "Format", "Type")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gradgate",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c4c9cf",
    "axes.grid": True,
    "grid.color": "#eceef1",
    "xtick.color": "#59636e",
    "ytick.color": "#59636e",
    "path.simplify": False,
}


def envelope(run: Run, values: Floats) -> tuple[Floats, Floats]:
    """Steps and values of a line that keeps the least and the greatest value of every column."""
    if len(values) <= 2 * _COLUMNS:
        return run.steps.astype(float), values
    starts = np.unique(run.columns(_COLUMNS), return_index=True)[1]
    ends = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    return np.repeat(run.steps[starts], 2).astype(float), ends.ravel()


def marks(run: Run, chosen: Flags, values: Floats) -> tuple[Floats, Floats]:
    """Steps and values of the chosen updates, keeping only the largest in each column."""
    updates = np.flatnonzero(chosen)
    updates = updates[np.argsort(-values[updates], kind="stable")]
    updates = updates[np.unique(run.columns(_COLUMNS)[updates], return_index=True)[1]]
    return run.steps[updates].astype(float), values[updates]


def timeline(analysis: Analysis) -> str:
    """Loss, norm, clips and skips, and loss scale over one axis, as an ``<svg>`` element."""
    run = analysis.run
    panels = [(_norm, 2.0), (_decisions, 0.5)]
    if np.isfinite(run.loss).any():
        panels.insert(0, (_loss, 1.5))
    if run.span > _COLUMNS / 2 and run.clipped.any():  # too dense to tell the marks apart
        panels.append((_share_clipped, 0.8))
    if np.isfinite(run.loss_scale).any():
        panels.append((_loss_scale, 0.8))
    heights = [height for _, height in panels]
    total = sum(heights) + 0.7
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(11, total))
        grid = {"left": LEFT, "right": RIGHT, "top": 1 - 0.1 / total, "bottom": 0.3 / total}
        rows = figure.subplots(
            len(panels), sharex=True, height_ratios=heights, gridspec_kw={**grid, "hspace": 0.14}
        )
        for (draw, _), axes in zip(panels, rows, strict=True):
            draw(axes, analysis)
        axes.set_xlim(run.steps[0] - 0.5, run.steps[-1] + 0.5)
        axes.xaxis.set_major_locator(ticker.FixedLocator(ticks(run)))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(_METADATA))
    return "<svg" + text.getvalue().partition("<svg")[2]


def ticks(run: Run) -> list[int]:
    first, last = int(run.steps[0]), int(run.steps[-1])
    locator = ticker.MaxNLocator(8, integer=True, steps=[1, 2, 5, 10])
    steps = locator.tick_values(first, last + 1)
    return sorted({int(step) for step in steps if first <= step <= last}) or [first]


def _title(axes: Axes, title: str, legend: bool = False) -> None:
    """Put the title in the left margin, which lines up with the heat map's layer names."""
    left = -LEFT / (RIGHT - LEFT)
    axes.text(left, 1, title, transform=axes.transAxes, va="top", size=10, weight="bold", c=_INK)
    if legend:
        axes.legend(loc="upper left", bbox_to_anchor=(left, 0.88), frameon=False, borderaxespad=0)


def _line(axes: Axes, run: Run, values: Floats, **look: object) -> None:
    marker = "." if len(values) < 30 else None
    axes.plot(*envelope(run, values), lw=1, marker=marker, **look)  # type: ignore[arg-type]


def _logarithmic(axes: Axes, *series: Floats) -> list[Floats]:
    """Make the axis logarithmic, and clamp the values to within 1e6 times the median."""
    series = tuple(np.where((values > 0) & (values < np.inf), values, np.nan) for values in series)
    known = series[0][np.isfinite(series[0])]
    if not len(known):
        return list(series)
    middle = float(np.clip(np.median(known), 1 / _MAX_PLOTTED, _MAX_PLOTTED))
    drawn = [np.clip(values, middle / 1e6, middle * 1e6) for values in series]
    low, high = np.nanmin(drawn) / 1.3, np.nanmax(drawn) * 1.5
    axes.set_yscale("log")
    axes.set_ylim(low, high)
    digits = (1, 2, 5) if high / low < 100 else (1, 3) if high / low < 3000 else (1,)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=digits, numticks=10))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    return drawn


def _loss(axes: Axes, analysis: Analysis) -> None:
    loss = analysis.run.loss
    loss = np.where(np.isfinite(loss), np.clip(loss, -_MAX_PLOTTED, _MAX_PLOTTED), np.nan)
    if 0 < 20 * np.nanmin(loss) < np.nanmax(loss):  # a wide range reads better on a log axis
        (loss,) = _logarithmic(axes, loss)
    _line(axes, analysis.run, loss, color=_INK, gid="loss")
    _title(axes, "Loss")


def _norm(axes: Axes, analysis: Analysis) -> None:
    run = analysis.run
    applied = np.where(analysis.skipped, np.nan, run.norm_after)
    before, after = _logarithmic(axes, run.norm, applied)
    _line(axes, run, before, color=_BEFORE, label="before the rules", gid="norm")
    _line(axes, run, after, color=_AFTER, label="after the rules", gid="norm-after")
    spikes = marks(run, analysis.spiked, before)
    axes.plot(*spikes, "o", ms=4, mfc="none", mec=_SPIKE, label="spike", gid="spikes")
    _title(axes, "Gradient norm", legend=True)


def _decisions(axes: Axes, analysis: Analysis) -> None:
    run = analysis.run
    kinds = {"skipped": (analysis.skipped, "x", _SPIKE), "clipped": (run.clipped, "|", _CLIP)}
    for height, (kind, (chosen, marker, color)) in enumerate(kinds.items()):
        where = marks(run, chosen, np.full(len(chosen), float(height)))
        axes.plot(*where, marker, color=color, ms=8 if marker == "|" else 5, gid=kind)
    axes.set_yticks([0, 1], list(kinds))
    axes.set_ylim(-0.7, 1.7)
    axes.grid(False, axis="y")
    _title(axes, "Decisions")


def _share_clipped(axes: Axes, analysis: Analysis) -> None:
    run, bins = analysis.run, 75
    columns = run.columns(bins)
    counts = np.bincount(columns, minlength=bins)
    shares = np.bincount(columns, run.clipped, bins) / np.maximum(counts, 1)
    edges = run.steps[0] - 0.5 + np.linspace(0, run.span, bins + 1)
    axes.stairs(shares, edges, fill=True, color=_CLIP, zorder=2, gid="share-clipped")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _title(axes, "Share clipped")


def _loss_scale(axes: Axes, analysis: Analysis) -> None:
    scale = analysis.run.loss_scale
    powers = np.where((scale > 0) & (scale < np.inf), np.log2(scale), np.nan)
    _line(axes, analysis.run, powers, color=_INK, drawstyle="steps-post", gid="loss-scale")
    low, high = axes.get_ylim()
    axes.set_ylim(low - 0.5, high + 0.5)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(3, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("2^{x:.0f}")
    _title(axes, "Loss scale")


def heat_png(ratios: Floats) -> bytes:
    """One pixel for each cell, from blue at a tenth of the usual norm to red at ten times."""
    colors = _HEAT(0.5 + 0.45 * np.clip(np.log10(ratios), -1, 1))
    colors[ratios == 0] = to_rgba(NO_GRADIENT)
    colors[ratios == np.inf] = to_rgba(NONFINITE)
    data = io.BytesIO()
    image.imsave(data, colors, format="png", origin="upper", metadata={"Software": "gradgate"})
    return data.getvalue()


def heat_scale() -> list[str]:
    """The colours of ``heat_png``, from its one end to the other."""
    return [to_hex(_HEAT(share)) for share in np.linspace(0.05, 0.95, 9)]
