"""Taking and restoring what a window's passes change: tensors' values, and Python's state.

Most tensors are constant, and some are huge. So the values that are copied are those of the
model's small tensors that are not trained, and of tensors that have been seen to change.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.questions import Answer, Questions
from gradgate.torch._gradients.sampling import is_sampled, spread_view
from gradgate.torch._kernels.dispatch import kernels_for
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._passes.batch import are_equal
from gradgate.torch._passes.copies import Copier, HostCopier, put_back
from gradgate.torch._passes.reachable import Reachable

SMALL_BUFFERS_BYTES = 4 << 20
"""So many bytes of the smallest are always copied, and running statistics besides."""
MAX_COPIED_BYTES = 256 << 20
"""Of tensors that change. For a snapshot it is the size of the trained weights, if that is more."""
_FIRST_WINDOW_BYTES = 64 << 20
"""So many bytes of the smallest tensors are copied before anything is known of them."""

_version, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")
_form = attrgetter("layout", "grad_fn", "is_meta", "is_quantized", "is_nested")
_PLAIN_FORM = (torch.strided, None, False, False, False)
Keyed = Sequence[tuple[Hashable, Any]]


class _Selection(NamedTuple):
    """Some tensors with their keys, and the places of those whose values are to be copied."""

    keys: list[Hashable]
    tensors: list[torch.Tensor]
    chosen: list[int]


class _WatchedTensors:
    """Copies of the chosen tensors, and ways to notice a write to the others."""

    def __init__(
        self, selection: _Selection, copier: Copier | HostCopier, takes_checksums: bool
    ) -> None:
        self.keys, self.tensors, self._chosen = selection
        self._versions = list(map(_version, self.tensors))
        self._addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        self._copies = copier.copy(list(map(self.tensors.__getitem__, self._chosen)))
        self._sums = _checksums(self.tensors) if takes_checksums and self.tensors else None

    def values(self) -> list[torch.Tensor]:
        return self._copies.values()

    def restore(self) -> None:
        for index, values in zip(self._chosen, self._copies.values(), strict=True):
            tensor = self.tensors[index]
            put_back(tensor, values, tensor.data_ptr() != self._addresses[index])
            self._addresses[index] = tensor.data_ptr()

    def counted_writes(self) -> list[int]:
        """The tensors that PyTorch knows to have been written to or pointed elsewhere."""
        versions = list(map(_version, self.tensors))
        addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        if versions == self._versions and addresses == self._addresses:
            return []
        rows = enumerate(zip(versions, addresses, self._versions, self._addresses, strict=True))
        return [i for i, row in rows if row[:2] != row[2:]]

    def other_writes(self) -> Any:
        """A flag for each tensor, on its device, if checksums were taken; and otherwise None."""
        if self._sums is None:
            return None
        now = _checksums(self.tensors)
        return (now != self._sums) & ((now == now) | (self._sums == self._sums))

    def changed(self) -> Iterator[tuple[int, bool]]:
        """Each tensor that has changed, and whether there is a copy of it. This may wait."""
        flags = self.other_writes()
        written = {*self.counted_writes(), *(() if flags is None else _places(flags.tolist()))}
        yield from ((index, False) for index in written.difference(self._chosen))
        for index, values in zip(self._chosen, self._copies.values(), strict=True):
            if not are_equal(values, self.tensors[index].detach()):
                yield index, True


class Snapshot:
    """The model, ``loss_of`` and the batches as they were before a window's first pass."""

    def __init__(self, reachable: Reachable, trained: Sequence[torch.Tensor]) -> None:
        self.reachable, self._trained = reachable, trained
        self.watched: list[_WatchedTensors] = []

    @classmethod
    def of(cls, root: Any, copier: HostCopier) -> Snapshot:
        """Of all containers and tensors in ``root``, however large."""
        snapshot, tensors = cls(Reachable(), ()), arrays_in(root)
        snapshot.reachable.add_batch(root)
        everything = _Selection([None] * len(tensors), tensors, list(range(len(tensors))))
        snapshot.watched.append(_WatchedTensors(everything, copier, takes_checksums=False))
        return snapshot

    def values(self) -> list[torch.Tensor]:
        """The copies, in the order in which their tensors were found."""
        return [values for watched in self.watched for values in watched.values()]

    def restore(self, records: bool = False) -> None:
        """``records`` also takes back the lists and numbers that ``loss_of`` refers to."""
        self.reachable.restore(records)
        for watched in reversed(self.watched):
            watched.restore()

    def has_changed(self, records: bool = False) -> bool:
        """Whether the passes carry any state from one batch to the next. This may wait."""
        statistics = self.reachable.statistics
        return self.reachable.has_changed(records) or any(
            not (isinstance(key := watched.keys[index], tuple) and key[0] in statistics)
            and key != "batch"
            for watched in self.watched
            for index, _ in watched.changed()
        )

    def is_complete(self) -> bool:
        """False if a tensor has changed of which there is no copy. This may wait.

        Trained weights are excused: an embedding with ``max_norm`` writes the same values again.
        """
        trained = {id(parameter) for parameter in self._trained if parameter.requires_grad}
        return all(
            is_copied or id(watched.tensors[index]) in trained
            for watched in self.watched
            for index, is_copied in watched.changed()
        )


class _Cache:
    """What the last snapshot of one kind found, which holds while the same arrays are found."""

    def __init__(self) -> None:
        self.in_model: Reachable | None = None
        self.arrays: list[Any] = []
        self.selection: _Selection | None = None
        self.copier = Copier()


class Snapshots:
    """Takes a model's snapshots, and learns from each window which tensors the passes write to."""

    def __init__(self, parameters: ParameterSet, under_fsdp: bool) -> None:
        self._parameters, self._under_fsdp = parameters, under_fsdp
        self._windows = 0
        self._written: dict[Hashable, int] = {}
        """The size in bytes under each key whose tensors are copied because they change."""
        self.is_full = False
        """Whether some tensor changes that is too large to be copied."""
        self._small: set[Hashable] = set()
        self._caches = {False: _Cache(), True: _Cache()}
        self._current: Snapshot | None = None
        self._asked: list[tuple[_WatchedTensors, Answer]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, since what this has learned goes by the ``id`` of objects."""
        return type(self), (self._parameters, self._under_fsdp)

    def take(self, loss_of: Any = None, may_repeat: bool = True, aside: bool = False) -> Snapshot:
        """Unless the passes ``may_repeat``, it copies only the model's untrained tensors.

        Nothing is learned from one that is taken ``aside``.
        """
        parameters, cache = self._parameters, self._caches[may_repeat]
        if cache.in_model is None or not cache.in_model.is_current():
            cache.in_model = Reachable(self._under_fsdp, may_repeat)
            cache.in_model.add_module(parameters.model)
            cache.in_model.keep_for_reuse()
        keyed = in_model = cache.in_model.buffers + cache.in_model.others
        found = cache.in_model.copy()
        found.add_function(loss_of)
        weights = [] if self._under_fsdp else parameters.tensors + parameters.others
        if may_repeat:
            keyed = found.buffers + found.others + found.parameters
        else:
            weights = list(filterfalse(_requires_grad, weights))
        arrays, looks_closely = [*map(itemgetter(1), keyed), *weights], is_sampled(self._windows)
        is_same = len(arrays) == len(cache.arrays) and all(map(is_, arrays, cache.arrays))
        if cache.selection is None or not is_same or looks_closely:
            frozen = [(id(each), each) for each in weights if not each.requires_grad]
            self._small = _small_keys(_watchable([*in_model, *frozen]), found.statistics)
            own = set(map(id, weights))
            keyed = [(key, each) for key, each in keyed if id(each) not in own]
            cache.arrays = arrays
            cache.selection = self._select([*keyed, *((id(each), each) for each in weights)])
        snapshot = Snapshot(found, parameters.tensors)
        if cache.selection.tensors:
            snapshot.watched.append(_WatchedTensors(cache.selection, cache.copier, looks_closely))
        if not aside:
            self._current = snapshot
        return snapshot

    def add_batch(self, snapshot: Snapshot, batch: Any) -> None:
        """Before the batch's first pass."""
        selection = self._select([("batch", each) for each in snapshot.reachable.add_batch(batch)])
        snapshot.watched.append(_WatchedTensors(selection, Copier(), is_sampled(self._windows)))

    def look(self, questions: Questions) -> None:
        """After a window's passes, and before its step writes to the weights."""
        self._asked = []
        for watched in self._current.watched if self._current else ():
            self._learn(watched, watched.counted_writes())
            if (flags := watched.other_writes()) is not None:
                self._asked.append((watched, questions.ask(flags)))

    def learn(self) -> None:
        """Once the questions are answered."""
        for watched, flags in self._asked:
            self._learn(watched, _places(flags.value.tolist()))
        self._asked = []

    def end_window(self) -> None:
        self._windows += self._current is not None
        self._current = None

    def _select(self, keyed: Keyed) -> _Selection:
        keyed, small, written = _watchable(keyed), self._small, self._written
        chosen = [i for i, (key, _) in enumerate(keyed) if key in small or key in written]
        if self._windows == 0:
            chosen = sorted({*chosen, *_smallest(keyed, _FIRST_WINDOW_BYTES)})
        return _Selection([key for key, _ in keyed], [tensor for _, tensor in keyed], chosen)

    def _learn(self, watched: _WatchedTensors, written: Sequence[int]) -> None:
        for index in written:
            if (key := watched.keys[index]) in self._small or key in self._written:
                continue
            size = sum(t.nbytes for k, t in zip(watched.keys, watched.tensors) if k == key)  # noqa: B905
            limit = max(MAX_COPIED_BYTES, sum(p.nbytes for p in self._parameters.tensors))
            if size + sum(self._written.values()) <= limit:
                self._written[key] = size
                for cache in self._caches.values():
                    cache.selection = None
            else:
                self.is_full = True


def arrays_in(root: Any) -> list[torch.Tensor]:
    """Those that ``Snapshot.of`` copies."""
    found = [(None, each) for each in Reachable().add_batch(root)]
    return [tensor for _, tensor in _watchable(found)]


def _watchable(keyed: Keyed) -> list[tuple[Hashable, torch.Tensor]]:
    """Plain tensors over the memory of those that have any."""
    result = []
    for key, array in keyed:
        if type(array) is np.ndarray and array.flags.writeable:
            with suppress(TypeError, ValueError):  # PyTorch lacks its dtype, or its strides
                array = torch.from_numpy(array)
        elif type(array) not in PLAIN and isinstance(array, torch.Tensor):
            with torch.no_grad():
                array = local(array)
        if type(array) in PLAIN and _form(array) == _PLAIN_FORM and not array.is_inference():
            result.append((key, array))
    return result


def _small_keys(keyed: Keyed, statistics: set[int]) -> set[Hashable]:
    keys = {key for key, _ in keyed if isinstance(key, tuple) and key[0] in statistics}
    return keys | {keyed[index][0] for index in _smallest(keyed, SMALL_BUFFERS_BYTES)}


def _smallest(keyed: Keyed, room: int) -> Iterator[int]:
    for size, index in sorted((tensor.nbytes, index) for index, (_, tensor) in enumerate(keyed)):
        if (room := room - size) < 0:
            return
        yield index


def _checksums(tensors: Sequence[torch.Tensor]) -> Any:
    """The norm of each tensor of floats, and of a sample of any other. It copies no large one."""

    def measurable(tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1):
            return tensor.detach()
        view = spread_view(tensor, 4096)
        return None if view is None else view.float()

    kernels = kernels_for(list(map(measurable, tensors)))
    with kernels.backend.quiet():
        return kernels.measure(2).value


def _places(flags: Sequence[Any]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]
