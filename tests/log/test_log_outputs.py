"""A command replaces only its own earlier output, and refuses any other file before it starts."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support import logs

from gradgate import Log
from gradgate._cli import main

SCRIPT = "open('started', 'w').close()\n"
OPTIONS = {
    "--json": lambda path: ["check", "--json", path, "train.py"],
    "--log": lambda path: ["check", "--log", path, "train.py"],
    "-o": lambda path: ["report", "run.jsonl", "-o", path],
    "--watch": lambda path: ["report", "--watch", "run.jsonl", "-o", path],
}
FOREIGN = {
    "other.py": b"print('trained')\n",
    "model.pt": pickle.dumps(list(range(99))),
    "config.json": b'{"lr": 0.1}',
    "data.json": b'[{"text": "a", "label": 1}]',
    "index.html": b"<!doctype html><html><head><title>Notes</title></head>A gradgate report</html>",
    "seed": b"7",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.delenv("RANK", raising=False)
    Path("train.py").write_text(SCRIPT)
    for name in ("run.jsonl", "old.jsonl"):
        logs.write(tmp_path / name, logs.reports(3))
    for name, content in FOREIGN.items():
        Path(name).write_bytes(content)


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def assert_refused(arguments):
    before = files()
    try:
        status = main(arguments)
    except SystemExit as ending:
        status = ending.code
    assert status
    assert files() == before


@pytest.mark.parametrize("option", OPTIONS)
def test_other_files_are_refused(option, capsys):
    Path("link").symlink_to("model.pt")
    Path("loop").symlink_to("loop")
    Path("dangling").symlink_to("missing/file")
    Path("folder").mkdir()
    for name in (
        *FOREIGN,
        "train.py",
        "run.jsonl",
        "old.jsonl",
        "link",
        "loop",
        "dangling",
        "folder",
    ):
        assert_refused(OPTIONS[option](name))
        assert name in capsys.readouterr().err


def test_a_forgotten_value_does_not_cost_the_script():
    assert_refused(["check", "--json", "train.py", "config.json"])


def test_an_input_is_refused_though_it_looks_like_an_output():
    Path("none.json").write_text("[]")
    os.link("none.json", "twin.json")
    assert_refused(["check", "--json", "twin.json", "train.py", "none.json"])


@pytest.mark.parametrize("option", ["--json", "--log"])
def test_every_rank_refuses(option, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_refused(OPTIONS[option]("old.jsonl"))


@pytest.mark.parametrize("option", ["--json", "--log", "-o"])
def test_an_empty_file_a_device_and_its_own_output_are_written(option):
    Path("out").touch()
    Path("link").symlink_to("out")
    for name in ("out", "out", "link", os.devnull):
        assert main(OPTIONS[option](name)) == (0 if option == "-o" else 2)  # it never stepped
    assert Path("out").stat().st_size
    assert Path("link").is_symlink()


def test_old_findings_are_replaced():
    Path("out").write_text(json.dumps([{"code": "a", "message": "b", "where": "c"}]))
    main(OPTIONS["--json"]("out"))
    assert json.loads(Path("out").read_text()) == []


def test_a_file_that_the_script_has_written_meanwhile_is_kept(capsys):
    Path("train.py").write_text("import pathlib; pathlib.Path('out').write_text('results')")
    assert main(OPTIONS["--json"]("out")) == 2
    assert Path("out").read_text() == "results"
    assert "is left as it is" in capsys.readouterr().err


@pytest.mark.parametrize(("option", "end"), [("--json", "[]"), ("-o", "</html>")])
def test_standard_output_is_added_to_though_it_is_a_file(option, end):
    with open("other.py", "ab") as stream:
        command = [sys.executable, "-m", "gradgate", *OPTIONS[option]("/dev/stdout")]
        subprocess.run(command, stdout=stream, check=False, timeout=120)
    written = Path("other.py").read_bytes()
    assert written.startswith(FOREIGN["other.py"])
    assert written.rstrip().endswith(end.encode())


@pytest.mark.parametrize("name", FOREIGN)
def test_the_library_logs_to_no_other_file(name):
    for use in (Log, lambda path: logs.write(path, logs.reports(1))):
        with pytest.raises(ValueError, match="not a gradgate log"):
            use(name)
    assert Path(name).read_bytes() == FOREIGN[name]
