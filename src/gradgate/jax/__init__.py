"""gradgate for JAX: optax transformations over any pytree."""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("jax", "jax", "jaxlib", "optax"):
    from gradgate.jax import _state
    from gradgate.jax._clip import clip
    from gradgate.jax._gate import gate
    from gradgate.jax._state import report

__all__ = ["clip", "gate", "report"]

_pickles.publish(
    __name__, _state.ClipState, _state.Decision, _state.DroppingState, _state.GateState
)
