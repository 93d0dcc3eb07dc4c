"""What a backward pass's graph says of its precision, and of operations that mix rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradgate.torch._diff import private
from gradgate.torch._diff.tensors import dtype_name
from gradgate.torch._passes.nodes import RESHAPES, inputs, kind

_LINEAR = RESHAPES | {"Add", "Sub", "Rsub", "Neg", "Stack", "Cat", "Mean", "Sum", "_DDPSink"}
_ACROSS = {"Mean", "Sum", "Std", "Var", "Logsumexp", "Logcumsumexp", "Softmax", "LogSoftmax"}
_KINKS = {
    "Relu",
    "Threshold",
    "LeakyRelu",
    "PreluKernel",
    "Hardtanh",
    "MaxPool2DWithIndices",
    "Topk",
}


def dtypes_in(nodes: Sequence[Any], devices: set[str]) -> set[str]:
    found = {each.dtype for node in nodes for each in private.outputs_of(node)}
    for node in filter(private.is_compiled, nodes):  # which hides its operators
        found.update(tensor.dtype for tensor in node.saved_tensors if tensor is not None)
    names = set(map(dtype_name, found))
    if "cuda" in devices:
        convolves = any(kind(node) in ("Convolution", "CudnnRnn") for node in nodes)
        if convolves or _multiplies_coarsely():  # cuDNN uses TF32 by default
            names.add("tensorfloat32")
    return names


def _multiplies_coarsely() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(getattr(matmul, "fp32_precision", None) == "tf32" or matmul.allow_tf32)


def kinks_in(nodes: Sequence[Any]) -> int:
    """The elements of the smallest operation whose gradient jumps with its input, or 0."""
    outputs = (each for node in nodes if kind(node) in _KINKS for each in private.outputs_of(node))
    return min((math.prod(each.shape) for each in outputs), default=0)


def mixes_in(nodes: Sequence[Any]) -> set[str]:
    """Each as ``kind:rows``. One mixes rows if its size changes with the batch's.

    That is batch norm, a table of all pairs, or a reduction over the first axis that the loss is
    not linear in.
    """
    found, linear = set(), _linear_part(nodes[0]) if nodes else set()
    for node in nodes:
        for shape in (each.shape for each in private.outputs_of(node)[:1]):
            if private.normalises_by_batch(node):
                found.add(f"batch norm:{shape[0]}")
            elif len(shape) in (2, 3) and shape[0] == shape[1] > 1 and kind(node) != "Bmm":
                found.add(f"pairs:{shape[0]}")
        if kind(node) in _ACROSS and node not in linear and inputs(node):
            below = private.outputs_of(inputs(node)[0])
            if below and (shape := below[0].shape) and 0 in private.axes_of(node, len(shape)):
                found.add(f"{kind(node)}:{shape[0]}")
    return found


def _linear_part(root: Any) -> set[Any]:
    found, waiting = {root}, [root]
    for node in waiting:
        below = inputs(node)
        if kind(node) in _LINEAR or (kind(node) in ("Mul", "Div") and len(below) == 1):
            waiting += [each for each in below if each not in found]
            found.update(below)
    return found
