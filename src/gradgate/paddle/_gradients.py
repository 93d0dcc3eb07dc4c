"""Collecting Paddle's gradients for the rules, and returning the results to Paddle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import paddle
from paddle.nn.clip import merge_selected_rows

from gradgate._core.interface import Gradients, WeightKernels
from gradgate._kernels import overlap
from gradgate._kernels.mixed import KernelPart, MixedKernels, PartKernels
from gradgate._kernels.native import NativeKernels
from gradgate.paddle._arrays import Operand
from gradgate.paddle._kernels import SparseRowKernels, kernels_for
from gradgate.paddle._private import values_of_rows

Pairs: TypeAlias = list[tuple[Any, Any]]
"""(parameter, gradient), as an optimizer hands them to its clip and takes them back."""


def is_tensor(item: Any) -> bool:
    return isinstance(item, paddle.Tensor | paddle.pir.Value)


def is_distributed(tensor: Any) -> bool:
    """Whether this is a tensor of Paddle's automatic parallelism."""
    return bool(tensor.is_dist())


def label(parameter: Any, position: int) -> str:
    """Paddle's name for a parameter, or its position if it is a nameless value in a graph."""
    return str(parameter.name if getattr(parameter, "has_name", True) else position)


class Collected:
    """The gradients of parameters that have ``need_clip``, each element counted once."""

    def __init__(self, names: Sequence[str], pairs: Pairs) -> None:
        self._names, self._pairs = names, pairs
        self._merged: dict[int, Any] = {}
        self._operands = [self._operand(index, *pair) for index, pair in enumerate(pairs)]
        self._owners = self._deduplicate()
        self.gradients = Gradients(
            self._kernels(), [operand is not None for operand in self._operands], self._weights
        )

    @property
    def has_sparse(self) -> bool:
        return bool(self._merged)

    def store_sparse(self) -> None:
        """Copy the sparse gradients back, since the kernels work on merged copies."""
        for index, merged in self._merged.items():
            self._pairs[index][1].copy_(merged, False)

    def results(self) -> Pairs:
        """The pairs that have a gradient. In a static graph, it is the kernels' output."""
        pairs = []
        for (parameter, grad), owner in zip(self._pairs, self._owners, strict=True):
            if not paddle.in_dynamic_mode() and (operand := self._operands[owner]) is not None:
                grad = operand.tensor
            pairs.append((parameter, grad))
        return [pair for pair in pairs if pair[1] is not None]

    def _operand(self, index: int, parameter: Any, grad: Any) -> Operand | None:
        if grad is None or getattr(parameter, "need_clip", True) is False:
            return None
        name, operand = self._names[index], Operand(grad)
        if not any(kind in operand.dtype for kind in ("float", "complex")):
            raise TypeError(f"Gradient {name!r} has dtype {operand.dtype}. Cast it to a float.")
        if grad.is_dense() if paddle.in_dynamic_mode() else grad.is_dense_tensor_type():
            return operand
        if not (paddle.in_dynamic_mode() and grad.is_selected_rows()):
            raise TypeError(
                f"Gradient {name!r} is neither dense nor the rows of an Embedding(sparse=True) in "
                "dynamic mode. Make it dense, or give its parameter need_clip=False."
            )
        self._merged[index] = merge_selected_rows(grad)
        return Operand(values_of_rows(self._merged[index]))

    def _deduplicate(self) -> list[int]:
        """Drop repeats of a gradient object. Returns the first index of each pair's gradient."""
        seen: dict[int, int] = {}
        owners = list(range(len(self._pairs)))
        for index, (_, grad) in enumerate(self._pairs):
            if self._operands[index] is not None:
                owners[index] = seen.setdefault(id(grad), index)
            if owners[index] != index:
                self._operands[index] = None
                self._merged.pop(index, None)
        return owners

    def _kernels(self) -> PartKernels:
        kernels = self._dense_kernels()
        disjoint = isinstance(kernels, NativeKernels) and kernels.disjoint()
        if paddle.in_dynamic_mode() and not disjoint and self._drop_duplicate_views():
            kernels = self._dense_kernels()
        if not self._merged:
            return kernels
        parts = [KernelPart(tuple(range(len(self._pairs))), kernels)]
        for index, merged in self._merged.items():
            height = self._pairs[index][0].shape[0]
            rows = SparseRowKernels(kernels_for([self._operands[index]]), merged.rows(), height)
            parts.append(KernelPart((index,), rows))
        return MixedKernels(len(self._pairs), parts, kernels.backend)

    def _dense_kernels(self) -> PartKernels:
        return kernels_for([None if i in self._merged else o for i, o in enumerate(self._operands)])

    def _drop_duplicate_views(self) -> bool:
        """Drop gradients that view the same elements as an earlier one. Returns whether any did."""
        views = [None if operand is None else _view(operand) for operand in self._operands]
        repeats = overlap.repeats(views, self._names, remedy="Pass a .clone().")
        for index in repeats:
            self._operands[index] = None
        return bool(repeats)

    def _weights(self) -> WeightKernels:
        parameters = [parameter for parameter, _ in self._pairs]
        weights = [
            None if operand is None or 0 in operand.shape else Operand(parameter)
            for parameter, operand in zip(parameters, self._operands, strict=True)
        ]
        ndims = [len(parameter.shape) for parameter in parameters]
        # A linear layer's weights are [in, out], and a convolution's [out, in, ...].
        return WeightKernels(kernels_for(weights), ndims, [int(ndim == 2) for ndim in ndims])


def _view(operand: Operand) -> overlap.View | None:
    if 0 in operand.shape:
        return None
    tensor, size = operand.tensor, operand.tensor.element_size()
    strides = tuple(stride * size for stride in tensor.strides)
    return overlap.View(
        tensor.data_ptr(), operand.shape, strides, size, operand.dtype, str(tensor.place)
    )
