"""What a rule is shown, and the checks of what a user's rule answers."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, compress
from typing import Any

import numpy as np

from gradgate._core.arrays import NUMPY, Array, ArrayBackend
from gradgate._core.pending import RuleScope


class Seen:
    """What a rule decides from. The library makes these.

    The numbers are NumPy's wherever the caller waits for the norms anyway, as a gate does. Under
    ``jax.jit``, and on a device with no wait, they are that framework's arrays.

    Examples:
        >>> import numpy as np, gradgate.numpy
        >>> class Printing(gradgate.Rule):
        ...     def skip(self, seen, state):
        ...         print(seen.step, seen.norm, seen.names, seen.norms, seen.loss)
        ...         return False, state
        >>> report = gradgate.numpy.Clipper(Printing())({"w": np.array([3.0, 4.0])})
        0 5.0 ('w',) [5.] nan
    """

    def __init__(self, _scope: RuleScope, _names: tuple[str, ...]) -> None:
        """The arguments are no part of the public interface."""
        self._scope, self._names = _scope, _names

    @property
    def norm(self) -> Array:
        """The joint 2-norm of the chosen tensors. ``factor`` sees what earlier rules have left."""
        return self._scope.joint().value

    @property
    def norms(self) -> Array:
        """The 2-norm of each of ``names``. It is 0 for a tensor with no gradient."""
        scope, norms = self._scope, self._scope.norms().value
        if scope.chosen is None:
            return norms
        return _take(scope.backend, norms, tuple(compress(range(len(self._names)), scope.chosen)))

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the tensors that the rule's ``only`` and ``exclude`` choose."""
        chosen = self._scope.chosen
        return self._names if chosen is None else tuple(compress(self._names, chosen))

    @property
    def loss(self) -> Array:
        """The window's mean loss over all ranks. It is NaN where it is unknown, as in a clipper."""
        pending = self._scope.pending
        return _scalar(pending.backend, math.nan if pending.loss is None else pending.loss())

    @property
    def step(self) -> Array:
        """The number of decisions made before this one, as in ``Report.step``."""
        pending = self._scope.pending
        return (
            int(pending.step) if pending.backend is NUMPY else pending.backend.array(pending.step)
        )

    @property
    def xp(self) -> Any:
        """The array API namespace of these numbers, with ``where``, ``minimum`` and the like."""
        backend = self._scope.backend
        return backend.xp if backend is NUMPY else _Namespace(backend)


class _Namespace:
    """A framework's own, which also takes Python's numbers where NumPy does."""

    def __init__(self, backend: ArrayBackend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend.xp, name)

    def asarray(self, values: Any, dtype: Any = None, **_: Any) -> Array:
        return self._backend.array(values, dtype)

    def where(self, condition: Array, first: Any, second: Any) -> Array:
        condition = self.asarray(condition, self._backend.xp.bool)
        first, second = [  # PyTorch 2.7 cannot trace a union of types
            self.asarray(x) if isinstance(x, (int, float)) else x for x in (first, second)
        ]
        return self._backend.xp.where(condition, first, second)

    def minimum(self, first: Any, second: Any) -> Array:
        first, second = self.asarray(first), self.asarray(second)
        # MXNet cannot broadcast an "or".
        return self.where(first != first, first, self.where(first < second, first, second))

    def maximum(self, first: Any, second: Any) -> Array:
        return -self.minimum(-self.asarray(first), -self.asarray(second))


def start_of(rule: Any, backend: ArrayBackend) -> dict[str, Array]:
    """The rule's first state, in the backend's one dtype."""
    state = _call(rule, rule.start)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f"{rule!r}.start must return a dict from names to numbers or arrays.")
    return {key: _array(rule, "start", repr(key), value, backend) for key, value in state.items()}


def ask(rule: Any, method: str, seen: Seen, state: dict[str, Array]) -> tuple[Array, Any]:
    """Call a user's ``factor`` or ``skip``. Returns what one of our own would."""
    scope, backend = seen._scope, seen._scope.backend
    if backend.can_read():  # plain Python is spared the NaN
        if method == "factor" and scope.pending.skip:
            return backend.array(1.0), state
        if scope.pending.any_nonfinite:
            return scope.pending.skip, state
    result = _call(rule, getattr(rule, method), seen, _as_started(rule, state, backend))
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(
            f"{rule!r}.{method} must return the pair ({method}, state), not {result!r}."
        )
    new = {key: _array(rule, method, repr(key), value, backend) for key, value in result[1].items()}
    if _shapes(new) != _shapes(state):
        raise ValueError(
            f"{rule!r}.{method} returned a state with the shapes {_shapes(new)}, and start gave "
            f"{_shapes(state)}. A state keeps its keys and shapes."
        )
    answer = _array(rule, method, f"the {method}", result[0], backend)
    if method == "factor":
        return _checked_factor(rule, answer, seen), new
    if tuple(answer.shape) == (1,):  # as MegEngine gives a comparison of two numbers
        answer = backend.xp.reshape(answer, ())
    if answer.shape:
        raise ValueError(f"{rule!r}.skip must give one truth value, not {answer.shape[0]}.")
    return answer != 0, new


def _checked_factor(rule: Any, factor: Array, seen: Seen) -> Array:
    scope, backend, count = seen._scope, seen._scope.backend, len(seen.names)
    if tuple(factor.shape) not in ((), (count,)):
        raise ValueError(
            f"{rule!r}.factor gave factors of shape {tuple(factor.shape)}. Return one number, or "
            f"one for each of the {count} tensors in seen.names."
        )
    is_bad = backend.xp.any(~((factor >= 0) & (factor < math.inf)))
    scope.pending.refuse(
        is_bad,
        f"{type(rule).__name__}.factor gave a factor that is negative, NaN or inf, so nothing was "
        "changed. A norm can be 0, and seen.loss is NaN where it is unknown.",
    )
    if not factor.shape or scope.chosen is None:
        return factor
    if not count:
        return backend.array(1.0)
    # The scope leaves the other tensors alone, whatever factor stands in their places.
    return _take(backend, factor, tuple(max(n - 1, 0) for n in accumulate(scope.chosen)))


def _call(rule: Any, method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except Exception as error:
        name = type(error).__name__
        message = f"{rule!r}.{method.__name__} raised {name}: {error}"
        if "Tracer" in name or "Concretization" in name:
            message = (
                f"{rule!r}.{method.__name__} branches on a value, which has none under jax.jit. "
                "Use seen.xp.where and seen.xp.minimum in the place of if and min."
            )
        is_plain = type(error) is getattr(builtins, name, None) and "Unicode" not in name
        raise (type(error) if is_plain else RuntimeError)(message) from error


def _as_started(rule: Any, state: dict[str, Array], backend: ArrayBackend) -> dict[str, Any]:
    """A copy. In NumPy, what started as an int or a bool is one again, as long as it fits."""
    if backend is not NUMPY:
        return {key: value * 1 for key, value in state.items()}
    result = {}
    for key, first in rule.start().items() if state else ():
        value = np.array(state[key])
        narrowed = value.astype(np.asarray(first).dtype)
        is_whole = narrowed.dtype.kind in "bi" and not value.ndim and narrowed == value
        result[key] = narrowed[()] if is_whole else value[()]
    return result


def _array(rule: Any, method: str, what: str, value: Any, backend: ArrayBackend) -> Array:
    try:
        if value is None or isinstance(value, (str, Mapping)):
            raise TypeError
        if isinstance(value, Sequence) and value and backend is not NUMPY:
            return backend.xp.stack([backend.array(item) for item in value])
        return backend.array(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{rule!r}.{method} gave {value!r} for {what}. Return a number or an array."
        ) from None


def _take(backend: ArrayBackend, values: Array, places: tuple[int, ...]) -> Array:
    return backend.xp.take(values, backend.constant(places, backend.xp.int64))


def _scalar(backend: ArrayBackend, value: Any) -> Array:
    return np.float64(value) if backend is NUMPY else backend.array(value)


def _shapes(state: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(value.shape) for key, value in state.items()}
