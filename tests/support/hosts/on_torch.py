import torch

from gradgate.torch import Clipper
from support import paths
from support.hosts import Host


def parameter(gradient, dtype=None):
    """A parameter of ones with this very gradient, in whatever layout it has."""
    gradient = torch.as_tensor(gradient, dtype=dtype)
    made = torch.nn.Parameter(
        torch.ones(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    )
    made.grad = gradient
    return made


def to_numpy(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to(wide, copy=True).to_dense().numpy(force=True)


class TorchHost(Host):
    name = "torch"
    Clipper = Clipper
    dtypes = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
    # A Clipper that may raise runs the rules in NumPy. "never-waiting" keeps them on the device.
    paths = (*paths.TORCH, "never-waiting", "triton")

    def dtypes_on(self, path):
        if path == "triton":
            return ["float16", "bfloat16", "float32"]  # the others would take another path
        doubles = ("float64", "complex128") if path == "no-float64" else ()
        return [dtype for dtype in self.dtypes if dtype not in doubles]

    def parameter(self, gradient, dtype, weight):
        made = torch.nn.Parameter(torch.tensor(weight).to(paths.DEVICE, getattr(torch, dtype)))
        made.grad = None if gradient is None else torch.tensor(gradient).to(made)
        return made

    def gradient(self, parameter):
        return to_numpy(parameter.grad)


HOST = TorchHost()
