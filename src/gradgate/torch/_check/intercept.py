"""Seeing the calls of a function for which PyTorch has no hook."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch


def _forward(*args: Any, _gradgate_call: Callable[..., Any], **kwargs: Any) -> Any:
    # This code runs with the globals of the function that it stands in for, so it uses none.
    return _gradgate_call(*args, **kwargs)


@contextmanager
def intercepted(
    function: Callable[..., Any], around: Callable[..., Any], *, traceable: bool = True
) -> Iterator[None]:
    """Turn each ``function(...)`` into ``around(original, ...)``.

    The function's code is exchanged, and not its name in some module. That reaches a caller who
    imported it earlier, and leaves nothing with one who imports it meanwhile.

    Where ``torch.compile`` traces a ``traceable`` function, it gets the original, so that the graph
    is the one that it would have been. Such a call is not seen.
    """
    target = inspect.unwrap(function)
    code, keywords = target.__code__, target.__kwdefaults__
    original = FunctionType(code, target.__globals__, target.__name__, target.__defaults__)
    original.__kwdefaults__ = keywords
    eager = torch.compiler.disable(around)

    def call(*args: Any, **kwargs: Any) -> Any:
        if traceable and torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return eager(original, *args, **kwargs)

    attributes = dict(vars(target))
    target.__signature__ = inspect.signature(target)
    target.__kwdefaults__ = {**(keywords or {}), "_gradgate_call": call}
    target.__code__ = _forward.__code__.replace(co_name=code.co_name)
    try:
        yield
    finally:
        target.__code__, target.__kwdefaults__, target.__dict__ = code, keywords, attributes
