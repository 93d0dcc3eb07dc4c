import ctypes

import megengine as mge
import numpy as np
import pytest
from megengine.core._imperative_rt import bfloat16

from gradgate.megengine import Clipper
from support import paths
from support.hosts import Host


def keep_subnormals():
    """MegEngine makes the processor flush subnormal numbers, for NumPy and MXNet too. This is
    glibc's fesetenv(FE_DFL_ENV), which undoes it. test_megengine.py tests a flushing process too.
    """
    ctypes.CDLL("libm.so.6").fesetenv(ctypes.c_void_p(-1))


keep_subnormals()


def force(path, monkeypatch):
    paths.force(path, monkeypatch)
    if path == "like-gpu":
        monkeypatch.setattr("gradgate.megengine._kernels.CPU_TYPES", set())


def tensor(values, dtype="float32", device=None):
    made = mge.Tensor(
        np.asarray(values, "float16" if dtype == "float16" else "float32"), None, device
    )
    return made.astype(bfloat16) if dtype == "bfloat16" else made


def parameter(gradient):
    """A parameter of ones with this very gradient."""
    gradient = gradient if isinstance(gradient, mge.Tensor) else tensor(gradient)
    made = mge.Parameter(np.ones(gradient.shape, "float32"), device=gradient.device)
    made.grad = gradient
    return made


def to_numpy(tensor):
    return np.array(tensor.astype("float32").numpy(), np.float64)


class MegEngineHost(Host):
    name = "megengine"
    Clipper = Clipper
    dtypes = ("float16", "bfloat16", "float32")
    # "like-gpu" is the way of other devices and of traces, run on CPU tensors.
    paths = (paths.available(paths.COMMON)[0], "portable", "like-gpu")

    def dtypes_on(self, path):
        # The factor is a float32 there, which MegEngine's CPU threads flush to 0 below 2^-126. One
        # bfloat16 case needs less than that; test_megengine.py pins this limit.
        return ("float16", "float32") if path == "like-gpu" else self.dtypes

    def run(self, clipper, parameters):
        with pytest.MonkeyPatch.context() as monkeypatch:
            force(self.path, monkeypatch)
            return clipper(parameters)

    def parameter(self, gradient, dtype, weight):
        made = mge.Parameter(tensor(weight, dtype))
        made.grad = None if gradient is None else tensor(gradient, dtype)
        return made

    def gradient(self, parameter):
        return to_numpy(parameter.grad)


HOST = MegEngineHost()
