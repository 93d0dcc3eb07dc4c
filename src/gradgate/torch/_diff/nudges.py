"""Moving a run's first weights by about a rounding error, to see how far that carries."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from gradgate.torch._diff.tensors import is_readable, sketch
from gradgate.torch._gradients.dtensors import local

_SCRAMBLE = 1640531527


class Nudger:
    """The direction follows from the bits of a weight, so it is the same in both commands.

    That matters for a ReLU whose input rounding has put just above zero in one run and just below
    in the other: whichever way the nudge moves it, it tips in one of them, and raises the floor.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._recent: list[tuple[torch.Tensor, bytes]] = []

    def nudge(self, parameters: Iterable[torch.Tensor]) -> None:
        """Those of a new optimizer."""
        for parameter in parameters if self._share else ():
            if all(parameter is not other for other, _ in self._recent):
                self._recent.append((parameter, self._moved(parameter)))

    def before_forward(self) -> None:
        """A checkpoint may have been loaded since."""
        for parameter, nudged in self._recent:
            if _checksum(parameter) != nudged:
                self._moved(parameter)
        self._recent = []

    def _moved(self, parameter: torch.Tensor) -> bytes:
        if is_readable(parameter) and (parameter.is_floating_point() or parameter.is_complex()):
            values = local(parameter.data)
            values = torch.view_as_real(values) if values.is_complex() else values
            wide = values.float()
            signs = (wide.view(torch.int32) * _SCRAMBLE).sign()
            values.copy_(values + wide * signs * self._share)
        return _checksum(parameter)


def _checksum(parameter: torch.Tensor) -> bytes:
    return sketch(local(parameter.data)).tobytes() if is_readable(parameter) else b""
