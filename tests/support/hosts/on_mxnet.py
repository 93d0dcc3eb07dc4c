import warnings

import numpy as np

from support import paths
from support.hosts import Host

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # MXNet's own, on being imported
    import mxnet as mx

from gradgate.mxnet import Clipper

CONTEXTS = (mx.cpu(0), mx.cpu(1))


def parameter(gradient, dtype="float32", weight=None, contexts=CONTEXTS):
    """A parameter with this gradient on each context. One of None makes its grad_req "null"."""
    weight = np.ones(np.shape(gradient)) if weight is None else np.asarray(weight)
    shape = weight.shape if weight.size else (1,)
    with mx.util.np_shape(True):  # for the shapes () and (0,)
        made = mx.gluon.Parameter("weight", "null" if gradient is None else "write", shape, dtype)
        made.initialize(mx.init.Zero(), list(contexts), mx.init.Zero())
        for arrays, values in [(made.list_data, weight), (made.list_grad, gradient)]:
            for index, array in enumerate([] if values is None else arrays()):
                new = mx.np.array(np.asarray(values, dtype), dtype, array.context).as_nd_ndarray()
                if new.size:
                    new.copyto(array)
                else:
                    arrays()[index] = new  # Gluon reads a 0 in a shape as "not known yet"
    return made


def gradient(parameter):
    """A parameter's gradient, which must be the same on all of its contexts."""
    with mx.util.np_shape(True):
        first, *others = (array.asnumpy() for array in parameter.list_grad())
    for other in others:
        assert other.tobytes() == first.tobytes()
    return first


class MXNetHost(Host):
    """Each parameter is on two contexts, as after an all-reduce."""

    name = "mxnet"
    Clipper = Clipper
    paths = (paths.available(paths.COMMON)[0], "portable")

    def parameter(self, gradient, dtype, weight):
        return parameter(gradient, dtype, weight)

    def gradient(self, parameter):
        return gradient(parameter)


HOST = MXNetHost()
