"""Losses of a user's own, for a Trainer and for its large batch."""

from torch.nn.functional import cross_entropy

from support.hf_trainers import Rig


def with_loss(function):
    """A Trainer whose `compute_loss` is `function(trainer, logits, labels, total)`."""

    class Custom(Rig):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"]).logits
            return function(self, logits, inputs["labels"], num_items_in_batch)

    return Custom


def each_token(logits, labels):
    return cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")


def masked_mean(logits, labels):
    return each_token(logits, labels).sum() / (labels[:, 1:] != -100).sum()


def of_logits(function):
    return lambda model, batch: function(model(batch["input_ids"]).logits, batch["labels"])


def with_routers(model, batch, size=2):
    """A router's loss mixes the rows, so it is the mean of the micro-batches' by their labels."""
    pieces = [{key: each[i : i + size] for key, each in batch.items()} for i in range(0, 8, size)]
    counts = [(piece["labels"][:, 1:] != -100).sum() for piece in pieces]
    routers = sum(model(**p).aux_loss * count for p, count in zip(pieces, counts, strict=True))
    return of_logits(masked_mean)(model, batch) + 0.5 * routers / sum(counts)
