"""Seeing what the program does with one attribute, where its value alone cannot show that."""

from __future__ import annotations

import mmap
import multiprocessing
from contextlib import ExitStack, suppress
from enum import IntEnum
from typing import Any

from torch.utils.data import DataLoader

from gradgate.torch._gate.attributes import fields
from gradgate.torch._hosts.base import replaced


class Access(IntEnum):
    READ = 0
    ASSIGNED = 1
    ANY_OF_ITS_OWNER = 2


class Use:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._fields = owner, name, set(fields(owner))
        self._seen = mmap.mmap(-1, len(Access))  # workers that are forked write to it too

    def __contains__(self, access: Access) -> bool:
        return bool(self._seen[access])

    def follow(self) -> ExitStack:
        """Until the result is closed. It sees nothing of a built-in class."""
        kind: Any = type(self._owner)
        get, assign = kind.__getattribute__, kind.__setattr__

        def getting(item: Any, name: str) -> Any:
            if item is self._owner and name in self._fields:
                self._seen[Access.ANY_OF_ITS_OWNER] = 1
            if item is self._owner and name == self._name:
                self._seen[Access.READ] = 1
            return get(item, name)

        def assigning(item: Any, name: str, value: Any) -> None:
            if item is self._owner and name == self._name:
                self._seen[Access.ASSIGNED] = 1
            assign(item, name, value)

        stack = ExitStack()
        with suppress(TypeError):
            stack.enter_context(replaced(kind, "__getattribute__", getting))
            stack.enter_context(replaced(kind, "__setattr__", assigning))
        return stack


def hides_uses(source: Any) -> bool:
    """Whether it has workers that are not forked when a pass starts."""
    if not (isinstance(source, DataLoader) and source.num_workers):
        return False
    context = source.multiprocessing_context or multiprocessing
    return source.persistent_workers or context.get_start_method() != "fork"
