"""The private names of PyTorch's dispatcher and autograd engine that watching operators needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gradgate.torch._private import TorchDispatchMode, schema_arguments

__all__ = ["TorchDispatchMode"]


def unwatched() -> AbstractContextManager[Any]:
    """Around operators of our own, which no dispatch mode should see."""
    return _disable_current_modes()


def running_node() -> Any:
    """The autograd node whose backward function this thread is in, if any."""
    return torch._C._current_autograd_node()


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def newest_node_number() -> int:
    """Autograd makes an operator's node before a dispatch mode sees the operator."""
    return int(torch.autograd._get_sequence_nr()) - 1


def function_of(node: Any) -> type | None:
    """The ``torch.autograd.Function`` that a node belongs to, unless it is an operator's."""
    return getattr(node, "_forward_cls", None)


def tensors_among(values: Any) -> Iterator[torch.Tensor]:
    """Those in an operator's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_among(value)


def is_view(operator: Any) -> bool:
    return getattr(operator, "is_view", False)


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments whose elements the operator may change."""
    given = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written(operator)]
    return list(tensors_among(given)) if given else []


@cache
def _written(operator: Any) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in getattr(operator, "tags", ()):
        return []
    return [
        (index, argument.name)
        for index, argument in enumerate(schema_arguments(operator))
        # Batch norm does not declare that it writes to its statistics.
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name.startswith("running_") and "backward" not in operator.name())
    ]


def values_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The plain, dense tensor with this one's numbers, if it has one."""
    if tensor.is_sparse:
        tensor = tensor._values()
    tensor = getattr(tensor, "_local_tensor", tensor)
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    return tensor


def storage_of(tensor: torch.Tensor) -> Any:
    """What a tensor and all its views have in common, or None if it has no plain memory."""
    values = values_of(tensor)
    return None if values is None else values.untyped_storage()


@contextmanager
def differentiating_score_mods() -> Iterator[None]:
    """Only the compiler finds what FlexAttention's ``score_mod`` refers to, as a learned bias.

    An eager pass would give that no gradient. So such a call is spelled out in plain operators.
    """
    from torch._higher_order_ops.flex_attention import math_attention
    from torch.nn.attention import flex_attention

    fused = vars(flex_attention)["flex_attention_hop"]

    def attend(query: Any, key: Any, value: Any, score_mod: Any, *others: Any) -> Any:
        with unwatched():
            first = query.new_zeros((), dtype=torch.int32)
            learns = score_mod(query.new_zeros(()), first, first, first, first).requires_grad
        return (math_attention if learns else fused)(query, key, value, score_mod, *others)

    vars(flex_attention)["flex_attention_hop"] = attend
    try:
        yield
    finally:
        vars(flex_attention)["flex_attention_hop"] = fused


def to_device_of(ddp: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments, moved as ``DistributedDataParallel.forward`` moves them."""
    if not ddp.device_ids:
        return args, kwargs
    device = torch.device(ddp.device_type, ddp.device_ids[0])
    moved = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    return moved[0][0], moved[1][0]
