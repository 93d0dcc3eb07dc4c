"""What became of one set of gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_WITHOUT_A_GATE = {"loss": None, "weight": None, "loss_scale": None, "nonfinite_batches": ()}


class _Field(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, report: Report, owner: type | None = None) -> T:
        if report is None:
            return self
        value: Any = report._fields()[self._name]
        return MappingProxyType(value) if isinstance(value, dict) else value  # type: ignore[return-value]

    def __set__(self, report: Report, value: T) -> None:
        raise AttributeError(f"A Report is read-only. Use as_dict() for a copy of {self._name!r}.")


class Report:
    """A read-only snapshot of one decision.

    Fields are plain Python values. The first one read fetches them all from the device, in one
    wait; no read starts a collective.
    """

    __slots__ = ("_fetch", "_values")

    step = _Field[int]()
    """The number of decisions made before this one."""
    norm = _Field[float]()
    """The joint 2-norm of the true (unscaled, averaged) gradients, before the rules."""
    norm_after = _Field[float]()
    """The same after the rules. On a skip it equals ``norm``."""
    clipped = _Field[bool]()
    skipped = _Field[bool]()
    reason = _Field[str | None]()
    """Why the update was skipped: ``"nonfinite"``, ``"spike"`` or ``"empty"``. More may come."""
    tensor_norms = _Field[Mapping[str, float]]()
    """The 2-norm, before the rules, of each parameter that has a gradient."""
    nonfinite = _Field[tuple[str, ...]]()
    """The tensors that hold NaN or inf."""
    loss = _Field[float | None]()
    """From a gate: the window's weighted mean loss, over all ranks."""
    weight = _Field[float | None]()
    """From a gate: the window's total weight, over all ranks."""
    loss_scale = _Field[float | None]()
    """From a gate with a scaler: the scale under which the window ran."""
    nonfinite_batches = _Field[tuple[int, ...]]()
    """From a gate: the positions in this rank's window whose loss was not finite."""

    def __init__(self, fetch: Callable[[], dict[str, Any]]) -> None:
        """Reports are made by the library; ``fetch`` is no part of the public interface."""
        self._fetch: Callable[[], dict[str, Any]] | None = fetch
        self._values: dict[str, Any] = {}

    def _fields(self) -> dict[str, Any]:
        if (fetch := self._fetch) is not None:
            self._values, self._fetch = {**_WITHOUT_A_GATE, **fetch()}, None
        return self._values

    def as_dict(self) -> dict[str, Any]:
        """All fields, in a new dict of numbers, strings, lists and dicts."""
        values = self._fields()
        names = [name for name, field in vars(Report).items() if isinstance(field, _Field)]
        return {name: _copy(values[name]) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (self._fields().copy,)

    def __repr__(self) -> str:
        shown = [f"step={self.step}", f"norm={self.norm:.6g}", f"norm_after={self.norm_after:.6g}"]
        shown.append(f"clipped={self.clipped}, skipped={self.skipped}")
        if self.skipped:
            shown.append(f"reason={self.reason!r}")
        if self.loss is not None:
            shown.append(f"loss={self.loss:.6g}")
        return f"Report({', '.join(shown)})"


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value
