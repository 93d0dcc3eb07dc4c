"""Ranks that all train on the same batches, or epochs that all have the same shuffle.

Under tensor parallelism the ranks are meant to have one batch, and some programs cut one batch
into a part for each rank. A loss over the gathered features of all ranks is the same on each.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from gradgate._log.wording import counted
from gradgate.torch._check.base import Check, Pair
from gradgate.torch._check.findings import Finding
from gradgate.torch._gradients import layout
from gradgate.torch._passes.containers import tensors_in
from gradgate.torch._watch.events import Backward, LoaderRun, Step
from gradgate.torch._watch.watcher import Watcher

_KEPT, _LEAST = 32, 2
"""The batches that the ranks compare."""
_NO_CHANCE = math.log(1e9)
_TENSORS, _ELEMENTS = 8, 256
_MOST_DATASETS = 16


@dataclass
class _Shuffles:
    """The epochs of one dataset, as one optimizer has had them."""

    optimizer: int
    last: LoaderRun
    where: str
    before: LoaderRun | None = None
    odds: list[float] = field(default_factory=list)
    """For each epoch between the first and the last, ``_odds_against`` its being a repeat."""

    def add(self, epoch: LoaderRun) -> None:
        if epoch is not self.last and len(self.odds) < _KEPT:
            self.odds = self.all_odds()
            self.before, self.last = self.last, epoch

    def all_odds(self) -> list[float]:
        latest = [] if self.before is None else [_odds_against(self.before, self.last)]
        return [*self.odds, *latest]

    @property
    def repeated(self) -> int:
        """The epochs that had the order of the one before, if most did, and not by chance."""
        odds = self.all_odds()
        repeated = sum(map(bool, odds))
        return repeated if 2 * repeated > len(odds) and sum(odds) >= _NO_CHANCE else 0


def _odds_against(before: LoaderRun, after: LoaderRun) -> float:
    """The logarithm of the odds against two shuffles that begin so alike, or 0 if they differ."""
    pairs = list(zip(before.first_rows, after.first_rows, strict=False))
    rows = [first for first, _ in pairs]
    is_in_order = len(rows) > 4 and rows == sorted(rows)
    if is_in_order or after.batch_size >= after.rows or any(a != b for a, b in pairs):
        return 0.0
    return sum(math.log(max(after.rows - drawn, 1)) for drawn in range(len(set(rows))))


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

    def after_batch(self, epoch: LoaderRun, batch: Any) -> None:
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
            known.add(epoch)
        elif len(self._shuffles) < _MOST_DATASETS and (known is None or not known.repeated):
            optimizer = step.optimizer_number  # another run begins, with a model of its own
            self._shuffles[epoch.dataset] = _Shuffles(optimizer, epoch, backward.place.where)

    def finding(self, updates: int) -> Finding | None:
        for known in self._shuffles.values():
            if known.repeated:
                is_distributed = "Distributed" in str(known.last.shuffler)
                return self._found(
                    known.where,
                    f"{known.last.shuffler} gave the rows in the order of the epoch before, in "
                    f"{known.repeated:,} of {counted(len(known.all_odds()) + 1, 'epoch')}.",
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
