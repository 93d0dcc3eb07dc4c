"""The decide stage: measure, run the rules, and write their factors or leave them for the step."""

from __future__ import annotations

from gradgate._core.arrays import NUMPY
from gradgate._core.engine import RuleEngine
from gradgate._core.pending import PendingGradients
from gradgate.torch._gate.sums import GradientSource
from gradgate.torch._gate.update import Update
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch._kernels.fetched import decide_from_norms, fetched

# Device types on which reading a value waits for nothing.
READS_FREELY = {"cpu"}


def decide(update: Update, engine: RuleEngine, source: GradientSource, takes_factors: bool) -> None:
    """A source that waits does so once: before the rules if they need only norms, or else after."""
    gradients, norms = update.gradients, update.norms
    backend = gradients.kernels.backend
    fetches_first = source.waits and (backend is NUMPY or decide_from_norms(engine.rules))
    if fetches_first:
        gradients, values = fetched(gradients, norms, update.questions(), engine.rules)
        backend, norms = NUMPY, gradients.kernels.measure(2)
        update.answer(values)
        source.check_answers()

    with backend.quiet():
        pending = PendingGradients(
            gradients, source.unscale(update, backend), norms, source.keeps_skipped
        )
        update.pending = pending
        outcome = engine.decide(update.names, pending)
        if source.waits:
            questions = [] if fetches_first else update.questions()
            outcome, values = outcome.fetch(*(to_backend(backend, q) for q in questions))
            if not fetches_first:
                update.answer(values)
                source.check_answers()
        update.report = source.report(update, outcome)

        if source.waits:
            update.skip = update.report.skipped
        elif backend.device is None or backend.device.type in READS_FREELY:
            update.skip = bool(pending.skip)
        else:
            update.skip = pending.skip
        if update.skip is not True and not (takes_factors and update.in_place):
            pending.write()
        update.factors = pending.settle()
