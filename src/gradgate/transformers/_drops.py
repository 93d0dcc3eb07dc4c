"""Leaving out the micro-batches whose loss is not finite, in the Trainer's own accumulation."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from gradgate.torch._passes import graphs
from gradgate.torch._private import fsdp2_gathered
from gradgate.transformers._private import count_labels
from gradgate.transformers._sums import Dropped

_IGNORED_LABEL = -100


class Dropper:
    """The Trainer has divided each loss for the whole window, which is put right afterwards."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._labels: list[dict[str, Any]] = []
        self._dropped: list[int] = []
        self._total: Any = None

    def before_batch(self, inputs: Any, total: Any) -> None:
        """``total`` is the Trainer's count of the window's labels, if it divides by that."""
        keys = ("labels", "shift_labels") if isinstance(inputs, Mapping) else ()
        self._labels.append({key: inputs[key] for key in keys if key in inputs})
        self._total = total

    def backward(self, call: partial[Any]) -> None:
        loss, model = call.args[0], self._trainer.model
        if loss.isfinite().all():
            call()
            return
        self._dropped.append(len(self._labels) - 1)
        if self._trainer.accelerator.num_processes > 1:  # the others wait for this pass
            graphs.backward_with_zeros([loss], [*model.parameters(), *fsdp2_gathered(model)], {})

    def close_window(self) -> Dropped:
        (labels, dropped), self._labels, self._dropped = (self._labels, self._dropped), [], []
        if not (drops := self._over_ranks(len(dropped), "sum")):
            return Dropped()
        if self._total is None:
            share = 1 - len(dropped) / len(labels)
        else:
            for position in dropped:
                pairs = labels[position].items()
                labels[position] = {k: torch.full_like(v, _IGNORED_LABEL) for k, v in pairs}
            kept, total = count_labels(self._trainer, labels), self._total.sum()
            share = float(kept.sum() / total) if total else 0.0
        return Dropped(dropped, round(drops), self._over_ranks(share, "mean"))

    def _over_ranks(self, value: float, reduction: str) -> float:
        accelerator = self._trainer.accelerator
        if accelerator.num_processes == 1:
            return value
        return float(
            accelerator.reduce(torch.tensor(float(value), device=accelerator.device), reduction)
        )
