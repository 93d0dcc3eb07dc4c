"""What the weights and the loss were like earlier in the run, for the day when they go bad."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate._core.loss_course import LossCourse
from gradgate._core.record import Record
from gradgate._kernels.mixed import grouped
from gradgate.torch._distributed import tensor_sums
from gradgate.torch._gradients.sampling import is_sampled

_KEPT_SAMPLES = 8
"""The latest. Older ones are thinned to one for each doubling of the run's length."""
_SMALL, _LARGE = 0.02, 1.0
"""Typical sizes of an element at the start. A tensor that starts at 0 grows from the first, and
one whose start is unknown from at most the second."""
_GREW, _GREW_WITH_THE_LOSS = 10.0, 2.0
_ABSURD = 1e30
"""A norm that no initialisation gives."""
_version = attrgetter("_version")


class Grown(NamedTuple):
    name: str
    parameter: torch.Tensor
    before: float
    now: float
    times: float
    since: int | None
    """The last sampled step at which it had not doubled, or None if there is none."""


class Condition(NamedTuple):
    """Of the trained weights. All ranks have the same."""

    broken: dict[str, torch.Tensor]
    """Those that hold NaN or inf, or that have been absurdly large all along."""
    born_broken: set[str]
    """Those that were so in the first sample."""
    grown: list[Grown]
    """The most first, and those that started at 0 last."""

    @property
    def has_broken(self) -> bool:
        """Whether any tensor has become so in training."""
        return bool(self.broken.keys() - self.born_broken)


class _Sample(NamedTuple):
    step: int
    names: Sequence[str | None]
    """None for a frozen tensor."""
    norms: Any
    """Of this rank's shards. They stay on their device until something goes wrong."""


class RunHistory:
    """It samples the weights' norms in steps 0, 1, 2, 4 and so on, and then in every 64th."""

    def __init__(self, data_groups: Sequence[Any] = ()) -> None:
        self._data_groups = data_groups
        self.start_afresh()

    def start_afresh(self) -> None:
        self.course = LossCourse()
        self._samples: list[_Sample] = []
        self._versions: list[int] | None = None
        self.first_peaks: tuple[int, dict[str, float]] | None = None
        self.last_peaks: dict[str, float] = {}

    @property
    def first_step(self) -> int | None:
        return self._samples[0].step if self._samples else None

    @property
    def has_stepped(self) -> bool:
        """Whether an update has been applied since the first sample."""
        return self._versions is not None

    def before_step(
        self, record: Record, names: Sequence[str], parameters: Sequence[torch.Tensor]
    ) -> None:
        samples, step, loss = self._samples, record.step, record.loss
        if loss is not None and math.isfinite(loss) and record.reason != "empty":
            self.course.add(step, loss)
        if not samples or is_sampled(step - samples[0].step):
            samples.append(_sample(step, names, parameters, _rough_norms))
            if len(samples) > _KEPT_SAMPLES:
                age = samples[-_KEPT_SAMPLES].step - samples[0].step
                if age & (age - 1):
                    del samples[-_KEPT_SAMPLES]

    def note_peaks(self, step: int, peaks: dict[str, float]) -> None:
        self.first_peaks, self.last_peaks = self.first_peaks or (step, peaks), peaks

    def after_step(self, parameters: Sequence[torch.Tensor]) -> None:
        """Of an update that was applied."""
        self._versions = list(map(_version, parameters))

    def go_back_to(self, step: int, course: LossCourse) -> None:
        """The weights are again those that this step met, when the loss had taken that course."""
        self._samples[1:] = [sample for sample in self._samples[1:] if sample.step <= step]
        self.course, self._versions = copy.deepcopy(course), None
        self.last_peaks = {}

    def step_wrote_last(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Whether nothing is known to have written to the weights since the optimizer did."""
        return self._versions == list(map(_version, parameters))

    def examine(
        self, names: Sequence[str], parameters: Sequence[torch.Tensor], start: int | None = None
    ) -> Condition:
        """Growth is measured from the last sample at or before ``start``, or else the first.

        This waits, and is a collective where the weights are sharded.
        """
        latest = max(sum(sample.step <= (start or 0) for sample in self._samples) - 1, 0)
        samples = [
            *self._samples[:1],
            *self._samples[latest:],
            _sample(0, names, parameters, tensor_sums.local_norms),
        ]
        norms = self._whole_norms(samples, names, parameters)
        broken, born_broken, grown = {}, set(), []
        least = _GREW if self.course.is_calm else _GREW_WITH_THE_LOSS
        for name, parameter, (*then, now) in zip(names, parameters, norms, strict=True):
            is_born_so = bool(then) and not then[0] < _ABSURD
            if not math.isfinite(now) or (now >= _ABSURD and (is_born_so or not then)):
                broken[name] = parameter
                born_broken |= {name} if is_born_so else set()
            elif now > 0:
                past = [(s.step, x) for s, x in zip(samples[1:], then[1:], strict=False) if x >= 0]
                # A run that was resumed may have begun to diverge before its first sample.
                is_known = bool(past) and (start is not None or not past[0][0])
                before, root = past[0][1] if past else now, math.sqrt(parameter.numel())
                usual = max(before if is_known else min(before, _LARGE * root), _SMALL * root)
                if now >= least * usual:
                    since = max((step for step, x in past if x < 2 * usual), default=None)
                    grown.append(Grown(name, parameter, before, now, now / usual, since))
        grown.sort(key=lambda each: (not each.before, -each.times))
        return Condition(broken, born_broken, grown)

    def _whole_norms(
        self, samples: Sequence[_Sample], names: Sequence[str], parameters: Sequence[torch.Tensor]
    ) -> list[list[float]]:
        """By tensor and by sample, with -1 where it was not trained."""
        rows = []
        for _, their_names, norms in samples:
            known = dict(zip(their_names, tensor_sums.on_host(norms), strict=True))
            rows.append([known.get(name, -1.0) for name in names])
        norms = np.array(rows)
        if groups := tensor_sums.shard_groups(parameters, self._data_groups):
            with np.errstate(all="ignore"):
                whole = np.sqrt(tensor_sums.summed(norms**2, parameters, groups))
            norms = np.where(norms < 0, norms, whole)
        return norms.T.tolist()  # type: ignore[no-any-return]


def _sample(
    step: int, names: Sequence[str], parameters: Sequence[torch.Tensor], measure: Callable[..., Any]
) -> _Sample:
    trained = [name if p.requires_grad else None for name, p in zip(names, parameters, strict=True)]
    return _Sample(step, trained, measure(parameters))


def _rough_norms(parameters: Sequence[torch.Tensor]) -> Any:
    """In float32, where one above 1e19 is inf. That will do for the past."""
    values = list(map(tensor_sums.values_here, parameters))
    present = [x for x in values if x is not None and x.itemsize > 1]
    if not present:
        return np.zeros(len(values))
    norms: dict[int, torch.Tensor] = {}
    for (_, dtype), alike in grouped(present, attrgetter("device", "dtype")).items():
        wide = torch.promote_types(dtype, torch.float32)
        norms |= dict(zip(map(id, alike), torch._foreach_norm(alike, 2, dtype=wide), strict=True))
    zero = next(iter(norms.values())).new_zeros((), dtype=torch.float32)
    return torch.stack([norms.get(id(x), zero).to(zero) for x in values])
