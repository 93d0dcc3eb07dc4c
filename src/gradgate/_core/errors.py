"""The library's exceptions, and the wording that its messages share."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradgate._core.support import check_versions


class NonFiniteGradientError(RuntimeError):
    """A gradient holds NaN or inf. The message names the tensors; no gradient was changed.

    Examples:
        >>> import numpy as np
        >>> import gradgate.numpy
        >>> try:
        ...     gradgate.numpy.Clipper(1.0)({"bias": np.array([np.nan])})
        ... except gradgate.NonFiniteGradientError as error:
        ...     print("'bias'" in str(error))
        True
    """


class TooManySkipsError(RuntimeError):
    """More updates in a row were skipped than ``max_consecutive_skips`` allows.

    Examples:
        >>> import torch
        >>> import gradgate.torch
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> gate = gradgate.torch.Gate(model, optimizer, max_consecutive_skips=2, on_skip=id)
        >>> try:
        ...     list(gate.train([torch.tensor([torch.nan])] * 9, lambda x: model(x).sum()))
        ... except gradgate.TooManySkipsError:
        ...     print(gate.skips)
        3
    """


class FirstError:
    """A context that catches any error, and keeps the first to be raised later."""

    _error: BaseException | None = None

    def __bool__(self) -> bool:
        return self._error is not None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._error is None:
            self._error = error
        return True

    def raise_it(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or its traceback would keep the gradients alive, in a cycle


def listing(names: Sequence[object], most: int = 5) -> str:
    """The first few of ``names``, for a message."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def warn(message: str) -> None:
    """Warn at the first line outside this package."""
    level, frame = 2, sys._getframe(1)
    inside = ("gradgate.", "torch.utils._contextlib")  # the second holds @torch.no_grad()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(inside):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


@contextmanager
def needs_extra(extra: str, *packages: str) -> Iterator[None]:
    """Answer the absence of one of ``packages`` (by default ``extra``) with what to install.

    If one is too old, that is the error, whatever else its age has caused in the block.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").split(".")[0]
        if missing not in (packages or (extra,)):
            raise
        raise ModuleNotFoundError(
            f"This part of gradgate needs {missing!r}. Install gradgate with its [{extra}] extra: "
            f'in a checkout, pip install ".[{extra}]"',
            name=missing,
        ) from error
    finally:
        check_versions(packages or (extra,))
