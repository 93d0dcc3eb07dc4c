"""The native code under sanitizers, and on Arm. Needs GCC, g++-aarch64-linux-gnu and qemu-user."""

import sys
import sysconfig
from pathlib import Path

import nanobind
import pytest
from support.programs import ROOT, run, run_python

# Load the instrumented build in the installed one's place, and run some of the usual tests on it.
UNDER_SANITIZER = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("gradgate._kernels._native", {library!r})
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
import pytest
sys.exit(pytest.main(["-q", "-x", "-s", "-p", "no:cacheprovider", *{arguments!r}]))
"""


def under(sanitizers, runtime, folder, *arguments):
    flags = f"-DCMAKE_CXX_FLAGS=-fsanitize={sanitizers} -fno-sanitize-recover=all"
    places = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    run("cmake", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=RelWithDebInfo", flags, *places)
    run("cmake", "--build", folder, "-j", 2, timeout=900)
    program = UNDER_SANITIZER.format(library=str(next(folder.glob("*.so"))), arguments=arguments)
    preload = [run("g++", f"-print-file-name={name}").strip() for name in (runtime, "libstdc++.so")]
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    return run_python(program, cwd=ROOT, timeout=900, LD_PRELOAD=" ".join(preload), **options)


@pytest.mark.timeout(1800)
def test_addresses_and_undefined_behaviour(tmp_path):
    files = ["tests/stress/random_memory.py", "tests/core/test_numpy.py"]
    assert " passed" in under(
        "address,undefined", "libasan.so", tmp_path, *files, "-k", "not portable"
    )


@pytest.mark.timeout(1800)
def test_threads(tmp_path):
    assert " passed" in under(
        "thread", "libtsan.so", tmp_path, "tests/kernels/test_native.py", "-k", "threads"
    )


def test_arm(tmp_path):
    compiler = ["aarch64-linux-gnu-g++", "-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror"]
    compiler += ["-DGRADGATE_ISA=baseline", f"-I{ROOT / 'csrc'}"]
    sources = sorted((ROOT / "csrc").glob("*.cpp"))
    bindings = [path for path in sources if path.stem.startswith(("module", "describe"))]
    headers = ["-isystem", sysconfig.get_path("include"), "-isystem", nanobind.include_dir()]
    run(*compiler, *headers, "-fsyntax-only", *bindings)
    rest = [path for path in sources if path not in bindings]
    check = Path(__file__).with_name("arm_check.cpp")
    run(*compiler, "-static", "-pthread", *rest, check, "-o", tmp_path / "check", timeout=600)
    assert run("qemu-aarch64", tmp_path / "check").split() == ["1000", "500", "250"] * 4
