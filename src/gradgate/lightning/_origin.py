"""Bringing a loader that has no state to a later epoch, by repeating its earlier passes.

It may go on where an epoch has left it, or shuffle by a generator or a count of its own. A resumed
run makes it anew, and would train on the first epoch's batches again.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gradgate._core import schema
from gradgate.lightning._drift import Drift, Need
from gradgate.torch._gate.reader import have_same_rows
from gradgate.torch._passes import random_state

SCHEMA = {
    **dict.fromkeys(["passes", "reads", "longest", "need"], schema.INTEGER),
    "first_two": [[schema.INTEGER]],
    "random": [random_state.SCHEMA],
    "values": schema.Values(int | str),
}


class Origin(NamedTuple):
    """How the loaders were when they were made, and what has been read since."""

    passes: int = 0
    reads: int = 0
    longest: int = 0
    """The most reads in one pass, with any that found its end."""
    need: int = 0
    first_two: Sequence[list[int]] = ()
    """The fingerprints of the very first batches."""
    random: Sequence[Mapping[str, Any]] = ()
    """The random state before the first start, and before the first read if that drew any."""
    values: Mapping[str, int | str] = {}
    """The attributes that passes change, as they were at first."""

    def after_pass(self, own: Origin, drift: Drift, has_hidden_copies: bool) -> Origin:
        """``own`` is the origin that this pass would be if it were the first."""
        need, changed = drift.verdict()
        if has_hidden_copies and not (self.passes and self.begins_with(own.first_two[0])):
            need = Need.READS
        elif self.passes and drift.last is None:  # the first pass of a resumed run shows too little
            need = Need(self.need)
        # What the first pass alone has shown was only a suspicion.
        need = max(need, Need(self.need) if self.passes > 1 else Need.NOTHING)
        return Origin(
            self.passes + 1,
            self.reads + own.reads,
            max(self.longest, own.longest),
            int(need),
            [*self.first_two, *own.first_two][:2],
            self.random or own.random,
            {**changed, **self.values},
        )

    @property
    def is_foreign(self) -> bool:
        """Whether it is another rank's, whose batches say nothing of this one's."""
        return not self.first_two

    def begins_with(self, batch: list[int]) -> bool:
        return have_same_rows(batch, self.first_two[0], self.first_two[-1])

    def repeat(self, restart: Callable[[], None], next_item: Callable[[], Any]) -> None:
        """All earlier passes, of which the first has been started and read once."""
        if is_whole := self.need == Need.READS:
            logging.getLogger("gradgate").warning(
                "The training loader may change as it is read, so its %d earlier batches are read "
                "again. One with state_dict() and load_state_dict() would resume at once.",
                self.reads,
            )
        for number in range(self.passes):
            if number:
                restart()
            with suppress(StopIteration):
                for _ in range(not number, self.longest if is_whole else 1):
                    next_item()
