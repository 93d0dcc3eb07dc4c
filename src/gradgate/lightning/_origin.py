"""A loader that has no state, and yet changes from one pass to the next.

It may go on where an epoch has left it, or shuffle by a generator or a count of its own. A resumed
run makes it anew, and would train on the first epoch's batches again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gradgate._core import schema
from gradgate.torch._gate.reader import fingerprint, have_same_rows
from gradgate.torch._passes.batch import Batch
from gradgate.torch._passes.random_state import RandomState

SCHEMA = {
    "passes": schema.INTEGER,
    "reads": schema.INTEGER,
    "longest": schema.INTEGER,
    "first_two": [[schema.INTEGER]],
    "later": [[schema.INTEGER]],
}


class Origin(NamedTuple):
    """What has been read since the loaders were made."""

    passes: int = 0
    reads: int = 0
    longest: int = 0
    """The most reads in one pass, with any that found its end."""
    first_two: Sequence[list[int]] = ()
    """The fingerprints of the very first batches."""
    later: Sequence[list[int]] = ()
    """Those of the batches that began the second pass and the latest."""

    def after_pass(self, firsts: Sequence[list[int]], reads: int, has_ended: bool) -> Origin:
        if not firsts:
            return self
        later = [*self.later[:1], firsts[0]] if self.passes else []
        longest, first_two = max(self.longest, reads + has_ended), [*self.first_two, *firsts][:2]
        return Origin(self.passes + 1, self.reads + reads, longest, first_two, later)

    def read_past(
        self, restart: Callable[[], None], next_item: Callable[[], Any], wanted: list[int]
    ) -> Any:
        """A pass's first item. Loaders that are back at their origin are first moved on.

        ``wanted`` is that item's fingerprint, if the saved run has read it.
        """

        def next_pass(after_whole: bool = False) -> Any:
            with suppress(StopIteration):
                for _ in range(self.longest - 1 if after_whole else 0):
                    next_item()
            restart()
            at_read.restore()
            return next_item()

        at_read, item = RandomState(), next_item()
        first, second = self.first_two if len(self.first_two) > 1 else ([], [])
        later = [each for each in (*self.later, wanted) if each]
        are_alike = later and all(have_same_rows(each, first, second) for each in later)
        if first == second or are_alike or not _is_like(item, first, second):
            return item
        if self.passes == 1:  # no other pass could show that a quicker way is right
            return next_pass(after_whole=True)
        if _is_like(item := next_pass(), second, first):  # each pass goes on from the last
            for _ in range(self.reads - 2):
                try:
                    next_item()
                except StopIteration:
                    next_pass()
            return next_pass()
        if needs_ends := _is_like(item, first, second):
            item = next_pass(after_whole=True)
            if _is_like(item, first, second):  # so it is the program that changes them
                return item
        for _ in range(self.passes - 2):
            item = next_pass(needs_ends)
        if not _is_like(item, self.later[-1], second):
            raise ValueError(
                "The training loader is back at the first epoch's batches, and cannot be brought "
                f"to those that follow its {self.passes} passes. It may fill a shuffle buffer by a "
                "generator of its own. Seed that by trainer.current_epoch, or give the loader "
                "state_dict() and load_state_dict(). To go on from here, change its seed."
            )
        return next_pass(needs_ends)


def _is_like(item: Any, wanted: list[int], other: list[int]) -> bool:
    return have_same_rows(fingerprint(Batch(item[0]).contents), wanted, other)
