"""The plain values that hooks set on the model, such as a loss's weight or a rate.

No ``state_dict`` holds them, and a resumed run does not repeat the hooks that have set them.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from gradgate.lightning._private import TrainerInternals

Scalar = bool | int | float | str
Values = Mapping[str, tuple[Any, str, Scalar]]
"""By its path, each one's module, name and value."""


class Scalars:
    """Those of the LightningModule itself count whenever they change.

    A layer's count only if an epoch's hook has changed them, since a forward pass may note the size
    of a cache. One that the program reads before it sets it is left alone. That may be a flag such
    as ``has_switched``, whose hook must then run again for all else that it does.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._changed: dict[str, tuple[Any, str]] = {}
        """By its path, each one's module and name."""
        self._own: Values | None = None
        self._before_hooks: Values | None = None
        self._before_validation: Values = {}
        self._of_validation: set[str] = set()
        """Those that are changed for the length of a validation."""

    def follow(self) -> ExitStack:
        """Until the result is closed."""
        return TrainerInternals(self._trainer).around(
            begin_epoch=self._watch,
            end_epoch=self._watch,
            validate=self._validate,
            end_validation=self._end_validation,
        )

    def now(self) -> dict[str, Scalar]:
        self._own = self._values(own=True) if self._own is None else self._own
        self._note(self._own, own=True)
        if self._before_hooks is not None:  # a checkpoint is saved while they run
            self._note(self._before_hooks)
        kept = (item for item in self._changed.items() if item[0] not in self._of_validation)
        values = {path: _plain(vars(module).get(name)) for path, (module, name) in kept}
        return {path: value for path, value in values.items() if value is not None}

    def give(self, saved: Mapping[str, Scalar]) -> None:
        modules = dict(self._trainer.lightning_module.named_modules())
        for path, value in saved.items():
            owner, _, name = path.rpartition(".")
            if owner in modules:
                setattr(modules[owner], name, value)
                self._changed[path] = modules[owner], name

    def _watch(self, run_hooks: Callable[[], Any]) -> Any:
        before = self._before_hooks = self._values()
        try:
            return run_hooks()
        finally:
            self._before_hooks = None
            self._note(before)

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._before_validation = self._values()
        return validate()

    def _end_validation(self, run_hooks: Callable[[], Any]) -> Any:
        self._of_validation.update(self._changes_since(self._before_validation))
        return run_hooks() if self._trainer.sanity_checking else self._watch(run_hooks)

    def _note(self, before: Values, own: bool = False) -> None:
        for path, (module, name) in self._changes_since(before, own).items():
            if path not in self._changed and not self._is_read_first(module, name):
                self._changed[path] = module, name

    def _changes_since(self, before: Values, own: bool = False) -> dict[str, tuple[Any, str]]:
        now = self._values(own).items()
        return {path: found[:2] for path, found in now if before.get(path) != found}

    def _values(self, own: bool = False) -> Values:
        root = self._trainer.lightning_module
        return {
            f"{path}.{name}": (module, name, value)
            for path, module in ([("", root)] if own else root.named_modules())
            for name, found in vars(module).items()
            if name[0] != "_" and name != "training" and (value := _plain(found)) is not None
        }

    def _is_read_first(self, module: Any, name: str) -> bool:
        setters = module, self._trainer.lightning_module, *self._trainer.callbacks
        kinds: list[Any] = list(map(type, setters))
        return any(name in _read_and_then_set(kind) for kind in kinds)


def _plain(value: Any) -> Scalar | None:
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (bool, int, float, str) else None


@cache
def _read_and_then_set(kind: type) -> set[str]:
    """The attributes, of any object, for which one of the class's methods does that."""
    found = set()
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    for method in (x for name, x in members if inspect.isfunction(x) and name != "__init__"):
        read = set()
        for step in dis.get_instructions(inspect.unwrap(method)):
            if step.opname == "LOAD_ATTR" or (
                step.opname == "LOAD_CONST" and type(step.argval) is str
            ):
                read.add(step.argval)  # a name in quotes may be for getattr
            elif step.opname == "STORE_ATTR" and step.argval in read:
                found.add(step.argval)
    return found
