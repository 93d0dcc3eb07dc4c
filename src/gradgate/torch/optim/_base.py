"""All of an optimizer but its options and its formula."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgate._core import checks
from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.chain import Clip
from gradgate._core.engine import RuleEngine
from gradgate._core.errors import listing
from gradgate._core.names import Names
from gradgate.torch._gradients.collect import grads_of, named_parameters
from gradgate.torch._handover import TakesFactors
from gradgate.torch.optim import _factors, _state
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._plan import Part, moved, plan

Group: TypeAlias = dict[str, Any]

# The rules' state travels in the first parameter group, which every tool for checkpoints keeps.
# The live group holds None there, as a flattened checkpoint restores only the keys that it finds.
_KEY, _FORMAT, _VERSION = "gradgate", "gradgate.torch.optim", 1


class _Layout(NamedTuple):
    """The distinct parameters of all groups."""

    listed: list[list[Tensor]]
    names: Names
    parameters: list[Tensor]
    members: list[range]
    """For each group, the places of its parameters."""


class Optimizer(TakesFactors):
    """A subclass gives ``_formula`` and ``_check``, and may give ``_trust``."""

    _takes_sparse: ClassVar[bool] = False
    _needs: ClassVar[str]
    """An option by which the groups of a saved state show that they are of the right kind."""
    _layout: _Layout | None = None
    # A GradScaler then leaves `grad_scale` and `found_inf` here, and does not unscale or skip.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, defaults: Group, clip: Clip) -> None:
        self._engine = RuleEngine(clip)
        self._check(defaults)
        super().__init__(params, defaults)
        self.param_groups[0][_KEY] = None

    def _formula(self, group: Group) -> Formula:
        raise NotImplementedError

    def _trust(
        self, parameters: Sequence[Tensor], parts: Sequence[tuple[Group, Part, Array]]
    ) -> list[Array | None]:
        """For each part, given with its factors: what multiplies the learning rate, if anything."""
        return [None] * len(parts)

    def _check(self, group: Group) -> None:
        """Refuse bad options. A subclass adds the checks of its own."""
        if isinstance(lr := group["lr"], Tensor) and lr.numel() != 1:
            raise ValueError(f"lr has shape {tuple(lr.shape)}. A tensor must have one element.")
        if not isinstance(lr, Tensor) or lr.is_cpu:
            at_least_zero("lr", lr)
        at_least_zero("weight_decay", group["weight_decay"])
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True is not supported, since this step is hidden from autograd. "
                "Use PyTorch's optimizer, after a gradgate.torch.Clipper."
            )

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if "clip" in param_group:
                raise ValueError(
                    "A parameter group has its own 'clip', but the rules see all groups together. "
                    "Give clip= to the optimizer, and choose parameters by a rule's only=."
                )
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Measure the gradients, run the rules, and update the weights unless the rules skip.

        Returns what ``closure`` does, which is called first.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            layout = self._current_layout()
            formulas = [self._formula(group) for group in self.param_groups]
            verdict = self._decide(layout)
            self.report = verdict.report
            if verdict.skip is not True:
                self._update(layout, formulas, verdict)
        return loss

    def _decide(self, layout: _Layout) -> _factors.Verdict:
        names, parameters = layout.names, layout.parameters
        grads = grads_of(parameters)
        check = partial(self._check_layouts, names)
        if self._handover is not None:
            check(grads)
            return _factors.handed(self._handover, parameters, grads)
        scaling = _factors.Scaling(vars(self).get("grad_scale"), vars(self).get("found_inf"))
        return _factors.decided(self._engine, names, parameters, grads, scaling, check)

    def _update(
        self, layout: _Layout, formulas: Sequence[Formula], verdict: _factors.Verdict
    ) -> None:
        parts = []
        written: list[Tensor] = []
        for group, formula, members in zip(
            self.param_groups, formulas, layout.members, strict=True
        ):
            indices, parameters, grads = _present(members, layout.parameters, verdict.grads)
            if not indices:
                continue
            rows = _state.rows_of(parameters, grads, self.state, formula, group["kahan"])
            factors = -verdict.factors if group.get("maximize") else verdict.factors
            for part in plan(formula, rows, indices, layout.names.first):
                parts.append((group, part, part.share(factors)))
            written += parameters

        # Any error has come by now, before the first write. Autograd must learn of the writes, or
        # it would differentiate through stale values.
        torch.autograd.graph.increment_version(written)
        trusts = self._trust(layout.parameters, parts)
        for (group, part, factors), trust in zip(parts, trusts, strict=True):
            backend = part.steps.backend
            rate = _rate(group["lr"], backend)
            skip = None if verdict.skip is False else moved(verdict.skip, backend) != 0
            part.steps.step(factors, rate if trust is None else rate * trust, skip)

    def _check_layouts(self, names: Names, grads: Sequence[Tensor | None]) -> None:
        if self._takes_sparse:
            return
        strided = torch.strided
        if sparse := [i for i, g in enumerate(grads) if g is not None and g.layout is not strided]:
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse gradients, which "
                f"{listing([names.first[i] for i in sparse])} have. Make the embedding with "
                "sparse=False, or step it with SGD or torch.optim.SparseAdam."
            )

    def _current_layout(self) -> _Layout:
        listed = [group["params"] for group in self.param_groups]
        if self._layout is None or not _same(listed, self._layout.listed):
            names, parameters = named_parameters(list(self._listed()))
            ends = [0]
            seen: set[int] = set()
            for own in listed:
                seen.update(map(id, own))
                ends.append(len(seen))
            members = list(map(range, ends, ends[1:]))
            self._layout = _Layout([list(own) for own in listed], names, parameters, members)
        return self._layout

    def _listed(self) -> Iterator[Tensor | tuple[str, Tensor]]:
        for group in self.param_groups:
            names, parameters = group.get("param_names", ()), group["params"]
            named = len(names) == len(parameters)  # not so, once a wrapper has swapped them
            yield from zip(names, parameters, strict=True) if named else parameters

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, with the state of the rules under ``"gradgate"`` in the first group."""
        self.param_groups[0][_KEY] = {
            "format": _FORMAT,
            "version": _VERSION,
            **self._engine.state(),
        }
        try:
            return super().state_dict()
        finally:
            self.param_groups[0][_KEY] = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engine": self._engine}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The last step of ``load_state_dict``, and of unpickling or copying."""
        if "_engine" not in state:
            self._adopt(state)
        self._layout = None
        super().__setstate__(state)
        self.param_groups[0][_KEY] = None

    def _adopt(self, loaded: Mapping[str, Any]) -> None:
        """Complete what has been loaded and take the rules' state, or raise and change nothing."""
        foreign = ValueError(
            f"This is not the state dict of gradgate's {type(self).__name__}, or of its kind in "
            "torch.optim. Load it into the kind of optimizer that saved it."
        )
        for group, ours in zip(loaded["param_groups"], self.param_groups, strict=True):
            if self._needs not in group or "step" in group:
                raise foreign
            group.update({key: ours[key] for key in self.defaults if key not in group})
            self._check(group)
            moments = set(self._formula(group).moments[:2])  # AMSGrad's third may be yet to come
            for parameter in group["params"]:
                if parameter in loaded["state"]:
                    own = loaded["state"][parameter] = _state.adopted(loaded["state"][parameter])
                    if 0 < len(moments.intersection(own)) < len(moments):
                        raise foreign
        if (saved := loaded["param_groups"][0].pop(_KEY, None)) is not None:
            checks.stored(saved, _FORMAT, _VERSION, "step", "rules", "names")
            self._engine.load(saved)


def at_least_zero(name: str, value: Any) -> None:
    if (number := checks.number(name, plain(value))) < 0:
        raise ValueError(f"{name} must be 0 or more, not {number}.")


def plain(value: Any) -> Any:
    """An option as a Python value. Any of them may be a tensor."""
    return value.item() if isinstance(value, Tensor) else value


def _present(
    members: range, parameters: Sequence[Tensor], grads: Sequence[Any]
) -> tuple[Sequence[int], Sequence[Tensor], Sequence[Tensor]]:
    """The places, parameters and gradients of those members that have a gradient."""
    run = slice(members.start, members.stop)
    if all(map(operator.is_not, grads[run], repeat(None))):
        return members, parameters[run], grads[run]
    indices = [i for i in members if grads[i] is not None]
    return indices, [parameters[i] for i in indices], [grads[i] for i in indices]


def _rate(lr: float | Tensor, backend: ArrayBackend) -> Array:
    if isinstance(lr, Tensor) and not lr.is_cpu:
        return moved(lr.reshape(()), backend)
    return backend.full((), float(lr))


def _same(first: Sequence[Sequence[Tensor]], second: Sequence[Sequence[Tensor]]) -> bool:
    return list(map(len, first)) == list(map(len, second)) and all(
        all(map(operator.is_, *pair)) for pair in zip(first, second, strict=True)
    )
