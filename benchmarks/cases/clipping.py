"""The norm, and the first element after a clip."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import torch
from table import Answer, attempt, header, row

import gradgate.torch


def with_torch(clip: Callable[..., Any], values: np.ndarray, limit: float, form: str) -> Answer:
    parameter = torch.nn.Parameter(torch.from_numpy(values))
    parameter.grad = torch.tensor(values)
    if form == "sparse":
        parameter.grad = torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2.0, 4.0], (2,))
    norm = clip([parameter] * (2 if form == "twice" else 1), limit)
    return [norm.item(), parameter.grad.to_dense().flatten()[0].item()]


def with_optax(values: np.ndarray, limit: float, form: str) -> Answer:
    if form or values.dtype == np.float64:
        return None
    gradient = jnp.asarray(values)
    clipped, _ = optax.clip_by_global_norm(limit).update(gradient, optax.EmptyState())
    return [float(optax.tree.norm(gradient)), float(clipped.ravel()[0])]


def main() -> None:
    tools = {
        "PyTorch": partial(with_torch, torch.nn.utils.clip_grad_norm_),
        "optax": with_optax,
        "gradgate": partial(with_torch, gradgate.torch.clip_grad_norm_),
    }
    header("Gradient (float32 and a limit of 1, unless said)", "Norm, first element", list(tools))

    def case(name: str, right: Answer, values: Any, limit: float = 1, form: str = "") -> None:
        array = values if isinstance(values, np.ndarray) else np.float32(values)
        row(name, right, {key: attempt(tool, array, limit, form) for key, tool in tools.items()})

    case("[3, 4]", [5, 0.6], [3, 4])
    case("[0.3, 0.4]", [0.5, 0.3], [0.3, 0.4])
    case("[3e20, 4e20]", [5e20, 0.6], [3e20, 4e20])
    case("[3e-30, 4e-30]", [5e-30, 3e-30], [3e-30, 4e-30])
    case("float16 [60000] × 4", [120000, 0.5], np.full(4, 60000, np.float16))
    case("float64 [3e200, 4e200]", [5e200, 0.6], np.array([3e200, 4e200]))
    case("2^28 ones", [16384, 2**-14], np.ones(2**28, np.float32))
    table = np.random.default_rng(0).standard_normal((50257, 768), np.float32)
    norm = np.sqrt(np.square(table, dtype=np.float64).sum())
    case("50257 × 768, normal", [norm, table[0, 0] / norm], table)
    case("[0, 0], limit 0", [0, 0], [0, 0], limit=0)
    case("[3, 4], limit −1", "raises", [3, 4], limit=-1)
    case("[3, 4], listed twice", [5, 0.6], [3, 4], form="twice")
    case("sparse: 1 and 2 at row 0, 4 at row 1", [5, 0.6], [3, 4], form="sparse")
