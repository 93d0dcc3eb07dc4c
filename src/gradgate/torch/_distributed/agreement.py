"""The last check across ranks: that all have measured the same, and will decide alike."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradgate._core.engine import RuleEngine
from gradgate._core.errors import listing
from gradgate._core.norms import Norms
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._distributed.status import checksum
from gradgate.torch._gradients.collectives import all_reduce_max
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.questions import Questions
from gradgate.torch._gradients.sampling import SAMPLE_EVERY, sample, spread_view
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._private_ranks import is_flat_shard

_TOLERANCE = 1e-5
"""Replicas have the same bits, but unlike processors may round their norms differently."""
_SAMPLED_ELEMENTS = 64
_ADDRESS = re.compile(r" at 0x\w+")  # as in the repr of a function that a user's rule holds


class Agreement:
    """One all-reduce finds the greatest and the least of each number. It adds no wait."""

    def __init__(
        self,
        parameters: ParameterSet,
        norms: Norms,
        engine: RuleEngine,
        scale: torch.Tensor | None,
        ranks: Ranks,
        questions: Questions,
    ) -> None:
        backend, self._names = backend_on(ranks.device), parameters.names.first
        rates = [group.get("lr") for each in parameters.optimizers for group in each.param_groups]
        rates = [None if torch.is_tensor(r) and not r.is_cpu else r and float(r) for r in rates]
        rules = _ADDRESS.sub("", f"{engine.rules} {engine.step}")
        checksums = [checksum(rules), checksum(str(rates))]
        weights = _sum_of_weights(parameters.tensors) if engine.step % SAMPLE_EVERY == 0 else [0.0]
        parts = [norms.value, weights, checksums, [0.0] if scale is None else scale[None]]
        values = torch.cat([backend.array(part) for part in parts]).nan_to_num(-1.0, -1.0)
        both = torch.cat([values, -values])
        self._extremes = questions.ask(all_reduce_max(both, ranks.groups, ranks.device))

    def weights_differ(self) -> bool:
        return bool(self._apart()[-4])

    def _apart(self) -> Any:
        greatest, negated_least = np.split(self._extremes.value, 2)
        differ = apart(greatest, -negated_least)
        differ[-3:] = greatest[-3:] > -negated_least[-3:]  # checksums and the scale must be equal
        return differ

    def check(self) -> None:
        *norms, _, rules, rates, scales = self._apart()
        if rates:
            raise RuntimeError(
                "The ranks have different learning rates, so their replicas would drift apart. A "
                "rank that has run out of batches no longer runs the body of an epoch() loop: give "
                "the gate scheduler=, or set the rate in on_update."
            )
        if scales:
            raise RuntimeError(
                "The ranks have different loss scales, so their gradients cannot be averaged. Make "
                "the same scaler on every rank, and load its state on all of them."
            )
        if rules:
            raise RuntimeError(
                "The ranks' gates have different rules, or have made different numbers of "
                "decisions. Give every rank the same clip=, and load the gate's state on all."
            )
        if (rows := np.flatnonzero(norms)).size:
            raise RuntimeError(
                f"The ranks have different gradients for {listing([self._names[i] for i in rows])}"
                " after averaging, so their replicas would drift apart. The window was dropped. "
                "Look for code that changes .grad on some ranks, and for a communication hook "
                "that does not average."
            )


def apart(greatest: Any, least: Any) -> Any:
    """Where the ranks' numbers differ by more than rounding explains."""
    return greatest - least > _TOLERANCE * abs(greatest)


def is_whole(parameter: torch.Tensor) -> bool:
    return type(parameter) in PLAIN and not is_flat_shard(parameter)


def magnitudes(tensors: Sequence[torch.Tensor]) -> list[float]:
    """The sum of the magnitudes in a sample of each tensor. It waits for the device."""
    views = [spread_view(tensor, _SAMPLED_ELEMENTS) for tensor in tensors]
    sums = [_magnitude(view) for view in views if view is not None]
    values = iter(torch.stack([s.to(sums[0].device) for s in sums]).tolist() if sums else ())
    return [0.0 if view is None else next(values) for view in views]


def _magnitude(values: torch.Tensor) -> torch.Tensor:
    return values.abs().float().nan_to_num(0, 0).sum()


def _sum_of_weights(parameters: Sequence[torch.Tensor]) -> Any:
    """Of the magnitudes in a sample of those that every rank holds whole."""
    whole = [p for p in parameters if p.requires_grad and is_whole(p)]
    values = sample(whole, _SAMPLED_ELEMENTS)
    return [0.0] if values is None else _magnitude(values)[None]
