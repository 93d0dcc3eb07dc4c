"""Giving a shuffling loader, on resuming, the order that it had."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from gradgate._core.schema import INTEGER, OrNone
from gradgate.torch._gradients.layout import running
from gradgate.torch._private import drop_workers, keeps_workers

SCHEMA = {
    "ranks": INTEGER,
    "batch_size": OrNone(INTEGER),
    "sampler_epoch": OrNone(INTEGER),
    "keeps_workers": bool,
    "global_generator": OrNone(str),
    "generators": [str],
}
"""What ``describe`` returns. A generator's state is in hexadecimal."""


def describe(loader: Any) -> dict[str, Any]:
    """All that decides a loader's batches, taken just before it starts an epoch."""
    parts = list(_parts(loader))
    return {
        "ranks": dist.get_world_size() if running() else 1,
        "batch_size": _first_integer(parts, "batch_size"),
        "sampler_epoch": _first_integer([p for p in parts if hasattr(p, "set_epoch")], "epoch"),
        "keeps_workers": any(map(keeps_workers, parts)),
        "global_generator": None
        if isinstance(loader, Sequence)
        else _text(torch.default_generator),
        "generators": list(map(_text, _generators(parts))),
    }


def check_same(loader: Any, saved: Mapping[str, Any]) -> None:
    now = describe(loader)
    for key, what in (("ranks", "number of ranks"), ("batch_size", "batch size")):
        if None not in (now[key], saved[key]) and now[key] != saved[key]:
            raise changed_loader(f"the {what} was {saved[key]}, and is now {now[key]}")


def changed_loader(difference: str) -> ValueError:
    return ValueError(
        f"resume='skip' would pass over other rows than the saved run has used: {difference}. Give "
        "it the loader and the ranks of that run, or pass resume='positioned' with what is left."
    )


@contextmanager
def replaying(loader: Any, saved: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, the loader starts its epoch as it did in the saved run."""
    parts, found = list(_parts(loader)), torch.get_rng_state()
    for part in parts:
        if saved["keeps_workers"] and getattr(part, "persistent_workers", False):
            iter(part)
        elif keeps_workers(part):
            drop_workers(part)
        if saved["sampler_epoch"] is not None and hasattr(part, "set_epoch"):
            part.set_epoch(saved["sampler_epoch"])
    for generator, text in zip(_generators(parts), saved["generators"], strict=False):
        generator.set_state(_state(text))
    start = found if saved["global_generator"] is None else _state(saved["global_generator"])
    torch.set_rng_state(start)
    try:
        yield
    finally:
        # The rest of the program goes on from its own random state, unless it has itself gone back
        # to that of the epoch's start.
        if not torch.equal(found, start):
            torch.set_rng_state(found)


def _parts(loader: Any) -> Iterator[Any]:
    """The loader, those that it wraps, and their samplers."""
    seen, stack = set(), [loader]
    while stack:
        if (part := stack.pop()) is not None and id(part) not in seen:
            seen.add(id(part))
            yield part
            # The first is that of tqdm.
            stack += [
                getattr(part, name, None) for name in ("iterable", "sampler", "batch_sampler")
            ]


def _generators(parts: list[Any]) -> list[torch.Generator]:
    generators = (getattr(part, "generator", None) for part in parts)
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def _first_integer(parts: list[Any], name: str) -> int | None:
    return next((value for part in parts if type(value := getattr(part, name, None)) is int), None)


def _text(generator: torch.Generator) -> str:
    return generator.get_state().numpy().tobytes().hex()


def _state(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
