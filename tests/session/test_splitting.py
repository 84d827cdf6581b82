"""A split batch gives the whole batch's step, or an error."""

import os
from pathlib import Path

import mxnet as mx
import nets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon import nn
from nets import S, assert_close, softmax, values

import mxtrain as mt

SPLITS = {"accumulate": {"accumulate": 2}, "contexts": {"context": ["cpu:0", "cpu:1"]}}
X, ZEROS = np.arange(1.0, 5).reshape(4, 1), np.zeros((4, 1))


def steps(session, arrays, edges=(0, 2, 4), **options):
    """One update on `arrays`, in parts if the Session accumulates."""
    if session._accumulate == 1:
        return session.step(arrays, **options)
    for start, stop in zip(edges, edges[1:]):
        result = session.step([array[start:stop] for array in arrays], **options)
    assert not session.pending
    return result


def weight_after(loss, labels=ZEROS, first=1.0, **options):
    net = nn.Dense(1, use_bias=False, weight_initializer=mx.init.Constant(first))
    session = mt.Session(net, {"x": (4, 1)}, labels={"y": (4, 1)}, loss=loss, optimizer=mt.SGD(0.01), **options)
    steps(session, (X, labels))
    return net.weight.data().asscalar()


def F_of(array):
    return mx.sym if isinstance(array, mx.sym.Symbol) else mx.nd


KNOWN = {  # The loss, and its slope at a weight of 1
    "norm": (lambda out, y: (out - y).norm() ** 2, 60),
    "dot": (lambda out, y: F_of(out).dot(out - y, out - y, transpose_a=True), 60),
    "nansum": (lambda out, y: ((out - y) ** 2).nansum() / 8, 7.5),
    "mean and penalty": (lambda out, y: ((out - y) ** 2).mean() + 3, 15),
    "a sum beside a mean": (lambda out, y: [(out**2).sum(), (out - y).mean()], 62.5),
    "rows beside a sum": (lambda out, y: [out - y, (out**2).sum()], 62.5),
}


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", KNOWN)
def test_a_sum_or_a_mean_is_found_out_however_it_is_written(kind, split, trace):
    loss, slope = KNOWN[kind]
    assert weight_after(loss, trace=trace, **SPLITS[split]) == pytest.approx(1 - 0.01 * slope)


@pytest.mark.parametrize("trace", [True, False])
def test_a_loss_of_zero_with_a_gradient_is_found_out_too(trace):
    assert weight_after(lambda out, y: (out - y).sum(), first=0, trace=trace, accumulate=2) == pytest.approx(-0.1)


UNKNOWN = {
    "root": lambda out, y: ((out - y) ** 2).mean().sqrt(),
    "norm": lambda out, y: (out - y).norm(),
    "max": lambda out, y: (out - y).max(),
    "hinge": lambda out, y: ((out - y).mean() - 0.5).relu(),  # A mean on this batch, but not on every one
    "sum and penalty": lambda out, y: (out - y).sum() + 1e-6 * F_of(out).ones((1,)),
    "pairs": lambda out, y: F_of(out).dot(out, out - y, transpose_b=True),
    "rows over a count": lambda out, y: F_of(out).broadcast_div(out * (y > -1), (y > -1).sum()),
}


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("kind", UNKNOWN)
def test_any_other_loss_is_refused_and_changes_nothing(kind, trace):
    net = nn.Dense(1, weight_initializer="ones")
    options = {"loss": UNKNOWN[kind], "optimizer": mt.SGD(0.01), "trace": trace, "accumulate": 2}
    session = mt.Session(net, {"x": (4, 1)}, labels={"y": (4, 1)}, **options)
    with pytest.raises(mt.InputError, match="not known to be a sum or a mean.*reduction="):
        session.step((X, ZEROS))
    assert session.pending == 0 and [array.asscalar() for array in session.params.values()] == [1, 0]


def test_a_count_that_python_reads_is_refused_though_the_first_batch_hides_it():
    with pytest.raises(mt.InputError, match=r"reads an array into Python \(test_splitting.py"):
        weight_after(lambda out, y: out.sum() / (y > -1).sum().asscalar(), accumulate=2)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("reduction", "share"), [("mean", 0.5), ("sum", 1)])
def test_the_user_may_say_which_it_is(reduction, share, split):
    slope = share * (np.sqrt(5) + 5)
    assert weight_after(UNKNOWN["norm"], reduction=reduction, **SPLITS[split]) == pytest.approx(1 - 0.01 * slope)


def test_a_wrong_word_is_refused():
    with pytest.raises(mt.InputError, match="reduction='mean' says.*is a sum"):
        weight_after(KNOWN["norm"][0], reduction="mean", accumulate=2)
    with pytest.raises(mt.InputError, match="reduction is 'sum', 'mean' or None"):
        weight_after(KNOWN["norm"][0], reduction="average")


def test_an_untraced_loss_is_verified_again_when_its_python_changes():
    weights = {"sum": 0}
    options = {"loss": lambda out, _: out.mean() + weights["sum"] * out.sum(), "trace": False, "accumulate": 2}
    session = mt.Session(nn.Dense(1, weight_initializer="ones"), {"x": (4, 1)}, optimizer=mt.SGD(0), **options)
    session.step((X, ZEROS))
    weights["sum"] = 1
    with pytest.raises(mt.InputError, match="mixes a sum"):
        session.step((X, ZEROS))


def test_several_contexts_score_a_loss_that_cannot_be_split():
    session = mt.Session(S.MakeLoss(S.var("x").norm()), {"x": (4, 1)}, **SPLITS["contexts"])
    assert session.evaluate([(X,)], mt.Loss())["loss"] == pytest.approx(np.sqrt(30))


def test_outputs_with_no_batch_axis_are_joined_or_refused():
    x = S.var("x")
    total, mean = mt.Session(S.Group([x.sum(), x.mean(axis=0)]), {"x": (4, 1)}, **SPLITS["contexts"]).predict(X)
    assert (total, mean) == (10, 2.5)
    with pytest.raises(mt.InputError, match="Output 0 has no batch axis, and is neither"):
        mt.Session(x.max(), {"x": (4, 1)}, **SPLITS["contexts"]).predict(X)


def test_an_untraced_blocks_results_are_joined_along_their_own_batch_axes():
    net = nn.Lambda(lambda x: (x.swapaxes(0, 1).reshape((-1, 1)), mx.nd.arange(2, ctx=x.ctx)))
    x = np.arange(12.0).reshape(4, 3)
    flat, table = mt.Session(net, {"x": (4, 3)}, trace=False, **SPLITS["contexts"]).predict(x)
    assert flat.ravel().tolist() == x.T.ravel().tolist() and table.tolist() == [0, 1]


def two_valid_heads(dropout=0):
    h = S.Dropout(S.BatchNorm(S.var("x"), name="norm"), p=dropout) if dropout else S.var("x")
    scores = [S.FullyConnected(h, S.var("w"), num_hidden=2, no_bias=True) * scale for scale in (1, 2)]
    options = {"use_ignore": True, "normalization": "valid"}
    return S.Group([S.SoftmaxOutput(z, S.var(name), **options) for z, name in zip(scores, "ab")])


LABELS = np.array([0, 1, 0, -1]), np.array([1, -1, 0, 0])


@pytest.mark.parametrize("split", SPLITS)
def test_two_heads_are_each_divided_by_their_own_valid_positions(split):
    w = np.array([[0.3], [-0.2]])
    session = mt.Session(two_valid_heads(), {"x": (4, 1)}, optimizer=mt.SGD(1), params={"w": w}, **SPLITS[split])
    result = steps(session, (X, *LABELS), fetch="x_backward")
    errors = [(softmax(k * X @ w.T) - np.eye(2)[y]) * (y >= 0)[:, None] * k / 3 for k, y in zip((1, 2), LABELS)]
    assert_close(session, {"w": w - sum(errors).T @ X})
    if split == "contexts":
        np.testing.assert_allclose(result.fetched["x_backward"], sum(errors) @ w, atol=1e-6)


def test_the_passes_for_several_heads_share_their_random_numbers_and_count_once_in_the_statistics():
    whole, parted = (
        mt.Session(two_valid_heads(0.5), {"x": (4, 1)}, optimizer=mt.SGD(1), accumulate=count) for count in (1, 2)
    )
    monitor = mt.Monitor(1).install(parted)
    with monitor:
        assert parted.step((X, *LABELS)).loss == pytest.approx(whole.step((X, *LABELS)).loss)
        parted.flush()
    assert_close(parted, whole)
    assert [record.name for record in monitor.records].count("norm_output") == 1


WORKER = """
import numpy as np, mxtrain as mt, test_splitting as t

session = mt.Session(t.two_valid_heads(), {"x": (4, 1)}, optimizer=mt.SGD(1), kvstore="dist_sync")
for edges in ([0, 1, 4], [0, 4, 4]):
    start, stop = edges[session.cluster.rank :][:2]
    session.step([array[start:stop] for array in (t.X, *t.LABELS)] if stop > start else None)
assert session.cluster.sum_numbers([2**40 + 1, 0.1]) == [2**41 + 2, 0.2]
mt.save_params(session, f"worker{session.cluster.rank}.npz")
"""


def test_workers_divide_each_head_by_the_jobs_valid_positions(python, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    folders = [Path(__file__).parent, Path(nets.__file__).parent, Path(mt.__file__).parents[1]]
    done = python("-m", "mxtrain", "launch", "-n", 2, "worker.py", PYTHONPATH=os.pathsep.join(map(str, folders)))
    assert done.returncode == 0, done.stderr
    whole = mt.Session(two_valid_heads(), {"x": (4, 1)}, optimizer=mt.SGD(1))
    for _ in range(2):
        whole.step((X, *LABELS))
    for rank in range(2):
        assert_close(mt.load_params(tmp_path / f"worker{rank}.npz"), whole)


def test_a_label_that_is_masked_in_only_some_parts_of_an_update_is_refused():
    net = S.LinearRegressionOutput(S.FullyConnected(S.var("x"), num_hidden=1), S.var("y"))
    session = mt.Session(net, {"x": (4, 1)}, optimizer=mt.SGD(1), accumulate=2)
    session.step((X, ZEROS))
    with pytest.raises(mt.InputError, match="masked label where others have a plain one"):
        session.step((X, np.ma.masked_less(X, 2)))
    assert session.pending == 1


class Averaged(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], in_data[0] / len(in_data[0]))


@mx.operator.register("averaged_head")
class AveragedProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def create_operator(self, *_):
        return Averaged()


def test_a_custom_head_that_divides_by_its_rows_is_refused():
    net = S.Custom(S.FullyConnected(S.var("x"), num_hidden=1), op_type="averaged_head")
    with pytest.raises(mt.InputError, match="not known to be a sum or a mean"):
        mt.Session(net, {"x": (4, 1)}, optimizer=mt.SGD(1), accumulate=2).step(X)


def masked_mean(least):
    def head(z, y):
        real = S.broadcast_like((y >= 0).expand_dims(2), z)
        return S.MakeLoss(S.sum(z**2 * real) / (S.maximum(S.sum(real), least) if least else S.sum(real)))

    return head


HEADS = {  # Of scores (rows, 3, 2) and labels (rows, 3); and whether the labels may be masked, or else ignored as -1
    "null": (lambda z, y: S.SoftmaxOutput(z, y, preserve_shape=True, use_ignore=True), True),
    "batch": (lambda z, y: S.SoftmaxOutput(z, y, preserve_shape=True, use_ignore=True, normalization="batch"), True),
    "valid": (lambda z, y: S.SoftmaxOutput(z, y, preserve_shape=True, use_ignore=True, normalization="valid"), True),
    "pixels": (lambda z, y: S.SoftmaxOutput(z.swapaxes(1, 2), y, multi_output=True, use_ignore=True), True),
    "regression": (lambda z, y: S.LinearRegressionOutput(z.sum(axis=2), y, grad_scale=0.5), True),
    "rows": (lambda z, y: S.MakeLoss(S.square(z.sum(axis=2) - y)), True),
    "over a threshold": (lambda z, y: S.MakeLoss(z.sum(axis=2) - y, normalization="valid", valid_thresh=0.5), True),
    "sum": (lambda z, y: S.MakeLoss(S.sum(z.sum(axis=2) * y) / 9), False),
    "mean": (lambda z, y: S.make_loss(S.mean(S.square(z.sum(axis=2) - y))), False),
    "masked mean": (masked_mean(0), False),
    "bounded masked mean": (masked_mean(1), False),
}


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(HEADS)), st.booleans()), min_size=1, max_size=3),
    st.sampled_from([(1, 2), (1, 3), (2, 1), (3, 1), (2, 2)]),
    st.integers(0, 10**6),
)
def test_random_mixtures_of_heads_and_masks_step_as_the_whole_batch_does(kinds, split, seed):
    random, (accumulate, devices) = np.random.default_rng(seed), split
    scores = S.FullyConnected(S.var("x"), num_hidden=6, name="fc").reshape((0, 3, 2))
    net = S.Group([HEADS[kind][0](scores * (1 + index), S.var(f"y{index}")) for index, (kind, _) in enumerate(kinds)])
    arrays = [random.normal(size=(6, 4))]
    for kind, masked in kinds:
        left_out = (random.uniform(size=(6, 3)) < 0.4) | (random.uniform(size=(6, 1)) < 0.3)
        left_out[random.integers(6), 0] = False
        label = np.ma.masked_array(random.integers(2, size=(6, 3)), left_out)
        arrays.append(label if masked and HEADS[kind][1] else label.filled(-1))
    options = {"labels": {f"y{index}": (6, 3) for index in range(len(kinds))}, "optimizer": mt.SGD(1)}
    whole = mt.Session(net, {"x": (6, 4)}, **options)
    start, expected = values(whole), whole.step(arrays)
    contexts = [f"cpu:{index}" for index in range(devices)]
    parted = mt.Session(net, {"x": (6, 4)}, params=start, accumulate=accumulate, context=contexts, **options)
    result = steps(parted, arrays, [0, *sorted(random.choice(range(1, 6), accumulate - 1, replace=False)), 6])
    assert_close(parted, whole)
    if accumulate == 1:
        assert result.loss == pytest.approx(expected.loss, rel=1e-4, abs=1e-6)
        assert_close(dict(enumerate(result.outputs)), dict(enumerate(expected.outputs)))
