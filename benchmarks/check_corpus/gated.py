"""Loops with a Gate, which are judged as any other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from check_corpus.kit import batches, loop, loss_of, mlp, padded, start
from gradgate.torch import Gate


def _backward(loss: Callable[[Any, Any], Any], data: Any, **options: Any) -> Any:
    model, optimizer = start()
    with Gate(model, optimizer, clip=0.1, accumulate=4) as gate:
        for batch in gate.epoch(data):
            gate.backward(loss(model, batch), **options)
            gate.step()
    return model


@loop()
def gate_counts_tokens() -> Any:
    """A Gate weighs uneven tokens, and a short last window"""
    return _backward(loss_of, padded((18, 2, 9, 5, 1, 20, 20, 3, 7, 12)))


@loop("uneven-weights")
def gate_is_given_rows() -> Any:
    """A Gate is given the rows as `weight=`, for a mean over uneven tokens"""
    return _backward(loss_of, padded(), weight=20)


@loop("window-scale")
def gate_and_a_division() -> Any:
    """The loss is still divided by the window, which the Gate does too"""
    return _backward(lambda model, batch: loss_of(model, batch) / 4, batches())


@loop("softmax-twice")
def gate_trains_on_probabilities() -> Any:
    """`Gate.train`, on the cross-entropy of a softmax"""
    model, optimizer = start()
    with Gate(model, optimizer, accumulate=2) as gate:
        list(gate.train(batches(), lambda b: F.cross_entropy(model(b[0]).softmax(1), b[1])))
    return model


@loop("schedule-pace")
def gate_and_a_scheduler_in_the_loop() -> Any:
    """A scheduler steps after each `gate.step()`, and so for each micro-batch"""
    model, optimizer = start()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    with Gate(model, optimizer, accumulate=3) as gate:
        for batch in batches():
            gate.backward(loss_of(model, batch))
            gate.step()
            scheduler.step()
    return model


@loop()
def gate_drops_and_rounds() -> Any:
    """`Gate.train` drops a NaN batch, and rounds bfloat16 weights stochastically"""
    model = mlp().bfloat16()
    data = [(x.bfloat16(), y) for x, y in padded((18, 2, 9) * 24)]
    data[4][0][0, 0] = torch.nan
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with Gate(model, optimizer, clip=1.0, accumulate=3, on_nonfinite="drop") as gate:
        list(gate.train(data, lambda batch: loss_of(model, batch)))
    return model


@loop()
def gate_with_two_losses() -> Any:
    """`Gate.train`, with two losses that have a weight each"""
    model, optimizer = start()

    def losses(batch: Any) -> Any:
        return {"class": loss_of(model, batch), "size": model(batch[0]).square().mean()}

    with Gate(model, optimizer, accumulate=4) as gate:
        list(gate.train(padded(), losses, weight=lambda b: {"class": (b[1] >= 0).sum(), "size": 1}))
    return model
