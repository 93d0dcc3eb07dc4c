"""Optimizers that take ``clip=``, and apply it inside their step."""

from gradgate._core import pickles as _pickles
from gradgate.torch.optim._adam import Adam, AdamW, Lamb
from gradgate.torch.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Lamb"]

_pickles.publish(__name__)
