"""The objects that make up a Trainer's data: its datasets, samplers, transforms and so on."""

from __future__ import annotations

import inspect
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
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

_MAX_PARTS, _MAX_ITEMS = 2000, 64
_ARRAYS = (np.ndarray, np.generic, torch.Tensor)
_RECORDS = (Namespace, SimpleNamespace, Synchronized)


def data_parts(sources: Sequence[Any], trainer: Any) -> dict[str, Any]:
    """By their paths. Not the model, nor the objects of Python or Lightning, such as loggers."""
    foreign = sys.stdlib_module_names | {package_of(trainer).__name__.partition(".")[0]}
    seen = {id(trainer), *map(id, trainer.lightning_module.modules())}
    waiting, parts = deque(_roots(sources)), dict[str, Any]()
    while waiting and len(parts) < _MAX_PARTS:
        path, item = waiting.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        home = str(type(item).__module__).partition(".")[0]
        with suppress(*UNREADABLE):
            if isinstance(item, list | tuple | dict):
                waiting += ((f"{path}[{key!r}]", each) for key, each in _items(item))
            elif isinstance(item, _RECORDS) or not (home in foreign or isinstance(item, _ARRAYS)):
                parts[path] = item
                waiting += ((f"{path}.{name}", each) for name, each in settings_of(item).items())
    return parts


def settings_of(part: Any) -> dict[str, Any]:
    """Without what looking alone fills: OmegaConf's caches, and a data module's ``_hparams``."""
    if isinstance(part, Synchronized):
        return {"value": part.value}
    found = fields(part).items()
    return {name: value for name, value in found if name != "_hparams" and "_cache" not in name}


def _roots(sources: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for index, source in enumerate(sources):
        if isinstance(source, DataLoader):
            for name in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                root = getattr(source, name)
                yield f"loaders[{index}].{name}", root.__self__ if inspect.ismethod(root) else root
        elif not loaders.is_inert(source):
            yield f"loaders[{index}]", source


def _items(container: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> list[tuple[Any, Any]]:
    """A long one holds rows, unless it holds datasets."""
    pairs = dict.items(container) if isinstance(container, dict) else enumerate(container)
    items = list(islice(pairs, _MAX_PARTS if len(container) <= _MAX_PARTS else 0))
    return [each for each in items if len(items) <= _MAX_ITEMS or isinstance(each[1], Dataset)]
