"""Lightning's searches, which run the training loop with all callbacks taken out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from gradgate._core.errors import warn
from gradgate.lightning._packages import package_of
from gradgate.torch._hosts.base import replaced

SetAside = Callable[[], AbstractContextManager[None]]


@contextmanager
def searches_without_gate(trainer: Any, set_aside: SetAside) -> Iterator[None]:
    """A search may start in the middle of a fit, and its trial steps must not count as updates."""
    callbacks = package_of(trainer).callbacks
    with ExitStack() as stack:
        for finder in trainer.callbacks:
            if isinstance(finder, callbacks.LearningRateFinder):
                search = partial(_find_rate, finder.lr_find, set_aside)
                stack.enter_context(replaced(finder, "lr_find", search))
            elif isinstance(finder, callbacks.BatchSizeFinder):
                search = partial(_search, finder.scale_batch_size, set_aside)
                stack.enter_context(replaced(finder, "scale_batch_size", search))
        yield


def _find_rate(search: Callable[..., Any], set_aside: SetAside, *args: Any, **kwargs: Any) -> Any:
    warn(
        "Lightning's learning-rate search runs without GateCallback: it steps on every batch, with "
        "nothing accumulated, clipped or skipped. The rate that it suggests is for that, and may "
        "not suit the real run. To search with the gate, fit with a rising learning rate and read "
        "the losses in the gate's log."
    )
    return _search(search, set_aside, *args, **kwargs)


def _search(search: Callable[..., Any], set_aside: SetAside, *args: Any, **kwargs: Any) -> Any:
    with set_aside():
        return search(*args, **kwargs)
