"""What kind a Trainer's loader is: what decides its rows, and which part has its state."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from gradgate.torch._gate import loaders
from gradgate.torch._gate.attributes import walk

_FIXED_SAMPLERS = (BatchSampler, SequentialSampler, DistributedSampler)


def holder_of(source: Any) -> Any:
    """What has the loader's state, if anything. A plain ``DataLoader`` leaves it to its stream.

    torchdata's loader has only a count for a stream or a sampler that has no state itself.
    """
    if not isinstance(source, DataLoader):
        return source if loaders.is_stateful(source) else None
    dataset, is_stream = source.dataset, isinstance(source.dataset, IterableDataset)
    if not loaders.is_stateful(source):
        is_plain = type(source) is DataLoader and is_stream and not source.num_workers
        return dataset if is_plain and loaders.is_stateful(dataset) else None
    if type(source).__name__ != "StatefulDataLoader" or loaders.is_stateful(dataset):
        return source
    if is_stream:  # whose iterator may have the state, unless it is a generator
        return None if inspect.isgeneratorfunction(getattr(dataset, "__iter__", None)) else source
    samplers = _unsaved_samplers(source)
    return source if not samplers or any(map(loaders.is_stateful, samplers)) else None


def data_loaders_of(source: Any) -> list[DataLoader[Any]]:
    """Itself, or those that it wraps, as WebDataset's loader does."""
    if isinstance(source, DataLoader):
        return [source]
    found = () if loaders.is_inert(source) else walk({(0,): source})
    return list({id(item): item for _, item in found if isinstance(item, DataLoader)}.values())


def is_only_counted(source: Any) -> bool:
    """Whether it is torchdata's loader, with nothing inside that has a state."""
    return loaders.is_stateful(source) and holder_of(source) is None


def is_indexed(source: Any) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def has_library_order(source: Any) -> bool:
    """Whether only the samplers of PyTorch and torchdata decide its rows."""
    return loaders.has_known_order(source) or (is_indexed(source) and not _unsaved_samplers(source))


def has_common_order(source: Any) -> bool:
    """Whether a rank needs only a count of batches to find its place, and no draws of its own."""
    are_fixed = (isinstance(each, _FIXED_SAMPLERS) for each in loaders.parts_of(source)[1:])
    return loaders.is_inert(source) or (has_library_order(source) and all(are_fixed))


def _unsaved_samplers(loader: DataLoader[Any]) -> list[Any]:
    """Those whose place torchdata knows neither by their iterators nor by a count of batches."""
    return [
        each
        for each in loaders.parts_of(loader)[1:]
        if not type(each).__module__.startswith("torchdata.") and type(each) not in _FIXED_SAMPLERS
    ]
