"""This process's parameters: their names, their places in whole tensors, and their sketches."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from gradgate._diff.runs import ROUNDING
from gradgate._diff.sketches import (
    BUCKET_OF,
    BUCKETS,
    COLUMN_FACTORS,
    COLUMNS,
    Floats,
    line_factors,
    scattered,
)
from gradgate.torch._diff import private
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._private_ranks import is_flat_shard
from gradgate.torch._watch.program import nameless, owners

_LINES = 64
"""This many lines are widened to float64 at a time: 4 MB."""


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return name if name in ROUNDING else "bfloat16" if "float8" in name else "float32"


def is_readable(tensor: torch.Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta) and type(local(tensor.detach())) in PLAIN


def sketch(tensor: torch.Tensor, first: int = 0) -> Floats:
    """Of this rank's elements, by their places in the whole. A flat shard begins at ``first``."""
    tensor = tensor.detach()
    if isinstance(tensor, layout.dtensor_type()):
        values, places = local(tensor).reshape(-1), _places(tensor)
        if len(places) and places[-1] - places[0] == len(places) - 1:  # as under FSDP2
            return sketch(values, int(places[0]))
        return _scattered(values, places)
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.sparse_dim())]
        starts = (tensor.indices().cpu() * torch.tensor(strides, device="cpu")[:, None]).sum(0)
        places = starts[:, None] + torch.arange(strides[-1], device="cpu")
        return _scattered(tensor.values().reshape(-1), places.reshape(-1))
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    if tensor.is_complex():
        tensor, first = torch.view_as_real(tensor.resolve_conj()), 2 * first
    values = (tensor.cpu() if tensor.is_mps else tensor).reshape(-1)  # MPS has no float64
    if len(values) < COLUMNS:
        return scattered(values.cpu().double().numpy(), first + np.arange(len(values)))
    buckets, factors = (torch.from_numpy(a).to(values.device) for a in (BUCKET_OF, COLUMN_FACTORS))
    line, column = divmod(first, COLUMNS)
    sums = factors.new_zeros(math.ceil((column + len(values)) / COLUMNS), BUCKETS)
    for at in range(0, len(sums), _LINES):
        start = at * COLUMNS - column
        part = values[max(start, 0) : start + _LINES * COLUMNS]
        lines = factors.new_zeros(len(some := sums[at : at + _LINES]), COLUMNS)
        lines.view(-1)[max(-start, 0) :][: len(part)] = part
        some.scatter_add_(1, buckets.expand_as(lines), lines.mul_(factors))
    table = line_factors(line + np.arange(len(sums))[:, None], np.arange(BUCKETS))
    with np.errstate(all="ignore"):
        return (sums.cpu().numpy() * table).sum(0)  # type: ignore[no-any-return]


def _scattered(values: torch.Tensor, places: torch.Tensor) -> Floats:
    return scattered(values.cpu().double().numpy(), places.numpy())


def _axes(tensor: Any) -> list[torch.Tensor]:
    """For each axis of a DTensor, the indices that this rank holds. Nothing is communicated."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    found = []
    for axis, size in enumerate(tensor.shape):
        shape = [size if each == axis else 1 for each in range(tensor.ndim)]
        cuts = [p if getattr(p, "dim", None) == axis else Replicate() for p in tensor.placements]
        indices = torch.arange(size).view(shape)
        mine = distribute_tensor(indices, tensor.device_mesh, cuts, src_data_rank=None)
        found.append(mine.to_local().cpu())
    return found


def _places(tensor: Any) -> torch.Tensor:
    places = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, indices in enumerate(_axes(tensor)):
        places = places + indices * math.prod(tensor.shape[axis + 1 :])
    return places.reshape(-1)


class Tensors:
    """Each parameter is one piece of a whole tensor, or under FSDP1 a piece of each of several."""

    def __init__(self) -> None:
        self.pieces: list[tuple[str, int, str, str]] = []
        """The tensor's name, elements and dtype, and a key for which part of it this is."""
        self._known: dict[int, tuple[torch.Tensor, list[tuple[int, int, slice | None]]]] = {}
        """Each parameter, with the number, the first place and the stretch of each piece."""
        self._names: Counter[str] = Counter()

    def add(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Learn of these and of the rest of their models. Returns those that were new."""
        new = [p for p in parameters if id(p) not in self._known]
        if not new:
            return []
        count = len(self._known)
        for model in dict.fromkeys(owner.model for owner in _in_order(new)):
            for parameter, name, elements, first, within in private.flat_pieces(model):
                self._add(parameter, name, elements, str(first), max(first, 0), within)
            for name, parameter in model.named_parameters():
                is_wanted = is_readable(parameter) and not is_flat_shard(parameter)
                if is_wanted and id(parameter) not in self._known:
                    self._add(parameter, name, parameter.numel(), _part(parameter))
        for parameter in new:
            if id(parameter) not in self._known:
                self._add(parameter, nameless(parameter), parameter.numel(), _part(parameter))
        return [parameter for parameter, _ in list(self._known.values())[count:]]

    def _add(
        self,
        parameter: torch.Tensor,
        name: str,
        elements: int,
        part: str,
        first: int = 0,
        within: slice | None = None,
    ) -> None:
        self._names[name := private.plain_name(name)] += 1
        if self._names[name] > 1:  # as in a generator and its critic
            name = f"{name} #{self._names[name]}"
        _, own = self._known.setdefault(id(parameter), (parameter, []))
        own.append((len(self.pieces), first, within))
        self.pieces.append((name, elements, dtype_name(parameter.dtype), part))

    def numbers(self, parameter: torch.Tensor) -> list[int]:
        return [number for number, _, _ in self._known[id(parameter)][1]]

    def sketches(self, parameter: torch.Tensor, values: torch.Tensor) -> Floats:
        """A line for each of its pieces, from its weights or its gradient."""
        if isinstance(values, layout.dtensor_type()) and values.placements != parameter.placements:  # type: ignore[attr-defined]
            # A partial sum, as under sequence parallelism. All ranks come here together.
            values = values.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]
        return np.stack(
            [
                sketch(values if within is None else values.detach().reshape(-1)[within], first)
                for _, first, within in self._known[id(parameter)][1]
            ]
        )


def _in_order(parameters: list[torch.Tensor]) -> list[Any]:
    found = owners(parameters)
    return [found[id(p)] for p in parameters if id(p) in found]


def _part(parameter: torch.Tensor) -> str:
    if not isinstance(parameter, layout.dtensor_type()):
        return "0"
    return str([indices.reshape(-1)[:1].tolist() for indices in _axes(parameter)])
