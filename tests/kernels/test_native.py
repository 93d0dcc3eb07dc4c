"""Threads, fork, and the choice of kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.programs import run_python

from gradgate._kernels.choice import choice
from gradgate._kernels.native import NativeKernels
from gradgate.numpy import Clipper


def gradients():
    random = np.random.default_rng(0)
    return [random.standard_normal(n, np.float32) for n in (3_000_001, 5, 70_000, 1_000_000)]


def test_any_number_of_threads_gives_the_same_bits(monkeypatch, path):
    results = set()
    for threads in (1, 2, 3, 8):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        own = gradients()
        results.add((Clipper(1.0)(own).norm, b"".join(g.tobytes() for g in own)))
    assert len(results) == 1


def test_calls_from_several_python_threads():
    with ThreadPoolExecutor(4) as pool:
        norms = set(pool.map(lambda _: Clipper(1.0)(gradients()).norm, range(8)))
    assert norms == {Clipper(1.0)(gradients()).norm}


def test_dense_arrays_in_any_order_are_taken_and_others_are_not():
    base = np.ones((4, 5, 6))
    arrays = [base, base.transpose(1, 2, 0), base[:, :2], base[::-1], base.astype(int), None]
    assert NativeKernels(arrays, (np.ndarray,)).table.rejected == [2, 3, 4]


def test_vectors_of_the_wrong_length_or_dtype_are_refused():
    table = NativeKernels([np.ones(3)], (np.ndarray,)).table
    with pytest.raises(ValueError, match="wrong length"):
        table.scale(np.ones(2))
    with pytest.raises(TypeError):
        table.measure(2, np.empty(1, np.float32), np.empty(1))


@pytest.mark.parametrize("variable", ["GRADGATE_KERNELS", "GRADGATE_ISA"])
def test_an_unknown_path_is_an_error(monkeypatch, variable):
    monkeypatch.delenv("GRADGATE_KERNELS", raising=False)
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(ValueError, match=f"{variable} must be"):
        choice()


def test_without_the_extension_the_portable_path_serves_unless_native_is_forced():
    program = """
        import sys; sys.modules["gradgate._kernels._native"] = None
        import numpy, gradgate.numpy, gradgate._cli
        print(gradgate.numpy.Clipper(1.0)(numpy.array([3.0, 4.0])).norm)
        gradgate._cli.main(["info"])
    """
    output = run_python(program, GRADGATE_KERNELS="")
    assert output.startswith("5.0")
    assert "portable (the native kernels did not load" in output
    with pytest.raises(AssertionError, match="GRADGATE_KERNELS=native, but"):
        run_python(program, GRADGATE_KERNELS="native")


def test_info():
    environment = {**os.environ, "GRADGATE_KERNELS": "native", "GRADGATE_ISA": "baseline"}
    command = [sys.executable, "-m", "gradgate", "info"]
    output = subprocess.check_output(
        command, env={**environment, "OMP_NUM_THREADS": "3"}, text=True
    )
    rows = {line[:18].strip(): line[19:] for line in output.splitlines()}
    assert rows["numpy"] == np.__version__
    assert rows["kernels"] == "native (GRADGATE_KERNELS=native)"
    assert rows["instruction set"] == "baseline"
    assert rows["threads"].startswith("3 ")


def test_importing_loads_no_framework():
    loaded = run_python("import sys, gradgate, gradgate.numpy; print(*sys.modules)").split()
    assert not {"torch", "jax", "paddle", "mxnet", "megengine", "plotly"} & set(loaded)


def test_a_missing_framework_is_answered_with_its_extra():
    with pytest.raises(AssertionError, match=r"with its \[torch\] extra"):
        run_python("import sys; sys.modules['torch'] = None; import gradgate.torch")
