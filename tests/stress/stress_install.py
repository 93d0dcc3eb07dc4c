"""Each way of installing, into a fresh environment outside the checkout."""

import shutil
import sys

import pytest
from support.programs import ROOT, run

CLIP = """
import numpy, gradgate.numpy
gradient = numpy.array([3e20, 4e20], "float32")
gradgate.numpy.Clipper(1.0)(gradient)
assert numpy.allclose(gradient, [0.6, 0.8])
"""


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


def environment(version, folder):
    python = run(ROOT / "scripts/find-python", version).strip()
    assert python, f"this test needs Python {version}"
    run(python, "-m", "venv", folder / "env")
    return folder / "env/bin"


def assert_works(programs, folder, path):
    assert f"kernels            {path}" in run(programs / "gradgate", "info", cwd=folder)
    run(programs / "python", "-c", CLIP, cwd=folder)


@pytest.mark.parametrize("version", ["3.10", "3.13"])
@pytest.mark.parametrize("source", ["sdist", "wheel", "git"])
def test_install(sdist, tmp_path, version, source):
    programs, target = environment(version, tmp_path), sdist
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", tmp_path, sdist)
        target = next(tmp_path.glob("*.whl"))
    elif source == "git":
        target = f"git+{ROOT.as_uri()}"
    run(programs / "pip", "install", "--no-cache-dir", target)
    assert_works(programs, tmp_path, "native")


@pytest.mark.timeout(1800)
def test_the_demo_runs_with_the_extras(sdist, tmp_path):
    version = "{}.{}".format(*sys.version_info)  # one for which pip has already fetched PyTorch
    programs, pinned = environment(version, tmp_path), ROOT / "requirements/demo.txt"
    run(programs / "pip", "install", f"{sdist}[torch,report]", "-c", pinned, timeout=1500)
    run(programs / "python", ROOT / "examples/demo.py", cwd=tmp_path)
    assert list(tmp_path.glob("**/report.html"))


def test_install_with_no_compiler(sdist, tmp_path):
    programs, nothing = environment("3.13", tmp_path), shutil.which("false")
    run(programs / "pip", "install", "--no-cache-dir", sdist, CC=nothing, CXX=nothing)
    assert_works(programs, tmp_path, "portable")
