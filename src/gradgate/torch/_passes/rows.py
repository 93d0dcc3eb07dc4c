"""The tensors in a batch, and its rows: the first axis of all of them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_SCALARS = (str, bytes, int, float, bool, np.generic, type(None), torch.dtype, torch.device)


class NoRows(Exception):
    """A batch cannot be cut into rows. The message is the reason."""


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | tuple | list):
        items = batch.values() if isinstance(batch, Mapping) else batch
        if not (isinstance(batch, list) and batch and isinstance(batch[0], str | int | float)):
            for item in items:
                yield from tensors_in(item)


def disposable(batch: Any) -> Any:
    """A shallow copy of a mapping, so that ``batch.pop("labels")`` leaves it fit to run again."""
    return copy.copy(batch) if isinstance(batch, MutableMapping) else batch


def count_rows(batch: Any) -> int:
    lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    if len(lengths) != 1:
        raise NoRows(f"its tensors have {sorted(lengths)} rows" if lengths else "it has no tensor")
    return lengths.pop()


def take_rows(batch: Any, chosen: slice | list[int]) -> Any:
    """A batch of the same form. A slice gives views, and a list gives copies."""
    return _taken(batch, chosen, count_rows(batch))


def _taken(item: Any, chosen: slice | list[int], rows: int) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray):
        if item.ndim and len(item) != rows:
            raise NoRows(f"it has arrays of {rows} and of {len(item)} rows")
        return item[chosen] if item.ndim else item
    if isinstance(item, Mapping):
        result = copy.copy(item) if isinstance(item, MutableMapping) else {}
        for key, value in item.items():
            result[key] = _taken(value, chosen, rows)
        return result
    if isinstance(item, tuple | list):
        if len(item) == rows and not _holds_arrays(item):  # as a loader collates text
            parts = list(item[chosen]) if isinstance(chosen, slice) else [item[i] for i in chosen]
            return parts if isinstance(item, list) else tuple(parts)
        parts = [_taken(each, chosen, rows) for each in item]
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    if isinstance(item, _SCALARS):
        return item
    raise NoRows(f"it holds a {type(item).__name__}")


def _holds_arrays(item: Any) -> bool:
    if isinstance(item, Mapping | tuple | list):
        return any(map(_holds_arrays, item.values() if isinstance(item, Mapping) else item))
    return isinstance(item, torch.Tensor | np.ndarray)
