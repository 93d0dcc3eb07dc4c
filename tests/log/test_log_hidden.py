"""A start that hides records says so once, and they can still be read."""

import os

import pytest
from support import logs

from gradgate import Log, read_log


def run(path, steps, norm):
    logs.write(path, [logs.report(step, norm) for step in steps])


def every(path, *keys):
    return [tuple(row[key] for key in keys) for row in read_log(path, hidden=True)]


@pytest.mark.parametrize(("start", "said"), [(0, 1), (2, 1), (3, 0), (7, 0)])
def test_a_second_start(tmp_path, caplog, start, said):
    path = tmp_path / "run.jsonl"
    run(path, range(3), 1.0)
    assert not caplog.messages
    run(path, range(start, start + 4), 2.0)
    assert ["hidden=True" in message for message in caplog.messages] == [True] * said
    second = [(1, step, 2) for step in range(start, start + 4)]
    assert every(path, "run", "step", "norm") == [(0, step, 1) for step in range(3)] + second
    assert [row["norm"] for row in read_log(path)] == [1] * min(start, 3) + [2] * 4
    assert "run" not in read_log(path)[0]


def test_a_writer_that_goes_back_twice_says_so_once(tmp_path, caplog):
    run(tmp_path / "run.jsonl", [0, 1, 2, 1, 2, 2], 1.0)
    assert len(caplog.messages) == 1
    assert every(tmp_path / "run.jsonl", "run") == [(0,), (0,), (0,), (1,), (1,), (2,)]


def test_numbers_stay_with_their_own_run_and_are_no_start(tmp_path, caplog):
    path = tmp_path / "run.jsonl"
    for norm in (1.0, 2.0):
        for numbers in ({}, {"accuracy": norm / 10}):
            with Log(path) as log:
                log.write(logs.report(0, norm), **numbers)
    assert every(path, "run", "accuracy") == [(0, 0.1), (1, 0.2)]
    assert len(caplog.messages) == 1


def test_a_log_that_another_program_has_formatted(tmp_path, caplog):
    path = logs.by_hand(tmp_path / "run.jsonl", [{"norm": 1.0, "step": n} for n in (0, 1, 0)])
    run(path, [0], 2.0)
    assert len(caplog.messages) == 1
    assert every(path, "run") == [(0,), (0,), (1,), (2,)]


def test_nothing_is_said_where_nothing_is_hidden(tmp_path, caplog):
    run(os.devnull, [0, 1, 0], 1.0)
    for norm in (1.0, 2.0):
        with Log(tmp_path / "run.jsonl", "w") as log:
            log.write(logs.report(0, norm))
    assert not caplog.messages
