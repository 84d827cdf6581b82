"""pandas objects, `mx.np` arrays and nested batches."""

import mxnet as mx
import numpy as np
import pandas as pd
import pytest

import mxtrain as mt
from mxtrain.arrays import as_numpy
from mxtrain.data.sources import epoch_of

FRAME = pd.DataFrame(
    {"age": [3, 1, 2], "tall": [True, False, True], "pets": pd.array([1, None, 0], "Int64"), "name": list("abc")},
    index=[2, 0, 1],
)


def test_pandas_objects_are_read_by_position():
    data = mt.Dataset.from_arrays(FRAME.drop(columns="name"), FRAME["age"].astype("Int32"))
    x, y = data.batch(3)[0]
    np.testing.assert_array_equal(x, [[3, 1, 1], [1, 0, np.nan], [2, 1, 0]])
    assert (y.tolist(), y.dtype) == ([3, 1, 2], np.int32)
    assert [label for _, label in data[FRAME["tall"]]] == [3, 2]
    assert list(mt.Dataset.from_list(FRAME["name"])) == ["a", "b", "c"]
    assert mt.Dataset.from_list(FRAME[["age"]]).batch(3)[0].tolist() == [[3], [1], [2]]
    metric = mt.MAE()
    metric.update(FRAME["age"], pd.Series([3.0, 1.0, 5.0]))
    assert metric.get()[1] == 1


def test_a_column_that_is_not_numeric_is_named():
    names = mt.Dataset.from_arrays(FRAME["name"])
    assert list(names.map(lambda item: ord(item[0]))) == [97, 98, 99]
    for call in (
        lambda: mt.Dataset.from_arrays(FRAME),
        lambda: mt.MAE().update(FRAME["name"].astype("category"), np.zeros(3)),
        lambda: as_numpy("label", names.shuffle().batch(2)[0][0]),
    ):
        with pytest.raises(mt.InputError, match="the column 'name' of"):
            call()


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def test_datasets_take_mx_np_arrays(numpy_mode):
    x, y = mx.np.arange(10).reshape(5, 2), mx.np.arange(5)
    sources = [
        mt.Dataset.from_arrays(x, y),
        mt.Dataset.from_arrays(list(x), list(y)),
        mt.Dataset.from_list(mx.gluon.data.ArrayDataset(x, y)),
        mt.Dataset.from_list([(list(row), label) for row, label in zip(x, y)]),
        mt.Dataset.from_arrays(x, y).map(lambda item: (mx.np.array(item[0]), mx.np.array(item[1]))).prefetch(),
    ]
    for data in sources:
        rows, labels = data[mx.np.array([4, 0, 1], dtype="int32")].batch(2)[0]
        assert (rows.tolist(), labels.tolist()) == ([[8, 9], [0, 1]], [4, 0])
    padded, lengths = mt.Dataset.from_list([y[:2], y[:3]]).batch_by_length(max_items=2)[0]
    assert (padded.tolist(), lengths.tolist()) == ([[0, 1, None], [0, 1, 2]], [2, 3])


def test_iterators_work_in_numpy_mode(numpy_mode, tmp_path):
    np.savetxt(path := tmp_path / "rows.csv", np.arange(5))
    rows = mx.io.CSVIter(data_csv=str(path), data_shape=(1,), batch_size=2)
    loader = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(mx.np.arange(5)), 2, last_batch="rollover")
    for _ in range(3):
        assert [batch.data[0].asnumpy().ravel().tolist() for batch in epoch_of(rows)] == [[0, 1], [2, 3], [4]]
        assert [batch.tolist() for batch in epoch_of(loader)] == [[0, 1], [2, 3], [4]]


def test_nested_batches_are_copied_and_split_field_by_field():
    x = np.arange(8).reshape(4, 2)
    data = mt.Dataset.from_list([[[x, (x + 1, mx.nd.array(x))], pd.Series(range(4), [0.5, 0, 9, 2])]], batched=True)
    data[0][0][0][:] = 0
    (first, (second, third)), label = next(data.epoch(0, shard=(1, 2)))
    assert first.tolist() == (second - 1).tolist() == third.asnumpy().tolist() == [[4, 5], [6, 7]]
    assert label.tolist() == [2, 3]
    as_rows = mt.Dataset.from_list([(list(x), x[:, 0])], batched=True)
    assert np.stack(next(as_rows.epoch(0, shard=(1, 2)))[0]).tolist() == [[4, 5], [6, 7]]
