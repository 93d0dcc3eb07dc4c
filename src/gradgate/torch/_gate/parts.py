"""Building the parts that an update of a model needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradgate._core.recover import Recover
from gradgate._core.report import Report
from gradgate._core.skips import SkipPolicy
from gradgate._log.writer import GateLog
from gradgate._rules.clip import as_rules
from gradgate.torch._diagnosis.history import RunHistory
from gradgate.torch._diagnosis.weights import WeightExaminer
from gradgate.torch._distributed.ranks import Ranks
from gradgate.torch._gate.explainer import Explainer
from gradgate.torch._gate.loss_scale import LossScale
from gradgate.torch._gate.options import Options
from gradgate.torch._gate.rates import rates_of
from gradgate.torch._gate.recovery import Recovery
from gradgate.torch._gate.schedulers import Schedulers
from gradgate.torch._gate.stepper import OptimizerStepper, checked_schedulers
from gradgate.torch._gradients.parameters import ParameterSet
from gradgate.torch._guards.buffers import BufferGuard
from gradgate.torch._guards.coverage import CoverageCheck
from gradgate.torch._guards.health import HealthMonitor
from gradgate.torch._guards.shares import ShareCheck
from gradgate.torch._guards.traces import BufferTraces
from gradgate.torch._hosts.base import Host
from gradgate.torch._passes.snapshot import Snapshots
from gradgate.torch._rounding.rounder import Rounder


class Parts:
    """Each part owns its state. ``Updater`` says in which order they run.

    ``wrapped`` is the model in its wrappers, for a host that keeps the two apart. With ``alone``
    the ranks are left to the host.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        host: Host,
        options: Options,
        *,
        scaler: Any = None,
        scheduler: Any = None,
        data_group: Any = None,
        wrapped: torch.nn.Module | None = None,
        alone: bool = False,
        named_elsewhere: Callable[[], Iterable[tuple[str, torch.Tensor]]] = tuple,
    ) -> None:
        self.host, self.options, self.closed = host, options, False
        self.stepper = OptimizerStepper(optimizer, host)
        self.parameters = parameters = ParameterSet(model, self.stepper.optimizers, named_elsewhere)
        self.engine = self.stepper.engine_for(as_rules(options.clip))
        self.engine.bind(parameters.names)
        self.scale = LossScale(host.scaler(scaler), parameters)
        self.coverage = CoverageCheck(parameters)
        schedulers = checked_schedulers(scheduler, host)
        self.ranks = ranks = Ranks(
            model if wrapped is None else wrapped,
            parameters.tensors,
            host.data_group(data_group),
            alone,
        )
        self.skips = SkipPolicy(
            options.on_nonfinite, options.max_consecutive_skips, options.on_skip
        )
        self.schedulers = Schedulers(schedulers, self.stepper.optimizers, self.skips.log)
        self.shares = ShareCheck(self.skips.log, host.takes_weight)
        self.buffers = BufferGuard(model, self.skips.log)
        self.traces = BufferTraces(self.buffers, parameters.tensors[0])
        self.snapshots = Snapshots(parameters, under_fsdp=bool(ranks.fsdp))
        self.rounder = Rounder(options.rounding)
        for each in self.stepper.optimizers:
            self.rounder.refuse_float16_moments(each, parameters.names.first, parameters.tensors)
        self.health = HealthMonitor(options.health, parameters, ranks, self.engine)
        self.history = RunHistory(ranks.groups)
        recover = Recover() if options.recover is True else options.recover or None
        self.recovery = Recovery(recover, parameters, self.engine, ranks, self.history)
        self.explainer = (
            Explainer(parameters, ranks, host, self.snapshots, self.skips.log)
            if options.explain
            else None
        )
        self._leads = ranks.leads and host.leads
        self._log: GateLog | None = None

    def open_log(self) -> None:
        """Call this once the set-up has passed all checks, since it creates the file."""
        if self.options.log is not None:
            self._log = GateLog(self.options.log, self.options.log_tensors_every, self._leads)

    def write_log(self, report: Report, drops: int, **facts: Any) -> None:
        """Call this before the schedulers step, so that it has the rates that the update used."""
        if self._log is None:
            return
        if self._leads:
            factor = self.recovery.lr_factor
            rates = [rate * factor for rate in rates_of(self.stepper.optimizers)]
            facts |= {
                "lr_factor": None if factor == 1 else factor,
                "lr": rates[0] if rates else None,
                "lrs": rates if len(set(rates)) > 1 else None,
                "rules": self.engine.rules,
            }
        self._log.write(report, drops, **facts)

    def weights(self) -> WeightExaminer:
        parameters = self.parameters
        return WeightExaminer(
            parameters.names.first,
            parameters.tensors,
            self.history,
            parameters.optimizers,
            self.recovery.is_on,
        )

    def before_forward(self, opens_window: bool) -> None:
        """For a host that runs the model. A skip or a drop takes the buffers back to here."""
        if opens_window:
            self.recovery.before_window()
            self.health.before_forward()
        if opens_window or self.skips.drops:
            self.traces.mark(self.buffers.copy(), is_close=True)

    def forget_passes(self) -> None:
        """Let go of a window's batches and its snapshot."""
        self.snapshots.end_window()
        if self.explainer is not None:
            self.explainer.forget()

    def close(self) -> None:
        """Hand the model back as it was found, and close the log."""
        if not self.closed:
            self.closed = True
            self.ranks.restore()
            self.health.stop_watching()
            self.forget_passes()
            if self._log is not None:
                self._log.close()

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This gate is closed. Make a new one.")
