"""The rows of embeddings that a pass looks up and that are NaN, inf or all 0."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from gradgate._core.names import plain_name
from gradgate.torch._diagnosis import _private

_FILLING = 0.01


class OddRows:
    """By the name of the module."""

    def __init__(self) -> None:
        self.nonfinite: dict[str, set[int]] = defaultdict(set)
        self.zero: dict[str, set[int]] = defaultdict(set)


@contextmanager
def looking_up(model: torch.nn.Module, fills_zeros: bool = False) -> Iterator[OddRows]:
    """With ``fills_zeros`` the pass gets small numbers in the place of a row of zeros."""
    found = OddRows()

    def look(name: str, _: Any, args: Any, output: Any) -> Any:
        if not args or type(output) is not torch.Tensor or args[0].shape != output.shape[:-1]:
            return None  # a subclass may look up something else
        with _private.unwatched():
            is_zero, is_finite = (output == 0).all(-1), output.isfinite().all(-1)
            for rows, flags in ((found.zero, is_zero), (found.nonfinite, ~is_finite)):
                if ids := args[0][flags].unique().tolist():
                    rows[name].update(ids)
        return output + is_zero[..., None].to(output.dtype) * _FILLING if fills_zeros else None

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Embedding):
                stack.enter_context(module.register_forward_hook(partial(look, plain_name(name))))
        yield found
