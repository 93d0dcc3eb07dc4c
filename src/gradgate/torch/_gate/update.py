"""What goes down the pipeline, and the interface of those who watch it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from gradgate._core.arrays import Array
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.norms import Norms
from gradgate._core.pending import PendingGradients
from gradgate._core.record import Record
from gradgate._core.report import Report


class Answer:
    """A tensor of at most one axis, until the update's wait makes it a NumPy array."""

    def __init__(self, value: Any) -> None:
        self.value = value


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
        self.in_place = True
        """Whether they are the parameters' ``.grad`` itself, as a factor's taker would read it."""

        # verify
        self._answers: list[Answer] = []

        # decide
        self.pending: PendingGradients | None = None
        self.report: Report
        self.drops = 0
        """The micro-batches that all ranks together have dropped from the window."""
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

    @cached_property
    def norms(self) -> Norms:
        """The 2-norms of ``gradients``, which are measured once for all stages."""
        kernels = self.gradients.kernels
        with kernels.backend.quiet():
            return kernels.measure(2)

    @property
    def record(self) -> Record:
        """The fields of ``report``, to which an observer may add."""
        return self.report._record()

    def names_of(self, parameters: Sequence[torch.Tensor]) -> list[str]:
        ids = set(map(id, parameters))
        return [n for n, p in zip(self.names.first, self.parameters, strict=True) if id(p) in ids]

    def ask(self, values: torch.Tensor) -> Answer:
        """Have these fetched in the one wait that deciding takes."""
        self._answers.append(Answer(values))
        return self._answers[-1]

    def questions(self) -> list[torch.Tensor]:
        return [answer.value for answer in self._answers]

    def answer(self, values: Sequence[Array]) -> None:
        for answer, value in zip(self._answers, values, strict=True):
            answer.value = value

    @property
    def has_begun(self) -> bool:
        """Whether any weight or any state of an optimizer has changed."""
        return bool(self.stepped or self.stepped_parameters or self.torn)


class Observer:
    """Sees each micro-batch and each step. A subclass overrides the calls that it needs."""

    def before_batch(self, opens: bool) -> None:
        """Before a micro-batch's backward pass. It may raise, which changes nothing."""

    def after_batch(self, loss: torch.Tensor | None, weight: float) -> None:
        """After it, with its gradients added to the window's."""

    def before_update(self, flushed: bool) -> None:
        """The window is closed, and its gradients are as the last micro-batch left them."""

    def verify(self, update: Update) -> None:
        """They are reduced. Raise or warn if they must not be used, or ask for values to check."""

    def before_step(self, update: Update) -> None:
        """The decision is made, and no weight has changed. Called again if the step is retried."""

    def after_update(self, update: Update) -> None:
        """The update has been applied, or skipped."""

    def close(self) -> None:
        """No more updates will come."""
