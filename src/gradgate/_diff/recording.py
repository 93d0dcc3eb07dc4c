"""A recording: the runs of one command, as JSON. docs/details/formats.md describes it."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from gradgate._core import schema
from gradgate._diff.runs import MOST_ROWS, ROUNDING, Facts, RecordedUpdate, RowHashes, Run, Tensor
from gradgate._diff.sketches import BUCKETS, COARSE_BUCKETS, packed, unpacked

FORMAT, VERSION = "gradgate.recording", 1

_FACTS = {
    **dict.fromkeys(["ranks", "passes", "lost", "skips", "outputs", "kinks"], int),
    **dict.fromkeys(["is_stale", "drew", "has_state"], bool),
    **{key: [int] for key in ("targets", "states")},
    **{key: [str] for key in ("mixes", "clips")},
    "settings": schema.Values(str),
    "shares": [schema.NUMBER],
    "spread": schema.NUMBER,
    "jump": schema.OrNone(schema.NUMBER),
}
_ROWS = dict.fromkeys(["number", "elements", "total"], int)
_RUN = {
    "tensors": [{"name": str, "elements": int, "dtype": str}],
    "dtype": str,
    "is_compiled": bool,
    "pinned": [str],
    "varies_in": str,
    "updates": [{"facts": _FACTS, "rows": schema.Values(_ROWS)}],
}
_RECORDING = {"updates": int, "plain": _RUN, "pinned": schema.OrNone(_RUN)}


class Recording(NamedTuple):
    updates: int
    """How many were asked for. A run has fewer if its command ended first."""
    plain: Run
    pinned: Run | None
    """None if there was no draw to pin."""


def is_recording(head: bytes) -> bool:
    """By a file's first bytes, so that a torn recording is known as one."""
    return head.lstrip().startswith(b"{") and f'"{FORMAT}"'.encode() in head[:200]


def as_text(recording: Recording) -> str:
    updates, plain, pinned = recording
    stored = {"format": FORMAT, "version": VERSION, "updates": updates, "plain": _stored(plain)}
    return json.dumps(stored | {"pinned": pinned and _stored(pinned)}, separators=(",", ":")) + "\n"


def read(path: Path) -> Recording:
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["version"]) <= VERSION:
            schema.check(stored, _RECORDING)
            if not 0 < len(stored["plain"]["updates"]) <= stored["updates"]:
                raise ValueError("the number of updates")
            pinned = stored["pinned"] and _loaded(stored["pinned"])
            return Recording(stored["updates"], _loaded(stored["plain"]), pinned)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, zlib.error) as error:
        raise ValueError(f"The recording {path} is damaged. Record it again.") from error
    raise ValueError(
        f"{path} is a recording of version {version}, and this gradgate reads up to {VERSION}. "
        "Upgrade gradgate."
    )


def _stored(run: Run) -> dict[str, Any]:
    return {
        "tensors": [tensor._asdict() for tensor in run.tensors],
        "dtype": run.dtype,
        "is_compiled": run.is_compiled,
        "pinned": run.pinned,
        "varies_in": run.varies_in,
        "start": packed(run.start, "<f4"),
        "backward_floors": _optional(run.backward_floors),
        "updates": [
            {
                "gradients": packed(update.gradients, "<f4"),
                "changes": packed(update.changes, "<f4"),
                "rates": packed(update.rates, "<f8"),
                "kept": packed(update.kept, "<f8"),
                "clamped": _optional(update.clamped),
                "floors": _optional(update.floors),
                "rows": {
                    kind: rows._asdict() | {"hashes": packed(rows.hashes, "<u4")}
                    for kind, rows in update.rows.items()
                },
                "facts": asdict(update.facts),
            }
            for update in run.updates
        ],
    }


def _optional(array: Any) -> str | None:
    return None if array is None else packed(array, "<f4")


def _loaded(run: dict[str, Any]) -> Run:
    tensors = [Tensor(each["name"], each["elements"], each["dtype"]) for each in run["tensors"]]
    dtypes = {run["dtype"], *(tensor.dtype for tensor in tensors)}
    if not (tensors and run["updates"] and dtypes <= ROUNDING.keys()):
        raise ValueError("a run's tensors or updates")

    def table(text: str, width: int = BUCKETS) -> Any:
        return unpacked(text, "<f4", len(tensors), width).astype(float)

    updates = [
        RecordedUpdate(
            table(update["gradients"]),
            table(update["changes"]),
            unpacked(update["rates"], "<f8", len(tensors)),
            unpacked(update["kept"], "<f8", len(tensors)),
            None if update["clamped"] is None else table(update["clamped"], COARSE_BUCKETS),
            {kind: _rows(rows) for kind, rows in update["rows"].items()},
            Facts(**{each.name: update["facts"][each.name] for each in fields(Facts)}),
            None if update["floors"] is None else table(update["floors"], 2),
        )
        for update in run["updates"]
    ]
    rest = run["dtype"], run["is_compiled"], run["pinned"], run["varies_in"]
    backward = None if run["backward_floors"] is None else table(run["backward_floors"], 1)[:, 0]
    return Run(tensors, table(run["start"]), updates, *rest, backward)


def _rows(rows: dict[str, Any]) -> RowHashes:
    kept = rows["number"] if rows["number"] <= MOST_ROWS else 0
    hashes = unpacked(rows["hashes"], "<u4", kept, 3)
    return RowHashes(rows["number"], rows["elements"], rows["total"], hashes)
