"""Explaining weights that have gone bad: never initialised, spoiled by a step, or diverged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradgate._core.explanation import Explanation
from gradgate._log.wording import figure
from gradgate.torch._diagnosis.history import Condition, Grown, RunHistory
from gradgate.torch._diagnosis.origins import Origin, worst_value
from gradgate.torch._diagnosis.sites import Site
from gradgate.torch._diagnosis.wording import Culprit, place
from gradgate.torch._passes.peaks import LOGITS
from gradgate.torch._private import steps_as_shipped

_PEAK_GREW = 10
Peaks = Mapping[str, float]


class WeightExaminer:
    """A model's trained weights, with what is known of their past and of their optimizers."""

    def __init__(
        self,
        names: Sequence[str],
        parameters: Sequence[torch.Tensor],
        history: RunHistory,
        optimizers: Sequence[Any] = (),
        recovers: bool = False,
    ) -> None:
        """A run that ``recovers`` by itself needs no advice on that."""
        self._recovers = recovers
        self._names, self._parameters, self._optimizers = names, parameters, optimizers
        self.history = history

    def examine(self, start: int | None = None) -> Condition:
        return self.history.examine(self._names, self._parameters, start)

    def explain(self, batches_hold_nan: bool) -> Explanation | None:
        """Without running anything again. It is None if the weights seem sound."""
        condition = self.examine()
        if condition.broken:
            return self.broken(next(iter(condition.broken)), condition)
        is_calm = self.history.course.is_calm
        if not condition.grown or (is_calm and batches_hold_nan):
            return None
        return self.diverged(condition.grown, self.history.last_peaks, is_sure=not is_calm)

    def explain_recovery(self, why: str) -> Explanation:
        condition = self.examine()
        if condition.broken:
            return self.broken(next(iter(condition.broken)), condition)
        text = " ".join([why, *self._describe(condition.grown, self.history.last_peaks)])
        return Culprit().explanation("diverged", text)

    def broken(self, name: str, condition: Condition, value: str | None = None) -> Explanation:
        """``name`` may also be that of a weight that is not trained, and so is not known here."""
        parameter, history = condition.broken.get(name), self.history
        if value is None and parameter is not None:
            is_absurd = not hasattr(parameter, "device_mesh")  # else the NaN may be on another rank
            value = worst_value(parameter) or (
                "absurdly large values" if is_absurd else "NaN or inf"
            )
        site, holds = Site(name.rpartition(".")[0]), f"The weight `{name}` holds {value}"
        is_new = history.first_step is not None and not history.has_stepped
        if name in condition.born_broken or (parameter is None and is_new):
            text = (
                f"{holds}, as it did in the checkpoint that this run resumed. Load an earlier one."
                if history.first_step
                else f"{holds}, and did before the first step: it was never initialised, or was "
                "loaded so. Look for torch.empty(), to_empty(), or a key that a checkpoint lacks."
            )
        elif parameter is not None and (fault := self._fault_of_step(parameter, value)):
            text = f"The optimizer's step wrote {value} into `{name}`, so no batch is to blame. "
            return Culprit().explanation("step", text + fault, site)
        elif history.first_step is None:
            text = (
                f"{holds}, so no batch is to blame. Either it was never initialised, or it has "
                "gone bad in training: then load an earlier checkpoint."
            )
        else:
            text = f"{holds}, so no batch is to blame."
            text += "" if self._recovers else " Load an earlier checkpoint."
        return Culprit().explanation("weights", text, site)

    def diverged(
        self,
        grown: Sequence[Grown],
        peaks: Peaks,
        shrunk_peaks: Peaks | None = None,
        origin: Origin | None = None,
        is_sure: bool = True,
    ) -> Explanation:
        """``shrunk_peaks`` are of the pass that gave ``peaks``, with the weights scaled back."""
        sentences = [
            "The weights have diverged, so no batch is to blame."
            if is_sure
            else "The weights have probably diverged."
        ]
        sentences += self._describe(grown, peaks, shrunk_peaks)
        if origin is not None:
            limit = ", past float16's 65,504" if origin.dtype == torch.float16 else ""
            sentences.append(f"The first {origin.value} is in {place(origin.site)}{limit}.")
        remedy = ""
        if not self._recovers:
            rates = [g["lr"] for o in self._optimizers for g in o.param_groups if g.get("lr")]
            now = f", now {float(max(rates)):.3g}," if rates else ""
            remedy = f"Lower the learning rate{now} and go back, as recover=True does."
        if any("logits" in sentence for sentence in sentences):
            remedy += " A norm on the queries and keys keeps logits small."
        site = origin.site if origin else Site(grown[0].name.rpartition(".")[0])
        return Culprit().explanation(
            "diverged", " ".join([*sentences, remedy.strip()]).strip(), site
        )

    def _describe(
        self, grown: Sequence[Grown], peaks: Peaks, shrunk_peaks: Peaks | None = None
    ) -> Iterator[str]:
        """A sentence each for the weights, the activations and the loss, if they have grown."""
        course, first_peaks = self.history.course, self.history.first_peaks
        if grown:
            (name, _, before, now, times, since), others = grown[0], [g.name for g in grown[1:]]
            text = f"The norm of `{name}` is {figure(now)}"
            if since is not None:
                text = f"The norm of `{name}` grew from {figure(before)} to {figure(now)}"
                text += f" after step {since}"
            else:
                text += f", {figure(times)} times a usual one"
            if others:
                more = f" and {len(others) - 2} more" * (len(others) > 2)
                text += f", and {', '.join(f'`{each}`' for each in others[:2])}{more} grew too"
            yield text + "."
        if first_peaks is not None:
            yield from _grown_peak(first_peaks[1], peaks, f"at step {first_peaks[0]}")
        elif shrunk_peaks is not None:
            yield from _grown_peak(shrunk_peaks, peaks, "with the weights scaled back")
        if not course.is_calm:
            yield (
                f"The loss rose from {figure(min(course.best, course.first))} to "
                f"{figure(course.last)}, from step {course.since} on."
            )

    def _fault_of_step(self, parameter: torch.Tensor, value: str | None) -> str | None:
        """The state or the option that made the step write this, or None if it did not."""
        if not self.history.step_wrote_last(self._parameters):
            return None
        for optimizer in self._optimizers:
            kind = type(optimizer).__name__
            for group in optimizer.param_groups:
                if not any(each is parameter for each in group["params"]):
                    continue
                for key, option in group.items():
                    if key != "params" and _is_nonfinite(option):
                        return f"{kind}'s option {key} is {option}. Give it a finite one."
                entry = getattr(optimizer, "state", {}).get(parameter)
                for key, state in entry.items() if isinstance(entry, dict) else ():
                    if _is_nonfinite(state):
                        return (
                            f"{kind}'s state `{key}` is not finite. Load an earlier checkpoint, "
                            "with its optimizer."
                        )
                if isinstance(eps := group.get("eps"), int | float) and _is_lost(eps, parameter):
                    return f"{kind}'s eps is {eps:g}, so it divides 0 by 0. Give it a larger one."
                if not steps_as_shipped(optimizer):
                    return f"The gradients were finite, so look at {kind}'s step and its hooks."
                if value != "NaN":
                    return f"{kind}'s step overflowed. Lower the learning rate, or clip."
        return None


def _grown_peak(before: Peaks, now: Peaks, when: str) -> Iterator[str]:
    """The first that has overflowed, or else the logits that grew most, or else any output."""
    times = {k: now[k] / before[k] for k in now if 0 < before.get(k, 0) < math.inf}
    grown = [name for name, each in times.items() if not each < _PEAK_GREW]
    if not grown:
        return
    name = next((name for name in grown if not math.isfinite(now[name])), None)
    if name is None:
        name = max(grown, key=lambda each: (each.endswith(LOGITS), times[each]))
    module = name.removesuffix(LOGITS)
    subject = "The output of" if module == name else "The logits in"
    end = figure(now[name]) if math.isfinite(now[name]) else "an overflow"
    where = f"`{module}`" if module else "the model"
    yield f"{subject} {where} grew from {figure(before[name])} ({when}) to {end}."


def _is_nonfinite(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_nonfinite, value))
    if isinstance(value, torch.Tensor):
        return worst_value(value) is not None
    return isinstance(value, float) and math.isnan(value)  # inf often stands for "no limit"


def _is_lost(eps: float, parameter: torch.Tensor) -> bool:
    return not torch.tensor(eps, dtype=parameter.dtype, device="cpu")
