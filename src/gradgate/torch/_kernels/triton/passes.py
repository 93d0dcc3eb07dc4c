"""The passes over gradients, as Triton kernels."""

from __future__ import annotations

import triton
import triton.language as tl

from gradgate.torch._kernels.triton.memory import (
    CHUNK,
    TABLE,
    kernel,
    load,
    locate,
    split,
    store,
    wide_length,
)


@triton.jit
def _fold(total: tl.tensor, terms: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    if TERM == "peak":
        # As integers, magnitudes keep their order and NaN lies above inf.
        bits = terms.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
        total = tl.maximum(total.to(tl.int64, bitcast=True), bits).to(tl.float64, bitcast=True)
    else:
        total += terms
    return total


@triton.jit
def _across(lanes: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    if TERM == "peak":
        total = tl.max(lanes.to(tl.int64, bitcast=True), 0).to(tl.float64, bitcast=True)
    else:
        total = tl.sum(lanes, 0)
    return total


@kernel(*TABLE, "partials", "lowers", "uppers", "stride")
def reduce_chunks(
    plan: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    offset: tl.tensor,
    partials: tl.tensor,
    lowers: tl.tensor,
    uppers: tl.tensor,
    stride: tl.tensor,
    TERM: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each chunk's sum of "squares" or "sizes", its "peak", or its count of elements "outside".

    In float64, where no square or sum of float32 numbers overflows or underflows.
    """
    chunk = offset + tl.program_id(0)
    tensor, start, length = locate(plan, count, chunk)
    address = tl.load(addresses + tensor)
    if TERM == "outside":
        lower = tl.load(lowers + tensor * stride).to(tl.float32)
        upper = tl.load(uppers + tensor * stride).to(tl.float32)
    lanes = tl.full([BLOCK], 0, tl.float64)
    at = 0
    for NARROW in tl.static_range(2):
        end = length if NARROW else wide_length(address, length, BLOCK)
        while at < end:
            x = load(address, start + at, end - at, DTYPE, NARROW, BLOCK)
            if TERM == "outside":
                x = ((x < lower) | (x > upper)) & (tl.arange(0, BLOCK) < end - at)
            wide = x.to(tl.float64)
            lanes = _fold(lanes, wide * wide if TERM == "squares" else tl.abs(wide), TERM)
            at += BLOCK
    tl.store(partials + chunk, _across(lanes, TERM))


@kernel("plan", "count", "partials", "stride", "results")
def reduce_tensors(
    plan: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    results: tl.tensor,
    TERM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each tensor joins its chunks' results, in an order that never changes."""
    tensor = tl.program_id(0)
    at = tl.load(plan + count + tensor)
    end = at + (tl.load(plan + tensor) + (CHUNK - 1)) // CHUNK
    lanes = tl.full([BLOCK], 0, tl.float64)
    while at < end:
        chunks = at + tl.arange(0, BLOCK)
        terms = tl.load(partials + chunks * stride, mask=chunks < end, other=0)
        lanes = _fold(lanes, terms, TERM)
        at += BLOCK
    total = _across(lanes, TERM)
    tl.store(results + tensor, tl.sqrt(total) if TERM == "squares" else total)


@kernel(*TABLE, "factors", "stride")
def scale(
    plan: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    stride: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensor, start, length = locate(plan, count, offset + tl.program_id(0))
    factor = tl.load(factors + tensor * stride)
    if factor == 1:
        return
    power, rest = split(factor)
    address = tl.load(addresses + tensor)
    at = 0
    for NARROW in tl.static_range(2):
        end = length if NARROW else wide_length(address, length, BLOCK)
        while at < end:
            x = load(address, start + at, end - at, DTYPE, NARROW, BLOCK)
            store(address, start + at, end - at, x * power * rest, DTYPE, NARROW, BLOCK)
            at += BLOCK


@kernel(*TABLE, "lowers", "uppers", "stride")
def clamp(
    plan: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    offset: tl.tensor,
    lowers: tl.tensor,
    uppers: tl.tensor,
    stride: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensor, start, length = locate(plan, count, offset + tl.program_id(0))
    lower = tl.load(lowers + tensor * stride).to(tl.float32)
    upper = tl.load(uppers + tensor * stride).to(tl.float32)
    if (lower == float("-inf")) & (upper == float("inf")):
        return
    address = tl.load(addresses + tensor)
    at = 0
    for NARROW in tl.static_range(2):
        end = length if NARROW else wide_length(address, length, BLOCK)
        while at < end:
            x = load(address, start + at, end - at, DTYPE, NARROW, BLOCK)
            x = tl.where(x < lower, lower, tl.where(x > upper, upper, x))
            store(address, start + at, end - at, x, DTYPE, NARROW, BLOCK)
            at += BLOCK
