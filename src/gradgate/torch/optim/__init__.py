"""Optimizers that take ``clip=``, and apply it inside their step."""

from gradgate.torch.optim._adam import Adam, AdamW, Lamb
from gradgate.torch.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Lamb"]
