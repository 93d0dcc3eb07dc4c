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


def saving_last(trainer: Any) -> ExitStack:
    """Until the result is closed."""
    module, internals = trainer.lightning_module, TrainerInternals(trainer)
    inherited = getattr(package_of(trainer).LightningModule, _HOOK)
    if getattr(getattr(module, _HOOK), "__func__", None) is inherited:
        return ExitStack()
    waiting: dict[int, Callable[[], None]] = {}

    def put_off(place: int, hook: Any, *arguments: Any, **options: Any) -> None:
        waiting[place] = partial(hook, *arguments, **options)

    def end_batch(end: Callable[[], None]) -> None:
        with internals.in_hook(_HOOK):
            while waiting:
                waiting.pop(min(waiting))()
        end()

    stack = internals.around(end_batch=end_batch)
    for place, callback in enumerate(trainer.checkpoint_callbacks):
        late = partial(put_off, place, getattr(callback, _HOOK))
        stack.enter_context(replaced(callback, _HOOK, late))
    return stack
