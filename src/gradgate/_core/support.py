"""The versions of each host that gradgate supports, and the errors for any other."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection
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
        same = self.oldest == self.newest
        supported = self.oldest if same else f"{self.oldest} to {self.newest}"
        return RuntimeError(
            f"gradgate needs {what}, which {self.name} {self._version() or 'of unknown version'} "
            f"does not have. It supports {self.name} {supported}: install such a version, or "
            "upgrade gradgate."
        )

    def is_too_old(self) -> bool:
        """Of the package as it is imported. A build from source may call itself 0.0.0."""
        found = _release(self._version())
        return any(found) and found < _release(self.oldest)

    def check_version(self) -> None:
        if self.is_too_old():
            raise ImportError(
                f"gradgate needs {self.name} {self.oldest} or later, and this is {self.name} "
                f"{self._version()}. Upgrade it: pip install --upgrade "
                f'"{_DISTRIBUTIONS.get(self.package, self.package)}>={self.oldest}"'
            ) from None

    def _version(self) -> str:
        return str(getattr(sys.modules.get(self.package), "__version__", ""))


def _release(version: str) -> tuple[int, ...]:
    """(2, 7, 0) of "2.7.0a0+git", so that a vendor's build counts as the release it leads to."""
    numbers = re.match(r"[\d.]*", version)
    assert numbers is not None
    return tuple(int(number) for number in numbers[0].split(".") if number)


_DISTRIBUTIONS = {"paddle": "paddlepaddle", "pytorch_lightning": "pytorch-lightning"}

TORCH = Support("PyTorch", "torch", "2.7", "2.14")
TRITON = Support("Triton", "triton", "3.6", "3.9")
LIGHTNING = Support("Lightning", "lightning", "2.5", "2.6")
TRANSFORMERS = Support("Transformers", "transformers", "4.57", "5.27")
ACCELERATE = Support("Accelerate", "accelerate", "1.10", "1.16")
JAX = Support("JAX", "jax", "0.6", "0.10")
OPTAX = Support("optax", "optax", "0.2.5", "0.2.9")
PADDLE = Support("Paddle", "paddle", "3.3", "3.3")
MXNET = Support("MXNet", "mxnet", "1.9.1", "1.9.1")
MEGENGINE = Support("MegEngine", "megengine", "1.13", "1.13")

# Lightning is published twice, and gradgate.lightning needs only one copy to be new enough.
_CHECKED_ON_IMPORT = (TORCH, TRITON, TRANSFORMERS, ACCELERATE, JAX, OPTAX, PADDLE, MXNET, MEGENGINE)


def check_versions(packages: Collection[str]) -> None:
    """Raise an ``ImportError`` if any of these packages is imported, and too old."""
    for host in _CHECKED_ON_IMPORT:
        if host.package in packages:
            host.check_version()
