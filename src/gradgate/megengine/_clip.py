"""``Clipper``, and the drop-ins for ``megengine.optimizer``'s two functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import megengine.functional as F
import numpy as np
from megengine import Parameter, Tensor
from megengine.module import Module

from gradgate._clipper import BaseClipper
from gradgate._core import checks
from gradgate._core.errors import warn
from gradgate._core.interface import Gradients, WeightKernels
from gradgate._core.names import Names, named
from gradgate._core.norms import Norms
from gradgate._core.report import Report
from gradgate.megengine import _private
from gradgate.megengine._kernels import backend_of, kernels_for

Parameters: TypeAlias = (
    Module | Tensor | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
)

_EPS = 1e-6  # what MegEngine's clip_grad_norm adds to the norm
_FLOATS = ("float16", "pybfloat16", "float32")


class Clipper(BaseClipper):
    """Applies rules to the gradients of MegEngine parameters.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        on_nonfinite: Whether NaN or inf is an error, or only a skip in the report. Either way all
            gradients are left as found.

    Raises:
        ValueError: If ``clip`` is 0, negative, or text that cannot be read.

    Examples:
        >>> import megengine as mge
        >>> from gradgate.megengine import Clipper
        >>> weight = mge.Parameter([0.0, 0.0])
        >>> weight.grad = mge.Tensor([3.0, 4.0])
        >>> Clipper(1.0)([weight])
        Report(step=0, norm=5, norm_after=1, clipped=True, skipped=False)
    """

    def __call__(self, parameters: Parameters) -> Report:
        """Clip the gradients, in place.

        Args:
            parameters: A module, parameters, (name, parameter) pairs or a dict of them.

        Returns:
            The report. Step the optimizer only if it is not ``skipped``.

        Raises:
            NonFiniteGradientError: If a gradient holds NaN or inf, under ``on_nonfinite="raise"``.
            ValueError: If a rule's pattern matches no name.
            RuntimeError: Under ``megengine.jit.trace``.

        Examples:
            >>> list(Clipper(10.0)({"w": weight}).tensor_norms)
            ['w']
        """
        if _private.is_tracing():
            raise RuntimeError(
                "A Clipper cannot run under megengine.jit.trace, which replays the same operators "
                "on every call and so cannot skip a step. Use clip_grad_norm there, or call the "
                "Clipper and the optimizer outside the traced function."
            )
        names, params, grads = _collect(parameters)

        def weights() -> WeightKernels:
            with_grad = [None if g is None else p for p, g in zip(params, grads, strict=True)]
            return WeightKernels(
                kernels_for(with_grad), [p.ndim for p in params], [0] * len(params)
            )

        with _private.plain_shapes():
            present = [grad is not None for grad in grads]
            return self._clip(names, Gradients(kernels_for(grads), present, weights))


def clip_grad_norm(
    tensors: Tensor | Iterable[Tensor], max_norm: float, ord: float | str = 2.0
) -> Tensor:
    """Multiply the gradients by ``min(1, max_norm / (norm + 1e-6))``, in place.

    As in MegEngine, a norm of inf makes the factor 0 and one of NaN makes it 1; ``Clipper`` guards
    against both.

    Args:
        tensors: One parameter, or an iterable. Those with no gradient are passed over.
        max_norm: The limit for the joint norm.
        ord: The order of the norm.

    Returns:
        The joint norm before clipping, in float32. It is 0 if there are no gradients.

    Raises:
        ValueError: If ``max_norm`` is negative or NaN.

    Examples:
        >>> import megengine as mge
        >>> from gradgate.megengine import clip_grad_norm
        >>> weight = mge.Parameter([0.0, 0.0])
        >>> weight.grad = mge.Tensor([3.0, 4.0])
        >>> clip_grad_norm([weight], 1.0).item()
        5.0
    """
    max_norm = checks.limit("max_norm", max_norm)
    ord = math.inf if isinstance(ord, str) and ord == "inf" else checks.number("ord", ord)
    grads = [grad for grad in _collect(tensors)[2] if grad is not None]
    if not grads:
        return Tensor(0.0)
    with _private.plain_shapes():
        kernels, device_backend = kernels_for(grads), backend_of(grads[0])
        backend = kernels.backend
        with backend.quiet():
            if ord > 0:
                total = kernels.measure(ord).joint(ord)
            else:
                # An order of 0 or less is not a true norm, so just reproduce MegEngine's result.
                tensor_norms = [device_backend.array(F.norm(grad.flatten(), ord)) for grad in grads]
                value = (
                    tensor_norms[0]
                    if len(tensor_norms) == 1
                    else F.norm(device_backend.xp.stack(tensor_norms), ord)
                )
                total = Norms(backend.xp, backend.array(value), 1.0)
            factor = total.factor_to(max_norm, _EPS)
            kernels.scale(backend.xp.where(factor < 1, factor, 1.0))
            return device_backend.array(total.value)


def clip_grad_value(
    tensors: Tensor | Iterable[Tensor], lower: float | None, upper: float | None
) -> None:
    """Clamp each element of the gradients, in place.

    NaN gets MegEngine's treatment, which may turn it into a bound; ``Clipper`` guards against it.

    Args:
        tensors: One parameter, or an iterable. Those with no gradient are passed over.
        lower: The lower bound, or None to leave that side open.
        upper: The upper bound, or None.

    Raises:
        TypeError: If both bounds are None.
        ValueError: If ``lower`` is above ``upper``.

    Examples:
        >>> import megengine as mge
        >>> from gradgate.megengine import clip_grad_value
        >>> weight = mge.Parameter([0.0, 0.0])
        >>> weight.grad = mge.Tensor([3.0, 4.0])
        >>> clip_grad_value([weight], None, 3.5)
        >>> weight.grad.tolist()
        [3.0, 3.5]
    """
    if lower is None and upper is None:
        raise TypeError("lower and upper are both None. Give at least one bound.")
    low, high = checks.bounds(
        -math.inf if lower is None else lower, math.inf if upper is None else upper
    )
    bounds = (None if lower is None else low, None if upper is None else high)
    for grad in _collect(tensors)[2]:
        if grad is not None:
            _private.replace(grad, F.clip(grad, *bounds))


def _collect(source: Any) -> tuple[Names, list[Tensor], list[Tensor | None]]:
    """The names, the distinct parameters and their gradients, of which none is shared."""
    if isinstance(source, Module):
        source = list(source.named_parameters())
    names, parameters = named(source, lambda item: isinstance(item, Tensor))
    _check(names, parameters)
    seen = set()
    for parameter in parameters:
        if parameter.grad is not None:
            if id(parameter.grad) in seen:
                # One object that is the gradient of two parameters would be scaled twice.
                parameter.grad = Tensor(parameter.grad)
            seen.add(id(parameter.grad))
    return names, parameters, [parameter.grad for parameter in parameters]


def _check(names: Names, parameters: Sequence[Tensor]) -> None:
    for name, parameter in zip(names.first, parameters, strict=True):
        grad = parameter.grad
        if grad is None:
            continue
        kind = np.dtype(grad.dtype).name if isinstance(grad, Tensor) else None
        if kind not in _FLOATS:
            raise TypeError(
                f"The gradient of {name!r} is {f'of dtype {kind}' if kind else 'not a Tensor'}. "
                "Make it a Tensor of float32, float16 or bfloat16."
            )
    if parameters and not any(p.grad is not None or isinstance(p, Parameter) for p in parameters):
        warn(
            "None of these tensors has a gradient or is a Parameter, so nothing is clipped. If "
            "they are the gradients themselves, pass their parameters instead."
        )
