"""What ``Gate.train`` returns: the windows of one epoch, or of as many as reach some update."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any

from gradgate._core.report import Report
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._distributed.status import gather
from gradgate.torch._gate import loaders
from gradgate.torch._gate.loop import Loop
from gradgate.torch._gate.plan import announcing_failure
from gradgate.torch._gate.position import LoaderPosition
from gradgate.torch._gate.reader import LoaderReader
from gradgate.torch._gate.runner import WindowRunner
from gradgate.torch._gate.task import Task
from gradgate.torch._gate.updater import Updater


class TrainingLoop:
    """It stands apart from ``Reports``, so that a ``break`` frees the generator at once."""

    def __init__(
        self,
        runner: WindowRunner,
        position: LoaderPosition,
        updater: Updater,
        ranks: Ranks,
        loader: Iterable[Any],
        resume: str | None,
        updates: int | None,
    ) -> None:
        if updates is not None and resume is None and position.is_in(loader):
            resume = "skip"
        position.check(loader, resume)
        self._runner, self._position, self._updater, self._ranks = runner, position, updater, ranks
        self._loader, self._resume, self._updates = loader, resume, updates
        self._reader: LoaderReader | None = None
        self._is_over = False

    def run(self, task: Task) -> Generator[Report, None, None]:
        position, ranks = self._position, self._ranks
        try:
            with ranks.attending():
                self._runner.start_loop()
                was_empty = False
                while self._updates is None or self._updater.updates < self._updates:
                    if (report := self._runner.next_window(task, self._open())) is not None:
                        was_empty = False
                        yield report
                        ranks.enter()
                        continue
                    # After a resume, it may be that only some ranks have used any batch.
                    if self._updates and (was_empty or not (position.used or ranks.groups)):
                        raise self._empty_error()
                    self._finish_epoch()
                    if self._updates is None:
                        return
                    was_empty = True
                self._finish_if_at_end()
        except GeneratorExit:
            self.note_leaving()
            raise
        finally:
            self._is_over = True
            self._runner.end_loop()
            position.leave(self._reader)

    def note_leaving(self) -> None:
        if self._position.is_reading(self._reader):
            self._ranks.leave()

    def remaining(self) -> int:
        position, updates = self._position, self._updater.updates
        if self._is_over:
            return 0
        if self._updates is not None:
            return max(self._updates - updates, 0)
        length, used = position.length, position.used
        if self._reader is None and not (self._resume and used):
            length, used = loaders.length_of(self._loader), 0
        if length is not None:
            with suppress(ValueError):
                return self._runner.windows_in(length - used)
        raise TypeError("The number of updates is unknown under a Budget, or with no len(loader).")

    def _open(self) -> LoaderReader:
        self._runner.require_no_window()
        if self._reader is None or self._reader.is_stale:
            with announcing_failure(self._ranks):
                if self._updates is not None:
                    loaders.set_epoch(self._loader, self._position.finished)
                self._reader = self._position.reader(self._reader, self._loader, self._resume)
        else:
            self._position.reader(self._reader, self._loader, self._resume)
        return self._reader

    def _finish_epoch(self) -> None:
        self._position.finish()
        self._position.leave(self._reader)
        self._reader = None

    def _finish_if_at_end(self) -> None:
        """So that a run whose last update ends an epoch has counted that epoch."""
        position, reader = self._position, self._reader
        if reader is not None and not reader.is_stale:
            is_at_end = position.used == position.length and not reader.has(1)
            if gather([is_at_end], self._ranks.groups).all():
                self._finish_epoch()

    def _empty_error(self) -> ValueError:
        return ValueError(
            f"The loader has no batch for epoch {self._position.finished}, after "
            f"{self._updater.updates} of {self._updates} updates. Pass one that is not empty, and "
            "that starts again in each epoch as a generator does not; or an endless stream."
        )


class Reports(Loop[Report]):
    """A generator with a length, for a progress bar."""

    def __init__(self, loop: TrainingLoop, task: Task) -> None:
        super().__init__(loop.run(task), loop.note_leaving)
        self._loop = loop

    def __len__(self) -> int:
        return self._loop.remaining()

    def __bool__(self) -> bool:
        return True
