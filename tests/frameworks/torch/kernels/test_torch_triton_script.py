"""benchmarks/gpu.py, as far as it goes without a GPU."""

import importlib
import os
import subprocess
import sys

import pytest
from support.programs import ROOT

SCRIPT = ROOT / "benchmarks" / "gpu.py"


def test_without_a_gpu_it_says_so_and_fails():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "No GPU" in done.stderr


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(str(SCRIPT.parent))
    return importlib.import_module("gpu")


def test_the_parts_fit_in_eight_minutes(gpu):
    assert sum(part.seconds for part in gpu.PARTS) <= 8 * 60 - 15


def test_it_goes_on_past_a_part_that_fails_or_hangs(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "GRACE_SECONDS", 0.5)

    def part(program, seconds):
        def work(name, device, folder, left):
            return [[name, gpu.python(["-c", program], device, left)]]

        return gpu.Part(program, seconds, work)

    parts = [part("while True: pass", 1), part("raise SystemExit(3)", 60), part("pass", 60)]
    problems = [problem for _, problem in gpu.run_all(parts, "cpu")]
    assert problems == ["ran out of time", "exit status 3", None]


def test_it_says_which_path_is_the_faster(gpu):
    def said(*pairs):
        lines = [[a, f"{a} ms, 1×", f"{b} ms, 1×", "", "", "met"] for a, b in pairs]
        return gpu.faster_path([*lines, gpu.failure("Steps", "ran out of time")])

    assert "Triton's kernels are the faster path**: 3.0×" in said(("18,000", "1,000"), ("1", "2"))
    assert "PyTorch's operators are the faster path**: 3.0×" in said(("1", "3"))
    assert "neither" in said()


def test_a_skipped_test_is_counted_and_is_no_failure(gpu, tmp_path):
    cases = [("a", ""), ("b", "<skipped/>"), ("c[triton]", "")]
    listed = "".join(f'<testcase classname="t" name="{n}">{tag}</testcase>' for n, tag in cases)
    (results := tmp_path / "results.xml").write_text(f"<testsuite>{listed}</testsuite>")
    line = gpu.summary("Tests", results, None)
    assert (line[1], line[2], line[-1]) == ("1 passed, 1 skipped", "1 passed", "passed")
