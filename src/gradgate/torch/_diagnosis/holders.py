"""What may hold NaN or inf before a pass starts: the weights, the buffers and the batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gradgate._core.names import without_wrappers
from gradgate.torch._diagnosis.origins import Origin, worst_value
from gradgate.torch._diagnosis.sites import Site
from gradgate.torch._passes.containers import Kind, kind_of, name_of, walk
from gradgate.torch._private_ranks import fsdp2_gathered


def known_tensors(model: torch.nn.Module, batch: Any) -> Iterator[tuple[torch.Tensor, Origin]]:
    wholes = {shard: whole for whole, shard in fsdp2_gathered(model).items()}
    for held_by, named in ("weight", model.named_parameters()), ("buffer", model.named_buffers()):
        for name, tensor in named:
            name = without_wrappers(name)
            yield wholes.get(tensor, tensor), Origin(Site(name.rpartition(".")[0]), held_by, name)
    for name, value in _parts(batch):
        if isinstance(value, torch.Tensor):
            yield value, Origin(Site(), "input", name)


def nonfinite_array(batch: Any) -> Origin | None:
    """The first part of the batch that is no tensor, and holds NaN or inf."""
    for name, value in _parts(batch):
        if not isinstance(value, torch.Tensor) and not np.isfinite(value).all():
            return Origin(Site(), "input", name)
    return None


def nonfinite_rows(batch: Any, name: str | None) -> list[int]:
    """Those in which the part of this name holds NaN or inf."""
    tensor = torch.as_tensor(dict(_parts(batch)).get(name or "", 0.0))
    if not tensor.ndim or tensor.layout != torch.strided:
        return []
    return (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()


def holds_nan(batch: Any) -> bool:
    """Or inf. -inf is mostly a mask."""
    return any(
        worst_value(x) in ("NaN", "inf") if torch.is_tensor(x) else not np.all(x < np.inf)
        for _, x in _parts(batch)
    )


def has_graphs(batch: Any) -> bool:
    return any(kind_of(item) is Kind.GRAPH for _, item, _ in walk(batch))


def _parts(batch: Any) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and numbers that can be NaN, each named as Python would reach it."""
    for path, item, items in walk(batch):
        if isinstance(items, list) and items and all(isinstance(each, float) for each in items):
            yield name_of(path, "batch"), np.array(items)
        elif isinstance(item, torch.Tensor | float) or (
            isinstance(item, np.ndarray | np.floating) and item.dtype.kind in "fc"
        ):
            yield name_of(path, "batch"), item
