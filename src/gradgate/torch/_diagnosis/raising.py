"""Errors that a NaN may have set off, as when a distribution or a matcher checks its input."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from gradgate.torch._diagnosis import _private
from gradgate.torch._diagnosis.origins import worst_value
from gradgate.torch._passes.containers import Kind, kind_of, walk

_SPEAKS_OF_NAN = re.compile(r"\b(nan|inf|infinity|(non-?)?finite|invalid numeric)\b", re.IGNORECASE)
_ENDS_THE_DEVICE = re.compile(r"CUDA|HIP|NCCL|cuDNN|CUBLAS|device-side|out of memory")


def may_come_from_nan(error: Exception) -> bool:
    """A first look, which runs nothing again. Most other errors get no further than this."""
    is_fatal = isinstance(error, torch.OutOfMemoryError | MemoryError)
    if is_fatal or (isinstance(error, RuntimeError) and _ENDS_THE_DEVICE.search(str(error))):
        return False
    with suppress(Exception):
        return bool(_SPEAKS_OF_NAN.search(str(error))) or any(True for _ in nonfinite_in(error))
    return False


def nonfinite_in(error: Exception) -> Iterator[Any]:
    """The variables of its frames that hold NaN or inf, innermost first. -inf is mostly a mask."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames[1:]):  # the first is the one that has caught it
        for variable in list(frame.f_locals.values()):
            is_plain = kind_of(variable) in (Kind.ARRAY, Kind.SEQUENCE, Kind.MAPPING)
            for _, value, _ in walk(variable) if is_plain else [((), variable, None)]:
                if _is_bad(value):
                    yield value


def place_of(error: Exception) -> list[tuple[Any, int]]:
    """Where it was raised. Its message may differ from one pass to the next."""
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def _is_bad(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        with _private.unwatched():
            return worst_value(value) in ("NaN", "inf")
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return not (value < math.inf).all()
    return isinstance(value, float) and math.isnan(value)


class WithoutCollectives(_private.TorchDispatchMode):
    """For a pass that one rank runs alone. The others would not come to its collectives."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("A pass that communicates cannot be run again on one rank.")
        return func(*args, **(kwargs or {}))
