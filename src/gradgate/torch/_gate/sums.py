"""The gradients that an update is made from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradgate._core.arrays import ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.interface import Gradients
from gradgate._core.names import Names
from gradgate._core.pending import Unscale
from gradgate._core.report import Report
from gradgate.torch._diagnosis.holders import holds_nan
from gradgate.torch._gradients.questions import Answer, Questions


class Sums:
    """A gate's closed window, a Trainer's sums, or an optimizer's ``.grad`` as it stands."""

    gradients: Gradients
    """``grads`` as the rules take them: whole over the ranks, with each element once."""
    waits = True
    """Whether deciding waits for the device. If not, a skip may have to happen on the device."""
    in_place = True
    """Whether ``grads`` are the parameters' ``.grad`` itself, where an optimizer would read it."""
    scale: torch.Tensor | None = None
    """The loss scale that the ranks must have in common."""
    batches = 0
    """The backward passes that this rank has made into them, where that is known."""
    drops = 0
    """The micro-batches that all ranks together have dropped. It is known after ``report``."""
    lost = 0.0
    """The share of the window's micro-batches that those are."""
    why_skipped: str | None = None
    """The wording of a skip's cause, where the report does not show it."""
    facts: Mapping[str, Any] = {}
    """For the log, beside the report."""
    held: Sequence[Any] = ()
    """The batches themselves, where the gate has run them."""
    spread = Answer(None)
    """What ``ShareCheck`` has found on all ranks."""
    is_spoiled = False
    """Set if a decision has failed, and these gradients can no longer make an update."""

    def __init__(
        self, names: Names, parameters: Sequence[torch.Tensor], grads: list[torch.Tensor | None]
    ) -> None:
        self.names, self.parameters, self.grads = names, parameters, grads
        self.questions = Questions()

    def check_answers(self) -> bool:
        """Raise if the answers rule the update out. Says whether all ranks' passes succeeded."""
        return True

    def unscale(self, backend: ArrayBackend) -> Unscale | None:
        """What turns them into the true gradients, if they are scaled or not yet a mean."""
        return None

    def loss(self) -> float:
        """Over all ranks, once the questions are answered. It is NaN where it is unknown."""
        return math.nan

    def report(self, outcome: Outcome) -> Report:
        """The rules' outcome, with what else is known of these gradients, such as the loss."""
        raise NotImplementedError

    def batches_hold_nan(self) -> bool:
        """On this rank, as far as is known. This may wait."""
        return any(map(holds_nan, self.held))

    def deliver(self) -> None:
        """Put the gradients into ``.grad``, if they are kept elsewhere."""

    def clear(self) -> None:
        """Free the gradients, unless that is the host's or the user's job."""
