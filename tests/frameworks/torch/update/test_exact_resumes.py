"""Wherever a loop is left, saved or loaded, it goes on with the right batch, or refuses."""

import io
import math
import random
import signal
from contextlib import suppress
from itertools import chain, count, cycle, islice

import numpy as np
import pytest
import torch
from support.toy import Rig, stored
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from gradgate.torch import Gate

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
WAYS = ["train", "epoch"]
ROWS = torch.arange(24.0)[:, None] / 24


def updates(gate, way, loader, loss_of, **options):
    """What `train` yields, or the report of each `step`."""
    if way == "train":
        yield from gate.train(loader, loss_of, **options)
    for batch in gate.epoch(loader, **options) if way == "epoch" else ():
        gate.backward(loss_of(batch))
        yield gate.step()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("resume", [None, "skip", "positioned"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: tqdm(x, disable=True)], ids=["", "bar"])
def test_breaking_out_loses_no_batch_of_a_generator(way, resume, wrap):
    rig, stream = Rig(accumulate=2), (float(value) for value in range(100))
    for _ in range(3):
        list(islice(updates(rig.gate, way, wrap(stream), rig.toy, resume=resume), 5))
    assert rig.used == [[2 * step + 0.5] for step in range(15 if way == "train" else 7)]
    assert rig.gate.state_dict()["epochs"]["used"] == (30 if way == "train" else 15)


def _relay(stream):
    for value in stream:  # noqa: UP028 (yield from would close it)
        yield value


class _Source:
    def __init__(self, stream):
        self.stream, self.unrelated = stream, _OTHER

    def batches(self):
        return (yield from _relay(self.stream))


_OTHER = cycle([0.0])
WRAPPERS = {
    "islice": lambda stream: islice(stream, 50),
    "map": lambda stream: map(float, stream),
    "expression": lambda stream: (value for value in stream),
    "function": _relay,
    "counted": lambda stream: (value for _, value in zip(range(50), stream, strict=False)),
    "chain": chain,
    "inner bar": lambda stream: islice(tqdm(stream, file=io.StringIO()), 50),
    "method": lambda stream: _Source(stream).batches(),
    "callable": lambda stream: iter(lambda: next(stream), None),
}
STREAMS = {
    "generator": lambda: (float(value) for value in range(100)),
    "list": lambda: iter([float(value) for value in range(100)]),
    "loader": lambda: map(float, DataLoader(range(100))),
    "count": lambda: map(float, count()),
}


def feed_some(rig, loader, batches):
    for index, batch in enumerate(rig.gate.epoch(loader)):
        rig.feed(batch)
        if index == batches - 1:
            break


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_stream_in_a_new_wrapper_keeps_the_batch_that_was_read_ahead(wrapper, stream):
    rig, stream = Rig(accumulate=2), STREAMS[stream]()
    for _ in range(4):
        feed_some(rig, WRAPPERS[wrapper](stream), 3)
    assert rig.used == [[2 * step + 0.5] for step in range(6)]


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_new_stream_gets_no_batch_of_the_last(wrapper, stream):
    rig = Rig(accumulate=2)
    for _ in range(2):
        feed_some(rig, WRAPPERS[wrapper](STREAMS[stream]()), 3)
    assert rig.used == [[0.5], [1.0], [1.5]]


@pytest.mark.parametrize("shares", ["a log", "another stream"])
def test_a_new_generator_that_shares_something_else_starts_afresh(shares, tmp_path):
    def logged():
        for value in range(9):
            print(value, file=log)
            yield float(value)

    def paired():
        for value in [0.0, 1.0, 2.0, 3.0, 4.0]:
            yield value + next(_OTHER)

    rig = Rig(accumulate=2)
    with (tmp_path / "log").open("w") as log:
        for _ in range(2):
            feed_some(rig, logged() if shares == "a log" else paired(), 3)
    assert rig.used == [[0.5], [1.0], [1.5]]


def test_a_stream_that_the_user_has_positioned_gets_no_state_of_the_whole():
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(8))}).to_iterable_dataset()
    rig = Rig(accumulate=2)
    list(islice(rig.gate.train(rows, lambda row: rig.toy(float(row["x"]))), 2))
    list(rig.gate.train(rows.skip(4), lambda row: rig.toy(float(row["x"])), resume="positioned"))
    assert rig.used == [[0.5], [2.5], [4.5], [6.5]]


@pytest.mark.parametrize("wrap", [lambda stream: stream, WRAPPERS["islice"]])
def test_two_streams_that_take_turns_lose_no_batch(wrap):
    rig, streams = Rig(accumulate=6), [STREAMS["generator"](), map(float, range(100, 200))]
    for stream in streams * 6:
        feed_some(rig, wrap(stream), 1)
    assert rig.used == [[pytest.approx(51)], [pytest.approx(54)]]


def test_a_batch_that_was_given_and_not_used_comes_again():
    rig, stream = Rig(accumulate=2), iter([1.0, 2.0, 3.0])
    assert [next(rig.gate.epoch(stream)) for _ in range(2)] == [1, 1]


def test_a_window_that_failed_keeps_a_generators_batches():
    rig, stream = Rig(accumulate=2), (value for value in [1.0, 3.0, 5.0, 7.0])
    with pytest.raises(ZeroDivisionError):
        list(rig.gate.train(stream, lambda x: rig.toy(x + 0 / (x - 7))))
    list(rig.gate.train(stream, rig.toy, resume="skip"))
    assert rig.used == [[2], [6]]


def test_a_checkpoint_after_a_first_window_that_failed_has_the_epochs_order():
    def means(rig, count=None):
        reports = rig.gate.train(loader, lambda x: rig.toy(x.item()), resume="skip")
        list(islice(reports, count))
        return rig.used

    loader = DataLoader(ROWS, shuffle=True)
    torch.manual_seed(0)
    expected, rig, resumed = means(Rig(accumulate=2)), Rig(accumulate=2), Rig(accumulate=2)
    torch.manual_seed(0)
    with pytest.raises(ZeroDivisionError):
        list(rig.gate.train(loader, lambda _: 1 / 0))
    first = means(rig, 3)
    resumed.gate.load_state_dict(stored(rig.gate.state_dict()))
    assert first + means(resumed) == expected


def test_a_checkpoint_amid_the_batches_of_a_window_that_failed_loses_none():
    class Stream:
        place = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.place += 1
            return float(self.place)

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    rig, stream, resumed = Rig(accumulate=2), Stream(), Rig(accumulate=2)
    with pytest.raises(ZeroDivisionError):
        list(rig.gate.train(stream, lambda x: rig.toy(x + 0 / (x - 4))))
    feed_some(rig, stream, 1)
    resumed.gate.load_state_dict(stored(rig.gate.state_dict()))
    list(islice(updates(resumed.gate, "epoch", Stream(), resumed.toy, resume="skip"), 3))
    assert rig.used + resumed.used == [[1.5], [3.5], [5.5]]


def test_an_iterator_that_rewinds_itself_is_skipped_through():
    class Rewinding:
        def __iter__(self):
            self.values = iter([1.0, 2.0, 3.0])
            return self

        def __next__(self):
            return next(self.values)

    rig, loader = Rig(), Rewinding()
    next(rig.gate.train(loader, rig.toy))
    list(rig.gate.train(loader, rig.toy, resume="skip"))
    assert rig.used == [[1], [2], [3]]


def test_a_generator_cannot_be_taken_back():
    rig, stream = Rig(), (float(value) for value in range(9))
    reports = rig.gate.train(stream, rig.toy)
    next(reports)
    state = rig.gate.state_dict()
    next(reports)
    rig.gate.load_state_dict(state)
    with pytest.raises(ValueError, match=r"cannot go back.*resume='positioned'"):
        next(reports)
    next(rig.gate.train(stream, rig.toy, resume="positioned"))
    assert rig.used == [[0], [1], [2]]


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + np.random.normal() + random.random() + torch.rand(())


class Unsized:
    def __init__(self, loader, passes=1):
        self.loader, self.passes = loader, passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from self.loader


class ShuffledByHand:
    def __iter__(self):
        return iter(ROWS[random.sample(range(24), 24)][np.random.permutation(24)].split(4))


class Stateful:
    """A stream that starts afresh once it has ended."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 7:
            self.place += 1
            yield ROWS[3 * self.place : 3 * self.place + 3]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)  # its sampler takes its seed here
    return StatefulDataLoader(ROWS, 4, shuffle=True)


LOADERS = {
    "augmented": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "augmented, no length": lambda: Unsized(DataLoader(Augmented(), 4, shuffle=True)),
    "several passes": lambda: Unsized(DataLoader(ROWS, 8, shuffle=True), passes=3),
    "shuffled by hand": ShuffledByHand,
    "own generator": lambda: DataLoader(
        ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "stateful stream": Stateful,
    "torchdata": stateful,
}


class Script:
    """It has dropout and batch norm, and saves every state that a user can."""

    def __init__(self, loader, way, saved=None, resume="skip"):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        layers = [nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)]
        self.model, self.loader, self.way, self.resume = nn.Sequential(*layers), loader, way, resume
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.gate = Gate(self.model, optimizer, accumulate=4)
        self.parts = [self.gate, self.model, optimizer] + [loader] * hasattr(loader, "state_dict")
        if saved:
            self.load(saved)

    def state(self):
        states = stored([part.state_dict() for part in self.parts])
        return states, torch.get_rng_state(), random.getstate(), np.random.get_state()

    def load(self, saved):
        for part, state in zip(self.parts, stored(saved[0]), strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(saved[1])
        random.setstate(saved[2])
        np.random.set_state(saved[3])

    def loss(self, batch):
        return self.model(batch).square().mean()

    def steps(self):
        while self.gate.epochs < 2:
            yield from updates(self.gate, self.way, self.loader, self.loss, resume=self.resume)
            yield None

    def result(self):
        list(self.steps())
        values = [tensor.tolist() for tensor in self.model.state_dict().values()]
        return values, self.gate.updates, self.gate.batches


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "resume"),
    [*((kind, "skip") for kind in LOADERS), *((kind, "positioned") for kind in list(LOADERS)[-2:])],
)
def test_a_resume_from_anywhere_gives_the_same_bits(kind, resume, way):
    expected, script = Script(LOADERS[kind](), way).result(), Script(LOADERS[kind](), way)
    for place, saved in enumerate([script.state() for _ in script.steps()]):
        assert Script(LOADERS[kind](), way, saved, resume).result() == expected, place


class KnowsOnlyItsEpoch:
    epoch = 0

    def __iter__(self):
        yield from ROWS[np.random.default_rng(self.epoch).permutation(24)].split(4)
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class HasTheLengthOfItsRest(Stateful):
    def __len__(self):
        return 7 - self.place


def of_torchdata(data, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)
    return StatefulDataLoader(data, 4, **options)


def shuffled_in_a_buffer():
    import datasets

    stream = datasets.Dataset.from_dict({"x": ROWS.tolist()}).to_iterable_dataset(num_shards=2)
    stream = stream.shuffle(seed=0, buffer_size=8)
    return of_torchdata(stream, collate_fn=lambda rows: torch.tensor([r["x"] for r in rows]))


INEXACT = {
    "only its epoch": KnowsOnlyItsEpoch,
    "the length of its rest": HasTheLengthOfItsRest,
    "own generator": lambda: of_torchdata(
        ROWS, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "augmented": lambda: of_torchdata(Augmented(), shuffle=True),
    "shuffle buffer": shuffled_in_a_buffer,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", INEXACT)
def test_a_loader_whose_own_state_is_not_enough_and_is_left_to_the_gate(kind, way):
    def script(saved=None):
        made = Script(INEXACT[kind](), way)
        del made.parts[3:]
        if saved:
            made.load(saved)
        return made

    expected, first = script().result(), script()
    for place, saved in enumerate([first.state() for _ in first.steps()]):
        assert script(saved).result() == expected, place


def test_positioned_says_if_a_loaders_state_is_not_exact():
    script = Script(KnowsOnlyItsEpoch(), "train")
    next(script.steps())
    with pytest.warns(UserWarning, match="has not brought it back to the same batches"):
        Script(KnowsOnlyItsEpoch(), "train", script.state(), "positioned").result()


@pytest.mark.parametrize("wrap", [list, Unsized])
def test_two_gates_in_a_zip_that_were_saved_after_the_last_batch(wrap):
    def run(rigs, stop=None):
        while rigs[0].gate.epochs < 2:
            epochs = [rig.gate.epoch(wrap([1.0, 3.0]), resume="skip") for rig in rigs]
            for values in zip(*epochs, strict=False):
                for rig, value in zip(rigs, values, strict=True):
                    rig.gate.backward(rig.toy(value))
                    rig.gate.step()
                if rigs[0].gate.batches == stop:
                    return [stored(rig.gate.state_dict()) for rig in rigs]
        return [(rig.gate.epochs, rig.gate.batches) for rig in rigs]

    resumed = [Rig(), Rig()]
    for rig, state in zip(resumed, run([Rig(), Rig()], stop=2), strict=True):
        rig.gate.load_state_dict(state)
    assert run(resumed) == [(2, 4), (2, 4)]


@pytest.mark.parametrize("way", WAYS)
def test_persistent_workers_keep_their_order_between_epochs(way):
    def loader():
        return DataLoader(ROWS, 4, shuffle=True, num_workers=1, persistent_workers=True)

    script = Script(loader(), way)
    saved = next(script.state() for _ in script.steps() if script.gate.epochs)
    assert Script(loader(), way, saved).result() == Script(loader(), way).result()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["augmented", "stateful stream"])
@pytest.mark.parametrize(("saved_at", "loaded_at"), [(0, 1), (0, 3), (3, 0), (1, 1)])
def test_a_state_can_be_loaded_in_the_body_of_the_loop(way, kind, saved_at, loaded_at):
    first = Script(LOADERS[kind](), way)
    states = [first.state() for _ in first.steps()]
    script, later = Script(LOADERS[kind](), way), None
    for place, _ in enumerate(script.steps()):
        if place == loaded_at:
            script.load(states[saved_at])
        elif place == loaded_at + 1:
            later = script.state()
    assert script.result() == first.result() == Script(LOADERS[kind](), way, later).result()


def test_a_loader_whose_order_cannot_be_restored_is_refused():
    class Private:
        def __iter__(self):
            return iter(ROWS[np.random.default_rng().permutation(24)].split(4))

    script = Script(Private(), "train")
    next(steps := script.steps())
    with pytest.raises(ValueError, match="its batch 3 is not the one that it gave then"):
        Script(Private(), "train", script.state()).result()
    steps.close()


def test_the_same_rows_with_other_noise_get_a_warning():
    class Private(Augmented):
        def __getitem__(self, index):
            return ROWS[index] + np.random.default_rng().random()

    script = Script(DataLoader(Private(), 4, shuffle=True), "train")
    next(script.steps())
    with pytest.warns(UserWarning, match="has its order back, but not all its values"):
        Script(script.loader, "train", script.state()).result()


def test_a_stateful_loader_and_a_state_that_does_not_know_of_it():
    rig = Rig()
    next(rig.gate.train([1.0] * 7, rig.toy))
    with pytest.raises(ValueError, match=r"has a state of its own.*resume='positioned'"):
        next(rig.gate.train(Stateful(), rig.toy, resume="skip"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["augmented", "augmented, no length"])
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("at", [0, 2, 4, 5, 7])
def test_a_run_that_is_interrupted_in_a_pass(way, kind, where, at):
    def interrupt(*_):
        if next(calls) == at:
            raise KeyboardInterrupt

    script, calls = Script(LOADERS[kind](), way), iter(range(99))
    if where == "forward":
        script.model[-1].register_forward_hook(interrupt)
    else:
        script.model[0].weight.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        script.result()
    saved, in_place = script.state(), script.result()
    assert in_place == Script(LOADERS[kind](), way).result()
    assert in_place == Script(LOADERS[kind](), way, saved).result()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("at", [1, 10, 18, 29])
def test_a_handler_that_saves_while_the_loader_draws(way, sized, at):
    class Signalling(Augmented):
        def __getitem__(self, index):
            row = super().__getitem__(index)
            if next(reads, None) == at:
                signal.raise_signal(signal.SIGTERM)
            return row

    def loader():
        inner = DataLoader(Signalling(), 4, shuffle=True)
        return inner if sized else Unsized(inner)

    script, reads, saved = Script(loader(), way), iter(range(at + 1)), []
    found = signal.signal(signal.SIGTERM, lambda *_: saved.append(script.state()))
    try:
        expected = script.result()
    finally:
        signal.signal(signal.SIGTERM, found)
    assert Script(loader(), way, *saved).result() == expected


def test_a_state_from_the_middle_of_a_held_windows_passes_is_refused():
    rig = Rig()
    with pytest.raises(RuntimeError, match="in the middle of a window's passes"):
        rig.gate.update([1.0], lambda x: rig.gate.state_dict())


def test_a_loop_that_goes_on_after_a_failed_pass_is_not_taken_back():
    rig = Rig(accumulate=2)
    for value in rig.gate.epoch([1.0, math.inf, 3.0, 5.0, 7.0]):
        loss = rig.toy(value)
        loss.register_hook(lambda _, value=value: None if math.isfinite(value) else 1 / 0)
        with suppress(ZeroDivisionError):
            rig.gate.backward(loss)
            rig.gate.step()
    assert rig.used == [[4], [7]]
