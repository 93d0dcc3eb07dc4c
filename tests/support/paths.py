"""The kernel paths, and how a test forces each."""

from gradgate._kernels._native import instruction_sets

COMMON = ("avx2", "baseline", "portable")
# The branches of the portable path that accelerators take, run on CPU tensors.
TORCH = (*COMMON, "like-cuda", "no-float64")


def available(paths):
    return [path for path in paths if path != "avx2" or path in instruction_sets()]


def force(path, monkeypatch):
    native = path in ("avx2", "baseline")
    monkeypatch.setenv("GRADGATE_KERNELS", "native" if native else "portable")
    monkeypatch.setenv("GRADGATE_ISA", path if native else "")
    if path == "like-cuda":
        monkeypatch.setattr("gradgate.torch._portable.CONVERTS_ON_LOAD", {"cpu"})
    if path == "no-float64":
        monkeypatch.setattr("gradgate.torch._space.HAS_FLOAT64", set())
