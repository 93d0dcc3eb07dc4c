"""Drop-in replacements for Paddle's three clips, with exact norms and the native kernels.

Each subclasses the Paddle class of the same name, for two reasons: Paddle's distributed optimizers
recognize a global-norm clip by its class and substitute their own, and the legacy graph format runs
the inherited code.
"""

from __future__ import annotations

from typing import Any

import paddle

from gradgate._core import checks
from gradgate._core.interface import Kernels
from gradgate.paddle._gradients import Collected, Pairs, is_distributed, label


class _DropIn:
    """Overrides Paddle's clip hooks. Gradients that are sharded over ranks go to Paddle's code."""

    def _apply(self, kernels: Kernels) -> None:
        raise NotImplementedError

    def _dygraph_clip(self, params_grads: Pairs) -> Any:
        if self._spans_ranks(params_grads):
            return super()._dygraph_clip(params_grads)  # type: ignore[misc]
        return self._clip(params_grads)

    def _pir_clip(self, params_grads: Pairs) -> Any:
        if self._spans_ranks(params_grads):
            return super()._pir_clip(params_grads)  # type: ignore[misc]
        return self._clip(params_grads)

    def _spans_ranks(self, pairs: Pairs) -> bool:
        sharded = getattr(self, "should_comm_on_shard_dim", False)
        return sharded or any(grad is not None and is_distributed(grad) for _, grad in pairs)

    def _clip(self, pairs: Pairs) -> Pairs:
        collected = Collected([label(pair[0], i) for i, pair in enumerate(pairs)], pairs)
        kernels = collected.gradients.kernels
        with paddle.no_grad(), kernels.backend.quiet():
            self._apply(kernels)
            collected.store_sparse()
        return collected.results()


class ClipGradByGlobalNorm(_DropIn, paddle.nn.ClipGradByGlobalNorm):  # type: ignore[misc]
    """Multiply all gradients by ``clip_norm / max(N, clip_norm)``, where N is their joint norm.

    As with Paddle's, each parameter group has its own N, and NaN or inf is not checked for.

    Args:
        clip_norm: The limit.
        group_name: Paddle's name for the clips that share a norm in a legacy graph.
        auto_skip_clip: Whether a norm of NaN leaves the gradients alone, as it does in Paddle.

    Raises:
        ValueError: If ``clip_norm`` is negative or NaN.

    Examples:
        >>> import paddle
        >>> from gradgate.paddle import ClipGradByGlobalNorm
        >>> model, clip = paddle.nn.Linear(2, 1, bias_attr=False), ClipGradByGlobalNorm(1.0)
        >>> model(paddle.to_tensor([[3.0, 4.0]])).backward()
        >>> paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clip).step()
        >>> print(model.weight.grad.numpy().ravel())
        [0.6 0.8]
    """

    def __init__(
        self, clip_norm: float, group_name: str = "default_group", auto_skip_clip: bool = False
    ) -> None:
        super().__init__(checks.limit("clip_norm", clip_norm), group_name, auto_skip_clip)

    def _apply(self, kernels: Kernels) -> None:
        norm = kernels.measure(2).joint(2)
        factor = norm.factor_to(checks.limit("clip_norm", self.clip_norm))
        if self.auto_skip_clip:  # Paddle then clips only if N > limit, which is false for NaN
            factor = norm.xp.where(factor < 1, factor, 1.0)
        kernels.scale(factor)


class ClipGradByNorm(_DropIn, paddle.nn.ClipGradByNorm):  # type: ignore[misc]
    """Multiply each gradient by ``clip_norm / max(n, clip_norm)``, where n is its own norm.

    Args:
        clip_norm: The limit.

    Raises:
        ValueError: If ``clip_norm`` is negative or NaN.

    Examples:
        >>> import paddle
        >>> from gradgate.paddle import ClipGradByNorm
        >>> model, clip = paddle.nn.Linear(2, 1, bias_attr=False), ClipGradByNorm(1.0)
        >>> model(paddle.to_tensor([[3.0, 4.0]])).backward()
        >>> paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clip).step()
        >>> print(model.weight.grad.numpy().ravel())
        [0.6 0.8]
    """

    def __init__(self, clip_norm: float) -> None:
        super().__init__(checks.limit("clip_norm", clip_norm))

    def _apply(self, kernels: Kernels) -> None:
        kernels.scale(kernels.measure(2).factor_to(checks.limit("clip_norm", self.clip_norm)))


class ClipGradByValue(_DropIn, paddle.nn.ClipGradByValue):  # type: ignore[misc]
    """Clamp each element of the gradients.

    Args:
        max: The upper bound. It comes first, as in Paddle.
        min: The lower bound, by default ``-max``.

    Raises:
        ValueError: If ``min`` is above ``max``.

    Examples:
        >>> import paddle
        >>> from gradgate.paddle import ClipGradByValue
        >>> model, clip = paddle.nn.Linear(2, 1, bias_attr=False), ClipGradByValue(3.5)
        >>> model(paddle.to_tensor([[3.0, 4.0]])).backward()
        >>> paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clip).step()
        >>> print(model.weight.grad.numpy().ravel())
        [3.  3.5]
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        high = checks.limit("max", max) if min is None else checks.number("max", max)
        low = -high if min is None else checks.number("min", min)
        if low > high:
            raise ValueError(f"min ({low}) is above max ({high}). The order is (max, min).")
        super().__init__(*reversed(checks.bounds(low, high)))

    def _apply(self, kernels: Kernels) -> None:
        kernels.clamp(*checks.bounds(self.min, self.max))
