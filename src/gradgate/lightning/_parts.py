"""The objects that make up a Trainer's data: its datasets, samplers, transforms and so on."""

from __future__ import annotations

import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.sharedctypes import Synchronized
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from gradgate.lightning._packages import package_of
from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import UNREADABLE, fields
from gradgate.torch._passes.reachable import has_generator_state

_MAX_PARTS, _MAX_ITEMS = 2000, 64
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_OF_A_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn")
_RECORDS = (Namespace, SimpleNamespace, Synchronized)


def data_parts(sources: Sequence[Any], trainer: Any) -> dict[str, Any]:
    """By their paths. Not the model, nor the objects of Python or Lightning, such as loggers.

    A data module counts too if it makes the loaders anew.
    """
    roots = {f"loaders[{i}]": x for i, x in enumerate(sources) if not loaders.is_inert(x)}
    parts, maker = parts_under(roots, trainer), trainer.datamodule
    is_new = maker is not None and all(part is not maker for part in parts.values())
    if is_new and trainer.reload_dataloaders_every_n_epochs:
        parts["datamodule"] = maker
    return parts


def parts_under(roots: dict[str, Any], trainer: Any, skipped: Sequence[Any] = ()) -> dict[str, Any]:
    """A random generator counts as a part, whoever has made it."""
    foreign = sys.stdlib_module_names | {package_of(trainer).__name__.partition(".")[0]}
    seen = set(map(id, (trainer, *trainer.lightning_module.modules(), *skipped)))
    waiting, parts = deque(roots.items()), dict[str, Any]()
    while waiting and len(parts) < _MAX_PARTS:
        path, item = waiting.popleft()
        with suppress(*UNREADABLE):
            item = item.__self__ if inspect.ismethod(item) else item
            if id(item) in seen:
                continue
            seen.add(id(item))
            home = str(type(item).__module__).partition(".")[0]
            is_kept = isinstance(item, _RECORDS) or has_generator_state(item)
            if isinstance(item, list | tuple | dict):
                waiting += ((f"{path}[{key!r}]", each) for key, each in _items(item))
            elif is_kept or not (home in foreign or isinstance(item, _ARRAYS)):
                parts[path] = item
                waiting += ((f"{path}.{name}", each) for name, each in settings_of(item).items())
    return parts


def settings_of(part: Any) -> dict[str, Any]:
    """Without what looking alone fills: caches, and a data module's ``_hparams``."""
    if isinstance(part, Synchronized):
        return {"value": part.value}
    found = fields(part).items()
    if isinstance(part, DataLoader):
        return {name: value for name, value in found if name in _OF_A_LOADER}
    return {name: value for name, value in found if name != "_hparams" and "cache" not in name}


def _items(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> list[tuple[Any, Any]]:
    """A long one holds rows, unless it holds datasets."""
    pairs = dict.items(container) if isinstance(container, dict) else enumerate(container)
    items = list(islice(pairs, _MAX_PARTS if len(container) <= _MAX_PARTS else 0))
    return [each for each in items if len(items) <= _MAX_ITEMS or isinstance(each[1], Dataset)]
