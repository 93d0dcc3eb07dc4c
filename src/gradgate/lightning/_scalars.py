"""The plain values that a run sets on its model, such as a loss's weight or a dropout rate.

No ``state_dict`` holds them, and a resumed run does not repeat the hooks that have set them. Only
floats are given back. A flag, a stage or a size may stand for something else that was made with it,
and that the resumed run must make again. Those are named if the run goes on without them.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from gradgate._core.errors import listing
from gradgate.lightning._changes import instructions_in
from gradgate.lightning._private import TrainerInternals

Scalar = bool | int | float | str
Values = Mapping[str, tuple[Any, str, Scalar]]
"""By its path, each one's module, name and value."""


class Scalars:
    """Those of the LightningModule count whenever they change, and a layer's if a hook sets them.

    One that the program counts up or keeps as a record is left to it.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._changed: dict[str, tuple[Any, str]] = {}
        """By its path, each one's module and name."""
        self._floats: set[str] = set()
        """Those that have been one, as ``min(1, epoch / 5)`` is at first."""
        self._lacking: Mapping[str, tuple[Any, str, Any]] = {}
        """Those that a resumed run has not been given, with the values that it has instead."""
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
            end_batch=self._end_batch,
        )

    def now(self) -> dict[str, Scalar]:
        self._own = self._values(own=True) if self._own is None else self._own
        self._note(self._own, own=True)
        if self._before_hooks is not None:  # a checkpoint is saved while they run
            self._note(self._before_hooks)
        found: dict[str, Scalar] = {}
        for path, (module, name) in self._changed.items():
            value = _plain(_attributes(module).get(name))
            if value is not None and path not in self._of_validation:
                if type(value) is float:
                    self._floats.add(path)
                found[path] = float(value) if path in self._floats and type(value) is int else value
        return found

    def give(self, saved: Mapping[str, Scalar]) -> None:
        modules, lacking = self._owners(), {}
        for path, value in saved.items():
            owner, _, name = path.rpartition(".")
            if (module := modules.get(owner)) is None:
                continue
            self._changed[path] = module, name
            if (now := getattr(module, name, None)) is value or _plain(now) == value:
                continue
            if type(value) is float:
                setattr(module, name, value)  # hparams take that too
            else:
                lacking[path] = module, name, now
        self._lacking = lacking

    def _end_batch(self, end: Callable[[], None]) -> None:
        """After a resumed run's first batch, its hooks have had their turn."""
        lacking, self._lacking = self._lacking.items(), {}
        paths = [path for path, (each, name, x) in lacking if getattr(each, name, None) is x]
        if paths:
            logging.getLogger("gradgate").warning(
                "The saved run had changed the model's %s, and this one has not. If training "
                "depends on that, set it in on_train_start too.",
                listing([path.lstrip(".") for path in paths]),
            )
        end()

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
        for path, (module, name, value) in self._changes_since(before, own).items():
            if path not in self._changed and not self._is_state(module, name, value):
                self._changed[path] = module, name

    def _changes_since(self, before: Values, own: bool = False) -> Values:
        return {path: x for path, x in self._values(own).items() if before.get(path) != x}

    def _values(self, own: bool = False) -> Values:
        return {
            f"{path}.{name}": (module, name, value)
            for path, module in self._owners(own).items()
            for name, found in _attributes(module).items()
            if (value := _plain(found)) is not None and _may_be_setting(name, value)
        }

    def _owners(self, own: bool = False) -> dict[str, Any]:
        root = self._trainer.lightning_module
        owners = {"": root} if own else dict(root.named_modules())
        hparams = vars(root).get("_hparams")  # which the property would make
        return owners | ({"hparams": hparams} if isinstance(hparams, dict) else {})

    def _is_state(self, module: Any, name: str, value: Scalar) -> bool:
        users = module, self._trainer.lightning_module, *self._trainer.callbacks
        kinds: list[Any] = list(map(type, users))
        uses = list(map(_uses_in, kinds))
        is_record = type(value) is float and any(name in compared for _, compared in uses)
        return is_record or any(name in updated for updated, _ in uses)


def _attributes(owner: Any) -> Mapping[Any, Any]:
    return owner if isinstance(owner, dict) else vars(owner)


def _may_be_setting(name: Any, value: Scalar) -> bool:
    """A private flag or count is mostly a library's."""
    is_public = isinstance(name, str) and not name.startswith("_") and name != "training"
    return is_public or (isinstance(name, str) and type(value) is float)


def _plain(value: Any) -> Scalar | None:
    value = value.item() if isinstance(value, np.generic) else value
    return value if type(value) in (bool, int, float, str) else None


@cache
def _uses_in(kind: type) -> tuple[set[str], set[str]]:
    """The attributes, of any object, that one method reads and then sets, and those it compares.

    A forward pass may ask whether a weight is above 0, so its comparisons do not count.
    """
    updated, compared = set(), set()
    for name, steps in instructions_in(kind):
        if name == "__init__":
            continue
        read = set()
        for place, step in enumerate(steps):
            if step.opname == "LOAD_ATTR":
                read.add(step.argval)
                is_compared = "COMPARE_OP" in (each.opname for each in steps[place : place + 3])
                if is_compared and name not in ("forward", "training_step"):
                    compared.add(step.argval)
            elif step.opname == "STORE_ATTR" and step.argval in read:
                updated.add(step.argval)
    return updated, compared
