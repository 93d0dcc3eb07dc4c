"""What may hold NaN or inf before a pass starts: the weights, the buffers and the batch."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gradgate._core.names import without_wrappers
from gradgate.torch._diagnosis.origins import Origin
from gradgate.torch._diagnosis.sites import Site
from gradgate.torch._private import fsdp2_gathered


def known_tensors(model: torch.nn.Module, batch: Any) -> Iterator[tuple[torch.Tensor, Origin]]:
    wholes = {shard: whole for whole, shard in fsdp2_gathered(model).items()}
    for held_by, named in ("weight", model.named_parameters()), ("buffer", model.named_buffers()):
        for name, tensor in named:
            name = without_wrappers(name)
            yield wholes.get(tensor, tensor), Origin(Site(name.rpartition(".")[0]), held_by, name)
    for name, value in _parts(batch, "batch"):
        if isinstance(value, torch.Tensor):
            yield value, Origin(Site(), "input", name)


def nonfinite_array(batch: Any) -> Origin | None:
    """The first part of the batch that is no tensor, and holds NaN or inf."""
    for name, value in _parts(batch, "batch"):
        if not isinstance(value, torch.Tensor) and not np.isfinite(value).all():
            return Origin(Site(), "input", name)
    return None


def nonfinite_rows(batch: Any, name: str | None) -> list[int]:
    """Those in which the part of this name holds NaN or inf."""
    tensor = torch.as_tensor(dict(_parts(batch, "batch")).get(name or "", 0.0))
    if not tensor.ndim or tensor.layout != torch.strided:
        return []
    return (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()


def _parts(item: Any, name: str, depth: int = 8) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and numbers that can be NaN, each named as Python would reach it."""
    if not depth:
        return
    if isinstance(item, torch.Tensor | float) or (
        isinstance(item, np.ndarray | np.floating) and item.dtype.kind in "fc"
    ):
        yield name, item
    elif isinstance(item, Mapping):
        for key, value in item.items():
            yield from _parts(value, f"{name}[{key!r}]", depth - 1)
    elif hasattr(item, "_fields") or dataclasses.is_dataclass(item):
        for field in getattr(item, "_fields", None) or [f.name for f in dataclasses.fields(item)]:
            yield from _parts(getattr(item, field), f"{name}.{field}", depth - 1)
    elif isinstance(item, list | tuple):
        if item and all(isinstance(each, float) for each in item):
            yield name, np.array(item)
        else:
            for index, value in enumerate(item):
                yield from _parts(value, f"{name}[{index}]", depth - 1)
    elif hasattr(item, "__dict__") and not callable(item) and not inspect.ismodule(item):
        for field, value in vars(item).items():
            yield from _parts(value, f"{name}.{field}", min(depth - 1, 3))
