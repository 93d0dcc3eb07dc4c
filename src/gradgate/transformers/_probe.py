"""Finding out, by running it, whether a loss is already divided for the whole window."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch

from gradgate.torch._diagnosis.rerun import Pass, Rerunner
from gradgate.torch._gate.parts import Parts
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private_ranks import fsdp2_gathered
from gradgate.transformers._private import LossCall, averaging_tokens, window_of

_HUGE = 2**50
"""A divisor that leaves nothing of a term, so that even a small undivided term stands out."""
_VANISHED = 2.0**-45
_NOISE = 0.02
"""How much two passes in 16 bits may differ, where a device's kernels are not deterministic."""


class Kind(Enum):
    BY_LABELS = auto()
    """The whole loss is divided by ``num_items_in_batch``."""
    BY_BATCHES = auto()
    """The user divides it by the length of the window."""
    UNDIVIDED = auto()
    """It depends on neither: it is a mean, or a sum."""
    MIXED = auto()
    """Only some terms are divided, as where a router's loss is added to a language model's."""


class Verdict(NamedTuple):
    kind: Kind
    rank_factor: int = 1
    """What ``compute_loss`` multiplies by under ``average_tokens_across_devices``."""


class ProbeFailed(Exception):
    """On all ranks alike. The message is the reason."""


def probe(trainer: Any, parts: Parts, call: LossCall) -> Verdict | None:
    """Two to four forward passes that leave no trace, and the same verdict on all ranks.

    It returns None if the batch shows nothing, as its loss is 0 or not finite on every rank.
    """
    try:
        return _judge(trainer, partial(_losses, trainer, partial(_run_aside, parts, False), call))
    except ProbeFailed:  # the loss may take gradients of its own, as a gradient penalty does
        return _judge(trainer, partial(_losses, trainer, partial(_run_aside, parts, True), call))


def _judge(trainer: Any, losses_with: Callable[[int, int, bool], list[float]]) -> Verdict | None:
    whole = losses_with(1, 1, False)
    if not (ranks := [rank for rank, loss in enumerate(whole) if 0 < loss < math.inf]):
        return None

    def share_left(items: int, batches: int, averages: bool = False) -> float:
        losses = losses_with(items, batches, averages)
        if not math.isfinite(share := losses[ranks[0]] / whole[ranks[0]]):
            raise ProbeFailed("the loss was then not finite")
        return share

    if (without_items := share_left(_HUGE, 1)) < _VANISHED:
        return Verdict(Kind.BY_LABELS)
    ignores_items = abs(without_items - 1) < _NOISE
    if (without_either := share_left(_HUGE, _HUGE)) < _VANISHED:
        return Verdict(Kind.BY_BATCHES if ignores_items else Kind.BY_LABELS)
    if not ignores_items or abs(without_either - 1) >= _NOISE:
        return Verdict(Kind.MIXED)
    if len(whole) * max(trainer.args.n_gpu, 1) > 1 and trainer.args.average_tokens_across_devices:
        return Verdict(Kind.UNDIVIDED, round(share_left(1, 1, averages=True)))
    return Verdict(Kind.UNDIVIDED)


def _losses(
    trainer: Any,
    run: Callable[[LossCall], float],
    call: LossCall,
    items: int,
    batches: int,
    averages: bool,
) -> list[float]:
    """The size of each rank's loss, if the window had so many labels and micro-batches."""
    if call.total is not None:
        call = call._replace(total=call.total * 0 + items)
    loss, reason = 0.0, None
    try:
        with window_of(trainer, batches), averaging_tokens(trainer, averages):
            loss = run(call)
    except Exception as error:
        reason = f"that raised {type(error).__name__}: {error}"
    ours = torch.tensor([[abs(loss), reason is not None]], device=trainer.accelerator.device)
    losses, failures = trainer.accelerator.gather(ours).T.tolist()
    if any(failures):
        raise ProbeFailed(reason or "that failed on another rank")
    return list(losses)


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
