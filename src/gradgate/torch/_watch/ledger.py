"""Which backward passes are in each ``.grad``.

There are too many ways to clear or change a gradient to hook them all. So the ledger compares a
sample of each gradient with the last one, before and after everything that the watcher sees.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from gradgate._kernels.mixed import grouped
from gradgate.torch._gradients.sampling import spread_view
from gradgate.torch._watch import private
from gradgate.torch._watch.events import Backward, Slot, Step

LONGEST_WINDOW = 256
"""The passes that a slot remembers, so that memory stays flat where nothing is ever cleared."""
_ELEMENTS = 32


class Ledger:
    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}
        self._deferred: list[Backward] = []
        """The passes since the last step that FSDP may be holding back."""

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def slots_of(self, parameters: Iterable[torch.Tensor]) -> dict[Slot, torch.Tensor]:
        found = {}
        for parameter in parameters:
            slot = self._slots.get(id(parameter))
            if slot is None or slot.parameter() is not parameter:
                slot = self._slots[id(parameter)] = Slot(parameter)
            found[slot] = parameter
        return found

    def forget(self, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            if (slot := self._slots.pop(id(tensor), None)) is not None:
                slot.parameter = lambda: None

    def close(self) -> None:
        self.forget([slot.parameter() for slot in self])

    def waiting(self) -> set[Backward]:
        """The passes that nothing has used or read yet."""
        found = {each for slot in self for each in slot.passes}
        return {each for each in found if not (each.used_by or each.read)}

    def catch_up(self) -> None:
        """Work out what the program has done to the gradients since the last look."""
        for slot, stamp, sample in self._look():
            if slot.sample or slot.passes or sample:
                _follow(slot, stamp, sample)
            elif stamp is None:
                slot.edited = False
            slot.stamp, slot.sample = stamp, sample

    def accept(self) -> set[Slot]:
        """Take the gradients as a known call has left them. Returns the slots that it changed."""
        changed = set()
        for slot, stamp, sample in self._look():
            if sample != slot.sample:
                changed.add(slot)
            if stamp is None or (slot.sample and not sample):
                _drop(slot)
            slot.stamp, slot.sample = stamp, sample
        return changed

    def add(self, backward: Backward, leaves: Sequence[Slot]) -> None:
        """A pass has run. Under FSDP its gradients land in other tensors than its leaves."""
        stamps = [slot.stamp for slot in leaves]
        reached = self.accept()
        reached.update(s for s, stamp in zip(leaves, stamps, strict=True) if s.stamp != stamp)
        arrived = [*self._deferred[1 - LONGEST_WINDOW :], backward]
        if reached.difference(leaves) and all(slot.stamp is None for slot in leaves):
            self._deferred = []
            for each in arrived:
                each.opaque, each.unsynced = True, each is not backward
        else:
            self._deferred, arrived = arrived, [backward]
        for slot in reached:
            if slot.stamp is not None:
                slot.passes = [*slot.passes, *arrived][-LONGEST_WINDOW:]
                slot.scale = backward.scale
                slot.reweighted = slot.edited
                slot.received += 1

    def spend(self, step: Step, passes: int) -> None:
        """Note that a step has used its slots. ``passes`` counts all passes so far."""
        self._deferred = []
        for backward in step.window:
            backward.used_by[id(step.optimizer)] = passes
        for slot in step.slots:
            slot.was_clipped = bool(slot.clips) if step.norms.get(slot) else None
            slot.stepped_at = step.where if slot in step.norms else slot.stepped_at
            slot.cleared, slot.clips, slot.edited = [], [], False
            slot.stepped_after, slot.edited_after_clip = passes, False

    def _look(self) -> list[tuple[Slot, tuple[int, int] | None, bytes]]:
        """Each living slot with its gradient's stamp and sample."""
        slots: list[Slot] = []
        stamps, grads = [], {}
        for key, slot in list(self._slots.items()):
            if (parameter := slot.parameter()) is None:
                del self._slots[key]
                continue
            grad = parameter.grad if parameter.is_leaf else None
            if grad is not None:
                grads[len(slots)] = grad.coalesce().values() if grad.is_sparse else grad
            slots.append(slot)
            stamps.append(None if grad is None else (id(grad), private.version(grad)))
        samples = _fetch({i: _view(grad, _ELEMENTS) for i, grad in grads.items()})
        # An embedding's gradient is zero in most rows, so a sample of zeros proves nothing.
        blank = [i for i, sample in samples.items() if not sample and grads[i].numel() > _ELEMENTS]
        samples |= _fetch({i: _extremes(grads[i]) for i in blank})
        return [(slot, stamps[i], samples.get(i, b"")) for i, slot in enumerate(slots)]


def _view(grad: torch.Tensor, elements: int) -> torch.Tensor | None:
    view = spread_view(grad, elements)
    return view.abs() if view is not None and view.is_complex() else view


def _extremes(grad: torch.Tensor) -> torch.Tensor | None:
    view = _view(grad, grad.numel())
    return None if view is None else torch.stack(view.aminmax())


def _fetch(parts: dict[int, torch.Tensor | None]) -> dict[int, bytes]:
    """Each part in float64, or nothing if it is all zero, in one wait for each device."""
    views, samples = {i: part for i, part in parts.items() if part is not None}, {}
    for members in grouped(views, lambda i: (views[i].device, views[i].dtype)).values():
        values, start = torch.cat([views[i] for i in members]).cpu().double().numpy(), 0
        for i in members:
            part = values[start : (start := start + views[i].numel())]
            samples[i] = part.tobytes() if np.count_nonzero(part) else b""
    return samples


def _follow(slot: Slot, stamp: tuple[int, int] | None, sample: bytes) -> None:
    if not sample and (slot.sample or stamp != slot.stamp):
        unused = slot.fresh
        _drop(slot)
        slot.cleared = [*slot.cleared, *unused][-LONGEST_WINDOW:]
    elif not sample:
        _drop(slot)  # the sample was zero all along, so nothing can be said
    elif (stamp, sample) != (slot.stamp, slot.sample):
        # A gradient that is rescaled or clamped before its step still holds its passes. One that
        # is decayed after its step, or overwritten, keeps the old ones on purpose or not at all.
        in_place = stamp is not None and slot.stamp is not None and stamp[0] == slot.stamp[0]
        if not (slot.fresh and in_place and _derived(slot.sample, sample)):
            slot.passes = slot.fresh
        slot.edited, slot.edited_after_clip, slot.scale = True, bool(slot.clips), 1.0


def _drop(slot: Slot) -> None:
    slot.passes, slot.clips, slot.scale, slot.edited = [], [], 1.0, False


def _derived(first: bytes, second: bytes) -> bool:
    """Whether the second sample is a multiple of the first, or lies between it and zero."""
    if len(first) != len(second):
        return False
    a, b = np.frombuffer(first), np.frombuffer(second)
    with np.errstate(all="ignore"):
        shrunk = np.all((a * b >= 0) & (abs(b) <= abs(a)))
        return bool(shrunk or np.allclose(a / abs(a).max(), b / abs(b).max(), rtol=0.02, atol=1e-4))
