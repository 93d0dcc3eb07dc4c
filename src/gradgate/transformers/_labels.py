"""``num_items_in_batch``, made to count the labels that the loss is a sum over."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from gradgate.transformers import _private

IGNORED = -100


class LabelCount:
    """The Trainer guesses from the model's class whether each row's first label is predicted."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.surplus = 0
        """How often the Trainer counts such a label, less how often the loss does: 1, 0 or -1."""
        self._last: tuple[Any, Any] = None, None
        self._batches = self._given = self._true = None

    def note(self, count: partial[Any]) -> Any:
        """Around each call of the Trainer's own count."""
        self._last = count.args[0] if count.args else count.keywords["batch_samples"], count()
        return self._last[1]

    def start_window(self) -> None:
        (self._batches, self._given), self._true = self._last, None

    @property
    def differs(self) -> Any:
        """Whether this window's count was wrong. It may be on a device."""
        return self._true is not None and torch.as_tensor(self._true != self._given).any()

    def of_window(self, total: Any) -> Any:
        """All ranks call it together, the first time. A subclass's own total is left alone."""
        if not self.surplus or total is None or total is not self._given:
            return total
        if self._true is None:
            batches = list(map(self._as_predicted, self._batches or ()))
            self._true = self._trainer._get_num_items_in_batch(batches, self._trainer.args.device)
        return self._true

    def of_batch(self, batch: Any, total: Any) -> torch.Tensor:
        return _private.count_own_labels(self._trainer, self._as_predicted(batch), total)

    def at_most(self, batch: Any, total: Any) -> torch.Tensor:
        """A number that is 0 only if the batch is known to have no labels."""
        if total is not None:
            return torch.as_tensor(self.of_window(total)).sum()
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        return labels.ne(IGNORED).sum() if isinstance(labels, torch.Tensor) else torch.tensor(1)

    def _as_predicted(self, batch: Any) -> Any:
        if not self.surplus or (labels := token_labels(batch)) is None:
            return batch
        if self.surplus < 0:
            return {**batch, "labels": torch.nn.functional.pad(labels, (1, 0), value=IGNORED)}
        return {**batch, "labels": batch.get("shift_labels", labels[:, 1:])}


def token_labels(batch: Any) -> torch.Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    is_by_token = isinstance(labels, torch.Tensor) and labels.ndim == 2 and labels.numel() > 0
    return labels if is_by_token and not labels.is_floating_point() else None  # type: ignore[union-attr]


def labelled_at(batch: Any, columns: list[int] | slice) -> dict[str, Any]:
    """The batch with labels in these columns alone."""
    labels = torch.full_like(batch["labels"], IGNORED)
    labels[:, columns] = batch["labels"].max().clamp(min=0)
    return {**batch, "labels": labels}


def counts_first_labels(trainer: Any, batch: Any, total: Any) -> bool | None:
    """Whether the Trainer does. None if it counts something else than ``labels``."""
    full = labelled_at(batch, slice(None))
    if "shift_labels" in full:
        full["shift_labels"] = torch.full_like(full["shift_labels"], IGNORED)
    count = round(float(_private.count_own_labels(trainer, full, total)))
    return {full["labels"].numel(): True, full["labels"][:, 1:].numel(): False}.get(count)
