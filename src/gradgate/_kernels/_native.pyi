from collections.abc import Sequence
from typing import Any, overload

def instruction_sets() -> list[str]: ...

class Table:
    """The addresses, shapes and dtypes of a list of CPU tensors, and the kernels over them."""

    @overload
    def __init__(
        self,
        owners: Sequence[Any],
        attribute: str,
        types: tuple[type, ...],
        isa: str,
        threads: int,
        openmp: int,
        /,
    ) -> None: ...
    @overload
    def __init__(
        self,
        tensors: Sequence[Any],
        types: tuple[type, ...],
        isa: str,
        threads: int,
        openmp: int,
        /,
    ) -> None: ...
    @property
    def rejected(self) -> list[int]: ...
    def nonempty(self) -> list[Any]: ...
    def disjoint(self) -> bool: ...
    def has_float64(self) -> bool: ...
    def joint(self, ord: float, /) -> tuple[float, float]: ...
    def scale_all(self, factor: float, /) -> None: ...
    def measure(self, ord: float, scales: Any, ratios: Any) -> None: ...
    def scale(self, factors: Any, /) -> None: ...
    def exceeds(self, lower: Any, upper: Any, result: Any) -> None: ...
    def clamp(self, lower: Any, upper: Any, /) -> None: ...
    def count_units(self, axes: Sequence[int | None], /) -> int: ...
    def measure_units(self, axes: Sequence[int | None], scales: Any, ratios: Any) -> None: ...
    def scale_units(self, axes: Sequence[int | None], factors: Any, /) -> None: ...

class Momentum:
    """The hyperparameters of an SGD step."""

    def __init__(
        self, momentum: float, dampening: float, weight_decay: float, nesterov: bool, /
    ) -> None: ...

class Adaptive:
    """The hyperparameters of a step of Adam and its variants."""

    def __init__(
        self,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
        amsgrad: bool,
        /,
    ) -> None: ...

class Steps:
    """Weights, gradients and optimizer state on the CPU, and the fused step over them."""

    def __init__(
        self,
        weights: Sequence[Any],
        grads: Sequence[Any],
        moments: Sequence[Sequence[Any]],
        compensations: Sequence[Any] | None,
        counts: Sequence[Any] | None,
        types: tuple[type, ...],
        isa: str,
        threads: int,
        openmp: int,
    ) -> None: ...
    @property
    def rejected(self) -> list[int]: ...
    def measure(
        self, formula: Momentum | Adaptive, factors: Any, scales: Any, ratios: Any
    ) -> None: ...
    def step(self, formula: Momentum | Adaptive, factors: Any, rates: Any, /) -> None: ...
