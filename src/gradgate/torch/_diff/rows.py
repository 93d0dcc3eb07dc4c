"""Fingerprints of the rows that each backward pass is about.

They are taken from the model's inputs, as a loader may read ahead or serve validation, and many
scripts have none. Each is left on the graph, so only those count that a loss was computed from.
"""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradgate._diff.runs import MOST_ROWS
from gradgate.torch._passes.containers import tensors_in

_KEY, _OUTPUTS_KEY = "gradgate rows", "gradgate outputs"
_MOST_BATCHES = 1024
_LABELS = ("labels", "label", "targets", "target", "y")

Fingerprint = tuple[int, int, int, list[list[int]]]
"""As the fields of ``Rows``."""


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """Numbers count as bfloat16 would hold them, so that a cast changes nothing."""
    tensor = tensor.detach().reshape(len(tensor), -1).cpu()
    if tensor.is_floating_point():
        tensor = tensor.bfloat16().contiguous().view(torch.int16)
    else:
        tensor = tensor.long().contiguous()
    rows = tensor.numpy()
    wholes = list(map(zlib.crc32, rows))
    if len(rows) > MOST_ROWS:
        return len(rows), rows.size, sum(wholes), []
    # Padding depends on the longest row of a batch. It is a run of one value at either end.
    ends = rows.shape[1] - np.argmax(rows[:, ::-1] != rows[:, -1:], 1)
    starts = np.argmax(rows != rows[:, :1], 1)
    hashes = [
        [whole, zlib.crc32(row[:end]), zlib.crc32(row[start:])]
        for whole, row, start, end in zip(wholes, rows, starts, ends, strict=True)
    ]
    return len(rows), rows.size, sum(wholes), hashes


class RowReader:
    def __init__(self) -> None:
        self._labels: OrderedDict[int, Fingerprint] = OrderedDict()
        """Those of recent batches, by the hash of their inputs."""

    def note_batch(self, batch: Any) -> None:
        inputs, labels = _inputs_and_labels(batch)
        if inputs is not None and labels is not None:
            self._labels[fingerprint(inputs)[2]] = fingerprint(labels)
            if len(self._labels) > _MOST_BATCHES:
                self._labels.popitem(last=False)

    def note_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        """A model has been called, and not by another module."""
        nodes = [t.grad_fn for t in tensors_in(output) if t.grad_fn is not None]
        inputs, labels = _inputs_and_labels([*args, kwargs])
        if not nodes or inputs is None or inputs.grad_fn is not None:
            return
        found = [("inputs", *(own := fingerprint(inputs)))]
        if (loaded := self._labels.get(own[2])) is not None:
            found.append(("labels of the loader", *loaded))
        elif labels is not None and not labels.is_floating_point():  # or it may be a hidden state
            found.append(("labels of the call", *fingerprint(labels)))
        for node in nodes:
            node.metadata[_KEY] = found  # type: ignore[index]

    def note_output(self, output: Any) -> None:
        """Its exact bits, whatever the order of its rows."""
        tensor = next((t for t in tensors_in(output) if _has_rows(t) and t.grad_fn), None)
        if tensor is not None:
            rows = (row.float().cpu().contiguous().numpy() for row in tensor.detach().unsqueeze(1))
            tensor.grad_fn.metadata[_OUTPUTS_KEY] = sum(map(zlib.crc32, rows))  # type: ignore[index,union-attr]

    def outputs_under(self, nodes: Sequence[Any]) -> int:
        return sum(node.metadata.get(_OUTPUTS_KEY, 0) for node in nodes)

    def rows_under(self, nodes: Sequence[Any]) -> list[Any]:
        calls = {id(found): found for node in nodes if (found := node.metadata.get(_KEY))}
        return [each for found in calls.values() for each in found]


def _inputs_and_labels(batch: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """By their keys where they have any, and otherwise the first tensor and the second."""
    named: dict[str, Any] = {}
    plain = []
    for item in batch if isinstance(batch, list | tuple) else [batch]:
        if isinstance(item, Mapping):
            named |= {str(key): value for key, value in item.items()}
        else:
            plain += tensors_in(item)
    labels = [named.pop(key) for key in _LABELS if key in named]
    keys = sorted(named, key=lambda key: (not key.startswith("input"), "mask" in key, key))
    inputs = next(filter(_has_rows, plain + tensors_in([named[key] for key in keys])), None)
    others = filter(_has_rows, tensors_in(labels) + plain[1:])
    if inputs is None:
        return None, None
    return inputs, next((t for t in others if len(t) == len(inputs) and t is not inputs), None)


def _has_rows(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    is_odd = tensor.is_nested or tensor.is_meta or tensor.is_complex() or tensor.is_quantized
    return is_plain and not is_odd and tensor.ndim > 0 and tensor.numel() > 0
