"""The gradients of parameters that are cut across ranks, as the rules take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradgate._core.interface import Axes, Gradients, WeightKernels, units_of
from gradgate._core.norms import Norms
from gradgate._kernels.mixed import MixedKernels, PartKernels
from gradgate.torch._gradients import collectives, partial
from gradgate.torch._gradients.aliases import distinct_kernels, replace
from gradgate.torch._gradients.dtensors import local_parts
from gradgate.torch._gradients.layout import Round, distinct_groups, dtensor_type
from gradgate.torch._gradients.reduced import ReducedKernels, shared_backend
from gradgate.torch._gradients.wrappers import is_flat_shard
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch._kernels.dispatch import kernels_for


def collect_shards(
    parameters: Sequence[torch.Tensor],
    grads: list[torch.Tensor | None],
    rounds: Sequence[Round],
    measure: bool = True,
) -> Gradients:
    """With ``measure``, the 2-norms travel in the all-reduces that say which gradients exist."""
    device, dtensor = parameters[0].device, dtensor_type()

    def shard_kernels() -> ShardKernels:
        return ShardKernels(distinct_kernels(grads, parameters), rounds, grads, grads, parameters)

    codes, kernels = partial.codes_of(parameters, grads), None
    if not measure:
        shared = collectives.all_reduce_max(codes, distinct_groups(rounds), device)
        anywhere = to_backend(shared_backend(device), shared)
    elif max(codes) > partial.PRESENT:  # nothing to measure yet, but the other ranks may not know
        nothing = MixedKernels(len(codes), [], shared_backend(device))
        anywhere = ReducedKernels(nothing, rounds, device).measure_with_codes(codes)
    else:
        kernels = shard_kernels()
        anywhere = kernels.measure_with_codes(codes)
    # Only a rank that lacks a gradient has to wait, to learn whether the others will be summing it.
    pairs = zip(parameters, codes, strict=True)
    if 0 in codes and any(
        not code and p.requires_grad and isinstance(p, dtensor) for p, code in pairs
    ):
        codes = [int(code) for code in anywhere.tolist()]
    if max(codes) > partial.PRESENT:
        for index, settled in partial.settle(parameters, grads, codes).items():
            replace(parameters, grads, index, settled)
        kernels = None

    def weights() -> WeightKernels:
        if any(map(is_flat_shard, parameters)):
            raise ValueError(
                "AGC needs each parameter's shape, which FSDP1 flattens. Use fully_shard, or "
                "another rule."
            )
        of_weights = ShardKernels(
            kernels_for(local_parts(parameters)), rounds, parameters, grads, parameters
        )
        return WeightKernels(of_weights, [p.ndim for p in parameters], [0] * len(parameters))

    return Gradients(shard_kernels() if kernels is None else kernels, anywhere > 0, weights)


class ShardKernels(ReducedKernels):
    """Tensors that are cut across ranks, so that their units may be too.

    ``tensors`` are those under the kernels. A rank gets the units of the ``grads`` that it has.
    """

    def __init__(
        self,
        local: PartKernels,
        rounds: Sequence[Round],
        tensors: Sequence[torch.Tensor | None],
        grads: Sequence[torch.Tensor | None],
        parameters: Sequence[torch.Tensor],
    ) -> None:
        super().__init__(local, rounds, parameters[0].device)
        self._tensors, self._grads, self._parameters = tensors, grads, parameters

    def count_units(self, axes: Axes) -> int:
        return sum(self._counts(axes, self._grads))

    def measure_units(self, axes: Axes) -> Norms:
        xp = self.backend.xp
        held, expected = self._counts(axes, self._tensors), self._counts(axes, None)
        pieces = _split(self._local.measure_units(axes), held)
        for index, count in enumerate(expected):
            if count != held[index]:  # empty or absent here, but the other ranks expect its units
                zeros = self.backend.full((count,), 0.0)
                pieces[index] = Norms(xp, zeros, zeros + 1)
        for group, cut, _ in self._rounds:
            if across := [i for i, axis in cut.items() if axes[i] not in (None, axis)]:
                joined = Norms.concat(xp, [pieces[i] for i in across])
                every = dict.fromkeys(range(joined.scale.shape[0]), 0)
                whole = self._reduce(joined, 2, [Round(group, every)])
                for i, piece in zip(
                    across, _split(whole, [expected[i] for i in across]), strict=True
                ):
                    pieces[i] = piece
        wanted = zip(pieces, self._counts(axes, self._grads), strict=True)
        return Norms.concat(xp, [_split(piece, [count])[0] for piece, count in wanted])

    def _counts(self, axes: Axes, of: Sequence[torch.Tensor | None] | None) -> list[int]:
        """Each parameter's units on this rank; with ``of``, 0 where that has no elements."""
        counts = []
        shards: Sequence[Any] = local_parts(self._parameters)
        of = None if of is None else local_parts(of)
        for index, (axis, shard) in enumerate(zip(axes, shards, strict=True)):
            lacking = of is not None and ((tensor := of[index]) is None or not tensor.numel())
            if axis is None or lacking:
                counts.append(0)
            else:
                counts.append(units_of(shard.shape, axis))
        return counts


def _split(norms: Norms, counts: Sequence[int]) -> list[Norms]:
    pieces, start = [], 0
    for count in counts:
        end = start + count
        pieces.append(Norms(norms.xp, norms.scale[start:end], norms.ratio[start:end]))
        start = end
    return pieces
