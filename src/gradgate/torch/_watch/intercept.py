"""Seeing the calls of a function for which PyTorch has no hook."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch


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

    name = f"_gradgate_check_{id(call)}"
    target.__code__, namespace[name] = _forwarding(target, name), call
    try:
        yield [target, call, around]
    finally:
        target.__code__ = code
        del namespace[name]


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
