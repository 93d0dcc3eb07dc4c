"""The private names of PyTorch that the checker reads."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code


def version(tensor: torch.Tensor) -> int:
    """The count of writes in place. Those through ``.data`` are not counted."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def never_compile(*functions: Any) -> None:
    """The compiler passes over their frames, and treats what they call as it would have."""
    for function in functions:
        skip_code(function.__code__)


def compiles_backward() -> bool:
    """Whether compiled autograd is on, which would trace any hook on a node."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)


def has_native_holder(tensor: torch.Tensor) -> bool:
    """Whether something in C++ refers to it, as a scripted module does."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]
