"""Whole runs under a random combination of a gate's options, and a plain loop in float64.

`draw` makes a `Case` from a seed, `run` trains it through a gate, and `reference` trains it by
hand. A new option gets a field, a line in `draw`, and its meaning in `reference`.
"""

import dataclasses
import math
import random
import zlib
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

import gradgate
from gradgate.torch import Gate, optim
from gradgate.torch._diagnosis import lockstep
from gradgate.torch._gate import turns, window_sums
from support.parallel import WRAPS, weights_of
from support.toy import stored

MARK = 7.0
"""A batch that starts with this has a finite loss, and NaN in its gradients."""
LIMIT, BOUND = 0.7, 0.2
CLIPS = {"none": None, "norm": LIMIT, "value": gradgate.Value(BOUND)}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}),
    "our sgd": (optim.SGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}),
    "adamw": (torch.optim.AdamW, torch.optim.AdamW, {"lr": 0.02, "eps": 1e-3}),
    "our adamw": (optim.AdamW, torch.optim.AdamW, {"lr": 0.02, "eps": 1e-3}),
}


@dataclasses.dataclass
class Case:
    seed: int
    wrap: str | None = None
    loop: str = "train"
    counts: tuple = (4,)
    """The batches in each rank's epoch."""
    epochs: int = 1
    window: int = 1
    budget: bool = False
    """Whether `window` is a weight."""
    weights: str = "rows"
    several_losses: bool = False
    on_nonfinite: str = "skip"
    faults: tuple = ()
    """Each is a rank, a batch, and "data" or "backward"."""
    capacity: int | None = None
    """The rows that fit into memory, under `split=True`."""
    clip: str = "none"
    optimizer: str = "sgd"
    dtype: str = "float64"
    scaler: bool = False
    explain: bool = False
    health: int | None = None
    stop: int | None = None
    """The run is saved and resumed after its loop's body has run so often."""
    loader: str = "list"
    remembers: bool = False
    """Whether the model has a state that each pass changes."""
    metrics: bool = False
    own_rule: bool = False
    """Whether a rule of the user's, with a state, follows the clip."""
    to_updates: bool = False
    """Whether `train` runs all epochs in one call, by `updates=`."""
    recover: bool = False
    """No run here has bad weights, so it must change nothing."""


def draw(seed, wrap=None):
    dice = random.Random(f"{seed} {wrap}")
    pick = dice.choice

    def chance(probability):
        return dice.random() < probability

    case = Case(seed, wrap, pick(["backward", "train", "train", "update"]))
    held, count = case.loop != "backward", dice.randint(1, 9)
    uneven = wrap is not None and (held or wrap != "FSDP2") and chance(0.3)
    case.counts = (count,) if wrap is None else (count, dice.randint(1, 9) if uneven else count)
    case.epochs, case.weights = pick([1, 2]), pick(["rows", "rows", "equal"])
    case.budget = case.loop != "update" and chance(0.25)
    case.window = dice.randint(1, 12 if case.budget and case.weights == "rows" else 4)
    case.several_losses = held and chance(0.3)
    case.on_nonfinite = pick(["skip", "drop", "drop"])
    places = {(dice.randrange(len(case.counts)), dice.randrange(9)) for _ in range(pick([0, 2, 4]))}
    case.faults = tuple((*place, pick(["data", "backward"])) for place in sorted(places))
    if held and wrap != "FSDP2" and chance(0.3):
        case.capacity = dice.randint(1, 4)
    case.clip, case.optimizer = pick(list(CLIPS)), pick(list(OPTIMIZERS))
    case.dtype = pick(["float64", "float64", "float32"])
    case.scaler, case.health = chance(0.3), pick([None, None, 1, 2])
    case.explain = held and chance(0.25)
    if chance(0.6) and (held or not uneven):
        case.stop = dice.randint(1, count * case.epochs if not held else 4)
    case.loader = pick(list(LOADERS))
    if chance(0.4) and case.weights == "rows":
        case.weights, case.window = "loss", case.window * (1 + case.budget)
    case.remembers = held and case.capacity is None and chance(0.3)
    case.metrics, case.own_rule = chance(0.3), chance(0.3)
    case.to_updates = case.loop == "train" and not case.faults and chance(0.5)
    case.recover = chance(0.3)
    return case


@dataclasses.dataclass(frozen=True)
class Fading(gradgate.Rule):
    def start(self):
        return {"count": 0}

    def factor(self, seen, state):
        return 0.9 ** state["count"], {"count": state["count"] + 1}


# The data and the model.


def data_of(case, rank, dtype):
    generator = torch.Generator().manual_seed(2 * case.seed + rank)
    data = []
    for index in range(case.counts[rank]):
        rows = int(torch.randint(1, 6, (), generator=generator))
        inputs, targets = (torch.randn(rows, n, generator=generator).to(dtype) for n in (4, 2))
        if fault := fault_of(case, rank, index):
            inputs[0, 0] = math.nan if fault == "data" else MARK
        labelled = torch.rand(rows, generator=generator) < 0.6
        data.append({"inputs": inputs, "targets": targets, "labelled": labelled})
    return data


def fault_of(case, rank, index):
    return next((kind for *place, kind in case.faults if place == [rank, index]), None)


class Stream:
    """It has no length."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        for batch in self.data:
            yield {key: value.clone() for key, value in batch.items()}


class Refilling(Stream):
    """It writes each batch into the same dict and the same memory."""

    def __iter__(self):
        memory, batch = {}, {}
        for each in self.data:
            for key, value in each.items():
                whole = memory.setdefault(key, value.new_zeros(5, *value.shape[1:]))
                batch[key] = whole[: len(value)].copy_(value)
            yield batch


class Stateful(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.data):
            self.place += 1
            yield self.data[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Resetting(Stream):
    """It is its own iterator, and each ``iter`` rewinds it."""

    def __iter__(self):
        self.batches = super().__iter__()
        return self

    def __next__(self):
        return next(self.batches)


LOADERS = {"list": list, "stream": Stream, "refilling": Refilling, "stateful": Stateful}
LOADERS["resetting"] = Resetting


class Remembering(torch.nn.Tanh):
    """It carries a count and a mean from one batch to the next, in plain attributes."""

    def __init__(self):
        super().__init__()
        self.memory = {"count": 0, "mean": 0.0}

    def forward(self, hidden):
        outputs = super().forward(hidden + self.memory["mean"] + self.memory["count"] / 10)
        self.memory.update(count=self.memory["count"] + 1, mean=hidden.detach().mean())
        return outputs


def model_of(case, dtype):
    torch.manual_seed(case.seed)
    layers = [
        torch.nn.Linear(4, 6),
        (Remembering if case.remembers else torch.nn.Tanh)(),
        torch.nn.Linear(6, 2),
    ]
    return torch.nn.Sequential(*layers).to(dtype)


def losses_of(case, model, batch):
    inputs, labelled = batch["inputs"], batch["labelled"]
    outputs = model(inputs)
    errors = outputs - batch["targets"]
    trap = (outputs.sum() * 0 + (inputs[:, 0] != MARK).all()).sqrt()
    losses = {"all": errors.square().mean() + (trap - trap.detach())}
    if case.several_losses:
        count = labelled.sum() if case.weights == "rows" else len(labelled)
        losses["labelled"] = (errors[:, 0].cos() * labelled).sum() / count
    return losses


def weights_of_losses(case, batch):
    counts = {"all": len(batch["inputs"]), "labelled": int(batch["labelled"].sum())}
    keys = list(counts)[: 1 + case.several_losses]
    if case.weights == "loss":  # the first is a mean over two columns
        return dict.fromkeys(keys, 2 * counts["all"])
    return {key: counts[key] if case.weights == "rows" else 1 for key in keys}


# By hand.


def windows_of(case):
    """Each window of an epoch, as a list of ranks, batches and faults."""
    data = [data_of(case, rank, torch.float64) for rank in range(len(case.counts))]
    windows, filled = [[]], 0
    for index in range(max(case.counts)):
        if filled >= case.window:
            windows, filled = [*windows, []], 0
        for rank, batches in enumerate(data):
            if index < len(batches):
                fault = fault_of(case, rank, index)
                windows[-1].append((rank, batches[index], fault))
                dropped_at_once = case.loop == "backward" and is_dropped(case, fault)
                if case.budget and not dropped_at_once:
                    filled += weights_of_losses(case, batches[index])["all"]
        filled += not case.budget
    return windows


def is_dropped(case, fault):
    droppable = ["data"] if case.loop == "backward" else ["data", "backward"]
    return case.on_nonfinite == "drop" and fault in droppable


def reference(case):
    """The final weights, and each window's loss, norm and metric, or None if it is skipped."""
    model = model_of(case, torch.float64)
    _, kind, options = OPTIMIZERS[case.optimizer]
    optimizer = kind(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    results, memories = [], [{"count": 0, "mean": 0.0} for _ in case.counts]

    def losses_on(rank, batch):
        model[1].memory = memories[rank]
        return losses_of(case, model, batch)

    for window in windows_of(case) * case.epochs:
        kept = [
            (rank, batch, fault) for rank, batch, fault in window if not is_dropped(case, fault)
        ]
        if not kept or any(fault for *_, fault in kept):
            results.append(None)
            continue
        weights = [weights_of_losses(case, batch) for _, batch, _ in kept]
        loss = sum(
            each * weight[key] / sum(other[key] for other in weights)
            for (rank, batch, _), weight in zip(kept, weights, strict=True)
            for key, each in losses_on(rank, batch).items()
            if weight[key]
        )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
        for parameter in model.parameters():
            if case.clip == "norm":
                parameter.grad *= min(1, LIMIT / norm)
            elif case.clip == "value":
                parameter.grad.clamp_(-BOUND, BOUND)
            parameter.grad *= 0.9 ** sum(map(bool, results)) if case.own_rule else 1
        optimizer.step()
        scheduler.step()
        shares = torch.tensor([weight["all"] for weight in weights], dtype=torch.float64)
        means = torch.stack([batch["targets"].mean() for _, batch, _ in kept])
        results.append(
            [loss.item(), norm, *[(shares @ means / shares.sum()).item()] * case.metrics]
        )
    return weights_of(model), results


# Through a gate.


class Process:
    """What a training script makes when it starts."""

    def __init__(self, case, rank, saved=None):
        self.case, dtype = case, getattr(torch, case.dtype)
        self.model = model_of(case, dtype)
        self.memory = getattr(self.model[1], "memory", {})
        self.memory.update(saved[0] if saved else {})
        if case.wrap:
            self.model = WRAPS[case.wrap](self.model)
        kind, _, options = OPTIMIZERS[case.optimizer]
        optimizer = kind(self.model.parameters(), **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=case.scaler)
        self.reports = []
        self.gate = Gate(
            self.model,
            optimizer,
            clip=[*filter(None, [CLIPS[case.clip]]), Fading()]
            if case.own_rule
            else CLIPS[case.clip],
            accumulate=gradgate.Budget(case.window) if case.budget else case.window,
            scaler=scaler,
            scheduler=scheduler,
            on_nonfinite=case.on_nonfinite,
            on_skip=self.reports.append,
            on_update=self.reports.append,
            explain=case.explain,
            health=case.health,
            recover=case.recover and gradgate.Recover(every=2),
        )
        self.loader = LOADERS[case.loader](data_of(case, rank, dtype))
        self.parts = [self.model, optimizer, scheduler, scaler, self.gate]
        for part, state in zip(self.parts, saved[1:] if saved else (), strict=False):
            part.load_state_dict(state)

    def state(self):
        *others, gate = (part.state_dict() for part in self.parts)
        return [dict(self.memory), *others, stored(gate)]

    def loss_of(self, batch):
        losses = losses_of(self.case, self.model, batch)
        if len(batch["inputs"]) > (self.case.capacity or math.inf):
            raise torch.OutOfMemoryError
        loss = losses if self.case.several_losses else losses["all"]
        return (loss, {"target": batch["targets"].mean()}) if self.case.metrics else loss

    def weight(self, batch):
        weights = weights_of_losses(self.case, batch)
        return weights if self.case.several_losses else weights["all"]

    def loop(self):
        """Yields wherever a script could save."""
        case, gate = self.case, self.gate
        weight = {"rows": self.weight, "equal": 1, "loss": None}[case.weights]
        options = {"weight": weight, "split": case.capacity is not None}
        if case.loop == "update":
            windows = -(-max(case.counts) // case.window)
            for step in range(gate.updates + gate.skips, windows * case.epochs):
                start = step % windows * case.window
                batches = (b for i, b in enumerate(self.loader) if 0 <= i - start < case.window)
                yield gate.update(batches, self.loss_of, **options)
        if case.to_updates:
            updates = len(windows_of(case)) * case.epochs
            yield from gate.train(self.loader, self.loss_of, updates=updates, **options)
            return
        for _ in range(gate.epochs, case.epochs) if case.loop == "train" else ():
            yield from gate.train(self.loader, self.loss_of, resume="skip", **options)
        for _ in range(gate.epochs, case.epochs) if case.loop == "backward" else ():
            for batch in gate.epoch(self.loader, resume="skip"):
                loss, metrics = self.loss_of(batch) if case.metrics else (self.loss_of(batch), None)
                size = weight(batch) if callable(weight) else weight
                gate.backward(loss, weight=size, metrics=metrics)
                yield gate.step()


def run(rank, case):
    """The final weights, the reports, the state at the stop, and the collectives in order."""
    with noting_collectives() as collectives:
        process, reports, state = Process(case, rank), [], None
        for count, _ in enumerate(process.loop(), start=1):
            if count == case.stop:
                saved, reports = process.state(), process.reports
                process, state = Process(case, rank, saved), saved[-1]
                list(process.loop())
                break
    return {
        "weights": weights_of(process.model),
        "reports": [report.as_dict() for report in reports + process.reports],
        "state": plain(state),
        "collectives": f"{len(collectives)}, {zlib.crc32(' '.join(collectives).encode()):x}",
    }


def check(case, results):
    """`results` has what `run` returned on each rank."""
    weights, expected = reference(case)
    tolerance = 1e-10 if case.dtype == "float64" else 2e-5
    for result in results:
        assert result["weights"] == results[0]["weights"], case
        found = [
            None if r["skipped"] else [r["loss"], r["norm"], *r.get("metrics", {}).values()]
            for r in result["reports"]
        ]
        torch.testing.assert_close(
            [result["weights"], found],
            [weights, expected],
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text: f"{text}\n{case}",
        )


@contextmanager
def noting_collectives():
    names = []

    def noting(name, function):
        return lambda *args, **kwargs: names.append(name) or function(*args, **kwargs)

    def as_one(function):
        """These stand for PyTorch's all_gather_object, whose own collectives were not recorded."""

        def call(*arguments):
            start, result = len(names), function(*arguments)
            names[start:] = ["all_gather_object"] * (len(names) > start)
            return result

        return call

    with ExitStack() as stack:
        for name in ("all_reduce", "all_gather", "broadcast"):
            stack.enter_context(mock.patch.object(dist, name, noting(name, getattr(dist, name))))
        exchange = noting("all_gather", dist.all_to_all_single)  # which stands for one on gloo
        stack.enter_context(mock.patch.object(dist, "all_to_all_single", exchange))
        for module, name in (
            (lockstep, "gather_objects"),
            (turns, "first_given"),
            (window_sums, "first_given"),
        ):
            stack.enter_context(mock.patch.object(module, name, as_one(getattr(module, name))))
        yield names


def plain(value):
    """As JSON has it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value
