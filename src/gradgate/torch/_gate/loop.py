"""What ``Gate.train`` and ``Gate.epoch`` return: a generator that notices when a loop leaves it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class Loop(Generator[T, None, None]):
    """A plain generator would not notice a ``break`` or an error while it has a name.

    So each ``for`` gets an iterator of its own, which Python closes when that loop is left.
    """

    def __init__(self, generator: Generator[T, None, None], on_leaving: Callable[[], None]) -> None:
        self._generator, self._on_leaving = generator, on_leaving

    def __iter__(self) -> Generator[T, None, None]:
        try:
            while True:
                yield next(self)
        except StopIteration:
            return
        except GeneratorExit:
            self._on_leaving()
            raise

    def __next__(self) -> T:
        return next(self._generator)

    def send(self, value: None) -> T:
        return self._generator.send(value)

    def throw(self, *error: Any) -> T:
        return self._generator.throw(*error)

    @property
    def is_running(self) -> bool:
        return bool(self._generator.gi_running)  # type: ignore[attr-defined]
