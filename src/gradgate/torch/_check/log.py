"""The log of a loop that has no gate: a report for each update, put together from its steps."""

from __future__ import annotations

import math
import weakref

from gradgate._core.record import Record, skip_reason
from gradgate._core.report import Report, report_of
from gradgate._log.writer import Log
from gradgate.torch._watch.events import Backward, Slot, Step
from gradgate.torch._watch.program import names_of


class StepLog:
    """An update is written once it is known to be whole, as more optimizers may join it."""

    def __init__(self, log: Log, first_step: int = 0) -> None:
        self._log, self._first_step = log, first_step
        self._names: weakref.WeakKeyDictionary[Slot, str] = weakref.WeakKeyDictionary()
        self._record: Record | None = None
        self._passes: set[Backward] = set()
        self._rate: float | None = None
        self._report: Report | None = None

    def add(self, step: Step) -> None:
        number = self._first_step + step.update - 1
        if self._record is not None and self._record.step != number:
            self.flush()
        if self._record is None:
            self._record = Record(step=number, skipped=True)
            self._rate = step.optimizer.param_groups[0].get("lr")
        if step.decision is not None and step.decision.batches:
            self._add_decided(self._record, step.decision.report)
            return
        record, before, after = self._record, *self._norms(step)
        record.tensor_norms.update(before)
        record.norm = math.hypot(*record.tensor_norms.values())
        record.norm_after = math.hypot(record.norm_after, after)
        record.clipped |= not step.skipped and after < math.hypot(*before.values()) * (1 - 1e-6)
        record.skipped &= step.skipped
        self._passes.update(step.window)

    def _add_decided(self, record: Record, report: Report) -> None:
        """A gate has measured all that there is to know, once for all its optimizers."""
        if report is not self._report:
            self._report = report
            record.tensor_norms.update(report.tensor_norms)
            record.norm = math.hypot(record.norm, report.norm)
            record.norm_after = math.hypot(record.norm_after, report.norm_after)
            record.clipped |= report.clipped
            record.skipped &= report.skipped
            record.loss, record.loss_scale = report.loss, report.loss_scale

    def flush(self) -> None:
        if (record := self._record) is None:
            return
        passes = sorted(self._passes, key=lambda each: each.number)
        self._record, self._passes = None, set()
        record.nonfinite = tuple(k for k, v in record.tensor_norms.items() if not math.isfinite(v))
        if losses := [each.loss for each in passes if each.loss is not None]:
            record.add_losses(sum(losses), losses)
        scales = (each.scale for each in passes if each.scale != 1)
        record.loss_scale = next(scales, record.loss_scale)
        record.reason = skip_reason(record)
        if record.skipped:
            record.norm_after = record.norm
        self._log.write(report_of(record), lr=self._rate)

    def _norms(self, step: Step) -> tuple[dict[str, float], float]:
        """Each tensor's unscaled norm before any clip, and their joint norm after it."""
        self._name(step)
        own = None if step.decision is None else step.decision.report
        if own is not None and not any(slot.clips for slot in step.slots):  # it clips by itself
            after = own.norm_after
            if len(own.tensor_norms) == len(step.norms) and all(map(str.isdigit, own.tensor_norms)):
                names = map(self._names.__getitem__, step.norms)
                return dict(zip(names, own.tensor_norms.values(), strict=True)), after
            return dict(own.tensor_norms), after
        used = {slot: norm / slot.scale for slot, norm in step.norms.items()}
        before = {
            self._names[slot]: slot.clips[-1][0].tensor_norms.get(slot, norm)
            if slot.clips
            else norm
            for slot, norm in used.items()
        }
        return before, math.hypot(*used.values())

    def _name(self, step: Step) -> None:
        """Two models may use one name, so a later one gets a number."""
        if new := {slot: p for slot, p in step.slots.items() if slot not in self._names}:
            taken = set(self._names.values())
            for slot, name in zip(new, names_of(new.values()), strict=True):
                candidates = (f"{name} ({n})" if n > 1 else name for n in range(1, len(taken) + 2))
                self._names[slot] = next(each for each in candidates if each not in taken)
                taken.add(self._names[slot])
