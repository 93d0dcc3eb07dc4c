"""The private names of PyTorch that the watcher reads."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

NEXT_BATCH, NEXT_INDICES = _BaseDataLoaderIter.__next__, _BaseDataLoaderIter._next_index
"""The methods that all iterators of a ``DataLoader`` share."""


def version(tensor: torch.Tensor) -> int:
    """The count of writes in place. Those through ``.data`` are not counted."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def never_compile(*functions: Any) -> None:
    """The compiler passes over their frames, and treats what they call as it would have."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def compiles_backward() -> bool:
    """Whether compiled autograd is on, which would trace any hook on a node."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)


def sources_of(iterator: Any) -> tuple[Any, Any, Any]:
    """The dataset of a loader's iterator, its sampler, and this epoch's iterator over that."""
    return iterator._dataset, iterator._index_sampler, iterator._sampler_iter


def traceback_of(node: Any) -> list[str]:
    """The formatted frames that made a node under anomaly mode, outermost first."""
    return list(node.metadata.get("traceback_", ()))


def has_native_holder(tensor: torch.Tensor) -> bool:
    """Whether something in C++ refers to it, as a scripted module does."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]
