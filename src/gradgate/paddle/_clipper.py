from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import paddle
from paddle.nn.clip import ClipGradBase

from gradgate._clipper import BaseClipper
from gradgate._core.errors import warn
from gradgate._core.names import Names, as_list, named, without_wrappers
from gradgate._core.pending import PendingGradients
from gradgate._core.report import Report
from gradgate._rules.clip import Clip
from gradgate.paddle._engines import GraphDecision, GroupRuleEngine, overflow_report
from gradgate.paddle._gradients import Collected, Pairs, is_distributed, is_tensor, label
from gradgate.paddle._private import Caller, check_private_names, find_caller, split_by_fleet
from gradgate.paddle._scalers import refuse_scaled_gradients

_NO_OPTIMIZER = Caller([], [], overflowed=False, can_skip=True)


class Clipper(BaseClipper, ClipGradBase):  # type: ignore[misc]
    """Applies rules to Paddle's gradients, as an optimizer's ``grad_clip=`` or called on a model.

    As ``grad_clip=`` it skips the optimizer's update itself.

    Args:
        clip: A limit for the joint norm, a rule, a list of these, any of them as text, or None to
            only measure and check.
        on_nonfinite: Whether NaN or inf is an error, or only a skip in the report. Either way all
            gradients are left as found.
        model: The layer whose names (``fc.weight``) serve as ``grad_clip=``. Without one they are
            Paddle's own (``linear_0.w_0``).

    Raises:
        ValueError: If ``clip`` is 0, negative, or text that cannot be read.
        TypeError: If ``model`` is not a layer.

    Examples:
        >>> import paddle
        >>> from gradgate.paddle import Clipper
        >>> model, clip = paddle.nn.Linear(2, 1, bias_attr=False), Clipper(1.0)
        >>> model(paddle.to_tensor([[3.0, 4.0]])).backward()
        >>> paddle.optimizer.SGD(0.1, model.parameters(), grad_clip=clip).step()
        >>> print(model.weight.grad.numpy().ravel())
        [0.6 0.8]
        >>> clip.report.norm
        5.0
    """

    _engine: GroupRuleEngine
    _engine_type = GroupRuleEngine

    def __init__(
        self,
        clip: Clip,
        *,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        model: paddle.nn.Layer | None = None,
    ) -> None:
        super().__init__(clip, on_nonfinite=on_nonfinite)
        if not isinstance(model, paddle.nn.Layer | None):
            raise TypeError(f"model must be a paddle.nn.Layer, not a {type(model).__name__}.")
        check_private_names()
        self._model = model
        self._report: Report | None = None
        self._graph: GraphDecision | None = None

    def __str__(self) -> str:
        return f"Clipper({list(self._engine.given_rules)})"

    @property
    def report(self) -> Report | None:
        """That of the last decision, and None before the first."""
        return self._report if self._graph is None else self._graph.report()

    def __call__(self, parameters: Any) -> Any:
        """Clip the gradients, in place.

        Args:
            parameters: A layer, parameters, (name, parameter) pairs or a dict of them. An optimizer
                passes (parameter, gradient) pairs.

        Returns:
            The report or, to an optimizer, the pairs that it is to apply.

        Raises:
            NonFiniteGradientError: If a gradient holds NaN or inf, under ``on_nonfinite="raise"``.
            ValueError: If a rule's pattern matches no name, if this rank has only a part of the
                gradients, if they still carry a loss scale, or if the optimizer cannot skip and
                might have to.
        """
        _refuse_parts(parameters)
        if isinstance(parameters, paddle.nn.Layer):
            parameters = _named_in(parameters)
        elif not isinstance(parameters, Mapping):
            parameters = as_list(parameters, is_tensor)
            if all(map(_is_pair, parameters)) and (parameters or find_caller(self)):
                return ClipGradBase.__call__(self, parameters)
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "Parameters in a static graph hold no gradients. Give the Clipper to the optimizer "
                "as grad_clip=."
            )
        refuse_scaled_gradients()
        names, distinct = named(parameters, is_tensor)
        pairs = [(parameter, _gradient(parameter)) for parameter in distinct]
        if pairs and all(g is None and p.stop_gradient and not p.persistable for p, g in pairs):
            warn(
                "None of these tensors has or needs a gradient, so nothing is clipped. If they are "
                "the gradients themselves, pass their parameters instead."
            )
        return self._decide(names, pairs, _NO_OPTIMIZER)

    def state_dict(self) -> dict[str, Any]:
        """The step and the rules' state, as plain values. A graph's come from the current scope.

        Returns:
            A dict that any framework's ``Clipper`` can load.

        Examples:
            >>> clip.state_dict()["step"]
            1
        """
        if self._graph is not None:
            self._graph.save_to(self._engine)
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what ``state_dict`` returned. In a graph, after the startup program.

        Args:
            state_dict: Of a ``Clipper`` whose rules with a state are the same.

        Raises:
            ValueError: If it is damaged, or of other rules. Nothing changes.

        Examples:
            >>> Clipper(1.0).load_state_dict(clip.state_dict())
        """
        before, self._engine = self._engine, GroupRuleEngine(self._engine.given_rules)
        try:
            super().load_state_dict(state_dict)
            if self._graph is not None:
                self._graph.load_from(self._engine)
        except Exception:
            self._engine = before
            raise

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in ("_model", "_report", "_graph"):
            del state["attributes"][name]
        rules = list(self._engine.given_rules)
        return {**state, "clip": rules, "model": self._model, "report": self.report}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model, self._report, self._graph = state.get("model"), state.get("report"), None
        super().__setstate__(state)

    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        caller = find_caller(self) or _NO_OPTIMIZER
        if not caller.can_skip:
            self._refuse_skips("an optimizer with use_multi_tensor=True cannot skip an update")
        if caller.groups:
            if not params_grads:
                return []
            # The first group with a gradient decides for all, or it might be updated before a later
            # one shows a NaN.
            pairs = [(p, None if p.stop_gradient else p.grad) for g in caller.groups for p in g]
            decides = params_grads[0][0] is next(p for p, grad in pairs if grad is not None)
        else:
            pairs, decides = [(parameter, None) for parameter in caller.parameters], True
        if decides:
            pairs = list({id(p): (p, grad) for p, grad in (*pairs, *params_grads)}.values())
            self._decide(self._names(pairs, caller), pairs, caller)
        assert self._report is not None
        if self._report.skipped and not caller.overflowed:
            return []
        return [(parameter, grad) for parameter, grad in params_grads if grad is not None]

    def _pir_clip(self, params_grads: Pairs) -> Pairs:
        self._refuse_skips("a clip inside a static graph cannot skip the optimizer's update")
        if self._graph is not None and self.state_dict()["rules"]:
            raise ValueError(
                "This Clipper's rules keep their state in a graph already. Give each call of "
                "minimize() a Clipper of its own."
            )
        if not params_grads:
            return []
        caller = find_caller(self) or _NO_OPTIMIZER
        names = self._names(params_grads, caller)
        self._engine.arrange(())
        collected = self._collect(names, params_grads)
        self._graph = GraphDecision(self._engine, names, collected, caller.overflowed)
        return self._graph.results

    def _static_clip(self, params_grads: Pairs) -> Pairs:
        raise RuntimeError(
            "A Clipper does not run in Paddle's legacy graphs. Unset FLAGS_enable_pir_api, or use "
            "gradgate.paddle.ClipGradByGlobalNorm."
        )

    def _decide(self, names: Names, pairs: Pairs, caller: Caller) -> Report:
        if self._graph is not None:
            self._graph.save_to(self._engine)
            self._graph = None
        members = [set(map(id, group)) for group in caller.groups]
        self._engine.arrange(tuple(tuple(id(p) in ids for p, _ in pairs) for ids in members))
        with paddle.no_grad():
            collected = self._collect(names, pairs)
            if caller.overflowed:
                self._report = self._skip_overflow(names, collected)
                return self._report
            report, finite = self._apply(names, collected.gradients)
            self._report = report
            if collected.has_sparse and report.clipped:
                collected.store_sparse()
        return self._checked(report, finite)

    def _skip_overflow(self, names: Names, collected: Collected) -> Report:
        """Also if the overflow was in a tensor that is not this Clipper's to read."""
        with collected.gradients.kernels.backend.quiet():
            pending = PendingGradients(collected.gradients)
            pending.skip = pending.skip | True
            return overflow_report(self._run_rules(names, pending))

    def _collect(self, names: Names, pairs: Pairs) -> Collected:
        sharding = getattr(self, "should_comm_on_shard_dim", False)
        for name, (parameter, _) in zip(names.first, pairs, strict=True):
            expert = getattr(parameter, "no_sync", False) and paddle.distributed.is_initialized()
            shard = is_distributed(parameter) or getattr(parameter, "is_distributed", False)
            if sharding or shard or expert:
                raise ValueError(
                    f"{name!r} is spread over several ranks, and a Clipper would measure only this "
                    "rank's part. Use gradgate.paddle.ClipGradByGlobalNorm."
                )
        return Collected(names.first, pairs)

    def _names(self, pairs: Pairs, caller: Caller) -> Names:
        """Names in ``model`` where there is one. Paddle's own serve to find those."""
        aliases: dict[str, list[str]] = {}
        for name, parameter in [] if self._model is None else _named_in(self._model):
            aliases.setdefault(parameter.name, []).append(without_wrappers(name))
        labels = [label(parameter, position) for position, (parameter, _) in enumerate(pairs)]
        tokens = [object() for _ in pairs]
        keyed = [
            (name, token)
            for paddle_name, token in zip(labels, tokens, strict=True)
            for name in aliases.get(paddle_name, [paddle_name])
        ]
        names, _ = named(keyed, lambda item: type(item) is object)
        others = [p.name for p in caller.parameters if p.name not in aliases]
        return replace(names, outside=(*others, *(n for known in aliases.values() for n in known)))

    def _refuse_skips(self, reason: str) -> None:
        skipping = [repr(rule) for rule in self._engine.given_rules if rule._skips]
        if culprits := skipping + ['on_nonfinite="skip"'] * (self._on_nonfinite == "skip"):
            raise ValueError(
                f"{culprits[0]} cannot be honoured: {reason}. Leave it out, or in dynamic mode "
                "call the Clipper on the model and step only if its report is not skipped."
            )


def _refuse_parts(model: object) -> None:
    if kind := split_by_fleet(model):
        raise ValueError(
            f"Under Fleet's {kind} each rank has a part of the gradients, and a Clipper would "
            "measure only that. Give the optimizer grad_clip=gradgate.paddle.ClipGradByGlobalNorm"
            "(max_norm), which Fleet applies to the whole norm."
        )


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and is_tensor(item[0])


def _gradient(parameter: Any) -> Any:
    """The gradient that an optimizer would use. Mixed precision may keep it as ``main_grad``."""
    if parameter.stop_gradient:
        return None
    main = getattr(parameter, "main_grad", None)
    return parameter.grad if main is None else main


def _named_in(layer: paddle.nn.Layer) -> Sequence[tuple[str, Any]]:
    """Each name of each parameter, without the wrapper that ``DataParallel`` adds."""
    pairs = layer.named_parameters(remove_duplicate=False)
    wrapped = isinstance(layer, paddle.DataParallel)
    return [(name.removeprefix("_layers.") if wrapped else name, p) for name, p in pairs]
