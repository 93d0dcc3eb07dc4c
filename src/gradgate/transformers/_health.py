"""``health=N`` in the Trainer's own accumulation."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from gradgate.torch._guards.health import HealthMonitor
from gradgate.transformers._private import count_own_labels


class BatchMeter:
    """Works out what the Trainer multiplies each mean loss by, which the monitor divides by."""

    def __init__(self, trainer: Any, monitor: HealthMonitor, replicas: int) -> None:
        self._trainer, self.monitor, self._replicas = trainer, monitor, replicas
        self._weight = self._share = 0.0

    def before_batch(self, inputs: Any, total: Any) -> None:
        """``total`` is the Trainer's count of the window's labels, if it divides by that."""
        trainer = self._trainer
        if not self.monitor.is_due:
            return
        if total is None:
            self._weight, self._share = 1.0, 1 / trainer.current_gradient_accumulation_steps
            return
        self._weight = count_own_labels(trainer, inputs)
        replicas = self._replicas if trainer.args.average_tokens_across_devices else 1
        self._share = self._weight and self._weight / float(total.sum()) * replicas

    def measuring(self, position: int, scale: torch.Tensor | None) -> AbstractContextManager[None]:
        if not self.monitor.is_due:
            return nullcontext()
        return self.monitor.measuring(position, self._weight, [self._share], scale)
