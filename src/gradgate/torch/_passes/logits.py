"""A bounded sample of the logits that a call of attention or softmax has, from its arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ELEMENTS = 1 << 17
_MASKED = -9000.0
"""Masks are made of -10,000 or less. Such logits count as 0."""


def _of_softmax(input: Tensor, *_: Any, **__: Any) -> Tensor:
    rows = input.detach()
    for axis in range(rows.ndim - 1):
        rows = _some(rows, axis, MAX_ELEMENTS * rows.shape[axis] // max(rows.numel(), 1))
    return rows.masked_fill(rows < _MASKED, 0)


def _of_attention(
    query: Tensor,
    key: Tensor,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """Before any mask, and in float32. All heads are kept, since often a single one grows."""
    query, key = query.detach(), key.detach()
    per_query = math.prod(query.shape[1:-2]) * key.shape[-2]
    if query.ndim > 2 and len(query) == len(key):
        rows = MAX_ELEMENTS // max(per_query * query.shape[-2], 1)
        query, key = _some(query, 0, rows), _some(key, 0, rows)
    query = _some(query, -2, MAX_ELEMENTS // max(per_query * len(query), 1))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if query.ndim > 2 and query.shape[-3] > key.shape[-3]:  # several heads share their keys
        query = query.unflatten(-3, (key.shape[-3], -1)).flatten(-3, -2)
    with torch.autocast(query.device.type, enabled=False):
        return (query.float() * scale) @ key.float().mT


def _of_multi_head_attention(*args: Any, **kwargs: Any) -> Tensor:
    """It projects its queries and keys itself. Its inputs have the time first."""
    given = _MULTI_HEAD.bind(*args, **kwargs).arguments
    weights: Any = given.get("q_proj_weight"), given.get("k_proj_weight")
    if not given.get("use_separate_proj_weight"):
        weights = given["in_proj_weight"].chunk(3)
    biases = [None] * 2 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    query, key, heads = given["query"], given["key"], given["num_heads"]
    rows = MAX_ELEMENTS // max(heads * len(query) * len(key), 1)
    projected = []
    for inputs, weight, bias in zip((query, key), weights, biases, strict=False):
        inputs = _some(inputs.detach().reshape(len(inputs), -1, inputs.shape[-1]), 1, rows)
        with torch.autocast(inputs.device.type, enabled=False):  # which would keep its casts
            wide = F.linear(inputs.float(), weight.float(), None if bias is None else bias.float())
        projected.append(wide.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3))
    return _of_attention(*projected)


def _some(tensor: Tensor, axis: int, most: int) -> Tensor:
    """At least one, evenly spaced."""
    step = max(math.ceil(tensor.shape[axis] / max(most, 1)), 1)
    return tensor.movedim(axis, 0)[::step].movedim(0, axis)


_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
READERS: dict[Any, Callable[..., Tensor]] = {
    F.scaled_dot_product_attention: _of_attention,
    F.multi_head_attention_forward: _of_multi_head_attention,
    F.softmax: _of_softmax,
    torch.softmax: _of_softmax,
    Tensor.softmax: _of_softmax,
}
