"""What the owner of a training loop gives the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from gradgate.torch._gate.update import Observer

_NOTHING = nullcontext()


class Host(Observer):
    """Plain PyTorch. Another host overrides how to run backward and how to step, and observes."""

    reads_gradients = False
    """Whether its hooks look at ``.grad`` in the step, which must then be clipped and unscaled."""
    unscaling_calls = "scaler.unscale_, scaler.step and any clipping"
    """For the message that tells the user to remove them."""

    def operating(self) -> AbstractContextManager[None]:
        """Around each operation of the loop, and so around every backward pass that it runs."""
        return _NOTHING

    def backward(self, loss: torch.Tensor, add_to_window: Callable[[], None]) -> None:
        """Call ``add_to_window``, which runs the backward pass, between any hooks of the host's."""
        add_to_window()

    def step(self, optimizer: Any) -> None:
        """Step one optimizer, as it was given, with no scaler: the gradients are unscaled."""
        optimizer.step()

    def scaler(self, given: Any) -> Any:
        """The loss scaler that the pipeline is to drive."""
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
