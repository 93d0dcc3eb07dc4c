"""The lines of a log, in strict JSON: a header, and then a record for each update."""

from __future__ import annotations

import json
import math
import platform
import sys
from typing import Any

from gradgate._core.record import Record

FORMAT, VERSION = "gradgate.log", 2

LONGEST_LINE = 16 * 2**20
"""In characters: room for the norms of a hundred thousand tensors."""
DEEPEST_LINE = 16
"""Levels of brackets. The records of this version have three."""

LATER_KEYS = ("weighting", "metrics", "peaks", "weight_norms", "recovered", "lr_factor")
"""Keys that were added within this version. A user's number may still have such a name."""
KEYS = (
    *("step", "time", "epoch", "lr", "lrs", "loss", "losses", "weight", "loss_scale"),
    *("norm", "norm_after", "clipped", "skipped", "reason", "nonfinite", "nonfinite_batches"),
    *("dropped", "drops", "explanation", "explanation_text", "tensor_norms"),
    *("update_ratios", "batch_norms", "noise_scale", "rules", "versions", *LATER_KEYS),
)
"""All keys of a record but ``numbers``, which holds the user's own."""
USERS_MAY_FILL = ("lr", "epoch", "loss", "weight", "loss_scale")
"""The keys that may also be names in ``numbers``, as only a gate records them."""
GATES_FILL = ("lr", "epoch")
"""Those of them that are not in a gate's report, and yet on its line."""

_PACKAGES = (
    *("gradgate", "numpy", "torch", "lightning", "pytorch_lightning", "transformers"),
    *("accelerate", "jax", "optax", "paddle", "mxnet", "megengine"),
)
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def fields_of(record: Record, drops: int, with_tensors: bool) -> dict[str, Any]:
    """What a line holds of a report. The keys that version 1 always had are always there."""
    fields: dict[str, Any] = {
        "step": record.step,
        "norm": record.norm,
        "norm_after": record.norm_after,
        "clipped": record.clipped,
        "skipped": record.skipped,
        "reason": record.reason,
        "nonfinite": record.nonfinite,
        "loss": record.loss,
        "weight": record.weight,
        "loss_scale": record.loss_scale,
        "nonfinite_batches": record.nonfinite_batches,
    }
    explanation = record.explanation
    optional = {
        "losses": record.losses,
        "metrics": record.metrics or None,
        "dropped": record.dropped or None,
        "drops": drops or None,
        "explanation": None if explanation is None else explanation.as_dict(),
        "explanation_text": None if explanation is None else str(explanation),
        "noise_scale": record.noise_scale,
        "batch_norms": record.batch_norms,
        "update_ratios": record.update_ratios,
        "peaks": record.peaks or None,
        "weight_norms": record.weight_norms,
        "recovered": record.recovered,
        "tensor_norms": record.tensor_norms if with_tensors else None,
    }
    return fields | {key: value for key, value in optional.items() if value is not None}


def versions() -> dict[str, str]:
    """Those of Python, and of the frameworks that have been imported."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    imported = {name: str(version) for name, version in found.items() if version}
    return {"python": platform.python_version(), **imported}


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
    if isinstance(value, list | tuple):
        return [_nonfinite_to_strings(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


HEADER = encode({"format": FORMAT, "version": VERSION})


def check_header(line: str) -> None:
    """Raise a ``ValueError`` with the cause, unless ``line`` is a supported log header."""
    try:
        # A header is one short line, so there is no need to parse all of a long one.
        header = json.loads(line[:1000])
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(
            "this is not a gradgate log, which is uncompressed UTF-8 text and starts with "
            f"{HEADER.decode().strip()}, not with {line.strip()[:40]!a}."
        )
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"the header's version is {version!r}, not a whole number from 1.")
    if version > VERSION:
        raise ValueError(
            f"the log has format version {version}, and this gradgate knows up to {VERSION}. "
            "Upgrade gradgate."
        )
