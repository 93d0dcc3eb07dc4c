"""A gate inside a training loop that is somebody else's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim import Optimizer

from gradgate.torch._update.gate import Gate


class HostedGate(Gate):
    """The host runs the loader, and may want the optimizers stepped in a way of its own."""

    @property
    def has_window(self) -> bool:
        return self._window is not None

    def step_through(self, step: Callable[[Optimizer], object], watched: bool) -> None:
        """Have ``step`` step each optimizer. If ``watched``, ``.grad`` is final by then."""
        self._optimizers.step_one = step
        self._optimizers.take_factors &= not watched

    def start_at(self, updates: int) -> None:
        self._updates = updates

    def follow(self, epochs: int, index: int, left: int | None) -> None:
        """Before each forward pass: the epochs finished, the batch, and those left including it."""
        self._epochs.follow(epochs, index, left)
        self._expect()

    def even_out(self) -> None:
        """Give every replica the mean of their open sums, which leads to the same update."""
        with torch.no_grad():
            self._sums.collect(self._replicas)

    def leave(self) -> None:
        """Close, but leave the gradients: the host has saved them, or is on its way to a crash."""
        self._closed = True
        self._replicas.restore()
        if self._log is not None:
            self._log.close()
