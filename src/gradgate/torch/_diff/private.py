"""The private names of PyTorch that the recorder reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


class FlatPiece(NamedTuple):
    """A stretch of one of the model's tensors, within a parameter of FSDP1."""

    parameter: torch.Tensor
    name: str
    elements: int
    """Of the whole tensor."""
    first: int
    """The place in the whole tensor at which it begins."""
    within: slice


def plain_name(name: str) -> str:
    """The name without wrappers' parts. ``module`` is a common name, so only a prefix goes."""
    return _WRAPPERS.sub("", name).removeprefix("module.")


def flat_pieces(model: torch.nn.Module) -> Iterator[FlatPiece]:
    for prefix, module in model.named_modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is None:
            continue
        for index, info in enumerate(flat._shard_param_infos):
            name, count = f"{prefix}.{flat._fqns[index]}".lstrip("."), info.numel_in_shard or 0
            is_own = flat._params is not None  # use_orig_params
            at = 0 if is_own else info.offset_in_shard or 0
            yield FlatPiece(
                flat._params[index] if is_own else flat,
                name,
                flat._shapes[index].numel(),
                info.intra_param_start_idx or 0 if count else -1,
                slice(at, at + count),
            )


def outputs_of(node: Any) -> list[Any]:
    """The ``shape`` and ``dtype`` of each tensor that a node's operator gave."""
    return [each for each in getattr(node, "_input_metadata", ()) if not each.is_nested_tensor]


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def normalises_by_batch(node: Any) -> bool:
    return "BatchNorm" in type(node).__name__ and getattr(node, "_saved_training", False)


def axes_of(node: Any, count: int) -> set[int]:
    """Those that a reduction or a softmax runs over. A negative one comes as an unsigned number."""
    axes = getattr(node, "_saved_dim", None)
    listed = [axes] if isinstance(axes, int) else axes or range(count)
    return {(axis - 2**64 if axis >= 2**63 else axis) % count for axis in listed}
