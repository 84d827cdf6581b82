"""A run that is stopped anywhere, and resumed with sources made anew, sees the rows that an unbroken one sees."""

import itertools
import os
import random

import mxnet as mx
import numpy as np
import pandas as pd
import pytest
from nets import S, assert_close
from numbered import Files

import mxtrain as mt

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:mxnet"),
    pytest.mark.usefixtures("end_prefetching"),
]
EPOCHS = 4
GLOBAL = random.Random()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("rows"))


def as_batch(numbers):
    numbers = np.array(numbers, "float32")
    return numbers[:, None], numbers


class Shuffler:
    """Gives its numbers in the order in which `shuffle` leaves them. That runs in the constructor too."""

    def __init__(self, rows, size, shuffle, rng=None):
        self.order, self.size, self.shuffle, self.rng, self.epoch = list(range(rows)), size, shuffle, rng, 0
        shuffle(self)

    def __iter__(self):
        self.epoch += 1
        self.shuffle(self)
        for start in range(0, len(self.order), self.size):
            yield as_batch(self.order[start : start + self.size])


class Permuting(mx.io.DataIter):
    """Shuffles the data itself: the inputs into a new array, and the labels in place."""

    def __init__(self, rows, size):
        super().__init__(size)
        self.x, self.y = np.arange(rows)[:, None].repeat(3, 1).astype("float32"), np.arange(rows, dtype="float32")
        self.buffer = np.empty((size, 1), "float32")
        self.reset()

    def reset(self):
        order = np.random.permutation(len(self.y))
        self.x, self.y[:], self.cursor = self.x[order], self.y[order], 0

    def next(self):
        rows = slice(self.cursor, self.cursor + self.batch_size)
        if not (count := len(self.y[rows])):
            raise StopIteration
        self.cursor += count
        self.buffer[:count] = self.x[rows, :1]
        assert self.buffer[:count, 0].tolist() == self.y[rows].tolist()
        return self.buffer[:count], self.y[rows]


class Buffered:
    """Draws from the global generator throughout the pass."""

    def __init__(self, rows, size):
        self.rows, self.size = rows, size

    def __iter__(self):
        left = list(range(self.rows))
        while left:
            yield as_batch([left.pop(random.randrange(len(left))) for _ in range(min(self.size, len(left)))])


class Wrapper(mx.io.DataIter):
    def __init__(self, inner):
        super().__init__(inner.batch_size)
        self.inner = inner

    def reset(self):
        self.inner.reset()

    def next(self):
        return self.inner.next()


class Endless:
    """Two batches an epoch, from an iterator that goes on where it was."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        for _ in range(2):
            if (batch := next(self.inner, None)) is None:
                self.inner.reset()
                batch = self.inner.next()
            yield batch


class Sampler(mx.gluon.data.Sampler):
    def __init__(self, rows):
        self.order, self.rng = np.arange(rows), np.random.default_rng(random.getrandbits(32))

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order.tolist())

    def __len__(self):
        return len(self.order)


class SavingItself:
    def __init__(self, rows, size):
        self.rows, self.size, seeds = rows, size, [random.getrandbits(32)]
        self.state_dict, self.load_state_dict = lambda: {"seed": seeds[-1]}, lambda state: seeds.append(state["seed"])

    def __iter__(self):
        self.load_state_dict({"seed": (seed := self.state_dict()["seed"]) + 1})
        order = np.random.default_rng(seed).permutation(self.rows)
        return (as_batch(order[start : start + self.size]) for start in range(0, self.rows, self.size))


class Sentences(Wrapper):
    def __init__(self, rows, size):
        super().__init__(mx.rnn.BucketSentenceIter([[row] * (2 + row % 2) for row in range(rows)], size, [2, 3]))

    def next(self):
        return as_batch(self.inner.next().data[0].asnumpy()[:, 0])


class Subclass(mx.io.NDArrayIter):
    pass


def sparse_arrays(rows, size):
    inputs = mx.nd.array(np.arange(rows)[:, None]).tostype("csr")
    return mx.io.NDArrayIter(inputs, np.arange(rows), size, shuffle=True, last_batch_handle="discard")


def own(shuffle, rng=lambda seed: None):
    return lambda files, *sizes: Shuffler(*sizes, shuffle, rng(random.getrandbits(32)))


def shuffled(maker, wrap=lambda source: source, **options):
    return lambda files, *sizes: wrap(getattr(files, maker)(*sizes, shuffle=True, **options))


def onward(source):
    return mx.io.ResizeIter(source, 2, reset_internal=False)


WHOLE = {  # Each epoch of these has every row once.
    "NDArrayIter": shuffled("arrays"),
    "a subclass": lambda files, rows, size: Subclass(*as_batch(range(rows)), size, shuffle=True),
    "ImageIter": shuffled("python_images"),
    "CSVIter": lambda files, *sizes: files.csv(*sizes),
    "MNISTIter": shuffled("mnist"),
    "ImageRecordIter": shuffled("images"),
    "ImageRecordIter, no index": shuffled("images", indexed=False),
    "ImageDetRecordIter": shuffled("boxes"),
    "PrefetchingIter": shuffled("arrays", mx.io.PrefetchingIter),
    "prefetched draws": lambda files, *sizes: mx.io.PrefetchingIter(files.python_images(*sizes, shuffle=True)),
    "DataLoader": shuffled("loader"),
    "DataLoader that reloads": shuffled("loader", num_workers=1, thread_pool=True, auto_reload=True),
    "a sampler": lambda files, rows, size: files.loader(rows, size, sampler=Sampler(rows)),
    "BucketSentenceIter": lambda files, *sizes: Sentences(*sizes),
    "around CSVIter": lambda files, *sizes: Wrapper(files.csv(*sizes)),
    "around ImageRecordIter": shuffled("images", Wrapper),
    "around NDArrayIter": shuffled("arrays", Wrapper),
    "around PrefetchingIter": shuffled("images", lambda source: Wrapper(mx.io.PrefetchingIter(source))),
    "global generator": own(lambda source: np.random.shuffle(source.order)),
    "module's generator": own(lambda source: GLOBAL.shuffle(source.order)),
    "Random": own(lambda source: source.rng.shuffle(source.order), random.Random),
    "RandomState": own(lambda source: source.rng.shuffle(source.order), np.random.RandomState),
    "Generator": own(lambda source: source.rng.shuffle(source.order), np.random.default_rng),
    "epoch counter": own(lambda source: random.Random(source.epoch).shuffle(source.order)),
    "permuted data": lambda files, *sizes: Permuting(*sizes),
    "draws in mid-pass": lambda files, *sizes: Buffered(*sizes),
    "state_dict": lambda files, *sizes: SavingItself(*sizes),
    "a list": lambda files, rows, size: list(Shuffler(rows, size, lambda source: None)),
    "Dataset": lambda files, rows, size: mt.Dataset.from_arrays(*as_batch(range(rows))).shuffle(1).batch(size),
}
SOURCES = WHOLE | {
    "NDArrayIter, rolling": shuffled("arrays", last_batch_handle="roll_over"),
    "NDArrayIter, sparse": lambda files, *sizes: sparse_arrays(*sizes),
    "ImageIter, rolling": shuffled("python_images", last_batch_handle="roll_over"),
    "DataLoader, rolling": shuffled("loader", last_batch="rollover"),
    "a sampler, rolling": lambda files, rows, size: files.loader(
        rows, size, sampler=Sampler(rows), last_batch="rollover"
    ),
    "PrefetchingIter, rolling": shuffled("arrays", mx.io.PrefetchingIter, last_batch_handle="roll_over"),
    "ResizeIter": shuffled("arrays", lambda source: mx.io.ResizeIter(source, 5)),
    "ResizeIter, onward": shuffled("arrays", onward),
    "onward in records": shuffled("images", onward),
    "onward in CSVIter": lambda files, *sizes: onward(files.csv(*sizes)),
    "endless records": shuffled("images", Endless),
    "endless sentences": lambda files, *sizes: Endless(Sentences(*sizes)),
    "endless arrays": shuffled("arrays", Endless),
}


class Crash(Exception):
    pass


def run(make, seed, folder=None, every=1, crash=None, epochs=EPOCHS):
    """Returns the Session and, by update, the epoch and the rows."""
    for generator in (np.random, random, GLOBAL):
        generator.seed(seed)
    source, seen, latest = make(), {}, []

    def note(labels, _):
        latest[:] = labels.reshape(len(labels), -1)[:, 0 if labels.ndim == 1 else 6].astype(int).tolist()
        return 0

    def step(event):
        if event.kind == "step":
            seen[event.updates] = event.epoch, list(latest)
            if not isinstance(source, mx.io.PrefetchingIter):  # Its thread would race with these draws.
                random.random(), np.random.rand()
            if event.updates == crash:
                raise Crash("stopped")

    described = source if isinstance(source, Sentences) else getattr(source, "inner", source)
    shape, labelled = (getattr(described, name, [("", (4, 1))])[0][1] for name in ("provide_data", "provide_label"))
    output = S.FullyConnected(S.var("data") / 99, num_hidden=int(np.prod(labelled[1:])), name="fc")
    net = S.LinearRegressionOutput(output, name="softmax")
    trained = mt.Session(net, {"data": shape}, optimizer=mt.SGD(1e-3, momentum=0.5))
    options = {"checkpoints": folder and mt.Checkpoints(folder, every=every), "callbacks": step, "progress": False}
    mt.fit(trained, source, epochs=epochs, metrics=mx.metric.np(note), **options)
    return trained, seen


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("seed", range(int(os.environ.get("MXTRAIN_SOURCE_SEEDS", "1"))))
def test_a_run_resumes_exactly_wherever_it_stopped(kind, seed, files, tmp_path, caplog):
    rng = np.random.default_rng([seed, *kind.encode()])
    size = int(rng.integers(2, 5))
    rows = int(rng.integers(2 * size, 4 * size))

    def make():
        return SOURCES[kind](files, rows, size)

    unbroken, expected = run(make, 0)
    for epoch in range(1, EPOCHS + 1) if kind in WHOLE else ():
        assert sorted(row for number, found in expected.values() if number == epoch for row in found) == [*range(rows)]

    every, crash = int(rng.integers(1, 3)), int(rng.integers(3, len(expected) + 1))
    if rng.random() < 0.3:
        run(make, 0, tmp_path, 99, epochs=int(rng.integers(1, EPOCHS)))
    else:
        with pytest.raises(Crash):
            run(make, 0, tmp_path, every, crash)
    resumed, seen = run(make, 1, tmp_path, 99)  # Other seeds, so the constructors shuffle otherwise.
    assert seen and len(seen) < len(expected) and seen == {update: expected[update] for update in seen}
    assert_close(resumed, unbroken, 0)
    assert not caplog.records


def test_mxnets_generator_comes_back(tmp_path):
    def make():
        mx.random.seed(random.getrandbits(31))
        return Shuffler(9, 2, lambda source: setattr(source, "order", mx.nd.shuffle(mx.nd.arange(9)).asnumpy()))

    expected = run(make, 0, tmp_path / "unbroken", 2)[1]
    with pytest.raises(Crash):
        run(make, 0, tmp_path, 2, 8)
    assert run(make, 1, tmp_path, 2)[1] == {update: expected[update] for update in range(7, 21)}


class Cycling:
    def __init__(self, batches):
        self.batches = itertools.cycle(batches)

    def __iter__(self):
        return itertools.islice(self.batches, 3)


class Refilling:
    def __init__(self, batches):
        self.batches, self.stream = batches, None

    def __iter__(self):
        for _ in range(3):
            if (batch := next(self.stream or iter(()), None)) is None:
                self.stream = iter(self.batches)
                batch = next(self.stream)
            yield batch


class Framed:
    """Its inputs are in a frame, whose order can't be saved, and its labels are shuffled with them."""

    def __init__(self):
        self.frame, self.labels = pd.DataFrame({"x": np.arange(12.0)}), np.arange(12.0)

    def __iter__(self):
        order = np.random.permutation(12)
        self.frame, self.labels = self.frame.iloc[order], self.labels[order]
        yield self.frame.to_numpy(), self.labels


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Shuffler(20, 4, lambda source: np.random.default_rng().shuffle(source.order)), "gives other rows"),
        (lambda: Shuffler(20, 4, lambda source: source.rng.shuffle(source.order), random.SystemRandom()), "other rows"),
        (lambda: Cycling([as_batch([row]) for row in range(5)]), "batches goes on from epoch to epoch"),
        (lambda: Refilling([as_batch([row]) for row in range(4)]), "stream goes on from epoch to epoch"),
        (Framed, "changes 12 rows in a way that can't be saved"),
    ],
)
def test_a_source_that_could_not_be_resumed_is_refused_before_the_first_step(make, cause, tmp_path):
    with pytest.raises(mt.InputError, match=f"(?s){cause}.*state_dict.*epoch 1, batch 1"):
        run(make, 0, tmp_path)
    assert len(run(make, 0)[1]) >= EPOCHS  # Without checkpoints it trains.


def test_augmentation_that_does_not_repeat_is_no_reason_to_refuse(tmp_path):
    class Noisy(Shuffler):
        def __iter__(self):
            return ((x + np.random.default_rng().random(), y) for x, y in super().__iter__())

    def make():
        return Noisy(11, 3, lambda source: random.shuffle(source.order))

    with pytest.raises(Crash):
        run(make, 0, tmp_path, 1, 7)
    assert run(make, 1, tmp_path)[1] == {update: rows for update, rows in run(make, 0)[1].items() if update >= 7}


def test_between_epochs_the_data_and_its_settings_may_change(tmp_path):
    def shuffle(source):
        random.shuffle(source.order)

    run(lambda: Shuffler(8, 4, shuffle), 0, tmp_path, epochs=1)
    assert [len(rows) for _, rows in run(lambda: Shuffler(8, 2, shuffle), 0, tmp_path, epochs=2)[1].values()] == [2] * 4
    seen = run(lambda: Permuting(6, 3), 0, tmp_path, epochs=3)[1]
    assert sorted(row for _, rows in seen.values() for row in rows) == [*range(6)]


def test_other_rows_in_a_shuffled_iterator_are_refused_in_mid_epoch(tmp_path):
    def make(first):
        return lambda: mx.io.NDArrayIter(*as_batch(range(first, first + 12)), 4, shuffle=True)

    with pytest.raises(Crash):
        run(make(0), 0, tmp_path, 1, 3)
    with pytest.raises(mt.FormatError, match="batch 2 of other data"):
        run(make(1), 0, tmp_path)
