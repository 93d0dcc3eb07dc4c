"""Refusing a resumed run whose ``random_split`` has given it other rows."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset, SubsetRandomSampler

from gradgate.lightning._parts import data_parts

Splits = Mapping[str, Sequence[int]]
"""By the path of each subset of the data, its length and a checksum of its sorted indices."""


def splits_of(sources: Sequence[Any], trainer: Any, changed: Collection[str] = ()) -> Splits:
    """Those that the run has kept. ``changed`` are the paths of attributes that it has changed."""
    found: dict[str, list[int]] = {}
    parts = {} if trainer.reload_dataloaders_every_n_epochs else data_parts(sources, trainer)
    for path, part in parts.items():
        is_kept = not any(f"{path}.indices".startswith(each) for each in changed)
        if isinstance(part, Subset | SubsetRandomSampler) and is_kept:
            indices = np.asarray(part.indices)
            if indices.dtype.kind in "iu" and indices.ndim == 1:
                found[path] = [len(indices), zlib.crc32(np.sort(indices).astype("<i8").tobytes())]
    return found


def check(saved: Splits, sources: Sequence[Any], trainer: Any) -> None:
    """A subset of another length is taken for other data, with which a run may go on."""
    for path, (length, checksum) in splits_of(sources, trainer).items() if saved else ():
        if path in saved and saved[path][0] == length and saved[path][1] != checksum:
            raise ValueError(
                f"{path} has other rows than in the saved run, so this one may train on rows that "
                "were held out. Give random_split a seeded generator. If these rows are meant, "
                "add to the module's on_load_checkpoint: for place in "
                'checkpoint["callbacks"]["GateCallback"]["places"]: place.pop("splits", None)'
            )
