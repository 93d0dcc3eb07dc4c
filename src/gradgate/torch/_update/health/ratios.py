"""How far a step has moved each tensor of weights, from a sample of its stored values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradgate.torch._gradients import layout
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._private import is_flat_shard
from gradgate.torch._update.parameters import ParameterSet
from gradgate.torch._update.sampling import spread_view
from gradgate.torch._update.status import gather

ELEMENTS = 8192
"""Of each tensor at most, which puts the ratio within about 2% where the changes are alike."""


class WeightSample:
    """Taken before a step."""

    def __init__(self, parameters: ParameterSet, data_groups: Sequence[Any]) -> None:
        pairs = zip(parameters.names.first, parameters.tensors, strict=True)
        self._named = {name: p for name, p in pairs if p.requires_grad}
        tensors = list(self._named.values())
        meshes = {p.device_mesh: None for p in tensors if isinstance(p, layout.dtensor_type())}
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        groups += data_groups if any(map(is_flat_shard, tensors)) else ()
        self._groups = list(dict.fromkeys(groups))
        self._before = self._take()

    def ratios(self) -> dict[str, float]:
        """After the step. A tensor of zeros has the ratio inf if it has moved, and else 0."""
        squares = np.zeros((2, len(self._named)))
        rows = zip(self._named.values(), self._before, self._take(), strict=True)
        for index, (parameter, before, after) in enumerate(rows):
            if before.size and before.shape == after.shape:
                change, stands_for = after - before, local(parameter).numel() / before.size
                sums = np.vdot(change, change).real, np.vdot(before, before).real
                squares[:, index] = np.multiply(sums, stands_for)
        if self._groups:  # replicas count several times, above and below the line alike
            squares = gather(squares.ravel().tolist(), self._groups).sum(0).reshape(2, -1)
        with np.errstate(all="ignore"):
            ratios = np.where(squares[0] == 0, 0.0, np.sqrt(squares[0] / squares[1]))
        return dict(zip(self._named, ratios.tolist(), strict=True))

    def _take(self) -> list[Any]:
        """One copy to the host for each device."""
        views = [spread_view(parameter, ELEMENTS) for parameter in self._named.values()]
        samples: list[Any] = [np.empty(0)] * len(views)
        for device in {view.device for view in views if view is not None}:
            here = {i: v for i, v in enumerate(views) if v is not None and v.device == device}
            joined = torch.cat(list(here.values())).cpu()
            joined = joined.to(torch.complex128 if joined.is_complex() else torch.float64)
            for index, part in zip(
                here, joined.split([len(v) for v in here.values()]), strict=True
            ):
                samples[index] = part.numpy()
        return samples
