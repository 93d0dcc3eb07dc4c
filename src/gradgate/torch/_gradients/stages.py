"""Pipeline stages: each rank holds other parameters, and the rules see those of all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.errors import listing
from gradgate._core.interface import Gradients, WeightKernels
from gradgate._core.names import Names
from gradgate._kernels.mixed import KernelPart, MixedKernels
from gradgate.torch._gradients.collectives import current_device, gather_objects, note_device
from gradgate.torch._gradients.layout import Round
from gradgate.torch._gradients.reduced import ReducedKernels, shared_backend
from gradgate.torch._kernels.arrays import as_tensor, to_backend


class Pipeline:
    """Joins the stages' gradients. Names are exchanged once; each call adds one all-reduce."""

    def __init__(self, group: Any, tied: Iterable[str | Sequence[str]]) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"pipeline_group must be a process group that this rank is in, not {group!r}."
            )
        self._group = group
        listed = [tied] if isinstance(tied, str) else tied
        self._tied = [(names,) if isinstance(names, str) else tuple(names) for names in listed]
        self._stage_names: Names | None = None

    def join(
        self, names: Names, parameters: Sequence[torch.Tensor], gradients: Gradients
    ) -> tuple[Names, Gradients]:
        """This stage's gradients, as a part of a list of all stages'."""
        if self._stage_names is None:
            self._exchange_names(names, parameters)
        elif names != self._stage_names:
            raise ValueError(
                "This stage's parameters differ from those of the first call. Pass the same ones "
                "each time, frozen ones included, or make a new Clipper on every stage."
            )
        device = self._device
        backend, count = shared_backend(device), len(self._names.first)

        def spread(kernels: Any) -> ReducedKernels:
            parts = [KernelPart(self._places, kernels)] if self._places else []
            everywhere = MixedKernels(count, parts, backend)
            # An entry has one owner, or copies on tied stages: the greatest is right for both.
            return ReducedKernels(everywhere, [Round(self._group, {})], device)

        def weights() -> WeightKernels:
            return WeightKernels(spread(gradients.weights().kernels), self._ndims, [0] * count)

        kernels = spread(gradients.kernels)
        present = _spread_flags(gradients.present, self._places, count, backend)
        return self._names, Gradients(kernels, kernels.measure_with_codes(present) > 0, weights)

    def _exchange_names(self, stage_names: Names, parameters: Sequence[torch.Tensor]) -> None:
        devices = list(dict.fromkeys(parameter.device for parameter in parameters))
        ndims, kinds = [parameter.ndim for parameter in parameters], [d.type for d in devices]
        for device in devices[:1]:
            note_device(device)
        gathered = gather_objects((stage_names, ndims, self._tied, kinds), self._group)
        # A group may have a back end for each type of device, so all stages must use the same type.
        kind = next((kind for *_, kinds in gathered for kind in kinds if kind != "cpu"), "cpu")
        held = [device for device in devices if device.type == kind]
        self._device = held[0] if held else current_device(kind, self._group)
        stages = [stage[:3] for stage in gathered]
        ties = self._ties(stages)
        uses = Counter(name for names, _, _ in stages for name in names.first if name not in ties)
        indices: dict[str, int] = {}
        further: list[tuple[int, str]] = []
        self._ndims: list[int] = []
        for stage, (names, its_ndims, _) in enumerate(stages):
            called = {
                i: ties[name]
                for i, name in (*enumerate(names.first), *names.further)
                if name in ties
            }
            places = []
            for i, name in enumerate(names.first):
                shown = called.get(i) or (name if uses[name] == 1 else f"stage{stage}.{name}")
                if shown not in indices:
                    indices[shown] = len(indices)
                    self._ndims.append(its_ndims[i])
                places.append(indices[shown])
                further += [(places[i], name)] * (shown != name)
            further += [(places[i], name) for i, name in names.further]
            if len(set(places)) < len(places):
                raise ValueError(f"tied= joins two parameters of stage {stage}. Share one of them.")
            if stage == dist.get_rank(self._group):
                self._places = tuple(places)
        self._names, self._stage_names = Names(tuple(indices), tuple(further)), stage_names

    @staticmethod
    def _ties(stages: Sequence[Any]) -> dict[str, str]:
        """For each tied name, the one under which it is reported. Any stage may declare a tie."""
        ties: dict[str, str] = {}
        for names in (names for _, _, tied in stages for names in tied):
            ties.update(dict.fromkeys(names, next((ties[n] for n in names if n in ties), names[0])))
        known = [
            name for names, _, _ in stages for name in (*names.first, *dict(names.further).values())
        ]
        if unknown := [name for name in ties if name not in known]:
            raise ValueError(
                f"tied= names {listing(unknown)}, which no stage has. They have {listing(known)}."
            )
        return ties


def _spread_flags(flags: Any, places: tuple[int, ...], count: int, backend: ArrayBackend) -> Array:
    """This stage's flags as a vector over all stages' tensors, with 0 for those of the others."""
    spread = backend.full((count,), 0.0)
    if places:
        here = backend.constant(tuple(flags)) if isinstance(flags, Sequence) else flags
        spread[backend.constant(places, backend.xp.int64)] = to_backend(backend, as_tensor(here))
    return spread
