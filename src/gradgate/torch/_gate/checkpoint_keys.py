"""Fitting a gate's state dict to ``torch.distributed.checkpoint``.

That package keeps one rank's value for each key, and on loading asks for exactly the keys of a new
object's state dict. So what belongs to one rank has a key of its own, and a gate that is being
loaded offers that key only if the checkpoint has it: an older one, or one of fewer ranks, has not.
"""

from __future__ import annotations

import sys
from types import FrameType

_PACKAGE = "torch.distributed.checkpoint"


def rank_key(rank: int, has_content: bool) -> str | None:
    """The key under ``"ranks"`` that the state dict is to have, if any."""
    frame: FrameType | None = sys._getframe(1) if _PACKAGE in sys.modules else None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == f"{_PACKAGE}.state_dict_saver":
            return str(rank)  # so that all gates in one checkpoint have one
        if module == f"{_PACKAGE}.state_dict_loader" and (
            reader := frame.f_locals.get("storage_reader")
        ):
            return _stored_key(reader, rank)
        frame = frame.f_back
    return str(rank) if has_content else None


def _stored_key(reader: object, rank: int) -> str | None:
    stored = reader.read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    gates = [key.removesuffix("usual_weight") for key in stored if key.endswith(".usual_weight")]
    for key in (str(rank), "0"):
        if gates and all(f"{gate}ranks.{key}" in stored for gate in gates):
            return key
    return None
