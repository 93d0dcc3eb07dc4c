"""Hand-written loops, each with one fault."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gradgate.torch
from check_corpus.kit import (
    UNEVEN,
    Batch,
    batches,
    gan,
    half_loss,
    judged,
    loop,
    loss_of,
    mlp,
    padded,
    start,
    windows,
)


@loop("nonfinite-applied")
def nan_batch() -> Any:
    """A batch holds NaN, and the clip spreads it"""
    model, optimizer = start()
    data = batches()
    data[5][0][0, 0] = math.nan
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


@loop("nonfinite-applied", report="mpariente/pytorch_stoi 7")
def sqrt_of_zero() -> Any:
    """Only the loss is tested, and `sqrt(0)` makes NaN in the backward pass"""
    model, optimizer = start(torch.optim.SGD)
    for index, (x, _) in enumerate(batches()):
        loss = (model(x) * (index != 3)).square().sum().sqrt()
        if loss.isfinite():
            loss.backward()
            optimizer.step()
        model.zero_grad()
    return model


@loop("nonfinite-applied")
def float16_without_a_scaler() -> Any:
    """float16 overflows under a fixed loss scale"""
    model, optimizer = start(fused=True)
    for batch in batches():
        (half_loss(model, batch) * 2**24).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop("clip-after-step", report="awslabs/graphstorm 1366")
def clip_after_the_step() -> Any:
    """The clip follows the step"""
    model, optimizer = start()
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        clip_grad_norm_(model.parameters(), 0.1)
    return model


@loop("clip-after-step", report="Cranial-XIX/FAMO 4")
def clip_before_backward() -> Any:
    """The clip stands between `zero_grad` and `backward`"""
    model, optimizer = start()
    for batch in batches():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
        loss.backward()
        optimizer.step()
    return model


@loop("clip-after-step")
def clip_outside_the_closure() -> Any:
    """The clip follows a step that takes a closure"""
    model, optimizer = start()
    for batch in batches():
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
        gradgate.torch.clip_grad_norm_(model.parameters(), 0.1)
    return model


@loop("clip-while-scaled", report="pytorch/examples 1196")
def clip_before_unscale() -> Any:
    """The clip has no `unscale_` before it"""
    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu")
    for batch in batches():
        scaler.scale(half_loss(model, batch)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@loop("clip-while-scaled")
def scaled_value_clip() -> Any:
    """`clip_grad_value_` on scaled gradients, with a fused optimizer"""
    model, optimizer = start(fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
    for batch in batches():
        scaler.scale(half_loss(model, batch)).backward()
        clip_grad_value_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@loop("clip-while-scaled")
def one_of_two_unscaled() -> Any:
    """Two optimizers, and only one is unscaled before the clip"""
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizers = [torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2)]
    for batch in batches():
        scaler.scale(half_loss(model, batch)).backward()
        scaler.unscale_(optimizers[0])
        clip_grad_norm_(model.parameters(), 5.0)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return model


@loop("clip-per-micro-batch", report="facebookresearch/lingua 59")
def clip_in_the_window() -> Any:
    """The clip follows every `backward` of a window"""
    model, optimizer = start()
    for index, batch in enumerate(batches(), start=1):
        (loss_of(model, batch) / 4).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


@loop("stale-gradients", report="wenet-e2e/wekws 73")
def no_zero_grad() -> Any:
    """There is no `zero_grad`"""
    model, optimizer = start()
    for batch in batches():
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@loop("stale-gradients")
def clamped_and_never_cleared() -> Any:
    """Gradients are clamped by hand, and never cleared"""
    model, optimizer = start()
    for batch in batches():
        loss_of(model, batch).backward()
        for parameter in model.parameters():
            parameter.grad.data.clamp_(-0.01, 0.01)
        optimizer.step()
    return model


@loop("stale-gradients")
def temperature_never_cleared() -> Any:
    """`model.zero_grad()` misses a temperature that the optimizer also holds"""
    model, temperature = mlp(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x) / temperature, y).backward()
        optimizer.step()
    return model


@loop("stale-gradients")
def embedding_never_cleared() -> Any:
    """Only the head is cleared, and not a large embedding of which few rows are used"""
    model = nn.Sequential(nn.Embedding(20_000, 6), mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for _, y in batches():
        model[1].zero_grad()
        loss_of(model, (torch.randint(20_000, (8,)), y)).backward()
        optimizer.step()
    return model


@loop("stale-gradients", report="pytorch/pytorch 47175")
def zero_grad_once_an_epoch() -> Any:
    """`zero_grad` is called once an epoch, under a scaler"""
    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for epoch in windows(batches()):
        optimizer.zero_grad()
        for batch in epoch:
            scaler.scale(half_loss(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
    return model


@loop("stale-gradients")
def closure_without_zero_grad() -> Any:
    """L-BFGS, whose closure does not clear the gradients"""
    model, optimizer = start(torch.optim.LBFGS, max_iter=2)
    (batch,) = batches([16])

    def closure() -> Tensor:
        loss = loss_of(model, batch)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return model


@loop("stale-gradients", report="Hsintien-Ng/idinvert_pytorch-reproduced 1")
def critic_never_cleared() -> Any:
    """A GAN clears its generator, and never its critic"""
    generator, critic, for_generator, for_critic = gan()
    for real, _ in batches():
        for_generator.zero_grad()
        judged(critic(generator(torch.randn(8, 3))), 1).backward()
        for_generator.step()
        judged(critic(real), 1).backward()
        for_critic.step()
    return critic


@loop("stale-gradients")
def gan_clears_too_early() -> Any:
    """A GAN clears its critic before the generator's pass goes through it"""
    generator, critic, for_generator, for_critic = gan()
    for real, _ in batches():
        fake = generator(torch.randn(8, 3))
        (judged(critic(real), 1) + judged(critic(fake.detach()), 0)).backward()
        for_critic.step()
        for_critic.zero_grad()
        judged(critic(fake), 1).backward()
        for_generator.step()
        for_generator.zero_grad()
    return critic


@loop("lost-gradients", report="bytetriper/RAE 67")
def zero_grad_in_the_window() -> Any:
    """`zero_grad` runs before every micro-batch"""
    model, optimizer = start()
    for index, batch in enumerate(batches(), start=1):
        optimizer.zero_grad()
        (loss_of(model, batch) / 4).backward()
        if index % 4 == 0:
            optimizer.step()
    return model


@loop("lost-gradients")
def accumulation_bolted_on() -> Any:
    """Only the step was moved under `if`, and not `zero_grad` or the clip"""
    model, optimizer = start()
    for index, batch in enumerate(batches(), start=1):
        optimizer.zero_grad()
        (loss_of(model, batch) / 3).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        if index % 3 == 0:
            optimizer.step()
    return model


@loop("lost-gradients")
def cleared_by_hand_in_the_window() -> Any:
    """`p.grad.data.zero_()` runs before every micro-batch"""
    model, optimizer = start()
    for index, batch in enumerate(batches(), start=1):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()
        (loss_of(model, batch) / 2).backward()
        if index % 2 == 0:
            optimizer.step()
    return model


@loop("lost-gradients", "untrained-parameters")
def lost_beside_an_unheld_layer() -> Any:
    """`zero_grad` in the window, with inputs that require grad and a layer in no optimizer"""
    model = mlp()
    optimizer = torch.optim.Adam(model[2].parameters())
    for window in windows(batches()):
        for x, y in window:
            optimizer.zero_grad()
            (loss_of(model, (x.requires_grad_(), y)) / 4).backward()
        optimizer.step()
    return model


@loop("lost-gradients")
def zero_grad_before_the_step() -> Any:
    """`zero_grad` stands between the clip and the step"""
    model, optimizer = start()
    for batch in batches():
        loss_of(model, batch).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.zero_grad()
        optimizer.step()
    return model


@loop("lost-gradients")
def cleared_between_two_optimizers() -> Any:
    """`model.zero_grad()` follows the first of two optimizers"""
    model = mlp()
    optimizers = [torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2)]
    for batch in batches():
        loss_of(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            model.zero_grad(set_to_none=False)
    return model


@loop("lost-gradients")
def gan_clears_between_real_and_fake() -> Any:
    """A GAN clears its critic between the real batch and the fake one"""
    generator, critic, for_generator, for_critic = gan()
    for real, _ in batches():
        fake = generator(torch.randn(8, 3))
        critic.zero_grad()
        judged(critic(real), 1).backward()
        critic.zero_grad()
        judged(critic(fake.detach()), 0).backward()
        for_critic.step()
        generator.zero_grad()
        judged(critic(fake), 1).backward()
        for_generator.step()
    return critic


@loop("lost-gradients", report="ultralytics/ultralytics 11217")
def leftovers_dropped() -> Any:
    """An epoch's last micro-batches are cleared by the next, with `p.grad = None`"""
    model, optimizer = start()
    for _ in range(3):
        for index, batch in enumerate(batches([8] * 14)):
            if index % 4 == 0:
                for parameter in model.parameters():
                    parameter.grad = None
            (loss_of(model, batch) / 4).backward()
            if index % 4 == 3:
                optimizer.step()
    return model


def _accumulate(data: Any, loss: Callable[[nn.Module, Batch], Tensor]) -> nn.Module:
    model, optimizer = start()
    for window in windows(data):
        for batch in window:
            (loss(model, batch) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@loop("uneven-weights", report="meta-pytorch/torchtune 1875")
def mean_of_token_means() -> Any:
    """A mean of means over padded tokens, with `nn.CrossEntropyLoss`"""
    criterion = nn.CrossEntropyLoss(ignore_index=-100, label_smoothing=0.1)
    return _accumulate(padded(), lambda model, batch: criterion(model(batch[0]), batch[1]))


@loop("uneven-weights")
def mean_of_row_means() -> Any:
    """A mean of `mse_loss` over batches of 2 to 18 rows"""
    return _accumulate(batches(UNEVEN), lambda model, b: F.mse_loss(model(b[0]), b[0][:, :4]))


@loop("uneven-weights")
def mean_of_masked_means() -> Any:
    """A mean of `(loss * mask).sum() / mask.sum()`"""

    def masked(model: nn.Module, batch: Batch) -> Tensor:
        mask = batch[1] >= 0
        return (model(batch[0]).square().sum(1) * mask).sum() / mask.sum()

    return _accumulate(padded(), masked)


@loop("uneven-weights")
def sum_over_its_own_count() -> Any:
    """Each batch's summed loss is divided by its own count"""
    return _accumulate(padded(), lambda m, b: loss_of(m, b, reduction="sum") / (b[1] >= 0).sum())


@loop("uneven-weights", report="jingyaogong/minimind 749")
def short_last_window() -> Any:
    """An epoch's last two batches are divided by 4, under a scaler that grows"""
    model, optimizer = start()
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=1)
    for window in windows(batches([8] * 10)):
        for batch in window:
            (scaler.scale(half_loss(model, batch)) / 4).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@loop("uneven-weights")
def leftovers_carried_over() -> Any:
    """An epoch's last micro-batches join the next epoch's first window"""
    model, optimizer = start()
    for _ in range(2):
        for index, batch in enumerate(batches([8] * 10), start=1):
            (loss_of(model, batch) / 4).backward()
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model


def _train(model: Any, optimizer: Any, updates: int = 12, dtype: Any = torch.float32) -> Any:
    for x, y in batches([8] * updates):
        optimizer.zero_grad()
        loss_of(model, (x.to(dtype), y)).backward()
        optimizer.step()
    return model


@loop("untrained-parameters", report="microsoft/nni 4521")
def head_replaced() -> Any:
    """The head is replaced after the optimizer was made"""
    model, optimizer = start()
    model[2] = nn.Linear(16, 4)
    return _train(model, optimizer)


@loop("untrained-parameters", report="huggingface/accelerate 3256")
def parameters_replaced() -> Any:
    """All parameters are replaced after the optimizer was made"""
    model, optimizer = start()
    model.load_state_dict(mlp().state_dict(), assign=True)
    return _train(model, optimizer)


@loop("untrained-parameters")
def unfrozen_but_not_added() -> Any:
    """A layer is unfrozen, and not given to the optimizer"""
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
    _train(model, optimizer, 20).requires_grad_(True)
    return _train(model, optimizer, 5)


@loop("untrained-parameters")
def layer_removed() -> Any:
    """The optimizer holds a layer that the model has lost"""
    model, optimizer = start()
    model[2] = nn.Identity()
    return _train(model, optimizer)


@loop("updates-rounded-away", report="vllm-project/speculators 765")
def bfloat16_norm_weights() -> Any:
    """A bfloat16 layer norm's weights never leave 1"""
    model = nn.Sequential(nn.LayerNorm(6), mlp()).bfloat16()
    return _train(model, torch.optim.AdamW(model.parameters(), 1e-3), 20, torch.bfloat16)


@loop("updates-rounded-away")
def float16_sgd() -> Any:
    """SGD at 1e-5 on float16 weights, after a warm-up"""
    model = mlp().half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    return _train(model, optimizer, 60, torch.float16)


@loop("nonfinite-applied", report="afiaka87/glide-finetune 5")
def float16_adam() -> Any:
    """Adam on float16 weights, in which its `eps` is 0"""
    model = mlp().half()
    model[2].weight.data[:, 0] = 0  # so that one unit's gradient is 0
    return _train(model, torch.optim.Adam(model.parameters()), dtype=torch.float16)
