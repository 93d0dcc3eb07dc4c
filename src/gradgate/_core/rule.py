"""The base class of the rules, and the private methods that ``RuleChain`` calls on them."""

# Neither here nor in a rule are annotations postponed: configuration libraries read them, and would
# look for their names in the public module.

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeAlias

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.containers import plain
from gradgate._core.interface import Weights
from gradgate._core.pending import RuleScope

State: TypeAlias = dict[str, Array]
Patterns: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class Rule(ABC):  # jsonargparse takes subclasses of a dataclass only if it is abstract
    """The type of the rules: immutable descriptions of a way to clip, or to skip an update.

    It is for annotations and ``isinstance``. It cannot be made itself, and what a subclass must
    implement is private. A rule's state lives in whatever runs it.

    Args:
        only: A glob pattern of whole names, or a list of them. The rule measures, learns from and
            changes only the tensors that match. ``*`` crosses dots.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``only`` is an empty list. Where the rule first meets the parameters, if a
            pattern matches none of them.

    Examples:
        >>> import gradgate
        >>> rule = gradgate.GlobalNorm(1, exclude="*.bias")
        >>> isinstance(rule, gradgate.Rule), rule.exclude
        (True, ('*.bias',))
    """

    only: Patterns = field(default=None, kw_only=True)
    exclude: Patterns = field(default=None, kw_only=True)

    # A rule's methods use the array API and never branch on an array's value, so the same code runs
    # on NumPy, on a device without synchronizing, and under a tracing compiler. State is a dict of
    # arrays in the backend's dtype, whose shapes never change. Methods return a new dict, which the
    # engine discards if the gradients turn out not to be finite.

    _skips: ClassVar[bool] = False
    """Whether the rule skips updates, and so implements ``_veto`` instead of ``_apply``."""
    _needs_weights: ClassVar[bool] = False
    _writes: ClassVar[bool] = False
    """Whether the rule changes individual elements, rather than scaling whole tensors."""
    _per_tensor: ClassVar[tuple[str, ...]] = ()
    """The keys of the state that have one entry for each tensor."""

    @abstractmethod
    def __post_init__(self) -> None:
        """Check the arguments. A rule calls this, and then checks its own."""
        self._set(only=_patterns("only", self.only), exclude=_patterns("exclude", self.exclude))
        if self.only == ():
            raise ValueError("only=[] selects nothing. Leave it out to select every parameter.")

    def __repr__(self) -> str:
        ordered = sorted(fields(self), key=lambda f: f.name in ("only", "exclude"))
        values = ((f.name, getattr(self, f.name)) for f in ordered)
        shown = ", ".join(f"{name}={value!r}" for name, value in values if value is not None)
        return f"{type(self).__name__}({shown})"

    def _set(self, **checked: Any) -> None:
        """Assign validated fields, which a frozen dataclass does not allow directly."""
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def _start(self, backend: ArrayBackend, tensors: int) -> State:
        """The initial state, for this number of tensors."""
        return {}

    def _check(self, scope: RuleScope, names: Sequence[str], weights: Weights) -> None:
        """Raise if the rule cannot work with these weights. Runs before anything is written."""
        return

    def _veto(self, state: State, scope: RuleScope) -> tuple[State, Array]:
        """The new state, and whether to skip. Runs before any ``_apply``, on raw gradients."""
        raise NotImplementedError

    def _apply(self, state: State, scope: RuleScope) -> State:
        """Clip the output of the rules before this one, and return the new state."""
        raise NotImplementedError


# OmegaConf reads the class's annotations, and refuses a union of containers. The constructors keep
# ``Patterns``, which jsonargparse needs so as not to read a pattern such as "[ab]" as YAML.
Rule.__annotations__.update(only=Any, exclude=Any)


def _patterns(option: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    value = plain(value)
    patterns = tuple(value) if isinstance(value, (list, tuple, set, frozenset)) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"{option}= takes a pattern of names such as '*.bias', or a list, not {value!r}."
        )
    return patterns
