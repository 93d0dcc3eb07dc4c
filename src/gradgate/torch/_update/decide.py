"""The decide stage: measure, run the rules, and write their factors or leave them for the step."""

from __future__ import annotations

from gradgate._core.engine import RuleEngine
from gradgate._core.pending import PendingGradients
from gradgate.torch._update.source import GradientSource
from gradgate.torch._update.update import Update

# Device types on which reading a value waits for nothing.
READS_FREELY = {"cpu"}


def decide(update: Update, engine: RuleEngine, source: GradientSource, takes_factors: bool) -> None:
    backend = update.gradients.kernels.backend
    with backend.quiet():
        update.pending = pending = PendingGradients(update.gradients, update.unscale)
        update.report = source.report(update, engine.decide(update.names, pending))
        if source.waits:
            update.skip = update.report.skipped
        elif backend.device is None or backend.device.type in READS_FREELY:
            update.skip = bool(pending.skip)
        else:
            update.skip = pending.skip
        if update.skip is not True and not (takes_factors and update.in_place):
            pending.write()
        update.factors = pending.settle()
