"""The random numbers that a batch had, for when it is run again."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np
import torch


class RandomState:
    """That of PyTorch on the CPU and these devices, and of Python's and NumPy's own generators."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._cpu, self._python, self._numpy = (
            torch.get_rng_state(),
            random.getstate(),
            np.random.get_state(),
        )
        self.devices = devices
        self._on_devices = [(d, torch.get_device_module(d).get_rng_state(d)) for d in devices]

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for device, state in self._on_devices:
            torch.get_device_module(device).set_rng_state(state, device)


def devices_with_generators(parameters: Sequence[torch.Tensor]) -> list[torch.device]:
    devices = {parameter.device for parameter in parameters}
    return [
        device
        for device in devices
        if hasattr(getattr(torch, device.type, None), "get_rng_state") and device.type != "cpu"
    ]
