"""Where the pipeline gets its gradients from."""

from __future__ import annotations

from gradgate._core.arrays import ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.pending import Unscale
from gradgate._core.report import Report
from gradgate.torch._gate.update import Update


class GradientSource:
    """A gate's window, a Trainer's sums, or an optimizer's ``.grad`` as it stands."""

    waits = True
    """Whether deciding waits for the device. If not, a skip may have to happen on the device."""
    keeps_skipped = True
    """Whether anyone may look at the gradients of a skipped update, which must then stay."""

    def accumulate(self) -> Update:
        """Start an update from this rank's sums."""
        raise NotImplementedError

    def reduce(self, update: Update) -> None:
        """Make the gradients whole over the ranks."""
        raise NotImplementedError

    def unscale(self, update: Update, backend: ArrayBackend) -> Unscale | None:
        """What turns them into the true gradients, if they are scaled or not yet a mean."""
        return None

    def check_answers(self) -> None:
        """What the source asked for has been fetched. Raise if it rules the update out."""

    def report(self, update: Update, outcome: Outcome) -> Report:
        """The rules' outcome, with what the source knows besides, such as the loss."""
        raise NotImplementedError

    def deliver(self) -> None:
        """Put the gradients into ``.grad``, if they are kept elsewhere."""

    def discard(self) -> None:
        """Give up gradients that can no longer make an update."""
