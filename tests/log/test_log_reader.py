"""Reading logs: whole ones, those that an editor or a kill has been at, and anything else."""

import codecs
import gzip
import io
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.logs import HEADER, USUAL
from support.programs import ROOT

from gradgate._log.reader import read

SAMPLE = (ROOT / "tests/frozen/log-1.jsonl").read_bytes()
HEAD = HEADER.encode() + b"\n"
GOOD = b'{"step":0,"norm":1}\n'


def parsed(data):
    return read(io.BytesIO(data))


def of_records(*records):
    return parsed(HEAD + "\n".join(map(json.dumps, records)).encode())


def test_the_frozen_sample():
    told = []
    run = read(io.BytesIO(SAMPLE), told.append)
    assert sum(told) == len(SAMPLE)
    assert run.steps.tolist() == list(range(60))
    assert run.names == list(USUAL)
    assert np.flatnonzero(run.clipped).tolist() == [33]
    assert run.skips == {57: ("nonfinite", ("head.weight",))}
    assert list(run.rows) == [0, 10, 20, 30, 33, 40, 50, 57]
    assert (run.loss[30], run.loss_scale[58]) == (2, 512)
    assert run.norm_after[33] == pytest.approx(1.5)
    assert math.hypot(*run.rows[33].norms) == pytest.approx(run.norm[33])


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + SAMPLE,
        b"\n \n" + SAMPLE.replace(b"\n", b"\n\t\r\n"),
        SAMPLE.rstrip(),
        SAMPLE + b'{"step":60,"norm":0.9',
        SAMPLE + b'{"step":60,"tensor_norms":{"\xc3\r\n\r\n',
        SAMPLE + b"\0" * 4096,
        HEAD + b'{"step":0,"no\n' + SAMPLE,
        SAMPLE.replace(b'"weight":', b'"later":[{"field":1}],"weight":'),
    ],
    ids="crlf bom blanks no-newline torn torn-crlf zeros joined unknown-field".split(),  # noqa: SIM905
)
def test_forms_that_change_nothing(data):
    np.testing.assert_equal(vars(parsed(data)), vars(parsed(SAMPLE)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "line 1: the file is empty"),
        (b"\n\r\n", "line 1: the file is empty"),
        (HEAD, "line 1: the log ends before its first update"),
        (b"\nstep,loss\n", "line 2: this is not a gradgate log.*step,loss"),
        (GOOD, "line 1: this is not a gradgate log"),
        (SAMPLE.decode().encode("utf-16"), "line 1: .*UTF-16"),
        (gzip.compress(SAMPLE), "line 1: .*gzip"),
        (HEAD.replace(b"1", b"2") + GOOD, "line 1: .*version 2.*Upgrade gradgate"),
        (HEAD + GOOD + HEAD.replace(b"1", b"2"), "line 3: .*version 2"),
        (HEAD.replace(b"1", b'"1"'), "line 1: the header's version is '1'"),
        (HEAD + GOOD + b'{"step":1,\n\n' + GOOD, "line 3: not JSON"),
        (HEAD + GOOD + b"Killed\n", "line 3: not JSON"),
        (HEAD + GOOD + b'{"step":1,"norm":1,}\n', "line 3: not JSON"),
        (SAMPLE.replace(b"\n", b"\r"), "line 1: the lines end in a bare CR"),
        (HEAD + GOOD.strip() + GOOD, r"line 2: not JSON \(Extra data"),
        (HEAD + b"[1]\n", r"line 2: a record is a JSON object, not \[1\]"),
        (HEAD + b'{"step":1.5,"norm":1}', "line 2: step must be a whole number"),
        (HEAD + b'{"step":1}', "line 2: norm must be a number, not null"),
        (HEAD + b'{"step":1,"norm":-1}', "line 2: norm must be 0 or more"),
        (HEAD + b'{"step":1,"norm":1,"loss":"1,5"}', "line 2: loss must be a number"),
        (HEAD + b'{"step":1,"norm":1,"clipped":"no"}', "line 2: clipped and skipped must be"),
        (HEAD + b'{"step":1,"norm":1,"tensor_norms":{"a":true}}', "line 2: a tensor's norm"),
        (HEAD + b'{"a":' * 1_000_000, "line 2: nested deeper than the limit of 16"),
        (b"[" * 1_000_000, "line 1: this is not a gradgate log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_line_and_the_cause(data, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        parsed(data)


def test_a_long_line_is_refused_without_being_read_to_its_end():
    file = io.BytesIO(HEAD + b"1" * 40 * 2**20)
    with pytest.raises(ValueError, match="line 2: longer than the limit of 16 MiB"):
        read(file)
    assert file.tell() < 17 * 2**20


def test_brackets_in_names_are_no_nesting():
    names = [f'["{{\\"[{i}' for i in range(40)]
    run = of_records({"step": 0, "norm": 1, "tensor_norms": dict.fromkeys(names, 1)})
    assert run.names == names


def test_the_later_record_of_a_step_wins_whole():
    old = {"step": 5, "norm": 9, "skipped": True, "reason": "spike", "tensor_norms": {"a": 9}}
    run = of_records(old, {"step": 6, "norm": 3}, {"step": 4, "norm": 1}, {"step": 5, "norm": 2})
    assert (run.steps.tolist(), run.norm.tolist()) == ([4, 5, 6], [1, 2, 3])
    assert (run.skips, run.rows, run.replaced) == ({}, {}, 1)


def test_tensors_that_come_and_go_keep_the_models_order():
    rows = [{"b": 2, "e": 5}, {"b": 2, "c": 3, "e": 5}, {"a": 1, "c": 3, "d": 4}]
    run = of_records(*({"step": i, "norm": 1, "tensor_norms": row} for i, row in enumerate(rows)))
    assert run.names == list("abcde")
    assert run.norms_at([0, 2]).tolist() == [[0, 2, 0, 0, 5], [1, 0, 3, 4, 0]]


def reads_or_refuses(data):
    try:
        run = parsed(data)
    except ValueError as error:
        return str(error).startswith("line ")
    return len(run.steps) == len(run.norm) > 0


@settings(max_examples=300)
@given(
    st.integers(0, 900), st.integers(0, 30), st.binary(max_size=6) | st.sampled_from([b'"', b"["])
)
def test_any_damage_is_read_or_refused(start, length, patch):
    assert reads_or_refuses(SAMPLE[:start] + patch + SAMPLE[start + length : 1500])


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.just(10**400)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("field", [*json.loads(SAMPLE.splitlines()[1]), "format"])
@given(value=values)
def test_any_value_of_a_field_is_read_or_refused(field, value):
    record = {**json.loads(SAMPLE.splitlines()[58]), field: value}
    assert reads_or_refuses(HEAD + json.dumps(record).encode())


@given(st.integers(len(HEAD) + 400, len(SAMPLE)))
def test_a_log_cut_anywhere_gives_its_whole_records(size):
    assert len(parsed(SAMPLE[:size]).steps) == SAMPLE[: size + 1].count(b"\n") - 1
