"""What can be read off one node of an autograd graph. Much of it is private to PyTorch."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from gradgate.torch._private import with_only_subclass_dispatch

RESHAPES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias"}
)
MASKS = RESHAPES | {"Mul", "MaskedFill", "Where", "Neg"}
BY_CLASS = frozenset({"NllLoss", "NllLoss2D"})
LOSSES = BY_CLASS | {"MseLoss", "SmoothL1Loss", "HuberLoss", "SoftMarginLoss"}
LOSSES |= {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
"""Operators that have a ``reduction`` of their own."""

MEAN = 1  # at::Reduction::Mean

Edge = tuple[Any, int]
"""A node, or None for a constant, and which of its outputs is meant."""


def kind(node: Any) -> str:
    """Such as ``"Mean"`` for ``MeanBackward0``."""
    cls: Any = type(node)
    return _kind_of_class(cls)


@cache
def _kind_of_class(cls: type) -> str:
    return cls.__name__.partition("Backward")[0]


def inputs(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def is_divided_by_number(node: Any) -> bool:
    """By one that has no gradient."""
    return kind(node) == "Div" and inputs(node) == [node.next_functions[0][0]]


def is_mean(loss_node: Any) -> bool:
    return bool(loss_node._saved_reduction == MEAN)


def input_shape(node: Any) -> tuple[int, ...]:
    """That of the tensor which a ``mean``, a ``sum`` or a ``view`` was given."""
    return tuple(node._saved_self_sym_sizes)


def reduced_axes(node: Any) -> set[int]:
    """Of a ``mean`` or a ``sum``."""
    count = len(input_shape(node))
    axes = getattr(node, "_saved_dim", None) or range(count)
    return {_signed(axis) % max(count, 1) for axis in axes}


def ignored_label(node: Any) -> int:
    return _signed(node._saved_ignore_index)


def _signed(number: int) -> int:
    """PyTorch gives a negative one as an unsigned number."""
    return number - 2**64 if number >= 2**63 else number


def axis(node: Any) -> int:
    """That along which a ``select`` or an ``unbind`` has cut."""
    return int(node._saved_dim)


def output_shape(node: Any, number: int) -> list[int]:
    return node._input_metadata[number].shape  # type: ignore[no-any-return]


def is_one_number(node: Any, output: int) -> bool:
    return math.prod(output_shape(node, output)) == 1


def saved(node: Any, name: str) -> Any:
    """A value that the node keeps for its backward pass, or None if a hook has packed it.

    Unpacking would run a checkpointed block again, or use up another library's offloaded copy.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or _is_plain(raw):
        return getattr(node, f"_saved_{name}", None)
    return None if hasattr(raw, "unpack_hook") else _caught(node, name, raw)


def has_plain_tensors(function_node: Any) -> bool:
    """Whether those that a custom function has saved can be unpacked with no harm."""
    raws = function_node._raw_saved_tensors
    if not raws or hasattr(raws[0], "unpack_hook"):
        return all(map(_is_plain, raws))
    return _caught(function_node, "last", raws[-1]) is not None


def _is_plain(raw: Any) -> bool:
    hook = getattr(raw, "unpack_hook", False)
    return hook is None or getattr(hook, "__qualname__", "").startswith("save_on_cpu.")


def _caught(node: Any, name: str, raw: Any) -> torch.Tensor | None:
    """Older releases do not show a tensor's hooks, but refuse a second pair.

    That holds for ours too, so the node remembers the tensor for as long as it saves it.
    """
    if name not in node.metadata:
        found: list[torch.Tensor] = []
        with suppress(RuntimeError), with_only_subclass_dispatch():
            raw.register_hooks(lambda tensor: found.append(tensor.detach()), lambda _: found[0])
        if not found:
            return None
        node.metadata[name] = weakref.ref(found[0])
    return node.metadata[name]()  # type: ignore[no-any-return]
