"""Lightning modules and Trainers, from either of Lightning's packages."""

from importlib import import_module

import torch

from support import toy

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# Lightning's own advice, and its use of a name that torch has deprecated.
HOST_WARNINGS = (
    "ignore:.*LeafSpec.*",
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
    "ignore:Checkpoint directory .* exists and is not empty",
    "ignore:You're resuming from a checkpoint that ended before",
)


def trainer(*callbacks, package=PACKAGES[0], **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    lightning = import_module(package)
    saves = any(isinstance(callback, lightning.callbacks.Checkpoint) for callback in callbacks)
    usual = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, **quiet}
    return lightning.Trainer(
        callbacks=list(callbacks), enable_checkpointing=saves, **{**usual, **options}
    )


class Batches:
    """A loader that Lightning leaves as it is, and whose place goes into checkpoints."""

    def __init__(self, batches):
        self.batches, self.used, self.start = list(batches), 0, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.used, self.start = self.start % len(self), 0
        return self

    def __next__(self):
        if self.used == len(self):
            raise StopIteration
        self.used += 1
        return self.batches[self.used - 1]

    def state_dict(self):
        return {"used": self.used}

    def load_state_dict(self, state):
        self.start = state["used"]


def toy_module(size=1, *, package=PACKAGES[0], optimizer=None, config=None, **members):
    """A batch is a gradient, or a dict of one and a weight. `used` has `.grad` at each step."""

    class Base(import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.toy, self.used = toy.Toy(size), []

        def training_step(self, batch):
            if isinstance(batch, dict):
                return {"loss": self.toy(batch["gradient"]), "weight": batch["weight"]}
            return None if isinstance(batch, str) else self.toy(batch)

        def configure_optimizers(self):
            own = (optimizer or (lambda p: torch.optim.SGD(p, lr=1)))(self.parameters())
            own.register_step_post_hook(lambda *_: self.used.append(self.toy.w.grad.tolist()))
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(own, lambda step: 1)
            usual = {"scheduler": self.scheduler, "interval": "step"}
            return {"optimizer": own, "lr_scheduler": {**usual, **(config(own) if config else {})}}

    return type("Module", (Base,), members)()


def adam(parameters, **options):
    optimizer = torch.optim.AdamW(parameters, lr=0.05, eps=1e-3, **options)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def network_module(dtype=torch.float32, *, package=PACKAGES[0], fused=None, **members):
    """toy.network under AdamW, each batch weighted by its rows."""

    class Base(import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = toy.network(dtype)

        def training_step(self, batch):
            return {"loss": toy.loss_of(self.net, batch), "weight": len(batch[0])}

        def validation_step(self, batch):
            self.log("val", toy.loss_of(self.net, batch), batch_size=1, sync_dist=True)

        def configure_optimizers(self):
            optimizer, scheduler = adam(self.parameters(), fused=fused)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    if not members.pop("validates", False):
        del Base.validation_step
    return type("Module", (Base,), members)()


def manual(gate):
    """The members that turn a network_module to manual optimization, as the docs have it."""

    def training_step(self, batch):
        gate.backward(toy.loss_of(self.net, batch), weight=len(batch[0]))
        if (report := gate.step()) and not report.skipped:
            self.lr_schedulers().step()

    return {"automatic_optimization": False, "training_step": training_step}


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()]).tolist()


def large_batches(windows, limit):
    """The reference in float64: the weights after one plain step for each window, and the norms."""
    net = toy.network(torch.float64)
    optimizer, scheduler = adam(net.parameters())
    norms = []
    for window in windows:
        doubled = [tuple(part.double() for part in batch) for batch in window]
        norms.append(toy.large_batch_step(net, optimizer, doubled, limit)[1])
        scheduler.step()
    return weights(net), norms
