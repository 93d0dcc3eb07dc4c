"""`gradgate.Log`: the user's numbers, and who may write to a path."""

import copy
import doctest
import math
import os
import pickle
import subprocess
import sys
import time
from decimal import Decimal

import numpy as np
import pytest
import torch
from support.logs import report, strict
from support.programs import run_python
from support.toy import Rig

import gradgate
from gradgate import Log, read_log
from gradgate._log import writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def column(path, key):
    return [row.get(key) for row in read_log(path)]


@pytest.mark.parametrize("item", [Log, read_log])
def test_the_docstrings_examples_run(item):
    (test,) = doctest.DocTestFinder(recurse=False).find(item, globs={})
    assert doctest.DocTestRunner().run(test) == (0, len(test.examples))


def test_numbers_of_any_kind_come_back_as_pythons_own(path):
    numbers = {
        "tensor": (torch.ones(1, requires_grad=True) / 2, 0.5),
        "half": (torch.tensor(0.25, dtype=torch.bfloat16), 0.25),
        "count": (torch.tensor(3), 3),
        "numpy": (np.float32(1.5), 1.5),
        "long": (np.longdouble(2), 2.0),
        "flag": (np.True_, True),
        "decimal": (Decimal("0.5"), 0.5),
        "val/inf": (-math.inf, -math.inf),
        "format": (7, 7),
    }
    with Log(path) as log:
        given = {name: value for name, (value, _) in numbers.items()}
        log.write(report(), **given, nan=torch.tensor(math.nan), nothing=None)
    assert len(strict(path)) == 2
    (row,) = read_log(path)
    for name, (_, expected) in numbers.items():
        assert (row[name], type(row[name])) == (expected, type(expected))
    assert math.isnan(row["nan"])
    assert "nothing" not in row


@pytest.mark.parametrize("value", ["1.0", [1.0], torch.ones(2), np.ones((2, 2)), 1j, np.str_("1")])
def test_what_is_not_one_number_is_refused_by_name(path, value):
    with Log(path) as log, pytest.raises(TypeError, match="accuracy= must be one real number"):
        log.write(report(), fine=1, accuracy=value)
    assert read_log(path) == []


@pytest.mark.parametrize("name", ["step", "norm", "time", "loss", "numbers", "noise_scale"])
def test_a_name_of_the_logs_own_is_refused(path, name):
    with Log(path) as log, pytest.raises(ValueError, match=f"{name!r} of its own.*another name"):
        log.write(report(loss=1.0), **{name: 2})
    assert read_log(path) == []


def test_the_user_fills_in_what_only_a_gate_would_know(path):
    given = {"loss": 2.0, "lr": 0.1, "epoch": 3, "weight": 8, "loss_scale": 1024.0}
    before = time.time()
    with Log(path) as log:
        log.write(None, loss=1.0)
        log.write(report(), **given)
    (row,) = read_log(path)
    assert row.items() >= given.items()
    assert before - 0.001 <= row["time"] <= time.time() + 0.001
    assert row["versions"]["gradgate"] == gradgate.__version__


def test_misuse(path):
    with pytest.raises(ValueError, match="mode must be 'a' or 'w'"):
        Log(path, "r")
    with Log(path) as log, pytest.raises(TypeError, match="not a dict"):
        log.write({"step": 0})
    log.close()
    for use in (lambda: log.write(report()), lambda: Rig(log=log)):
        with pytest.raises(ValueError, match="is closed"):
            use()


def test_mode_w_starts_afresh_once(path):
    path.write_text("anything")
    with Log(path, "w") as log:
        assert read_log(path) == []
        log.write(report(5))
    with pickle.loads(pickle.dumps(log)) as twin:
        twin.write(report(6))
    assert column(path, "step") == [5, 6]
    Log(path, mode="w").close()
    assert read_log(path) == []


def test_a_change_of_directory_does_not_move_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Log("run.jsonl") as log:
        monkeypatch.chdir(tmp_path.parent)
        log.write(report())
    assert column(tmp_path / "run.jsonl", "step") == [0]


def test_numbers_join_the_step_that_the_gate_wrote_even_much_later(path):
    with Log(path) as log:
        rig = Rig(log=log, accumulate=2)
        for _ in range(6):
            log.write(rig.feed(1.0), seen=rig.gate.batches)
            if rig.gate.batches == 2:
                first = rig.gate.report
        rig.gate.close()
        log.write(first, accuracy=0.1)
        log.write(first, accuracy=0.5)
    assert column(path, "seen") == [2, 4, 6]
    assert column(path, "accuracy") == [0.5, None, None]
    assert column(path, "lr") == [1, 1, 1]


def test_numbers_that_come_between_the_decision_and_the_step_wait_for_it(path):
    with Log(path) as log:
        rig = Rig(log=log)
        rig.optimizer.register_step_pre_hook(lambda *_: log.write(rig.gate.report, early=1))
        rig.epoch([1.0, 2.0])
    assert [(line["lr"], line["numbers"]) for line in strict(path)[1:]] == [(1, {"early": 1})] * 2


def test_a_foreign_report_does_not_end_the_run_of_a_gate(path):
    with Log(path) as log:
        rig = Rig(log=log)
        rig.epoch([1.0, 2.0])
        log.write(report(0, 9.0))
        with pytest.warns(UserWarning, match="not from the gate that writes it"):
            rig.feed(3.0)
    assert column(path, "norm") == [1, 2, 3]


@pytest.mark.parametrize("shared", [False, True])
def test_a_second_gate_takes_over_and_the_first_may_no_longer_write(path, shared):
    log = Log(path) if shared else path
    first = Rig(log=log)
    first.feed(1.0)
    state = first.gate.state_dict()
    first.feed(2.0)
    second = Rig(log=log)
    second.gate.load_state_dict(state)
    second.feed(3.0)
    with pytest.raises(RuntimeError, match="newer gate has taken over"):
        first.feed(4.0)
    first.gate.close()
    second.feed(5.0)
    assert column(path, "norm") == [1, 3, 5]


@pytest.mark.parametrize("first", [Log, lambda path: Rig(log=path).gate], ids=["log", "gate"])
def test_a_second_log_is_refused_until_the_first_writer_is_closed(path, first):
    holder, link = first(path), path.with_name("link")
    link.symlink_to(path)
    for other in (path, link):
        with pytest.raises(RuntimeError, match="one writer"):
            Log(other, "w")
    holder.close()
    Log(path).close()


def test_a_gate_cannot_take_the_path_of_a_log_in_use(path):
    with Log(path) as log:
        log.write(report())
        for use in (lambda: Rig(log=path), lambda: copy.deepcopy(log).write(report(1))):
            with pytest.raises(RuntimeError, match="one writer"):
                use()
    assert column(path, "step") == [0]


def test_a_path_is_free_once_its_gate_is_closed_or_gone_or_its_file_deleted(path):
    kept = Log(path)
    Rig(log=kept).gate.close()
    Rig(log=Log(path)).feed(1.0)
    old = Rig(log=Log(path))
    path.unlink()
    with Log(path) as log:
        log.write(report(7))
    with pytest.raises(RuntimeError, match="one writer"):
        old.feed(1.0)
    assert column(path, "step") == [7]


def test_any_number_of_gates_write_to_the_null_device():
    rigs = [Rig(log=os.devnull), Rig(log=os.devnull)]
    assert [rig.feed(1.0).step for rig in rigs] == [0, 0]


def test_another_process_is_refused_until_it_is_killed_though_its_worker_lives_on(
    path, monkeypatch
):
    monkeypatch.setattr(writer, "_LOCK_WAIT_SECONDS", 0.05)
    program = f"""
import os, sys, numpy, gradgate.numpy
log = gradgate.Log({str(path)!r})
log.write(gradgate.numpy.Clipper(1.0)([numpy.ones(1)]))
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        assert other.stdout.readline() == b"forked\n"
        with Log(path, "w") as log, pytest.raises(RuntimeError, match="Another process"):
            log.write(report(1))
        other.kill()
        other.wait()
        with Log(path) as log:
            log.write(report(2))
    assert column(path, "step") == [0, 2]


def test_writing_and_reading_need_no_extra(path):
    printed = run_python(f"""
        import sys, numpy, gradgate.numpy
        with gradgate.Log({str(path)!r}) as log:
            log.write(gradgate.numpy.Clipper(1.0)([numpy.ones(4)]))
        print(gradgate.read_log({str(path)!r})[0]["norm"], {{"plotly", "tqdm"}} & set(sys.modules))
    """)
    assert printed == "2.0 set()\n"
