"""`gradgate report`: what it finds in a run whose story is known, and the page in a browser."""

import io
import math
import os
import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib import image
from matplotlib.colors import to_rgb
from support import logs
from support.programs import run, run_python

from gradgate._cli import main
from gradgate._log import charts, page
from gradgate._log.analysis import Analysis
from gradgate._log.findings import findings
from gradgate._log.heat import heat
from gradgate._log.reader import read

ODD_NAMES = (
    "</div><script>document.body.remove()</script>",
    '"><img src=x onerror="document.body.remove()">',
    "$\\frac{1}$ &amp; 層",
    "\x1b[2J\ud800",
)
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("chrome")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    log = logs.write(
        tmp_path_factory.mktemp("story") / "run.jsonl", logs.reports(), tensors_every=10
    )
    printed = run(sys.executable, "-Werror", "-m", "gradgate", "report", log, cwd=log.parent)
    return log, printed, (log.parent / "report.html").read_text("utf-8")


def analysed(tmp_path, records):
    with logs.by_hand(tmp_path / "run.jsonl", records).open("rb") as file:
        return Analysis(read(file))


def table(text, name):
    body = re.search(rf'id="{name}">.*?(<tbody>.*?</tbody>)', text, re.S)[1]
    rows = ElementTree.fromstring(body.replace("<br>", " "))
    return [["".join(cell.itertext()) for cell in row] for row in rows]


def marks(text, kind):
    """Where the chart's marks of a kind are, as shares of the time axis."""
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", text, re.S)[0])
    width = float(svg.get("viewBox").split()[2])
    xs = [float(use.get("x")) for use in svg.findall(f".//*[@id='{kind}']//{{*}}use")]
    return (np.array(xs) / width - charts.LEFT) / (charts.RIGHT - charts.LEFT)


def test_the_summary_tells_the_story(story):
    _, printed, _ = story
    assert printed.splitlines() == [
        "updates: 120, clipped: 0.8%, spikes: 2, skipped: 2, median norm: 0.972, last loss: 0.805",
        "- Clipped on 0.8% of updates, typically to 48% of the norm.",
        "- 2 spikes, the greatest at update 90: 26.7 times the usual norm, led by 'embed.weight'.",
        "- 1 update skipped for NaN or inf at update 57, in 'head.weight'.",
        "- 1 update skipped for a spike at update 90.",
        "- 'block.1.weight' has had no gradient since update 70 (4 records).",
        "Wrote report.html",
    ]


def test_a_spike_is_laid_to_the_tensor_that_moved_most_and_not_to_the_greatest(story):
    spike, nonfinite, skipped = table(story[2], "events")
    assert spike[:2] == ["33", "spike, clipped"]
    name, times, *_ = spike[-1].split()
    assert (name, float(times[:-1])) == ("block.0.weight", pytest.approx(100, rel=0.1))
    assert (nonfinite[0], nonfinite[-1]) == ("57", "head.weight")
    assert (skipped[0], skipped[-1].split()[0]) == ("90", "embed.weight")


def test_the_charts_mark_each_clip_skip_and_spike(story):
    for kind, steps in {"clipped": [33], "skipped": [57, 90], "spikes": [33, 90]}.items():
        assert marks(story[2], kind) * 120 - 0.5 == pytest.approx(steps, abs=0.01)
    assert {"loss", "norm", "norm-after", "loss-scale"} <= set(re.findall('id="(.*?)"', story[2]))


def test_the_share_that_each_limit_would_have_clipped(story):
    norms = [report.norm for report in logs.reports() if not report.nonfinite]
    rows = table(story[2], "limits")
    assert len(rows) >= 4
    for limit, share, _ in rows:
        expected = 100 * np.mean(np.array(norms) > float(limit))
        assert float(share[:-1]) == pytest.approx(expected, abs=0.5)


def test_the_page_refers_to_nothing_outside_itself(story):
    targets = re.findall(r'(?:src="|href="|url\()(.{5})', story[2])
    assert targets
    assert all(target.startswith(("#", "data:")) for target in targets)
    assert "<script" not in story[2]


def test_thinning_keeps_every_spike(tmp_path):
    count, spikes = 30_000, {137: 3.0, 15_001: 40.0, 15_002: 5.0, 29_999: 4.0}
    records = [{"step": step, "norm": spikes.get(step, 1.0)} for step in range(count)]
    for record in records:
        if record["step"] % 20 == 0 or record["step"] in spikes:
            record["tensor_norms"] = {"a": record["norm"]}
    analysis = analysed(tmp_path, records)
    steps, line = charts.envelope(analysis.run, analysis.run.norm)
    assert len(steps) < count / 5
    assert line[line > 1].tolist() == [3, 40, 4]
    (cells,) = heat(analysis).times
    assert cells[cells != 1].tolist() == [3, 40, 4]
    text = page.page(analysis, "run")
    assert marks(text, "spikes") * count == pytest.approx([137, 15_001, 29_999], abs=1)
    assert [int(row[0]) for row in table(text, "events")] == list(spikes)


def test_a_cell_of_a_long_run_is_the_mean_unless_one_record_stands_out(tmp_path):
    norms = [1.0, 1.0, 1.0, 2.0] * 480
    norms[41] = 9.0
    records = [
        {"step": i, "norm": 1, "clipped": i < 480, "tensor_norms": {"a": norm}}
        for i, norm in enumerate(norms)
    ]
    analysis = analysed(tmp_path, records)
    assert heat(analysis).times.tolist() == [[1.25] * 10 + [9] + [1.25] * 469]
    assert 'id="share-clipped"' in page.page(analysis, "run")


def test_a_table_too_long_for_the_page_keeps_the_greatest_spikes_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_MOST_EVENTS", 4)
    records = [{"step": i, "norm": i if i % 10 == 9 else 1} for i in range(50)]
    records += [{"step": i, "norm": 0, "skipped": True, "reason": "empty"} for i in range(50, 60)]
    text = page.page(analysed(tmp_path, records), "run")
    assert [row[0] for row in table(text, "events")] == ["39", "49", "50", "51"]
    assert "Of 15, the table has room for 4" in text


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ([f"h.{i}.{j}.weight" for i in range(40) for j in "abcdef"], ["h.0", "h.1"]),
        ([f"h.{i}.x.{j}" for i in range(100) for j in ("weight", "bias")], ["h.0.x", "h.1.x"]),
        ([str(i) for i in range(400)], ["0 +2", "3 +2"]),
    ],
)
def test_a_large_model_has_a_row_for_each_module(tmp_path, names, labels):
    rows = [dict.fromkeys(names, 2.0) for _ in range(5)]
    rows[3][names[-1]] = 14.0
    records = [{"step": i, "norm": 1, "tensor_norms": row} for i, row in enumerate(rows)]
    layers, times = heat(analysed(tmp_path, records))
    assert layers[:2] == labels
    assert times[-1].tolist() == [1, 1, 1, 7, 1]
    assert (times[:-1] == 1).all()


@pytest.mark.parametrize(
    ("fields", "finding"),
    [
        (
            lambda i: {"clipped": i > 1, "norm_after": 0.5},
            "Clipped on 98% of updates, typically to",
        ),
        (lambda i: {"norm": 9 if i == 50 else 1}, "1 spike reached the optimizer unclipped."),
        (
            lambda i: {"norm": (n := 1 + 8 * (i == 50)), "tensor_norms": dict.fromkeys("ab", n)},
            "across the model (the median tensor rose 9-fold)",
        ),
        (lambda i: {"norm": 1.03**i}, "The median norm rose"),
        (lambda i: {"loss_scale": 2.0 ** (16 - i)}, "fell below 1 at update 17"),
        (lambda i: {"skipped": i >= 80, "reason": "other"}, "Every update since 80 was skipped"),
        (lambda i: {"step": i + 5 * (i > 9)}, "lacks 5 updates, from update 10"),
        (lambda i: {"step": i - 3 * (i > 96)}, "A rollback from"),
        (lambda i: {"tensor_norms": {"a": 1, "b": 0}}, "'b' has had no gradient since update 0"),
        (lambda i: {"tensor_norms": {**dict.fromkeys("abcdefg", 1), "h": 9}}, "'h' usually makes"),
    ],
)
def test_findings(tmp_path, fields, finding):
    analysis = analysed(tmp_path, [{"step": i, "norm": 1, **fields(i)} for i in range(100)])
    assert finding in " ".join(findings(analysis))


def test_a_noisy_healthy_run_has_no_findings(tmp_path):
    norms = np.random.default_rng(0).lognormal(0, 0.15, 3000).tolist()
    records = [{"step": i, "norm": n, "tensor_norms": {"a": n}} for i, n in enumerate(norms)]
    assert findings(analysed(tmp_path, records)) == ["No update was clipped."]


sizes = st.sampled_from([0, 1, 5e-324, 1.7e308, math.inf, math.nan]) | st.floats(min_value=0)
numbers = st.none() | sizes | st.floats()
records = st.fixed_dictionaries(
    {"step": st.integers(0, 12) | st.integers(0, 2**48), "norm": sizes, "reason": st.text()},
    optional={
        **dict.fromkeys(("norm_after", "loss", "loss_scale"), numbers),
        **dict.fromkeys(("clipped", "skipped"), st.booleans()),
        "tensor_norms": st.dictionaries(st.sampled_from(["", "a.b", *ODD_NAMES]), sizes),
        "nonfinite": st.lists(st.sampled_from(ODD_NAMES)),
    },
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(records, min_size=1, max_size=12))
@example([{"step": 2**48, "norm": 0, "loss": 1.7e308, "loss_scale": 0, "tensor_norms": {}}])
@example([{"step": 0, "norm": "NaN", "skipped": True, "reason": "", "tensor_norms": {"a": "NaN"}}])
def test_whatever_can_be_read_can_be_drawn(tmp_path, records):
    log, output = logs.by_hand(tmp_path / "run.jsonl", records), tmp_path / "page.html"
    assert main(["report", str(log), "-o", str(output)]) == 0
    assert output.read_text("utf-8").endswith("</html>\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jsonl"], "missing.jsonl is not a file"),
        (["run.jsonl", "-o", "missing/page.html"], "a directory that exists"),
        (["run.jsonl", "-o", "./run.jsonl"], "would overwrite the log"),
        (["run.jsonl"], "run.jsonl, line 2: step must be"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    before = logs.by_hand(tmp_path / "run.jsonl", [{}]).read_bytes()
    assert main(["report", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_names_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    log = logs.write(tmp_path / "run.jsonl", logs.reports(names=ODD_NAMES))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", str(log), "-o", str(tmp_path / "page.html")]) == 0
    printed = sys.stdout.buffer.getvalue()
    assert b"\\u5c64" in printed
    assert b"\x1b" not in printed


def test_without_the_extra_the_message_says_what_to_install():
    printed = run_python("""
        import sys
        from gradgate._cli import main
        sys.modules["matplotlib"], sys.stderr = None, sys.stdout
        assert main(["report", "run.jsonl"]) == 1
    """)
    assert "[report] extra" in printed


@pytest.mark.slow
@pytest.mark.skipif(
    CHROMIUM is None and not os.environ.get("CI"), reason="needs Chromium on the PATH"
)
def test_in_a_browser_names_stay_text_and_the_heat_map_lines_up(tmp_path):
    log = logs.write(tmp_path / "run.jsonl", logs.reports(names=ODD_NAMES), tensors_every=10)
    output, shot = tmp_path / "page.html", tmp_path / "page.png"
    assert main(["report", str(log), "-o", str(output)]) == 0
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync hide-scrollbars window-size=1160,1500 dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    own = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={shot}"]
    dom = run(
        CHROMIUM, *(f"--{flag}" for flag in flags.split()), *own, output.as_uri(), timeout=120
    )

    assert [row[0] for row in table(dom, "tensors")] == [*ODD_NAMES[:3], "\\x1b[2J\\ud800"]
    markup = re.sub('"[^"<>]*"|title="[^"]*"', "", dom)
    assert (markup.count("<script"), markup.count("<img")) == (0, 1)

    # The third tensor's band of no gradient runs from update 70 to the end of the time axis.
    grey = np.isclose(image.imread(shot)[..., :3], to_rgb(charts.NO_GRADIENT), atol=0.01).all(-1)
    band = np.flatnonzero(grey[grey.sum(axis=1).argmax()])
    shares = ((band[[0, -1]] - 32) / 1096 - charts.LEFT) / (charts.RIGHT - charts.LEFT)
    assert shares * 120 == pytest.approx([70, 120], abs=0.5)
