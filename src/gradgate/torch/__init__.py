"""gradgate for PyTorch."""

from importlib import import_module
from types import ModuleType

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("torch"):
    from torch.serialization import add_safe_globals as _add_safe_globals

    from gradgate.torch._check import check
    from gradgate.torch._clipper import Clipper
    from gradgate.torch._diagnosis.explain import explain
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
    "check",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "explain",
    "get_total_norm",
]

_pickles.publish(__name__, but=Gate)
# weights_only=True allows a class by its present name. These hold nothing but numbers and text.
_add_safe_globals(list(_pickles.old_names()))


def __getattr__(name: str) -> ModuleType:
    """``gradgate.torch.optim`` is loaded on first use, as it brings in PyTorch's compiler."""
    if name == "optim":
        return import_module(f"{__name__}.optim")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
