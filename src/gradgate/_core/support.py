"""The versions of each host that gradgate supports, and the error for one that has changed."""

from __future__ import annotations

import sys
from typing import NamedTuple


class Support(NamedTuple):
    """One host. Its private names stand in one module of ours, which checks them at set-up."""

    name: str
    package: str
    oldest: str
    newest: str

    def require(self, owner: object, *names: str) -> None:
        """Raise unless ``owner``, which is an object of the host's, has all these attributes."""
        for name in names:
            if not hasattr(owner, name):
                raise self.lacks(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")

    def lacks(self, what: str) -> RuntimeError:
        version = getattr(sys.modules.get(self.package), "__version__", "of unknown version")
        same = self.oldest == self.newest
        supported = self.oldest if same else f"{self.oldest} to {self.newest}"
        return RuntimeError(
            f"gradgate needs {what}, which {self.name} {version} does not have. It supports "
            f"{self.name} {supported}: install such a version, or upgrade gradgate."
        )


TORCH = Support("PyTorch", "torch", "2.10", "2.13")
LIGHTNING = Support("Lightning", "lightning", "2.6", "2.6")
TRANSFORMERS = Support("Transformers", "transformers", "5.27", "5.27")
ACCELERATE = Support("Accelerate", "accelerate", "1.16", "1.16")
PADDLE = Support("Paddle", "paddle", "3.3", "3.3")
MEGENGINE = Support("MegEngine", "megengine", "1.13", "1.13")
