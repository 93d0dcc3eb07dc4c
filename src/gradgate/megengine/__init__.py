"""gradgate for MegEngine."""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("megengine"):
    from gradgate.megengine import _private
    from gradgate.megengine._clip import Clipper, clip_grad_norm, clip_grad_value

__all__ = ["Clipper", "clip_grad_norm", "clip_grad_value"]

_private.check()
_pickles.publish(__name__)
