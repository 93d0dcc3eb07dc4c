"""gradgate for MXNet's Gluon."""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("mxnet"):
    from gradgate.mxnet._clip import Clipper, clip_grad_global_norm, grad_global_norm

__all__ = ["Clipper", "clip_grad_global_norm", "grad_global_norm"]

_pickles.publish(__name__)
