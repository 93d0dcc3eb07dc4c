"""A closed window: its sums, its weight and loss over all ranks, and the factor to their mean."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.engine import Outcome
from gradgate._core.pending import Unscale
from gradgate._core.record import Record
from gradgate._core.report import Report, report_of
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._distributed.status import first_given
from gradgate.torch._gate import metrics
from gradgate.torch._gate.gradient_sums import GradientSums
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gate.weighting import sorted_keys
from gradgate.torch._gate.window import LossTerm, Verdict, Window
from gradgate.torch._gradients.collect import collect
from gradgate.torch._guards.shares import SPREAD_LENGTH
from gradgate.torch._kernels.arrays import backend_on, to_backend

_FLOAT32_MAX = torch.finfo(torch.float32).max
_HEADROOM = 2.0**-64
"""In float64, weights are multiplied by this, so that a finite loss times its weight is finite."""


class Totals(NamedTuple):
    """Each of these is summed over the ranks."""

    weight: Any
    divisors: Any
    ranks_with_divisor: Any
    batches: Any
    weighted_batches: Any
    dropped: Any
    kept: Any
    new_metrics: Any
    # The ranks that have come to each verdict.
    unproven: Any
    failed: Any
    raised: Any
    incomplete: Any
    unrepeatable: Any


_VOID = (Verdict.FAILED, Verdict.RAISED, Verdict.INCOMPLETE, Verdict.UNREPEATABLE)
"""After these the sums make no update. They stand last in ``Totals``."""
_VERDICTS = (Verdict.UNPROVEN, *_VOID)


class WindowSums(Sums):
    """Making one averages over the ranks. What is on a device stays there until the one wait."""

    totals: Totals
    """As Python numbers, once the questions are answered."""

    def __init__(
        self,
        window: Window,
        store: GradientSums,
        ranks: Ranks,
        metric_names: list[str],
        spread: torch.Tensor | None,
    ) -> None:
        """The metrics with these names, which all ranks know, are added up with the totals."""
        parameters = store.parameters
        super().__init__(parameters.names, parameters.tensors, store.current())
        self.window, self._store, self._ranks = window, store, ranks
        self.facts = {"weighting": window.basis.value}
        self.scale, self.batches, ask = window.scale, len(window.weights), self.questions.ask
        if ranks.groups:
            with torch.no_grad():
                ranks.average(self.parameters, self.grads, store.summing_dtype)
            store.keep(self.grads)
        self.gradients = collect(self.parameters, self.grads, parameters.model)
        self.in_place = store.keep(self.grads)
        self._changed = store.monitor.ask(self.questions)

        self._scale = ask(1.0 if window.scale is None else window.scale)
        self._losses = ask(_losses(window.terms))
        divisor = window.weighting.divisor
        ours = [math.fsum(window.weights), divisor, divisor > 0, self.batches]
        ours += [self.batches * window.is_weighted, len(window.dropped)]
        ours.append(len({term.position for term in window.terms}))
        self.metric_names = metric_names
        self._new_names = list(
            dict.fromkeys(t.name for t in window.metrics if t.name not in metric_names)
        )
        self._new_metrics, self._metrics = ask(self._metric_sums(self._new_names)), None
        ours.append(len(self._new_names))
        ours += [window.verdict is verdict for verdict in _VERDICTS]
        self._totals, self._loss_sums, self._headroom = ask(ours), None, _HEADROOM
        if window.excess is not None and not ranks.groups:
            totals = backend_on(window.excess.device).array(ours)
            totals[0] += window.excess
            self._totals = ask(totals)
        if spread is not None and not ranks.groups:
            self.spread = ask(spread)
        if ranks.groups:
            backend, columns = backend_on(ranks.device), window.columns
            self._headroom = _HEADROOM if backend.dtype == torch.float64 else 1.0
            weights = backend.array([term.weight * self._headroom for term in window.terms])
            places = backend.array([term.column for term in window.terms], torch.int64)
            both = backend.array([0.0] * columns + ours + [0.0] * SPREAD_LENGTH)
            both.index_add_(0, places, backend.array(self._losses.value) * weights)
            if window.excess is not None:
                both[columns] += backend.array(window.excess)
            if spread is not None:
                both[-SPREAD_LENGTH:] = backend.array(spread)
            if metric_names:
                both = torch.cat([both, backend.array(self._metric_sums(metric_names))])
            ranks.sum(both)
            parts = both.split([columns, len(ours), SPREAD_LENGTH, 2 * len(metric_names)])
            self._loss_sums, self._totals, self.spread = map(ask, parts[:3])
            self._metrics = ask(parts[3]) if metric_names else None

    def _metric_sums(self, names: list[str]) -> Any:
        if not (terms := [term for term in self.window.metrics if term.name in names]):
            return [0.0] * (2 * len(names))
        return metrics.weighted_sums(terms, self.window.weights, names)

    def check_answers(self) -> bool:
        self.totals = totals = Totals._make(map(float, self._totals.value))
        if not self.window.is_weighted:  # estimates and factors leave errors of rounding
            self.totals = totals._replace(weight=_rounded(totals.weight))
        if 0 < totals.weighted_batches < totals.batches:
            raise ValueError(
                "Some ranks gave weight= in this window and others did not, so it has no mean "
                "and was dropped. Give weight= on all ranks, or on none."
            )
        return not totals.failed

    def unscale(self, backend: ArrayBackend) -> Unscale | None:
        """A factor of inf, which makes the rules skip, if nothing makes these sums a mean."""
        if backend is NUMPY:
            values = np.array(self.totals)  # whose numbers may be divided by 0
            scale = np.float64(self._scale.value)
        else:
            values, scale = _moved(self._totals.value, backend), _moved(self._scale.value, backend)
        totals, has_failed = Totals._make(values), values[-len(_VOID) :].sum()
        mean_divisor = totals.divisors / totals.ranks_with_divisor
        factor = self.window.weighting.correction(totals.weight, mean_divisor) / scale
        # A factor beyond float32 (a collapsed scale) counts as the overflow that it would cause.
        is_mixed = totals.weighted_batches * (totals.batches - totals.weighted_batches)
        usable = (factor <= _FLOAT32_MAX) & (has_failed + is_mixed == 0)
        return self._store.unscale(backend.xp.where(usable, factor, math.inf), backend)

    def report(self, outcome: Outcome) -> Report:
        window, totals = self.window, self.totals
        self._store.monitor.settle(self._changed)
        weights = window.weighting.totals(totals.weight)
        nothing, distrusted = not any(weights), bool(totals.incomplete or totals.unrepeatable)
        record = outcome.record(
            weight=totals.weight,
            empty=nothing and not (totals.dropped or totals.raised),
            overflowed=nothing
            or distrusted
            or bool(totals.raised),  # there was a NaN, which could not be left out
            failed=bool(totals.failed or (distrusted and not totals.dropped)),
        )
        self._add_losses(record, weights)
        if totals.new_metrics or self._metrics is not None:
            record.metrics = self._mean_metrics()
        record.loss_scale = None if window.scale is None else float(self._scale.value)
        if (
            nothing or totals.failed or totals.raised or distrusted
        ):  # the rules saw only a factor of inf
            record.norm = record.norm_after = math.nan if record.reason == "nonfinite" else 0.0
            record.nonfinite, record.tensor_norms = (), {}
        if totals.raised:
            record.loss, record.losses = math.nan, None
            self.why_skipped = "a NaN set off an error in loss_of"
        elif distrusted:
            record.loss, record.losses, self.why_skipped = math.nan, None, _why_distrusted(totals)
        else:
            record.dropped, self.drops = tuple(sorted(window.dropped)), int(totals.dropped)
            self.lost = self.drops and self.drops / (self.drops + totals.kept)
        return report_of(record)

    def loss(self) -> float:
        means = self._mean_losses(self.window.weighting.totals(self.totals.weight))
        return sum(means.values()) if means else math.nan

    def deliver(self) -> None:
        self._store.deliver()

    def clear(self) -> None:
        self._store.clear()

    def _mean_metrics(self) -> dict[str, float]:
        sums = metrics.by_name(self.metric_names, self._metrics.value) if self._metrics else {}
        if self.totals.new_metrics:
            new = metrics.by_name(self._new_names, self._new_metrics.value)
            sums |= metrics.over_ranks(new, self._ranks.groups)
        self.metric_names = list(sums) if self._ranks.groups else []
        return {name: total / weight for name, (total, weight) in sums.items() if weight}

    def _each_loss(self) -> Iterator[tuple[LossTerm, float]]:
        losses = self._losses.value
        losses = losses if isinstance(losses, list) else losses.ravel().tolist()
        return zip(self.window.terms, losses, strict=True)

    def _mean_losses(self, weights: Sequence[float]) -> dict[int, float]:
        """By column, for those that have any weight."""
        sums = [0.0] * self.window.columns
        for term, loss in self._each_loss():
            sums[term.column] += term.weight * self._headroom * loss
        if self._loss_sums is not None:
            sums = self._loss_sums.value.tolist()
        return {
            column: total / (weight * self._headroom)
            for column, total in enumerate(sums)
            if (weight := weights[column % len(weights)])  # there may be one for all losses
        }

    def _add_losses(self, record: Record, weights: Sequence[float]) -> None:
        window, means = self.window, self._mean_losses(weights)
        bad = {position for position, is_loss in window.dropped.items() if is_loss}
        bad.update(term.position for term, loss in self._each_loss() if not math.isfinite(loss))
        is_meant = window.is_weighted and not self.totals.dropped
        record.loss = sum(means.values()) if means else None if is_meant else math.nan
        record.nonfinite_batches = tuple(sorted(bad))
        keys = first_given(window.keys, self._ranks.groups) if window.some_idle else window.keys
        if keys and None not in keys:
            columns = {key: column for column, key in enumerate(sorted_keys(keys))}
            record.losses = {key: means[columns[key]] for key in keys if columns[key] in means}


def _rounded(weight: float) -> float:
    whole = float(round(weight)) if math.isfinite(weight) else weight
    return whole if math.isclose(weight, whole, rel_tol=1e-12, abs_tol=1e-9) else weight


def _why_distrusted(totals: Totals) -> str:
    why = "it had to be run again, " + (
        "without a bad batch" if totals.dropped else "in smaller pieces"
    )
    if not totals.unrepeatable:
        return f"{why}, and a pass had written to a large tensor of which there was no copy"
    return (
        f"{why}, and a good batch then gave another loss than before. The model or loss_of has a "
        "state that the gate cannot restore: keep it in a module's buffers or attributes. From "
        "now on a batch is dropped only if its loss is not finite, with no second run"
    )


def _losses(terms: Sequence[LossTerm]) -> list[Any] | torch.Tensor:
    losses = [term.loss for term in terms]
    tensors = [loss for loss in losses if isinstance(loss, torch.Tensor)]
    if not tensors:
        return losses
    if len(tensors) < len(losses) or len({loss.device for loss in tensors}) > 1:
        tensors = list(map(backend_on(tensors[0].device).array, losses))
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0]


def _moved(values: Any, backend: ArrayBackend) -> Array:
    return to_backend(backend, values) if torch.is_tensor(values) else backend.array(values)
