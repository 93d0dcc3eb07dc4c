"""What became of one set of gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from gradgate._core import checks
from gradgate._core.explanation import Explanation
from gradgate._core.record import Record

T = TypeVar("T")

_FORMAT, _VERSION = "gradgate.Report", 3
"""Of a pickle. Version 1 had no header, and gave the constructor the ``copy`` of a dict. Version 2
lacks the fields from ``metrics`` on."""
_PICKLED = (
    *("step", "norm", "norm_after", "clipped", "skipped", "reason", "tensor_norms", "nonfinite"),
    *("loss", "weight", "loss_scale", "nonfinite_batches", "dropped", "losses"),
    *("explanation", "update_ratios", "batch_norms", "noise_scale", "metrics"),
    *("peaks", "weight_norms", "recovered"),
)


class _Field(Generic[T]):
    """A read-only view of the record's field of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, report: Report, owner: type | None = None) -> T:
        if report is None:
            return self
        value: Any = getattr(report._record(), self._name)
        return MappingProxyType(value) if isinstance(value, dict) else value  # type: ignore[return-value]

    def __set__(self, report: Report, value: T) -> None:
        raise AttributeError(f"A Report is read-only. Use as_dict() for a copy of {self._name!r}.")


class Report:
    """A read-only account of one update or skip. The library makes these.

    Fields are plain Python values. The first one read fetches them all from the device, in one
    wait; no read starts a collective.

    Attributes:
        step: How many reports came before this one, skips included.
        norm: The joint 2-norm of the true (unscaled, averaged) gradients, before the rules.
        norm_after: The joint norm after the rules. On a skip it equals ``norm``.
        clipped: Whether a rule changed a gradient.
        skipped: Whether the update must not happen.
        reason: Why the update was skipped: ``"nonfinite"``, ``"spike"``, ``"empty"`` (a window of
            no weight), ``"failed"`` (a backward pass raised on some rank) or ``"diverged"`` (the
            run has gone back to earlier weights). More may come. It is None if there was no skip.
        tensor_norms: The 2-norm, before the rules, of each parameter that has a gradient.
        nonfinite: The tensors that hold NaN or inf.
        loss: From a gate: the window's weighted mean loss over all ranks. It is NaN if all batches
            were dropped or are means of nothing, and None if all were given the weight 0.
        weight: From a gate: the window's total weight, over all ranks.
        loss_scale: From a gate with a scaler: the scale under which the window ran.
        nonfinite_batches: From a gate: the positions in this rank's window whose loss was not
            finite.
        dropped: Under ``on_nonfinite="drop"``: the positions that were left out of this rank's
            window.
        losses: With several losses: the mean of each that had any weight. ``loss`` is their sum.
        metrics: From a gate: each metric's mean over the kept batches of all ranks that have it, by
            the first loss's weights. It is empty if there are none.
        explanation: With ``explain=True``: why this step was skipped or dropped a batch, if that
            was examined. A recovery has one too, as does a skip that ends a run with bad weights.
        update_ratios: With ``health=``: the norm of each stored weight's change, over that of the
            weight.
        batch_norms: With ``health=``: the norm of each micro-batch's own mean gradient, on this
            rank.
        noise_scale: With ``health=``: the smoothed gradient noise scale, in units of ``weight``.
        peaks: With ``health=``: the largest magnitude in each module's output, and under
            ``name:logits`` in its attention's logits, for this rank's first micro-batch.
        weight_norms: With ``health=``: the norm of each trained tensor, after the step.
        recovered: With ``recover=``, if the run has gone back: the step that began with the weights
            that it now has again.

    Examples:
        >>> import numpy as np
        >>> from gradgate.numpy import Clipper
        >>> report = Clipper(1.0)({"w": np.array([3.0, 4.0])})
        >>> report.norm, report.norm_after, report.clipped, report.tensor_norms["w"]
        (5.0, 1.0, True, 5.0)
    """

    __slots__ = ("_fetch", "_fetched")

    step = _Field[int]()
    norm = _Field[float]()
    norm_after = _Field[float]()
    clipped = _Field[bool]()
    skipped = _Field[bool]()
    reason = _Field[str | None]()
    tensor_norms = _Field[Mapping[str, float]]()
    nonfinite = _Field[tuple[str, ...]]()
    loss = _Field[float | None]()
    weight = _Field[float | None]()
    loss_scale = _Field[float | None]()
    nonfinite_batches = _Field[tuple[int, ...]]()
    dropped = _Field[tuple[int, ...]]()
    losses = _Field[Mapping[str, float] | None]()
    metrics = _Field[Mapping[str, float]]()
    explanation = _Field[Explanation | None]()
    update_ratios = _Field[Mapping[str, float] | None]()
    batch_norms = _Field[tuple[float, ...] | None]()
    noise_scale = _Field[float | None]()
    peaks = _Field[Mapping[str, float] | None]()
    weight_norms = _Field[Mapping[str, float] | None]()
    recovered = _Field[int | None]()

    def __init__(self, fetch: Callable[[], Record | dict[str, Any]]) -> None:
        """Reports are made by the library; ``fetch`` is no part of the public interface."""
        self._fetch: Callable[[], Record | dict[str, Any]] | None = fetch

    def _record(self) -> Record:
        if (fetch := self._fetch) is not None:
            fetched = fetch()
            self._fetched = fetched if isinstance(fetched, Record) else Record(**fetched)
            self._fetch = None
        return self._fetched

    def as_dict(self) -> dict[str, Any]:
        """All fields, as for ``json.dumps``.

        Returns:
            A new dict of numbers, strings, lists and dicts.

        Examples:
            >>> import numpy as np
            >>> from gradgate.numpy import Clipper
            >>> Clipper(1.0)(np.array([3.0, 4.0])).as_dict()["norm"]
            5.0
        """
        return {name: _copy(value) for name, value in vars(self._record()).items()}

    def __reduce__(self) -> tuple[Any, ...]:
        record = self._record()
        fields = {name: getattr(record, name) for name in _PICKLED}
        return Report, (dict,), {"format": _FORMAT, "version": _VERSION, "fields": fields}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        checks.stored(state, _FORMAT, _VERSION, "fields")
        self._fetched, self._fetch = Record(**state["fields"]), None

    def __repr__(self) -> str:
        shown = [f"step={self.step}", f"norm={self.norm:.6g}", f"norm_after={self.norm_after:.6g}"]
        shown.append(f"clipped={self.clipped}, skipped={self.skipped}")
        if self.skipped:
            shown.append(f"reason={self.reason!r}")
        if self.dropped:
            shown.append(f"dropped={self.dropped}")
        if self.loss is not None:
            shown.append(f"loss={self.loss:.6g}")
        return f"Report({', '.join(shown)})"


def _copy(value: Any) -> Any:
    if isinstance(value, Explanation):
        return value.as_dict()
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def report_of(record: Record) -> Report:
    """The report of a record that needs no fetching."""
    report = Report(lambda: record)
    report._record()
    return report
