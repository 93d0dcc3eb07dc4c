"""Lightning is published twice, and each copy knows only its own classes."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradgate.torch._hosts.lightning import support_of


def _installed() -> list[Any]:
    packages = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(import_module(name))
        except ModuleNotFoundError as error:
            if error.name not in (name, name.partition(".")[0]):
                raise
    if not packages:
        raise ModuleNotFoundError("No module named 'lightning'", name="lightning")
    # Upgrading one copy leaves the other as it was. That is refused only if it makes the Trainer.
    if all(support_of(package.__name__).is_too_old() for package in packages):
        support_of(packages[0].__name__).check_version()
    return packages


_PACKAGES = _installed()

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*(package.Callback for package in _PACKAGES)):
        """A callback to every copy that is installed."""


__all__ = ["Callback", "overrides", "package_of"]


def package_of(trainer: Any) -> Any:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))


def overrides(owner: Any, hook: str) -> bool:
    """Whether a LightningModule or a callback has a ``hook`` of its own."""
    bases = [base for package in _PACKAGES for base in (package.LightningModule, package.Callback)]
    method = getattr(owner, hook)
    return getattr(method, "__func__", method) not in [getattr(base, hook, None) for base in bases]
