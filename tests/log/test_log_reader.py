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
from support.logs import HEADER, USUAL, by_hand
from support.programs import ROOT

from gradgate import read_log
from gradgate._log.format import KEYS
from gradgate._log.reader import read

SAMPLE = (ROOT / "tests/frozen/log-1.jsonl").read_bytes()
HEAD = HEADER.encode() + b"\n"
GOOD = b'{"step":0,"norm":1}\n'


def parsed(data):
    return read(io.BytesIO(data))


def of_records(*records):
    return parsed(HEAD + "\n".join(map(json.dumps, records)).encode())


def test_the_frozen_sample_of_version_1():
    run = parsed(SAMPLE)
    assert run.steps.tolist() == list(range(60))
    assert run.names == list(USUAL)
    assert np.flatnonzero(run.clipped).tolist() == [33]
    assert run.skips == {57: ("nonfinite", ("head.weight",))}
    assert list(run.rows) == [0, 10, 20, 30, 33, 40, 50, 57]
    assert (run.loss[30], run.loss_scale[58]) == (2, 512)
    assert run.norm_after[33] == pytest.approx(1.5)
    assert math.hypot(*run.rows[33].values) == pytest.approx(run.norm[33])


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
        SAMPLE.replace(b"\n", b"\r"),
        HEAD + b"\0" * 9 + codecs.BOM_UTF8 + SAMPLE,
    ],
    ids="crlf bom blanks no-newline torn torn-crlf zeros joined unknown-field cr boms".split(),  # noqa: SIM905
)
def test_forms_that_change_nothing(data):
    np.testing.assert_equal(vars(parsed(data)), vars(parsed(SAMPLE)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\nstep,loss\n", "line 2: this is not a gradgate log.*step,loss"),
        (GOOD, "line 1: this is not a gradgate log"),
        (SAMPLE.decode().encode("utf-16"), "line 1: .*uncompressed UTF-8 text"),
        (gzip.compress(SAMPLE), "line 1: .*uncompressed UTF-8 text"),
        (HEAD.replace(b"2", b"3") + GOOD, "line 1: .*version 3.*Upgrade gradgate"),
        (HEAD + GOOD + HEAD.replace(b"2", b"3"), "line 3: .*version 3"),
        (HEAD.replace(b"2", b'"1"'), "line 1: the header's version is '1'"),
        (HEAD + GOOD + b'{"step":1,\n\n' + GOOD, "line 3: not JSON"),
        (HEAD + GOOD + b"Killed\n", "line 3: not JSON"),
        (HEAD + GOOD + b'{"step":1,"norm":1,}\n', "line 3: not JSON"),
        (HEAD + GOOD.strip() + GOOD, r"line 2: not JSON \(Extra data"),
        (HEAD + b"[1]\n", r"line 2: a record is a JSON object, not \[1\]"),
        (HEAD + b'{"step":1.5,"norm":1}', "line 2: step must be a whole number"),
        (HEAD + b'{"step":1}', "line 2: norm must be a number, not null"),
        (HEAD + b'{"step":1,"norm":-1}', "line 2: norm must be 0 or more"),
        (HEAD + b'{"step":1,"norm":1,"loss":"1,5"}', "line 2: loss must be a number"),
        (HEAD + b'{"step":1,"norm":1,"clipped":"no"}', "line 2: clipped must be"),
        (HEAD + b'{"step":1,"norm":1,"tensor_norms":{"a":true}}', 'line 2: "a" in tensor_norms'),
        (HEAD + b'{"step":1,"numbers":{"norm":1}}', "line 2: a name in numbers"),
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


def test_the_frozen_sample_of_version_2():
    path = ROOT / "tests/frozen/log-2.jsonl"
    rows, run = read_log(path), parsed(path.read_bytes())
    assert [row["step"] for row in rows] == run.steps.tolist() == list(range(6))
    assert [row["rules"] is not None for row in rows] == [True] + [False] * 4 + [True]
    assert (rows[1]["losses"], rows[1]["lrs"]) == ({"text": 1.5, "image": 0.5}, [0.1, 0.01])
    assert (rows[2]["explanation"]["rows"], rows[2]["explanation_text"]) == ([2, 5], "It began.")
    assert (rows[3]["batch_norms"], rows[3]["accuracy"]) == ([2, math.inf], 0.5)
    assert math.isnan(rows[4]["norm"])
    assert (run.drops, run.rollbacks) == ({2: (2, (1,))}, [(5, 6, 2)])
    assert run.ratios[3].values.tolist() == [1e-3, 0]
    np.testing.assert_equal(run.series["noise_scale", ""], ([3], [96]))


@pytest.mark.parametrize("data", [b"", b"\n\r\n", HEAD, HEAD[:9], HEAD + b'{"step":0,'])
def test_a_log_with_no_update_yet_is_an_empty_run(tmp_path, data):
    (tmp_path / "run.jsonl").write_bytes(data)
    assert read_log(tmp_path / "run.jsonl") == []


def test_a_refusal_of_read_log_names_the_file(tmp_path):
    (tmp_path / "run.csv").write_text("step,loss")
    with pytest.raises(ValueError, match=r"run\.csv, line 1: this is not a gradgate log"):
        read_log(tmp_path / "run.csv")


def test_a_killed_log_that_is_torn_anywhere_joins_the_resumed_one():
    killed = HEAD + GOOD + b'{"step":1,"norm":2,"tensor_norms":{"\xc3\xa9}":1}}\n'
    for size in range(len(killed) + 1):
        whole = max(0, killed[: size + 1].count(b"\n") - 1)
        run = parsed(killed[:size] + HEAD + b'{"step":2,"norm":3}\n')
        assert run.norm.tolist() == [*range(1, whole + 1), 3]


def test_going_back_ends_the_tail_with_all_that_it_held():
    old = {"step": 5, "norm": 9, "skipped": True, "reason": "spike", "tensor_norms": {"a": 9}}
    old |= {"drops": 1, "noise_scale": 3, "numbers": {"accuracy": 1}}
    run = of_records({"step": 3, "norm": 3}, old, {"step": 6, "norm": 3}, {"step": 4, "norm": 1})
    assert (run.steps.tolist(), run.norm.tolist(), run.rollbacks) == ([3, 4], [3, 1], [(4, 6, 2)])
    assert not any([run.skips, run.rows, run.names, run.drops, run.series])


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=14))
def test_both_readers_keep_the_records_that_no_later_one_has_ended(tmp_path, lines):
    lines = [(0, True), *lines]
    records = [
        {"step": step, "numbers": {"line": i}, **({"norm": i} if is_step else {})}
        for i, (step, is_step) in enumerate(lines)
    ]
    expected = [
        (step, i, max(j for j, line in enumerate(lines) if line[0] == step))
        for i, (step, is_step) in enumerate(lines)
        if is_step and not any(ends and later <= step for later, ends in lines[i + 1 :])
    ]
    rows, run = read_log(by_hand(tmp_path / "run.jsonl", records)), of_records(*records)
    assert [(row["step"], row["norm"], row["line"]) for row in rows] == expected
    own = run.series["numbers", "line"].values
    assert list(zip(run.steps, run.norm, own, strict=True)) == expected


def test_tensors_that_come_and_go_keep_the_models_order():
    rows = [{"b": 2, "e": 5}, {"b": 2, "c": 3, "e": 5}, {"a": 1, "c": 3, "d": 4}]
    run = of_records(*({"step": i, "norm": 1, "tensor_norms": row} for i, row in enumerate(rows)))
    assert run.names == list("abcde")
    assert run.norms_at([0, 2]).tolist() == [[0, 2, 0, 0, 5], [1, 0, 3, 4, 0]]


def reads_or_refuses(data):
    try:
        run = parsed(data)
    except ValueError as error:
        return str(error).startswith(("line ", "no update"))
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


@pytest.mark.parametrize("field", [*KEYS, "numbers", "format"])
@settings(max_examples=20)
@given(value=values)
def test_any_value_of_a_field_is_read_or_refused(field, value):
    record = {**json.loads(SAMPLE.splitlines()[58]), field: value}
    assert reads_or_refuses(HEAD + json.dumps(record).encode())


@given(st.integers(len(HEAD) + 400, len(SAMPLE)))
def test_a_log_cut_anywhere_gives_its_whole_records(size):
    assert len(parsed(SAMPLE[:size]).steps) == SAMPLE[: size + 1].count(b"\n") - 1
