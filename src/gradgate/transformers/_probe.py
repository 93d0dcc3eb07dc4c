"""Finding out, by running it, whether a loss is already divided for the whole window."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from gradgate.torch._diagnosis.rerun import Pass, Rerunner
from gradgate.torch._gate.parts import Parts
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private_ranks import fsdp2_gathered
from gradgate.transformers._private import LossCall, averaging_tokens, replicas_of, window_of
from gradgate.transformers._terms import terms_of

_HUGE = 2**50
"""A divisor that leaves nothing of a term, so that even a small undivided term stands out."""
_VANISHED = 2.0**-45
_NOISE = 0.02
"""How much two passes in 16 bits may differ, where a device's kernels are not deterministic."""
_PRIME = 1021
"""A count that is easy to find again in a graph."""


class LossKind(Enum):
    BY_LABELS = auto()
    """The whole loss is divided by ``num_items_in_batch``."""
    BY_BATCHES = auto()
    """The user divides it by the length of the window."""
    UNDIVIDED = auto()
    """It depends on neither: it is a mean, or a sum."""
    MIXED = auto()
    """Only some terms are divided, as where a router's loss is added to a language model's."""


class ProbeResult(NamedTuple):
    kind: LossKind
    rank_factor: int = 1
    """What an undivided loss is multiplied by under ``average_tokens_across_devices``."""
    lacks_ranks: bool = False
    """Whether the loss is divided by the count of all ranks, and not multiplied by their number."""
    has_ranks: bool = False
    """Whether it is so multiplied even without ``average_tokens_across_devices``."""


class ProbeFailed(Exception):
    """On all ranks alike. The message is the reason."""


def probe(trainer: Any, parts: Parts, call: LossCall) -> ProbeResult | None:
    """A few passes that leave no trace, and the same verdict on all ranks.

    It returns None if the batch shows nothing, as its loss is 0 or not finite on every rank.
    """
    try:
        return _Probe(trainer, parts, call, with_gradients=False).verdict()
    except ProbeFailed:  # the loss may take gradients of its own, as a gradient penalty does
        return _Probe(trainer, parts, call, with_gradients=True).verdict()


class _Probe:
    """Each method makes the same passes on all ranks, and reads the result of one of them."""

    def __init__(self, trainer: Any, parts: Parts, call: LossCall, with_gradients: bool) -> None:
        self._trainer, self._parts, self._call = trainer, parts, call
        self._with_gradients = with_gradients
        losses = self._losses(call, 1)
        self._rank = next((rank for rank, loss in enumerate(losses) if 0 < loss < math.inf), None)
        self._whole = losses[self._rank or 0]

    def verdict(self) -> ProbeResult | None:
        if self._rank is None:
            return None
        kind, args = self._kind(), self._trainer.args
        devices = self._trainer.accelerator.num_processes * max(args.n_gpu, 1)
        averages = devices > 1 and args.average_tokens_across_devices
        rank_factor = round(self._share_left(1, averages=True)) if averages else 1
        if kind in (LossKind.UNDIVIDED, LossKind.BY_BATCHES) or self._call.total is None:
            return ProbeResult(kind, rank_factor)
        verdict = ProbeResult(kind)
        if not averages or rank_factor > 1 or replicas_of(self._trainer) == 1:
            return verdict
        has_ranks = self._has_ranks()
        return verdict._replace(has_ranks=has_ranks, lacks_ranks=not has_ranks)

    def _kind(self) -> LossKind:
        if (without_items := self._share_left(_HUGE)) < _VANISHED:
            return LossKind.BY_LABELS
        ignores_items = abs(without_items - 1) < _NOISE
        if (without_either := self._share_left(_HUGE, _HUGE)) < _VANISHED:
            return LossKind.BY_BATCHES if ignores_items else LossKind.BY_LABELS
        is_mixed = not ignores_items or abs(without_either - 1) >= _NOISE
        return LossKind.MIXED if is_mixed else LossKind.UNDIVIDED

    def _has_ranks(self) -> bool:
        """No argument changes the number of ranks, so this looks for it in the graph."""
        replicas, call = replicas_of(self._trainer), self._call
        found: list[tuple[bool, bool]] = []

        def looking(*arguments: Any, **options: Any) -> Any:
            loss = call.function(*arguments, **options)
            for factor in (factor for term in terms_of(loss) for factor in term.factors):
                times = (_PRIME / replicas,) if factor.divides else (replicas, replicas / _PRIME)
                count = _PRIME if factor.divides else 1 / _PRIME
                found.append((any(map(factor.is_near, times)), factor.is_near(count)))
            return loss

        self._losses(call._replace(function=looking), _PRIME, with_gradients=True)
        ours = [any(each[index] for each in found) for index in range(2)]
        has_ranks, has_count = (each[self._rank or 0] for each in self._gathered(ours))
        if not (has_ranks or has_count):
            raise ProbeFailed(
                "its graph does not show whether it is also multiplied by the number of ranks, as "
                "it must be, since num_items_in_batch counts the labels of all ranks"
            )
        return bool(has_ranks)

    def _share_left(self, items: int, batches: int = 1, averages: bool = False) -> float:
        loss = self._losses(self._call, items, batches, averages)[self._rank or 0]
        if not math.isfinite(share := loss / self._whole):
            raise ProbeFailed("the loss was then not finite")
        return share

    def _losses(
        self,
        call: LossCall,
        items: int,
        batches: int = 1,
        averages: bool = False,
        with_gradients: bool = False,
    ) -> list[float]:
        """The size of each rank's loss, if the window had so many labels and micro-batches."""
        if call.total is not None:
            call = call._replace(total=call.total * 0 + items)
        loss, reason = 0.0, None
        try:
            with window_of(self._trainer, batches), averaging_tokens(self._trainer, averages):
                loss = _run_aside(self._parts, with_gradients or self._with_gradients, call)
        except Exception as error:
            reason = f"that raised {type(error).__name__}: {error}"
        losses, failures = self._gathered([abs(loss), reason is not None])
        if any(failures):
            raise ProbeFailed(reason or "that failed on another rank")
        return losses

    def _gathered(self, values: Sequence[float]) -> list[list[float]]:
        """For each value, that of every rank."""
        accelerator = self._trainer.accelerator
        ours = torch.tensor([values], dtype=torch.float32, device=accelerator.device)
        return list(accelerator.gather(ours).T.tolist())


def _run_aside(parts: Parts, with_gradients: bool, call: LossCall) -> float:
    one = Pass(
        0, call.inputs, call.mean_loss, RandomState(parts.parameters.devices_with_generators())
    )
    snapshot = parts.snapshots.take(call.function, aside=True)
    parts.snapshots.add_batch(snapshot, call.inputs)
    rerunner = Rerunner(
        parts.ranks.model,
        parts.parameters.tensors,
        [one._replace(loss_of=call.function)],
        parts.host.metric_holders(),
        communicates=bool(fsdp2_gathered(parts.ranks.model)),
    )
    rerunner.undo.keeps_logs = False
    with ExitStack() as stack:
        stack.enter_context(rerunner)
        stack.callback(snapshot.restore, records=True)
        stack.enter_context(parts.host.silenced())
        warnings.simplefilter("ignore")  # until the rerunner ends. The real pass will give them
        if with_gradients:
            return rerunner.run(one).losses[0]
        with torch.no_grad():
            return float(call.mean_loss(call.inputs))
