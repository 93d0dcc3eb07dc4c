"""The lines of a log: a header, and then ``Report.as_dict()`` for each update, in strict JSON."""

from __future__ import annotations

import codecs
import json
import math
from typing import Any

FORMAT, VERSION = "gradgate.log", 1

LONGEST_LINE = 16 * 2**20
"""In bytes: room for the norms of a hundred thousand tensors."""
DEEPEST_LINE = 16
"""Levels of brackets. The records of this version have two."""

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def encode(record: dict[str, Any]) -> bytes:
    try:
        text = _encode(record)
    except ValueError:
        text = _encode(_nonfinite_to_strings(record))
    return text.encode() + b"\n"


def _nonfinite_to_strings(value: Any) -> Any:
    """JSON has no NaN or inf, so they become strings that Python and JavaScript convert back."""
    if isinstance(value, dict):
        return {key: _nonfinite_to_strings(item) for key, item in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


HEADER = encode({"format": FORMAT, "version": VERSION})


def check_header(line: bytes) -> None:
    """Raise a ``ValueError`` with the cause, unless ``line`` is a supported log header."""
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{")):
        raise ValueError("the file is in UTF-16, and a log is in UTF-8. Convert it back.")
    if line.startswith(b"\x1f\x8b"):
        raise ValueError("the file is compressed with gzip. Unpack it.")
    if b"}\r{" in line:
        raise ValueError("the lines end in a bare CR. Convert them to LF or CRLF.")
    try:
        # A header is one short line, so there is no need to parse all of a long one.
        header = json.loads(line.removeprefix(codecs.BOM_UTF8)[:1000].decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(
            f"this is not a gradgate log, which starts with {HEADER.decode().strip()} and not with "
            f"{repr(line.strip()[:40])[1:]}."
        )
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"the header's version is {version!r}, not a whole number from 1.")
    if version > VERSION:
        raise ValueError(
            f"the log has format version {version}, and this gradgate knows up to {VERSION}. "
            "Upgrade gradgate."
        )
