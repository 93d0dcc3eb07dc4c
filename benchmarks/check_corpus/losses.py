"""Losses that are wrongly built or wrongly scaled, and right ones that look like them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from check_corpus.kit import batches, dataset, fit, gan, judged, loop, loss_of, mlp, start


def _on(loss: Callable[[Any, Tensor, Tensor], Tensor], outputs: int = 4, window: int = 1) -> Any:
    model = mlp(6, outputs)
    return fit(model, (loss(model, x, y) for x, y in batches()), window=window)


@loop("softmax-twice")
def softmax_before_cross_entropy() -> Any:
    """The model ends in a softmax, and the loss is `cross_entropy`"""
    return _on(lambda model, x, y: F.cross_entropy(model(x).softmax(-1).view(8, 4), y))


@loop("softmax-twice")
def sigmoid_before_logits() -> Any:
    """A sigmoid goes into `binary_cross_entropy_with_logits`"""
    return _on(lambda model, x, _: judged(model(x).sigmoid(), 1))


@loop("softmax-twice")
def softmax_before_nll() -> Any:
    """A softmax goes into `nll_loss`"""
    return _on(lambda model, x, y: F.nll_loss(model(x).softmax(1), y))


@loop()
def log_softmax_before_cross_entropy() -> Any:
    """A log-softmax goes into `cross_entropy`, after attention with a softmax"""
    return _on(lambda m, x, y: F.cross_entropy((m(x).softmax(1) @ m(x)[:4]).log_softmax(1), y))


@loop("loss-broadcast")
def column_against_row() -> Any:
    """`mse_loss` of a column of predictions against a row of targets"""
    return _on(lambda model, x, y: F.mse_loss(model(x), y.float()), 1)


@loop("loss-broadcast")
def row_minus_column() -> Any:
    """Half the square of a row of targets minus a column of predictions"""
    return _on(lambda model, x, y: (0.5 * (y - model(x)) ** 2).mean(), 1)


@loop("loss-broadcast")
def column_times_row() -> Any:
    """A column of log-probabilities times a row of advantages"""
    return _on(lambda model, x, y: -(model(x).log_softmax(1).gather(1, y[:, None]) * y).mean())


@loop("loss-broadcast")
def ratios_of_all_pairs() -> Any:
    """PPO's ratio is taken of a column of new log-probabilities and a row of old ones"""
    return _on(lambda model, x, y: -((model(x) - x[:, 0]).exp() * y).mean(), 1)


@loop()
def pairs_on_purpose() -> Any:
    """A ranking loss and a distance over all pairs, and a loss with as many classes as rows"""

    def loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
        logits = model(x)
        scores, pairs = logits[:, :1], y[:, None] > y
        ranking = (F.softplus(scores - scores.T) * pairs).mean() + (scores * pairs).mean()
        spread = (scores - scores.squeeze(1)).square().mean()
        distance = (logits[:, 0].unsqueeze(1) - y).abs().mean()
        return ranking + spread + distance + (logits * scores).square().mean()

    return _on(loss, 8)


def _language_model(*ahead: int, first: int = 0) -> Any:
    model = nn.Sequential(nn.Embedding(50, 6), mlp(6, 50))

    def loss(rows: Tensor, offset: int) -> Tensor:
        logits = model(rows[:, :-1])[:, first : 13 - offset]
        return F.cross_entropy(logits.flatten(0, 1), rows[:, first + offset :].flatten())

    data = torch.randint(50, (6, 3, 13))
    return fit(model, (sum(loss(rows, offset) for offset in ahead) for rows in data))


@loop("labels-shifted-twice")
def shifted_twice() -> Any:
    """The labels are shifted by the data, and again by the loss"""
    return _language_model(2)


@loop()
def several_tokens_ahead() -> Any:
    """The next token is predicted, and the one after it too"""
    return _language_model(1, 2)


@loop()
def first_position_left_out() -> Any:
    """The next token is predicted, from the second position on"""
    return _language_model(1, first=1)


@loop("window-scale")
def never_divided() -> Any:
    """Four means with label smoothing are added up, and never divided"""
    return _on(lambda model, x, y: loss_of(model, (x, y), label_smoothing=0.1), window=4)


@loop("window-scale")
def two_batches_never_divided() -> Any:
    """The means of two batches of a loader are added up, and never divided"""
    model = mlp()
    return fit(model, (loss_of(model, b) for b in DataLoader(dataset(64), 8)), window=2)


@loop("window-scale")
def divided_twice() -> Any:
    """The loss is divided by its window twice"""
    return _on(lambda model, x, y: loss_of(model, (x, y)) / 3 / 3, window=3)


@loop("window-scale")
def masked_mean_never_divided() -> Any:
    """Four masked means are added up, and never divided"""
    mask = torch.arange(8) < 5
    return _on(lambda m, x, y: (loss_of(m, (x, y), reduction="none") * mask).sum() / 5, window=4)


@loop("window-scale")
def inverted_condition() -> Any:
    """The optimizer steps on all micro-batches but each fourth"""
    model, optimizer = start()
    for index, batch in enumerate(batches([8] * 16), start=1):
        (loss_of(model, batch) / 4).backward()
        if index % 4:
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop("window-scale")
def divided_with_no_window() -> Any:
    """The loss is divided by 4, and the optimizer steps after each batch"""
    return _on(lambda model, x, y: loss_of(model, (x, y)) / 4)


@loop("window-scale")
def loss_as_its_own_gradient() -> Any:
    """`loss.backward(loss)`"""
    model, optimizer = start()
    for batch in batches():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward(loss)
        optimizer.step()
    return model


@loop()
def a_mean_of_tasks() -> Any:
    """Four tasks' losses are added up and divided by 4, in each update"""
    return _on(lambda model, x, y: sum(loss_of(model, (x + n, y)) for n in range(4)) / 4)


@loop()
def a_loss_with_a_weight() -> Any:
    """A loss is multiplied by 0.25"""
    return _on(lambda model, x, y: 0.25 * loss_of(model, (x, y)))


@loop("untrained-parameters")
def layer_made_in_forward() -> Any:
    """The forward pass makes one of its layers anew each time"""
    return _on(lambda model, x, y: loss_of(model, (nn.Linear(6, 6)(x), y)))


@loop()
def fixed_filter_made_in_forward() -> Any:
    """The forward pass makes a layer anew, and fills it with fixed numbers"""

    def loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
        blur = nn.Linear(6, 6)
        nn.init.constant_(blur.weight, 1 / 6), nn.init.zeros_(blur.bias)
        return loss_of(model, (blur(x), y))

    return _on(loss)


@loop()
def summed_on_purpose() -> Any:
    """Losses with `reduction="sum"` are added up over a window"""
    return _on(lambda model, x, y: loss_of(model, (x, y), reduction="sum"), window=4)


@loop()
def a_term_times_the_window() -> Any:
    """One term of a loss has the weight 4, and the whole is divided by a window of 4"""
    return _on(lambda m, x, y: (4 * loss_of(m, (x, y)) + F.mse_loss(m(x), x[:, :4])) / 4, window=4)


@loop()
def real_and_fake_at_one_line() -> Any:
    """A critic's real and fake losses are backpropagated at one line"""
    _, critic, _, optimizer = gan()
    losses = (judged(critic(x + label), label) for x, _ in batches() for label in (0, 1))
    return fit(critic, losses, optimizer, window=2)


@loop("no-gradient")
def loss_made_anew() -> Any:
    """The loss is detached, and then told to require a gradient"""
    return _on(lambda model, x, y: loss_of(model, (x, y)).detach().requires_grad_())


@loop("no-gradient")
def one_class() -> Any:
    """Cross-entropy over a single logit, which is constant"""
    return _on(lambda model, x, y: loss_of(model, (x, y * 0)), 1)


@loop("no-gradient")
def reentrant_checkpoint() -> Any:
    """A reentrant checkpoint cuts off the layers whose input needs no gradient"""
    return _on(lambda m, x, y: F.cross_entropy(m[2](checkpoint(m[:2], x, use_reentrant=True)), y))


@loop("no-gradient")
def actor_gets_only_zeros() -> Any:
    """One optimizer holds an actor and a critic, and the actor's ratios underflow to 0"""
    both = nn.ModuleList([mlp(6, 1), mlp(6, 1)])
    return fit(both, (((both[0](x) - 1e3).exp() + both[1](x) ** 2).mean() for x, _ in batches()))


@loop("no-gradient", "lost-gradients")
def loss_of_the_wrong_critic() -> Any:
    """The second critic's loss is computed with the first"""
    generator, first, for_generator, for_first = gan()
    _, second, _, for_second = gan()
    for x, _ in batches():
        fake = generator(x[:, :3])
        fit(generator, [judged(first(fake) + second(fake), 1)], for_generator)
        for optimizer in (for_second, for_first):
            optimizer.zero_grad()
            fit(first, [judged(first(x), 1)], optimizer)
    return generator


@loop()
def linear_probe() -> Any:
    """A body in `eval()` mode runs under `no_grad`, and the optimizer holds it too"""
    model = nn.Sequential(mlp(6, 16).eval(), nn.Linear(16, 4))
    body = torch.no_grad()(model[0].forward)
    return fit(model, (loss_of(model[1], (body(x), y)) for x, y in batches()))


@loop()
def last_layer_starts_at_zero() -> Any:
    """The last layer starts at zero, so the first gradients before it are zero"""
    model = nn.Sequential(mlp(6, 16), nn.Linear(16, 4))
    nn.init.zeros_(model[1].weight)
    return fit(model, (loss_of(model, batch) for batch in batches()))


@loop()
def critic_waits_for_its_turn() -> Any:
    """A critic's loss is multiplied by 0, while the generator trains"""
    generator, critic, for_generator, for_critic = gan()
    for x, _ in batches():
        fit(generator, [F.mse_loss(generator(x[:, :3]), x)], for_generator)
        fit(critic, [0 * judged(critic(x), 1)], for_critic)
    return generator
