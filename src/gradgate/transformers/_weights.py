"""Giving each micro-batch its true share of the Trainer's window."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from gradgate.torch._gate.counting import ALIKE, Counter
from gradgate.torch._gate.parts import Parts
from gradgate.torch._kernels.arrays import backend_on
from gradgate.torch._passes.counts import Reduction, reduction_of
from gradgate.torch._passes.rows import guess_rows
from gradgate.transformers import _private
from gradgate.transformers._private import LossCall
from gradgate.transformers._probe import LossKind, ProbeFailed, ProbeResult, probe
from gradgate.transformers._terms import Summand, is_divided_by_literal, terms_of

Run = Callable[[LossCall], Any]
"""Makes the forward pass that is trained on."""

_IGNORED = -100
_MAX_PART = 8
"""A batch that is no larger than the window's first has at most this part, however few labels the
first has. That keeps float16 gradients near the size that the loss scale is tuned for."""
_FORMS = 2**20
"""A form is taken modulo this, so that float32 holds it."""


class Share(NamedTuple):
    """A micro-batch's place in its window. The numbers may be on a device."""

    weight: Any
    part: Any
    """What its mean loss is multiplied by, times the window's length: 1 for an average batch."""
    is_corrected: Any = False


class Weigher:
    """Multiplies each mean loss by its count over a unit that the ranks agree on in each window.

    The unit is the count of the first batch, so equal batches keep their bits. With counts of 4, 2
    and 6 the parts are 1, 0.5 and 1.5. If they do not average 1, ``TrainerSums`` makes up for it.
    """

    def __init__(self, trainer: Any, parts: Parts) -> None:
        self._trainer, self._parts, self._counter = trainer, parts, Counter(parts.parameters)
        self._verdict: ProbeResult | None = None
        self._shows_total: bool | None = None
        """Whether each mean in the first divided loss was seen to be divided by the count."""
        args, ranks = trainer.args, trainer.accelerator.num_processes
        self._is_alone = args.gradient_accumulation_steps * ranks * max(args.n_gpu, 1) == 1
        self.start_window()

    def start_window(self) -> None:
        self._unit: torch.Tensor | None = None
        self._form: Any = None
        self._undecided: dict[int, torch.Tensor] = {}
        self._shares: dict[int, Share] = {}

    @property
    def has_weighed(self) -> bool:
        """Whether this window has a loss that was weighed. It is the same on all ranks."""
        return self._unit is not None

    @property
    def has_undecided(self) -> bool:
        """Whether it has a loss that came before the verdict, and was 0 or not finite."""
        return bool(self._undecided)

    @property
    def has_rescaled(self) -> bool:
        """Whether a divided loss has been multiplied by the number of ranks."""
        return self._verdict is not None and self._verdict.lacks_ranks

    def share(self, position: int, inputs: Any, total: Any) -> Share:
        """For a loss that was left alone, this works out what the Trainer has multiplied it by."""
        if position in self._shares:
            return self._shares[position]
        if self._unit is not None and position in self._undecided:
            return Share(weight := self._undecided[position], weight / self._unit)
        trainer = self._trainer
        if total is None or _private.divides_by_window(trainer, total):
            return Share(1.0, 1.0)
        weight = _private.count_own_labels(trainer, inputs, total)
        return Share(weight, torch.nan_to_num(weight / _private.labels_per_batch(trainer, total)))

    def weigh(self, position: int, length: int, call: LossCall, run: Run) -> Any:
        """In the place of ``compute_loss``, for a window of ``length`` micro-batches."""
        trainer = self._trainer
        divides = _private.divides_by_window(trainer, call.total)
        if self._is_alone or _private.vouches_for_scaling(trainer):
            return run(call)
        if self._verdict is None and not divides:
            self._verdict = self._probe(call, run)
        verdict = ProbeResult(LossKind.UNDIVIDED) if divides else self._verdict
        if verdict is not None and verdict.kind is LossKind.BY_BATCHES:
            return run(call)
        if verdict is not None and verdict.kind is LossKind.BY_LABELS:
            self._check_divided(loss := run(call), call.total)
            return loss * _private.replicas_of(trainer) if verdict.lacks_ranks else loss

        inputs = as_it_is_now(call.inputs)
        is_mixed = verdict is not None and verdict.kind is LossKind.MIXED
        loss = run(call) if verdict is None else self._own_mean(call, run, verdict)
        reduction = reduction_of(loss) if loss.numel() == 1 else None
        if loss.numel() > 1 and verdict is not None and not is_mixed:
            loss = self._mean_over_gpus(loss, inputs, call.total)
        weight, size, form = self._count(loss, None if is_mixed else reduction, inputs, call.total)
        if verdict is None:
            self._undecided[position] = weight
            return _unless_empty(loss, reduction, weight)

        self._parts.shares.note([loss], weight)
        part = self._part(weight, size, form)
        window, is_sum = trainer.args.gradient_accumulation_steps, form == ALIKE
        if is_sum or (not (divides or is_mixed) and is_divided_by_literal(loss, window, inputs)):
            self._shares[position] = Share(weight, torch.ones_like(part))
            return loss * verdict.rank_factor if is_sum else loss  # as the Trainer would have a sum
        # The Trainer goes on to divide by the number of batches that it has fetched, or not at all.
        factor = part * ((trainer.current_gradient_accumulation_steps if divides else 1) / length)
        self._shares[position] = Share(weight, part, factor * (1 / verdict.rank_factor) != 1)
        return _unless_empty(loss * factor.to(loss.dtype), reduction, weight)

    def _probe(self, call: LossCall, run: Run) -> ProbeResult | None:
        try:
            return probe(self._trainer, self._parts, call)
        except ProbeFailed as error:
            reason = str(error)
        run(call)  # an error of the loss's own comes first
        raise ValueError(
            "GateCallback cannot tell how the loss is divided. It ran compute_loss with other "
            f"counts, and {reason}. If the loss is a mean, set "
            "trainer.model_accepts_loss_kwargs = False. If it is already scaled for the whole "
            "window, set trainer.loss_is_scaled_for_ga = True."
        )

    def _check_divided(self, loss: torch.Tensor, total: Any) -> None:
        """The verdict was of the first loss. Another task, or a later term, may be a plain mean."""
        if self._shows_total is False or total is None or loss.numel() != 1:
            return
        means = [term for term in terms_of(loss) if term.is_mean]
        others = [term for term in means if not any(f.is_tensor(total) for f in term.factors)]
        if self._shows_total is None:
            self._shows_total = bool(means) and not others
            return
        length = self._trainer.current_gradient_accumulation_steps
        divisors = total, length, self._trainer.args.gradient_accumulation_steps
        if not all(_is_divided_or_zero(term, divisors) for term in others):
            raise ValueError(
                "The run's first loss was divided by num_items_in_batch, and this one has a mean "
                "that is not, which would count once for each micro-batch. Leave "
                "num_items_in_batch out of compute_loss and return a mean for every batch. Or "
                "scale each loss yourself, and set trainer.loss_is_scaled_for_ga = True."
            )

    def _own_mean(self, call: LossCall, run: Run, verdict: ProbeResult) -> torch.Tensor:
        """The loss as if this batch were the whole window, so that every term is a mean."""
        trainer = self._trainer
        if call.total is not None:
            count = _private.count_own_labels(trainer, call.inputs, call.total)
            count = count * _private.replicas_of(trainer) if verdict.has_ranks else count
            call = call._replace(total=_private.total_of_one_batch(trainer, count))
        with _private.averaging_tokens(trainer, False):
            if verdict.kind is LossKind.UNDIVIDED:
                return run(call)  # type: ignore[no-any-return]
            with _private.window_of(trainer, 1):
                return run(call)  # type: ignore[no-any-return]

    def _count(
        self, loss: torch.Tensor, reduction: Reduction | None, inputs: Any, total: Any
    ) -> tuple[torch.Tensor, float, int]:
        """The weight, the most that a batch of this shape can have, and the form (0 for none)."""
        weight: Any
        if reduction is not None and reduction.is_zero:
            weight, size, form = 0.0, reduction.elements, 0
        elif reduction is not None and reduction.may_be_sum:
            weight, size, form = 1.0, 1, ALIKE
        elif reduction is not None:
            weight, size = reduction.divisor, reduction.elements
            form = self._counter.count(loss, None, None, is_alone=False).form % _FORMS + _FORMS
        else:  # the graph does not show it
            labels = _labels_of(inputs)
            weight, size, form = self._count_labels(labels, inputs, total), labels.numel(), _FORMS
        dtype = backend_on(loss.device).dtype
        if isinstance(weight, torch.Tensor):
            return weight.to(loss.device, dtype), size, form
        return torch.full((), weight, dtype=dtype, device=loss.device), size, form

    def _count_labels(self, labels: torch.Tensor, inputs: Any, total: Any) -> torch.Tensor:
        if total is None:
            return labels.ne(_IGNORED).sum()
        return _private.count_own_labels(self._trainer, inputs, total)

    def _mean_over_gpus(self, losses: torch.Tensor, inputs: Any, total: Any) -> torch.Tensor:
        """``nn.DataParallel`` returns a mean for each GPU, and the Trainer counts them alike."""
        pieces = _labels_of(inputs).chunk(self._trainer.args.n_gpu or 1)
        if len(pieces) != losses.numel():
            return losses.mean()
        counts = [self._count_labels(piece, {"labels": piece}, total) for piece in pieces]
        weights = torch.stack(counts).to(losses.device)
        return (losses.flatten().where(weights > 0, 0.0) * weights).sum() / weights.sum().clamp(
            min=1
        )

    def _part(self, weight: torch.Tensor, size: float, form: int) -> torch.Tensor:
        """A loss of another form than the window's first counts as an average batch."""
        if self._unit is None:
            least = max(size, 1) / _MAX_PART
            ours = torch.stack([weight.clamp(min=least), torch.full_like(weight, form)])
            accelerator = self._trainer.accelerator
            units, forms = accelerator.gather(ours.to(accelerator.device)[None]).to(ours).T
            self._form = forms.max()
            self._unit = (units * (forms == self._form)).max()
        is_alike = (self._form == form) | (self._form == 0) | (weight == 0)
        return torch.where(is_alike, weight / self._unit, 1.0)


def _is_divided_or_zero(term: Summand, divisors: tuple[Any, ...]) -> bool:
    """This may wait for a device, which a loss of the first one's form never comes to."""
    return any(f.is_near(n) for f in term.factors for n in (divisors if f.divides else (0,)))


def as_it_is_now(inputs: Any) -> Any:
    """``compute_loss`` may take the labels out of its batch."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def labels_at_most(batch: Any, total: Any) -> torch.Tensor:
    """A number that is 0 only if the batch is known to have no labels."""
    return _labels_of(batch).ne(_IGNORED).sum() if total is None else torch.as_tensor(total).sum()


def _labels_of(inputs: Any) -> torch.Tensor:
    """A batch without labels has one for each row."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    return labels if isinstance(labels, torch.Tensor) else torch.zeros(guess_rows(inputs) or 1)


def _unless_empty(
    loss: torch.Tensor, reduction: Reduction | None, weight: torch.Tensor
) -> torch.Tensor:
    """A mean of nothing is NaN, and so may its gradients be. It adds nothing to the large batch."""
    counts = weight > 0
    if reduction is not None:
        reduction.autograd_node.register_prehook(
            lambda grads: tuple(g if g is None else g.where(counts, 0.0) for g in grads)
        )
    return loss.where(counts, 0.0)
