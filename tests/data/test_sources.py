"""Every real row comes once an epoch. In all sources here, a row's label is its number."""

import itertools
import os

import mxnet as mx
import numpy as np
import pytest
from nets import mlp, session
from numbered import Files, regression

import mxtrain as mt
from mxtrain.data.sources import batch_count, epoch_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:mxnet"),
    pytest.mark.usefixtures("end_prefetching"),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("rows"))


def numbers(batch):
    if not isinstance(batch, mx.io.DataBatch):
        return batch[1].asnumpy().astype(int).tolist()
    labels = batch.label[0].asnumpy()
    labels = labels if labels.ndim == 1 else labels[:, 6]  # A box's class follows the image's and the label's headers.
    return labels[: len(labels) - batch.pad].astype(int).tolist()


def rows_of(source, **options):
    return [row for batch in epoch_of(source, **options) for row in numbers(batch)]


KINDS = {
    "CSVIter": ("csv", {}),
    "CSVIter, not rounded": ("csv", {"round_batch": False}),
    "LibSVMIter": ("libsvm", {}),
    "MNISTIter": ("mnist", {}),
    "MNISTIter, shuffled": ("mnist", {"shuffle": True}),
    "ImageRecordIter": ("images", {}),
    "ImageRecordIter, no index": ("images", {"indexed": False, "dtype": "uint8"}),
    "ImageRecordIter, shuffled": ("images", {"shuffle": True}),
    "ImageRecordIter, shuffled in chunks": ("images", {"shuffle": True, "indexed": False}),
    "ImageRecordIter, not rounded": ("images", {"round_batch": False}),
    "ImageRecordIter, one buffer": ("images", {"ctx": "cpu"}),
    "ImageDetRecordIter": ("boxes", {"shuffle": True}),
    "ImageIter": ("python_images", {"indexed": False}),
    "ImageIter, shuffled": ("python_images", {"shuffle": True}),
    "NDArrayIter": ("arrays", {}),
    "NDArrayIter, shuffled": ("arrays", {"shuffle": True}),
}
WRAPPERS = [
    lambda iterator, count: iterator,
    lambda iterator, count: mx.io.PrefetchingIter(iterator),
    lambda iterator, count: mx.io.ResizeIter(iterator, count),
    lambda iterator, count: mx.io.PrefetchingIter(mx.io.ResizeIter(iterator, count, reset_internal=False)),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("MXTRAIN_SOURCE_SEEDS", "1"))))
def test_every_row_comes_once_whatever_was_read_before(kind, files, seed):
    rng, (maker, options) = np.random.default_rng([seed, *kind.encode()]), KINDS[kind]
    size = int(rng.integers(2, 6))
    rows = int(rng.integers(size, 4 * size))
    if maker not in ("arrays", "python_images"):
        options = options | {"prefetch_buffer": int(rng.integers(1, 5))}
    source = rng.choice(WRAPPERS)(getattr(files, maker)(rows, size, **options), -(-rows // size))
    disturbed = rng.choice(15, 2, replace=False)
    for epoch in range(15):
        if epoch == disturbed[0]:
            next(epoch_of(source))
        if epoch == disturbed[1] and not isinstance(source, mx.io.PrefetchingIter):
            source.reset()
            source.next()
        seen = rows_of(source, training=bool(rng.integers(2)))
        assert (sorted(seen) if options.get("shuffle") else seen) == list(range(rows))
    assert batch_count(source) in (None, -(-rows // size))


class Seen(mx.metric.EvalMetric):
    def __init__(self):
        self.passes = []
        super().__init__("seen")

    def reset(self):
        super().reset()
        self.passes.append([])

    def update(self, labels, preds):
        self.passes[-1] += labels[0].asnumpy().ravel().astype(int).tolist()


def test_one_record_iterator_serves_fit_and_evaluate_for_many_epochs(files):
    images, seen = files.images(203, 32, shuffle=True), Seen()
    history = mt.fit(regression(images), images, epochs=15, validation=images, metrics=seen, progress=False)
    passes = [rows for rows in seen.passes if rows]
    assert [epoch.samples for epoch in history] == [203] * 15
    assert [sorted(rows) for rows in passes] == [list(range(203))] * 30
    assert len({tuple(rows) for rows in passes}) == 30


@pytest.mark.parametrize(("maker", "options"), [("csv", {}), ("arrays", {}), ("python_images", {"indexed": False})])
def test_scoring_in_the_middle_of_an_epoch_leaves_that_epoch_whole(maker, options, files):
    source, trained = getattr(files, maker)(11, 3, **options), []
    for batch in epoch_of(source, training=True):
        trained += numbers(batch)
        assert rows_of(source) == list(range(11))
    assert trained == rows_of(source, training=True) == list(range(11))


ROLLING = {
    "NDArrayIter": lambda files: files.arrays(7, 4, last_batch_handle="roll_over"),
    "PrefetchingIter": lambda files: mx.io.PrefetchingIter(files.arrays(7, 4, last_batch_handle="roll_over")),
    "ImageIter": lambda files: files.python_images(7, 4, last_batch_handle="roll_over"),
    "DataLoader": lambda files: files.loader(7, 4, last_batch="rollover"),
}


@pytest.mark.parametrize("kind", ROLLING)
def test_rows_roll_over_in_training_only(kind, files):
    source, trained = ROLLING[kind](files), []
    for epoch in range(1, 16):
        count = batch_count(source, training=True)
        trained += (rows := rows_of(source, training=True))
        assert (len(rows), len(trained)) == (4 * count, 7 * epoch // 4 * 4)
        assert (rows_of(source), batch_count(source)) == (list(range(7)), 2)
    assert trained == (list(range(7)) * 15)[:104]


def test_discard_is_honoured(files):
    source = files.arrays(7, 3, last_batch_handle="discard")
    assert rows_of(source) == rows_of(source, training=True) == list(range(6))


@pytest.mark.parametrize("maker", ["csv", "images", "arrays"])
def test_fewer_rows_than_a_batch(maker, files):
    source = getattr(files, maker)(3, 5)
    assert [rows_of(source) for _ in range(4)] == [[0, 1, 2]] * 4


def test_records_that_cannot_be_counted_are_refused(files):
    with pytest.raises(mt.InputError, match="batch_size no larger than the number of rows"):
        rows_of(files.images(2, 5, round_batch=False))


def test_a_part_of_the_mnist_files_is_whole(files):
    assert rows_of(files.mnist(23, 4, num_parts=3, part_index=1)) == list(range(7, 15))
    assert rows_of(files.mnist(23, 4, num_parts=3, part_index=0)) == list(range(7))


def test_sparse_batches_stay_sparse(files):
    source, expected = files.libsvm(11, 4), [[0, row if row % 5 else 0, 0] for row in range(11)]
    for _ in range(5):
        arrays = [batch.data[0] for batch in epoch_of(source)]
        assert [array.stype for array in arrays] == ["csr"] * 3
        assert np.concatenate([array.asnumpy() for array in arrays]).tolist() == expected


def test_a_resized_iterator_starts_over_or_goes_on(files):
    again, onward = (mx.io.ResizeIter(files.csv(7, 2), 3, reset_internal=reset) for reset in (True, False))
    assert [rows_of(again, training=True) for _ in range(3)] == [list(range(6))] * 3
    assert [row for _ in range(4) for row in rows_of(onward, training=True)] == list(range(7)) * 3


def test_prefetched_iterators_go_side_by_side(files):
    names = [{"data": "a"}, {"data": "b"}]
    both = mx.io.PrefetchingIter([files.csv(7, 4), files.arrays(7, 4)], rename_data=names)
    for _ in range(3):
        last = list(epoch_of(both))[-1]
        assert [item.name for item in last.provide_data] == ["a", "b"]
        assert (last.pad, [array.asnumpy().ravel().tolist() for array in last.data]) == (0, [[4, 5, 6]] * 2)


class PassingOn(mx.io.DataIter):
    """Counts on full batches, as wrappers for detection do."""

    def __init__(self, inner):
        super().__init__(inner.batch_size)
        self.inner, self.reset = inner, inner.reset

    def next(self):
        batch = self.inner.next()
        return mx.io.DataBatch(batch.data, [batch.label[0].reshape(self.batch_size)], batch.pad)


def in_a_closure(inner):
    class Source:
        def __iter__(self):
            inner.reset()
            return ((batch.data[0], batch.label[0]) for batch in inner)

    return Source()


@pytest.mark.parametrize("maker", ["csv", "libsvm", "mnist", "images"])
@pytest.mark.parametrize(
    "wrap",
    [PassingOn, in_a_closure, lambda inner: Pairs(inner), lambda inner: PassingOn(mx.io.PrefetchingIter(inner))],
    ids=["pad", "closure", "no pad", "prefetching"],
)
def test_a_built_in_iterator_inside_a_users_source_gives_each_row_once(wrap, maker, files, caplog):
    source = wrap(getattr(files, maker)(11, 4))
    for epoch in range(8):
        if epoch == 5:
            next(epoch_of(source))
        assert rows_of(source, training=bool(epoch % 3)) == list(range(11))
    assert not caplog.records


def test_a_wrapper_that_drops_the_pad_and_needs_full_batches_is_refused(files):
    class Careless(PassingOn):
        def next(self):
            batch = self.inner.next()
            return batch.data[0], mx.nd.array(batch.label[0].asnumpy().reshape(self.batch_size))

    with pytest.raises(mt.InputError, match="(?s)failed on a short last batch.*Pass `pad` on"):
        rows_of(Careless(files.csv(11, 4)))


def test_an_iterator_whose_options_are_unknown_is_refused(files):
    source = files.csv(8, 4)
    del source._mxtrain_origin
    with pytest.raises(mt.InputError, match="Import mxtrain first"):
        rows_of(source)


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_bucket_sentence_iter_gives_every_sentence(layout):
    sentences = [[number] * (2 + number % 5) for number in range(23)]
    source = mx.rnn.BucketSentenceIter(sentences, 4, buckets=[2, 5, 6], layout=layout)
    for _ in range(5):
        words = [batch.data[0].asnumpy().take(0, layout.find("T")) for batch in epoch_of(source, training=True)]
        assert sorted(np.concatenate(words)) == list(range(23))


class Chain(mx.io.DataIter):
    """Reads its iterators one after another, through `iter_next`."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.current = parts, 0

    def reset(self):
        self.current = 0
        for part in self.parts:
            part.reset()

    def next(self):
        for part in self.parts[self.current :]:
            if part.iter_next():
                return mx.io.DataBatch([part.getdata()], [part.getlabel()], part.getpad())
            self.current += 1
        raise StopIteration


class Pairs:
    """Turns an iterator into a loader for a Gluon loop."""

    def __init__(self, iterator):
        self.iterators = {"train": iterator}

    def __iter__(self):
        self.iterators["train"].reset()
        for batch in self.iterators["train"]:
            yield batch.data[0], batch.label[0]


OWN_WRAPPERS = {
    "a chain": lambda make: Chain(make(), make()),
    "a loader": lambda make: Pairs(mx.io.ResizeIter(make(), 200)),
}


@pytest.mark.parametrize("wrapper", OWN_WRAPPERS)
@pytest.mark.parametrize("maker", ["csv", "libsvm"])
def test_a_wrappers_first_reset_repeats_no_rows(wrapper, maker, files):
    """Each wrapper gives the rows twice. There are more of them than MXNet reads ahead."""
    source = OWN_WRAPPERS[wrapper](lambda: getattr(files, maker)(400, 4))
    for _ in range(3):
        batches = itertools.islice(epoch_of(source), 300)  # A stock `iter_next` never leaves an unread first batch.
        assert [row for batch in batches for row in numbers(batch)] == 2 * list(range(400))


class Crash(Exception):
    pass


def run(source, folder=None, crash=None):
    def stop(event):
        if (event.kind, event.updates) == crash:
            raise Crash

    trained, checkpoints = regression(source), folder and mt.Checkpoints(folder, every=1 if crash else 99)
    mt.fit(trained, source, epochs=4, checkpoints=checkpoints, callbacks=stop, progress=False)
    return trained


class Generated:
    def __init__(self, rows, size):
        self.rows, self.size = rows, size

    def __iter__(self):
        return ((np.ones((self.size, 1)), np.ones(self.size)) for _ in range(self.rows // self.size))


@pytest.mark.parametrize(
    ("before", "after", "difference"),
    [
        (lambda files: files.loader(16, 4), lambda files: files.loader(16, 8), "batch_size was 4 and is now 8"),
        (lambda files: files.arrays(16, 4), lambda files: files.arrays(17, 4), "rows was 16 and is now 17"),
        (lambda files: files.csv(16, 4), lambda files: files.csv(17, 4), "bytes was 38 and is now 41"),
        (lambda files: files.csv(16, 4), lambda files: files.arrays(16, 4), "kind was CSVIter and is now NDArrayIter"),
        (lambda files: Generated(16, 4), lambda files: Generated(16, 8), "had 4 rows, and these have 8"),
        (
            lambda files: files.arrays(16, 4),
            lambda files: mx.io.NDArrayIter(np.ones((16, 1)), np.ones(16), 4),
            "begins",
        ),
        (lambda files: Generated(16, 4), lambda files: Generated(4, 4), "this has only 1 batches"),
    ],
)
def test_another_source_is_refused_in_the_middle_of_an_epoch(before, after, difference, files, tmp_path):
    with pytest.raises(Crash):
        run(before(files), tmp_path, ("step", 3))
    with pytest.raises(mt.FormatError, match=f"batch 2 of other data: .*{difference}"):
        run(after(files), tmp_path)


@pytest.mark.parametrize("line", ['0.5,"1,000",2', "0.5,1 000,2", "0.5,1,2-"])
def test_numbers_that_csviter_would_misread_are_refused(line, tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"\ufeff1e0, 2,-3\r\n{line}\r\n")
    with pytest.raises(mt.FormatError, match="Line 2 of .*rows.csv holds"):
        rows_of(mx.io.CSVIter(data_csv=str(path), data_shape=(3,), batch_size=1))


def test_a_csv_label_that_mxnet_reads_as_a_fraction_is_refused(tmp_path):
    np.savetxt(path := tmp_path / "labels.csv", [105])
    source = mx.io.CSVIter(data_csv=str(path), data_shape=(1,), label_csv=str(path), batch_size=1)
    with pytest.raises(mt.InputError, match="104.99999"):
        mt.fit(session(mlp(classes=200), (1, 1)), source, epochs=1, progress=False)


def test_rows_that_roll_over_inside_a_users_source_are_not_taken_for_padding(files):
    source = PassingOn(files.arrays(7, 4, last_batch_handle="roll_over"))
    assert [row for _ in range(4) for row in rows_of(source, training=True)] == list(range(7)) * 4
