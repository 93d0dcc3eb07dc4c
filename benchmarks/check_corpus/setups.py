"""Faults around the step, in modes, schedules, shuffles and the start, and their right twins."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, StepLR
from torch.utils.data import DataLoader

from check_corpus.kit import batches, dataset, fit, loop, loss_of, mlp, start, windows


def _clipping(clipped: Callable[[Any], Any]) -> Any:
    model, optimizer = start()
    given = clipped(model)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for parameters in given:
            clip_grad_norm_(parameters, 0.1)
        optimizer.step()
    return model


@loop("clip-of-nothing")
def used_up_iterator() -> Any:
    """The clip gets one `model.parameters()` again and again"""
    return _clipping(lambda model: [model.parameters()])


@loop("clip-of-nothing")
def clip_of_a_copy() -> Any:
    """The clip gets the parameters of an EMA copy"""
    return _clipping(lambda model: [list(copy.deepcopy(model).parameters())])


@loop()
def an_empty_group() -> Any:
    """Each group is clipped, and one is empty"""
    return _clipping(lambda model: [list(model.parameters()), []])


def _validate(model: nn.Module) -> None:
    model.eval()
    with torch.no_grad():
        loss_of(model, batches([8])[0])


def _epochs(layer: nn.Module, before: Callable[[Any], Any], after: Callable[[Any], Any]) -> Any:
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 6), layer), mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in windows(batches()):
        before(model)
        fit(model, (loss_of(model, batch) for batch in epoch), optimizer)
        after(model)
    return model


@loop("eval-mode")
def left_in_eval_mode() -> Any:
    """After the first validation, a model with dropout stays in `eval()` mode"""
    return _epochs(nn.Dropout(), id, _validate)


@loop("eval-mode")
def validated_first() -> Any:
    """A validation follows each `train()`, in a model with batch norm"""
    return _epochs(nn.BatchNorm1d(6), lambda model: _validate(model.train()), id)


@loop()
def back_in_training_mode() -> Any:
    """Each epoch begins with `train()`, and keeps a backbone in `eval()` mode"""
    return _epochs(nn.BatchNorm1d(6), lambda model: model.train()[0].eval(), _validate)


@loop()
def mode_makes_no_difference() -> Any:
    """A model whose dropout is 0 stays in `eval()` mode"""
    return _epochs(nn.Dropout(0.0), id, _validate)


@loop()
def eval_mode_on_purpose() -> Any:
    """A model is trained in `eval()` mode from the start, and validated"""
    return _epochs(nn.Dropout(), lambda model: model.eval(), _validate)


def _scheduled(make: Callable[[Any], Any], every: int | None, window: int = 1) -> Any:
    """24 batches, after each `every` of which the scheduler steps."""
    model, optimizer = start()
    scheduler = make(optimizer)
    for index, batch in enumerate(batches([8] * 24), start=1):
        (loss_of(model, batch) / window).backward()
        if index % window == 0:
            optimizer.step()
            optimizer.zero_grad()
        if every and index % every == 0:
            scheduler.step()
    return model


@loop("schedule-pace")
def scheduler_in_the_window() -> Any:
    """A cosine over the updates is stepped for each micro-batch"""
    return _scheduled(lambda optimizer: CosineAnnealingLR(optimizer, 6), 1, 4)


@loop("schedule-pace")
def warm_up_never_stepped() -> Any:
    """A warm-up starts at 0, and its scheduler is never stepped"""
    return _scheduled(lambda optimizer: LambdaLR(optimizer, lambda n: min(1, n / 5)), None)


@loop("schedule-pace")
def decay_for_each_batch() -> Any:
    """A decay for each epoch is stepped for each batch"""
    return _scheduled(lambda optimizer: StepLR(optimizer, 1, 0.1), 1)


@loop()
def schedule_in_micro_batches() -> Any:
    """A schedule is made for the number of micro-batches, and steps for each"""
    return _scheduled(lambda optimizer: OneCycleLR(optimizer, 0.01, total_steps=24), 1, 4)


@loop()
def from_zero_to_zero() -> Any:
    """A rate goes from 0 to 0, with a step for each update"""
    return _scheduled(lambda each: LambdaLR(each, lambda n: math.sin(n * math.pi / 11)), 2, 2)


def _by_epochs(make: Callable[[Any], Any]) -> Any:
    """Three epochs of eight batches, after each of which the scheduler steps."""
    loader, (model, optimizer) = DataLoader(dataset(64), 8), start()
    scheduler = make(optimizer)
    for _ in range(3):
        for batch in loader:
            fit(model, [loss_of(model, batch)], optimizer)
            scheduler.step()
    return model


@loop("schedule-pace")
def cosine_of_epochs() -> Any:
    """A cosine over the epochs is stepped for each batch"""
    return _by_epochs(lambda optimizer: CosineAnnealingLR(optimizer, 3))


@loop()
def restarts_within_an_epoch() -> Any:
    """A schedule starts again twice in each epoch"""
    return _by_epochs(lambda optimizer: LambdaLR(optimizer, lambda n: 0.1 ** (n % 4)))


def _shuffled(seeds: Any, shuffle: bool = True, starts_anew: bool = False, rows: int = 32) -> Any:
    loader, (model, optimizer) = DataLoader(dataset(rows), rows // 4, shuffle), start()
    for seed in seeds:
        torch.manual_seed(seed)
        if starts_anew:
            model, optimizer = start()
        fit(model, (loss_of(model, batch) for batch in loader), optimizer)
    return model


@loop("same-data")
def seeded_in_each_epoch() -> Any:
    """Each epoch sets the same seed, and so has the same shuffle"""
    return _shuffled([1, 1, 1])


@loop("same-data")
def four_rows_in_one_order() -> Any:
    """Ten epochs have the same shuffle of four rows"""
    return _shuffled([1] * 10, rows=4)


@loop()
def four_rows_alike_by_chance() -> Any:
    """Two epochs have the same shuffle of four rows, as they may by chance"""
    return _shuffled([1, 1], rows=4)


@loop()
def a_seed_for_each_epoch() -> Any:
    """Each epoch sets a seed of its own"""
    return _shuffled([1, 2, 3])


@loop()
def never_shuffled() -> Any:
    """A loader is told not to shuffle"""
    return _shuffled([1, 1, 1], shuffle=False)


@loop()
def one_seed_for_each_run() -> Any:
    """Three models are each trained from the same seed"""
    return _shuffled([1, 1, 1], starts_anew=True)


@loop("stale-gradients")
def a_trial_pass_before_the_optimizer() -> Any:
    """A trial pass from before the optimizer was made joins the first update"""
    model = mlp()
    model(torch.ones(6)).sum().backward()
    return fit(model, (loss_of(model, batch) for batch in batches()))


@loop("updates-rounded-away")
def rounded_away_after_a_warm_up() -> Any:
    """A short run on bfloat16 weights at 1e-5, after a warm-up from 0"""
    model = mlp().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    scheduler = LambdaLR(optimizer, lambda n: min(1, n / 2))
    for x, y in batches([8] * 14):
        fit(model, [loss_of(model, (x.bfloat16(), y))], optimizer)
        scheduler.step()
    return model


@loop("nonfinite-applied")
def nan_from_the_start() -> Any:
    """A weight is NaN from the start"""
    model = mlp()
    model[2].bias.data[0] = math.nan
    return fit(model, (loss_of(model, batch) for batch in batches()))


def _q_learning(online: nn.Module, target: nn.Module) -> Any:
    def loss(x: Any, y: Any) -> Any:
        return F.smooth_l1_loss(online(x).gather(1, y[:, None]), target(x).amax(1, keepdim=True))

    return fit(online, (loss(x, y) for x, y in batches([8] * 30)))


@loop()
def target_network() -> Any:
    """DQN, whose target network gets gradients, and is not copied again before the run ends"""
    online = mlp()
    return _q_learning(online, copy.deepcopy(online))


@loop()
def target_network_with_its_own_start() -> Any:
    """The same, where the target network has not even been copied once"""
    return _q_learning(mlp(), mlp())


@loop("untrained-parameters")
def second_critic_forgotten() -> Any:
    """Of two critics with a loss each, the optimizer holds one"""
    critics = mlp(6, 1), mlp(6, 1)
    losses = (sum(F.mse_loss(each(x), x[:, :1]) for each in critics) for x, _ in batches())
    return fit(critics[0], losses)
