import json
import threading
import tracemalloc

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxtrain as mt


def numbers(count):
    return mt.Dataset.from_arrays(np.arange(count))


def values(items):
    return [None if item is None else item[0].tolist() for item in items]


def jitter(item, rng):
    return (item[0] + rng.random(np.shape(item[0])),)


def test_rows_and_labels_must_be_as_many():
    with pytest.raises(mt.ShapeError, match="'x' has 5.*'y' has 7"):
        mt.Dataset.from_arrays(x=np.zeros((5, 2)), y=np.zeros(7))


def test_large_ids_keep_their_value():
    ids = np.array([2**24 + 1, 2**53 + 1])
    for source in (ids, ids.tolist(), mx.nd.array(ids, dtype="int64")):
        data = mt.Dataset.from_arrays(source)
        for (batch,) in (data.batch(2)[0], data.map(lambda item: item).batch(2)[0]):
            assert batch.dtype == np.int64 and batch.tolist() == ids.tolist()


def test_masked_labels_keep_their_mask_and_type():
    data = mt.Dataset.from_arrays(np.ma.array([1, 2], np.int32, mask=[0, 1]))
    for (batch,) in (data.batch(2)[0], data.map(tuple).batch(2)[0]):
        assert batch.dtype == np.int32 and batch.tolist() == [1, None]


def test_no_row_is_lost():
    assert sorted(sum(values(numbers(10_000).shuffle(0).batch(128)), [])) == list(range(10_000))


@pytest.mark.parametrize(
    ("size", "last", "expected"),
    [
        (2, "keep", [[0, 1], [2]]),
        (2, "drop", [[0, 1]]),
        (2, "wrap", [[0, 1], [2, 0]]),
        (7, "wrap", [[0, 1, 2, 0, 1, 2, 0]]),
        (3, "wrap", [[0, 1, 2]]),
    ],
)
def test_the_last_batch(size, last, expected):
    batches = numbers(3).batch(size, last)
    assert values(batches) == expected and len(batches) == len(expected)
    assert batches.batched and batches.map(tuple).shuffle().prefetch().batched and not numbers(3).batched


def test_order_depends_on_seed_and_epoch_alone():
    data = numbers(50).shuffle(1)
    third, first = values(data.epoch(3)), values(data)
    assert third == values(numbers(50).shuffle(1).epoch(3)) != first
    assert first == values(data.epoch(0)) == values(data[i] for i in range(50)) != values(numbers(50).shuffle(2))


def test_the_order_for_a_seed_is_the_same_on_every_numpy():
    assert values(numbers(8).shuffle(0).epoch(1)) == [6, 3, 4, 7, 2, 0, 1, 5]


PIPELINES = {
    "arrays": lambda data, size: data.shuffle(0).batch(size),
    "map first": lambda data, size: data.map(jitter, seed=1).shuffle(0).batch(size, "wrap"),
    "map last": lambda data, size: data.shuffle(0).batch(size).map(jitter, seed=1),
    "batches shuffled": lambda data, size: data.shuffle(2).map(jitter, seed=1).batch(size).shuffle(0),
    "zip": lambda data, size: data.map(jitter, seed=1).batch(size).zip(data.batch(size)),
}


@pytest.mark.parametrize("name", PIPELINES)
@given(rows=st.integers(0, 20), size=st.integers(1, 7), workers=st.integers(1, 4), start=st.integers(0, 3))
def test_resuming_prefetching_and_sharding_change_nothing(name, rows, size, workers, start):
    whole = values(PIPELINES[name](numbers(rows), size).epoch(2))
    data = PIPELINES[name](numbers(rows).prefetch(workers=2), size)
    start = min(start, len(data))
    for rank in range(workers):
        expected = [np.array_split(batch, workers)[rank].tolist() or None for batch in whole[start:]]
        assert values(data.epoch(2, start, shard=(rank, workers))) == expected


def test_random_maps_differ_by_seed_epoch_and_item():
    data = mt.Dataset.from_arrays(np.zeros(5))
    draws = [values(data.map(jitter, seed=seed).epoch(epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len(np.unique(draws)) == 20


def test_only_the_rows_asked_for_are_computed():
    seen = []
    data = numbers(12).map(lambda item: seen.append(int(item[0])) or item).batch(4)
    assert not seen
    list(data.epoch(0, 1, shard=(1, 2)))
    assert seen == [6, 7, 10, 11]


def test_the_parts_of_a_shuffled_split_never_mix():
    data = numbers(20).shuffle(0).map(jitter, seed=0)
    train, test = data[:15].shuffle(1), data[15:]
    assert sorted(map(int, values(train.epoch(1)) + values(test.epoch(2)))) == list(range(20))
    assert values(test.epoch(1)) != values(test.epoch(2))


def test_indexing():
    data = numbers(4)
    assert data[-1] == (3,) and values(data[[3, 0]]) == [3, 0] and values(data[np.arange(4) > 1]) == [2, 3]
    assert values([data.batch(3).map(lambda batch: (batch[0] * 2,)).single(2)]) == [[4]]
    with pytest.raises(IndexError, match="4 items"):
        data[4]


def test_zip_puts_fields_side_by_side():
    assert numbers(2).zip(mt.Dataset.from_list([5, 6]))[1] == (1, 6)
    batch = mt.Dataset.from_arrays(x=[1, 2]).zip(mt.Dataset.from_list([{"y": 3}, {"y": 4}])).batch(2)[0]
    assert {key: array.tolist() for key, array in batch.items()} == {"x": [1, 2], "y": [3, 4]}


def test_gluon_datasets_are_read_lazily():
    seen = []
    source = mx.gluon.data.ArrayDataset(mx.nd.eye(3), np.arange(3)).transform(lambda x, y: seen.append(y) or (x, y))
    x, y = mt.Dataset.from_list(source).batch(2)[1]
    assert (x.tolist(), y.tolist(), seen) == ([[0, 0, 1]], [2], [2])


def test_work_in_place_leaves_the_data_alone():
    def spoil(item):
        item[0][:] = 9
        return item

    source = np.zeros((3, 2))
    rows = mt.Dataset.from_arrays(source)
    for data in (rows, rows.batch(2), mt.Dataset.from_list([(row,) for row in source])):
        assert np.all(data.map(spoil)[0][0] == 9)
    assert not source.any()


def test_an_epoch_does_not_copy_the_data():
    source = np.zeros((2000, 1000), np.float32)[:, ::2]
    tracemalloc.start()
    rows = sum(len(x) for (x,) in mt.Dataset.from_arrays(source).shuffle(0).batch(10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 2000 and peak < source.nbytes / 5


def test_the_fingerprint_tells_pipelines_apart():
    base = numbers(6)
    others = [numbers(7), base.shuffle(0), base.shuffle(np.int64(1)), base.batch(2), base.batch(2, "drop")]
    others += [base.batch(3), base[:3], base[3:], base.map(jitter, seed=0), base.zip(base.shuffle(0))]
    assert len({json.dumps(data.fingerprint) for data in [base, *others]}) == len(others) + 1
    assert all(json.loads(json.dumps(data.fingerprint)) == data.fingerprint for data in others)
    assert base.fingerprint == numbers(6).prefetch().fingerprint


def test_prefetch_works_ahead_within_its_depth_and_stops_when_left():
    threads, reached = [], threading.Event()

    def note(item):
        threads.append(threading.current_thread())
        if item[0] == 3:
            reached.set()
        return item

    iterator = iter(numbers(100).map(note).prefetch(3))
    assert next(iterator) == (0,) and reached.wait(30)
    del iterator
    threads[0].join(30)
    assert len(threads) == 4 and not threads[0].is_alive()


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_in_map_arrives_at_its_item(ahead, raised, seen):
    def fail(item):
        if item[0] == 2:
            raise raised
        return item

    data, got = numbers(9).map(fail), []
    with pytest.raises(seen):
        for item in data.prefetch(4) if ahead else data:
            got.append(item)
    assert values(got) == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: mt.Dataset([1]), "from_list"),
        (lambda data: mt.Dataset.from_arrays([1], y=[1]), "named or none"),
        (lambda data: mt.Dataset.from_arrays(3), "no rows"),
        (lambda data: mt.Dataset.from_arrays([[1], [1, 2]]), "batch_by_length"),
        (lambda data: mt.Dataset.from_list({"x": [1]}), "dict"),
        (lambda data: mt.Dataset.from_list([[1], [1, 2]]).batch(2)[0], r"\(1,\) and \(2,\)"),
        (lambda data: mt.Dataset.from_list([{"a": 1}, {"b": 1}]).batch(2)[0], "a against b"),
        (lambda data: data.batch(0), "batch size"),
        (lambda data: data.batch(2, "pad"), "'wrap'"),
        (lambda data: data.batch(2).batch(2), "batched already"),
        (lambda data: data.shuffle(-1), "seed"),
        (lambda data: data.map(lambda x, y: x), "one argument"),
        (lambda data: data.map(lambda item: item, seed=0), r"fn\(item, rng\)"),
        (lambda data: data.map(lambda item: None).batch(2)[0], "return its result"),
        (lambda data: data.zip(numbers(5)), "4 items.*5 items"),
        (lambda data: data.zip(mt.Dataset.from_arrays(x=range(4)))[0], "named"),
        (lambda data: data.epoch(0, 5), "only 4"),
        (lambda data: data.epoch(0, shard=(0, 2)), "Only batches"),
        (lambda data: data.batch(2).epoch(0, shard=(2, 2)), "rank below"),
        (lambda data: list(data.batch(2).map(lambda batch: (*batch, 1)).epoch(0, shard=(0, 2))), "can't be split"),
        (lambda data: data.single(0), "batched"),
        (lambda data: data.prefetch(0), "depth"),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises(mt.MXTrainError, match=message):
        call(numbers(4))
