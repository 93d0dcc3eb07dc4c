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

from gradgate._log.analysis import Analysis
from gradgate._log.reader import read
from gradgate._log.writer import LogWriter
from gradgate.numpy import Clipper

FROZEN = ROOT / "tests/frozen/log-1.jsonl"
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
    assert {"dropped": [], "losses": None, **records[33]} == RUN[33].as_dict()


def test_the_format_is_that_of_the_frozen_sample(log):
    def rounded(path):
        lines = path.read_text().splitlines()
        return [json.loads(line, parse_float=lambda text: f"{float(text):.6g}") for line in lines]

    assert rounded(logs.write(log, RUN[:60], tensors_every=10)) == rounded(FROZEN)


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
    assert (run.steps.tolist(), run.replaced) == (list(range(120)), 40 - resume)
    assert list(Analysis(run).spikes) == [33, 90]
    assert {33, 90} <= set(run.rows)


def test_a_killed_run_loses_no_update(log):
    program = f"""
import os, numpy
from gradgate._log.writer import LogWriter
from gradgate.numpy import Clipper
writer, clipper = LogWriter({str(log)!r}), Clipper(1.0)
for _ in range(5):
    writer.write(clipper(numpy.ones(3)))
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode != 0
    assert steps(log) == [0, 1, 2, 3, 4]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize(("room", "first"), [(10, []), (600, [0, 1])])
def test_a_full_disk_warns_once_and_the_log_goes_on_when_there_is_room(log, room, first):
    printed = run_python(f"""
        import resource, warnings, numpy
        from gradgate._log.writer import LogWriter
        from gradgate.numpy import Clipper
        clipper, usual = Clipper(1.0), resource.getrlimit(resource.RLIMIT_FSIZE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, usual[1]))
            writer = LogWriter({str(log)!r})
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
        (b'{"format":"gradgate.log","version":2}\n{"st', "Upgrade gradgate"),
    ],
)
def test_another_file_is_left_as_it_is(log, content, message):
    log.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        LogWriter(log)
    assert log.read_bytes() == content


def test_bad_arguments_fail_before_a_file_is_made(log, tmp_path):
    with pytest.raises(FileNotFoundError, match="directory that exists"):
        LogWriter(tmp_path / "missing" / "run.jsonl")
    with pytest.raises(OSError, match="Give log= a file"):
        LogWriter(tmp_path)
    with pytest.raises(TypeError, match="not True"):
        LogWriter(True)
    with pytest.raises(ValueError, match="log_tensors_every must be 1 or more"):
        LogWriter(log, tensors_every=0)
    assert not list(tmp_path.iterdir())
