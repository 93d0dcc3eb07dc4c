"""Measuring every Nth update, and putting the figures into its report."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from gradgate._core.engine import RuleEngine
from gradgate._core.record import Record
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._distributed.status import gather
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._gradients.questions import Answer, Questions
from gradgate.torch._guards import noise
from gradgate.torch._guards.ratios import WeightSample
from gradgate.torch._passes.gradient_norms import GradientNorms
from gradgate.torch._passes.peaks import PeakWatch, by_name
from gradgate.torch._private_ranks import fsdp2_gathered, is_flat_shard

_UNKNOWN = -1.0


class _MeasuredPass(NamedTuple):
    """One backward pass: a micro-batch, or a piece of one."""

    position: int
    weight: float
    norm: float
    """Of its own mean gradient. ``_UNKNOWN`` if that cannot be had."""


class HealthMonitor:
    """It only reads, so the run keeps its bits. A measured update waits for the device."""

    def __init__(
        self, every: int | None, parameters: ParameterSet, ranks: Ranks, engine: RuleEngine
    ) -> None:
        self._every, self._parameters, self._ranks = every, parameters, ranks
        self._engine = engine
        self.noise = noise.NoiseScale()
        self._passes: list[_MeasuredPass] = []
        self._has_one_mean = True
        self._sample: WeightSample | None = None
        self._peaks = PeakWatch(parameters.model)
        self._found: tuple[list[str], Answer] | None = None
        """The open window's peaks, once they have been taken from the watch."""

    @property
    def is_due(self) -> bool:
        """Whether the window that is being filled is to be measured."""
        return self._every is not None and self._engine.step % self._every == 0

    def before_forward(self, again: bool = True) -> None:
        """Before a window's first forward pass. Unless ``again``, that may have run already."""
        if self.is_due and (again or not self._peaks.is_started):
            self._peaks.start()
            self._found = None

    def look(self, questions: Questions) -> None:
        if self.is_due:
            names, answer = self._take_peaks()
            self._found = names, questions.ask(answer.value) if names else answer

    def peaks_so_far(self) -> dict[str, float]:
        names, answer = self._take_peaks()
        return by_name(names, answer.value)

    def _take_peaks(self) -> tuple[list[str], Answer]:
        self._peaks.stop()
        if self._found is None:
            names, values = self._peaks.take()
            self._found = names, Answer(values)
        return self._found

    def stop_watching(self) -> None:
        self._peaks.stop()

    def start_window(self) -> None:
        self._passes, self._has_one_mean = [], True

    def note_unlike_losses(self) -> None:
        """Their gradients are not samples of one mean, and so have no noise scale."""
        self._has_one_mean = False

    def norms_so_far(self) -> list[float]:
        """Of an open window's micro-batches, for its state."""
        return [each.norm for each in self._passes]

    def resume_window(
        self, weights: Sequence[float], norms: Sequence[float], peaks: Mapping[str, float]
    ) -> None:
        """The run that saved it may not have measured it."""
        self._peaks.stop()
        self._found = list(peaks), Answer(np.array(list(peaks.values())))
        norms = norms if len(norms) == len(weights) else [_UNKNOWN] * len(weights)
        self.start_window()
        self._passes = list(map(_MeasuredPass, range(len(weights)), weights, norms))

    @contextmanager
    def measuring(
        self, position: int, weight: float, shares: Sequence[float], scale: torch.Tensor | None
    ) -> Iterator[None]:
        """Around a backward pass that multiplies each loss by its share, and all by ``scale``."""
        self._peaks.stop()
        trained = set(self._parameters.tensors)
        wholes = {
            p: whole for whole, p in fsdp2_gathered(self._ranks.model).items() if p in trained
        }
        norms = GradientNorms()
        with norms.watching(wholes.get(p, p) for p in self._parameters.tensors):
            yield
        is_whole = norms.is_whole and not self._ranks.model_groups
        if not is_whole or any(map(is_flat_shard, trained)):
            norm = _UNKNOWN
        elif not any(shares):
            norm = 0.0
        else:
            norm = norms.total() / max(shares) / (1.0 if scale is None else scale.item())
        # Losses with unequal shares make no mean of which each micro-batch is a sample.
        self._has_one_mean &= all(math.isclose(share, shares[0]) for share in shares)
        self._passes.append(_MeasuredPass(position, weight, norm))

    def before_step(self, record: Record) -> None:
        if self._every is None or record.step % self._every:
            return
        record.peaks, self._found = self.peaks_so_far(), None
        passes = [each for each in self._passes if each.position not in record.dropped]
        positions = sorted([*(each.position for each in passes), *record.dropped])
        is_whole = all(each.norm != _UNKNOWN for each in passes)
        if is_whole and len(set(positions)) == len(positions):  # else some came in pieces
            by_position = {each.position: each.norm for each in passes}
            record.batch_norms = tuple(by_position.get(i, math.nan) for i in positions)
        if not record.skipped:
            self._sample = WeightSample(self._parameters, self._ranks.groups)
            record.noise_scale = self._noise_scale(passes, is_whole, record.norm)

    def after_step(self, record: Record) -> None:
        sample, self._sample = self._sample, None
        self.start_window()
        if sample is not None:
            record.update_ratios, record.weight_norms = sample.ratios_and_norms()

    def _noise_scale(
        self, passes: Sequence[_MeasuredPass], is_whole: bool, norm: float
    ) -> float | None:
        counted = [each for each in passes if each.weight]
        ours = [
            len(counted),
            math.fsum(each.weight for each in counted),
            sum(each.weight * each.norm * each.norm for each in counted),
            not (is_whole and self._has_one_mean),
        ]
        batches, weight, squares, unusable = gather(ours, self._ranks.groups).sum(0).tolist()
        used = not unusable and self.noise.add(batches, weight, squares, norm)
        return self.noise.value if used else None
