"""Pinning PyTorch's random draws, so that a row gets the same numbers in a batch of any size."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from gradgate.torch._private import TorchDispatchMode, arguments_by_name, schema_arguments

DROPOUT_RATES = ("dropout_p", "dropout")
_NORMAL_DRAW = 0.5
"""In standard deviations. At 0, a loss that predicts the noise would have nothing to predict."""


class PinnedDraws(TorchDispatchMode):
    """While it is entered nothing is dropped or permuted, and all elements of a draw are equal."""

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_16_bits = False
        """Whether any operator has given float16 or bfloat16."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_random(operator):
            result = _pinned(operator, arguments_by_name(operator, args, kwargs))
        else:
            result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.has_seen_16_bits |= result.itemsize < 4
        return result


@cache
def is_random(operator: Any) -> bool:
    """The backward operators of flash attention and cuDNN's RNNs take a rate, and have no tag."""
    has_rate = any(argument.name in DROPOUT_RATES for argument in schema_arguments(operator))
    return has_rate or torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _pinned(operator: Any, given: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__.strip("_").removesuffix("_like")
    if name == "native_dropout":  # whose backward pass multiplies by the same factor
        kept = 1 - given["p"] if given["train"] is not False else 1.0
        return given["input"] / (kept or 1.0), torch.ones_like(given["input"], dtype=torch.bool)
    given |= {rate: 0.0 for rate in DROPOUT_RATES if rate in given}
    keywords = {key: value for key, value in given.items() if key != "self"}
    result = operator(*[given["self"]] if "self" in given else (), **keywords)
    if name == "randperm":
        return result.copy_(torch.arange(len(result)))
    if name == "multinomial":
        return result.copy_(given["self"].topk(given["num_samples"]).indices)
    if (value := _value(name, given)) is not None:
        result.copy_(value) if isinstance(value, torch.Tensor) else result.fill_(value)
    return result


def _value(name: str, given: Mapping[str, Any]) -> Any:
    """None for a draw that has no value to pin it to."""
    if name in ("bernoulli", "exponential"):
        return 1
    if name in ("randn", "normal"):
        return given.get("mean", 0.0) + given.get("std", 1.0) * _NORMAL_DRAW
    if name in ("rand", "uniform"):
        return (given.get("from", 0.0) + given.get("to", 1.0)) / 2
    if name in ("randint", "random") and (high := given.get("high", given.get("to"))) is not None:
        return (given.get("low", given.get("from", 0)) + high) // 2
    return None
