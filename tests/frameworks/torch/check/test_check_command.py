"""`gradgate check` as a command. A run of PyTorch takes seconds, so it tests several things."""

import json
import os
import re
import sys
import textwrap

import pytest
from support.checked import START, check, processes_with
from support.programs import ROOT

import gradgate
from gradgate._cli import main
from gradgate._cli.commands import runnable

pytestmark = pytest.mark.slow

STALE = """
for index in range(5):
    model(torch.ones(3)).mean().backward()
    optimizer.step()
    print("stepped", index)
"""
RIGHT = STALE + "    optimizer.zero_grad()\n"


def test_a_script_runs_as_under_python_and_the_summary_comes_last(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "sibling.py").write_text("")
    ending = """
import gradgate.torch, io, os, sibling
os.chdir("inner")
sys.stdout = io.TextIOWrapper(sys.stdout.detach())
print(__name__, sys.argv, [path for path in sys.path if "gradgate-" in path])
"""
    done = check(
        tmp_path, START + STALE + ending, "--json", "out.json", "train.py", "--json", "a b"
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert "__main__ ['train.py', '--json', 'a b'] []\n\ntrain.py:8: stale-gradients" in done.stdout
    assert "gradgate check: 1 finding in 5 updates.\n" in done.stdout
    (finding,) = json.loads((tmp_path / "out.json").read_text())
    assert list(finding) == ["code", "message", "where"]
    assert (finding["code"], finding["where"]) == ("stale-gradients", f"{tmp_path}/train.py:8")


def test_a_script_that_fails_keeps_its_traceback_and_its_findings(tmp_path):
    done = check(tmp_path, "import accelerate\n" + START + STALE + "1 / 0", "-m", "train")
    assert done.returncode == 2
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert "stale-gradients" in done.stdout
    assert "Not checked" not in done.stdout  # though PyTorch was imported from within Accelerate
    assert done.stdout.endswith("The command failed, with status 1.\n")


def test_a_script_that_never_imports_pytorch(tmp_path):
    done = check(tmp_path, "print('last words')", "--json", "out.json", "train.py")
    assert (done.returncode, done.stderr) == (2, "")
    assert done.stdout.startswith("last words\n\ngradgate check: no process was seen to import")
    assert json.loads((tmp_path / "out.json").read_text()) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--updates", "2"], "name a script"),
        (["missing.py"], "there is no file or program 'missing.py'"),
        (["--", "python train.py"], "Give each word of the command by itself"),
        (["train.ipynb"], "is a notebook"),
        (["--updates", "0", "train.py"], "whole number from 1"),
        (["--json", "missing/out.json", "train.py"], "Cannot write"),
        (["--log", ".", "train.py"], "Cannot write"),
        (["--log", "train.py", "train.py"], "named twice"),
        (["--log", "out", "--json", "out", "train.py"], "named twice"),
    ],
)
def test_bad_arguments_are_refused_at_once(capfd, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    files = {"train.py": "print('ran')", "train.ipynb": '{"cells": [], "metadata": null}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    out, err = capfd.readouterr()
    assert not out
    assert said in err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("name", "text", "runner"),
    [
        ("train.py", "#!/usr/bin/python2", [sys.executable]),
        ("train", "import torch", [sys.executable]),
        ("train", "#!/usr/bin/env python3", [sys.executable]),
        ("train", "#!/other/bin/python", ["/other/bin/python"]),
        ("run.sh", "#!/bin/sh -e", ["/bin/sh", "-e"]),
    ],
)
def test_which_program_runs_a_file(tmp_path, name, text, runner):
    (path := tmp_path / name).write_text(f"{text}\n")
    assert runnable([str(path), "a b"]) == [*runner, str(path), "a b"]


def test_a_folder_does_not_hide_a_program_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("sh")
    assert os.path.isfile(runnable(["sh", "-c", "true"])[0])


def test_updates_ends_an_endless_script_with_two_optimizers_and_workers(tmp_path):
    program = """
        other = torch.nn.Linear(3, 1)
        second = torch.optim.SGD(other.parameters(), lr=1.0)
        start = model.bias.item(), other.bias.item()
        loader = torch.utils.data.DataLoader(torch.ones(100, 3), num_workers=1)
        try:
            while True:
                try:
                    for row in loader:
                        (model(row) + other(row)).mean().backward()
                        for each in (optimizer, second):
                            each.step()
                            each.zero_grad()
                except Exception:
                    pass
        finally:
            print(f"{start[0] - model.bias.item():.2f} {start[1] - other.bias.item():.2f}")
    """
    done = check(tmp_path, START + textwrap.dedent(program), "--updates", "3", "train.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("0.30 3.00\n\ngradgate check: no findings in 3 updates")
    assert not processes_with(tmp_path)


def test_the_commands_of_a_shell_script_count_as_one_run(tmp_path):
    (tmp_path / "run.sh").write_text("python train.py\npython train.py\ntouch went-on\n")
    done = check(tmp_path, START + RIGHT, "--updates", "7", "--log", "run.jsonl", "run.sh")
    assert (done.returncode, done.stderr) == (0, "")
    assert "no findings in 7 updates" in done.stdout
    assert [step["step"] for step in gradgate.read_log(tmp_path / "run.jsonl")] == list(range(7))
    assert not (tmp_path / "went-on").exists()


def test_a_loop_with_no_optimizer_is_told_at_once_and_ended(tmp_path):
    program = """
        import sys, torch
        model = torch.nn.Linear(3, 1)
        for index in range(10**9):
            print("pass", index, file=sys.stderr)
            model.zero_grad()
            model(torch.ones(3)).mean().backward()
            with torch.no_grad():
                model.bias -= 0.1 * model.bias.grad
    """
    done = check(tmp_path, textwrap.dedent(program), "--updates", "4", "train.py")
    assert done.returncode == 2
    assert re.search(r"pass 2\ngradgate check: .*as in Keras.*\npass 3\npass 4\n$", done.stderr)
    assert "gradgate check: nothing was checked" in done.stdout
    assert "no findings" not in done.stdout


def test_the_example_gives_what_the_guide_shows(capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(["check", "examples/hand_written_loop.py"]) == 1
    headings = r"^(?:examples/hand_written_loop\.py:\d+: |  Update: ).*"
    found = re.findall(headings, capfd.readouterr().out, re.MULTILINE)
    assert len(found) == 4
    assert re.findall(headings, (ROOT / "docs/check.md").read_text(), re.MULTILINE) == found
