"""Finding the Python state that a pass may change: in modules, in a batch, and behind a function.

There are three kinds of it:

- A model's state, such as a counter or a list of memories, must go back before a pass is repeated.
- A *record* is a list, a number or an object's field that a function of the user's refers to. Most
  are logs, which the user expects to show every pass. So only the tensors that they carry go back,
  unless the caller asks for all, or a pass has put NaN into them.
- Of a library's object, such as a logger, only the tensors ever go back.
"""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from gradgate._core.installed import is_library
from gradgate.torch._kernels.memory import has_memory
from gradgate.torch._passes.containers import (
    ATOMS,
    Items,
    Kind,
    are_same,
    holds_only_atoms,
    items_of,
    kind_of,
    put,
    refill,
    tensors_in,
    values_of,
    walk,
)
from gradgate.torch._private import buffers_of, children_of, parameters_of

_MAX_DEPTH = 5
_MAX_ENTERED, _MAX_RECORDED = 64, 10_000
"""A container with more items is data, and not the state of a run."""
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STATE, _RECORD, _LIBRARY = range(3)


class Reachable:
    """The items of every container that was found, and the state of every random generator.

    It copies no tensor's values. ``under_fsdp`` leaves alone the attributes that hold tensors with
    a graph, as these may be views of weights that FSDP has since freed. Unless it ``is_thorough``,
    it leaves out parameters, functions in modules, and the modules and generators in functions.
    """

    def __init__(self, under_fsdp: bool = False, is_thorough: bool = True) -> None:
        self.buffers: list[tuple[Hashable, Any]] = []
        self.others: list[tuple[Hashable, Any]] = []
        self.parameters: list[tuple[Hashable, Any]] = []
        """The tensors and arrays that were found, each with a key that outlasts a replacement."""
        self.statistics: set[int] = set()
        """The ``id`` of each module with running statistics, which do not affect its training."""
        self._under_fsdp, self._is_thorough = under_fsdp, is_thorough
        self._containers: tuple[list[tuple[Any, Any]], ...] = ([], [], [])
        self._variables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._lazy: list[torch.nn.Module] = []
        self._seen: set[int] = set()
        self._children: list[Any] = []
        self._views: list[Any] | None = None
        self._viewed: list[Any] = []

    def add_module(self, root: torch.nn.Module) -> None:
        seen, containers = self._seen, self._containers[_STATE]
        stack = [(root, self._under_fsdp)]
        while stack:
            module, is_sharded = stack.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(owner := id(module))
            is_sharded = is_sharded or type(module).__name__.startswith(("FSDP", "FullySharded"))
            self._children.append(children := children_of(module))
            stack += [(child, is_sharded) for child in children]
            if _is_wrapper(type(module)):
                continue
            if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
                self._lazy.append(module)
                continue
            attributes = vars(module)
            containers.append((attributes, attributes.copy()))
            buffers = buffers_of(module)
            if type(buffers) is dict:  # those of a scripted module are kept in C++
                containers.append((buffers, buffers.copy()))
            # FSDP keeps swapping, freeing and refilling its parameters.
            if self._is_thorough and not is_sharded and type(own := parameters_of(module)) is dict:
                containers.append((own, own.copy()))
                self.parameters += [((owner, k), p) for k, p in own.items() if p is not None]
            if buffers:
                self.buffers += [((owner, k), t) for k, t in buffers.items() if t is not None]
                if attributes.get("track_running_stats") is True:
                    self.statistics.add(owner)
            for name in attributes.keys() - _BOOKKEEPING:
                if type(value := attributes[name]) not in ATOMS:
                    self._add(value, (owner, name), _STATE, is_private=name.startswith("_"))

    def is_current(self) -> bool:
        """Whether finding the same modules again would give this very result. It is far quicker."""
        if self._views is None:
            return False
        now = list(chain.from_iterable(self._views))
        return len(now) == len(self._viewed) and all(map(is_, now, self._viewed))

    def keep_for_reuse(self) -> None:
        """Let ``is_current`` be true, if all that was found can be seen without a call."""
        containers = [container for each in self._containers for container, _ in each]
        views = [vars(c) if type(c).__dictoffset__ and not _is_table(c) else c for c in containers]
        if not (self._generators or self._variables or self._lazy) and all(map(_is_table, views)):
            self._views = [*self._children, *map(values_of, views)]
            self._viewed = list(chain.from_iterable(self._views))

    def copy(self) -> Reachable:
        """One to which more can be added."""
        other = Reachable(self._under_fsdp, self._is_thorough)
        other.buffers, other.others = list(self.buffers), list(self.others)
        other.parameters = []  # so that those of the modules that are added stand apart
        other.statistics, other._seen = set(self.statistics), set(self._seen)
        other._containers = tuple(map(list, self._containers))
        other._variables, other._generators = list(self._variables), list(self._generators)
        other._lazy = list(self._lazy)
        return other

    def add_batch(self, batch: Any) -> list[Any]:
        """Returns its tensors and arrays."""
        arrays = []
        for _, item, items in walk(batch):
            if items is None:
                if isinstance(item, torch.Tensor | np.ndarray):
                    arrays.append(item)
            elif type(item) is not tuple:
                self._containers[_STATE].append((item, items))
        return arrays

    def add_function(self, function: Any) -> None:
        """What it refers to: through a closure, its globals, a bound object or a ``partial``."""
        self._add(function, "loss_of", _RECORD)

    def add_host(self, host: Any) -> None:
        """A library's object, in whose own lists and dicts a pass may collect metrics."""
        self._seen.add(id(host))
        self._containers[_STATE].append((vars(host), vars(host).copy()))
        for name, value in vars(host).items():
            if isinstance(value, dict | list):
                self._add(value, (id(host), name), _STATE, is_private=True)

    def restore(self, records: bool = False, keeps_logs: bool = False) -> None:
        """``keeps_logs`` excepts from ``records`` the lists that have only gained plain values."""
        state, of_user, of_libraries = self._containers
        for container, items in reversed(state):
            self._refill(container, items)
        for container, items in of_user:
            is_wanted = records and not (keeps_logs and _is_log(container, items))
            is_whole = is_wanted or _has_gained_nan(container, items)
            (refill if is_whole else _put_back_tensors)(container, items)
        for container, items in of_libraries:
            _put_back_tensors(container, items)
        for names, values in self._variables:
            names.update({k: v for k, v in values.items() if records or _carries(v, names.get(k))})
        for generator, then in reversed(self._generators):
            set_generator_state(generator, then)
        for module in self._lazy:  # it stays initialized
            is_lazy = isinstance(module, torch.nn.modules.lazy.LazyModuleMixin)
            if not is_lazy and hasattr(module, "reset_running_stats"):
                module.reset_running_stats()  # type: ignore[operator]

    def forget_memories(self) -> bool:
        """Take back the tensors that records have gained. Says whether there were any."""
        lists = [(c, items) for c, items in self._containers[_RECORD] if isinstance(items, list)]
        grown = [(c, items) for c, items in lists if tensors_in(_gained(c, items))]
        for container, items in grown:
            refill(container, items)
        return bool(grown)

    def has_changed(self, records: bool) -> bool:
        """Whether ``restore`` with the same argument would have anything to do."""
        state, of_user, _ = self._containers
        if any(not are_same(items_of(container), items) for container, items in state):
            return True
        if any(
            str(generator_state(generator)) != str(then) for generator, then in self._generators
        ):
            return True
        for container, items in [*of_user, *self._variables]:
            now = items_of(container) or type(items)()
            if records and isinstance(items, list) and len(now) != len(items):
                return True
            if any(records or _carries(old, new) for _, old, new in _replaced(items, now)):
                return True
        return False

    def shorten_logs(self) -> None:
        """Take back the plain values that lists have gained, and nothing else."""
        for container, items in self._containers[_RECORD]:
            if _is_log(container, items):
                refill(container, items)

    def as_it_is_now(self) -> Reachable:
        """The same containers and generators, with what they hold at present."""
        now = Reachable(self._under_fsdp)
        for ours, theirs in zip(self._containers, now._containers, strict=True):
            theirs += [(container, items_of(container)) for container, _ in ours]
        now._variables = [(names, {k: names[k] for k in then}) for names, then in self._variables]
        now._generators = [
            (generator, generator_state(generator)) for generator, _ in self._generators
        ]
        return now

    def _refill(self, container: Any, items: Any) -> None:
        if self._under_fsdp and type(container) is dict:
            views = {k for k, v in [*items.items(), *container.items()] if _has_graph(v)}
            items = {k: v for k, v in items.items() if k not in views}
            items.update({k: container[k] for k in views & container.keys()})
        refill(container, items)

    def _add(
        self, item: Any, key: Hashable, sort: int, depth: int = 0, is_private: bool = False
    ) -> None:
        if isinstance(item, torch.Tensor | np.ndarray):
            self.others.append((key, item))
        elif id(item) in self._seen:
            return
        elif isinstance(item, torch.nn.Module):
            if self._is_thorough or sort == _STATE:
                self.add_module(item)
        elif depth > _MAX_DEPTH:
            return
        elif isinstance(item, GENERATORS):
            self._seen.add(id(item))
            if (self._is_thorough or sort == _STATE) and has_generator_state(item):
                self._generators.append((item, generator_state(item)))
        elif inspect.isroutine(item) or isinstance(item, partial):
            if self._is_thorough or sort != _STATE:
                self._seen.add(id(item))
                self._add_variables(item, key, depth + 1)
        else:
            self._add_container(item, key, sort, depth, is_private)

    def _add_container(
        self, item: Any, key: Hashable, sort: int, depth: int, is_private: bool
    ) -> None:
        cls, kind = type(item), kind_of(item)
        if kind is Kind.SEQUENCE or isinstance(item, dict):
            if len(item) > _MAX_RECORDED:
                return
        elif cls is SimpleNamespace or not is_library(cls.__module__):
            if callable(item) and not isinstance(item, type):  # a loss that is an object
                self._seen.add(id(item))
                item = getattr(item, "__dict__", None)
        elif kind is Kind.OBJECT and not is_private and depth == 0:
            sort = _LIBRARY
        else:
            return
        if (items := items_of(item)) is None:
            return
        self._seen.add(id(item))
        if not isinstance(item, tuple):
            self._containers[sort].append((item, items))
        if holds_only_atoms(items) or (len(items) > _MAX_ENTERED and kind is not Kind.OBJECT):
            return
        for value in values_of(items):
            if type(value) not in ATOMS and (sort != _LIBRARY or torch.is_tensor(value)):
                self._add(value, key, sort, depth + 1, is_private)

    def _add_variables(self, function: Callable[..., Any], key: Hashable, depth: int) -> None:
        values: list[tuple[Any, Any]] = []
        if isinstance(function, partial):
            values = [*enumerate([function.func, *function.args]), *function.keywords.items()]
        elif inspect.ismethod(function):
            values = [("self", function.__self__), ("method", function.__func__)]
        elif inspect.isfunction(function):
            # A library's function may be a decorator, whose closure holds the user's.
            is_users = not is_library(function.__globals__.get("__name__", ""))
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                items = items_of(cell) or {}
                if is_users:
                    self._containers[_RECORD].append((cell, items))
                values += [(name, v) for v in values_of(items) if is_users or callable(v)]
            if is_users:
                names = function.__globals__
                used = {name: names[name] for name in function.__code__.co_names if name in names}
                self._variables.append((names, used))
                values += [*used.items(), *enumerate(function.__defaults__ or ())]
        for name, value in values:
            if type(value) not in ATOMS:
                self._add(value, (key, name), _RECORD, depth)


def _is_wrapper(cls: type) -> bool:
    """The attributes of DDP, FSDP1 and ``torch.compile`` follow their own work, and must stay."""
    return issubclass(cls, DistributedDataParallel) or cls.__name__ in (
        "FullyShardedDataParallel",
        "OptimizedModule",
    )


def _is_table(container: Any) -> bool:
    return isinstance(container, dict | list)


def _has_graph(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _replaced(then: Items, now: Any) -> list[tuple[Any, Any, Any]]:
    """Each key whose value is another object now, with the old value and the new."""
    if isinstance(then, dict):
        rows = [(key, value, now.get(key, value)) for key, value in then.items()]
    else:
        rows = list(zip(range(len(then)), then, now, strict=False))
    return [row for row in rows if row[1] is not row[2]]


def _carries(old: Any, new: Any) -> bool:
    """Whether a variable holds a tensor, or a tuple of them as an LSTM's state is."""
    value = new if old is None else old
    return all(map(torch.is_tensor, value if isinstance(value, tuple) and value else [value]))


def _is_log(container: Any, then: Items) -> bool:
    has_grown = isinstance(container, list) and len(container) > len(then)
    return has_grown and holds_only_atoms(container[len(then) :])


def _has_gained_nan(container: Any, then: Items) -> bool:
    """If the loss depends on such a record, all later batches would seem bad. This may wait."""
    new = _gained(container, then)
    if isinstance(then, dict) and any(type(x) is float and not math.isfinite(x) for x in new):
        return True
    return any(has_memory(tensor) and not tensor.isfinite().all() for tensor in tensors_in(new))


def _gained(container: Any, then: Items) -> list[Any]:
    known = set(map(id, values_of(then)))
    return [value for value in values_of(items_of(container) or []) if id(value) not in known]


def _put_back_tensors(container: Any, items: Items) -> None:
    for key, old, new in _replaced(items, items_of(container)):
        if _carries(old, new):
            put(container, key, old)


def has_generator_state(item: Any) -> bool:
    return isinstance(item, GENERATORS) and not isinstance(item, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
