"""Where the pipeline gets its gradients from."""

from __future__ import annotations

from gradgate._core.engine import Outcome
from gradgate._core.report import Report
from gradgate.torch._update.update import Update


class GradientSource:
    """A gate's window, a Trainer's sums, or an optimizer's ``.grad`` as it stands."""

    waits = True
    """Whether ``report`` fetches its values. If not, a skip may have to happen on the device."""

    def accumulate(self) -> Update:
        """Start an update from this rank's sums."""
        raise NotImplementedError

    def reduce(self, update: Update) -> None:
        """Make the gradients whole over the ranks, and say how they are to be unscaled."""
        raise NotImplementedError

    def report(self, update: Update, outcome: Outcome) -> Report:
        """The rules' outcome, with what the source knows besides, such as the loss."""
        raise NotImplementedError

    def deliver(self) -> None:
        """Put the gradients into ``.grad``, if they are kept elsewhere."""

    def discard(self) -> None:
        """Give up gradients that can no longer make an update."""
