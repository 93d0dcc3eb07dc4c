"""The generators from which a dataset or a collate function draws, as for crops."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradgate.lightning._parts import parts_under
from gradgate.lightning._sources import is_indexed
from gradgate.torch._gate import loaders
from gradgate.torch._passes.reachable import (
    generator_state,
    has_generator_state,
    set_generator_state,
)


def states_of(sources: Sequence[Any], trainer: Any) -> dict[str, str]:
    """As text, by each generator's path."""
    return {
        path: json.dumps(generator_state(generator), default=_plain)
        for path, generator in _found(sources, trainer).items()
    }


def give(states: Mapping[str, str], sources: Sequence[Any], trainer: Any) -> None:
    for path, generator in _found(sources, trainer).items() if states else ():
        if path in states:
            state = json.loads(states[path])
            if isinstance(generator, random.Random):
                state = state[0], tuple(state[1]), state[2]
            set_generator_state(generator, state)


def _found(sources: Sequence[Any], trainer: Any) -> dict[str, Any]:
    """Workers copy them. A sampler's own are left to the passes that a resume repeats."""
    roots = {
        f"{index}.{name}": getattr(source, name)
        for index, source in enumerate(sources)
        if is_indexed(source)
        for name in ("dataset", "collate_fn")
    }
    samplers = [part for source in sources for part in loaders.parts_of(source)]
    parts = parts_under(roots, trainer, samplers).items()
    return {f"{path}:{type(x).__name__}": x for path, x in parts if has_generator_state(x)}


def _plain(item: bytes | np.ndarray[Any, Any]) -> list[int]:
    return list(map(int, item))
