"""A cross-entropy that is given probabilities, where it wants logits.

A log-softmax of a log-softmax changes nothing, and is not reported.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradgate.torch._check.graphs import GraphCheck, source_of
from gradgate.torch._passes.nodes import BY_CLASS, is_mean, kind

_TAKES_LOGITS = {
    "LogSoftmax": ("Softmax", "Sigmoid"),
    "Logsumexp": ("Softmax",),  # as in Categorical(logits=...)
    "BinaryCrossEntropyWithLogits": ("Sigmoid", "Softmax"),
}


class SoftmaxTwice(GraphCheck):
    code = "softmax-twice"

    def look(self, nodes: Sequence[Any]) -> tuple[Any, str, str] | None:
        for node in nodes:
            name = kind(node)
            if name in _TAKES_LOGITS and kind(source := source_of(node)) in _TAKES_LOGITS[name]:
                first = kind(source).lower()
                second = "sigmoid" if name.startswith("Binary") else "softmax"
                return (
                    source,
                    f"The output of a {first} goes into a loss that takes a {second} itself. With "
                    "logits between 0 and 1, the model can never be sure of an answer.",
                    f"give the loss the logits, and take the {first} only to predict.",
                )
            if name in BY_CLASS and is_mean(node) and kind(source := source_of(node)) == "Softmax":
                return (
                    source,
                    "The output of a softmax goes into nll_loss, which wants its logarithm.",
                    "use log_softmax, or give the logits to cross_entropy.",
                )
        return None
