"""`gradgate check` follows a command into its ranks. tests/stress has more launchers."""

import json

import pytest
from support.checked import DRIFTING, LIGHTNING, assert_drift_is_found, check, torchrun

import gradgate

pytestmark = pytest.mark.slow


def test_under_torchrun_the_finding_comes_last(tmp_path):
    words = ["--updates", 6, "--log", "run.jsonl", "--", "python", *torchrun(), "train.py"]
    assert_drift_is_found(check(tmp_path, DRIFTING, *words, joined=True), tmp_path)
    assert len(gradgate.read_log(tmp_path / "run.jsonl")) == 6


def test_mp_spawn(tmp_path):
    done = check(tmp_path, DRIFTING, "--updates", 6, "train.py", "spawn", joined=True)
    assert_drift_is_found(done, tmp_path)


def test_lightnings_ddp(tmp_path):
    assert_drift_is_found(check(tmp_path, LIGHTNING, "train.py", "ddp", joined=True), tmp_path)


def test_with_a_command_for_each_rank_one_prints_and_writes(tmp_path):
    words = ["--updates", 6, "--json", "out.json", "train.py"]
    done = check(tmp_path, DRIFTING, *words, before=[*torchrun(), "-m", "--"])
    assert done.returncode == 1
    assert done.stdout.count("gradgate check: 1 finding in 6 updates") == 1, done.stderr
    (finding,) = json.loads((tmp_path / "out.json").read_text())
    assert "Ranks 0 and 1 had different weights after 1 update" in finding["message"]
