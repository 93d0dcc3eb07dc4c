"""The stored format, and the command on recordings, which starts no process."""

import copy
import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.diffs import kit
from support.programs import ROOT

from gradgate._cli import main
from gradgate._diff import recording
from gradgate._diff.comparison import compare
from gradgate._diff.lining_up import _ordered
from gradgate._diff.plan import Recorded, judge
from gradgate._diff.runs import MOST_ROWS, RowHashes, Tensor
from gradgate._diff.sketches import BUCKETS, COARSE_BUCKETS

FROZEN = ROOT / "tests/frozen/recording-1.json"
"""Of `loops.plain("classes", dropout=0.1)` in the corpus, over 3 updates."""


@pytest.mark.slow
def test_the_frozen_sample_agrees_with_its_program_and_not_with_a_faulty_one():
    def verdict(**options):
        live = kit.live(kit.run(kind="classes", dropout=0.1, **options))
        return judge(Recorded(recording.read(FROZEN)), live, 3)

    assert verdict().verdict == verdict(window=4).verdict == "same"
    assert "pinned" in verdict(window=4).message
    assert verdict(window=4, fault="undivided").factor == pytest.approx(4, rel=1e-5)


def test_a_recording_is_written_as_it_was_read(tmp_path):
    (path := tmp_path / "again.json").write_text(recording.as_text(first := recording.read(FROZEN)))
    np.testing.assert_equal(*(asdict(each.pinned) for each in (first, recording.read(path))))
    again = json.loads(path.read_text())
    assert again["plain"]["tensors"][0] == {
        "name": "0.weight",
        "elements": 1024,
        "dtype": "float32",
    }


def test_a_recording_of_gpt2s_148_tensors_is_under_5_mb_at_worst():
    run, draw = recording.read(FROZEN).plain, np.random.default_rng(0)
    run.tensors = [
        Tensor(f"transformer.h.{i}.attn.c_proj.weight", 768**2, "float32") for i in range(148)
    ]
    run.start, update = draw.normal(size=(148, BUCKETS)), run.updates[0]
    update.gradients = update.changes = run.start
    update.rates = update.kept = draw.random(148)
    update.clamped, update.floors = draw.normal(size=(148, COARSE_BUCKETS)), draw.random((148, 2))
    rows = RowHashes(MOST_ROWS, 0, 0, draw.integers(2**32, size=(MOST_ROWS, 3)))
    update.rows, run.updates = {"inputs": rows, "labels of the call": rows}, [update] * 10
    assert len(recording.as_text(recording.Recording(10, run, run))) < 5e6


@given(st.permutations(range(6)))
def test_tensors_line_up_whatever_their_names_and_their_order(order):
    run = recording.read(FROZEN).plain
    renamed = [run.tensors[line]._replace(name=f"p{i}") for i, line in enumerate(order)]
    assert "exactly equal" in compare(run, _ordered(run, order, renamed), 3).message


@given(st.integers(0, 2), st.integers(0, 4), st.floats(1.01, 100), st.booleans())
def test_a_change_to_one_tensor_is_found_where_it_is(index, line, factor, is_step):
    run = recording.read(FROZEN).plain
    changed = copy.deepcopy(run)
    update = changed.updates[index]
    (update.changes if is_step else update.gradients)[line] *= factor
    found = compare(run, changed, 3)
    assert (found.verdict, found.update) == ("differs", index)
    assert (found.cause, found.tensors) == (
        "step" if is_step else "gradients",
        [run.tensors[line].name],
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_is_never_the_same(bad):
    run = recording.read(FROZEN).plain
    spoiled = copy.deepcopy(run)
    spoiled.updates[0].gradients[2] = bad
    for pair in ((run, spoiled), (spoiled, run)):
        assert "not finite" in compare(*pair, 3).message
    assert compare(spoiled, spoiled, 3).verdict == "incomparable"


def test_the_json_and_the_status(tmp_path, capsys):
    doubled = recording.read(FROZEN)
    doubled.plain.updates[1].gradients *= 2
    (other := tmp_path / "b.json").write_text(recording.as_text(doubled))
    arguments = ["diff", "--json", str(out := tmp_path / "out.json"), str(FROZEN), str(other)]
    assert main(arguments) == 1
    found = json.loads(out.read_text())
    assert found.pop("message").split() == capsys.readouterr().out.split()
    assert len(found.pop("tensors")) == 6
    assert found == {"verdict": "differs", "update": 1, "cause": "scale", "factor": 2.0}
    assert main([*arguments, "--updates", "1"]) == 0
    found = json.loads(out.read_text())
    assert [found[key] for key in ("update", "cause", "factor", "tensors")] == [
        None,
        None,
        None,
        [],
    ]


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda text: text[:5000], "is damaged"),
        (lambda text: text.replace('"gradients":"', '"gradients":"AAAA'), "is damaged"),
        (lambda text: text.replace('"passes":1', '"passes":"one"'), "is damaged"),
        (lambda text: text.replace('"float32"', '"float7"'), "is damaged"),
        (lambda text: text.replace('"version":1', '"version":2'), "Upgrade gradgate"),
        (lambda text: "[1, 2]", "neither a recording nor a program"),
    ],
)
def test_a_bad_recording_is_refused_before_anything_runs(tmp_path, capsys, spoil, says):
    (bad := tmp_path / "bad.json").write_text(spoil(FROZEN.read_text()))
    assert main(["diff", f"touch {tmp_path}/ran", str(bad)]) == 2
    assert says in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_json_on_standard_output_stands_alone(capfd):
    assert main(["diff", "--json", "/dev/stdout", str(FROZEN), str(FROZEN)]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["verdict"] == "same"
    assert "train alike" in printed.err


def test_no_file_of_the_users_is_overwritten(tmp_path, capsys):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert main(["diff", "--record", str(notes), "true"]) == 2
    assert main(["diff", "--json", str(notes), str(FROZEN), str(FROZEN)]) == 2
    assert notes.read_text() == "mine"
    assert capsys.readouterr().err.count("is left as it is") == 2


def test_more_updates_than_were_recorded_are_refused(capsys):
    assert main(["diff", "--updates", "4", str(FROZEN), str(FROZEN)]) == 2
    assert "recorded with --updates 3" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["a"], ["python", "a.py", "b.py"], ["--record", "r", "a", "b"]])
def test_the_wrong_number_of_commands_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["diff", *words])
    assert "in quotes" in capsys.readouterr().err
