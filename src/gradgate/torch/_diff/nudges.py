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
    in the other: whichever way the nudge moves it, it flips in one of them, and raises the floor.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._nudged: dict[int, tuple[torch.Tensor, bytes]] = {}
        self._models: set[torch.nn.Module] = set()

    def nudge(self, parameters: Iterable[torch.Tensor]) -> None:
        """Nudge each parameter once, and again if it is overwritten, as by a checkpoint."""
        for parameter in parameters if self._share else ():
            known = self._nudged.get(id(parameter))
            if known is None or known[1] != _checksum(parameter):
                self._nudged[id(parameter)] = parameter, self._moved(parameter)

    def before_forward(self, model: torch.nn.Module) -> None:
        """Frozen weights are nudged too, as under LoRA most of the rounding is theirs."""
        if self._share and model not in self._models:
            self._models.add(model)
            self.nudge(model.parameters())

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
