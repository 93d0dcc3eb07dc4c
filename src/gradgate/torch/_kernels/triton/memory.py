"""What all kernels share: finding a program's chunk, and moving its blocks as float32.

A kernel walks its chunk twice over one loop body. The *wide* walk takes whole blocks at addresses
that are multiples of 16, with 16-byte loads and stores. The *narrow* walk takes what is left,
element by element. An element has the same lane in both, so alignment never changes a result.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from gradgate.torch._kernels.triton import table

CHUNK = tl.constexpr(table.CHUNK)

TABLE = ("plan", "addresses", "count", "offset")
"""The arguments that ``Table.run`` puts first."""


def kernel(*varying: str) -> Any:
    """``triton.jit``, with one build for all values and alignments of the ``varying`` arguments.

    Otherwise a step could stop to compile, because a count has become a multiple of 16.
    """
    return triton.jit(do_not_specialize=varying, do_not_specialize_on_alignment=varying)


@triton.jit
def locate(plan: tl.tensor, count: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, ...]:
    """A chunk's tensor, its start in that tensor (in 64 bits, as all offsets), and its length."""
    tensor = tl.load(plan + 2 * count + chunk)
    start = (chunk - tl.load(plan + count + tensor)) * CHUNK
    return tensor, start, tl.minimum(tl.load(plan + tensor) - start, CHUNK).to(tl.int32)


@triton.jit
def wide_length(addresses: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """How far the wide walk goes. ``addresses`` are those of all columns, or-ed together."""
    return tl.where(addresses % 16 == 0, length - length % BLOCK, 0)


@triton.jit
def load(
    address: tl.tensor,
    start: tl.tensor,
    left: tl.tensor,
    DTYPE: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The block from element ``start`` on, as float32. Lanes from ``left`` on hold 0."""
    lanes = tl.arange(0, BLOCK)
    base = (address + start * (DTYPE.primitive_bitwidth // 8)).to(
        tl.pointer_type(tl.int16 if DTYPE.is_bf16() else DTYPE)
    )
    if NARROW:
        stored = tl.load(base + lanes, mask=lanes < left, other=0)
    else:
        stored = tl.load(tl.multiple_of(base, 16) + lanes)
    if DTYPE.is_bf16():
        stored = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return stored.to(tl.float32)


@triton.jit
def store(
    address: tl.tensor,
    start: tl.tensor,
    left: tl.tensor,
    values: tl.tensor,
    DTYPE: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The reverse of ``load``, rounding to the nearest and ties to even. Returns what it stored."""
    lanes = tl.arange(0, BLOCK)
    base = (address + start * (DTYPE.primitive_bitwidth // 8)).to(
        tl.pointer_type(tl.int16 if DTYPE.is_bf16() else DTYPE)
    )
    if DTYPE.is_bf16():
        # In integers, because the interpreter's own conversion rounds otherwise than a GPU's.
        bits = values.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        nearest = tl.where(values == values, nearest, 0x7FC0)
        stored, rounded = nearest.to(tl.int16), (nearest << 16).to(tl.float32, bitcast=True)
    else:
        stored = values.to(DTYPE)
        rounded = stored.to(tl.float32)
    if NARROW:
        tl.store(base + lanes, stored, mask=lanes < left)
    else:
        tl.store(tl.multiple_of(base, 16) + lanes, stored)
    return rounded


@triton.jit
def split(factor: tl.tensor) -> tuple[tl.tensor, ...]:
    """A float64 factor as a power of two and the rest, both float32, to multiply by in that order.

    The power is 1 unless the factor is beyond float32's normal range, where it would lose bits.
    """
    size = tl.abs(factor).to(tl.float32)
    power = tl.where(size < 2.0**-126, 2.0**-126, tl.where(size > 2.0**126, 2.0**126, 1.0))
    return power, (factor / power.to(tl.float64)).to(tl.float32)
