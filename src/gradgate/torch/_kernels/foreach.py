"""PyTorch's multi-tensor operators, called so that they take their fast paths.

On a GPU a ``_foreach`` operator launches one kernel for many tensors only if they are dense and
have one dtype, which a factor that is a tensor must have too. Otherwise it launches one for each.
Every function here takes tensors of one dtype on one device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradgate._core.arrays import Array
from gradgate._core.factors import FLOAT32_MIN_NORMAL

ORDERS = (1, 2, math.inf)
"""The orders of norm that have a multi-tensor kernel."""

# Up to this many bfloat16 tensors get a launch each, which takes no longer than the rules' own few
# operators. No multi-tensor operator multiplies bfloat16 by a wider factor that is on the device.
MAX_EXACT_BFLOAT16 = 8

# Device types with GradScaler's multi-tensor kernel. On MPS it is the only one that can scale.
HAS_UNSCALE = {"cpu", "cuda", "meta", "mps", "xpu"}

_FLOAT32_MAX = torch.finfo(torch.float32).max
_POWER = 2.0**100  # well inside float32's range, as is its reciprocal


def norms(tensors: list[Tensor], ord: float) -> Sequence[Tensor]:
    """In float64, where no sum or square of float32 numbers overflows or underflows."""
    return torch._foreach_norm(tensors, ord, dtype=torch.float64)


def multiply(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply real tensors by a 0-d factor that is on their device."""
    dtype = tensors[0].dtype
    if dtype.itemsize >= 4 or (dtype == torch.bfloat16 and len(tensors) > MAX_EXACT_BFLOAT16):
        torch._foreach_mul_(tensors, factor.to(dtype))
    elif can_unscale(tensors[0]):
        unscale(tensors, factor)  # rounded to float16, a factor below 3e-8 would be 0
    else:
        # A factor with an axis takes part in type promotion. A 0-d one would be rounded.
        with_axis = factor[None]
        for tensor in tensors:
            (tensor if tensor.ndim else tensor[None]).mul_(with_axis)


def can_unscale(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.float32) and tensor.device.type in HAS_UNSCALE


def unscale(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply by a 0-d factor in float32, with the kernel that ``GradScaler`` uses."""
    unread = factor.new_empty(1, dtype=torch.float32)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, unread, factor.float())
    torch.autograd.graph.increment_version(tensors)


def multiply_by_floats(tensors: list[Tensor], factors: float | list[float], fast: bool) -> None:
    """Multiply by one Python float, or by one for each tensor. Where it is 1, nothing is touched.

    ``fast`` says that the operator will take its fast path.
    """
    if isinstance(factors, float):
        if factors == 1:
            return
        extremes = [factors]
    else:
        tensors = [tensor for tensor, factor in zip(tensors, factors, strict=True) if factor != 1]
        if not (factors := [factor for factor in factors if factor != 1]):
            return
        extremes = factors
    size = tensors[0].dtype.to_real().itemsize
    fits = size == 8 or not any(map(_beyond_float32, extremes))
    # The slow path rounds a Python float to the tensors' 16 bits, which ``mul_`` does not.
    if fits and (fast or size >= 4):
        torch._foreach_mul_(tensors, factors)
        return
    each = [factors] * len(tensors) if isinstance(factors, float) else factors
    for tensor, factor in zip(tensors, each, strict=True):
        while size < 8 and _beyond_float32(factor):
            power = _POWER if abs(factor) > 1 else 1 / _POWER
            tensor.mul_(power)
            factor /= power
        tensor.mul_(factor)


def clamp_to_floats(tensors: list[Tensor], lower: Array, upper: Array) -> None:
    """Clamp real tensors to Python floats, or to lists of them. An infinite bound costs no pass."""
    if isinstance(lower, float):
        lower, upper = [lower] * len(tensors), [upper] * len(tensors)
    largest = torch.finfo(tensors[0].dtype).max
    for clamp, bounds, sign in (
        (torch._foreach_clamp_min_, lower, -1),
        (torch._foreach_clamp_max_, upper, 1),
    ):
        for bound in dict.fromkeys(bounds):
            # PyTorch refuses a bound that overflows the dtype, so round it first.
            rounded = bound if abs(bound) <= largest else math.copysign(math.inf, bound)
            if rounded != sign * math.inf:
                clamp([t for t, its in zip(tensors, bounds, strict=True) if its == bound], rounded)


def _beyond_float32(factor: float) -> bool:
    return 0 < abs(factor) < FLOAT32_MIN_NORMAL or _FLOAT32_MAX < abs(factor) < math.inf
