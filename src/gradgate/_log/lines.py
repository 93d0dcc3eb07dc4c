"""From a log's file to its records, as users' files are: torn, joined or saved by an editor."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from gradgate._log.fields import brief, check_fields
from gradgate._log.format import DEEPEST_LINE, FORMAT, LONGEST_LINE, check_header

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
_HEADER_START = f'{{"format":"{FORMAT}"'  # no string can hold this, as its quotes would be escaped
_BLANK = " \t\n\0\ufeff"  # a crash can leave zero bytes, and each joined file can have a BOM
# Bypass json.loads, whose overhead per call adds up over a million short lines.
_decode = json.JSONDecoder().raw_decode


def records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """Each checked record in the file's order, or a ``ValueError`` with the line and the cause.

    A torn line is passed over where a killed run leaves one: last, or before another start.
    """
    started = False
    torn: ValueError | None = None
    for number, line in _lines(file):
        record = None
        try:
            record = _parse(line) if started else None
            if record is None or "format" in record:
                if not (_HEADER_START.startswith(line[: len(_HEADER_START)]) and _is_torn(line)):
                    check_header(line)
                    started, torn = True, None
                continue
            check_fields(record)
        except json.JSONDecodeError as error:
            broken = _damaged(number, f"not JSON ({error.msg}, at column {error.colno}).")
            if torn or not _is_torn(line):
                raise torn or broken from None
            torn = broken
            continue
        except ValueError as error:
            if started and (record is None or "format" not in record):
                raise torn or _damaged(number, str(error)) from None
            raise torn or ValueError(f"line {number}: {error}") from None
        if torn and "versions" not in record:
            raise torn
        torn = None
        yield record


def _damaged(number: int, cause: str) -> ValueError:
    return ValueError(
        f"line {number}: {cause} Delete that line to read the rest: only what it held is lost."
    )


def _lines(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A header always starts a line."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
    try:
        number = 0
        while line := text.readline(LONGEST_LINE + 1):
            number += 1
            if len(line) > LONGEST_LINE:
                raise ValueError(
                    f"line {number}: longer than the limit of {LONGEST_LINE // 2**20} MiB, so "
                    "this is not a gradgate log, or is a damaged one."
                )
            while (joint := line.find(_HEADER_START, 1)) > 0:
                if before := line[:joint].strip(_BLANK):
                    yield number, before
                line = line[joint:]
            if line := line.strip(_BLANK):
                yield number, line
    finally:
        if not file.closed:
            text.detach()  # the file is the caller's to close


def _parse(line: str) -> dict[str, Any]:
    if line.count("[") + line.count("{") > DEEPEST_LINE and _depth(line) > DEEPEST_LINE:
        raise ValueError(f"nested deeper than the limit of {DEEPEST_LINE} levels.")
    record, end = _decode(line)
    if end < len(line):
        raise json.JSONDecodeError("Extra data", line, end)
    if type(record) is not dict:
        raise ValueError(f"a record is a JSON object, not {brief(record)}.")
    return record


def _is_torn(line: str) -> bool:
    brackets = _brackets(line)
    return line.startswith("{") and brackets.count("{") > brackets.count("}")


def _brackets(line: str) -> str:
    return re.sub(r"[^][{}]+", "", _STRING.sub("", line))


def _depth(line: str) -> int:
    depth = deepest = 0
    for bracket in _brackets(line):
        depth += 1 if bracket in "[{" else -1
        deepest = max(depth, deepest)
        if not 0 <= depth <= DEEPEST_LINE:
            break
    return deepest
