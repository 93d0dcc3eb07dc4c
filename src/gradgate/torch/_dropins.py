"""``torch.nn.utils``' clipping functions, with their signatures, epsilon and treatment of NaN.

``foreach`` is accepted and has no effect: the kernels are chosen for each tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from gradgate._core import checks
from gradgate._core.interface import Kernels
from gradgate._core.names import as_list
from gradgate._core.norms import Norms
from gradgate._kernels.native import NativeKernels
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.aliases import distinct_kernels
from gradgate.torch._gradients.collect import grads_of, is_tensor
from gradgate.torch._gradients.dtensors import replicated_like, whole
from gradgate.torch._gradients.reduced import ReducedKernels
from gradgate.torch._gradients.shards import collect_shards
from gradgate.torch._kernels.arrays import as_tensor, to_backend
from gradgate.torch._kernels.dense import DenseKernels
from gradgate.torch._kernels.memory import Tensors
from gradgate.torch._kernels.native import table_of_grads

_EPS = 1e-6  # PyTorch's
_FLOAT32_MAX = torch.finfo(torch.float32).max

# A module is for FSDP1, whose parameters alone do not say how they are cut.
_Parameters: TypeAlias = torch.Tensor | Iterable[torch.Tensor] | torch.nn.Module


def clip_grad_norm_(
    parameters: _Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Multiply the gradients by ``min(1, max_norm / (norm + 1e-6))``, in place.

    This replaces ``torch.nn.utils.clip_grad_norm_``. The norm cannot overflow or underflow, counts
    each element once, and is whole over the shards of DTensors. As in PyTorch, NaN or inf spreads
    to all gradients unless ``error_if_nonfinite`` is set. ``Clipper`` and ``Gate`` prevent that.

    Args:
        parameters: A tensor, an iterable of them, or a module. Under ``FullyShardedDataParallel``
            it must be the wrapped module.
        max_norm: The limit, which is 0 or more.
        norm_type: The order of the norm, such as 2 or ``"inf"``.
        error_if_nonfinite: Whether to raise, and change nothing, if the norm is not finite.
        foreach: Accepted for compatibility. It has no effect.

    Returns:
        The joint norm of the gradients before clipping, as a 0-d tensor of at least float32.

    Raises:
        ValueError: If ``max_norm`` is negative or NaN, or the parameters are bare shards of
            ``FullyShardedDataParallel`` or DeepSpeed.
        RuntimeError: If ``error_if_nonfinite`` is set and a gradient holds NaN or inf.

    Examples:
        >>> import torch
        >>> from gradgate.torch import clip_grad_norm_
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_norm_([weight], 1.0)
        tensor(5.)
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    max_norm, ord = _limit("max_norm", max_norm), _order(norm_type)
    listed = _listed(parameters)
    if (norm := _clip_natively(listed, max_norm, ord)) is not None:
        return norm
    with torch.no_grad():
        grads, kernels = _gradients(listed, parameters, ord)
        with kernels.backend.quiet():
            total = _total(grads, kernels, ord, error_if_nonfinite)
            _scale(kernels, total, max_norm)
            return _result(total, listed if isinstance(kernels, ReducedKernels) else grads, kernels)


@torch.no_grad()
def get_total_norm(
    tensors: torch.Tensor | Iterable[torch.Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Measure the norm of all elements of ``tensors`` together.

    This replaces ``torch.nn.utils.get_total_norm``. No square overflows or underflows on the way.

    Args:
        tensors: A tensor or an iterable of them: the gradients themselves, and not their
            parameters. Any that is None is passed over.
        norm_type: The order of the norm, such as 2 or ``"inf"``.
        error_if_nonfinite: Whether to raise if the norm is not finite.
        foreach: Accepted for compatibility. It has no effect.

    Returns:
        A 0-d tensor of at least float32. For DTensors it is the same on every rank.

    Raises:
        TypeError: If an item is not a tensor.
        RuntimeError: If ``error_if_nonfinite`` is set and a tensor holds NaN or inf.

    Examples:
        >>> import torch
        >>> from gradgate.torch import get_total_norm
        >>> get_total_norm([torch.tensor([3e30]), torch.tensor([4e30])])
        tensor(5.0000e+30)
    """
    ord = _order(norm_type)
    listed = as_list(tensors, is_tensor)
    for index, item in enumerate(listed):
        if item is not None and not is_tensor(item):
            raise TypeError(f"Item {index} is a {type(item).__name__}. Pass tensors.")
    listed = [tensor for tensor in listed if tensor is not None]
    rounds, counted = layout.rounds(listed), list(listed)
    kernels = (
        collect_shards(listed, counted, rounds, ord == 2).kernels
        if rounds
        else distinct_kernels(counted)
    )
    with kernels.backend.quiet():
        return _result(_total(counted, kernels, ord, error_if_nonfinite), listed, kernels)


@torch.no_grad()
def clip_grads_with_norm_(
    parameters: _Parameters,
    max_norm: float,
    total_norm: torch.Tensor,
    foreach: bool | None = None,
) -> None:
    """Multiply the gradients by ``min(1, max_norm / (total_norm + 1e-6))``, in place.

    This replaces ``torch.nn.utils.clip_grads_with_norm_``, for a norm that is already measured.

    Args:
        parameters: A tensor, an iterable of them, or a module. Under ``FullyShardedDataParallel``
            it must be the wrapped module.
        max_norm: The limit, which is 0 or more.
        total_norm: The gradients' norm, as ``get_total_norm`` returns it.
        foreach: Accepted for compatibility. It has no effect.

    Raises:
        ValueError: If ``max_norm`` is negative or NaN, or ``total_norm`` is not one number.

    Examples:
        >>> import torch
        >>> from gradgate.torch import clip_grads_with_norm_, get_total_norm
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grads_with_norm_([weight], 1.0, get_total_norm([weight.grad]))
        >>> weight.grad
        tensor([0.6000, 0.8000])
    """
    max_norm = _limit("max_norm", max_norm)
    total_norm = torch.as_tensor(total_norm, dtype=None if is_tensor(total_norm) else torch.float64)
    if total_norm.numel() != 1:
        raise ValueError(
            f"total_norm has shape {tuple(total_norm.shape)}. Pass the one number that "
            "get_total_norm returns."
        )
    _, kernels = _gradients(_listed(parameters), parameters, None)
    with kernels.backend.quiet():
        _scale(kernels, _given(total_norm, kernels), max_norm)


@torch.no_grad()
def clip_grad_value_(
    parameters: _Parameters,
    clip_value: float,
    foreach: bool | None = None,
) -> None:
    """Clamp each element of the gradients to ±``clip_value``, in place.

    This replaces ``torch.nn.utils.clip_grad_value_``. It also takes sparse gradients, and clamps
    each part of a complex one. A NaN stays a NaN.

    Args:
        parameters: A tensor, an iterable of them, or a module.
        clip_value: The greatest magnitude, which is 0 or more.
        foreach: Accepted for compatibility. It has no effect.

    Raises:
        ValueError: If ``clip_value`` is negative or NaN.

    Examples:
        >>> import torch
        >>> from gradgate.torch import clip_grad_value_
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grad_value_([weight], 3.5)
        >>> weight.grad
        tensor([3.0000, 3.5000])
    """
    bound = _limit("clip_value", clip_value)
    _, kernels = _gradients(_listed(parameters), parameters, None)
    with kernels.backend.quiet():
        kernels.clamp(-bound, bound)


def _listed(source: Any) -> list[torch.Tensor]:
    if type(source) is list:
        return source
    is_module = isinstance(source, torch.nn.Module)
    return list(source.parameters()) if is_module else as_list(source, is_tensor)


def _clip_natively(parameters: Sequence[Any], max_norm: float, ord: float) -> torch.Tensor | None:
    """The usual case on the CPU, in Python floats. Any other is left alone, and gives None."""
    if ord <= 0 or torch.compiler.is_compiling() or layout.running():
        return None
    if (table := table_of_grads(parameters)) is None:
        return None
    scale, ratio = table.joint(ord)
    if not 0 < (norm := scale * ratio) < _FLOAT32_MAX:
        return None
    if norm + _EPS > max_norm:
        table.scale_all(max_norm / (norm + _EPS))
        torch.autograd.graph.increment_version(table.nonempty())
    dtype = torch.float64 if table.has_float64() else torch.float32
    return torch.scalar_tensor(norm, dtype=dtype, device="cpu")


def _gradients(
    parameters: Sequence[torch.Tensor], source: Any, ord: float | None
) -> tuple[Tensors, Kernels]:
    """The parameters' gradients, and their kernels. ``ord`` is the norm to come, if any."""
    grads = grads_of(parameters)
    if rounds := layout.rounds(parameters, source, for_norms=ord is not None):
        return grads, collect_shards(parameters, grads, rounds, ord == 2).kernels
    return grads, distinct_kernels(grads, parameters)


def _limit(name: str, value: Any) -> float:
    """PyTorch takes whatever ``float`` does, such as the text "1e-1" from a YAML file."""
    if type(value) is float and value >= 0:
        return value
    return checks.limit(name, float(value) if isinstance(value, (str, int)) else value)


def _order(norm_type: Any) -> float:
    if type(norm_type) is float and norm_type > 0:
        return norm_type
    return checks.number("norm_type", float(norm_type) if isinstance(norm_type, str) else norm_type)


def _total(tensors: Tensors, kernels: Kernels, ord: float, error_if_nonfinite: bool) -> Norms:
    if ord > 0:
        total = (
            kernels.joint(ord)
            if isinstance(kernels, NativeKernels)
            else kernels.measure(ord).joint(ord)
        )
    elif isinstance(kernels, ReducedKernels):
        raise ValueError(f"norm_type must be above 0 for sharded gradients, not {ord}.")
    else:
        # An order of 0 or less is not a norm, so PyTorch's own result is the definition.
        present = [tensor for tensor in tensors if tensor is not None]
        total = _given(torch.nn.utils.get_total_norm(present, ord), kernels)
    if error_if_nonfinite and not total.finite:
        raise RuntimeError(
            f"The total norm of order {ord} for gradients from `parameters` is non-finite, so it "
            "cannot be clipped. gradgate.torch.Clipper names the tensors, and can skip the step; "
            "error_if_nonfinite=False scales by the non-finite norm anyway."
        )
    return total


def _given(norm: torch.Tensor, kernels: Kernels) -> Norms:
    backend = kernels.backend
    scale = whole(norm).detach().reshape(()).to(torch.promote_types(norm.dtype, torch.float32))
    return Norms(backend.xp, to_backend(backend, scale), 1.0)


def _scale(kernels: Kernels, total: Norms, max_norm: float) -> None:
    factor = total.factor_to(max_norm, _EPS)
    if max_norm == math.inf:
        factor = total.xp.where(total.finite, factor, math.nan)  # inf / inf, as in PyTorch
    kernels.scale(factor)


def _result(total: Norms, tensors: Tensors, kernels: Kernels) -> torch.Tensor:
    if isinstance(kernels, NativeKernels):
        dtype = np.float64 if kernels.table.has_float64() else np.float32
        return torch.from_numpy(np.array(total.value, dtype))
    if isinstance(kernels, DenseKernels):  # which take no float64
        return as_tensor(total.value).float()
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    double = torch.float64 in dtypes or torch.complex128 in dtypes
    norm = as_tensor(total.value).to(torch.float64 if double else torch.float32)
    return replicated_like(norm, tensors) if isinstance(kernels, ReducedKernels) else norm
