"""Seeding a process, telling its random state, and pinning its draws."""

from __future__ import annotations

import os
import random
import sys
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

import gradgate
from gradgate.torch._passes.draws import DROPOUT_RATES, PinnedDraws, is_random
from gradgate.torch._passes.random_state import RandomState
from gradgate.torch._private import arguments_by_name

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_LIBRARIES = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (torch, gradgate))


def seed() -> None:
    """Seed the generators before the script does. In a fork, only ``random`` is seeded again."""
    random.seed(0)
    if not getattr(seed, "is_done", False):
        seed.is_done = True  # type: ignore[attr-defined]
        torch.manual_seed(0)
        np.random.seed(0)
        # Where np.random.default_rng() gets the entropy that it was not given.
        np.random.bit_generator.randbits = random.Random(0).getrandbits  # type: ignore[attr-defined]


def random_state() -> int:
    """A checksum of the global generators."""
    is_on_gpu = torch.cuda.is_initialized()
    devices = [torch.device("cuda", torch.cuda.current_device())] if is_on_gpu else []
    stored = RandomState(devices).stored()
    return zlib.crc32(repr([*stored.pop("devices").values(), stored]).encode())


class Pins(PinnedDraws):
    """Pins all draws but those from the ``spared`` lines, and notes what it has pinned.

    Dropout drops nothing, but still divides by the share that it keeps. So a layer that one run
    lacks, or has at another rate, shows in the gradients.
    """

    supports_higher_order_operators = True

    def __init__(self, spared: Collection[str]) -> None:
        super().__init__()
        self.kinds: set[str] = set()
        self.lines: set[tuple[str, str]] = set()
        """Each kind of noise, with each line that has drawn it since the first pass."""
        self.has_begun = False
        """Set by the first forward or backward pass."""
        self._spared = set(spared)
        self._early: set[str] = set()
        self._late: set[str] = set()

    @property
    def set_up_draws(self) -> list[str]:
        """The lines that drew before the first pass, and never again."""
        return sorted(self._early - self._late)

    def start(self) -> None:
        """For the rest of the process."""
        torch.compiler.set_stance("force_eager")  # compiled kernels draw by themselves
        # So does fused attention on a GPU, which would also lose dropout's divisor.
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
        if torch.cuda.is_available():
            torch.backends.cuda.enable_flash_sdp(False)
        self.__enter__()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = arguments_by_name(operator, args, kwargs) if is_random(operator) else None
        kind = given is not None and _kind(operator, given)
        if not kind or (line := _line()) in self._spared:
            return operator(*args, **kwargs)
        self.kinds.add(kind)
        if kind != "shuffling":
            (self._late if self.has_begun else self._early).add(line)
        if self.has_begun and not kind.startswith(("dropout", "shuffling")):
            self.lines.add((kind, line))
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if kind in ("rand", "uniform", "bernoulli") and given is not None and result.ndim > 1:
            result.copy_(_spread_along_rows(kind, given, result))
        return result


def _kind(operator: Any, given: dict[str, Any]) -> str | None:
    name = operator.overloadpacket.__name__
    rate = next((given[key] for key in DROPOUT_RATES if key in given), None)
    if name == "native_dropout":
        rate = given["p"] if given["train"] is not False else 0.0
    elif name == "bernoulli_" and isinstance(kept := given.get("p", 0.5), float):
        rate = 1 - kept
    elif "attention" in name:
        rate = rate or 0.0
    if rate is not None:
        return f"dropout at {rate:.4g}" if rate and given.get("train", True) else None
    if name == "random_" and given["self"].ndim == 0 and given.get("to") is None:
        return None  # a seed, as every DataLoader draws one
    return "shuffling" if name == "randperm" else name.strip("_").removesuffix("_like")


def _spread_along_rows(kind: str, given: dict[str, Any], result: torch.Tensor) -> torch.Tensor:
    """Evenly spread numbers, the same in each row. A mask made of them keeps its rate."""
    steps = torch.arange(result.shape[-1], device=result.device) * _GOLDEN_RATIO
    if kind == "bernoulli":
        return (steps % 1 < given.get("p", given["self"])).expand_as(result)  # type: ignore[no-any-return]
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    return low + (high - low) * ((steps + 0.5) % 1)  # type: ignore[no-any-return]


def _line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
