"""float32 stand-ins for a bounded piece of a model: its weights, gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgate._kernels.mixed import grouped
from gradgate.torch._gradients import layout
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._rounding.noise import noise_for, round_

PIECE_ELEMENTS = 1 << 22
"""The stand-ins of so many, with Adam's temporaries and the noise, take about 130 MB."""
SAMPLED_ELEMENTS = 2048
COMPENSATION = "compensation"
"""The key under which ``kahan=True`` keeps what rounding has taken from a weight."""


class Part(NamedTuple):
    """A parameter, or some of its elements."""

    parameter: Tensor
    group: dict[str, Any]
    key: int
    """Of its noise."""
    factor: Any = None
    """What its gradient is still to be multiplied by: a number or a tensor."""
    rows: slice | Tensor | None = None
    is_sample: bool = False
    touched: Tensor | None = None
    """For a sparse gradient, the rows that it has."""

    @classmethod
    def whole(
        cls, parameter: Tensor, group: dict[str, Any], key: int, factor: Any, is_known: bool
    ) -> Part:
        """All that a step can move. If the optimizer ``is_known``, that may be only a few rows."""
        if parameter.grad is None or not parameter.grad.is_sparse:
            return cls(parameter, group, key, factor)
        touched = parameter.grad._indices()[0].unique()
        moves_others = not is_known or group.get("momentum") or group.get("weight_decay")
        return cls(parameter, group, key, factor, None if moves_others else touched, False, touched)

    def of(self, tensor: Tensor) -> Tensor:
        """Its elements on this rank, of the parameter or of any dense tensor like it."""
        tensor = local(tensor.detach())
        if self.is_sample:
            return sample_of(tensor)
        return tensor if self.rows is None else tensor[self.rows]

    def sample(self, values: Tensor) -> Tensor:
        """Some of ``values``, which are like the result of ``of``, among those with a gradient."""
        if self.is_sample:
            return values
        is_wider = self.touched is not None and self.rows is None
        return sample_of(values[self.touched] if is_wider else values)

    def sparse_gradient(self) -> Tensor:
        """In float32, for its rows."""
        grad = self.parameter.grad.float().coalesce()  # type: ignore[union-attr]
        if not isinstance(self.rows, Tensor):
            return grad
        indices, shape = grad.indices().clone(), (len(self.rows), *grad.shape[1:])
        indices[0] = torch.searchsorted(self.rows, indices[0])
        return torch.sparse_coo_tensor(indices, grad.values(), shape, check_invariants=False)

    @property
    def is_last(self) -> bool:
        rows = self.rows
        return not isinstance(rows, slice) or rows.stop >= len(local(self.parameter.detach()))


class Write(NamedTuple):
    """Rounded values, and the tensor whose ``part`` is to get them."""

    part: Part
    stored: Tensor
    values: Tensor


def write_all(writes: Sequence[Write]) -> None:
    for alike in grouped(writes, lambda w: (w.stored.dtype, torch.is_tensor(w.part.rows))).values():
        if torch.is_tensor(alike[0].part.rows):
            for part, stored, values in alike:
                stored.detach()[part.rows] = values.to(stored.dtype)
        else:
            torch._foreach_copy_([w.part.of(w.stored) for w in alike], [w.values for w in alike])


def sample_of(tensor: Tensor) -> Tensor:
    """With an even step, the sample might lie in a few columns of a matrix."""
    return tensor.reshape(-1)[:: tensor.numel() // SAMPLED_ELEMENTS | 1]


def in_pieces(parts: Iterable[Part], may_cut: bool) -> list[list[Part]]:
    """The largest come first, so that memory runs out before a write if it does.

    Without ``may_cut``, ranks with unequal shards get the same pieces, as a step may communicate.
    """

    def size(part: Part) -> int:
        return (part.of(part.parameter) if may_cut else part.parameter).numel()

    def kind(part: Part) -> Any:
        return part.parameter.device, part.parameter.dtype, part.touched is None

    ordered = sorted(parts, key=lambda part: -size(part))
    ordered = [each for part in ordered for each in _cut(part)] if may_cut else ordered
    pieces: list[list[Part]] = []
    for alike in grouped(ordered, kind).values():
        room = 0
        for part in alike:
            if not pieces or part is alike[0] or size(part) > room:
                pieces.append([])
                room = PIECE_ELEMENTS
            pieces[-1].append(part)
            room -= size(part)
    return pieces


def _cut(part: Part) -> Iterator[Part]:
    whole = part.of(part.parameter)
    if whole.numel() <= PIECE_ELEMENTS or part.touched is not None:
        yield part
        return
    width = whole.numel() // len(whole)
    step = max(PIECE_ELEMENTS // width, 1)
    for start in range(0, len(whole), step):
        yield part._replace(key=part.key + start * width, rows=slice(start, start + step))


class _Column(NamedTuple):
    """One kind of tensor, such as the weights or a moment, for some of a piece's parts."""

    parts: Sequence[Part]
    wide: Sequence[Tensor]
    joined: Tensor | None
    """The memory of ``wide``, if that is still end to end."""


class WidePiece:
    """It changes nothing of the model or the optimizer: ``prepare`` says what to write.

    Under an optimizer that treats each element by itself, the stand-ins are ``flat`` and local.
    """

    def __init__(self, parts: Sequence[Part], state: Mapping[Tensor, Any], flat: bool) -> None:
        is_sparse = parts[0].touched is not None
        self.parts, self._flat = parts, flat and not is_sparse
        self._before = [state.get(part.parameter, {}) for part in parts]
        self._weights = self._widened(parts, [part.parameter for part in parts])
        self.stand_ins = self._weights.wide
        grads: Sequence[Tensor] = (
            [part.sparse_gradient() for part in parts]
            if is_sparse
            else self._widened(parts, [part.parameter.grad for part in parts]).wide
        )
        for part, weight, grad, entry in zip(
            parts, self.stand_ins, grads, self._before, strict=True
        ):
            weight.grad = grad
            if part.factor is not None:
                local(grad).mul_(part.factor)
            if COMPENSATION in entry:
                local(weight).add_(part.of(entry[COMPENSATION]).reshape(local(weight).shape))
        self.entries = [
            {key: _sparse_as(value, torch.float32) for key, value in entry.items()}
            for entry in self._before
        ]
        self._columns: dict[Any, _Column] = {}
        arrays, counts = self._keys(self._before)
        for (key, _), places in arrays.items():
            column = self._widened(
                [parts[i] for i in places], [self._before[i][key] for i in places]
            )
            self._columns[key, tuple(places)] = column
            for place, wide in zip(places, column.wide, strict=True):
                self.entries[place][key] = wide
        for (key, dtype), places in counts.items():
            values = [self._before[i][key] for i in places]
            copies = (
                [v.float() for v in values]
                if dtype.itemsize == 2
                else torch._foreach_add(values, 0)
            )
            for place, copy in zip(places, copies, strict=True):
                self.entries[place][key] = copy

    def state(self) -> dict[Tensor, dict[str, Any]]:
        return {p: entry for p, entry in zip(self.stand_ins, self.entries, strict=True) if entry}

    def groups(self) -> list[dict[str, Any]]:
        by_group = grouped(range(len(self.parts)), lambda i: id(self.parts[i].group))
        return [
            {**self.parts[places[0]].group, "params": [self.stand_ins[i] for i in places]}
            for places in by_group.values()
        ]

    def take_state(self, state: Mapping[Tensor, dict[str, Any]]) -> None:
        """After the stand-ins' step."""
        self.entries = [state.get(stand_in, {}) for stand_in in self.stand_ins]
        for stand_in in self.stand_ins:
            stand_in.grad = None

    def changes(self, index: int, key: str | None) -> tuple[Tensor, Tensor] | None:
        """A sample of a weight, or of its state under ``key``: as it is stored, and as stepped."""
        part = self.parts[index]
        old = part.parameter if key is None else self._before[index].get(key)
        new = self.stand_ins[index] if key is None else self.entries[index][key]
        if not isinstance(old, Tensor) or old.itemsize != 2:
            return None
        return part.sample(part.of(old)), part.sample(local(new))

    def prepare(self, unfinished: dict[Tensor, dict[str, Any]]) -> list[Write]:
        """Round, and take all the memory that is needed.

        ``unfinished`` gets each parameter's next state, which may be made over several pieces.
        """
        self._noise: tuple[Any, Tensor] | None = None
        writes = self._compensations()
        writes += self._rounded(self._weights, [part.parameter for part in self.parts])
        arrays, _ = self._keys(self.entries)
        for part, before, entry in zip(self.parts, self._before, self.entries, strict=True):
            kept = unfinished.setdefault(part.parameter, dict(before))
            for key, value in entry.items():
                if not self._is_array(part, key, value, is_wide=True):
                    kept[key] = _sparse_as(value, part.parameter.dtype)
                elif not isinstance(kept.get(key), Tensor):
                    like = part.parameter if self._flat or part.rows is not None else value
                    kept[key] = torch.zeros_like(like, dtype=part.parameter.dtype)
        for (key, _), places in arrays.items():
            wide = [self.entries[i][key] for i in places]
            column = self._columns.get((key, tuple(places)))
            if column is None or any(a is not b for a, b in zip(wide, column.wide, strict=True)):
                column = _Column([self.parts[i] for i in places], wide, None)
            writes += self._rounded(column, [unfinished[p.parameter][key] for p in column.parts])
        return writes

    def _compensations(self) -> list[Write]:
        """With ``kahan=True`` a weight is rounded to the nearest, and the rest is kept."""
        writes = []
        for part, weight, entry in zip(self.parts, self.stand_ins, self._before, strict=True):
            if COMPENSATION in entry:
                wide, target = local(weight), part.of(entry[COMPENSATION])
                nearest = wide.to(target.dtype)
                rest = (wide - nearest).nan_to_num_(0, 0, 0).view(target.shape)
                writes.append(Write(part, entry[COMPENSATION], rest))
                wide.copy_(nearest)
        return writes

    def _rounded(self, column: _Column, stored: Sequence[Tensor]) -> list[Write]:
        targets = [part.of(each) for part, each in zip(column.parts, stored, strict=True)]
        joined, sizes = column.joined, [target.numel() for target in targets]
        if joined is None:
            joined = torch.cat([local(each.detach()).reshape(-1) for each in column.wide])
        if targets[0].itemsize == 2:
            # A weight and its moments share their noise. Each is still right on average.
            keys = [part.key for part in column.parts]
            if self._noise is None or self._noise[0] != (sizes, keys):
                self._noise = (sizes, keys), noise_for(sizes, keys, joined.device)
            round_(joined, self._noise[1], targets[0].dtype)
        values = [v.view(t.shape) for t, v in zip(targets, joined.split(sizes), strict=True)]
        return list(map(Write, column.parts, stored, values))

    def _widened(self, parts: Sequence[Part], tensors: Sequence[Any]) -> _Column:
        sources = [part.of(each) for part, each in zip(parts, tensors, strict=True)]
        sizes = [source.numel() for source in sources]
        joined = torch.empty(sum(sizes), dtype=torch.float32, device=sources[0].device)
        flat = joined.split(sizes)
        shaped = [each.view(source.shape) for each, source in zip(flat, sources, strict=True)]
        torch._foreach_copy_(shaped, sources)
        wide = flat if self._flat else list(map(_sharded_as, shaped, tensors))
        return _Column(parts, [each.detach() for each in wide], joined)

    def _keys(self, entries: Sequence[dict[str, Any]]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The places of the entries that have an array, and a count, under each key and dtype."""
        arrays: dict[Any, list[int]] = {}
        counts: dict[Any, list[int]] = {}
        for place, (part, entry) in enumerate(zip(self.parts, entries, strict=True)):
            for key, value in entry.items():
                if self._is_array(part, key, value, is_wide=entries is not self._before):
                    stored = self._before[place].get(key)
                    dtype = stored.dtype if isinstance(stored, Tensor) else part.parameter.dtype
                    arrays.setdefault((key, dtype), []).append(place)
                elif isinstance(value, Tensor) and not value.ndim and key != COMPENSATION:
                    counts.setdefault((key, value.dtype), []).append(place)
        return arrays, counts

    def _is_array(self, part: Part, key: str, value: Any, is_wide: bool) -> bool:
        """Whether it is widened and rounded, as a moment is and a count of steps is not."""
        if not isinstance(value, Tensor) or value.is_sparse or key in ("step", COMPENSATION):
            return False
        is_of_scalar = not part.parameter.ndim and value.dtype == part.parameter.dtype
        is_float = value.is_floating_point() and value.itemsize in (2, 4)
        return is_float and (bool(value.ndim) or (is_of_scalar and not is_wide))


def _sparse_as(value: Any, dtype: torch.dtype) -> Any:
    """SGD's momentum is sparse if its gradient is. It decays fast enough for nearest rounding."""
    is_sparse = isinstance(value, Tensor) and value.is_sparse
    return value.float().coalesce().to(dtype) if is_sparse else value


def _sharded_as(values: Tensor, like: Any) -> Tensor:
    if not layout.running() or not isinstance(like, layout.dtensor_type()):
        return values
    stride = torch.empty(like.shape, device="meta").stride()
    mesh, placements = like.device_mesh, like.placements
    return like.from_local(values, mesh, placements, shape=like.shape, stride=stride)  # type: ignore[no-any-return]
