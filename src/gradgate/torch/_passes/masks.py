"""Counts that only the values of a loss's mask show, found without waiting for a device.

Beside ``sum / count`` there are two ways to write a masked mean: to divide a mean by the mask's
mean, and to divide the mask itself first.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes import nodes
from gradgate.torch._private import without_dispatch_modes

_KEEP_THE_MASK = nodes.RESHAPES | {"Neg", "Where", "IndexPut", "MaskedFill", "NanToNum"}
_TOLERANCE = 2e-5
"""It allows for an epsilon that is added to the count."""


def count_if_divided_by_mean(reduction: Any, divisor: float | torch.Tensor) -> torch.Tensor | None:
    """For ``terms.mean() / mask.mean()``. With another divisor it is the elements."""
    elements = math.prod(nodes.input_shape(reduction))
    with without_dispatch_modes():
        if (mask := _mask_of(_below(reduction))) is None:
            return None
        count = mask.sum(dtype=backend_on(mask.device).dtype) * (elements // mask.numel())
        # The divisor may have been rounded to 16 bits, or have had an epsilon added.
        is_mean = (count / elements - divisor).abs() <= divisor / 100 + _TOLERANCE
        return count.where(is_mean, elements)


def count_if_folded(reduction: Any, otherwise: float) -> torch.Tensor | None:
    """For a mask that was divided by its mean, or by its sum. Any other leaves the count alone."""
    if (mask := _factor_of(_below(reduction))) is None or not mask.is_floating_point():
        return None
    elements, dtype = math.prod(nodes.input_shape(reduction)), backend_on(mask.device).dtype
    divisor, repeats = elements if nodes.kind(reduction) == "Mean" else 1, elements // mask.numel()
    tolerance = max(_TOLERANCE, 2 * torch.finfo(mask.dtype).eps)
    with without_dispatch_modes():
        count = mask.count_nonzero().to(dtype)
        totals = torch.stack([mask.sum(dtype=dtype), count * mask.amax()])
        is_folded = (totals * (repeats / max(divisor, 1)) - 1).abs().amax() <= tolerance
        if mask.is_cpu and not is_folded:
            return None
        return (count * repeats).where(is_folded, otherwise)


def estimate_if_normalised(reduction: Any) -> torch.Tensor | None:
    """For a sum whose uneven weights add up to 1: what they had added up to, if the largest was 1.

    That sum is gone, so this is no count to weigh by. With other weights it is 1.
    """
    if nodes.kind(reduction) != "Sum" or (weights := _factor_of(_below(reduction))) is None:
        return None
    dtype = backend_on(weights.device).dtype
    repeats = math.prod(nodes.input_shape(reduction)) // weights.numel()
    with without_dispatch_modes():
        is_normalised = (weights.sum(dtype=dtype) * repeats - 1).abs() <= 0.01
        return (1 / weights.amax().to(dtype)).where(is_normalised, 1.0)


def _below(reduction: Any) -> Any:
    """The first operator under a ``mean`` or a ``sum`` that may have masked its terms."""
    (node,) = nodes.inputs(reduction)
    while nodes.kind(node) in _KEEP_THE_MASK and len(below := nodes.inputs(node)) == 1:
        (node,) = below
    return node


def _factor_of(node: Any) -> torch.Tensor | None:
    """The constant tensor by which it multiplies."""
    if nodes.kind(node) != "Mul" or len(nodes.inputs(node)) != 1:
        return None
    factor = _plain(nodes.saved(node, "self" if node.next_functions[0][0] is None else "other"))
    return factor if factor is None or factor.dim() else _factor_of(_below(node))


def _mask_of(node: Any) -> torch.Tensor | None:
    if nodes.kind(node) not in nodes.BY_CLASS:
        return _factor_of(node)
    labels = _plain(nodes.saved(node, "target"))
    return None if labels is None else labels != nodes.ignored_label(node)


def _plain(tensor: Any) -> torch.Tensor | None:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel()
    return tensor.detach() if is_plain else None
