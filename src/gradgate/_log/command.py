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
from gradgate._log.page.summary import Summary, summarize
from gradgate._log.reader import NoUpdatesError, read
from gradgate._log.wording import shown

with needs_extra("report", "plotly", "tqdm"):
    from tqdm import tqdm

    from gradgate._log.page.document import page

_POLL_SECONDS = 1.0
_REST = 4  # a watch rests this many times as long as it worked, to leave the machine to the run


def report(logs: Sequence[Path], output: Path) -> None:
    """Write the page of ``logs`` to ``output``, and print their summaries."""
    for log in logs:
        if not log.exists():
            raise _not_a_file(log)
    _check_paths(logs, output)
    runs = [_summary(log, name, len(logs)) for log, name in zip(logs, _names(logs), strict=True)]
    output.write_bytes(page(runs).encode())
    _print(*_lines(runs), f"Wrote {output}")


def watch(logs: Sequence[Path], output: Path) -> None:
    """Write the page again whenever a log has changed, until Ctrl-C. It waits for a log's start."""
    _check_paths(logs, output)
    _print(f"Watching {', '.join(map(str, logs))}. Ctrl-C stops.")
    names = _names(logs)
    stamps: dict[int, tuple[int, int]] = {}
    runs: dict[int, Summary] = {}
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
                _replace(output, page(current, watching=True))
                updates = ", ".join(run.headline["updates"] for run in current)
                _print(f"{time.strftime('%H:%M:%S')} Wrote {output} (updates: {updates})")
            time.sleep(max(_POLL_SECONDS, _REST * (time.monotonic() - start)))
    except KeyboardInterrupt:
        if current := [runs[index] for index in sorted(runs)]:
            _replace(output, page(current))  # so that it stops reloading
            _print(*_lines(current))


def _check_paths(logs: Sequence[Path], output: Path) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise OSError(f"Cannot write {output}. Give -o a file in a directory that exists.")
    for log in logs:
        if log.is_dir():
            raise _not_a_file(log)
        exist = log.exists() and output.exists()
        if output.samefile(log) if exist else output.resolve() == log.resolve():
            raise ValueError(f"The page would overwrite the log {log}. Give -o another path.")


def _not_a_file(log: Path) -> OSError:
    return OSError(f"{log} is not a file. Pass the path that the run was given as log=.")


def _names(logs: Sequence[Path]) -> list[str]:
    """As much of the paths' ends as it takes to tell them apart."""
    paths = [Path(os.path.abspath(log)).parts for log in logs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _summary(log: Path, name: str, runs: int) -> Summary:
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


def _replace(output: Path, text: str) -> None:
    """In one move, so that a browser never loads half a page."""
    target = output.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.write_bytes(text.encode())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _lines(runs: Sequence[Summary]) -> list[str]:
    lines = []
    for run in runs:
        lines += [f"{run.name}:"] * (len(runs) > 1)
        lines.append(", ".join(f"{name}: {value}" for name, value in run.headline.items()))
        lines += [f"- {finding.text}" for finding, _ in run.findings]
    return lines


def _print(*lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
