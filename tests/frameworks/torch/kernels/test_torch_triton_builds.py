"""The kernels as they are built for GPUs, which takes none."""

import json
import sys

import pytest
from support.programs import ROOT, run

pytestmark = pytest.mark.slow

BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}


def wide_accesses(build):
    """How many 16-byte loads and stores a thread needs, if no column is moved by narrower ones."""
    if build["kernel"] == "step":
        columns = 2 + int(build["MOMENTS"]) + (build["KAHAN"] == "True")
        loaded, stored = columns, columns - 1 if build["writes"] else 0
    else:
        loaded, stored = 1, int(build["kernel"] != "reduce_chunks")
    each = int(build["BLOCK"]) * BYTES[build["DTYPE"]] / build["threads"] / 16
    return loaded * each, stored * each


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_builds_with_wide_accesses_and_no_spills(target):
    command = sys.executable, "-m", "support.triton_builds", target
    output = run(*command, cwd=ROOT / "tests", GRADGATE_KERNELS="triton", TRITON_INTERPRET="0")
    result = json.loads(output)
    assert {build["kernel"] for build in result["builds"]} == set(result["kernels"])
    assert result["rebuilt"] == 0, "the number or the sizes of the tensors must not matter"
    for build in result["builds"]:
        assert build["spills"] == [0, 0], build
        assert build["atomics"] == 0, build
        if build["kernel"] != "step":
            assert build["flushes"] == [], build
        if "DTYPE" in build:
            assert (build["wide_loads"], build["wide_stores"]) == wide_accesses(build), build
