"""The limit on skips, which compiled code can count but not enforce.

An error from a callback would destroy the donated weights, and leave other devices waiting. So the
callback logs, and ``report`` raises.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradgate._core import checks
from gradgate._core.arrays import Array
from gradgate._core.skips import LEAST_PATIENCE, TOLERATED_LOSS, RateLimitedLog
from gradgate.jax._header import stored_skips, with_skips

TOO_MANY = (
    "More than max_consecutive_skips updates in a row were skipped, or more than "
    f"{TOLERATED_LOSS:.0%} of the batches were lost for as long, so the run learns next to "
    "nothing. Look at the data, the learning rate and the weights for NaN; or pass "
    "max_consecutive_skips=None."
)
_BAD_UPDATES = (
    "The optimizer made NaN or inf of finite gradients, as under such a learning rate. The weights "
    "are unchanged, but the optimizer's state has taken the step. Mend the rate or its schedule."
)


class SkipLimit:
    """Counts as ``SkipPolicy`` does. The host is called only in a branch that is not healthy."""

    def __init__(self, most: int | None) -> None:
        if most is not None:
            most = checks.integer("max_consecutive_skips", most, 0)
        self._most, self._log = most, RateLimitedLog()

    def after_window(
        self, header: Array, skipped: Array, lost: Array = 0.0, bad_updates: Array = False
    ) -> Array:
        """``lost`` is the share of the window's batches that were dropped."""
        if self._most is None:
            return with_skips(header, 0, 0, False)
        in_a_row, debt = stored_skips(header)
        in_a_row = jnp.where(skipped, in_a_row + 1, 0)
        excess = (lost - TOLERATED_LOSS) / (1 - TOLERATED_LOSS)
        debt = jnp.maximum(debt + jnp.where(skipped, 1, excess), 0)
        is_over = (in_a_row > self._most) | (debt > max(self._most, LEAST_PATIENCE))

        @jax.custom_batching.custom_vmap
        def tell(flags: Array) -> Array:
            """The result is the argument. Using it keeps the call in the program."""
            return lax.cond(flags.any(), self._call_host, lambda same: same, flags)

        @tell.def_vmap
        def tell_once(_: int, __: Any, flags: Array) -> tuple[Array, bool]:
            """``vmap`` would run both branches of the ``cond``, and so call the host each time."""
            return flags & tell(flags.any(0)), True

        return with_skips(header, in_a_row, debt, tell(jnp.stack([is_over, bad_updates]))[0])

    def _call_host(self, flags: Array) -> Array:
        return flags & jax.pure_callback(self._tell, jax.ShapeDtypeStruct((2,), bool), flags)

    def _tell(self, flags: Any) -> Any:
        for is_due, message in zip(flags.tolist(), (TOO_MANY, _BAD_UPDATES), strict=True):
            if is_due:
                self._log.warn(message, message)
        return flags
