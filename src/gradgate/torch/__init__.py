"""gradgate for PyTorch."""

from gradgate._errors import needs_extra

with needs_extra("torch"):
    from gradgate.torch._clipper import Clipper
    from gradgate.torch._dropins import (
        clip_grad_norm_,
        clip_grad_value_,
        clip_grads_with_norm_,
        get_total_norm,
    )
    from gradgate.torch._gate.gate import Gate

__all__ = [
    "Clipper",
    "Gate",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
]
