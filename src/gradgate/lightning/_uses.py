"""Seeing what the program does with some attributes, where their values alone cannot show that."""

from __future__ import annotations

import mmap
import multiprocessing
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from enum import IntFlag
from typing import Any

from torch.utils.data import DataLoader

from gradgate.torch._gate.attributes import fields
from gradgate.torch._hosts.base import replaced


class Use(IntFlag):
    READ = 1
    """Before any assignment."""
    ASSIGNED = 2
    OF_ITS_OWNER = 4
    """Any of the object's own attributes was read."""


class Uses:
    def __init__(self, attributes: Mapping[str, tuple[Any, str]]) -> None:
        """By its path, each attribute's owner and name."""
        self._attributes = attributes
        owners = {id(owner): owner for owner, _ in attributes.values()}
        self._fields = {key: set(fields(owner)) for key, owner in owners.items()}
        keys = [*owners, *((id(owner), name) for owner, name in attributes.values())]
        self._places = {key: place for place, key in enumerate(keys)}
        self._seen = mmap.mmap(-1, len(keys) + 1)  # workers that are forked write to it too

    def found(self) -> dict[str, Use]:
        seen, places = self._seen, self._places
        return {
            path: Use(seen[places[id(owner)]] | seen[places[id(owner), name]])
            for path, (owner, name) in self._attributes.items()
        }

    def follow(self, stack: ExitStack) -> None:
        """Until that is closed. It sees nothing of a built-in class."""
        for kind in {type(owner) for owner, _ in self._attributes.values()}:
            with suppress(TypeError):
                self._follow_class(kind, stack)

    def _follow_class(self, kind: Any, stack: ExitStack) -> None:
        get, assign, seen = kind.__getattribute__, kind.__setattr__, self._seen

        def getting(item: Any, name: str) -> Any:
            if name in self._fields.get(id(item), ()):
                seen[self._places[id(item)]] = Use.OF_ITS_OWNER
            if (place := self._places.get((id(item), name))) and not seen[place]:
                seen[place] = Use.READ
            return get(item, name)

        def assigning(item: Any, name: str, value: Any) -> None:
            if place := self._places.get((id(item), name)):
                seen[place] |= Use.ASSIGNED
            assign(item, name, value)

        stack.enter_context(replaced(kind, "__getattribute__", getting))
        stack.enter_context(replaced(kind, "__setattr__", assigning))


def hides_uses(source: Any) -> bool:
    """Whether it has workers that are not forked when a pass starts."""
    if not (isinstance(source, DataLoader) and source.num_workers):
        return False
    context = source.multiprocessing_context or multiprocessing
    return source.persistent_workers or context.get_start_method() != "fork"
