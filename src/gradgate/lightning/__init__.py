"""gradgate for Lightning, whether it is imported as lightning.pytorch or as pytorch_lightning."""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("lightning", "lightning", "torch"):
    from gradgate.lightning._callback import GateCallback

__all__ = ["GateCallback"]

_pickles.publish(__name__)
