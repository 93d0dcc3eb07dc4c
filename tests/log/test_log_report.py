"""`gradgate report`: what it prints, what it puts into the page, and what it refuses."""

import base64
import io
import json
import math
import re
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import logs
from support.logs import ODD_NAMES
from support.programs import ROOT, run, run_python

from gradgate import Log
from gradgate._cli import main
from gradgate._log import command
from gradgate._log.page import curves, heat, summary


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data_of(page):
    return json.loads(re.search('id="data">(.*?)</script>', page.read_text("utf-8"))[1])


def drawn(tmp_path, records):
    assert main(["report", str(logs.by_hand(tmp_path / "run.jsonl", records))]) == 0
    return data_of(tmp_path / "report.html")["runs"][0]


def points(data, name):
    (curve,) = (curve for curve in data["curves"] if curve["name"] == name)
    return dict(zip(np.cumsum(curve["dx"]).tolist(), curve["y"], strict=True))


def cells(data, kind="norms"):
    """(step, whether a peak, values) for each column of a heat map."""
    own = data["heat"]["maps"][kind]
    codes = np.frombuffer(base64.b64decode(own["codes"]), "<u2").reshape(len(own["steps"]), -1)
    values = np.round(2 ** ((codes - 32768.0) / 256), 1).tolist()
    return list(zip(own["steps"], own["peaks"], values, strict=True))


def test_the_summary_tells_the_story(tmp_path):
    log = logs.write(tmp_path / "run.jsonl", logs.reports(), tensors_every=10)
    assert run(sys.executable, "-Werror", "-m", "gradgate", "report", log).splitlines() == [
        "updates: 120, clipped: 0.8%, spikes: 2, skipped: 2, median norm: 0.972, last loss: 0.805",
        "- 2 spikes, the greatest at update 90: 26.7 times the usual norm, led by 'embed.weight'.",
        "- 1 update skipped for NaN or inf at update 57, in 'head.weight'.",
        "- 1 update skipped for a spike at update 90.",
        "- 'block.1.weight' has had no gradient since update 70 (4 records).",
        "- Clipped on 0.8% of updates, typically to 48% of the norm.",
        "Wrote report.html",
    ]
    table = re.search('id="limits".*?</table>', (tmp_path / "report.html").read_text("utf-8"), re.S)
    limits, shares = re.findall(r"<th>([\d.]+)<", table[0]), re.findall("<td>(.*?)%", table[0])
    norms = np.array([report.norm for report in logs.reports() if not report.nonfinite])
    assert len(limits) >= 4
    expected = [100 * np.mean(norms > float(limit)) for limit in limits]
    assert list(map(float, shares)) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(("version", "updates"), [(1, 60), (2, 6)])
def test_the_frozen_samples_are_drawn(capsys, version, updates):
    assert main(["report", str(ROOT / f"tests/frozen/log-{version}.jsonl")]) == 0
    assert capsys.readouterr().out.startswith(f"updates: {updates},")


def test_thinning_keeps_every_spike(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "_POINTS", 500)
    monkeypatch.setattr(summary, "_HEAT_CELLS", 100)
    spikes = {137: 3.0, 5001: 40.0, 5002: 5.0, 9999: 4.0}
    records = [{"step": step, "norm": spikes.get(step, 1.0)} for step in range(10_000)]
    for record in records:
        if record["step"] % 20 == 0 or record["step"] in spikes:
            record["tensor_norms"] = {"a": record["norm"]}
    records[800]["tensor_norms"] = {"a": 11.0}  # stands out, though the joint norm does not
    data = drawn(tmp_path, records)
    assert len(line := points(data, "norm")) <= 502
    assert {step: y for step, y in line.items() if y > 1} == {137: 3, 5001: 40, 9999: 4}
    assert {mark[0]: mark[3] for mark in data["events"]["marks"]} == spikes
    assert len(cells(data)) <= 100
    assert {step: x for step, peak, (x,) in cells(data) if peak} == {
        137: 3,
        800: 11,
        5001: 40,
        9999: 4,
    }
    assert [x for _, peak, (x,) in cells(data) if not peak and x != 1] == [2]


@given(st.lists(st.floats(), min_size=1, max_size=60), st.integers(0, 30))
def test_an_envelope_has_the_ends_and_the_extremes(values, most):
    values = np.array(values)
    kept, finite = curves.envelope(values, most), values[np.isfinite(values)]
    assert (kept[0], kept[-1], len(kept) <= most + 4) == (0, len(values) - 1, True)
    assert not len(finite) or {finite.min(), finite.max()} <= set(values[kept])


def test_with_too_many_events_the_greatest_stay_and_one_in_every_stretch(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "_EVENT_BYTES", 6400)
    records = [{"step": i, "norm": 3 + i if i % 10 == 9 else 1} for i in range(4000)]
    events = drawn(tmp_path, records)["events"]
    steps = [mark[0] for mark in events["marks"]]
    assert (events["total"], steps[:3]) == (400, [3999, 3989, 3979])
    assert {step // 400 for step in steps} == set(range(10))
    assert 0 < len(events["details"]) <= len(steps) <= 80


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ([f"h.{i}.{j}.weight" for i in range(40) for j in "abcdef"], ["h.0", "h.1"]),
        ([f"h.{i}.x.{j}" for i in range(100) for j in ("weight", "bias")], ["h.0.x", "h.1.x"]),
        ([str(i) for i in range(400)], ["0 +2", "3 +2"]),
    ],
)
def test_too_many_tensors_are_joined_by_module(names, labels):
    assert heat.group_tensors(names, 160)[0][:2] == labels


def test_the_pause_before_a_resume_is_no_updates_time(tmp_path):
    records = [{"step": 2 * i, "norm": 1, "time": 1e9 + 3 * i + 900 * (i > 2)} for i in range(5)]
    records[3]["versions"] = {}
    data = drawn(tmp_path, records)
    assert points(data, "seconds") == {2: 1.5, 4: 1.5, 8: 1.5}
    assert data["starts"] == [[6, "resumed"]]
    assert "<dd>0:00:09</dd>" in (tmp_path / "report.html").read_text("utf-8")


def test_runs_with_one_file_name_are_told_apart_by_their_folders(tmp_path, capsys):
    for folder, count in [("a", 5), ("b", 7)]:
        (tmp_path / folder).mkdir()
        logs.write(tmp_path / folder / "run.jsonl", logs.reports(count))
    assert main(["report", "a/run.jsonl", "b/run.jsonl"]) == 0
    lines = [
        line.partition(",")[0] for line in capsys.readouterr().out.splitlines() if line[0] != "-"
    ]
    assert lines == [
        "a/run.jsonl:",
        "updates: 5",
        "b/run.jsonl:",
        "updates: 7",
        "Wrote report.html",
    ]


def test_a_watch_waits_for_the_log_follows_it_and_leaves_a_still_page(tmp_path, monkeypatch):
    page, log, seen = tmp_path / "report.html", [], []

    def interrupt():
        raise KeyboardInterrupt

    meanwhile = [
        lambda: log.append(Log("run.jsonl")),
        lambda: log[0].write(logs.report(0)),
        lambda: log[0].write(logs.report(1)),
        page.unlink,  # which shows that an unchanged log is not drawn again
        interrupt,
    ]

    def rest(seconds):
        data = page.exists() and data_of(page)
        seen.append(data and (data["runs"][0]["range"][1], data["watching"]))
        meanwhile.pop(0)()

    monkeypatch.setattr(command.time, "sleep", rest)
    assert main(["report", "--watch", "run.jsonl"]) == 0
    assert seen == [False, False, (0, True), (1, True), False]
    assert not data_of(page)["watching"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "run.jsonl"]


sizes = st.sampled_from([0, 1, 5e-324, 1.7e308, math.inf, math.nan]) | st.floats(min_value=0)
numbers = sizes | st.floats()
named = st.dictionaries(st.sampled_from(["", "a.b", *ODD_NAMES]), numbers)
records = st.fixed_dictionaries(
    {"step": st.integers(0, 12) | st.integers(0, 2**48), "norm": sizes, "reason": st.text()},
    optional={
        **dict.fromkeys(("norm_after", "loss", "loss_scale", "time", "lr"), st.none() | numbers),
        **dict.fromkeys(("weight", "noise_scale"), numbers),
        **dict.fromkeys(("clipped", "skipped"), st.booleans()),
        **dict.fromkeys(("tensor_norms", "update_ratios", "losses", "numbers"), named),
        **dict.fromkeys(("explanation", "versions"), named),
        **dict.fromkeys(("lrs", "batch_norms"), st.lists(numbers, max_size=2)),
        **dict.fromkeys(("nonfinite", "rules"), st.lists(st.sampled_from(ODD_NAMES), max_size=2)),
        "drops": st.integers(0, 3),
    },
)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(records, min_size=1, max_size=8), st.sampled_from([1, 1, 9]))
@example([{"step": 2**48, "norm": 0, "loss": 1.7e308, "loss_scale": 0, "tensor_norms": {}}], 1)
@example(
    [{"step": 0, "norm": "NaN", "skipped": True, "reason": "", "tensor_norms": {"a": "NaN"}}], 1
)
def test_whatever_can_be_read_can_be_drawn(tmp_path, records, repeats):
    if repeats > 1:
        records = [{**record, "step": i} for i, record in enumerate(records * repeats)]
    assert drawn(tmp_path, records)["range"][1] == records[-1]["step"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jsonl"], "missing.jsonl is not a file"),
        (["--watch", "."], ". is not a file"),
        (["run.jsonl", "-o", "missing/page.html"], "a directory that exists"),
        (["run.jsonl", "-o", "./run.jsonl"], "would overwrite the log"),
        (["--watch", "later.jsonl", "-o", "later.jsonl"], "would overwrite the log"),
        (["run.jsonl"], "run.jsonl, line 2: step must be"),
        (["--watch", "run.jsonl"], "run.jsonl, line 2: step must be"),
        (["/dev/null"], "no update has been recorded yet"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    before = logs.by_hand(tmp_path / "run.jsonl", [{}]).read_bytes()
    assert main(["report", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_names_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    log = logs.write(tmp_path / "run.jsonl", logs.reports(names=ODD_NAMES), tensors_every=10)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", str(log)]) == 0
    printed = sys.stdout.buffer.getvalue()
    assert b"\\u5c64" in printed
    assert b"\x1b" not in printed


def test_without_the_extra_the_message_says_what_to_install():
    printed = run_python("""
        import sys
        from gradgate._cli import main
        sys.modules["plotly"], sys.stderr = None, sys.stdout
        assert main(["report", "run.jsonl"]) == 1
    """)
    assert "[report] extra" in printed
