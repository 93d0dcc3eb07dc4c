"""Reports that a log has seen before, steps that go back, and a file that changes under it."""

import math
import pickle
import shutil
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import logs
from support.logs import report
from support.toy import Rig

from gradgate import Log, read_log
from gradgate._log import history
from gradgate.numpy import Clipper


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def column(path, key):
    return [row.get(key) for row in read_log(path)]


def copied(original):
    return pickle.loads(pickle.dumps(original))


def clipped(log, count, **numbers):
    """A deterministic run."""
    clipper = Clipper(1.0)
    reports = [clipper([np.array([1.0 + step])]) for step in range(count)]
    for each in reports:
        log.write(each, **numbers)
    return reports


@pytest.mark.parametrize("kept", [lambda original: original, copied], ids=["same", "pickled"])
@pytest.mark.parametrize("steps", [[0], [4], [9], [3], [0, 1, 2], [7, 2]], ids=str)
def test_late_numbers_through_a_new_log_end_nothing(path, kept, steps):
    rig = Rig(log=path)
    reports = [rig.feed(math.nan if step == 3 else 1.0) for step in range(10)]
    rig.gate.close()
    for _ in range(2):  # as when the evaluation is run again
        with Log(path) as log:
            for step in steps:
                log.write(kept(reports[step]), accuracy=0.9)
    assert column(path, "accuracy") == [0.9 if step in steps else None for step in range(10)]
    assert column(path, "lr") == [1] * 10


def test_a_report_replaces_its_numbers_and_a_copy_does_not(path):
    with Log(path) as log:
        reports = clipped(log, 4, loss=1)
        log.write(copied(reports[0]), loss=2, late=1)
    with Log(path) as log:
        log.write(reports[1], loss=3)
        log.write(reports[2], loss=4)
    assert column(path, "loss") == [1, 3, 4, 1]
    assert column(path, "late") == [1, None, None, None]


def test_a_late_number_that_a_copy_cannot_replace_is_told_of_once(path, caplog):
    with Log(path) as log:
        reports = clipped(log, 3, loss=1)
    for accuracy in (0.5, 0.9):
        assert not caplog.messages
        with Log(path) as log:
            for each in reports:
                log.write(copied(each), accuracy=accuracy)
    assert ["keeps the 'accuracy'" in message for message in caplog.messages] == [True]
    assert column(path, "accuracy") == [0.5] * 3


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 2), st.booleans()), max_size=12))
def test_each_report_is_in_the_file_and_the_last_is_in_the_run(tmp_path_factory, writes):
    """Whatever is taken for a copy, a rollback or a new run, and wherever the log is reopened."""
    path = tmp_path_factory.mktemp("any") / "run.jsonl"
    log = Log(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keep going back")
        for index, (step, norm, reopened) in enumerate(writes):
            if reopened:
                log.close()
                log = Log(path)
            log.write(report(step, norm), **{f"n{index}": 1})
            (row,) = [row for row in read_log(path) if row["step"] == step]
            assert (row["norm"], row[f"n{index}"]) == (norm, 1)
    log.close()
    names = set().union(*read_log(path, hidden=True))
    assert names >= {f"n{index}" for index in range(len(writes))}


def test_a_copy_brings_late_numbers_under_a_gate(path):
    with Log(path) as log:
        rig = Rig(log=log)
        reports = [rig.feed(1.0) for _ in range(3)]
        log.write(copied(reports[0]), late=1)
        rig.feed(1.0)
        log.write(copied(reports[1]), late=2)
    assert column(path, "late") == [1, 2, None, None]


def test_a_log_that_is_damaged_further_up_still_knows_its_own_steps(path):
    lines = logs.write(path, map(report, range(3))).read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:2], "words\n", *lines[2:]]))
    with Log(path) as log:
        for each in (reports := [report(3), report(4)]):
            log.write(each)
        with pytest.warns(UserWarning, match="cannot be read to its end"):
            log.write(report(0), late=1)
        log.write(reports[0], late=2)
    path.write_text(path.read_text().replace("words\n", ""))
    assert column(path, "late") == [1, None, None, 2, None]


def test_a_late_number_may_follow_a_torn_line(path):
    with Log(path) as log:
        reports = clipped(log, 2)
    path.write_bytes(path.read_bytes() + b'{"step":2,"no\n')
    with Log(path) as log:
        log.write(reports[0], late=1)
    assert column(path, "late") == [1, None]


@pytest.mark.parametrize("name", [None, "loss"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_deterministic_run_that_starts_again_ends_the_old_one(path, name, reopened):
    log = Log(path)
    clipped(log, 10, **({name: 1} if name else {}))
    if reopened:
        log.close()
        log = Log(path)
    with log:
        clipped(log, 3, **({name: 2} if name else {}))
    assert column(path, "loss") == [2 if name else None] * 3
    assert [line["step"] for line in logs.strict(path)[11:]] == [0, 1, 2]


def test_a_deterministic_gate_ends_the_old_run_at_once(path):
    for count in (5, 1):
        Rig(log=path).epoch([1.0] * count)
    assert column(path, "step") == [0]


def test_a_log_that_is_opened_for_each_step_is_not_read_each_time(path, monkeypatch):
    logs.write(path, [report(0)])
    monkeypatch.delattr(history, "records")
    for step in (1, 2):
        with Log(path) as log:
            log.write(report(step))
    assert column(path, "step") == [0, 1, 2]


@pytest.mark.parametrize("killed_after", [8, 20])
def test_a_resumed_jax_loop_keeps_the_numbers_from_before(path, killed_after, caplog):
    import jax
    import jax.numpy as jnp
    import optax

    import gradgate.jax

    optimizer, w = gradgate.jax.gate(optax.sgd(0.1), accumulate=4), jnp.zeros(2)
    update, states = jax.jit(optimizer.update), {0: optimizer.init(w)}
    for batches in (range(killed_after), range(8, 16)):
        with Log(path) as log:
            for batch in batches:
                _, states[batch + 1] = update(jnp.ones(2), states[batch], w)
                log.write(gradgate.jax.report(states[batch + 1]), batch=batch)
    assert column(path, "batch") == [3, 7, 11, 15]
    assert not any("keeps the" in message for message in caplog.messages)


@pytest.mark.parametrize(
    "steps",
    [[i // 2 for i in range(40)], [0] * 20, [*range(30)] * 7, [0, 1, 2, 0, 3, 4, 5, 1] * 4],
    ids=["two-sources", "anew-each-step", "anew-each-epoch", "two-paces"],
)
def test_steps_that_keep_going_back_get_one_warning(path, steps):
    with Log(path) as log, pytest.warns(UserWarning, match="two Clippers.*made anew") as caught:
        [log.write(report(step, 1.0 + i)) for i, step in enumerate(steps)]
    assert len(caught) == 1


def test_rollbacks_now_and_then_get_none(path):
    steps = [step for start in range(0, 300, 30) for step in range(start, start + 40)]
    with Log(path) as log:
        for i, step in enumerate(steps):
            log.write(report(step, 1.0 + i))
    assert column(path, "step") == list(range(310))


def replace(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (replace, [0, 1]),
        (lambda path: path.write_bytes(b""), []),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), [0]),
        (lambda path: path.unlink(), []),
    ],
    ids=["replaced", "emptied", "cut", "removed"],
)
def test_a_live_log_goes_on_in_the_file_at_its_path(path, change, kept):
    rig = Rig(log=path, clip=9)
    rig.epoch([1.0, 1.0])
    change(path)
    with pytest.warns(UserWarning, match="replaced, removed or cut short") as caught:
        rig.epoch([1.0, 1.0])
    assert (len(caught), column(path, "step")) == (1, [*kept, 2, 3])
    assert read_log(path)[-2]["rules"]
    replace(path)
    rig.feed(1.0)
    assert column(path, "step") == [*kept, 2, 3, 4]


def test_a_live_log_that_became_another_file_is_left_as_it_is(path):
    rig = Rig(log=path)
    rig.feed(1.0)
    path.write_text("notes")
    with pytest.warns(UserWarning, match="not a gradgate log.*Training goes on") as caught:
        rig.epoch([1.0, 1.0])
    assert (len(caught), path.read_text()) == (1, "notes")
    path.unlink()
    with pytest.warns(UserWarning, match="goes on in the file"):
        rig.feed(1.0)
    assert column(path, "step") == [3]


@pytest.mark.parametrize("damage", ['{"step":1,"no', "words", '{"step":1}', "[]"])
def test_the_remedy_for_a_damaged_line_works(path, damage):
    lines = logs.write(path, map(report, range(4))).read_text().splitlines()
    path.write_text("\n".join([*lines[:2], damage, *lines[3:]]))
    with pytest.raises(ValueError, match=r"line 3: .*Delete that line"):
        read_log(path)
    path.write_text("\n".join(lines[:2] + lines[3:]))
    assert column(path, "step") == [0, 2, 3]


def test_a_number_may_have_the_name_of_an_argument(path):
    with Log(path) as log:
        log.write(report(), report=1, self=2)
    assert read_log(path)[0].items() >= {"report": 1, "self": 2}.items()


@pytest.mark.parametrize("name", ["lr", "epoch"])
def test_what_a_gate_records_is_not_replaced(path, name):
    with Log(path) as log:
        rig = Rig(log=log)
        written = rig.feed(1.0)
        with pytest.raises(ValueError, match=f"{name!r} of its own"):
            log.write(written, **{name: 7})
        rig.gate.close()
    with Log(path) as log:
        with pytest.raises(ValueError, match=f"{name!r} of its own"):
            log.write(written, **{name: 7})
        log.write(copied(written), **{name: 7})
    assert (column(path, "lr"), column(path, "epoch")) == ([1], [0])
