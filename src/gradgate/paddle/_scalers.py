"""Knowing whether the gradients still carry a ``GradScaler``'s scale.

Scaling a loss leaves no mark on the scaler or on a gradient, so the scaler's method is wrapped.
"""

from __future__ import annotations

import weakref
from functools import wraps
from typing import Any

import paddle

from gradgate.paddle import _private

_rounds: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each scaler, the round in which it last scaled a loss."""


def watch() -> None:
    scale = paddle.amp.AmpScaler.scale

    @wraps(scale)
    def noting(self: Any, var: Any) -> Any:
        scaled = scale(self, var)
        if scaled is not var and paddle.in_dynamic_mode() and not scaled.stop_gradient:
            _rounds[self] = _private.round_of(self)
        return scaled

    paddle.amp.AmpScaler.scale = noting


def refuse_scaled_gradients() -> None:
    for scaler, states in _rounds.items():
        if states is _private.round_of(scaler) and not _private.has_unscaled(scaler):
            raise ValueError(
                "A GradScaler has scaled a loss and has yet to unscale its gradients, so their "
                "norm is not the true one. Call scaler.unscale_(optimizer) before the Clipper, or "
                "give the Clipper to the optimizer as grad_clip=."
            )
