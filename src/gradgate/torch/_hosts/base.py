"""The interface between an update and the library that owns the training loop."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from gradgate._core.report import Report

_NOTHING = nullcontext()


class Host:
    """Plain PyTorch. Another host overrides how to run backward and how to step."""

    reads_gradients = False
    """Whether its hooks look at ``.grad`` in the step, which must then be clipped and unscaled."""
    leads = True
    """False on a rank that the host says is not to write the log."""
    takes_weight = True
    """Whether the user can give a batch's weight."""
    unscaling_calls = "scaler.unscale_, scaler.step and any clipping"
    """For the message that tells the user to remove them."""

    def operating(self) -> AbstractContextManager[None]:
        """Entered around every backward pass that a gate runs."""
        return _NOTHING

    def before_backward(self, loss: torch.Tensor) -> None:
        """Call the host's hooks that come before a backward pass."""

    def after_backward(self, loss: torch.Tensor) -> None:
        """Call those that come after it."""

    def before_decision(self) -> None:
        """Raise if the host has been set up so that the update would be wrong."""

    def before_load(self) -> None:
        """Raise if the host is resuming in a way that would lose data."""

    def before_step(self, report: Report) -> None:
        """The update is decided, and no weight has changed."""

    def silenced(self) -> AbstractContextManager[Any]:
        """Entered around the passes of an explanation, to keep them out of the host's logs."""
        return _NOTHING

    def metric_holders(self) -> list[object]:
        """The host's objects in whose own lists and dicts a pass may collect metrics."""
        return []

    def step(self, optimizer: Any) -> None:
        """Step one optimizer, as it was given, with no scaler: the gradients are unscaled."""
        optimizer.step()

    def scaler(self, given: Any) -> Any:
        """The loss scaler that the gate is to drive."""
        return given

    def data_group(self, given: Any) -> Any:
        """The ranks that see different batches, or None if the model's wrappers are to say."""
        return given

    def unwrap(self, item: Any) -> Any:
        """The optimizer or scheduler inside the host's wrapper, or else ``item`` itself."""
        # Those of Lightning and Fabric subclass the class of the optimizer that they wrap.
        inner = getattr(item, "optimizer", None)
        return self.unwrap(inner) if inner is not None and isinstance(item, type(inner)) else item


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a host's object another attribute for the length of the block."""
    found = getattr(owner, name, None)
    had_its_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_its_own or name not in vars(owner):  # the second is a property
            setattr(owner, name, found)
        else:
            delattr(owner, name)
