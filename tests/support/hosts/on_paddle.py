import warnings
from unittest.mock import patch

import numpy as np

from support import paths
from support.hosts import Host

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Paddle warns on import, of a missing ccache for one
    import paddle

from gradgate.paddle import Clipper, _arrays


def tensor(values, dtype="float32"):
    values = np.asarray(values, np.complex128 if "complex" in dtype else np.float64)
    return paddle.to_tensor(values).astype(dtype)


def parameter(gradient, dtype="float32", weight=None):
    weight = np.ones(np.shape(gradient)) if weight is None else weight
    made = paddle.nn.Parameter(tensor(weight, dtype))
    if gradient is not None:
        made.grad = tensor(gradient, dtype)
    return made


def to_numpy(tensor):
    return tensor.astype("complex128" if tensor.is_complex() else "float64").numpy()


class PaddleHost(Host):
    name = "paddle"
    Clipper = Clipper
    dtypes = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
    paths = (*paths.COMMON, "no-float64")
    matrix_output_axis = 1

    def dtypes_on(self, path):
        return ("float16", "float32") if path == "no-float64" else self.dtypes

    def parameter(self, gradient, dtype, weight):
        return parameter(gradient, dtype, weight)

    def gradient(self, parameter):
        return to_numpy(parameter.grad)

    def run(self, clipper, parameters):
        kinds = set() if self.path == "no-float64" else _arrays.HAS_FLOAT64
        with patch.object(_arrays, "HAS_FLOAT64", kinds):
            return clipper(parameters)


HOST = PaddleHost()
