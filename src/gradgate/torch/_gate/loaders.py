"""What can be told of a loader by looking at it, and giving it the order that it had."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from gradgate._core.schema import INTEGER, OrNone
from gradgate.torch._gradients.layout import running
from gradgate.torch._hosts import accelerate
from gradgate.torch._hosts.base import replaced
from gradgate.torch._passes.containers import ATOMS, holds_only_atoms
from gradgate.torch._passes.random_state import RandomState, from_text, to_text
from gradgate.torch._private import drop_workers, keeps_workers, start_workers

ORDER_SCHEMA = {
    "ranks": INTEGER,
    "batch_size": OrNone(INTEGER),
    "sampler_epoch": OrNone(INTEGER),
    "keeps_workers": bool,
    "global_generator": OrNone(str),
    "generators": [str],
}
"""A generator's state is in hexadecimal. It may also have ``python``, ``numpy`` and ``split``."""

STATE_SCHEMA = {"read": INTEGER, "generators": [torch.Tensor], "kind": str, "is_shared": bool}
"""Its ``"values"`` are whatever the loader gave."""

_MAX_WRAPPERS, _SHOWN_INDICES = 3, 8
_MAX_STATE_ITEMS = 20_000
"""A loader's state that is larger, as with a shuffle buffer, is too slow to copy at each read."""


class LoaderState(NamedTuple):
    """A stateful loader's own state before one of an epoch's reads."""

    read: int
    values: Any
    generators: Sequence[torch.Tensor]
    """Those of the loader and its samplers, which its state may lack."""
    kind: str
    """The loader's class and length."""
    is_shared: bool
    """Whether all ranks have this state and start their loaders together, as under Accelerate."""

    @classmethod
    def of(cls, loader: Any, read: int) -> LoaderState | None:
        """None unless it is small and plain."""
        values = _copy_of_state(loader)
        return None if values is None else cls.holding(values, loader, read)

    @classmethod
    def whole(cls, loader: Any, read: int) -> LoaderState | None:
        """Of any size and type. None if it cannot be copied, so that no checkpoint holds it."""
        state = source_of(loader).state_dict()
        with suppress(TypeError, RuntimeError):
            return cls.holding(copy.deepcopy(state), loader, read)
        return None

    @classmethod
    def holding(cls, values: Any, loader: Any, read: int) -> LoaderState:
        generators = [generator.get_state() for generator in generators_of(loader)]
        is_shared = running() and accelerate.is_loader(source_of(loader))
        return cls(read, values, generators, "" if read else _kind(loader), is_shared)

    def fits(self, loader: Any) -> bool:
        return is_stateful(loader) and self.kind == _kind(loader)

    def has_the_keys_of(self, loader: Any) -> bool:
        """Asking a ``DataLoader`` for its state would start it."""
        return is_data_loader(loader) or _have_same_keys(self.values, _copy_of_state(loader))

    def give_to(self, loader: Any) -> None:
        source_of(loader).load_state_dict(copy.deepcopy(self.values))
        settle_loaded_state(loader)
        for generator, state in zip(generators_of(loader), self.generators, strict=False):
            generator.set_state(state)


@dataclass(frozen=True)
class Order:
    """All that decides a loader's batches, taken just before it starts an epoch."""

    ranks: int
    batch_size: int | None
    sampler_epoch: int | None
    keeps_workers: bool
    random_state: RandomState | None
    generators: Sequence[torch.Tensor]
    split: str
    """The first indices of any ``Subset``, which an unseeded ``random_split`` draws anew."""

    @classmethod
    def of(cls, loader: Any) -> Order:
        parts = parts_of(loader)
        return cls(
            dist.get_world_size() if running() else 1,
            _first_integer(parts, "batch_size"),
            _first_integer([part for part in parts if hasattr(part, "set_epoch")], "epoch"),
            any(map(keeps_workers, parts)),
            None if is_inert(loader) else RandomState(),
            [generator.get_state() for generator in _generators(parts)],
            _split_of(loader),
        )

    @classmethod
    def after_epoch(cls, loader: Any) -> Order | None:
        """What the loader itself carries into its next epoch, if anything."""
        order = replace(cls.of(loader), sampler_epoch=None, random_state=None)
        return order if order.generators or order.keeps_workers else None

    def stored(self) -> dict[str, Any]:
        random = {} if self.random_state is None else self.random_state.stored()
        return {
            "ranks": self.ranks,
            "batch_size": self.batch_size,
            "sampler_epoch": self.sampler_epoch,
            "keeps_workers": self.keeps_workers,
            "global_generator": random.get("torch"),
            "generators": list(map(to_text, self.generators)),
            **{key: random[key] for key in ("python", "numpy") if key in random},
            **({"split": self.split} if self.split else {}),
        }

    @classmethod
    def loaded(cls, stored: Mapping[str, Any]) -> Order:
        random = {**stored, "torch": stored["global_generator"]}
        return cls(
            stored["ranks"],
            stored["batch_size"],
            stored["sampler_epoch"],
            stored["keeps_workers"],
            None if random["torch"] is None else RandomState.loaded(random),
            list(map(from_text, stored["generators"])),
            stored.get("split", ""),
        )

    def has_the_split_of(self, loader: Any) -> bool:
        return self.split in ("", _split_of(loader))

    def check_same(self, loader: Any) -> None:
        now = Order.of(loader)
        for key, what in (("ranks", "number of ranks"), ("batch_size", "batch size")):
            ours, theirs = getattr(self, key), getattr(now, key)
            if None not in (ours, theirs) and ours != theirs:
                raise changed_loader(f"the {what} was {ours}, and is now {theirs}")

    def give_to(self, loader: Any, only_unused: bool = False) -> None:
        """``only_unused`` leaves alone a generator that the program has moved or seeded anew."""
        parts = parts_of(loader)
        with keeping_random_state():
            for part in parts:
                has_workers = keeps_workers(part)
                if self.keeps_workers and getattr(part, "persistent_workers", False):
                    if not has_workers:
                        self._start_workers(part, _generators(parts))
                elif has_workers:
                    drop_workers(part)
                if self.sampler_epoch is not None and hasattr(part, "set_epoch"):
                    part.set_epoch(self.sampler_epoch)
        for generator, state in zip(_generators(parts), self.generators, strict=False):
            if not only_unused or _is_at_the_start_of(generator, state):
                generator.set_state(state)

    def _start_workers(self, loader: Any, generators: Sequence[torch.Generator]) -> None:
        """Later epochs draw no seed for them. A new program's would repeat its first noise."""
        found = [each.get_state() for each in generators]
        if self.random_state is not None:
            self.random_state.restore()
        for generator, state in zip(generators, self.generators, strict=False):
            generator.set_state(state)
        start_workers(loader)
        for generator, state in zip(generators, found, strict=True):
            generator.set_state(state)


@contextmanager
def keeping_random_state(
    start: RandomState | None = None, devices: Sequence[torch.device] = ()
) -> Iterator[None]:
    """The block runs from ``start``, and the program then goes on from its own random state.

    A generator that the program had itself put back to ``start`` goes on from the block's end.
    """
    found = RandomState(devices)
    if start is not None:
        start.restore()
    try:
        yield
    finally:
        found.restore(unless_at=start)


def changed_loader(difference: str) -> ValueError:
    return ValueError(
        f"resume='skip' would pass over other rows than the saved run has used: {difference}. Give "
        "it the loader and the ranks of that run, or pass resume='positioned' with what is left."
    )


def source_of(loader: Any) -> Any:
    """The loader inside any progress bars."""
    while hasattr(loader, "iterable") and loader.iterable is not loader:
        loader = loader.iterable
    return loader


def safe_from_closing(loader: Any) -> AbstractContextManager[None]:
    """Around a loader's first read. tqdm closes the generator inside it when a loop is left."""
    source, bar = source_of(loader), loader
    if source is loader or not isinstance(source, Generator):
        return nullcontext()
    while bar.iterable is not source:
        bar = bar.iterable
    return replaced(bar, "iterable", itertools.chain(source))


def parts_of(loader: Any) -> list[Any]:
    """The loader, those that it wraps, and their samplers."""
    found, stack = {}, [loader]
    while stack:
        if (part := stack.pop()) is not None and id(part) not in found:
            found[id(part)] = part
            stack += [
                getattr(part, name, None) for name in ("iterable", "sampler", "batch_sampler")
            ]
    return list(found.values())


def set_epoch(loader: Any, epoch: int) -> None:
    for part in told_the_epoch(loader):
        part.set_epoch(epoch)


def told_the_epoch(loader: Any) -> list[Any]:
    """Whatever shuffles by the epoch: a sampler, a host's loader, or a streamed dataset."""
    parts = *parts_of(loader), getattr(source_of(loader), "dataset", None)
    return [part for part in parts if hasattr(part, "set_epoch")]


def length_of(loader: Any) -> int | None:
    # A DataLoader over an endless dataset has the method, and raises.
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


def is_inert(loader: Any) -> bool:
    """Whether reading it runs none of the user's code."""
    return type(source_of(loader)) in (list, tuple, range, torch.Tensor, np.ndarray)


def is_one_shot(loader: Any) -> bool:
    """Whether it goes on where it was left. An iterator whose ``__iter__`` rewinds it does not."""
    source = source_of(loader)
    code = getattr(getattr(type(source), "__iter__", None), "__code__", None)
    return isinstance(source, Iterator) and not (code and code.co_names)


def is_data_loader(loader: Any) -> bool:
    return isinstance(source_of(loader), DataLoader)


def draw_seed(loader: Any) -> None:
    """The number that a ``DataLoader`` draws for its workers whenever it is started."""
    if is_data_loader(loader):
        torch.empty((), dtype=torch.int64, device="cpu").random_()


def has_known_order(loader: Any) -> bool:
    """Whether its order is decided by PyTorch's own samplers, and so by an ``Order``."""
    source = source_of(loader)
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    homes = (type(part).__module__.partition(".")[0] for part in parts_of(source)[1:])
    return set(homes) <= {"torch", "accelerate"}


def is_stateful(loader: Any) -> bool:
    """Accelerate's loaders have the methods even if the loader inside them has not."""
    source = source_of(loader)
    has_methods = all(hasattr(source, name) for name in ("state_dict", "load_state_dict"))
    return has_methods and getattr(source, "use_stateful_dataloader", True)


def has_loaded_a_state(loader: Any) -> bool:
    """It is known only of torchdata's ``StatefulDataLoader``."""
    return getattr(source_of(loader), "next_iter_state", None) is not None


def settle_loaded_state(loader: Any) -> None:
    """Have torchdata's loader restore its iterator now, since that draws a random number."""
    if has_loaded_a_state(loader):
        source = source_of(loader)
        getattr(source, "base_dataloader", source).state_dict()


def _have_same_keys(first: Any, second: Any) -> bool:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return True
    return first.keys() == second.keys() and all(
        _have_same_keys(first[k], second[k]) for k in first
    )


def _kind(loader: Any) -> str:
    return f"{type(source_of(loader)).__name__} {length_of(loader)}"


def _copy_of_state(loader: Any) -> Any:
    """None if the state is large, or would not load under ``weights_only=True``."""
    room = _MAX_STATE_ITEMS

    def copied(item: Any) -> Any:
        nonlocal room
        if type(item) in ATOMS:
            return item
        is_tensor = type(item) is torch.Tensor
        if not (is_tensor or type(item) in (dict, list, tuple)):
            raise TypeError
        if (room := room - (item.numel() // 64 if is_tensor else len(item))) < 0:
            raise TypeError
        if isinstance(item, dict):
            return {copied(key): copied(value) for key, value in item.items()}
        if is_tensor:
            return item.clone()
        return type(item)(item if holds_only_atoms(item) else map(copied, item))

    state = source_of(loader).state_dict()
    with suppress(TypeError):
        return copied(state)
    return None


def generators_of(loader: Any) -> list[torch.Generator]:
    """Its own and its samplers'."""
    return _generators(parts_of(loader))


def _split_of(loader: Any) -> str:
    found, level = [], [getattr(source_of(loader), "dataset", None)]
    for _ in range(_MAX_WRAPPERS):
        for indices in (each.indices for each in level if isinstance(each, Subset)):
            found += [str(indices[place]) for place in range(min(len(indices), _SHOWN_INDICES))]
        inner = (x for each in level for x in getattr(each, "__dict__", {}).values())
        level = [x for x in inner if Dataset in type(x).__mro__]
    return " ".join(found)


def _generators(parts: list[Any]) -> list[torch.Generator]:
    generators = (getattr(part, "generator", None) for part in parts)
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def _is_at_the_start_of(generator: torch.Generator, state: torch.Tensor) -> bool:
    other = torch.Generator(generator.device)
    other.set_state(state)
    return torch.equal(other.manual_seed(other.initial_seed()).get_state(), generator.get_state())


def _first_integer(parts: list[Any], name: str) -> int | None:
    return next((value for part in parts if type(value := getattr(part, name, None)) is int), None)
