"""Letting checkpoint callbacks end a batch after the module, and not before it.

Lightning saves first. A checkpoint would then lack what the module's ``on_train_batch_end`` does,
such as a step of an EMA, and a resumed run has no batch with which to call that hook.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from gradgate.lightning._packages import package_of
from gradgate.lightning._private import TrainerInternals
from gradgate.torch._hosts.base import replaced

_HOOK = "on_train_batch_end"


class _LateHook:
    """In the place of a callback's method, whose call it keeps until ``run``."""

    def __init__(self, callback: Any) -> None:
        self._callback, self._method = callback, getattr(callback, _HOOK)
        self._call: Callable[[], None] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._call = partial(self._method, *arguments, **options)

    def run(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the callback has its own method."""
        return partial, (getattr(type(self._callback), _HOOK), self._callback)


def saving_last(trainer: Any) -> ExitStack:
    """Until the result is closed."""
    module, internals = trainer.lightning_module, TrainerInternals(trainer)
    inherited = getattr(package_of(trainer).LightningModule, _HOOK)
    if getattr(getattr(module, _HOOK), "__func__", None) is inherited:
        return ExitStack()
    hooks = [_LateHook(callback) for callback in trainer.checkpoint_callbacks]

    def end_batch(end: Callable[[], None]) -> None:
        with internals.in_hook(_HOOK):
            for hook in hooks:
                hook.run()
        end()

    stack = internals.around(end_batch=end_batch)
    for callback, hook in zip(trainer.checkpoint_callbacks, hooks, strict=True):
        stack.enter_context(replaced(callback, _HOOK, hook))
    return stack
