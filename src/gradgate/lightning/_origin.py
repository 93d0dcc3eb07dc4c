"""A loader that has no state, and yet changes from one pass to the next.

It may go on where an epoch has left it, or shuffle by a generator or a count of its own. A resumed
run makes it anew, and would train on the first epoch's batches again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gradgate._core import schema
from gradgate.torch._gate.reader import fingerprint, have_same_rows
from gradgate.torch._passes.batch import Batch
from gradgate.torch._passes.random_state import RandomState

SCHEMA = {"passes": schema.INTEGER, "reads": schema.INTEGER, "first_two": [[schema.INTEGER]]}


class Origin(NamedTuple):
    """The passes and the reads since the loaders were made, and their first two fingerprints."""

    passes: int = 0
    reads: int = 0
    first_two: list[list[int]] = []  # noqa: RUF012 (it is never changed)

    def after(self, contents: Any, is_first_of_pass: bool) -> Origin:
        new = [fingerprint(contents)] if self.reads < 2 else []
        return Origin(self.passes + is_first_of_pass, self.reads + 1, self.first_two + new)

    def read_past(self, restart: Callable[[], None], next_item: Callable[[], Any]) -> Any:
        """A pass's first item. Loaders that are back at their origin are first moved on."""

        def first_of_new_pass() -> Any:
            restart()
            at_read.restore()
            return next_item()

        at_read, item = RandomState(), next_item()
        first, second = self.first_two if self.reads > 1 else ([], [])
        if first == second or not _is_like(item, first, second):
            return item
        item = first_of_new_pass()
        if _is_like(item, first, second):  # all passes are alike
            return item
        if _is_like(item, second, first):  # each pass goes on from the last
            for _ in range(self.reads - 2):
                try:
                    next_item()
                except StopIteration:
                    first_of_new_pass()
            return first_of_new_pass()
        for _ in range(self.passes - 1):  # each start gives another order
            item = first_of_new_pass()
        return item


def _is_like(item: Any, wanted: list[int], other: list[int]) -> bool:
    return have_same_rows(fingerprint(Batch(item[0]).contents), wanted, other)
