"""Stochastic rounding: up or down, with the chances that make the mean exact.

Gupta and others, "Deep learning with limited numerical precision", 2015, arXiv:1502.02551. The
noise is a hash of each element's place. So it is the same on every device and replica, and no
generator is drawn from.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import torch

_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)
"""Odd, so that multiplying loses no bits."""
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


def key_of(*facts: object) -> int:
    return zlib.crc32(repr(facts).encode())


def noise_for(sizes: Sequence[int], keys: Sequence[int], device: torch.device) -> torch.Tensor:
    """16 random bits for each element of some tensors that lie end to end.

    An element's bits follow from its tensor's key plus its own index, whatever lies beside it.
    """
    bits, start, shifts = torch.arange(sum(sizes), dtype=torch.int32, device=device), 0, []
    for size, key in zip(sizes, keys, strict=True):
        shifts.append((key - start + 2**31) % 2**32 - 2**31)
        start += size
    torch._foreach_add_(list(bits.split(list(sizes))), shifts)
    for multiplier in _MULTIPLIERS:
        bits.bitwise_xor_(bits.bitwise_right_shift(_int(15))).mul_(multiplier)
    return bits.bitwise_right_shift_(_int(16)).bitwise_and_(_int(0xFFFF))


def round_(values: torch.Tensor, noise: torch.Tensor, dtype: torch.dtype) -> None:
    """Round float32 values in place to ones that ``dtype`` holds. Such values stay as they are."""
    # A NaN whose bits are all set would be carried over into 0.
    values.nan_to_num_(math.nan, math.inf, -math.inf)
    if dtype == torch.bfloat16:
        values.view(torch.int32).add_(noise).bitwise_and_(_int(-1 << 16))
        return
    # float16's subnormal numbers are spaced as those of its first normal binade.
    shift = values.sign().mul_(_SMALLEST_NORMAL).masked_fill_(~(values.abs() < _SMALLEST_NORMAL), 0)
    bits = values.add_(shift).view(torch.int32)
    bits.add_(noise.bitwise_right_shift(_int(3))).bitwise_and_(_int(-1 << 13))
    values.sub_(shift)


def _int(value: int) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.int32, device="cpu")
