"""A language model whose target at each position is the token after the next.

Heads that predict several tokens do that on purpose, beside one that predicts the next.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradgate.torch._check.graphs import GraphCheck
from gradgate.torch._passes.nodes import BY_CLASS, inputs, kind, saved
from gradgate.torch._watch.events import LoaderRun
from gradgate.torch._watch.watcher import Watcher

_LEAST_TARGETS = 6
_MOST_DEPTH = 12
_READ_AHEAD = 33
"""The Trainer reads a whole window before its first pass, and Accelerate one batch more."""


class LabelsShiftedTwice(GraphCheck):
    code = "labels-shifted-twice"

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(watcher)
        self._read: deque[torch.Tensor] = deque(maxlen=_READ_AHEAD)
        """The last batches' tokens, for an embedding that is frozen, and so not in the graph."""

    def after_batch(self, epoch: LoaderRun, batch: Any) -> None:
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if torch.is_tensor(tokens) and "labels" in batch and torch.is_grad_enabled():
            self._read.append(tokens)

    def look(self, nodes: Sequence[Any]) -> tuple[Any, str, str] | None:
        losses = [node for node in nodes if kind(node) in BY_CLASS]
        if not losses or any(map(_drops_first_logits, losses)):
            return None
        found = [saved(node, "indices") for node in nodes if kind(node) == "Embedding"]
        tokens = [each for each in found[:_READ_AHEAD] or list(self._read) if each is not None]
        for loss in losses:
            if (targets := saved(loss, "target")) is None:
                return None
            offsets = {offset for each in tokens for offset in _offsets(each, targets)}
            if offsets != {2}:
                return None
        return (
            losses[0],
            "The target at each position is the input two places on, and not the next one. The "
            "labels were shifted both before the model and in it.",
            "shift them once. A model of Transformers does so itself: pass labels=input_ids.",
        )


def _offsets(tokens: torch.Tensor, targets: torch.Tensor) -> Iterator[int]:
    """Those of 0, 1 and 2 by which nearly all targets are ahead of these inputs."""
    if tokens.ndim != 2 or not tokens.numel():
        return
    tokens, targets = tokens.cpu(), targets.cpu()
    for time_first in (False, True):
        rows, length = tokens.shape[::-1] if time_first else tokens.shape
        if targets.numel() not in (rows * length, rows * (length - 1)):
            continue
        given = tokens.T if time_first else tokens
        wanted = targets.reshape(-1, rows).T if time_first else targets.reshape(rows, -1)
        for offset in range(3):
            width = max(min(wanted.shape[1], length - offset), 0)
            ahead, own = given[:, offset : offset + width], wanted[:, :width]
            count = int((own >= 0).sum())
            if count >= _LEAST_TARGETS and int((own == ahead).sum()) >= 0.95 * count:
                yield offset


def _drops_first_logits(node: Any) -> bool:
    for _ in range(_MOST_DEPTH):
        if kind(node) == "Slice" and saved(node, "start"):
            return True
        if kind(node) == "Addmm":  # its first input is the bias
            node = node.next_functions[1][0]
        elif node is not None:
            node = next(iter(inputs(node)), None)
    return False
