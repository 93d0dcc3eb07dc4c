"""gradgate for the Transformers ``Trainer``."""

from gradgate._core import pickles as _pickles
from gradgate._core.errors import needs_extra

with needs_extra("transformers", "transformers", "accelerate", "torch"):
    # Without these two, Transformers still imports, and fails later in words of its own.
    import torch  # noqa: F401, I001
    import accelerate  # noqa: F401

    from gradgate.transformers._callback import GateCallback

__all__ = ["GateCallback"]

_pickles.publish(__name__)
