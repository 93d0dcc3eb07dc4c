"""An update from its gradients to the weights, with the order of everything written out.

``Gate``, the two callbacks and gradgate's optimizers all call ``decide``, and then ``apply`` or
``discard``. They hold back signals meanwhile, so that an update is whole or absent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from gradgate._core.arrays import NUMPY
from gradgate._core.engine import RuleEngine
from gradgate._core.errors import FirstError, warn
from gradgate._core.norms import Norms
from gradgate._core.pending import PendingGradients
from gradgate._core.report import Report
from gradgate._core.rule import Rule
from gradgate._core.skips import is_overflow
from gradgate._kernels.native import NativeKernels
from gradgate.torch._distributed.agreement import Agreement
from gradgate.torch._distributed.status import Phase, Status
from gradgate.torch._gate import rates
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gate.update import Update
from gradgate.torch._kernels.arrays import to_backend
from gradgate.torch._kernels.fetched import decide_from_norms, fetched

# Device types on which reading a value waits for nothing.
READS_FREELY = {"cpu"}

DROPPED = "An update failed, so its {} micro-batches were dropped."


class Stepper(Protocol):
    """A way to change the weights."""

    def takes_factors(self) -> bool:
        """Whether the step multiplies by ``update.factors``, so that they need not be written."""

    def step(self, update: Update) -> None:
        """Step unless the update is skipped. Called again, it does only what is left."""


class Updater:
    """An optimizer that is used without a gate has no model, and so no ``parts``."""

    def __init__(self, engine: RuleEngine, stepper: Stepper, parts: Parts | None = None) -> None:
        self.engine, self._stepper, self._parts = engine, stepper, parts
        self.updates = self.drops = 0
        self.unfinished: Update | None = None
        """An update that is decided, and has been neither discarded nor stepped to its end."""
        self.next_rules: Sequence[Rule] | None = None
        """Rules that were set in the middle of a window, and hold from the next."""
        self._last_report: Report | None = None
        self._rates: rates.Asked = []
        self._warned_of_weights = self._told_ranks = False

    @property
    def report(self) -> Report | None:
        """That of the last decision."""
        return self._last_report if self.unfinished is None else self.unfinished.report

    def decide(self, sums: Sums) -> Update:
        """Measure once, and run the rules. No weight changes, and an error takes all back.

        Sums that wait for the device do so once: before the rules if these need only norms, and
        otherwise after them.
        """
        engine, gradients, questions = self.engine, sums.gradients, sums.questions
        rules_before, backend, pending = engine.snapshot(), gradients.kernels.backend, None
        keeps_skipped = self._parts is None or self._parts.skips.shows_gradients
        try:
            with torch.no_grad(), NUMPY.quiet():
                norms = gradients.kernels.measure(2)
                agreement = self._ask(sums, norms)
                waits_first = sums.waits and (backend is NUMPY or decide_from_norms(engine.rules))
                if waits_first:
                    values = questions.tensors()
                    if values or not isinstance(gradients.kernels, NativeKernels):
                        gradients, values = fetched(gradients, norms, values, engine.rules)
                        backend, norms = NUMPY, gradients.kernels.measure(2)
                    self._check_answers(sums, values, agreement)

                pending = PendingGradients(gradients, sums.unscale(backend), norms, keeps_skipped)
                pending.loss = sums.loss
                outcome = engine.decide(sums.names, pending)
                if sums.waits and not waits_first:
                    asked = (to_backend(backend, each) for each in questions.tensors())
                    outcome, values = outcome.fetch(*asked)
                    self._check_answers(sums, values, agreement)
                report = sums.report(outcome)

                skip = report.skipped if sums.waits else pending.skip
                if backend.device is None or backend.device.type in READS_FREELY:
                    skip = bool(skip)
                if skip is not True and not (sums.in_place and self._stepper.takes_factors()):
                    pending.write()
                rounder = self._parts.rounder if self._parts else None
                self.unfinished = Update(
                    sums, report, skip, pending.settle(), rules_before, rounder
                )
        except BaseException:
            engine.restore(rules_before)
            # After a write has begun, some gradients are unscaled or clipped and some are not.
            sums.is_spoiled |= pending is not None and pending.written
            raise
        return self.unfinished

    def prepare(self, update: Update) -> None:
        """All that comes before the step, with an update's last collectives. ``apply`` calls it."""
        update.sums.deliver()
        if self._parts is not None and not update.is_prepared:
            self._before_step(self._parts, update)

    def apply(self, update: Update, epoch: int = 0) -> Report:
        """Step, or skip. An update whose step fails stays unfinished, to be applied again."""
        if update.torn is not None:
            raise RuntimeError(update.torn)
        self.prepare(update)
        if self._parts is None or (factor := self._parts.recovery.lr_factor) == 1:
            self._stepper.step(update)
        else:
            with rates.multiplied(self._parts.stepper.optimizers, factor):
                self._stepper.step(update)
        self.unfinished, self._last_report = None, update.report
        if self._parts is not None:
            self._after_step(self._parts, update, epoch)
        return update.report

    def discard(self, update: Update) -> None:
        """Take back the decision of an update that has changed no weight."""
        self.engine.restore(update.rules_before)
        self.unfinished = None
        update.sums.clear()

    def _ask(self, sums: Sums, norms: Norms) -> Agreement | None:
        """Make the checks. What they need from a device joins the update's one wait."""
        if (parts := self._parts) is None:
            return None
        agreement = None
        if parts.ranks.is_controlled and parts.ranks.size > 1:
            agreement = Agreement(
                parts.parameters, norms, self.engine, sums.scale, parts.ranks, sums.questions
            )
        parts.scale.check_dtypes()
        parts.schedulers.check()
        parts.coverage.check(sums.grads)
        parts.buffers.look(sums.questions)
        parts.snapshots.look(sums.questions)
        parts.health.look(sums.questions)
        parts.rounder.ask(sums.questions)
        self._rates = rates.check_rates(parts.stepper.optimizers, sums.questions)
        return agreement

    def _check_answers(self, sums: Sums, values: list[Any], agreement: Agreement | None) -> None:
        """All ranks have the same answers, so all raise or none does."""
        if (parts := self._parts) is None:
            return
        sums.questions.answer(values)
        rates.check_answers(self._rates)
        sums.is_spoiled = True  # until the checks have passed
        succeeded = sums.check_answers()
        if agreement is not None and succeeded:
            agreement.check()
        if succeeded:
            parts.shares.check(sums.spread.value)
        sums.is_spoiled = False
        parts.ranks.ddp.after_reducing(failed=not succeeded)
        parts.snapshots.learn()
        if agreement is not None and not self._warned_of_weights and agreement.weights_differ():
            self._warned_of_weights = True
            warn(
                "The ranks have different weights, so they average the gradients of different "
                "models. Load a checkpoint on every rank, and change the weights alike on all."
            )

    def _before_step(self, parts: Parts, update: Update) -> None:
        """Once for each update, while the weights are still those that its batches met."""
        update.is_prepared, report = True, update.report
        record = report._record()
        if report.skipped:
            parts.traces.skip_window(is_bad=not is_overflow(report))
        parts.buffers.before_step(record.reason == "nonfinite" or bool(record.nonfinite_batches))
        parts.ranks.before_step()
        parts.health.before_step(record)
        parts.history.before_step(record, update.sums.names.first, update.sums.parameters)
        if record.peaks:
            parts.history.note_peaks(record.step, record.peaks)
        ends_run = record.skipped and parts.skips.ends_run(report)
        if parts.explainer is not None:
            drops = update.sums.drops
            record.explanation = parts.explainer.explain(report, drops, parts.weights, ends_run)
        if parts.recovery.is_on and not (ends_run and parts.options.on_nonfinite == "raise"):
            self._go_back_if_need_be(parts, update, ends_run)
        if ends_run and record.reason == "nonfinite" and record.explanation is None:
            record.explanation = parts.weights().explain(update.sums.batches_hold_nan())
        parts.host.before_step(report)

    def _go_back_if_need_be(self, parts: Parts, update: Update, ends_run: bool) -> None:
        record, recovery, weights = update.report._record(), parts.recovery, parts.weights()
        recovery.before_window(update.rules_before)
        if why := recovery.why_go_back(record, update.sums, weights, ends_run):
            update.skip = True
            parts.scale.go_back_to(recovery.go_back(record, why, weights))
            parts.buffers.start_afresh()
            parts.traces.start_afresh()

    def _after_step(self, parts: Parts, update: Update, epoch: int) -> None:
        """The weights have changed by now, so an error in one line must not stop the later ones."""
        report, sums, applied = update.report, update.sums, not update.skip
        self.updates += applied
        self.drops += sums.drops
        self._told_ranks, errors = False, FirstError()
        with errors:  # or this rank would leave out the collectives below
            if applied:
                parts.history.after_step(sums.parameters)
            parts.buffers.end_window()
            parts.coverage.end_window()
            parts.shares.end_window(sums.spread.value)
            parts.forget_passes()
        with errors:
            parts.scale.update(report)
        with errors, parts.ranks.together():
            parts.rounder.add_up_shards(parts.ranks.flat_shard_groups)
            parts.health.after_step(report._record())
        with errors:
            parts.write_log(report, sums.drops, epoch=epoch, **sums.facts)
        with errors:
            parts.skips.apply(report, sums.why_skipped, sums.lost)  # on_skip sees the gradients
        if report.skipped and report.recovered is not None:
            with errors:
                parts.recovery.announce(report, parts.skips.log)
        with errors:
            if applied or not errors:  # after a skip that raises, they stay for a post-mortem
                sums.clear()
            self.adopt_next_rules()
        if applied:
            with errors:
                parts.schedulers.step(errors)
            if parts.options.on_update is not None:  # last, so that a state saved in it is whole
                with errors:
                    parts.options.on_update(report)
            if parts.recovery.is_on:
                with errors:
                    parts.recovery.after_update(report._record(), parts.weights)
        else:
            parts.schedulers.forget()
        parts.traces.end_window(may_have_changed=parts.options.on_update is not None)
        errors.raise_it()

    def adopt_next_rules(self) -> None:
        if self.next_rules is not None:
            self.engine.replace_rules(self.next_rules)
            self.next_rules = None

    def give_up(self) -> None:
        """Discard an update whose step has failed, for a loop that goes on without finishing it."""
        update, parts = self.unfinished, self._parts
        assert update is not None and parts is not None  # noqa: PT018
        ranks = parts.ranks
        if ranks.groups and not (ranks.lockstep or self._told_ranks):
            self._told_ranks = True  # the others would wait for this rank's next window
            ranks.agree(Status(Phase.STUCK, before_backward=True))
        if update.has_begun or ranks.spans_ranks:
            raise self.unfinished_error("the next micro-batch cannot be added")
        self.abandon(update)

    def abandon(self, update: Update) -> None:
        """As ``discard``, for an update whose batches will not be run again."""
        assert self._parts is not None
        self.discard(update)
        self._parts.skips.log.warn("dropped", DROPPED.format(update.sums.batches))

    def unfinished_error(self, consequence: str) -> RuntimeError:
        assert self.unfinished is not None
        return RuntimeError(
            self.unfinished.torn
            or f"An optimizer's step failed and the update is unfinished, so {consequence}. Call "
            "step() again first, or load the last checkpoint."
        )

    def forget(self) -> None:
        """Forget the last update, finished or not, as another state has been loaded."""
        self.unfinished = self._last_report = None
        if self._parts is not None:
            self._parts.schedulers.forget()
