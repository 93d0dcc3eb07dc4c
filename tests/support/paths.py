"""The kernel paths, and how a test forces each."""

import os

# Where PyTorch's host puts its tensors. benchmarks/gpu.py sets it to "cuda".
DEVICE = os.environ.get("GRADGATE_TEST_DEVICE", "cpu")
# That script runs in a bare checkout: nothing is built, and PyTorch is the only framework.
BARE = "GRADGATE_TEST_DEVICE" in os.environ

# Triton reads this as it is imported, which PyTorch's compiler may do at any time.
os.environ["TRITON_INTERPRET"] = "1" if DEVICE == "cpu" else "0"

COMMON = ("avx2", "baseline", "portable")
# The branches of the portable path that accelerators take, run on CPU tensors.
TORCH = (*COMMON, "like-cuda", "no-float64")
ON_A_GPU = ("portable", "triton")


def available(paths):
    if BARE:
        return [path for path in paths if path in ON_A_GPU]
    from gradgate._kernels._native import instruction_sets

    return [path for path in paths if path != "avx2" or path in instruction_sets()]


def force(path, monkeypatch):
    native = path in ("avx2", "baseline")
    kernels = "native" if native else "triton" if path == "triton" else "portable"
    monkeypatch.setenv("GRADGATE_KERNELS", kernels)
    monkeypatch.setenv("GRADGATE_ISA", path if native else "")
    if path == "never-waiting":
        monkeypatch.setattr("gradgate.torch.Clipper._waits_first", lambda *_: False)
    if path == "fused":
        from support import fused

        fused.force(monkeypatch)
    if path in ("like-cuda", "never-waiting", "fused"):
        monkeypatch.setattr("gradgate.torch._kernels.portable.CONVERTS_ON_LOAD", {"cpu"})
    if path == "no-float64":
        monkeypatch.setattr("gradgate.torch._kernels.arrays.HAS_FLOAT64", set())
