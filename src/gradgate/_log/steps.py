"""``read_log``: the current run, as plain dicts."""

from __future__ import annotations

import os
from typing import Any

from gradgate._log.fields import is_addition
from gradgate._log.format import KEYS
from gradgate._log.lines import records


def read_log(path: str | os.PathLike[str], hidden: bool = False) -> list[dict[str, Any]]:
    """Read the current run of a log, which may still be being written.

    A run that starts again from step k, after a rollback or afresh, ends all that was recorded
    from k on.

    Args:
        path: The file that ``log=`` or a ``Log`` wrote.
        hidden: Whether to return the records that a later start has ended too, in the file's
            order. Each record then has ``run``, which counts the starts from 0. A resume is a
            start.

    Returns:
        A dict for each step, in order, fit for ``pandas.DataFrame``. Each has the keys of
        ``Report.as_dict()``, and ``time``, ``epoch``, ``lr``, ``lrs``, ``drops``,
        ``explanation_text``, ``rules`` and ``versions``, with None for what was not recorded.
        Your own numbers are in the steps that they were written for.

    Raises:
        ValueError: If the file is not a log, or is damaged. The message gives the line.

    Examples:
        >>> import numpy, tempfile, gradgate.numpy
        >>> folder = tempfile.TemporaryDirectory()
        >>> for steps in (5, 2):  # the second run starts from step 0 again
        ...     clipper = gradgate.numpy.Clipper(1.0)
        ...     with gradgate.Log(f"{folder.name}/run.jsonl") as log:
        ...         for _ in range(steps):
        ...             log.write(clipper([numpy.ones(4)]))
        >>> [(row["step"], row["norm"]) for row in gradgate.read_log(f"{folder.name}/run.jsonl")]
        [(0, 2.0), (1, 2.0)]
        >>> [row["run"] for row in gradgate.read_log(f"{folder.name}/run.jsonl", hidden=True)]
        [0, 0, 0, 0, 0, 1, 1]
        >>> folder.cleanup()
    """
    by_step: dict[int, dict[str, Any]] = {}
    every: list[tuple[dict[str, Any], int]] = []
    run = -1
    with open(os.fspath(path), "rb") as file:
        try:
            for record in records(file):
                step = record["step"]
                if not is_addition(record):
                    last = next(reversed(by_step), step)
                    run += step <= last or record.get("versions") is not None
                    while by_step and next(reversed(by_step)) >= step:
                        by_step.popitem()
                    by_step[step] = _blank() | record
                    by_step[step].pop("numbers", None)
                    if hidden:
                        every.append((by_step[step], run))
                by_step.get(step, {}).update(record.get("numbers") or {})
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}, {error}") from None
    return [row | {"run": run} for row, run in every] if hidden else list(by_step.values())


def _blank() -> dict[str, Any]:
    lists: dict[str, Any] = {"nonfinite": [], "nonfinite_batches": [], "dropped": []}
    return {
        **dict.fromkeys(KEYS),
        "clipped": False,
        "skipped": False,
        "drops": 0,
        "metrics": {},
        **lists,
    }
