"""A model whose gradient is whatever a test says, and a small real one."""

import io

import torch

from gradgate.torch import Gate


class Toy(torch.nn.Module):
    """One weight `w` of zeros. Under SGD at rate 1, each update is the gradient that it used."""

    def __init__(self, size=1, dtype=torch.float32):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(size, dtype=dtype))

    def forward(self, gradient):
        return (self.w * torch.as_tensor(gradient, dtype=self.w.dtype)).sum().real


class Rig:
    """A gate around a Toy, with a record of `.grad` at each step of the optimizer."""

    def __init__(self, size=1, dtype=torch.float32, optimizer=None, wrap=None, **options):
        self.toy = Toy(size, dtype)
        self.model = wrap(self.toy) if wrap else self.toy
        self.optimizer = (optimizer or (lambda p: torch.optim.SGD(p, lr=1)))([self.toy.w])
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1)
        self.gate = Gate(self.model, self.optimizer, scheduler=self.scheduler, **options)
        self.used = []
        self.optimizer.register_step_pre_hook(lambda *_: self.used.append(self.toy.w.grad.tolist()))

    def feed(self, gradient, weight=None):
        self.gate.backward(self.model(gradient), weight=weight)
        return self.gate.step()

    def epoch(self, gradients, **options):
        return [self.feed(gradient) for gradient in self.gate.epoch(gradients, **options)]


def network(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)]
    return torch.nn.Sequential(*layers).to(dtype)


def batches(sizes, dtype=torch.float32, seed=1):
    random = torch.Generator().manual_seed(seed)
    return [tuple(torch.randn(n, d, generator=random).to(dtype) for d in (6, 3)) for n in sizes]


def loss_of(model, batch):
    """A hand-written mean, whose gradients are NaN for a batch with no rows."""
    inputs, targets = batch
    return (model(inputs) - targets).square().sum() / len(inputs)


def joined(window):
    return tuple(torch.cat(parts) for parts in zip(*window, strict=True))


def large_batch_step(model, optimizer, window, limit):
    """The reference: one backward pass over the whole window, clipped by the plain formula."""
    optimizer.zero_grad()
    loss = loss_of(model, joined(window))
    loss.backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    norm = torch.cat([grad.flatten() for grad in grads]).norm().item()
    for grad in grads:
        grad.mul_(min(1, limit / norm))
    optimizer.step()
    return loss.item(), norm


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
