"""The ways to write a mean loss, and batches in which a label's count differs from the rows'."""

import torch
import torch.nn.functional as F

from support.gates import DOUBLE, sgd
from support.toy import batches, joined, network

IGNORED = -100


def labelled(sizes, seed=0):
    """Inputs, targets, and labels of which about half are ignored, but never the first."""
    random, result = torch.Generator().manual_seed(seed), []
    for inputs, targets in batches(sizes, DOUBLE, seed):
        labels = torch.randint(3, (len(inputs),), generator=random)
        labels[1:][torch.rand(len(inputs) - 1, generator=random) < 0.5] = IGNORED
        result.append((inputs, targets, labels))
    return result


def masked(outputs, targets, labels):
    mask = labels != IGNORED
    return ((outputs - targets).square().sum(1) * mask).sum() / mask.sum().clamp(min=1)


def kept(outputs, labels):
    return (labels != IGNORED).to(outputs.dtype)[:, None]


def in_traffic_style(outputs, targets, labels):
    mask = kept(outputs, labels).expand_as(outputs)
    errors = (outputs - targets).abs() * (mask / mask.mean())
    return torch.where(errors.isnan(), 0, errors).mean()


LOSSES = {
    "over the mask's mean": lambda o, t, y: (
        ((o - t).square() * kept(o, y)).mean() / kept(o, y).mean() / 4
    ),
    "over the labels' share": lambda o, t, y: (
        F.cross_entropy(o, y, reduction="none").mean() / kept(o, y).mean()
    ),
    "over the weights' mean": lambda o, t, y: (t.exp() * (o - t).abs()).mean() / t.exp().mean(),
    "mask over its mean": in_traffic_style,
    "mask over its sum": lambda o, t, y: (
        (o - t).square() * (kept(o, y) / kept(o, y).sum() / 3)
    ).sum(),
    "half of that": lambda o, t, y: 0.5 * LOSSES["mask over its sum"](o, t, y),
    "rows' mask over its sum": lambda o, t, y: (
        (o - t).square().sum(1, keepdim=True) * (kept(o, y) / kept(o, y).sum())
    ).sum(),
    "masked mean of all": lambda o, t, y: ((o - t).square() * kept(o, y)).mean() / 0.37,
    "weighted mean of all": lambda o, t, y: ((o - t).square() * t.exp()).mean(),
    "cross-entropy": lambda o, t, y: F.cross_entropy(o, y),
    "class weights": lambda o, t, y: F.cross_entropy(o, y, o.new_tensor([1, 2, 5])),
    "smoothed": lambda o, t, y: F.cross_entropy(o, y, label_smoothing=0.1),
    "soft labels": lambda o, t, y: F.cross_entropy(o, t.softmax(1)),
    "summed and divided": lambda o, t, y: F.cross_entropy(o, y, reduction="sum") / (y >= 0).sum(),
    "masked sum": masked,
    "selected": lambda o, t, y: (o - t)[y != IGNORED].abs().mean(),
    "mse": lambda o, t, y: F.mse_loss(o, t),
    "l1": lambda o, t, y: F.l1_loss(o, t),
    "bce": lambda o, t, y: F.binary_cross_entropy_with_logits(o, t.sigmoid()),
    "kl": lambda o, t, y: F.kl_div(o.log_softmax(1), t.softmax(1), reduction="batchmean"),
    "distilled": lambda o, t, y: LOSSES["kl"](o / 2, t / 2, y) * 4,
    "times a reciprocal": lambda o, t, y: 1 / len(o) * (o - t).square().sum(),
    "a coefficient first": lambda o, t, y: 0.1 * (o - t).square().sum() / len(o),
    "a coefficient, and a mask": lambda o, t, y: (
        0.1 * ((o - t).square() * kept(o, y)).sum() / kept(o, y).sum()
    ),
    "a dot product": lambda o, t, y: (o - t).square().sum(1) @ kept(o, y)[:, 0] / (y >= 0).sum(),
    "einsum": lambda o, t, y: torch.einsum("bi,bi->", o - t, o - t) / len(o),
    "nanmean": lambda o, t, y: (o - t).abs().masked_fill((y < 0)[:, None], torch.nan).nanmean(),
    "mse of a view": lambda o, t, y: F.mse_loss(o.view(-1, 3, 1), t[..., None]),
    "halved first": lambda o, t, y: (o - t).square().sum() / 2 / len(o),
    "divided first": lambda o, t, y: (
        F.cross_entropy(o, y, reduction="none") / (y >= 0).sum()
    ).sum(),
    "rows first": lambda o, t, y: (o - t).square().mean(0).sum(),
    "rows first, twice": lambda o, t, y: (o - t).square().mean(0).mean(),
    "guarded": lambda o, t, y: F.cross_entropy(o, y).nan_to_num().clamp(max=99),
    "penalty first": lambda o, t, y: 0.5 * (o.sum() * 0 + 1).sum() + F.mse_loss(o, t),
    "heads": lambda o, t, y: sum([F.mse_loss(o, t), F.l1_loss(o, t)]) / 2,
    "stacked heads": lambda o, t, y: torch.stack([F.mse_loss(o, t), o.abs().mean()]).sum(),
    "steps of time": lambda o, t, y: torch.stack(
        [F.mse_loss(o[:, i], t[:, i]) for i in range(3)]
    ).mean(),
    "loop of samples": lambda o, t, y: sum(map(F.mse_loss, o, t)) / len(o),
    "stack of samples": lambda o, t, y: torch.stack(
        [F.mse_loss(o[i], t[i]) for i in range(len(o))]
    ).mean(),
    "two temperatures": lambda o, t, y: torch.stack(
        [F.cross_entropy(o, y), F.cross_entropy(o / 2, y)]
    ).mean(),
    "rows summed first": lambda o, t, y: ((o - t).square().sum(0) / len(o)).mean(),
    "weighted outputs": lambda o, t, y: (
        ((o - t).square().mean(0) * t.new_ones(3)).sum() / t.new_ones(3).sum()
    ),
    "a mean once more": lambda o, t, y: F.cross_entropy(o, y).mean(),
    "a penalty computed first": lambda o, t, y: (lambda p: F.cross_entropy(o, y) + p)(
        o.tanh().mean() * 0
    ),
    "scaled and divided": lambda o, t, y: (o - t).square().sum() / o.new_tensor(3.0) / len(o),
    "two means": lambda o, t, y: 2 * F.mse_loss(o, t) - 0.1 * o.sum(1).tanh().mean(),
}


MASKED = ["over the mask's mean", "mask over its mean", "mask over its sum", "weighted mean of all"]
MASKED += ["over the labels' share"]


def after_large_batch(loss, window):
    model = network(DOUBLE)
    inputs, *rest = joined(window)
    (value := loss(model(inputs), *rest)).backward()
    sgd(model, 0.1).step()
    return model, value.item()


def run(gate, way, window, loss_of):
    if way == "train":
        return list(gate.train(window, loss_of))
    return [r for b in gate.epoch(window) if (r := gate.backward(loss_of(b)) or gate.step())]
