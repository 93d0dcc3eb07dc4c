"""The generators from which a dataset or a collate function draws, as for crops."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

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
    return as_text(raw_states(_found(sources, trainer)))


def all_of(sources: Sequence[Any], trainer: Any) -> dict[str, Any]:
    """Also those that decide the order."""
    return _found(sources, trainer) | {
        f"{index}.order:{number}": generator
        for index, source in enumerate(sources)
        for number, generator in enumerate(loaders.generators_of(source))
    }


def raw_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {path: generator_state(generator) for path, generator in generators.items()}


def as_text(states: Mapping[str, Any]) -> dict[str, str]:
    return {path: json.dumps(state, default=_plain) for path, state in states.items()}


def give(states: Mapping[str, str], sources: Sequence[Any], trainer: Any) -> None:
    if states and states.keys() - all_of(sources, trainer).keys():
        for source in sources:
            _make_lazy_ones(source)
    for path, generator in all_of(sources, trainer).items() if states else ():
        if path in states:
            state = json.loads(states[path])
            if isinstance(generator, random.Random):
                state = state[0], tuple(state[1]), state[2]
            set_generator_state(generator, state)


def have_other_noise(states: Mapping[str, str], sources: Sequence[Any], trainer: Any) -> bool:
    """Whether one that does not decide the order is now at another state."""
    now = states_of(sources, trainer) if states else {}
    return any(states.get(path, state) != state for path, state in now.items())


def _found(sources: Sequence[Any], trainer: Any) -> dict[str, Any]:
    """Those of a sampler or a stream are left to the passes that a resume repeats."""
    roots = {
        f"{index}.{name}": getattr(source, name)
        for index, source in enumerate(sources)
        if isinstance(source, DataLoader)
        for name in ["collate_fn", *["dataset"] * is_indexed(source)]
    }
    samplers = [part for source in sources for part in loaders.parts_of(source)]
    parts = parts_under(roots, trainer, samplers).items()
    return {f"{path}:{type(x).__name__}": x for path, x in parts if has_generator_state(x)}


def _make_lazy_ones(source: Any) -> None:
    """Some are made by the first read, as in the collators of Transformers."""
    if is_indexed(source) and not source.num_workers:
        size = None if source.batch_sampler is None else 1
        with suppress(Exception), loaders.keeping_random_state():  # its keys may be no integers
            next(iter(DataLoader(source.dataset, size, collate_fn=source.collate_fn)))


def _plain(item: bytes | np.ndarray[Any, Any]) -> list[int]:
    return list(map(int, item))
