"""The names under which classes are pickled: public ones, and those of the first release."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# For each module that a pickle of gradgate 0.1 may name and that is gone: where its classes are.
_MOVED = {
    "gradgate._chain": {"Decision": "gradgate.jax._state:Decision"},
    "gradgate._errors": {
        "NonFiniteGradientError": "gradgate:NonFiniteGradientError",
        "TooManySkipsError": "gradgate:TooManySkipsError",
    },
    "gradgate._report": {"Report": "gradgate:Report"},
    "gradgate._runner": {"Runner": "gradgate._core.engine:RuleEngine"},
    "gradgate._schedule": {"Schedule": "gradgate:Schedule"},
    "gradgate.paddle._runners": {"GroupRunner": "gradgate.paddle._engines:GroupRuleEngine"},
    "gradgate.torch._gate.skips": {"Skips": "gradgate._core.skips:SkipPolicy"},
}
_RULE_MODULES = {
    "adagc": "AdaGC",
    "agc": "AGC",
    "auto_clip": "AutoClip",
    "global_norm": "GlobalNorm",
    "skip_spikes": "SkipSpikes",
    "tensor_norm": "TensorNorm",
    "value": "Value",
    "zclip": "ZClip",
}


class _MovedModule(ModuleType):
    """Stands in ``sys.modules`` for a module that is gone, and imports only what is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        module, _, current_name = _MOVED[self.__name__][name].partition(":")
        return getattr(import_module(module), current_name)


def keep_old_modules() -> None:
    for name in _MOVED:
        sys.modules.setdefault(name, _MovedModule(name))


def old_names() -> list[tuple[type, str]]:
    """The rules and ``Schedule``, each with the name that pickles of gradgate 0.1 give it."""
    modules = {f"gradgate._rules.{module}": name for module, name in _RULE_MODULES.items()}
    modules["gradgate._schedule"] = "Schedule"
    package = sys.modules["gradgate"]
    return [(getattr(package, name), f"{module}.{name}") for module, name in modules.items()]


def publish(module_name: str, *unlisted: type, but: type | None = None) -> None:
    """Have pickles name this public module for its classes, wherever they are defined.

    ``unlisted`` classes are pickled but not public. They get a name with an underscore there.
    ``inspect`` then no longer finds a class's source, so one that is never stored is left out.
    """
    module = sys.modules[module_name]
    for item in (getattr(module, name) for name in module.__all__):
        if isinstance(item, type) and item is not but:
            item.__module__ = module_name
    for item in unlisted:
        item.__module__, item.__qualname__ = module_name, f"_{item.__name__}"
        setattr(module, item.__qualname__, item)
