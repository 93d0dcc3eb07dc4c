"""Pipeline stages: each rank holds other parameters, and the rules see those of all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradgate._core.errors import listing
from gradgate._core.interface import Gradients, Weights
from gradgate._core.names import Names
from gradgate._kernels.mixed import MixedKernels, Part
from gradgate.torch._gradients.layout import Round
from gradgate.torch._gradients.reduced import ReducedKernels, shared_backend


class Pipeline:
    """Joins the stages' gradients. Names are exchanged once; each call adds two all-reduces."""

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
            self._exchange_names(names, [parameter.ndim for parameter in parameters])
        elif names != self._stage_names:
            raise ValueError(
                "This stage's parameters differ from those of the first call. Pass the same ones "
                "each time, frozen ones included, or make a new Clipper on every stage."
            )
        device = parameters[0].device if parameters else _device_of(self._group)
        backend, count = shared_backend(device), len(self._names.first)

        def spread(kernels: Any) -> ReducedKernels:
            everywhere = MixedKernels(count, [Part(self._places, kernels)], backend)
            # An entry has one owner, or copies on tied stages: the greatest is right for both.
            return ReducedKernels(everywhere, [Round(self._group, {})], device)

        def weights() -> Weights:
            return Weights(spread(gradients.weights().kernels), self._ndims, [0] * count)

        kernels, present = spread(gradients.kernels), backend.full((count,), 0.0)
        present[backend.constant(self._places, backend.xp.int64)] = backend.array(gradients.present)
        return self._names, Gradients(kernels, kernels.anywhere(present), weights)

    def _exchange_names(self, stage_names: Names, ndims: list[int]) -> None:
        stages: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(stages, (stage_names, ndims, self._tied), group=self._group)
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


def _device_of(group: Any) -> torch.device:
    """The device for the collectives of a stage that has no parameters."""
    accelerator = torch.accelerator.current_accelerator()
    on_cpu = accelerator is None or "gloo" in dist.get_backend(group)
    return torch.device("cpu") if on_cpu or accelerator is None else accelerator
