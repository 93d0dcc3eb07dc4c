"""``Clipper``, and the drop-ins for GluonNLP's two functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray
from mxnet.numpy import ndarray

from gradgate._clipper import BaseClipper
from gradgate._core import checks
from gradgate._core.arrays import NUMPY
from gradgate._core.errors import warn
from gradgate._core.interface import Gradients, Kernels, WeightKernels
from gradgate._core.names import Names, as_list, named
from gradgate._core.norms import Norms
from gradgate._core.report import Report
from gradgate.mxnet._arrays import autograd_paused_with_np_shapes
from gradgate.mxnet._kernels import Copies, kernels_for
from gradgate.mxnet._private import is_loss_scaled, was_never_reduced

Parameters: TypeAlias = (
    Block
    | Parameter
    | Iterable[Parameter]
    | Iterable[tuple[str, Parameter]]
    | Mapping[str, Parameter]
)


class Clipper(BaseClipper):
    """Applies rules to the gradients of Gluon parameters, on all of their contexts.

    With several contexts, call ``trainer.allreduce_grads()`` first.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        on_nonfinite: Whether NaN or inf is an error, or only a skip in the report. Either way all
            gradients are left as found.

    Raises:
        ValueError: If ``clip`` is 0, negative, or text that cannot be read.

    Examples:
        >>> import mxnet as mx
        >>> from gradgate.mxnet import Clipper
        >>> net = mx.gluon.nn.Dense(1, in_units=2, use_bias=False)
        >>> net.initialize()
        >>> net.weight.grad()[:] = mx.nd.array([[3, 4]])
        >>> Clipper(1.0)(net)
        Report(step=0, norm=5, norm_after=1, clipped=True, skipped=False)
    """

    def __call__(self, parameters: Parameters) -> Report:
        """Clip the gradients, in place.

        Args:
            parameters: A block, parameters, (name, parameter) pairs or a dict of them.

        Returns:
            The report. Step the optimizer only if it is not ``skipped``.

        Raises:
            NonFiniteGradientError: If a gradient holds NaN or inf, under ``on_nonfinite="raise"``.
            ValueError: If a rule's pattern matches no name, or the gradients have yet to be
                all-reduced or unscaled.

        Examples:
            >>> Clipper(10.0)(net.collect_params()).clipped
            False
        """
        names, params, grads = _collect(parameters)
        if any(map(is_loss_scaled, params)):
            raise ValueError(
                "The gradients still carry the loss scale of MXNet's amp, so their norm is not the "
                "true one. Call amp.unscale(trainer) before the clip."
            )

        def weights() -> WeightKernels:
            with_grad = [
                _as_nd(p.list_data()[:1]) if g else [] for p, g in zip(params, grads, strict=True)
            ]
            ndims = [len(parameter.shape or ()) for parameter in params]
            return WeightKernels(kernels_for(with_grad), ndims, [0] * len(params))

        with autograd_paused_with_np_shapes():
            present = [bool(copies) for copies in grads]
            return self._clip(names, Gradients(kernels_for(grads), present, weights))


def grad_global_norm(parameters: Parameters) -> float:
    """Measure the gradients, as GluonNLP's function of this name does.

    With several contexts, call ``trainer.allreduce_grads()`` first: one copy stands for all.

    Args:
        parameters: A block, parameters, (name, parameter) pairs or a dict of them.

    Returns:
        The joint 2-norm, in which each parameter counts once.

    Raises:
        TypeError: If it is given arrays, or a gradient is not of floats.

    Examples:
        >>> import mxnet as mx
        >>> from gradgate.mxnet import grad_global_norm
        >>> net = mx.gluon.nn.Dense(1, in_units=2, use_bias=False)
        >>> net.initialize()
        >>> net.weight.grad()[:] = mx.nd.array([[3, 4]])
        >>> grad_global_norm(net)
        5.0
    """
    grads = _collect(parameters)[2]
    with autograd_paused_with_np_shapes(), NUMPY.quiet():
        return float(_total_norm(kernels_for([copies[:1] for copies in grads])).value)


def clip_grad_global_norm(
    parameters: Parameters, max_norm: float, check_isfinite: bool = True
) -> tuple[float, float, bool]:
    """Divide the gradients, on all contexts, by ``ratio = max(1, norm / max_norm)``.

    Args:
        parameters: A block, parameters, (name, parameter) pairs or a dict of them.
        max_norm: The limit for the joint 2-norm.
        check_isfinite: Whether NaN or inf gives a warning and leaves all gradients as found.
            Otherwise they are divided anyway, as in GluonNLP.

    Returns:
        ``(norm, ratio, is_finite)``, with the norm before clipping.

    Raises:
        TypeError: If it is given arrays, or a gradient is not of floats.
        ValueError: If ``max_norm`` is negative or NaN.

    Examples:
        >>> import mxnet as mx
        >>> from gradgate.mxnet import clip_grad_global_norm
        >>> net = mx.gluon.nn.Dense(1, in_units=2, use_bias=False)
        >>> net.initialize()
        >>> net.weight.grad()[:] = mx.nd.array([[3, 4]])
        >>> clip_grad_global_norm(net, 2.0)
        (5.0, 2.5, True)
    """
    max_norm = checks.limit("max_norm", max_norm)
    grads = _collect(parameters)[2]
    with autograd_paused_with_np_shapes(), NUMPY.quiet():
        kernels = kernels_for(grads)
        total = _total_norm(kernels)
        finite, factor = bool(total.finite), total.factor_to(max_norm)
        if not finite and max_norm == math.inf:
            factor = np.float64(math.nan)  # inf / inf
        if check_isfinite and not finite:
            warn(
                "nan or inf is detected in the gradients, so they are left unclipped. Skip this "
                "update; gradgate.mxnet.Clipper names the parameters."
            )
        elif factor != 1:
            kernels.scale(kernels.backend.array(factor))
        ratio = 1 if factor == 1 else total.scale / max_norm * total.ratio
        return float(total.value), float(ratio), finite


def _total_norm(kernels: Kernels) -> Norms:
    """The total 2-norm, as NumPy scalars."""
    total = kernels.measure(2).joint(2)
    return Norms(NUMPY.xp, *kernels.backend.fetch([total.scale, total.ratio]))


def _collect(source: Any) -> tuple[Names, list[Parameter], list[Copies]]:
    """The distinct parameters with their names, and each one's gradient on all of its contexts."""
    if isinstance(source, Block):
        source = source.collect_params()
    if hasattr(source, "items"):  # MXNet 1's ParameterDict is not a Mapping
        source = list(source.items())
    items = as_list(source, lambda item: isinstance(item, Parameter | NDArray))
    if any(isinstance(item, NDArray) for item in items):
        raise TypeError(
            "Expected Gluon parameters, not arrays. Pass the block, or its collect_params()."
        )
    names, parameters = named(items, lambda item: isinstance(item, Parameter))
    grads = [[] if p.grad_req == "null" else _as_nd(p.list_grad()) for p in parameters]
    for name, parameter, copies in zip(names.first, parameters, grads, strict=True):
        if copies and (dtype := np.dtype(copies[0].dtype)).kind != "f":
            raise TypeError(
                f"The gradient of {name!r} has dtype {dtype}. Cast the parameter to float16, "
                'float32 or float64, or set its grad_req to "null".'
            )
        if len(copies) > 1 and was_never_reduced(parameter) and _differ(copies):
            raise ValueError(
                f"The gradient of {name!r} differs between its contexts, so its norm would be that "
                "of one share. Make the Trainer with update_on_kvstore=False, and call "
                "trainer.allreduce_grads(), then the clip, then trainer.update()."
            )
    return names, parameters, grads


def _differ(copies: Copies) -> bool:
    first = copies[0].asnumpy()
    return not all(np.array_equal(first, each.asnumpy(), equal_nan=True) for each in copies[1:])


def _as_nd(arrays: Sequence[NDArray]) -> Copies:
    """``mx.nd`` views, whichever of the two interfaces the arrays have."""
    return [array.as_nd_ndarray() if isinstance(array, ndarray) else array for array in arrays]
