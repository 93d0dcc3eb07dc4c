"""Small samples of large tensors, for the checks that are too dear to make on all of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.memory import PLAIN, is_dense

SAMPLE_EVERY = 64
"""Windows from one sample to the next, starting with a gate's first."""


def spread_view(tensor: torch.Tensor, elements: int) -> torch.Tensor | None:
    """A view of at most so many of this rank's elements, evenly spaced, if it has plain ones."""
    tensor = local(tensor.detach())
    if type(tensor) not in PLAIN or tensor.layout != torch.strided or not is_dense(tensor):
        return None
    if not (count := min(elements, tensor.numel())):
        return None
    # With an even step, the sample might lie in a few columns of a matrix.
    step = (tensor.numel() // count - 1) | 1 if tensor.numel() >= 2 * count else 1
    return tensor.as_strided((count,), (step,))


def sample(tensors: Sequence[torch.Tensor], elements: int) -> torch.Tensor | None:
    """A copy of some elements of each tensor that is on the first one's device."""
    views = [view for tensor in tensors if (view := spread_view(tensor, elements)) is not None]
    return torch.cat([view for view in views if view.device == views[0].device]) if views else None


def is_sampled(window: int) -> bool:
    """True for windows 0, 1, 2, 4, 8 and so on, and from ``SAMPLE_EVERY`` on for its multiples."""
    return window % SAMPLE_EVERY == 0 or window & (window - 1) == 0
