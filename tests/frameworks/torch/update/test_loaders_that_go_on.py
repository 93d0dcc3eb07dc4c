"""A loader that is no iterator may go on where it was left, or start again. No batch is lost."""

import io
import queue
import random
import socket
import time
import weakref
from collections import deque
from itertools import count, islice
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from support.toy import Rig
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

VALUES = [float(value) for value in range(60)]


class Kept(IterableDataset):
    def __init__(self):
        self.stream = (value for value in VALUES)

    def __iter__(self):
        for value in self.stream:  # noqa: UP028 (yield from would close it)
            yield value


class Returned(Kept):
    def __iter__(self):
        return self.stream


class Packing(Kept):
    """Its buffer has the same length at every third read."""

    def __iter__(self):
        self.buffer = getattr(self, "buffer", [])
        while True:
            self.buffer = self.buffer or list(islice(self.stream, 3))
            yield self.buffer.pop(0)


class Cursor(IterableDataset):
    def __init__(self):
        self.state = {"place": 0}

    def __iter__(self):
        while (place := self.state["place"]) < len(VALUES):
            self.state["place"] += 1
            yield VALUES[place]


class Refilling(Cursor):
    def __init__(self):
        super().__init__()
        self.buffer = torch.zeros(20_000, dtype=torch.float64)

    def __iter__(self):
        return map(self.buffer.fill_, super().__iter__())


class InTensor:
    def __init__(self):
        self.place = torch.tensor(0)

    def __iter__(self):
        while self.place < len(VALUES):
            yield VALUES[self.place.add_(1) - 1]


class Sharded:
    """Its place goes back to 0 at the end of each shard."""

    def __init__(self):
        self.shard, self.place = "0", 0

    def __iter__(self):
        while True:
            value = VALUES[4 * int(self.shard) + self.place]
            if not (place := (self.place + 1) % 4):
                self.shard = str(int(self.shard) + 1)
            self.place = place
            yield value


class Popping:
    def __init__(self):
        self.left = deque(VALUES)

    def __iter__(self):
        while self.left:
            yield self.left.popleft()


class Queued:
    def __init__(self):
        self.queue = queue.Queue()
        for value in [*VALUES, None]:
            self.queue.put(value)

    def __iter__(self):
        return iter(self.queue.get_nowait, None)


class Lines:
    def __init__(self):
        self.file = io.BufferedReader(io.BytesIO("\n".join(map(str, VALUES)).encode()))

    def __iter__(self):
        return map(float, self.file)


def closure():
    stream = iter(VALUES)

    class Closure:
        def __iter__(self):
            return (value for value in stream)

    return Closure()


def sampled():
    class Sampler:
        indices = None

        def __iter__(self):
            self.indices = self.indices or count()
            return islice(self.indices, 40)

    return DataLoader(VALUES, batch_size=None, sampler=Sampler())


GOING_ON = [
    Kept,
    Returned,
    Packing,
    Cursor,
    Refilling,
    InTensor,
    Popping,
    Queued,
    Lines,
    closure,
    sampled,
]
GOING_ON += [lambda: DataLoader(Kept(), None), lambda: DataLoader(Cursor(), None)]


def value_of(batch):
    return float(torch.as_tensor(batch).flatten()[0])


def feed_some(rig, loader, batches, **options):
    """Returns the values that the loop was given."""
    given = []
    for batch in rig.gate.epoch(loader, **options):
        given.append(value_of(batch))
        rig.feed(given[-1])
        if len(given) == batches:
            break
    return given


@pytest.mark.parametrize("resume", [None, "skip", "positioned"])
@pytest.mark.parametrize("make", GOING_ON)
@pytest.mark.parametrize("batches", [1, 3])
def test_a_break_loses_no_batch(make, resume, batches):
    rig, loader = Rig(accumulate=2), make()
    for _ in range(6):
        feed_some(rig, loader, batches, resume=resume)
    assert rig.used == [[2 * step + 0.5] for step in range(3 * batches)]


@pytest.mark.parametrize("resume", [None, "skip", "positioned"])
@pytest.mark.parametrize("make", GOING_ON)
@pytest.mark.parametrize("bad", [1, 7])
def test_a_window_that_failed_comes_again(make, resume, bad):
    rig, loader = Rig(accumulate=3), make()
    with pytest.raises(ZeroDivisionError):
        list(rig.gate.train(loader, lambda x: rig.toy(value_of(x) + 0 / (value_of(x) - bad))))
    reports = rig.gate.train(loader, lambda x: rig.toy(value_of(x)), weight=1, resume=resume)
    list(islice(reports, 5 - bad // 3))
    assert rig.used == [[pytest.approx(3 * step + 1)] for step in range(5)]


@pytest.mark.parametrize("make", GOING_ON)
def test_training_in_stages_goes_on(make):
    rig, loader = Rig(accumulate=2), make()
    for updates in (2, 5, 6):
        list(rig.gate.train(loader, lambda x: rig.toy(value_of(x)), updates=updates))
    assert rig.used == [[2 * step + 0.5] for step in range(6)]


def _relay(loader):
    for batch in loader:  # noqa: UP028 (yield from would close a stream)
        yield batch


@pytest.mark.parametrize("resume", [None, "positioned"])
@pytest.mark.parametrize("wrap", [iter, _relay, lambda x: map(value_of, islice(x, 30))])
@pytest.mark.parametrize("make", [Kept, Cursor, Sharded, Queued, GOING_ON[-1]])
def test_a_new_iterator_around_it_loses_no_batch(make, wrap, resume):
    rig, loader = Rig(accumulate=2), make()
    for _ in range(6):
        feed_some(rig, wrap(loader), 3, resume=resume)
    assert rig.used == [[2 * step + 0.5] for step in range(9)]


@pytest.mark.parametrize("batches", range(1, 10))
def test_a_break_at_the_end_of_a_shard_loses_no_batch(batches):
    rig, loader = Rig(accumulate=100), Sharded()
    assert feed_some(rig, loader, batches) + feed_some(rig, loader, 9) == VALUES[: batches + 9]


def test_a_skip_that_is_refused_loses_no_batch():
    rig, loader = Rig(accumulate=100), Sharded()
    given = feed_some(rig, loader, 7)
    with pytest.raises(ValueError, match="its first batch is not"):
        feed_some(rig, loader, 5, resume="skip")
    assert given + feed_some(rig, loader, 5, resume="positioned") == VALUES[:12]


@pytest.mark.parametrize("resume", [None, "positioned"])
def test_one_that_moves_on_after_its_batch_gives_each_once(resume):
    class Late(Cursor):
        def __iter__(self):
            while True:
                yield VALUES[self.state["place"]]
                self.state["place"] += 1

    rig, loader = Rig(accumulate=3), Late()
    with pytest.raises(ZeroDivisionError):
        list(rig.gate.train(loader, lambda x: rig.toy(x + 0 / (x - 4))))
    list(islice(rig.gate.train(loader, rig.toy, resume=resume), 2))
    assert rig.used == [[pytest.approx(mean)] for mean in (1, 4, 7)]


def test_two_that_take_turns_each_in_a_new_data_loader_lose_no_batch():
    rig, datasets, given = Rig(accumulate=100), [Kept(), Cursor()], []
    for dataset in datasets * 4:
        given += feed_some(rig, DataLoader(dataset, None), 2)
    assert given == [value + half for value in (0, 2, 4, 6) for half in (0, 1, 0, 1)]


@pytest.mark.parametrize("make", [Kept, Cursor, Popping])
def test_the_last_batch_of_a_stream_is_kept_too(make):
    rig, loader = Rig(accumulate=2), make()
    assert feed_some(rig, loader, 59) + feed_some(rig, loader, 9) == VALUES
    assert rig.used[-1] == [58.5]


@pytest.fixture
def served(tmp_path):
    """Makes a loader whose place is in a file, as it might be on a server."""

    class Served(IterableDataset):
        def __init__(self, noise=float, path=tmp_path / "place"):
            self.path, self.noise = path, noise
            path.write_text("0")

        def __iter__(self):
            self.connection, self.started_at = Path(self.path), time.perf_counter()
            while (place := int(self.path.read_text())) < len(VALUES):
                self.path.write_text(str(place + 1))
                self.read_at = time.perf_counter()
                yield VALUES[place] + self.noise() / 2

    return Served


@pytest.mark.parametrize("resume", [None, "positioned"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(x, None)])
@pytest.mark.parametrize("batches", [1, 3, 59])
def test_one_whose_place_is_outside_loses_no_batch(served, wrap, resume, batches):
    rig, loader = Rig(accumulate=100), wrap(served())
    given = [x for _ in range(5) for x in feed_some(rig, loader, batches, resume=resume)]
    assert given == VALUES[: 5 * batches]


@pytest.mark.parametrize("resume", [None, "skip", "positioned"])
def test_one_whose_place_is_outside_gets_its_failed_window_again(served, resume):
    rig, loader = Rig(accumulate=3), served()
    with pytest.raises(ZeroDivisionError):
        list(rig.gate.train(loader, lambda x: rig.toy(x + 0 / (x - 1))))
    list(islice(rig.gate.train(loader, rig.toy, resume=resume), 2))
    assert rig.used == [[pytest.approx(1)], [pytest.approx(4)]]


def test_one_whose_place_is_outside_is_not_skipped_through(served):
    rig, loader = Rig(accumulate=100), served(random.random)
    given = feed_some(rig, loader, 7)
    with pytest.raises(ValueError, match=r"its first batch is not.*positioned"):
        feed_some(rig, loader, 5, resume="skip")
    given += feed_some(rig, loader, 5, resume="positioned")
    assert list(map(int, given)) == VALUES[:12]


def test_one_that_keeps_a_connection_loses_no_batch_though_it_draws():
    class Connected:
        def __iter__(self):
            while True:
                yield self.socket.recv(1)[0] + random.random()

    rig, loader = Rig(accumulate=100), Connected()
    server, loader.socket = socket.socketpair()
    with server, loader.socket:
        server.sendall(bytes(range(60)))
        given = [value for _ in range(4) for value in feed_some(rig, loader, 3)]
    assert list(map(int, given)) == VALUES[:12]


def test_batches_that_look_alike_are_kept_too():
    """As those on an accelerator do."""

    class Hidden(Cursor):
        def __iter__(self):
            return ((torch.empty(2, device="meta"), x.__float__) for x in super().__iter__())

    rig, loader = Rig(accumulate=2), Hidden()
    for _ in range(6):
        for _, value in islice(rig.gate.epoch(loader), 1):
            rig.feed(value())
    assert rig.used == [[0.5], [2.5], [4.5]]


class Counting:
    """It counts what it has given, and shuffles by the global generator, or not at all."""

    def __init__(self, shuffles=False):
        self.seen, self.shuffles = 0, shuffles

    def __iter__(self):
        for value in random.sample(VALUES, len(VALUES)) if self.shuffles else VALUES:
            self.seen += 1
            yield value


class Reshuffling:
    """It keeps its place in an attribute, and shuffles in place the array that it gives out."""

    def __init__(self):
        self.rows, self.rng = np.repeat(VALUES, 10_000).reshape(60, -1), np.random.default_rng(0)
        self.epoch = 0

    def __iter__(self):
        self.rng.shuffle(self.rows)
        self.epoch += 1
        for place, row in enumerate(self.rows):
            self.place = place
            yield row


class Wrapping:
    def __init__(self):
        self.loader = DataLoader(VALUES, None, shuffle=True, generator=torch.Generator())

    def __iter__(self):
        self.batches = iter(self.loader)
        return (batch for batch in self.batches)


class Resetting:
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == len(VALUES):
            raise StopIteration
        self.place += 1
        return VALUES[self.place - 1]


class Rewinding(Lines):
    def __iter__(self):
        self.file.seek(0)
        return super().__iter__()


@pytest.mark.parametrize("make", [Counting, Reshuffling, Wrapping, Rewinding, Resetting])
@pytest.mark.parametrize("batches", [1, 2, 7])
def test_one_that_starts_again_gives_what_it_gives_a_plain_loop(make, batches):
    rig, loader, plain = Rig(accumulate=100), make(), make()
    for _ in range(4):
        assert feed_some(rig, loader, batches) == list(map(value_of, islice(plain, batches)))


class Ordered(IterableDataset):
    """It keeps no place, and starts in the order that a function gives."""

    def __init__(self, order, values):
        self.order, self.values, self.epoch = order, values, 0

    def __iter__(self):
        return (self.values[index] for index in self.order(self))


def _in_order(loader):
    return range(60)


def _shuffle(loader):
    loader.values[:] = loader.values[::-1] if type(loader.values) is list else loader.values[_TURN]


_TURN = [*range(7, 60), *range(7)]
STARTS = {
    "python": (lambda _: random.sample(range(60), 60), id),
    "numpy": (lambda _: np.random.permutation(60), id),
    "torch": (lambda _: torch.randperm(60), id),
    "sampler": (lambda x: RandomSampler(x.values), id),
    "own generator": (lambda x: vars(x).setdefault("rng", random.Random(0)).sample(_TURN, 60), id),
    "epoch": (lambda x: np.roll(range(60), x.epoch), lambda x: setattr(x, "epoch", x.epoch + 1)),
    "shuffled by the program": (_in_order, _shuffle),
    "replaced": (_in_order, lambda x: setattr(x, "values", [float(v) + 1 for v in x.values])),
}


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(x, None)])
@pytest.mark.parametrize(("order", "between"), STARTS.values(), ids=STARTS)
def test_one_that_starts_in_a_new_order_gets_no_extra_batch(order, between, wrap, kind):
    def run(take):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        loader, given = wrap(dataset := Ordered(order, kind(VALUES))), []
        for _ in range(3):
            given.append(take(loader))
            between(dataset)
        return given

    rig = Rig(accumulate=100)
    assert run(lambda x: feed_some(rig, x, 3)) == run(lambda x: list(map(value_of, islice(x, 3))))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DataLoader(x, None)])
def test_a_hugging_face_stream_that_is_told_its_epoch_gets_no_extra_batch(wrap):
    def run(take):
        stream = datasets.Dataset.from_dict({"x": VALUES}).to_iterable_dataset(2)
        loader, given = wrap(stream := stream.shuffle(0, buffer_size=5)), []
        for epoch in range(3):
            stream.set_epoch(epoch)
            given.append([float(batch["x"]) for batch in islice(take(loader), 3)])
        return given

    assert run(Rig(accumulate=100).gate.epoch) == run(iter)


@pytest.mark.parametrize("shuffles", [False, True])
def test_one_that_counts_and_starts_again_is_skipped_through(shuffles):
    random.seed(0)
    expected, rig, loader = list(Counting(shuffles)), Rig(accumulate=4), Counting(shuffles)
    random.seed(0)
    given = [value for _ in range(3) for value in feed_some(rig, loader, 5, resume="skip")]
    assert given == expected[:15]


def test_one_that_the_user_has_put_back_gives_no_batch_twice():
    class Noisy(Cursor):
        def __iter__(self):
            return (value + random.random() / 2 for value in super().__iter__())

    rig, loader = Rig(accumulate=4), Noisy()
    given = feed_some(rig, loader, 5)
    loader.state["place"] = 5
    given += feed_some(rig, loader, 5, resume="positioned")
    assert list(map(int, given)) == list(range(10))


@pytest.mark.parametrize("stages", [[30], [1, 2, 30], [7, 30]])
def test_an_iterator_that_resets_itself_gives_each_batch_once(stages):
    rig, loader = Rig(accumulate=2), Resetting()
    for updates in stages:
        list(rig.gate.train(loader, rig.toy, updates=updates))
    assert rig.used == [[2 * step + 0.5] for step in range(30)]


@pytest.mark.parametrize("wrap", [lambda x: x, iter])
def test_looking_at_a_loader_runs_none_of_its_code_and_keeps_nothing_alive(wrap):
    class Settings(dict):
        def __getattr__(self, name):
            raise KeyError(name)

    class Loader:
        def __init__(self):
            self.settings, self.gone = Settings(a=1), weakref.proxy(torch.zeros(1))
            self.settings.name, self.shards = "a", []

        def __iter__(self):
            for value in VALUES[: len(self.settings) + 9]:
                shard = np.full(3, value)
                self.shards.append(weakref.ref(shard))
                yield float(shard[0])
            assert self.gone is not None

    rig, loader = Rig(accumulate=2), Loader()
    for batch in rig.gate.epoch(wrap(loader)):
        rig.feed(batch)
        assert sum(shard() is not None for shard in loader.shards) <= 1
    assert rig.used == [[2 * step + 0.5] for step in range(5)]


class Epochs(IterableDataset):
    """Each pass gives the next four values, or with `starts_again` the first four."""

    def __init__(self, place=0, starts_again=False):
        self.place, self.starts_again = place, starts_again

    def __iter__(self):
        self.place *= not self.starts_again
        for _ in range(4):
            self.place += 1
            yield VALUES[self.place]


def after_two_epochs(stream):
    rig, resumed = Rig(), Rig()
    for _ in range(2):
        list(rig.gate.train(stream, rig.model))
    resumed.gate.load_state_dict(rig.gate.state_dict())
    return resumed


def test_a_stream_that_went_on_and_is_resumed_at_its_first_batch_is_refused():
    rig = after_two_epochs(Epochs())
    with pytest.raises(ValueError, match=r"very first batch again.*state_dict"):
        list(rig.gate.train(Epochs(), rig.model, resume="skip"))
    assert not rig.used


@pytest.mark.parametrize(
    ("saved", "loader", "resume", "first"),
    [
        (Epochs(), Epochs(place=8), "skip", 9),
        (Epochs(), Epochs(), "positioned", 1),
        (Epochs(starts_again=True), Epochs(starts_again=True), "skip", 1),
    ],
)
def test_one_that_is_in_its_place_or_always_starts_again_is_not(saved, loader, resume, first):
    rig = after_two_epochs(saved)
    list(rig.gate.train(loader, rig.model, resume=resume))
    assert rig.used == [[value] for value in range(first, first + 4)]


def test_nor_is_one_that_its_epoch_leads_back_there():
    class Shards(Epochs):
        def set_epoch(self, epoch):
            self.place = 4 * (epoch % 2)

    rig, resumed = Rig(), Rig()
    for epoch in range(2):
        (stream := Shards()).set_epoch(epoch)
        list(rig.gate.train(stream, rig.model))
    resumed.gate.load_state_dict(rig.gate.state_dict())
    list(resumed.gate.train(Shards(), resumed.model, updates=9))
    assert resumed.used == [[1]]
