"""Whether ``split=True`` cuts rightly: a piece's halves must give its loss and its gradients.

That fails alike for a loss that mixes rows, for tensors whose first axis is time, and for a list of
samples. The passes are made with batch statistics and random draws out of the way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from gradgate.torch._gate.accumulator import Accumulator
from gradgate.torch._gate.losses import loss_value
from gradgate.torch._gate.parts import Parts
from gradgate.torch._gate.splitting import REMEDY, Piece, is_out_of_memory
from gradgate.torch._gate.weighting import Weights
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.sampling import spread_view
from gradgate.torch._passes.draws import PinnedDraws
from gradgate.torch._passes.one_thread import on_one_thread
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private import BatchNorm

_SAMPLED_ELEMENTS = 256
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 1e-2
"""Relative. They allow for TF32, and are ten times as wide where a pass computes in 16 bits."""

Forward = Callable[[Piece], tuple[dict[Any, torch.Tensor], Weights]]
"""Gives a piece's losses and their weights."""


class _PieceMean(NamedTuple):
    """The weighted mean of some pieces' losses, and a sample of its gradients."""

    loss: float
    gradients: Any
    loss_size: float
    gradient_size: float
    """The largest that any one piece had. Rounding errors are in proportion to these."""


class CutCheck:
    """It leaves no trace in the model, the random state or the lists that ``loss_of`` fills."""

    def __init__(
        self, parts: Parts, accumulator: Accumulator, loss_of: Any, forward: Forward
    ) -> None:
        self._parts, self._accumulator = parts, accumulator
        self._loss_of, self._forward = loss_of, forward
        self._draws = PinnedDraws()

    def passes(self, whole: Piece, halves: Sequence[Piece], fits: bool) -> bool | None:
        """False if these rows cannot tell, and None if memory runs out. Raises if they differ.

        A whole that does not ``fit`` is run without gradients, which takes far less memory.
        """
        parts = self._parts
        parts.ranks.ddp.set_sync(False)
        self._snapshot = parts.snapshots.take(self._loss_of, aside=True)
        parts.snapshots.add_batch(self._snapshot, [piece.batch for piece in (whole, *halves)])
        of_halves = None
        start = RandomState(parts.parameters.devices_with_generators())
        try:
            if any(map(torch.nn.parameter.is_lazy, parts.parameters.model.parameters())):
                return False  # they would be initialized with pinned draws
            of_halves = self._outcome(halves)
            later = RandomState(start.devices)
            start.restore()
            with torch.set_grad_enabled(fits):
                of_whole = self._outcome([whole])
                if not all(map(math.isfinite, (*of_whole[2:], *of_halves[2:]))):
                    return False
                if (why := self._difference(of_whole, of_halves, fits)) is None:
                    return bool(of_whole.loss_size or of_whole.gradient_size)
                later.restore()
                again = self._outcome([whole])
        except Exception as error:
            # Any other error may be due to the pinned draws. If not, the real pass will show it.
            if not is_out_of_memory(error):
                return False
            if fits or of_halves is None or of_halves.loss_size or of_halves.gradient_size:
                return None
            raise _refusal("only one row fits, and one row alone has no loss") from None
        finally:
            start.restore()
        # Draws that cannot be pinned, as NumPy's, move the whole by themselves.
        noise = _distance(of_whole, again)
        if again.loss != of_whole.loss and not (
            fits and _distance(of_whole, of_halves) > 3 * noise
        ):
            return fits
        raise _refusal(why)

    def _outcome(self, pieces: Sequence[Piece]) -> _PieceMean:
        """Each loss is a mean by its own weights, which are known only after the forward pass."""
        totals = {key: sum(piece.weights[key] for piece in pieces) for key in pieces[0].weights}
        model, counts, losses, samples = self._parts.parameters.model, [], [], []
        for piece in pieces:
            try:
                with (
                    torch.compiler.set_stance("force_eager"),
                    on_one_thread(),
                    self._draws,
                    _fixed_statistics(model),
                ):
                    terms, weights = self._forward(piece)
                    counts.append(count := next(iter(weights.values())))
                    # Relative to the first loss, by whose weight the pieces are added up below.
                    shares = _shares(weights, totals) if count else {}
                    losses.append(sum(float(loss_value(terms[k])) * s for k, s in shares.items()))
                    if shares and torch.is_grad_enabled():
                        self._accumulator.backpropagate(terms, shares, None, {})
                del terms
                samples.append(np.concatenate(list(map(_sample, self._parts.parameters.tensors))))
            finally:
                self._accumulator.discard()
                self._snapshot.restore(records=True)
        if not sum(counts):
            return _PieceMean(math.nan, None, math.nan, math.nan)
        return _PieceMean(
            float(np.average(losses, weights=counts)),
            np.average(samples, axis=0, weights=counts),
            float(np.abs(losses).max()),
            float(np.linalg.norm(samples, axis=1).max()),
        )

    def _difference(self, whole: _PieceMean, halves: _PieceMean, has_gradients: bool) -> str | None:
        slack = 10 if self._draws.has_seen_16_bits else 1
        loss_size = max(whole.loss_size, halves.loss_size)
        if abs(whole.loss - halves.loss) > slack * _LOSS_TOLERANCE * loss_size:
            return f"a piece has the loss {whole.loss:.4g}, and its halves have {halves.loss:.4g}"
        size = max(whole.gradient_size, halves.gradient_size)
        if (
            has_gradients
            and (distance := _distance(whole, halves)) > slack * _GRADIENT_TOLERANCE * size
        ):
            return f"the gradients of a piece and of its halves differ by {distance / size:.0%}"
        return None


def _refusal(why: str) -> ValueError:
    return ValueError(
        f"Memory ran out, and split=True cannot cut this batch rightly: {why}. Either the first "
        "axis of its tensors is not that of the samples, or the loss is no mean of a loss for "
        f"each row. {REMEDY}"
    )


def _shares(weights: Weights, totals: Weights) -> Weights:
    first = next(iter(weights))
    if len(totals) == 1:
        return dict.fromkeys(weights, 1.0)
    return {
        key: weight / totals[key] * totals[first] / weights[first]
        for key, weight in weights.items()
        if weight
    }


def _distance(first: _PieceMean, second: _PieceMean) -> float:
    return float(np.linalg.norm(first.gradients - second.gradients))


def _sample(parameter: torch.Tensor) -> Any:
    """Of its gradient, with zeros where that is absent, sparse or complex."""
    values, grad = np.zeros(_SAMPLED_ELEMENTS), parameter.grad
    if grad is None or grad.is_sparse or not grad.is_floating_point():
        return values
    if (view := spread_view(local(grad), _SAMPLED_ELEMENTS)) is not None:
        values[: len(view)] = view.cpu().double().numpy()
    return values


@contextmanager
def _fixed_statistics(model: torch.nn.Module) -> Iterator[None]:
    """Batch norm mixes rows under any accumulation, and that is no reason to refuse a cut.

    The hook outlasts a ``model.train()`` in ``loss_of``. The caller's snapshot undoes its work.
    """

    def use_running_statistics(layer: Any, inputs: Any) -> None:
        layer.training = False
        if layer.running_mean is None:
            like = inputs[0] if layer.weight is None else layer.weight
            zeros = like.new_zeros(layer.num_features)
            layer.running_mean, layer.running_var = zeros, zeros + 1

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, BatchNorm):
                stack.enter_context(module.register_forward_pre_hook(use_running_statistics))
        yield
