"""What only the private names of a Gluon ``Trainer`` tell of its parameters' gradients."""

from __future__ import annotations

import weakref
from typing import Any

from mxnet.gluon import Parameter


def _trainer_of(parameter: Parameter) -> Any:
    trainer = getattr(parameter, "_trainer", None)
    return trainer() if isinstance(trainer, weakref.ref) else trainer


def was_never_reduced(parameter: Parameter) -> bool:
    """Whether it has a trainer that has yet to make its first all-reduce."""
    return not getattr(_trainer_of(parameter), "_kv_initialized", True)


def is_loss_scaled(parameter: Parameter) -> bool:
    """Whether ``amp.scale_loss`` has left a scale in the gradient, for the trainer to undo."""
    trainer = _trainer_of(parameter)
    if not hasattr(trainer, "_amp_loss_scaler"):
        return False
    return trainer._scale not in (1, trainer._amp_original_scale)
