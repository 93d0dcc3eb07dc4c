"""`gradgate diff` on real commands."""

import json
import os
import re
import shlex
import sys

import pytest
from support.checked import processes_with
from support.programs import ROOT

from gradgate._cli import main
from gradgate._diff import command

pytestmark = pytest.mark.slow
PYTHON = shlex.quote(sys.executable)


def test_the_readme_shows_what_the_command_prints(monkeypatch, capsys):
    shown = re.search(r"^\$ gradgate (diff .*)\n([^`]*)```", (ROOT / "README.md").read_text(), re.M)
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setattr(command, "_PROGRESS_SECONDS", 0.2)
    assert main(shlex.split(shown[1])) == 1
    printed = capsys.readouterr()
    assert printed.out == shown[2]
    assert re.search(r"B has made \d+ of 10 updates", printed.err)


def test_a_resume_is_one_run_and_an_endless_script_is_stopped(tmp_path, monkeypatch):
    """The frozen sample's program, in two processes."""
    program = (
        f"import sys; sys.path.append({str(ROOT / 'benchmarks')!r})\n"
        "from diff_corpus.loops import plain\n"
        "if sys.argv[1:]: plain('classes', dropout=0.1, resumes=True, forgets='random')\n"
        "else: plain('classes', dropout=0.1, save_at=2); sys.exit()\n"
        "while True: pass"
    )
    (tmp_path / "train.py").write_text(program)
    monkeypatch.chdir(tmp_path)
    line, frozen = f"train.py && {PYTHON} train.py resume", ROOT / "tests/frozen/recording-1.json"
    assert main(["diff", "--json", "out.json", str(frozen), line]) == 1
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["update"], found["cause"]) == (2, "random")
    assert not processes_with(tmp_path)


def test_a_failure_is_reported_with_the_end_of_its_output(tmp_path, capsys):
    out = tmp_path / "out.json"
    assert main(["diff", "--json", str(out), "seq 100; echo no data >&2; exit 3", "true"]) == 2
    found = json.loads(out.read_text())
    assert (found["verdict"], found["cause"], found["update"]) == ("incomparable", None, None)
    assert found["message"].startswith("A, run as it is, failed with status 3.")
    assert found["message"].endswith("\n99\n100\nno data")
    assert "\n50\n" not in capsys.readouterr().out


def test_a_command_that_never_steps_leaves_no_recording(tmp_path, capsys):
    line = f"{PYTHON} -c 'import torch; print(\"all done\")'"
    assert main(["diff", "--record", str(tmp_path / "a.json"), line]) == 2
    assert re.search(r"never stepped.*all done\n$", capsys.readouterr().out, re.S)
    assert not list(tmp_path.iterdir())


def test_the_help_warns_of_side_effects(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["diff", "--help"])
    assert "more than once, with all its side effects" in " ".join(capsys.readouterr().out.split())
