"""Immutable values that are not dataclasses."""

from __future__ import annotations

from dataclasses import FrozenInstanceError
from typing import Any


class Frozen:
    """Equal and hashable by its attributes, which ``__init__`` sets through ``vars(self)``.

    OmegaConf and jsonargparse take a dataclass for a section of the configuration, and would never
    call the constructor with its own arguments.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"A {type(self).__name__} cannot be changed. Make a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))
