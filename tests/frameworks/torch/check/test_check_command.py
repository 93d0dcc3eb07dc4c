"""`gradgate check`. Most cases run in this process, as PyTorch is slow to import."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import pytest
from support.programs import ROOT

import gradgate
from gradgate._cli import main

START = """\
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
STALE = """
for index in range(5):
    model(torch.ones(3)).mean().backward()
    optimizer.step()
    print("stepped", index)
"""
RIGHT = STALE + "    optimizer.zero_grad()\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Writes train.py, and gives the command's status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.delenv("RANK", raising=False)

    def run(program, *arguments):
        (tmp_path / "train.py").write_text(START + textwrap.dedent(program))
        return main(["check", *(arguments or ["train.py"])])

    return run


@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        (RIGHT, 0, "no findings in 5 updates"),
        (STALE, 1, "train.py:8: stale-gradients"),
        (RIGHT + "sys.exit()", 0, "no findings"),
        (STALE + "sys.exit(0)", 1, "1 finding in 5 updates"),
        (RIGHT + "sys.exit(1)", 2, "no findings"),
        (STALE + "sys.exit('no data')", 2, "no data"),
        (STALE + "1 / 0", 2, 'Traceback (most recent call last):\n  File "{}", line 10'),
        (STALE + "1 / 0", 2, "stale-gradients"),
        (STALE + "raise KeyboardInterrupt", 130, "stale-gradients"),
        ("for", 2, "SyntaxError"),
        ("", 2, "no torch.optim.Optimizer stepped"),
    ],
)
def test_the_status_and_the_output(check, capsys, tmp_path, program, status, said):
    assert check(program) == status
    assert said.format(tmp_path / "train.py") in "".join(capsys.readouterr())


def test_json_goes_where_it_was_asked_for(check, tmp_path):
    (tmp_path / "inner").mkdir()
    assert check(STALE + "import os; os.chdir('inner')", "--json", "out.json", "train.py") == 1
    (finding,) = json.loads((tmp_path / "out.json").read_text())
    assert list(finding) == ["code", "message", "where"]
    assert (finding["code"], finding["where"]) == ("stale-gradients", f"{tmp_path}/train.py:8")


@pytest.mark.parametrize(
    "change",
    [
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = open(sys.stdout.fileno(), 'w', closefd=False); sys.__stdout__.close()",
    ],
)
def test_the_summary_comes_last_when_the_script_rewraps_its_output(tmp_path, change):
    (tmp_path / "train.py").write_text(f"import io, sys\n{change}\nprint('last words')")
    done = command("-m", "gradgate", "check", "--json", "out.json", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "")
    assert done.stdout.startswith("last words\n\ngradgate check: the script never imported")
    assert json.loads((tmp_path / "out.json").read_text()) == []


def test_a_module_gets_its_own_arguments(check, capsys):
    program = RIGHT + "print(__name__, __spec__.name, sys.argv[1:])"
    assert check(program, "-m", "train", "--updates", "1", "-m", "--", "-h") == 0
    assert "__main__ train ['--updates', '1', '-m', '--', '-h']" in capsys.readouterr().out
    assert check("", "-m", "no_such_module") == 2
    assert "No module named no_such_module" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--updates", "2"], "name a script"),
        (["python", "train.py"], "there is no file 'python'"),
        (["--updates", "0", "train.py"], "whole number from 1"),
        (["--json", "missing/out.json", "train.py"], "Cannot write"),
        (["--log", ".", "train.py"], "Cannot write"),
        (["--log", "train.py", "train.py"], "named twice"),
        (["--log", "out", "--json", "out", "train.py"], "named twice"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(check, capsys, tmp_path, arguments, said):
    with pytest.raises(SystemExit, match="2"):
        check(RIGHT, *arguments)
    out, err = capsys.readouterr()
    assert not out
    assert said in err
    assert os.listdir(tmp_path) == ["train.py"]
    assert (tmp_path / "train.py").read_text() == START + RIGHT


def test_updates_ends_an_endless_script_with_two_optimizers(check, capsys):
    program = """
        other = torch.nn.Linear(3, 1)
        second = torch.optim.SGD(other.parameters(), lr=1.0)
        start = model.bias.item(), other.bias.item()
        try:
            while True:
                try:
                    (model(torch.ones(3)) + other(torch.ones(3))).mean().backward()
                    for each in (optimizer, second):
                        each.step()
                        each.zero_grad()
                except Exception:
                    pass
        finally:
            print(f"{start[0] - model.bias.item():.2f} {start[1] - other.bias.item():.2f}")
    """
    assert check(program, "--updates", "3", "train.py") == 0
    assert "0.30 3.00\n\ngradgate check: no findings in 3 updates" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["torch.optim.SGD", "fused", "gradgate.torch.optim.SGD"])
def test_the_log_has_unscaled_norms_from_before_the_clip(check, tmp_path, kind):
    clip = "scaler.unscale_(optimizer); torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)"
    make = {"fused": "torch.optim.SGD(model.parameters(), 0.5, fused=True)"}
    make["torch.optim.SGD"] = "torch.optim.SGD(model.parameters(), 0.5)"
    program = f"""
        import gradgate.torch
        optimizer = {make.get(kind, f"{kind}(model.parameters(), 0.5, clip=2.0)")}
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for size in (0.0, float("inf"), 2.0):
            torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
            for _ in range(2):
                scaler.scale(model(torch.tensor([size, size, 0])).mean() / 2).backward()
            {clip if kind in make else ""}
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    assert check(program, "--log", "run.jsonl", "train.py") == 0
    first, skipped, clipped = gradgate.read_log("run.jsonl")
    assert (first["norm"], first["loss"], first["lr"], first["loss_scale"]) == (1, 1, 0.5, 8)
    assert (first["clipped"], first["tensor_norms"]) == (False, {"weight": 0, "bias": 1})
    assert (skipped["skipped"], skipped["reason"]) == (True, "nonfinite")
    assert (clipped["step"], clipped["clipped"], clipped["loss"]) == (2, True, 5)
    assert (clipped["norm"], clipped["norm_after"]) == pytest.approx((3, 2))
    assert main(["report", "run.jsonl", "-o", "page.html"]) == 0
    assert (tmp_path / "page.html").stat().st_size


def test_the_log_has_one_record_for_optimizers_that_take_turns(check):
    program = """
        other = torch.nn.Linear(3, 1)
        second = torch.optim.SGD(other.parameters())
        for _ in range(3):
            for part, each in ((model, optimizer), (other, second)):
                each.zero_grad(), part(torch.ones(3)).mean().backward(), each.step()
    """
    assert check(program, "--log", "run.jsonl", "train.py") == 0
    steps = gradgate.read_log("run.jsonl")
    assert [step["norm"] for step in steps] == pytest.approx([8**0.5] * 3)
    assert list(steps[0]["tensor_norms"]) == ["weight", "bias", "weight (2)", "bias (2)"]


def test_each_fold_keeps_its_own_updates_and_records(check, capsys):
    program = """
        for model in [torch.nn.Linear(3, 1) for _ in range(3)]:
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(4):
                optimizer.zero_grad(), model(torch.ones(3)).mean().backward(), optimizer.step()
    """
    assert check(program, "--log", "run.jsonl", "train.py") == 0
    assert "no findings in 12 updates" in capsys.readouterr().out
    assert [step["norm"] for step in gradgate.read_log("run.jsonl")] == pytest.approx([2] * 12)


def command(*words, cwd, **environment):
    options = {"capture_output": True, "text": True, "timeout": 200, "cwd": cwd}
    return subprocess.run(
        [sys.executable, *map(str, words)], env=os.environ | environment, **options
    )


@pytest.mark.slow
def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/sibling.py").write_text("")
    program = """
        import os, sys
        print("torch" in sys.modules)  # it reads variables that a script may set first
        import gradgate.torch, pickle, sibling
        class Config: ...
        pickle.dumps(Config())
        print(__name__, __file__, __spec__, __package__, sys.argv, sys.path[0], os.getcwd())
    """
    (tmp_path / "code/train.py").write_text(textwrap.dedent(program) + START + STALE)
    words = ["code/train.py", "--json", "x", "a b"]
    plain = command(*words, cwd=tmp_path)
    checked = command("-m", "gradgate", "check", *words, cwd=tmp_path)
    assert (plain.returncode, checked.returncode, checked.stderr) == (0, 1, plain.stderr)
    assert checked.stdout.startswith(plain.stdout)


@pytest.mark.slow
def test_under_torchrun_one_rank_prints_and_writes(tmp_path):
    program = """
        torch.distributed.init_process_group("gloo")
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(6):
            model(torch.ones(3) + torch.distributed.get_rank()).mean().backward()
            optimizer.step(), optimizer.zero_grad()
        torch.distributed.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(START + textwrap.dedent(program))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", port, "-m"]
    words = ["gradgate", "check", "--json", "out.json", "--log", "run.jsonl", "train.py"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = command(*launcher, "--", *words, cwd=tmp_path, GLOO_SOCKET_IFNAME=loopback)
    assert done.returncode == 1
    assert done.stdout.count("gradgate check: 1 finding in 6 updates") == 1, done.stderr
    (finding,) = json.loads((tmp_path / "out.json").read_text())
    assert "Ranks 0 and 1 had different weights after 1 update" in finding["message"]
    assert len(gradgate.read_log(tmp_path / "run.jsonl")) == 6


@pytest.mark.slow
def test_the_example_gives_what_the_guide_shows(check, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(["check", "examples/hand_written_loop.py"]) == 1
    headings = r"^examples/hand_written_loop\.py:\d+: .*"
    found = re.findall(headings, capsys.readouterr().out, re.MULTILINE)
    assert len(found) == 3
    assert re.findall(headings, (ROOT / "docs/check.md").read_text(), re.MULTILINE) == found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the hosts' advice on workers, devices and the like
@pytest.mark.parametrize("name", ["accelerate_loop", "lightning_trainer", "transformers_trainer"])
def test_our_own_examples_get_no_finding(check, capsys, name):
    assert main(["check", str(ROOT / "examples" / f"{name}.py")]) == 0
    assert "checker failed" not in capsys.readouterr().out
