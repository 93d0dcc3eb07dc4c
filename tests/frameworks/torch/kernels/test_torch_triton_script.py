"""benchmarks/gpu.py, as far as it goes without a GPU."""

import os
import site
import subprocess
import sys

import pytest
from support.programs import ROOT, run

SCRIPT = ROOT / "benchmarks" / "gpu.py"


def test_without_a_gpu_it_says_so_and_fails():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "No GPU" in done.stderr


@pytest.mark.slow
def test_a_rehearsal_goes_through_every_part():
    # With -S, the installed gradgate is out of sight, as in a bare checkout.
    packages = os.pathsep.join(site.getsitepackages())
    output = run(sys.executable, "-S", SCRIPT, "--rehearse", PYTHONPATH=packages)
    assert "A rehearsal on the CPU" in output
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| ")]
    assert [row[-1] for row in rows[1:5]] == ["passed |"] * 4
    assert [" ms, " in row[2] for row in rows[5:]] == [True] * 6
