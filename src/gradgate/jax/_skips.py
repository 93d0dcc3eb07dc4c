"""What ends a run elsewhere, in compiled code, which can count but cannot raise.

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
from gradgate._core.errors import TooManySkipsError
from gradgate._core.skips import LEAST_PATIENCE, TOLERATED_LOSS, RateLimitedLog
from gradgate.jax._header import status_in, stored_skips, with_skips

_TOO_MANY, _BROKEN = 1, 2
_MESSAGES = {
    _TOO_MANY: (
        "More than max_consecutive_skips updates in a row were skipped, or more than "
        f"{TOLERATED_LOSS:.0%} of the batches were lost for as long, so the run learns next to "
        "nothing. Look at the data, and at the weights for NaN; or pass max_consecutive_skips=None."
    ),
    _BROKEN: (
        "The optimizer made NaN or inf of finite gradients, as under such a learning rate. The "
        "weights are unchanged, but its state has taken that step, so the gate applies no more "
        "updates. Mend the rate, and go on from an earlier state or from init()."
    ),
}


def check_status(header: Array) -> None:
    """On the host."""
    if status := status_in(header):
        raise (TooManySkipsError if status == _TOO_MANY else ValueError)(_MESSAGES[status])


class SkipLimit:
    """Counts as ``SkipPolicy`` does.

    A GPU waits for each ``cond``, so the host is called only from the branch of a skipped window.
    """

    def __init__(self, most: int | None) -> None:
        self._most = None if most is None else checks.integer("max_consecutive_skips", most, 0)
        self._log = RateLimitedLog()

    def must_skip(self, header: Array, lost: Array) -> Array:
        """Also the window whose drops cross the limit, so that the user is told.

        ``lost`` is the share of the window's batches that were dropped.
        """
        before, after = (
            stored_skips(each)[2] for each in (header, self.count(header, False, lost))
        )
        return (before == _BROKEN) | (after > before)

    def count(self, header: Array, skipped: Array, lost: Array) -> Array:
        in_a_row, debt, status = stored_skips(header)
        if self._most is None:
            return with_skips(header, 0, 0, jnp.where(status == _BROKEN, status, 0))
        in_a_row = jnp.where(skipped, in_a_row + 1, 0)
        excess = (lost - TOLERATED_LOSS) / (1 - TOLERATED_LOSS)
        debt = jnp.maximum(debt + jnp.where(skipped, 1, excess), 0)
        is_over = (in_a_row > self._most) | (debt > max(self._most, LEAST_PATIENCE))
        status = jnp.where(status == _BROKEN, status, is_over * _TOO_MANY)
        return with_skips(header, in_a_row, debt, status)

    def after_step(self, header: Array, is_finite: Array) -> Array:
        in_a_row, debt, status = stored_skips(header)
        return with_skips(header, in_a_row, debt, jnp.where(is_finite, status, _BROKEN))

    def told(self, header: Array) -> Array:
        """The same header. Using it keeps the call of the host in the program."""
        if self._most is None:
            return header

        @jax.custom_batching.custom_vmap
        def tell(status: Array) -> Array:
            return lax.cond(status > 0, self._call_host, lambda same: same, status)

        @tell.def_vmap
        def tell_once(_: int, __: Any, status: Array) -> tuple[Array, bool]:
            """``vmap`` would run both branches of the ``cond``, and so call the host each time."""
            return jnp.minimum(status, tell(status.max(0))), True

        in_a_row, debt, status = stored_skips(header)
        return with_skips(header, in_a_row, debt, tell(status.astype("int32")))

    def _call_host(self, status: Array) -> Array:
        return status & jax.pure_callback(self._tell, jax.ShapeDtypeStruct((), "int32"), status)

    def _tell(self, status: Any) -> Any:
        self._log.warn(str(status), _MESSAGES[int(status)])
        return status
