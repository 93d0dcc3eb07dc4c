"""One call of ``Trainer.train``: its decisions, and what its logs say of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradgate._core.errors import listing
from gradgate._core.report import Report
from gradgate._core.skips import SkipPolicy
from gradgate._log.writer import LogWriter
from gradgate.torch._gradients.collect import collect, grads_of
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch._update.optimizers import Optimizers
from gradgate.transformers._host import Host


@dataclass
class _Interval:
    """The decisions since the Trainer last logged."""

    last: Report | None = None
    losses: list[float] = field(default_factory=list)
    clipped: int = 0
    nonfinite: dict[str, None] = field(default_factory=dict)

    def add(self, report: Report) -> None:
        assert report.loss is not None
        self.last = report
        self.losses.append(report.loss)
        self.clipped += report.clipped
        self.nonfinite.update(dict.fromkeys(report.nonfinite))


class Run:
    def __init__(
        self,
        trainer: Any,
        callback: Any,
        optimizers: Optimizers,
        skips: SkipPolicy,
        log: LogWriter | None,
    ) -> None:
        self.optimizers, self._skips, self._log = optimizers, skips, log
        self._model, self._filters = trainer.model, trainer.args.logging_nan_inf_filter
        self._interval = _Interval()
        self.host = Host(trainer, callback, self._add_to_logs)

    def decide(self) -> Report:
        """Run the rules on the gradients, and tell the Trainer whether to step."""
        names, parameters = self.optimizers.refresh()
        self.host.unscale()
        with torch.no_grad():
            gradients = collect(parameters, grads_of(parameters), self._model)
            outcome, pending = self.optimizers.engine.decide(names, gradients)
            with pending.backend.quiet():
                pending.write()
            extras = [to_backend(outcome.backend, values) for values in self.host.take_losses()]
            fields, (losses, loss) = outcome.fetch(*extras)
        fields["loss"] = float(loss)
        fields["loss_scale"] = self.host.loss_scale()
        fields["nonfinite_batches"] = tuple(np.flatnonzero(~np.isfinite(losses)).tolist())
        report = Report(fields.copy)
        self.host.announce(report.skipped)
        self._interval.add(report)
        if self._log is not None:
            self._log.write(report)
        return report

    def _add_to_logs(self, logs: dict[str, Any]) -> None:
        interval, self._interval = self._interval, _Interval()
        if interval.last is None:
            return
        finite = list(filter(math.isfinite, interval.losses))
        if self._filters and len(finite) < len(interval.losses):
            # The Trainer's filter puts the earlier losses in a NaN's place, or 0.0 if it has none.
            logs["loss"] = math.fsum(finite) / len(finite) if finite else math.nan
        logs["grad_norm"] = interval.last.norm
        logs["gradgate/norm_after"] = interval.last.norm_after
        logs["gradgate/clipped"] = interval.clipped / len(interval.losses)
        logs["gradgate/skips"] = self._skips.total
        if interval.last.loss_scale is not None:
            logs["gradgate/loss_scale"] = interval.last.loss_scale
        if interval.nonfinite:
            logs["gradgate/nonfinite"] = listing(list(interval.nonfinite))

    def close(self) -> None:
        self.host.carry_on()
        self.host.release()
        if self._log is not None:
            self._log.close()
