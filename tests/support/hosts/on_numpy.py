from types import SimpleNamespace

from gradgate.numpy import Clipper
from support.hosts import Host


class NumpyHost(Host):
    name = "numpy"
    Clipper = Clipper
    dtypes = ("float16", "float32", "float64", "complex64", "complex128")

    def parameter(self, gradient, dtype, weight):
        gradient = None if gradient is None else gradient.astype(dtype)
        return SimpleNamespace(gradient=gradient, weight=weight.astype(dtype))

    def gradient(self, parameter):
        return parameter.gradient

    def run(self, clipper, parameters):
        keyed = parameters if isinstance(parameters, dict) else dict(enumerate(parameters))
        gradients = {key: parameter.gradient for key, parameter in keyed.items()}
        return clipper(gradients, params={key: p.weight for key, p in keyed.items()})


HOST = NumpyHost()
