"""``gradgate report``."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradgate._core.errors import needs_extra
from gradgate._log.analysis import Analysis
from gradgate._log.outputs import PAGE, Output
from gradgate._log.page.summary import RunSummary, summarize
from gradgate._log.reader import NoUpdatesError, read
from gradgate._log.wording import shown

with needs_extra("report", "plotly", "tqdm"):
    from tqdm import tqdm

    from gradgate._log.page.document import page

_POLL_SECONDS = 1.0
_REST = 4  # a watch rests this many times as long as it worked, to leave the machine to the run


def report(logs: Sequence[Path], path: Path) -> None:
    """Write the page of ``logs`` to ``path``, and print their summaries."""
    for log in logs:
        if not log.exists():
            raise _not_a_file(log)
    output = _checked_output(logs, path)
    runs = [_summary(log, name, len(logs)) for log, name in zip(logs, _names(logs), strict=True)]
    output.write(page(runs))
    _print(output, *_lines(runs), f"Wrote {path}")


def watch(logs: Sequence[Path], path: Path) -> None:
    """Write the page again whenever a log has changed, until Ctrl-C. It waits for a log's start."""
    output = _checked_output(logs, path)
    _print(output, f"Watching {', '.join(map(str, logs))}. Ctrl-C stops.")
    names = _names(logs)
    stamps: dict[int, tuple[int, int]] = {}
    runs: dict[int, RunSummary] = {}
    try:
        while True:
            start, changed = time.monotonic(), False
            for index, log in enumerate(logs):
                try:
                    status = log.stat()
                    if (stamp := (status.st_size, status.st_mtime_ns)) != stamps.get(index):
                        stamps[index] = stamp
                        runs[index], changed = _summary(log, names[index], len(logs)), True
                except (FileNotFoundError, NoUpdatesError):
                    continue
            if changed:
                current = [runs[index] for index in sorted(runs)]
                output.write(page(current, watching=True), at_once=True)
                updates = ", ".join(run.headline["updates"] for run in current)
                _print(output, f"{time.strftime('%H:%M:%S')} Wrote {path} (updates: {updates})")
            time.sleep(max(_POLL_SECONDS, _REST * (time.monotonic() - start)))
    except KeyboardInterrupt:
        if current := [runs[index] for index in sorted(runs)]:
            output.write(page(current), at_once=True)  # so that it stops reloading
            _print(output, *_lines(current))


def _checked_output(logs: Sequence[Path], path: Path) -> Output:
    for log in logs:
        if log.is_dir():
            raise _not_a_file(log)
    output = Output(path, "-o", PAGE)
    output.check(logs, "log")
    return output


def _not_a_file(log: Path) -> OSError:
    return OSError(f"{log} is not a file. Pass the path that the run was given as log=.")


def _names(logs: Sequence[Path]) -> list[str]:
    """As much of the paths' ends as it takes to tell them apart."""
    paths = [Path(os.path.abspath(log)).parts for log in logs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _summary(log: Path, name: str, runs: int) -> RunSummary:
    size = log.stat().st_size or None
    bar = tqdm(
        desc=shown(name),
        total=size,
        unit="B",
        unit_scale=True,
        leave=False,
        delay=0.5,
        mininterval=0.5,
    )
    # NaN, inf and 0 are normal in a log, so NumPy's warnings about them are silenced.
    with bar, log.open("rb") as file, np.errstate(all="ignore"):
        try:
            run = read(file, lambda: file.seekable() and bar.update(file.tell() - bar.n))
        except ValueError as error:
            kind = NoUpdatesError if isinstance(error, NoUpdatesError) else ValueError
            raise kind(f"{log}, {error}") from None
        return summarize(Analysis(run), name, runs)


def _lines(runs: Sequence[RunSummary]) -> list[str]:
    lines = []
    for run in runs:
        lines += [f"{run.name}:"] * (len(runs) > 1)
        lines.append(", ".join(f"{name}: {value}" for name, value in run.headline.items()))
        lines += [f"- {finding.text}" for finding, _ in run.findings]
    return lines


def _print(output: Output, *lines: str) -> None:
    """To standard output, unless the page goes there."""
    stream = sys.stderr if output.stream() == 1 else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=stream, flush=True)
