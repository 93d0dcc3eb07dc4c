"""Following each NaN and inf from where it is made to where it ends.

The first one is often harmless: an attention mask, the unused side of a ``where``, memory that is
yet to be filled. So each tensor carries the origins of its own, and loses them when it is finite
again. What counts is which origins arrive at the loss or at a gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from gradgate.torch._diagnosis import _private
from gradgate.torch._diagnosis.sites import Site, SiteFinder, name_of

_OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "bernoulli"}
_COLLECTIVES = {"c10d", "_c10d_functional"}
_HAVE_POLES = {"div", "reciprocal", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"}
_HAVE_POLES |= {"acos", "asin", "atanh", "xlogy", "logit"}
_LEAST_FLOAT16 = 2.0**-25
"""Anything smaller is rounded to 0."""
_HEALED = {"nan": 0.5, "posinf": 1e4, "neginf": -1e4}


class Doubt(IntEnum):
    """How often an origin of this kind is innocent."""

    SELDOM = 0
    OFTEN = 1
    """It has only -inf, as a mask does."""
    UNSEEN = 2
    """The values were written where no operator shows it: by another rank, or a raw kernel."""


@dataclass(frozen=True)
class Origin:
    """Where NaN or inf enters a pass. Those of two passes are equal if they are the same place."""

    site: Site
    held_by: str | None = None
    """``"input"``, ``"weight"`` or ``"buffer"``, if it was there before the pass."""
    name: str | None = None
    value: str = field(default="NaN", compare=False)
    dtype: torch.dtype | None = field(default=None, compare=False)
    doubt: Doubt = field(default=Doubt.SELDOM, compare=False)
    is_constant: bool = field(default=False, compare=False)
    """Whether the program gave the value, and no arithmetic made it."""
    masks: frozenset[Origin] = field(default=frozenset(), compare=False)
    """If it made NaN of a -inf that was meant, the origins of that."""
    order: int = field(default=0, compare=False)
    at_pole: bool = field(default=False, compare=False)
    """Whether its operator makes inf of a 0 in any dtype, so that this need be no overflow."""
    lost_eps: float | None = field(default=None, compare=False)
    """A number that was to keep its argument from 0, and that is 0 itself in float16."""


def worst_value(tensor: torch.Tensor) -> str | None:
    """``"NaN"``, ``"inf"`` or ``"-inf"``, the first of these that it holds; or None."""
    values = _private.values_of(tensor)
    if values is None or not values.numel():
        return None
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or values.itemsize == 1:
        return None
    least, greatest = torch.stack(torch.aminmax(values.detach())).tolist()
    if math.isnan(greatest) or math.isnan(least):
        return "NaN"
    return "inf" if greatest == math.inf else "-inf" if least == -math.inf else None


class OriginTracker(_private.TorchDispatchMode):
    """Watches one pass. It gives an operator finite numbers in place of those of ``healed``."""

    def __init__(
        self,
        model: torch.nn.Module,
        known: Iterable[tuple[torch.Tensor, Origin]],
        converted: Origin | None,
        healed: frozenset[Origin] = frozenset(),
    ) -> None:
        """``known`` has the weights, buffers and inputs. ``converted`` is an input that is not
        finite and no tensor, so that it will show up as a tensor from nowhere."""
        super().__init__()
        self._sites, self._converted, self._healed = SiteFinder(model), converted, healed
        self._known: WeakKeyDictionary[Any, list[tuple[torch.Tensor, Origin]]] = WeakKeyDictionary()
        for tensor, origin in known:
            if (storage := _private.storage_of(tensor)) is not None:
                self._known.setdefault(storage, []).append((tensor, origin))
        self._origins: WeakKeyDictionary[Any, frozenset[Origin]] = WeakKeyDictionary()
        self._statistics: WeakSet[Any] = WeakSet()
        """What attention keeps for its backward pass. Its logsumexp is padded with inf."""
        self._read_as_number: frozenset[Origin] = frozenset()
        self._lost_eps: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
        self.latest: frozenset[Origin] = frozenset()
        """Those of the last result that held NaN or inf."""
        self._order = itertools.count(1)
        self.error: Exception | None = None
        """Raised inside the pass, it would leave other ranks waiting."""

    def origins_of(self, tensor: torch.Tensor) -> frozenset[Origin]:
        with _private.unwatched():
            value = worst_value(tensor)
            return self._lookup(tensor, value) if value else frozenset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(_private.tensors_among([*args, *kwargs.values()]))
        if any(hasattr(tensor, "_local_tensor") for tensor in given):
            return NotImplemented  # DTensor then calls the operator on this rank's parts
        try:
            self._sites.note(func, torch.is_grad_enabled() and any(t.requires_grad for t in given))
            makes_nothing = _private.is_view(func) or name_of(func) == "scalar_tensor"
            if watched := not (makes_nothing or self.error):
                written = _private.written_by(func, args, kwargs)
                if self._healed and func.namespace == "aten":
                    args = [self._heal(value, written) for value in args]
                    given = list(_private.tensors_among([*args, *kwargs.values()]))
                before = self._read_before_writing(func, args, written)
        except Exception as error:
            self.error, watched = error, False
        result = func(*args, **kwargs)
        try:
            if watched:
                read = [t for t in given if not any(t is each for each in written)]
                self._follow(func, args, read, before, [*_private.tensors_among(result), *written])
        except Exception as error:
            self.error = error
        return result

    def _read_before_writing(
        self, func: Any, args: Sequence[Any], written: Sequence[torch.Tensor]
    ) -> list[tuple[str, frozenset[Origin]]]:
        if name_of(func) in _OVERWRITES or func.namespace != "aten":
            return []
        # Those that are not positional are out= arguments.
        return self._nonfinite(t for t in written if any(t is each for each in args))

    def _nonfinite(self, tensors: Iterable[torch.Tensor]) -> list[tuple[str, frozenset[Origin]]]:
        return [(value, self._lookup(t, value)) for t in tensors if (value := worst_value(t))]

    def _follow(
        self,
        func: Any,
        args: Sequence[Any],
        read: Sequence[torch.Tensor],
        before: list[tuple[str, frozenset[Origin]]],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        name = name_of(func)
        if _is_attention(name) and "backward" in name:
            read = [t for t in read if _private.storage_of(t) not in self._statistics]
        elif _is_attention(name):
            self._statistics |= set(map(_private.storage_of, outputs[1:])) - {None}
        if name in ("add", "clamp", "clamp_min", "sqrt") and outputs[0].dtype == torch.float16:
            tiny = [x for x in args if isinstance(x, float) and 0 < x < _LEAST_FLOAT16]
            if eps := (tiny[0] if tiny else self._eps_of(args)):
                self._lost_eps[_private.storage_of(outputs[0])] = eps
        if name == "local_scalar_dense" and (found := self._nonfinite(read)):
            self._read_as_number = found[0][1]
        elif "empty" in name or func.namespace in _COLLECTIVES:  # its values come later
            shared = [*read, *outputs] if func.namespace in _COLLECTIVES else outputs
            origin = Origin(self._sites.site(func), doubt=Doubt.UNSEEN, order=next(self._order))
            earlier = [
                self._origins.get(s, ())
                for t in shared
                if (s := _private.storage_of(t)) is not None
            ]
            for tensor in shared:
                self._add(tensor, frozenset([origin]).union(*earlier))
        elif bad := [(tensor, value) for tensor in outputs if (value := worst_value(tensor))]:
            inputs = before + self._nonfinite(read)
            for tensor, value in bad:
                self._add(tensor, origins := self._derive(func, args, inputs, value, tensor.dtype))
                self.latest = self.latest if value == "-inf" else origins

    def _eps_of(self, args: Sequence[Any]) -> float | None:
        storages = filter(None, map(_private.storage_of, _private.tensors_among(args)))
        return next(filter(None, map(self._lost_eps.get, storages)), None)

    def _derive(
        self,
        func: Any,
        args: Sequence[Any],
        inputs: Sequence[tuple[str, frozenset[Origin]]],
        value: str,
        dtype: torch.dtype,
    ) -> frozenset[Origin]:
        """The origins of an output that holds ``value``."""
        inherited: frozenset[Origin] = frozenset().union(*(origins for _, origins in inputs))
        numbers = [each for each in args if isinstance(each, float) and not math.isfinite(each)]
        if any(number != -math.inf for number in numbers) and self._read_as_number:
            return inherited | self._read_as_number
        constant = bool(numbers) or any(not origins for _, origins in inputs)
        masks: frozenset[Origin] = frozenset()
        only_minus_inf = all(each == "-inf" for each, _ in inputs)
        if value != "-inf" and only_minus_inf and _takes_as_masks(name_of(func), inherited):
            inherited, masks = frozenset(), inherited
        if inherited and not constant:
            return inherited
        site, order = self._sites.site(func), next(self._order)
        doubt = (
            Doubt.OFTEN if inherited or (value == "-inf" and not site.backward) else Doubt.SELDOM
        )
        is_root = name_of(func) == "pow" and isinstance(args[1], int | float) and args[1] < 1
        at_pole = is_root or name_of(func) in _HAVE_POLES
        facts = value, dtype, doubt, constant, masks, order, at_pole
        return inherited | {
            Origin(site, None, None, *facts, self._eps_of(args) if at_pole else None)
        }

    def _lookup(self, tensor: torch.Tensor, value: str) -> frozenset[Origin]:
        """Of a tensor that is not finite. Empty for a constant, such as ``torch.tensor(nan)``."""
        storage = _private.storage_of(tensor)
        known = self._known.get(storage, [])
        # Operators write to a weight when FSDP gathers it, which does not make them its origin.
        if storage in self._origins and not (known and known[0][1].held_by == "weight"):
            return self._origins[storage]
        if known:  # several may share one block of memory
            origin = next((each for whole, each in known if worst_value(whole)), known[0][1])
        elif isinstance(tensor, torch.nn.Parameter):
            origin = Origin(Site(), "weight")
        elif self._converted is not None:
            origin = self._converted
        else:
            return frozenset()
        doubt = Doubt.OFTEN if value == "-inf" else Doubt.SELDOM
        return frozenset([Origin(origin.site, origin.held_by, origin.name, value, None, doubt)])

    def _add(self, tensor: torch.Tensor, origins: frozenset[Origin]) -> None:
        if (storage := _private.storage_of(tensor)) is None:
            return
        if _private.values_of(tensor).nbytes < storage.nbytes():  # type: ignore[union-attr]
            origins |= self._origins.get(storage, frozenset())
        self._origins[storage] = origins

    def _heal(self, value: Any, written: Sequence[torch.Tensor]) -> Any:
        if isinstance(value, list | tuple):
            return [self._heal(each, written) for each in value]
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        origins = self._lookup(value, worst) if (worst := worst_value(value)) else None
        if not origins or not origins <= self._healed:
            return value
        in_place = any(value is each for each in written)
        return value.nan_to_num_(**_HEALED) if in_place else value.nan_to_num(**_HEALED)


def _is_attention(operator: str) -> bool:
    return "attention" in operator or "attn" in operator


def _takes_as_masks(operator: str, origins: Iterable[Origin]) -> bool:
    """Whether a -inf from these origins is meant here, so that a NaN is this operator's doing."""
    if "softmax" in operator or _is_attention(operator):
        return all(origin.is_constant or origin.held_by for origin in origins)
    return operator in ("mul", "sub") and all(origin.is_constant for origin in origins)
