"""The base class of the rules, ours and the user's."""

# Neither here nor in a rule are annotations postponed: configuration libraries read them, and would
# look for their names in the public module.

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from gradgate._core.arrays import Array, ArrayBackend
from gradgate._core.containers import plain
from gradgate._core.interface import WeightKernels
from gradgate._core.pending import RuleScope
from gradgate._core.seen import Seen, start_of

State: TypeAlias = dict[str, Array]
Patterns: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class Rule(ABC):  # noqa: B024  jsonargparse takes a dataclass's subclasses only if it is abstract
    """An immutable description of a way to clip, or to skip an update.

    A rule of your own is a frozen dataclass with ``factor``, ``skip`` or both, and ``start`` if it
    has a state. It sees norms and no gradient, so it works wherever gradgate's rules do. Its state
    lives in whatever runs it, and is saved with that. Text for ``clip=`` can name it.

    Args:
        only: A glob pattern of whole names, or a list of them. The rule measures, learns from and
            changes only the tensors that match. ``*`` crosses dots.
        exclude: The same, for tensors to leave out.

    Raises:
        ValueError: If ``only`` is an empty list. Where the rule first meets the parameters, if a
            pattern matches none of them.

    Examples:
        >>> import dataclasses, numpy as np, gradgate.numpy
        >>> @dataclasses.dataclass(frozen=True)
        ... class Tightening(gradgate.Rule):
        ...     first: float = 10.0
        ...     def factor(self, seen, state):
        ...         return min(1.0, self.first / (1 + seen.step) / seen.norm), state
        >>> clipper = gradgate.numpy.Clipper(Tightening(8.0))
        >>> [clipper(np.array([16.0])).norm_after for _ in range(2)]
        [8.0, 4.0]
    """

    only: Patterns = field(default=None, kw_only=True)
    exclude: Patterns = field(default=None, kw_only=True)

    # Our own rules use the array API and never branch on a value, so the same code runs on NumPy,
    # on a device with no wait, and under a tracing compiler. They read ``seen._scope``, whose norms
    # stay exact beyond the range of a float, and whose vectors have an entry for every tensor.

    _skips: ClassVar[bool] = False
    _scales: ClassVar[bool] = False
    _is_users: ClassVar[bool] = False
    """Whether its answers must be checked."""
    _needs_weights: ClassVar[bool] = False
    _writes: ClassVar[bool] = False
    """Whether the rule changes single elements, and so has ``_write`` for ``factor``."""
    _per_tensor: ClassVar[tuple[str, ...]] = ()
    """The keys of the state that have one entry for each tensor."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._skips, cls._scales = cls.skip is not Rule.skip, cls.factor is not Rule.factor
        homes = (str(getattr(each, "__module__", "")) for each in (cls.start, cls.factor, cls.skip))
        cls._is_users = not all(home.startswith("gradgate.") for home in homes)
        if cls._skips or cls._scales or cls._writes:
            cls._factor_or_skip = Rule.start  # type: ignore[attr-defined]

    if not TYPE_CHECKING:  # a type checker cannot see that a subclass gets it

        @abstractmethod
        def _factor_or_skip(self) -> None:
            """Keeps a class abstract until it has one of the two."""

    def start(self) -> dict[str, Any]:
        """The first state. Later ones keep its keys and shapes.

        Returns:
            A dict of numbers or arrays. By default it is empty.

        Examples:
            >>> import gradgate
            >>> gradgate.ZClip().start()
            {'count': 0.0, 'mean': 0.0, 'deviation': 0.0}
        """
        return {}

    def factor(self, seen: Seen, state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """What to multiply the chosen gradients by. A skipped update does not count.

        Args:
            seen: The norms as the rules before this one have left them.
            state: What ``start``, ``skip`` or this method returned last.

        Returns:
            One factor, or one for each of ``seen.names``; and the new state. A factor is finite,
            and 0 or more.

        Examples:
            >>> def factor(self, seen, state):
            ...     return seen.xp.minimum(1.0, 0.5 / seen.norms), state
        """
        return 1.0, state

    def skip(self, seen: Seen, state: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Whether to skip the update, as a ``"spike"``. One with NaN or inf does not count.

        Args:
            seen: The norms before any rule has changed them.
            state: What ``start``, ``factor`` or this method returned last.

        Returns:
            A truth value, and the new state, which is kept after a skip too.

        Examples:
            >>> def skip(self, seen, state):
            ...     return seen.norm > 100, state
        """
        return False, state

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
        return start_of(self, backend)

    def _check(self, scope: RuleScope, names: Sequence[str], weights: WeightKernels) -> None:
        """Raise if the rule cannot work with these weights. Runs before anything is written."""
        return

    def _write(self, scope: RuleScope) -> None:
        """Change the elements that the rules before this one have left."""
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
