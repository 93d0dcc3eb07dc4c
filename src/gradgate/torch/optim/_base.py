"""The interface of ``torch.optim.Optimizer``, on an ``Updater`` and with the rules' state."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgate._core import checks, schema
from gradgate._core.engine import RuleEngine
from gradgate._core.errors import TooManySkipsError, listing
from gradgate._core.names import Names
from gradgate._core.signals import DeferredSignals
from gradgate._rules.clip import Clip, as_rules
from gradgate.torch._gate.rates import check_rates
from gradgate.torch._gate.stepper import FactorTaker, take_update, takes_update, torn
from gradgate.torch._gate.sums import Sums
from gradgate.torch._gate.update import Update
from gradgate.torch._gate.updater import Updater
from gradgate.torch._gradients.collect import grads_of
from gradgate.torch._rounding import rounder
from gradgate.torch._rounding.rounder import Rounder, checked_rounding
from gradgate.torch.optim import _graphs, _jobs, _state
from gradgate.torch.optim._factors import factors_by_id
from gradgate.torch.optim._formulas import Formula
from gradgate.torch.optim._layout import Layout
from gradgate.torch.optim._options import Group, check_common
from gradgate.torch.optim._skips import SkipWatch
from gradgate.torch.optim._sums import OptimizerSums

# The rules' state travels in the first parameter group, which every tool for checkpoints keeps.
# The live group holds None there, as a flattened checkpoint restores only the keys that it finds.
_KEY, _FORMAT, _VERSION = "gradgate", "gradgate.torch.optim", 1


class _KernelStepper(NamedTuple):
    """How an ``Updater`` steps this optimizer's own kernels."""

    apply: Callable[[Update], None]
    engine: RuleEngine

    def takes_factors(self) -> bool:
        # After a rule that writes, .grad would be left with the work of only some of the rules.
        return not any(rule._writes for rule in self.engine.rules)

    def step(self, update: Update) -> None:
        if update.skip is not True:
            with torch.no_grad():
                self.apply(update)


class Optimizer(FactorTaker):
    """A subclass gives ``_formula`` and ``_check``, and may give ``_adapts``."""

    _takes_sparse: ClassVar[bool] = False
    _needs: ClassVar[str]
    """An option by which the groups of a saved state show that they are of the right kind."""
    _layout: Layout | None = None
    # A GradScaler then leaves `grad_scale` and `found_inf` here, and does not unscale or skip.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, defaults: Group, clip: Clip, rounding: str) -> None:
        self._rounder = Rounder(checked_rounding(rounding))
        self._engine = RuleEngine(as_rules(clip))
        if self._engine.rules:
            _refuse_sharding_wrapper(type(self).__name__)
        self._check(defaults)
        self._skips = SkipWatch()
        super().__init__(params, defaults)
        self.param_groups[0][_KEY] = None

    def _formula(self, group: Group) -> Formula:
        raise NotImplementedError

    def _adapts(self, group: Group) -> bool:
        """Whether LAMB's trust ratios multiply the group's learning rate."""
        return False

    def _check(self, group: Group) -> None:
        """Refuse bad options. A subclass adds the checks of its own."""
        check_common(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with options of their own, at any time.

        Args:
            param_group: ``"params"``, and any of the optimizer's options but ``clip``.

        Raises:
            ValueError: If the group has a ``"clip"``, or an option is out of its range.

        Examples:
            >>> import torch
            >>> from gradgate.torch.optim import AdamW
            >>> layer = torch.nn.Linear(2, 1)
            >>> optimizer = AdamW([layer.weight], clip=1.0)
            >>> optimizer.add_param_group({"params": [layer.bias], "weight_decay": 0})
        """
        if isinstance(param_group, dict):
            if "clip" in param_group:
                raise ValueError(
                    "A parameter group has its own 'clip', but the rules see all groups together. "
                    "Give clip= to the optimizer, and choose parameters by a rule's only=."
                )
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @takes_update
    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Measure the gradients, run the rules, and update the weights unless the rules skip.

        ``.grad`` keeps its raw values, unless a rule changes single elements.

        Args:
            closure: A function that computes the loss and its gradients. It is called first.

        Returns:
            What ``closure`` returns, or None.

        Raises:
            RuntimeError: If a gradient is sparse, and this optimizer is not ``SGD``.
            TooManySkipsError: With no gate, after more than 100 skipped steps in a row.

        Examples:
            >>> import torch
            >>> from gradgate.torch.optim import AdamW
            >>> weight = torch.nn.Parameter(torch.ones(1))
            >>> optimizer = AdamW([("weight", weight)])
            >>> weight.grad = torch.tensor([float("nan")])
            >>> optimizer.step()
            >>> weight.item(), optimizer.report.nonfinite
            (1.0, ('weight',))
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        layout = self._current_layout()
        formulas = [self._formula(group) for group in self.param_groups]
        check = partial(self._check_layouts, layout.names)
        stepper = _KernelStepper(partial(self._apply, layout, formulas), self._engine)
        if (update := take_update(self)) is not None:  # a gate has decided already
            check(grads_of(layout.parameters))
            stepper.step(update)
            return loss
        if captured := _graphs.is_captured(layout.parameters):
            _graphs.refuse_rules_with_state(self._engine.rules)
        check_rates([self])
        scaling = vars(self).get("grad_scale"), vars(self).get("found_inf")
        updater = Updater(self._engine, stepper)
        with DeferredSignals():
            update = updater.decide(
                OptimizerSums(
                    layout.names, layout.parameters, layout.collector, *scaling, check, captured
                )
            )
            try:
                updater.apply(update)
            finally:
                if updater.unfinished is not None and not update.has_begun:
                    updater.discard(update)
                self.report = updater.report or self.report
        if not captured:
            self._watch(update, has_scaler=scaling[1] is not None)
        return loss

    def _watch(self, update: Update, has_scaler: bool) -> None:
        try:
            self._skips.add(update.skip, update.report, has_scaler)
        except TooManySkipsError:
            # A scaler removes these only if the step returns, and would multiply the next scale in.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise

    def _apply(self, layout: Layout, formulas: Sequence[Formula], update: Update) -> None:
        rounding = update.rounder or self._rounder
        named = update.step, update.sums.names.first, update.sums.parameters
        factors, run = partial(factors_by_id, update), partial(_step_stand_ins, update)
        wide = rounding.plan(self, *named, factors, run)
        if wide is not None:
            wide.measure()
        left_out = {id(part.parameter) for part in wide.wide} if wide else ()
        jobs = _jobs.plan(self, layout, formulas, self._adapts, update, left_out)
        _jobs.run(self, layout.parameters, jobs, self._adapts, update)
        if wide is None:
            return
        try:
            for part in wide.wide:
                if part.group["kahan"]:
                    _state.compensation(part.parameter, self.state)
            wide.step_pieces()
        finally:
            update.stepped_parameters += wide.stepped
            if wide.half_stepped:
                update.torn = torn(type(self).__name__, update, wide.half_stepped)
        rounding.note(wide, *named)
        if update.rounder is None:
            rounding.add_up_shards(sends=True)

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

    def _current_layout(self) -> Layout:
        if self._layout is None or not self._layout.describes(self.param_groups):
            self._layout = Layout.of(self.param_groups)
        return self._layout

    def state_dict(self) -> dict[str, Any]:
        """Give the state in PyTorch's layout, for ``load_state_dict``.

        Returns:
            PyTorch's dict, with the rules' state under ``"gradgate"`` in the first group. The
            rules themselves are not in it, so give the optimizer that loads it the same ``clip``.

        Examples:
            >>> import torch
            >>> from gradgate.torch.optim import AdamW
            >>> parameters = [torch.nn.Parameter(torch.ones(1))]
            >>> torch.optim.AdamW(parameters).load_state_dict(AdamW(parameters).state_dict())
        """
        self.param_groups[0][_KEY] = self._saved_rules()
        try:
            return super().state_dict()
        finally:
            self.param_groups[0][_KEY] = None

    def _saved_rules(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "version": _VERSION,
            **self._engine.state(),
            **self._rounder.state(),
        }

    def _load_rules(self, saved: Any) -> None:
        checks.stored(saved, _FORMAT, _VERSION, "step", "rules", "names")
        schema.check(saved.get("rounding", {}), rounder.SCHEMA, "state['rounding']")
        self._engine.load(saved)
        self._rounder.load(saved)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}clip: {list(self._engine.rules) or None}\n)"

    def __getstate__(self) -> dict[str, Any]:
        ours = {**self._saved_rules(), "clip": list(self._engine.rules)}
        ours |= {} if self._rounder.mode == "auto" else {"mode": self._rounder.mode}
        return {**super().__getstate__(), _KEY: ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The last step of ``load_state_dict``, and of unpickling or copying."""
        state = dict(state)
        if _KEY in state:
            self._engine = RuleEngine(state[_KEY]["clip"])
            self._rounder = Rounder(state[_KEY].get("mode", "auto"))
            self._load_rules(state.pop(_KEY))
        elif "_runner" in state:  # a pickle of gradgate 0.1
            self._engine, self._rounder = state.pop("_runner"), Rounder("auto")
        else:
            self._adopt(state)
        self._layout, self._skips = None, SkipWatch()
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
                    entry = loaded["state"][parameter] = _state.adopted(loaded["state"][parameter])
                    if 0 < len(moments.intersection(entry)) < len(moments):
                        raise foreign
                    if "exp_avg" in entry and _state.COUNT not in entry:
                        raise schema.damaged("a parameter has moments but no 'step'")
        if (saved := loaded["param_groups"][0].pop(_KEY, None)) is not None:
            self._load_rules(saved)


def _step_stand_ins(update: Update, double: Optimizer) -> None:
    """``double`` holds float32 stand-ins, whose gradients have had their factors."""
    layout = Layout.of(double.param_groups)
    sums = Sums(layout.names, layout.parameters, [])
    plain = Update(sums, update.report, update.skip, None, update.rules_before)
    formulas = list(map(double._formula, double.param_groups))
    jobs = _jobs.plan(double, layout, formulas, double._adapts, plain)
    _jobs.run(double, layout.parameters, jobs, double._adapts, plain)


def _refuse_sharding_wrapper(name: str) -> None:
    """``ZeroRedundancyOptimizer`` makes an optimizer on each rank, for that rank's parameters."""
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    frame = inspect.currentframe() if zero else None
    while zero and frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), zero):
            raise ValueError(
                f"Inside ZeroRedundancyOptimizer, {name} would clip each rank's parameters by "
                "their own norm. Remove clip=, and give it to a Gate around the whole optimizer."
            )
        frame = frame.f_back
