"""Every part of benchmarks/gpu.py, rehearsed on the CPU."""

import os
import site
import sys

from support.programs import ROOT, run

SCRIPT = ROOT / "benchmarks" / "gpu.py"


def test_a_rehearsal_goes_through_every_part():
    # With -S, the installed gradgate is out of sight, as in a bare checkout.
    packages = os.pathsep.join(site.getsitepackages())
    output = run(sys.executable, "-S", SCRIPT, "--rehearse", PYTHONPATH=packages)
    assert "A rehearsal on the CPU" in output
    rows = [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    assert {row[-1] for row in rows} <= {"passed", "met", "missed", "skipped"}
    for word in ("Native", "Gate.step", "bfloat16", "scaler", "DDP", "FSDP2", "Clip", "Tests"):
        assert any(word in row[0] for row in rows), word
    for word in ("make_graphed", "reduce-overhead", "set_device", "leaves", "memory", "explain"):
        assert any(word in row[0] and row[-1] == "passed" for row in rows), word
    later = ("`rounding", "`recover", "FSDP2, uneven")
    assert [row[-1] for row in rows if row[0].startswith(later)] == ["passed"] * 4
    assert all(" ms, " in row[2] for row in rows if row[-1] in ("met", "missed"))
    assert "are the faster path" in output
