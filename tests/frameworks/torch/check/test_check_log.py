"""The log that `gradgate check --log` writes."""

import textwrap

import pytest
import torch

import gradgate.torch
from gradgate._cli import main
from gradgate.torch._check.log import StepLog
from gradgate.torch._check.session import Block


@pytest.fixture
def logged(tmp_path, monkeypatch):
    """Runs a right program with a log, and gives its findings."""
    monkeypatch.chdir(tmp_path)

    def run(program):
        model = torch.nn.Linear(3, 1)
        names = {"torch": torch, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
        with gradgate.Log("run.jsonl") as log, Block(lambda: StepLog(log)) as findings:
            exec(textwrap.dedent(program), names)
        assert findings == []
        assert "failed" not in str(findings)
        return findings

    return run


@pytest.mark.parametrize("kind", ["torch.optim.SGD", "fused", "gradgate.torch.optim.SGD"])
def test_the_log_has_unscaled_norms_from_before_the_clip(logged, tmp_path, kind):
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
    logged(program)
    first, skipped, clipped = gradgate.read_log("run.jsonl")
    assert (first["norm"], first["loss"], first["lr"], first["loss_scale"]) == (1, 1, 0.5, 8)
    assert (first["clipped"], first["tensor_norms"]) == (False, {"weight": 0, "bias": 1})
    assert (skipped["skipped"], skipped["reason"]) == (True, "nonfinite")
    assert (clipped["step"], clipped["clipped"], clipped["loss"]) == (2, True, 5)
    assert (clipped["norm"], clipped["norm_after"]) == pytest.approx((3, 2))
    assert main(["report", "run.jsonl", "-o", "page.html"]) == 0
    assert (tmp_path / "page.html").stat().st_size


def test_the_log_has_one_record_for_optimizers_that_take_turns(logged):
    program = """
        other = torch.nn.Linear(3, 1)
        second = torch.optim.SGD(other.parameters())
        for _ in range(3):
            for part, each in ((model, optimizer), (other, second)):
                each.zero_grad(), part(torch.ones(3)).mean().backward(), each.step()
    """
    logged(program)
    steps = gradgate.read_log("run.jsonl")
    assert [step["norm"] for step in steps] == pytest.approx([8**0.5] * 3)
    assert list(steps[0]["tensor_norms"]) == ["weight", "bias", "weight (2)", "bias (2)"]


def test_each_fold_keeps_its_own_updates_and_records(logged):
    program = """
        for model in [torch.nn.Linear(3, 1) for _ in range(3)]:
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(4):
                optimizer.zero_grad(), model(torch.ones(3)).mean().backward(), optimizer.step()
    """
    assert logged(program).updates == 12
    assert [step["norm"] for step in gradgate.read_log("run.jsonl")] == pytest.approx([2] * 12)


def test_the_log_of_a_gate_has_its_own_numbers(logged):
    program = """
        import gradgate.torch
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
        with gradgate.torch.Gate(model, optimizer, clip=2.0, accumulate=2) as gate:
            for size in (1.0, 3.0, float("nan"), 1.0):
                gate.backward(model(torch.tensor([size, size, 0])).mean())
                gate.step()
    """
    logged(program)
    first, skipped = gradgate.read_log("run.jsonl")
    assert (first["norm"], first["norm_after"], first["loss"]) == pytest.approx((3, 2, 5))
    assert (skipped["skipped"], skipped["reason"]) == (True, "nonfinite")
