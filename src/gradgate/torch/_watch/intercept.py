"""Seeing the calls of a function for which PyTorch has no hook."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch

_numbers = itertools.count()


@contextmanager
def intercepted(function: Callable[..., Any], around: Callable[..., Any]) -> Iterator[list[Any]]:
    """Turn each ``function(...)`` into ``around(original, ...)``, with its arguments by position.

    The function's code is exchanged, and not its name in some module. That reaches a caller who
    imported it earlier, and leaves nothing with one who imports it meanwhile.

    Where ``torch.compile`` traces a call, it gets the original, so that the graph is the one that
    it would have been. Such a call is not seen. The block gets the functions that the compiler
    must be told to pass over.
    """
    target = inspect.unwrap(function)
    code, namespace = target.__code__, target.__globals__
    original = FunctionType(code, namespace, target.__name__, None, target.__closure__)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    name = f"_gradgate_check_{next(_numbers)}"
    forwarding = _forwarding(target, name)
    target.__code__, namespace[name] = forwarding, call
    try:
        yield [target, call, around]
    finally:
        if target.__code__ is forwarding:
            target.__code__ = code
            del namespace[name]
        else:  # another watch has come later, and will put this code back
            namespace[name] = original


def _forwarding(function: Any, callee: str) -> CodeType:
    """Code that hands its arguments to a global.

    It has the function's own parameters, as the compiler remembers those for each function, and
    its file, by which the compiler decides whether to trace it.
    """
    signature = inspect.signature(function)
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in signature.parameters.values()]
    passed = ", ".join(f"{p}={p}" if p.kind == p.KEYWORD_ONLY else str(p) for p in bare)
    source = f"def {function.__name__}{inspect.Signature(bare)}: return {callee}({passed})"
    module = compile(source, function.__code__.co_filename, "exec")
    code = next(each for each in module.co_consts if isinstance(each, CodeType))
    return code.replace(co_firstlineno=function.__code__.co_firstlineno)
