import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxtrain as mt


def sequences(lengths):
    """Items of (frames, a tag for each frame, the item's index)."""
    return mt.Dataset.from_list((np.full((n, 2), i, np.float32), [i] * n, i) for i, n in enumerate(lengths))


def members(batches):
    return [batch[-1].tolist() for batch in batches]


@given(
    lengths=st.lists(st.integers(1, 12), max_size=30),
    max_frames=st.integers(12, 50),
    max_items=st.none() | st.integers(1, 6),
    multiple=st.sampled_from([1, 4]),
    epoch=st.integers(0, 3),
)
def test_limits_hold_and_every_item_comes_once(lengths, max_frames, max_items, multiple, epoch):
    data = sequences(lengths).batch_by_length(max_frames, max_items, multiple=multiple, pad=(-1, -2), seed=0)
    batches = list(data.epoch(epoch))
    assert len(batches) == len(data) and sorted(sum(members(batches), [])) == list(range(len(lengths)))
    for x, counts, tags, index in batches:
        rows, width = tags.shape
        assert rows * width <= max_frames and rows <= (max_items or 30)
        assert width % multiple == 0 and 0 <= width - counts.max() < multiple
        assert counts.tolist() == [lengths[i] for i in index] and type(index) is np.ndarray
        padding = np.arange(width) >= counts[:, None]
        np.testing.assert_array_equal(tags.mask, padding)
        np.testing.assert_array_equal(tags.data, np.where(padding, -2, index[:, None]))
        np.testing.assert_array_equal(x.data[..., 1], np.where(padding, -1, index[:, None]))
        assert x.dtype == np.float32 and x.mask.shape == x.shape == (rows, width, 2)


@given(lengths=st.lists(st.integers(1, 9), min_size=5, max_size=20), workers=st.integers(2, 4), late=st.booleans())
def test_shares_are_the_rows_of_the_whole_batch(lengths, workers, late):
    data = sequences(lengths).batch_by_length(20, 4, seed=1)
    data = data.map(tuple) if late else data
    for rank in range(workers):
        for batch, share in zip(list(data.epoch(1))[1:], data.epoch(1, 1, shard=(rank, workers)), strict=True):
            rows = np.array_split(np.arange(len(batch[0])), workers)[rank]
            expected = [field[rows].tolist() for field in batch] if len(rows) else None
            assert (share and [field.tolist() for field in share]) == expected


def test_similar_lengths_go_together_in_full_batches():
    assert members(sequences([9, 1, 8, 2, 1, 2]).batch_by_length(18)) == [[1, 4, 3, 5], [2, 0]]


@pytest.mark.parametrize("shuffled_before", [False, True])
def test_each_epoch_is_reshuffled(shuffled_before):
    def build():
        data = sequences([3, 5] * 20)
        return data.shuffle(0).batch_by_length(15) if shuffled_before else data.batch_by_length(15, seed=0)

    first, second = members(build().epoch(0)), members(build().epoch(1))
    assert second == members(build().epoch(1)) and sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert list(map(len, first)) != list(map(len, second))


def test_named_fields_with_lengths_of_their_own():
    items = [{"source": [1, 2], "target": [7], "speaker": [0.5]}, {"source": [], "target": [8, 9, 9], "speaker": [1.5]}]
    batch = mt.Dataset.from_list(items[::-1]).batch_by_length(8, multiple=2, pad={"target": -1, "speaker": None})[0]
    assert batch["source"].tolist() == [[None, None], [1, 2]] and batch["source"].dtype.kind == "i"
    assert batch["target"].data.tolist() == [[8, 9, 9, -1], [7, -1, -1, -1]]
    assert (batch["speaker"].tolist(), batch["lengths"].tolist()) == ([[1.5], [0.5]], [0, 2])


def test_a_single_item_by_its_index():
    x, lengths, tags, index = sequences([5, 3, 4]).batch_by_length(20, seed=0).prefetch().single(1)
    assert (x.shape, lengths.tolist(), tags.mask.tolist(), index.tolist()) == ((1, 3, 2), [3], [[False] * 3], [1])


def test_given_lengths_spare_the_first_pass_and_bound_random_ones():
    seen = []

    def crop(item, rng):
        seen.append(item[2])
        return item[0][: rng.integers(1, 10)], item[2]

    cropped = sequences([9] * 8).map(crop, seed=0)
    data = cropped.batch_by_length(max_items=1, lengths=[9] * 8)
    assert not seen
    assert {batch[0].shape for batch in data.epoch(1)} == {(1, 9, 2)}
    with pytest.raises(mt.InputError, match="lengths="):
        list(cropped.batch_by_length(max_items=1).epoch(1))


def test_the_fingerprint_covers_the_lengths():
    prints = [sequences(lengths).batch_by_length(8).fingerprint for lengths in ([1, 2], [1, 2], [2, 1])]
    assert json.loads(json.dumps(prints[0])) == prints[1] != prints[2]


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([[1]], {"max_frames": None}, "needs a limit"),
        ([[1], [1] * 9], {}, "Item 1 takes 9 frames, but max_frames is 8"),
        ([(1, [2])], {}, "first field of item 0"),
        ([[1]], {"lengths": [1, 2]}, "lengths must be 1"),
        ([np.ones(2, np.uint8)], {"pad": -1}, "uint8"),
        ([[1]], {"pad": "x"}, "pad must be"),
        ([{"x": [1]}], {"pad": {"y": 0}}, "fields y, but the items have x"),
        ([{"x": [1], "lengths": 1}], {}, "Rename"),
        ([np.ones((2, 3)), np.ones((2, 1))], {}, "Only the first axis"),
    ],
)
def test_bad_input_is_explained(items, options, message):
    with pytest.raises(mt.MXTrainError, match=message):
        list(mt.Dataset.from_list(items).batch_by_length(**{"max_frames": 8, **options}))
