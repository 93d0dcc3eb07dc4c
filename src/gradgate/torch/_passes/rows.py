"""A batch's rows: the first axis of its tensors, the graphs in it, or the samples in its lists."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate.torch._passes.containers import (
    Kind,
    items_of,
    kind_of,
    tensors_in,
    values_of,
    walk,
    with_each,
    with_items,
)


class NoRows(Exception):
    """A batch cannot be cut into rows. The message is the reason."""


class RowLayout(NamedTuple):
    """How a batch is made of rows."""

    size: int
    sample_lists: frozenset[int] = frozenset()
    """The ``id`` of each list that has one item for each row, as a detection model's lists have."""


def rows_of(batch: Any) -> RowLayout:
    counted = torch.Tensor if tensors_in(batch) else np.ndarray
    lengths = set(_lengths(batch, counted, frozenset()))
    if not lengths:
        raise NoRows("it has no tensor")
    lists = list(_lists_of_alike_items(batch, outermost=True))
    # Images of 3 channels beside a list of dicts with 3 boxes each look as if they had 3 rows.
    is_detection = len(lists) > 1 and any(isinstance(each[0], dict) for each in lists)
    for size in map(len, lists) if len(lengths) > 1 or is_detection else ():
        sample_lists = frozenset(id(each) for each in lists if len(each) == size)
        if set(_lengths(batch, counted, sample_lists)) == {size}:
            return RowLayout(size, sample_lists)
    if len(lengths) > 1:
        raise NoRows(f"its tensors have {sorted(lengths)} rows")
    return RowLayout(lengths.pop())


def count_rows(batch: Any) -> int:
    return rows_of(batch).size


def guess_rows(batch: Any) -> int | None:
    """As ``count_rows``; or else the rows of its first tensor, or the samples in a list."""
    with suppress(NoRows):
        return count_rows(batch)
    first = next((tensor for tensor in tensors_in(batch) if tensor.ndim), None)
    if first is not None:
        return len(first)
    is_list = isinstance(batch, Sized) and not isinstance(batch, tuple | Mapping | torch.Tensor)
    return len(batch) if is_list and getattr(batch, "ndim", 1) != 0 else None


class RowsForLen:
    """In the place of ``weight=len``, which of ``(inputs, targets)`` would always give 2."""

    def __init__(self) -> None:
        self._gives_samples = False

    def __call__(self, batch: Any) -> int:
        if kind_of(batch) is Kind.ARRAY or self._is_of_samples(batch):
            return len(batch)
        try:
            return count_rows(batch)
        except NoRows as error:
            if not _holds_arrays(batch) and not isinstance(batch, Mapping):
                return len(batch)
            raise _ambiguous(str(error)) from None

    def _is_of_samples(self, batch: Any) -> bool:
        if not isinstance(batch, list) or len(set(map(_form, batch))) != 1:
            return False
        if not isinstance(batch[0], torch.Tensor | np.ndarray) or not batch[0].ndim:
            return True
        if not self._gives_samples and len(batch) > 1:
            self._gives_samples = len(set(map(len, batch))) > 1
            if len({tuple(each.shape) for each in batch}) == 1:
                raise _ambiguous(f"its {len(batch)} tensors of one shape may be fields or samples")
        return self._gives_samples


def _ambiguous(reason: str) -> ValueError:
    return ValueError(
        f"weight=len cannot count the rows of this batch, as {reason}. Leave weight out, or say "
        "what to count, as in weight=lambda batch: len(batch[0])."
    )


def take_rows(batch: Any, chosen: slice | list[int]) -> Any:
    """A batch of the same form. A slice gives views, and a list gives copies."""
    return _taken(batch, chosen, rows_of(batch))


def _lengths(
    item: Any, counted: Any, sample_lists: frozenset[int], depth: int = 8
) -> Iterator[int]:
    if id(item) in sample_lists or (isinstance(item, counted) and item.ndim):
        yield len(item)
    elif _is_graph_batch(item):
        yield item.num_graphs
    elif depth and (items := items_of(item)) is not None:
        for value in values_of(items):
            yield from _lengths(value, counted, sample_lists, depth - 1)


def _lists_of_alike_items(item: Any, outermost: bool, depth: int = 4) -> Iterator[Any]:
    if not depth or not (items := items_of(item)) or _is_graph_batch(item):
        return
    if isinstance(items, list) and _holds_arrays(item) and len(set(map(_form, items))) == 1:
        # The outermost sequence is mostly [inputs, targets], unless it is a list of containers.
        if not outermost:
            yield item
            return
        if isinstance(item, list) and len(item) != 2 and kind_of(item[0]) is not Kind.ARRAY:
            yield item
            return
    for value in values_of(items):
        yield from _lists_of_alike_items(value, False, depth - 1)


def _form(item: Any) -> Any:
    if isinstance(item, torch.Tensor | np.ndarray):
        return item.ndim, item.dtype
    return type(item), tuple(item) if isinstance(item, dict) else ()


def _taken(item: Any, chosen: slice | list[int], rows: RowLayout) -> Any:
    kind = kind_of(item)
    if isinstance(item, torch.Tensor | np.ndarray):
        if item.ndim and len(item) != rows.size:
            raise NoRows(f"it has arrays of {rows.size} and of {len(item)} rows")
        return item[chosen] if item.ndim else item
    if _is_graph_batch(item):
        graphs = item.index_select(chosen)
        return sys.modules["torch_geometric.data"].Batch.from_data_list(graphs)
    if isinstance(shape := getattr(item, "batch_size", None), torch.Size) and shape:  # a TensorDict
        return item[chosen]
    if kind is Kind.ATOM:
        return item
    if kind is Kind.GRAPH or (items := items_of(item)) is None:
        raise NoRows(f"it holds a {type(item).__name__}")
    is_list_of_rows = isinstance(items, list) and len(items) == rows.size
    if id(item) in rows.sample_lists or (is_list_of_rows and not _holds_arrays(item)):
        parts = items[chosen] if isinstance(chosen, slice) else [items[i] for i in chosen]
        return tuple(parts) if isinstance(item, tuple) else with_items(item, parts)
    return with_each(item, items, lambda value: _taken(value, chosen, rows))


def _is_graph_batch(item: Any) -> bool:
    return kind_of(item) is Kind.GRAPH and hasattr(type(item), "from_data_list")


def _holds_arrays(item: Any) -> bool:
    return any(isinstance(each, torch.Tensor | np.ndarray) for _, each, _ in walk(item))
