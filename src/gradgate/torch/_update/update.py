"""What goes down the pipeline, and the interface of those who watch it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.pending import PendingGradients, Unscale
from gradgate._core.report import Report


class Update:
    """One update on its way through the stages, each of which fills in its own fields."""

    def __init__(
        self, names: Names, parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]
    ) -> None:
        # accumulate
        self.names, self.parameters, self.grads = names, parameters, grads

        # reduce
        self.gradients: Gradients
        """``grads`` as the rules take them: whole over the ranks, with each element once."""
        self.unscale: Unscale | None = None
        """What turns them into the true gradients, if they are scaled or not yet a mean."""
        self.in_place = True
        """Whether they are the parameters' ``.grad`` itself, as a factor's taker would read it."""

        # decide
        self.pending: PendingGradients | None = None
        self.report: Report
        self.skip: Array | bool = False
        """An array, where it could not be read without waiting for the device."""
        self.factors: Array | None = None
        """What the step must still multiply by: one for all (0-d), one for each, or None."""

        # step
        self.stepped: list[Any] = []
        """The optimizers that are done."""
        self.stepped_parameters: list[torch.Tensor] = []
        """Those that the next optimizer had finished, if it has failed."""
        self.torn: str | None = None
        """Why the update can be neither finished nor taken back, if a failure has left it so."""

        # observe
        self.error: BaseException | None = None
        """The first that an observer raised. The later observers are still called."""

    @property
    def has_begun(self) -> bool:
        """Whether any weight or any state of an optimizer has changed."""
        return bool(self.stepped or self.stepped_parameters or self.torn)


class Observer:
    """Sees each micro-batch and each step. A subclass overrides the calls that it needs."""

    def before_batch(self, opens: bool) -> None:
        """Before a micro-batch's backward pass. It may raise, which changes nothing."""

    def after_batch(self, loss: torch.Tensor, weight: float) -> None:
        """After it, with its gradients added to the window's."""

    def verify(self) -> None:
        """Raise or warn if the window must not be used as it is."""

    def before_step(self, update: Update) -> None:
        """The decision is made, and no weight has changed. Called again if the step is retried."""

    def after_update(self, update: Update) -> None:
        """The update has been applied, or skipped."""

    def close(self) -> None:
        """No more updates will come."""
