"""``rounding=``: which 16-bit tensors lose their updates, and so are stepped in float32."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gradgate._core import checks
from gradgate._core.errors import listing, warn
from gradgate._core.schema import INTEGER, Values
from gradgate.torch._gradients import collectives
from gradgate.torch._gradients.dtensors import local
from gradgate.torch._gradients.questions import Answer, Questions
from gradgate.torch._kernels.arrays import backend_on, download, is_capturing
from gradgate.torch._kernels.memory import PLAIN
from gradgate.torch._private import has_step_hooks
from gradgate.torch._rounding.noise import key_of
from gradgate.torch._rounding.pieces import Part
from gradgate.torch._rounding.steps import Reach, WideStep, mends_itself, reach_of

SCHEMA = Values(INTEGER)
"""For each tensor that loses its updates, the step from which it is stepped in float32."""

_FIRST_LOOKS, _LOOK_EVERY = (8, 15), 23
"""A prime, so that tasks or heads that take turns are all seen in time."""
_DELAY = 2
"""From a look to its effect, in steps. By then its figures have left the device with no wait."""
_LEAST_KEPT = np.array([[0.9], [0.5]])
"""The share that must be stored of a weight's change, and of a second moment's."""
_WHOLE_BYTES, _WHOLE_COPIES = 256 << 20, 4
"""An optimizer is stepped whole if that takes no more, or so many copies of its largest tensor."""
_LEAST_FLOAT16_EPS = 1e-4
"""The root of float16's least number is 2.4e-4. A smaller eps cannot stand in for that."""
_NOT_ARRIVED = -1
_NARROW = torch.float16, torch.bfloat16
_dtype = attrgetter("dtype")


def checked_rounding(rounding: Any) -> str:
    return checks.choice("rounding", rounding, "auto", "stochastic", "nearest")


@dataclass
class _Look:
    """One step's measurement, on its way from the device."""

    step: int
    names: list[str]
    sums: Tensor
    """By kind of tensor, by meant and stored change, and by name."""
    groups: list[Any] | None
    """Those whose ranks hold the other shards, until they have been added in."""
    answer: Answer | None = None
    copy: Tensor | None = None

    def losing(self) -> list[str]:
        values = self.answer.value if self.answer else self.copy
        if (
            values is None
            or (torch.is_tensor(values) and not values.is_cpu)
            or _NOT_ARRIVED in values
        ):
            values = self.sums
        sums = np.array(values.tolist()).reshape(2, 2, -1)
        loses = (sums[:, 1] < _LEAST_KEPT * sums[:, 0]).any(0)
        if loses.any():  # a tensor that had no gradient in this step goes with the others
            loses |= ~sums[:, 0].any(0)
        return [name for name, flag in zip(self.names, loses, strict=True) if flag]


class Rounder:
    """A gate has one for all its optimizers. One of gradgate's has its own, for use without."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._since: dict[str, int] = {}
        self._looks: list[_Look] = []
        self._has_16_bits: dict[int, tuple[Any, bool]] = {}
        self._has_told = self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.mode,), self.state()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load(state)

    def state(self) -> dict[str, Any]:
        self._settle(None)
        return {"rounding": dict(self._since)} if self._since else {}

    def load(self, state: Mapping[str, Any]) -> None:
        self._since, self._looks = dict(state.get("rounding") or {}), []

    def plan(
        self,
        optimizer: Any,
        step: int,
        names: Sequence[str],
        parameters: Sequence[Tensor],
        factors: Callable[[], Mapping[int, Any]] = dict,
        run: Callable[[Any], object] | None = None,
    ) -> WideStep | None:
        """None where the optimizer's own step is all there is to do, as it mostly is.

        ``factors`` gives, by a parameter's ``id``, what its gradient is still to be multiplied by.
        """
        mode = self._mode_for(optimizer)
        looks = (step > 0 and step % _LOOK_EVERY == 0) or step in _FIRST_LOOKS
        known = self._has_16_bits.get(id(optimizer))
        if known is None or known[0] is not parameters or looks:
            dtypes = set(map(_dtype, parameters))
            known = parameters, not dtypes.isdisjoint(_NARROW)
            if torch.float16 in dtypes:
                self.refuse_float16_moments(optimizer, names, parameters)
            self._has_16_bits[id(optimizer)] = known
        if mode == "nearest" or not known[1] or not has_step_hooks(optimizer):
            return None
        self._settle(step)
        if mode == "auto" and not (looks or self._since):
            return None
        found = dict(zip(map(id, parameters), names, strict=True))
        parts = self._parts(optimizer, step, found, factors(), is_ours=run is not None)
        is_wide = [
            mode == "stochastic" or self._since.get(found[id(part.parameter)], step + 1) <= step
            for part in parts
        ]
        if any(is_wide) and reach_of(optimizer) is Reach.WHOLE:
            losing = [
                found[id(p.parameter)] for p, flag in zip(parts, is_wide, strict=True) if flag
            ]
            # Its first step is its own, which shows in which dtypes it keeps its state.
            has_begun = bool(step or optimizer.state)
            is_wide = [has_begun and self._may_step_whole(optimizer, parts, losing, mode)] * len(
                parts
            )
            looks = False
        wide = [part for part, flag in zip(parts, is_wide, strict=True) if flag]
        watched = [part for part, flag in zip(parts, is_wide, strict=True) if looks and not flag]
        if parts and is_capturing(parts[0].parameter.device):
            _refuse_capture(wide)
            return None
        if wide and mode == "auto" and not self._has_told:
            self._tell([found[id(part.parameter)] for part in wide])
        watched = [part for part in watched if not part.parameter.is_meta]
        looks = looks and mode == "auto"
        return WideStep(optimizer, wide, watched if looks else None, run) if wide or looks else None

    def note(
        self, wide: WideStep, step: int, names: Sequence[str], parameters: Sequence[Tensor]
    ) -> None:
        """After a step. Every rank lists all 16-bit tensors, whichever it has measured."""
        pairs = [(name, p) for name, p in zip(names, parameters, strict=True) if p.itemsize == 2]
        if not wide.looks or pairs[0][1].is_meta:
            return
        places, device = {id(p): i for i, (_, p) in enumerate(pairs)}, pairs[0][1].device
        sums = torch.zeros(2, 2, len(pairs), device=device)
        for measured, kind, rows in wide.measured:
            index = backend_on(device).array([places[id(p)] for p in measured], torch.int64)
            sums[kind].index_add_(1, index, rows.to(device))
        meshes = {
            p.device_mesh: None
            for _, p in pairs
            if type(p) not in PLAIN and hasattr(p, "device_mesh")
        }
        groups = list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))
        self._looks.append(_Look(step, [name for name, _ in pairs], sums.view(-1), groups))

    def add_up_shards(self, more_groups: Sequence[Any] = (), sends: bool = False) -> None:
        """A collective after a look. With ``sends``, the figures start on their way to the host."""
        for look in self._looks:
            if look.groups is not None:
                for group in (*look.groups, *more_groups):
                    collectives.all_reduce(look.sums, dist.ReduceOp.SUM, group)
                look.groups = None
                if sends and not look.sums.is_cpu:
                    look.copy = download(look.sums, _NOT_ARRIVED)

    def ask(self, questions: Questions) -> None:
        """Have the figures fetched in a gate's one wait."""
        for look in self._looks:
            look.answer = questions.ask(look.sums)

    def refuse_float16_moments(
        self, optimizer: Any, names: Sequence[str], parameters: Sequence[Tensor]
    ) -> None:
        """Loading casts a moment to its parameter's dtype, so no wider one could be resumed."""
        mode = self._mode_for(optimizer)
        is_known = reach_of(optimizer) is not Reach.WHOLE and type(optimizer).__name__ != "Muon"
        states = getattr(optimizer, "state", {})
        held = {
            id(p)
            for group in optimizer.param_groups
            if isinstance(eps := group.get("eps"), int | float) and eps < _LEAST_FLOAT16_EPS
            for p in group["params"]
            if p.dtype == torch.float16
            and p.requires_grad
            and (is_known or _has_float16_moment(states.get(p)))
        }
        if held and mode != "nearest":
            culprits = [name for name, p in zip(names, parameters, strict=True) if id(p) in held]
            raise ValueError(
                f"{type(optimizer).__name__} keeps the second moment of {listing(culprits)} in "
                "float16, where it is 0 for gradients below about 0.005. With so small an eps, "
                "their steps would be far too large, or NaN. Keep the weights in float32 under "
                f"torch.autocast, use bfloat16, or pass eps={_LEAST_FLOAT16_EPS:g} or more."
            )

    def _mode_for(self, optimizer: Any) -> str:
        """A gate's ``"auto"`` gives way to what one of gradgate's optimizers was told."""
        own = getattr(optimizer, "_rounder", None)
        return own.mode if self.mode == "auto" and isinstance(own, Rounder) else self.mode

    def _settle(self, step: int | None) -> None:
        """Take in the looks that are due by this step, or else all."""
        while self._looks and (step is None or self._looks[0].step + _DELAY <= step):
            look = self._looks.pop(0)
            for name in look.losing():
                self._since.setdefault(name, look.step + _DELAY)

    def _parts(
        self,
        optimizer: Any,
        step: int,
        names: Mapping[int, str],
        factors: Mapping[int, Any],
        is_ours: bool,
    ) -> list[Part]:
        parts, is_known = {}, reach_of(optimizer) is Reach.ELEMENT
        for group in optimizer.param_groups:
            narrow = [p for p in group["params"] if _is_plain_and_narrow(p) and id(p) in names]
            # Our own kahan=True mends the weights, but not the moments.
            if narrow and (is_ours or not mends_itself(optimizer, group, narrow[0])):
                for p in narrow:
                    key = key_of(step, names[id(p)], _shard_of(p))
                    parts[id(p)] = Part.whole(p, group, key, factors.get(id(p)), is_known)
        return list(parts.values())

    def _may_step_whole(
        self, optimizer: Any, parts: Sequence[Part], losing: Sequence[str], mode: str
    ) -> bool:
        entries = [optimizer.state.get(part.parameter, {}) for part in parts]
        sizes = [local(part.parameter.detach()).numel() for part in parts]
        state = [v for entry in entries for v in entry.values() if isinstance(v, Tensor)]
        elements = 2 * sum(sizes) + sum(local(value.detach()).numel() for value in state)
        fits = 4 * elements <= max(_WHOLE_BYTES, 4 * _WHOLE_COPIES * max(sizes))
        can_stand_in = not _knows_them_elsewhere(optimizer)
        if can_stand_in and (fits or mode == "stochastic"):
            return True
        if not self._has_warned:
            self._has_warned = True
            remedy = "Pass rounding='stochastic' to step it whole in float32, or keep"
            warn(
                f"The updates of {listing(losing)} are rounded away, as they have 16 bits "
                f"and {type(optimizer).__name__} cannot be stepped in pieces. "
                f"{remedy if can_stand_in else 'Keep'} the weights in float32 under torch.autocast."
            )
        return False

    def _tell(self, names: Sequence[str]) -> None:
        self._has_told = True
        logging.getLogger("gradgate").warning(
            f"Rounding to 16 bits would lose much of the updates of {listing(names)}. From now on "
            "such tensors are stepped in float32 and rounded stochastically. rounding='nearest' "
            "turns this off."
        )


def _is_plain_and_narrow(parameter: Tensor) -> bool:
    """The tensors of a library for quantization are left alone."""
    if parameter.dtype not in _NARROW or (grad := parameter.grad) is None:
        return False
    is_dense = parameter.layout == torch.strided and (
        grad.is_sparse or grad.layout == torch.strided
    )
    return is_dense and type(local(parameter.detach())) in PLAIN


def _shard_of(parameter: Any) -> list[int]:
    """The same on replicas, and different on ranks that hold different elements."""
    placements = getattr(parameter, "placements", ())
    places = parameter.device_mesh.get_coordinate() if placements else ()
    return [at for at, each in zip(places, placements, strict=True) if not each.is_replicate()]


def _has_float16_moment(entry: Any) -> bool:
    moment = entry.get("exp_avg_sq") if isinstance(entry, dict) else None
    return getattr(moment, "dtype", None) == torch.float16


def _knows_them_elsewhere(optimizer: Any) -> bool:
    """Whether it wraps another optimizer, or has 16-bit tensors that no stand-in would replace.

    Those are all but its groups' parameters and the direct entries of its state.
    """

    def refers(value: Any, depth: int) -> bool:
        if isinstance(value, Tensor):
            return value.dtype in _NARROW
        if value is optimizer or not depth:
            return False
        if isinstance(value, dict | list | tuple | set | deque):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            return any(refers(item, depth - 1) for item in items)
        return hasattr(value, "param_groups") or refers(getattr(value, "__dict__", ()), depth - 1)

    others = [
        value
        for key, value in vars(optimizer).items()
        if key not in ("param_groups", "state") and not key.startswith("_optimizer_")  # its hooks
    ]
    others += [v for group in optimizer.param_groups for k, v in group.items() if k != "params"]
    for entry in optimizer.state.values():
        values = entry.values() if isinstance(entry, dict) else [[entry]]
        others += [value for value in values if not isinstance(value, Tensor)]
    return refers(others, 8)


def _refuse_capture(wide: Sequence[Part]) -> None:
    if wide:
        raise RuntimeError(
            "This step cannot be captured in a CUDA graph, since every replay would round with the "
            "same noise. Pass rounding='nearest', perhaps with kahan=True, or step outside it."
        )
