"""The generators from which a dataset or a collate function draws in this process, as for crops."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradgate.lightning._sources import is_indexed
from gradgate.torch._gate.attributes import walk
from gradgate.torch._passes.reachable import (
    generator_state,
    has_generator_state,
    set_generator_state,
)


def states_of(sources: Sequence[Any]) -> dict[str, str]:
    """As text, by each generator's path."""
    return {
        path: json.dumps(generator_state(generator), default=_plain)
        for path, generator in _found(sources).items()
    }


def give(states: Mapping[str, str], sources: Sequence[Any]) -> None:
    for path, generator in _found(sources).items() if states else ():
        if path in states:
            state = json.loads(states[path])
            if isinstance(generator, random.Random):
                state = state[0], tuple(state[1]), state[2]
            set_generator_state(generator, state)


def _found(sources: Sequence[Any]) -> dict[str, Any]:
    roots = {
        (index, name): getattr(source, name)
        for index, source in enumerate(sources)
        if is_indexed(source) and not source.num_workers
        for name in ("dataset", "collate_fn")
    }
    return {
        repr((*path, type(item).__name__)): item
        for path, item in walk(roots)
        if has_generator_state(item)
    }


def _plain(item: bytes | np.ndarray[Any, Any]) -> list[int]:
    return list(map(int, item))
