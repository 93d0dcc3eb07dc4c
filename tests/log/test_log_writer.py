"""The log as it is written: its format, and what a kill, a resume and a full disk leave of it."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from support import logs
from support.programs import ROOT, run_python

from gradgate import Explanation, GlobalNorm, Log, read_log
from gradgate._log.analysis import Analysis
from gradgate._log.format import KEYS, LATER_KEYS
from gradgate._log.reader import read
from gradgate._log.writer import GateLog
from gradgate.numpy import Clipper

FROZEN = ROOT / "tests/frozen"
RUN = list(logs.reports())


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.jsonl"


def steps(path):
    return [record["step"] for record in logs.strict(path)[1:]]


def test_tensor_norms_come_at_the_interval_and_on_each_spike_and_skip(log):
    header, *records = logs.strict(logs.write(log, RUN, tensors_every=50))
    assert header == json.loads(logs.HEADER)
    assert [r["step"] for r in records] == list(range(120))
    assert [r["step"] for r in records if "tensor_norms" in r] == [0, 33, 50, 57, 90, 100]
    assert read_log(log)[33].items() >= RUN[33].as_dict().items()


def test_tensor_norms_also_come_when_only_some_steps_are_written(log):
    logs.write(log, RUN[9:30:5])
    assert [row["step"] for row in read_log(log) if row["tensor_norms"]] == [9, 24]


def write_sample(path):
    """A run with every key of the format, a number that is added later, and a rollback."""
    explanation = Explanation("backward", 1, 0, (2, 5), None, "b", "sqrt", "net.py:7", "It began.")
    rare = {
        1: {"losses": {"text": 1.5, "image": 0.5}, "loss_scale": 1024.0, "clipped": True},
        2: {"dropped": (1,), "nonfinite_batches": (1,), "explanation": explanation},
        3: {"update_ratios": {"a": 1e-3, "b": 0.0}, "batch_norms": (2.0, math.inf)},
        4: {"norm": math.nan, "skipped": True, "reason": "nonfinite", "nonfinite": ("b",)},
    }
    rare[3]["noise_scale"] = 96.0
    with Log(path) as own:
        gate = GateLog(own, tensors_every=3)
        for step in [0, 1, 2, 3, 4, 5, 6, 5]:
            usual = {"loss": 2.0, "weight": 8.0, "tensor_norms": {"a": 0.6, "b": 0.8}}
            report = logs.report(step, **usual | rare.get(step, {}))
            facts = {"epoch": step // 4, "lr": 0.1, "lrs": [0.1, 0.01], "rules": (GlobalNorm(1),)}
            gate.write(report, 2 * len(report.dropped), **facts)
            own.write(report, accuracy=0.5 if step == 3 else None)
    return path


def test_the_format_is_that_of_the_frozen_sample(log):
    def comparable(path):
        varying = ("time", "versions")
        lines = logs.strict(path)
        return [{k: type(v) if k in varying else v for k, v in line.items()} for line in lines]

    assert comparable(write_sample(log)) == comparable(FROZEN / "log-2.jsonl")
    assert {key for line in logs.strict(log)[1:] for key in line} == {*KEYS, "numbers"} - {
        *LATER_KEYS
    }
    assert set(KEYS) >= set(logs.report().as_dict())


def test_a_log_of_version_1_is_continued(log):
    old = (FROZEN / "log-1.jsonl").read_bytes()
    log.write_bytes(old)
    rows = read_log(logs.write(log, RUN[50:70]))
    assert log.read_bytes().startswith(old)
    assert [row["step"] for row in rows] == list(range(70))
    assert [row["time"] is not None for row in rows] == [False] * 50 + [True] * 20


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
@pytest.mark.parametrize("end", [b"", b'{"step":3,"no', b'{"step":3,"no\n', b"\0" * 99])
def test_a_log_that_an_editor_has_saved_is_continued(log, newline, end):
    saved = logs.write(log, RUN[:3]).read_bytes() + end
    log.write_bytes(b"\xef\xbb\xbf" + saved.replace(b"\n", newline))
    assert [row["step"] for row in read_log(logs.write(log, RUN[3:5]))] == [0, 1, 2, 3, 4]


def test_nan_and_inf_are_strict_json_and_come_back(log):
    report = Clipper(None, on_nonfinite="skip")({"a": np.array([math.inf]), "é\n": np.ones(1)})
    _, record, other = logs.strict(logs.write(log, [report, RUN[57]]))
    assert (record["norm"], other["norm"]) == ("Infinity", "NaN")
    assert record["tensor_norms"] == {"a": "Infinity", "é\n": 1}
    with log.open("rb") as file:
        np.testing.assert_array_equal(read(file).norm, [math.inf, math.nan])


def test_a_resumed_run_continues_a_log_cut_at_any_byte(log, tmp_path):
    whole = logs.write(tmp_path / "whole.jsonl", RUN[1:3]).read_bytes()
    for size in range(len(whole) + 1):
        log.write_bytes(whole[:size])
        complete = whole[: size + 1].count(b"\n")
        assert steps(logs.write(log, RUN[7:8])) == [*range(1, complete), 7]


@pytest.mark.parametrize("resume", [2, 31, 33])
def test_a_spike_just_after_a_resume_has_its_tensor_norms(log, resume):
    logs.write(log, RUN[:40], tensors_every=50)
    with logs.write(log, RUN[resume:], tensors_every=50).open("rb") as file:
        run = read(file)
    assert (run.steps.tolist(), run.rollbacks) == (list(range(120)), [(resume, 39, 40 - resume)])
    assert list(Analysis(run).spikes) == [33, 90]
    assert {33, 90} <= set(run.rows)


def test_a_killed_run_loses_no_update(log):
    program = f"""
import os, numpy
from gradgate import Log
from gradgate.numpy import Clipper
writer, clipper = Log({str(log)!r}), Clipper(1.0)
for _ in range(5):
    writer.write(clipper(numpy.ones(3)))
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode != 0
    assert steps(log) == [0, 1, 2, 3, 4]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize(("room", "first"), [(10, []), (650, [0, 1])])
def test_a_full_disk_warns_once_and_the_log_goes_on_when_there_is_room(log, room, first):
    printed = run_python(f"""
        import resource, warnings, numpy
        from gradgate import Log
        from gradgate.numpy import Clipper
        clipper, usual = Clipper(1.0), resource.getrlimit(resource.RLIMIT_FSIZE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, usual[1]))
            writer = Log({str(log)!r})
            for step in range(8):
                if step == 6:
                    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
                writer.write(clipper(numpy.ones(3)))
        for warning in caught:
            print(warning.message)
    """)
    (warning,) = printed.splitlines()
    assert str(log) in warning
    assert "Training goes on" in warning
    assert steps(log) == [*first, 6, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step,loss\n1,2", "not a gradgate log"),
        (b'{"step": 1}\n', "not a gradgate log"),
        (b'{"format":"gradgate.log","version":3}\n{"st', "Upgrade gradgate"),
    ],
)
def test_another_file_is_left_as_it_is(log, content, message):
    log.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Log(log)
    assert log.read_bytes() == content


def test_bad_arguments_fail_before_a_file_is_made(log, tmp_path):
    with pytest.raises(FileNotFoundError, match="directory that exists"):
        Log(tmp_path / "missing" / "run.jsonl")
    with pytest.raises(OSError, match="Give log= a file"):
        Log(tmp_path)
    with pytest.raises(TypeError, match="not True"):
        Log(True)
    with pytest.raises(ValueError, match="log_tensors_every must be 1 or more"):
        GateLog(log, tensors_every=0)
    assert not list(tmp_path.iterdir())
