"""The state of the global random generators, for running a pass or a loader again."""

from __future__ import annotations

import ctypes
import json
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradgate._core.schema import Values

SCHEMA = {"torch": str, "python": str, "numpy": str, "devices": Values(str)}
"""What ``RandomState.stored`` returns."""

_TWISTER_BYTES = 625 * 4  # the 624 words of a Mersenne Twister, and its position among them


class _NumPyStates:
    """``np.random.get_state`` takes 40 µs, so its result is reused while the words are the same."""

    def __init__(self) -> None:
        self._generator: Any = None
        self._address, self._words = 0, b""
        self._state: Any = None

    def get(self) -> Any:
        generator = _bit_generator()
        if generator is not self._generator:
            self._generator, self._words = generator, b""
            is_twister = type(generator) is np.random.MT19937
            self._address = generator.ctypes.state_address if is_twister else 0
        words = self._address and ctypes.string_at(self._address, _TWISTER_BYTES)
        if words != self._words:
            self._state = np.random.get_state(legacy=False)
            # A spare normal number is used up without a change to the words.
            self._words = words if words and not self._state["has_gauss"] else b""
        return self._state

    def set(self, state: Any) -> None:
        self._words = b""
        np.random.set_state(state)


class _PythonStates:
    """``random.getstate`` makes 625 integers. CPython keeps the words in the object itself."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._address = id(self._generator) + object.__basicsize__
        self._words, self._state = b"", random.getstate()

    def get(self) -> Any:
        words = ctypes.string_at(self._address, _TWISTER_BYTES) if _IS_CPYTHON else None
        if words != self._words or self._generator.gauss_next != self._state[2]:
            self._words, self._state = words or b"", random.getstate()
        return self._state


_bit_generator: Any = getattr(np.random, "get_bit_generator", bool)  # from NumPy 1.24
_IS_CPYTHON = sys.implementation.name == "cpython"
_numpy, _python = _NumPyStates(), _PythonStates()


class RandomState:
    """That of PyTorch on the CPU and on these devices, of Python's ``random``, and of NumPy."""

    def __init__(self, devices: Sequence[torch.device] = ()) -> None:
        self.torch, self.python, self.numpy = torch.get_rng_state(), _python.get(), _numpy.get()
        self._on_devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}

    @property
    def devices(self) -> list[torch.device]:
        return list(self._on_devices)

    def restore(self, unless_at: RandomState | None = None) -> None:
        """A generator whose state here is the same as in ``unless_at`` is left as it is."""
        same = [False] * 3 if unless_at is None else self._compared_with(unless_at)
        if not same[0]:
            torch.set_rng_state(self.torch)
        if not same[1]:
            random.setstate(self.python)
        if not same[2]:
            _numpy.set(self.numpy)
        for device, state in self._on_devices.items():
            module = torch.get_device_module(device)
            if not torch.equal(module.get_rng_state(device), state):  # cuDNN's RNNs would reseed
                module.set_rng_state(state, device)

    def equals(self, other: RandomState) -> bool:
        """Devices are left out."""
        return all(self._compared_with(other))

    def stored(self) -> dict[str, Any]:
        return {
            "torch": to_text(self.torch),
            "python": json.dumps(self.python),
            "numpy": _numpy_text(self.numpy),
            "devices": {str(device): to_text(state) for device, state in self._on_devices.items()},
        }

    @classmethod
    def loaded(cls, stored: Mapping[str, Any], devices: Sequence[torch.device] = ()) -> RandomState:
        """A generator that ``stored`` lacks gets its present state."""
        state = cls()
        state.torch = from_text(stored["torch"])
        if "python" in stored:
            version, words, spare = json.loads(stored["python"])
            state.python, state.numpy = (version, tuple(words), spare), json.loads(stored["numpy"])
        saved = stored.get("devices", {})
        state._on_devices = {d: from_text(saved[str(d)]) for d in devices if str(d) in saved}
        return state

    def _compared_with(self, other: RandomState) -> list[bool]:
        return [
            torch.equal(self.torch, other.torch),
            self.python is other.python or self.python == other.python,
            self.numpy is other.numpy or _same_numpy_state(self.numpy, other.numpy),
        ]


def to_text(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def from_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _numpy_text(state: Any) -> str:
    return json.dumps(state, default=np.ndarray.tolist)


def _same_numpy_state(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(
            _same_numpy_state(value, second[key]) for key, value in first.items()
        )
    return bool(np.array_equal(first, second))
