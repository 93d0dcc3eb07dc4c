"""The optimizers' learning rates: refusing one that is not finite, and lowering all for a step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradgate.torch._gradients.questions import Answer, Questions
from gradgate.torch._private import has_step_hooks

Asked = list[tuple[Any, Answer]]


def rates_of(optimizers: Sequence[Any]) -> list[float]:
    """This waits for a rate that is on a device."""
    groups = (group for each in optimizers for group in each.param_groups)
    return [float(group["lr"]) for group in groups if group.get("lr") is not None]


def check_rates(optimizers: Sequence[Any], questions: Questions | None = None) -> Asked:
    """A rate on a device joins the ``questions``, if there are any. See ``check_answers``."""
    asked = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            rate = group.get("lr")
            if isinstance(rate, torch.Tensor) and not rate.is_cpu:
                if questions is not None:
                    asked.append((optimizer, questions.ask(rate.detach().reshape(1))))
            elif rate is not None and not math.isfinite(rate):
                raise _not_finite(optimizer, float(rate))
    return asked


def check_answers(asked: Asked) -> None:
    for optimizer, answer in asked:
        if not math.isfinite(rate := float(answer.value[0])):
            raise _not_finite(optimizer, rate)


def _not_finite(optimizer: Any, rate: float) -> ValueError:
    return ValueError(
        f"The learning rate of {type(optimizer).__name__} is {rate}, so it was not stepped. Look "
        "at the schedule: a warm-up or a length of 0 steps often divides by 0."
    )


def require_rates(optimizers: Sequence[Any]) -> None:
    for optimizer in optimizers:
        has_none = any(group.get("lr") is None for group in optimizer.param_groups)
        if has_none or isinstance(optimizer, torch.optim.Rprop):
            raise ValueError(
                f"{type(optimizer).__name__} chooses its own step sizes here, so recover= could "
                "not lower them. Give it a learning rate, or only go back, with "
                "recover=gradgate.Recover(lr_factor=1)."
            )


@contextmanager
def multiplied(optimizers: Sequence[Any], factor: float) -> Iterator[None]:
    """The rates are multiplied only within a step, so no scheduler or checkpoint sees that."""
    found: dict[int, tuple[dict[str, Any], Any]] = {}

    def multiply(optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("lr") is not None and id(group) not in found:
                found[id(group)] = group, group["lr"]
                group["lr"] = group["lr"] * factor

    with ExitStack() as stack:
        try:
            for optimizer in optimizers:
                if has_step_hooks(optimizer):  # a host may set the rate just before it steps
                    stack.enter_context(optimizer.register_step_pre_hook(multiply))
                else:
                    multiply(optimizer)
            yield
        finally:
            for group, rate in found.values():
                group["lr"] = rate
