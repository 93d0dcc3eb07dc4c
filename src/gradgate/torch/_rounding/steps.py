"""One step of an optimizer, some of whose parameters are stepped in float32."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from gradgate._kernels.mixed import grouped
from gradgate.torch._private import call_first_after_step, step_without_hooks
from gradgate.torch._rounding.pieces import COMPENSATION, Part, WidePiece, in_pieces, write_all

_BY_TENSOR = {"Muon", "Adafactor", "Lamb"}
_BY_ELEMENT = {"SGD", "ASGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"}
_BY_ELEMENT |= {"Adagrad", "Adadelta", "SparseAdam"}
_MENDS = re.compile("kahan|compensat|master|stochastic|error_correct|error_bits")
"""In the name of an option or a state, by which an optimizer keeps what is rounded away."""
_SECOND_MOMENT = re.compile("sq|var|sum")


class Reach(Enum):
    """What an optimizer must see at once."""

    ELEMENT = auto()
    TENSOR = auto()
    WHOLE = auto()
    """It may have statistics or counters over all parameters, as Prodigy has."""


def reach_of(optimizer: Any) -> Reach:
    """A subclass that has a ``step`` of its own is unknown."""
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith(("torch.optim.", "gradgate.")):
            if kind.__name__ in _BY_ELEMENT | _BY_TENSOR:
                return Reach.TENSOR if kind.__name__ in _BY_TENSOR else Reach.ELEMENT
        elif "step" in vars(kind) and not _is_inherited(kind):
            break
    return Reach.WHOLE


def _is_inherited(kind: type) -> bool:
    """PyTorch gives a class a ``step`` with hooks, around the one that it has inherited."""
    return str(getattr(vars(kind)["step"], "__module__", "")).startswith(
        ("torch.optim", "gradgate")
    )


def mends_itself(optimizer: Any, group: dict[str, Any], parameter: Tensor) -> bool:
    settings = [*group.items(), *getattr(optimizer, "__dict__", {}).items()]
    entry = getattr(optimizer, "state", {}).get(parameter)
    keys = [key for key, value in settings if value is True]
    keys += [k for k, v in entry.items() if v is not None] if isinstance(entry, dict) else []
    return bool(_MENDS.search(str(keys)))


class WideStep:
    """``wide`` are stepped in float32, and of ``watched`` it is measured what rounding would take.

    ``run`` steps a copy of the optimizer that holds only stand-ins. Without it, the optimizer's own
    ``step`` does, which leaves out its hooks.
    """

    def __init__(
        self,
        optimizer: Any,
        wide: Sequence[Part],
        watched: Sequence[Part] | None,
        run: Callable[[Any], object] | None = None,
    ) -> None:
        self._optimizer, self.wide, self._watched = optimizer, wide, watched or ()
        self.looks = watched is not None
        self._run, self._reach = run or step_without_hooks, reach_of(optimizer)
        self.stepped: list[Tensor] = []
        self.half_stepped: list[Tensor] = []
        self.has_begun = False
        """Whether the other parameters are done, and the step has come to these."""
        self.measured: list[tuple[list[Tensor], int, Tensor]] = []
        """Some parameters; 0 for their weights and 1 for their state; and two rows, with the change
        that each was meant to have and the change that is stored."""
        self._unfinished: dict[Tensor, dict[str, Any]] = {}

    @torch.no_grad()
    def measure(self) -> None:
        """Step samples, or else whole tensors, and keep nothing of that step."""
        is_flat = self._reach is Reach.ELEMENT
        watched = [p._replace(is_sample=is_flat and p.touched is None) for p in self._watched]
        for parts in in_pieces(watched, is_flat):
            piece = self._stepped(parts)
            keys = {key for entry in piece.entries for key in entry if _SECOND_MOMENT.search(key)}
            for key in (None, *sorted(keys)):
                is_kept = [key is None and COMPENSATION in entry for entry in piece.entries]
                places = [
                    i for i, e in enumerate(piece.entries) if key in (None, *e) and not is_kept[i]
                ]
                found = [(parts[i].parameter, c) for i in places if (c := piece.changes(i, key))]
                if found:
                    old, new = (
                        torch.cat(each) for each in zip(*(c for _, c in found), strict=True)
                    )
                    changes = new - old, new.to(old.dtype).float() - old
                    self._note([(p, len(c[0])) for p, c in found], int(key is not None), *changes)

    @torch.no_grad()
    def step_pieces(self) -> None:
        self.has_begun = True
        for parts in in_pieces(self.wide, self._reach is Reach.ELEMENT):
            self._write_back(self._stepped(parts))

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """For another library's optimizer. Its hooks and its scheduler see one step, of all."""
        optimizer, depth, inside = self._optimizer, [0], ExitStack()
        work = self._whole if self._reach is Reach.WHOLE else self._in_pieces

        def before(_: Any, args: Any, kwargs: Any) -> Any:
            depth[0] += 1  # a subclass may call a step that has the hooks too
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            if depth[0] > 1 or closure is None:
                return None if depth[0] > 1 else inside.enter_context(work())
            with torch.enable_grad():
                loss = closure()  # in which Lightning's hooks look at the gradients
            inside.enter_context(work())
            return args[:1], {**kwargs, "closure": lambda: loss}

        def after(*_: Any) -> None:
            depth[0] -= 1
            if not depth[0]:
                inside.close()

        with (
            optimizer.register_step_pre_hook(before),
            call_first_after_step(optimizer, after),
            inside,
        ):
            yield

    @contextmanager
    def _in_pieces(self) -> Iterator[None]:
        self.measure()
        with without_gradients([part.parameter for part in self.wide]):
            yield
        self.step_pieces()

    @contextmanager
    def _whole(self) -> Iterator[None]:
        """What such an optimizer intends is unknown, so the elements that move are counted."""
        with torch.no_grad():
            samples = [part.sample(part.of(part.parameter)).clone() for part in self._watched]
            busy = [p.sample(p.of(p.parameter.grad.to_dense())) != 0 for p in self._watched]  # type: ignore[union-attr]
            state = self._optimizer.state
            pieces = [WidePiece(parts, state, flat=False) for parts in in_pieces(self.wide, False)]
        with _standing_in(self._optimizer, pieces):
            yield
        self.has_begun = True
        self.half_stepped = [part.parameter for part in self.wide]  # its counters have moved
        with torch.no_grad():
            for piece in pieces:
                self._write_back(piece)
            self.half_stepped = []
            for places in grouped(range(len(samples)), lambda i: samples[i].device).values():
                parts = [self._watched[i] for i in places]
                now = torch.cat([part.sample(part.of(part.parameter)) for part in parts])
                is_busy = torch.cat([busy[i] for i in places])
                has_moved = is_busy & (now != torch.cat([samples[i] for i in places]))
                sizes = [(self._watched[i].parameter, len(samples[i])) for i in places]
                self._note(sizes, 1, is_busy.float(), has_moved.float())

    def _note(self, sizes: Sequence[tuple[Tensor, int]], kind: int, *changes: Tensor) -> None:
        parts = [part for each in changes for part in each.split([size for _, size in sizes])]
        sums = torch.stack(torch._foreach_norm(parts, 1)).view(2, -1)
        self.measured.append(([parameter for parameter, _ in sizes], kind, sums))

    def _stepped(self, parts: Sequence[Part]) -> WidePiece:
        piece = WidePiece(parts, self._optimizer.state, self._reach is Reach.ELEMENT)
        double = object.__new__(type(self._optimizer))
        vars(double).update(vars(self._optimizer))
        double.param_groups, double.state = piece.groups(), defaultdict(dict, piece.state())
        self._run(double)
        piece.take_state(double.state)
        return piece

    def _write_back(self, piece: WidePiece) -> None:
        writes, state = piece.prepare(self._unfinished), self._optimizer.state
        others = [p for p in self.half_stepped if all(p is not q.parameter for q in piece.parts)]
        self.half_stepped = [*others, *(part.parameter for part in piece.parts)]
        write_all(writes)
        for part in piece.parts:
            if part.is_last:
                self.stepped.append(part.parameter)
                if entry := self._unfinished.pop(part.parameter):
                    state[part.parameter].update(entry)
        torch.autograd.graph.increment_version([part.parameter for part in piece.parts])
        self.half_stepped = others + [part.parameter for part in piece.parts if not part.is_last]


@contextmanager
def _standing_in(optimizer: Any, pieces: Sequence[WidePiece]) -> Iterator[None]:
    """Changing a parameter's own dtype would cut it off from DDP's hooks."""
    pairs = [pair for piece in pieces for pair in zip(piece.parts, piece.stand_ins, strict=True)]
    stand_ins = {part.parameter: stand_in for part, stand_in in pairs}
    lists = [(group["params"], list(group["params"])) for group in optimizer.param_groups]
    state = optimizer.state
    before = dict(state)
    try:
        for parameter, stand_in in stand_ins.items():
            vars(stand_in).update(vars(parameter))
            state.pop(parameter, None)
        for piece in pieces:
            state.update(piece.state())
        for listed, parameters in lists:
            listed[:] = [stand_ins.get(parameter, parameter) for parameter in parameters]
        yield
        for piece in pieces:
            piece.take_state(state)
    finally:
        for listed, parameters in lists:
            listed[:] = parameters
        for stand_in in stand_ins.values():
            state.pop(stand_in, None)
        ordered = {**before, **state}
        state.clear()
        state.update(ordered)


@contextmanager
def without_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """An optimizer passes over a parameter that has no gradient."""
    hidden = [(parameter, parameter.grad) for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, grad in hidden:
            parameter.grad = grad
