"""Values that are wanted from a device, collected so that one wait fetches them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class Answer:
    """Holds a tensor of at most one axis, which the update's wait replaces by a NumPy array."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Questions:
    def __init__(self) -> None:
        self._answers: list[Answer] = []

    def ask(self, values: Any) -> Answer:
        """A value that is not a tensor is its own answer."""
        answer = Answer(values)
        if isinstance(values, torch.Tensor):
            self._answers.append(answer)
        return answer

    def tensors(self) -> list[torch.Tensor]:
        return [answer.value for answer in self._answers]

    def answer(self, values: Sequence[Any]) -> None:
        for answer, value in zip(self._answers, values, strict=True):
            answer.value = value
