"""The optimizers' steps, as Triton kernels. ``optim/_formulas.py`` defines what they compute."""

from __future__ import annotations

import triton
import triton.language as tl

from gradgate.torch._kernels.triton.memory import (
    TABLE,
    kernel,
    load,
    locate,
    split,
    store,
    wide_length,
)


@kernel(*TABLE, "factors", "rates", "first", "second", "skip", "partials")
def step(
    plan: tl.tensor,
    addresses: tl.tensor,
    count: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    rates: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    skip: tl.tensor,
    partials: tl.tensor,
    beta2: tl.tensor,
    one_minus_beta2: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    one_minus_beta1: tl.tensor,
    MOMENTS: tl.constexpr,
    NESTEROV: tl.constexpr,
    DECAY: tl.constexpr,
    KAHAN: tl.constexpr,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """SGD with 0 or 1 ``MOMENTS``, Adam with 2, or AMSGrad with 3.

    The columns are the weights, the gradients, the moments and Kahan's compensations. ``first`` and
    ``second`` hold each row's coefficients, if the formula has any. For SGD, ``beta2`` is the
    momentum. ``DECAY`` is "none", "coupled" or "decoupled".

    Given ``partials``, it changes nothing, and leaves there each chunk's sum of squared weights,
    with that of the squared directions after it.
    """
    if tl.load(skip):
        return
    chunk = offset + tl.program_id(0)
    row, start, length = locate(plan, count, chunk)
    power, rest = split(tl.load(factors + row))
    if partials is None:
        rate = tl.load(rates + row).to(tl.float32)
    else:
        weight_squares = tl.full([BLOCK], 0, tl.float64)
        direction_squares = tl.full([BLOCK], 0, tl.float64)
    if first is not None:
        coefficient1 = tl.load(first + row).to(tl.float32)
    if second is not None:
        coefficient2 = tl.load(second + row).to(tl.float32)

    # A column that the formula lacks stands for the last that it has, and is never used.
    LAST: tl.constexpr = 1 + MOMENTS + KAHAN
    weights = tl.load(addresses + row)
    grads = tl.load(addresses + count + row)
    means = tl.load(addresses + (2 if MOMENTS > 0 else LAST) * count + row)
    squares = tl.load(addresses + (3 if MOMENTS > 1 else LAST) * count + row)
    peaks = tl.load(addresses + (4 if MOMENTS > 2 else LAST) * count + row)
    losses = tl.load(addresses + LAST * count + row)
    wide = wide_length(weights | grads | means | squares | peaks | losses, length, BLOCK)

    at = 0
    for NARROW in tl.static_range(2):
        end = length if NARROW else wide
        while at < end:
            # All loads come before any store, so that they are in flight together.
            i, left = start + at, end - at
            w = load(weights, i, left, DTYPE, NARROW, BLOCK)
            g = load(grads, i, left, GRAD_DTYPE, NARROW, BLOCK) * power * rest
            if MOMENTS > 0:
                mean = load(means, i, left, DTYPE, NARROW, BLOCK)
            if MOMENTS > 1:
                square = load(squares, i, left, DTYPE, NARROW, BLOCK)
            if MOMENTS > 2:
                peak = load(peaks, i, left, DTYPE, NARROW, BLOCK)
            if KAHAN:
                lost = load(losses, i, left, DTYPE, NARROW, BLOCK)

            if DECAY == "coupled":
                g += decay * w
            if MOMENTS == 0:
                direction = g
            elif MOMENTS == 1:
                mean = beta2 * mean + (g if first is None else coefficient1 * g)
                direction = beta2 * mean + g if NESTEROV else mean
            else:
                mean += (g - mean) * one_minus_beta1
                square = one_minus_beta2 * g * g + beta2 * square
                if MOMENTS > 2:
                    peak = tl.where(peak > square, peak, square)
                root = tl.sqrt_rn(peak if MOMENTS > 2 else square)
                direction = tl.div_rn(coefficient1 * mean, root * coefficient2 + eps)
            if DECAY == "decoupled":
                direction += decay * tl.where(tl.abs(w) < float("inf"), w, 0.0)

            if partials is not None:
                # With eps = 0, a lane past the end holds 0 / 0.
                direction = tl.where(tl.arange(0, BLOCK) < left, direction, 0.0)
                weight_squares += _squared(w)
                direction_squares += _squared(direction)
            else:
                change = lost - rate * direction if KAHAN else -rate * direction
                stored = store(weights, i, left, w + change, DTYPE, NARROW, BLOCK)
                if KAHAN:
                    lost = (w - stored) + change
                    lost = tl.where(lost == lost, lost, 0.0)  # a weight of −inf gives NaN
                    store(losses, i, left, lost, DTYPE, NARROW, BLOCK)
                if MOMENTS > 0:
                    store(means, i, left, mean, DTYPE, NARROW, BLOCK)
                if MOMENTS > 1:
                    store(squares, i, left, square, DTYPE, NARROW, BLOCK)
                if MOMENTS > 2:
                    store(peaks, i, left, peak, DTYPE, NARROW, BLOCK)
            at += BLOCK
    if partials is not None:
        tl.store(partials + 2 * chunk, tl.sum(weight_squares, 0))
        tl.store(partials + 2 * chunk + 1, tl.sum(direction_squares, 0))


@triton.jit
def _squared(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float64)
    return wide * wide


@kernel("addresses", "count", "taken", "skip")
def count_steps(
    addresses: tl.tensor, count: tl.tensor, taken: tl.tensor, skip: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Gather the rows' counts of steps into ``taken``, and raise each by 1 unless ``skip``."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    there = rows < count
    places = tl.load(addresses + rows, mask=there, other=0).to(tl.pointer_type(tl.float32))
    counts = tl.load(places, mask=there, other=0)
    tl.store(taken + rows, counts, mask=there)
    if not tl.load(skip):
        tl.store(places, counts + 1, mask=there)
