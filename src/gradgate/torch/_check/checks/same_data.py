"""Ranks that all train on the same batches, or epochs that all have the same shuffle.

Under tensor parallelism the ranks are meant to have one batch, and some programs cut one batch
into a part for each rank. A loss over the gathered features of all ranks is the same on each.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import torch

from gradgate.torch._check.base import Check, Pair
from gradgate.torch._check.findings import Finding, counted
from gradgate.torch._gradients import layout
from gradgate.torch._passes.containers import tensors_in
from gradgate.torch._watch.events import Backward, Epoch, Step
from gradgate.torch._watch.watcher import Watcher

_KEPT, _LEAST = 32, 2
"""The batches that the ranks compare."""
_LEAST_ROWS = 12
"""With fewer, two shuffles may be equal by chance."""
_TENSORS, _ELEMENTS = 8, 256
_MOST_DATASETS = 16


@dataclass
class _Shuffles:
    """The epochs of one dataset, as one optimizer has had them."""

    optimizer: int
    last: Epoch
    where: str
    epochs: int = 1
    repeated: int = 0


class SameData(Check):
    code, topic = "same-data", "data"

    def __init__(self, watcher: Watcher) -> None:
        self._shuffles: dict[int, _Shuffles] = {}
        self._seen: dict[str, list[Any]] = {
            "batches": [],
            "inputs": [],
            "losses": [],
            "gradients": [],
        }
        self._where = ""
        self._last: Backward | None = None

    def after_batch(self, epoch: Epoch, batch: Any) -> None:
        self._note_tensors("batches", batch)

    def before_wrapper(self, inputs: Any) -> None:
        self._note_tensors("inputs", inputs)

    def _note_tensors(self, kind: str, value: Any) -> None:
        if len(self._seen[kind]) < _KEPT and layout.running() and torch.is_grad_enabled():
            self._seen[kind].append(_fingerprint(value))

    def after_backward(self, backward: Backward, slots: Any) -> None:
        self._where, self._last = self._where or backward.place.where, backward
        if len(self._seen["losses"]) < _KEPT:
            self._seen["losses"].append(backward.loss)
            self._seen["gradients"].append(zlib.crc32(b"".join(slot.sample for slot in slots)))

    def after_step(self, step: Step) -> None:
        """Of optimizers that take turns, the first to step after a pass is taken for its owner."""
        backward, self._last = self._last, None
        if backward is None or (epoch := backward.epoch) is None or epoch.shuffler is None:
            return
        known = self._shuffles.get(epoch.dataset)
        if known is not None and (known.last is epoch or known.optimizer == step.optimizer_number):
            if known.last is not epoch:
                self._note_epoch(known, epoch)
        elif len(self._shuffles) < _MOST_DATASETS and (known is None or not known.repeated):
            optimizer = step.optimizer_number  # another run begins, with a model of its own
            self._shuffles[epoch.dataset] = _Shuffles(optimizer, epoch, backward.place.where)

    def _note_epoch(self, known: _Shuffles, epoch: Epoch) -> None:
        """Only once it has drawn enough rows, and if it has more than one batch."""
        rows = min(len(epoch.first_rows), len(known.last.first_rows))
        if rows >= _LEAST_ROWS and epoch.batch_size < epoch.rows:
            first = epoch.first_rows[:rows]
            known.repeated += first == known.last.first_rows[:rows] and first != sorted(first)
            known.epochs += 1
            known.last = epoch
        elif len(known.last.first_rows) < len(epoch.first_rows):
            known.last = epoch

    def finding(self, updates: int) -> Finding | None:
        for known in self._shuffles.values():
            if 2 * known.repeated > known.epochs - 1:
                is_distributed = "Distributed" in str(known.last.shuffler)
                return self._found(
                    known.where,
                    f"{known.last.shuffler} gave the rows in the order of the epoch before, in "
                    f"{known.repeated:,} of {counted(known.epochs, 'epoch')}.",
                    "call sampler.set_epoch(epoch) before each epoch."
                    if is_distributed
                    else "seed once, before the first epoch, and not in each or in validation.",
                )
        return None

    def shared(self) -> Any:
        return {**self._seen, "where": self._where}

    @classmethod
    def compare(cls, pair: Pair) -> Finding | None:
        def same(kind: str) -> list[Any]:
            both = list(zip(pair.first[kind], pair.second[kind], strict=False))
            are_equal = len(both) >= _LEAST and all(a == b and a is not None for a, b in both)
            return [a for a, _ in both] if are_equal else []

        def vary(prints: list[Any]) -> bool:
            return any(each != prints[0] for each in prints)

        batches, inputs = same("batches"), pair.first["inputs"]
        if pair.are_wrapped and any(inputs):
            are_uncut = vary(batches) and inputs[0] is not None and inputs[0][0] == batches[0][0]
            found = are_uncut or (same("inputs") and (vary(inputs) or same("losses")))
        else:
            may_be_same = batches or not any(pair.first["batches"])
            found = same("losses") and may_be_same and (pair.are_wrapped or same("gradients"))
        if not found:
            return None
        return cls._found(
            pair.first["where"],
            f"Ranks {pair.ranks} trained on the same batches, so the second added nothing.",
            "give the loader a DistributedSampler, or add the rank to the seed of the data.",
        )


def _fingerprint(value: Any) -> list[int] | None:
    """The rows of the first tensor, and a checksum of a sample of each."""
    tensors = [t for t in tensors_in(value) if type(t) is torch.Tensor and t.numel() > 1]
    tensors = [t.detach() for t in tensors if t.layout == torch.strided and not t.is_nested]
    samples = (t.flatten()[:: t.numel() // _ELEMENTS | 1].tolist() for t in tensors[:_TENSORS])
    return [len(tensors[0]), zlib.crc32(repr(list(samples)).encode())] if tensors else None
