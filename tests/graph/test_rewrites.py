"""The CPU rewrites and fused inference, against the plain graph."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import S, assert_close, batch, convnet, session, values

import mxtrain as mt
from mxtrain.graph import rewrites
from mxtrain.graph.nodes import Graph
from mxtrain.graph.shapes import tensor_dtypes, tensor_shapes


@pytest.fixture(scope="module", autouse=True)
def pad_even_small_nets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewrites, "MIN_WORK", 0)
        yield


def padded(net, shape, width=8, dtype=None):
    graph = Graph.parse(net)
    rewrites.pad_channels(graph, tensor_shapes(graph, {"data": shape}), tensor_dtypes(graph, {"data": dtype}), width)
    return graph


def filters(graph):
    return [node.option("num_filter") for node in graph.nodes() if node.op == "Convolution"]


@pytest.mark.parametrize(("width", "expected"), [(8, [24, 56]), (16, [32, 64])])
def test_padding_is_carried_to_the_last_pooling(width, expected):
    graph = padded(convnet((20, 50), norm=True), (2, 1, 14, 14), width)
    assert filters(graph) == expected
    assert [node.inputs[0].node.name for node in graph.nodes() if node.op == "slice_axis"] == ["pool1"]


@pytest.mark.parametrize(
    ("net", "shape", "dtype"),
    [
        (convnet((16, 32)), (2, 3, 14, 14), None),
        (convnet((2, 3)), (2, 1, 14, 14), None),
        (convnet((20, 50)), (2, 1, 14, 14), "float64"),
        (S.Convolution(S.var("data"), num_filter=12, kernel=(3, 3), num_group=2), (2, 6, 8, 8), None),
    ],
    ids=["aligned", "too wasteful", "float64", "groups"],
)
def test_what_would_not_gain_is_left_alone(net, shape, dtype):
    assert len(padded(net, shape, dtype=dtype).nodes()) == len(Graph.parse(net).nodes())


def test_pooling_moves_ahead_only_of_an_activation_that_nothing_else_reads():
    net = convnet()
    graph = Graph.parse(S.Group([net, net.get_internals()["act1_output"]]))
    rewrites.pool_first(graph)
    order = [node.name for node in graph.nodes() if node.op in ("Pooling", "Activation")]
    assert order == ["pool0", "act0", "act1", "pool1"]


@st.composite
def graphs(draw):
    """A random net of (symbol, channels, size) tensors, with branches, groups, shared weights and odd shapes."""
    channels, size = draw(st.sampled_from([1, 3, 5, 8])), draw(st.integers(6, 11))
    tensors = [(S.var("data"), channels, size)]
    shape = (draw(st.integers(2, 3)), channels, size, size)
    kinds = ["conv", "conv", "activation", "activation", "pool", "norm", "add", "concat", "shared", "other", "block"]
    for index, kind in enumerate(["conv", *draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=8))]):
        h, channels, size = tensors[-draw(st.sampled_from([1, 1, 1, min(2, len(tensors))]))]
        name = f"n{index}"
        if kind == "conv":
            groups = draw(st.sampled_from([1, 1, 1, 2])) if channels % 2 == 0 else 1
            kernel, channels = draw(st.sampled_from([1, 3])), draw(st.sampled_from([5, 6, 7, 8, 12, 13])) * groups
            options = {"kernel": (kernel,) * 2, "pad": (kernel // 2,) * 2, "no_bias": draw(st.booleans())}
            h = S.Convolution(h, num_filter=channels, num_group=groups, name=name, **options)
        if kind in ("activation", "block"):
            h = S.Activation(h, act_type=draw(st.sampled_from(["relu", "tanh", "sigmoid", "softrelu"])), name=name)
        if kind in ("pool", "block") and size > 2:
            kernel, full = draw(st.sampled_from([2, 3])), draw(st.booleans())
            options = {
                "pool_type": draw(st.sampled_from(["max", "max", "avg"])),
                "pooling_convention": "full" if full else "valid",
            }
            h, size = S.Pooling(h, kernel=(kernel,) * 2, stride=(2, 2), **options), (size - kernel + full) // 2 + 1
        if kind == "norm":
            h = S.BatchNorm(h, fix_gamma=draw(st.booleans()), eps=0.1, name=name)
        if kind == "add":
            h = h + draw(st.sampled_from([t for t, *rest in tensors if rest == [channels, size]]))
        if kind == "concat":
            other, more = draw(st.sampled_from([(t, c) for t, c, s in tensors if s == size]))
            h, channels = S.concat(h, other), channels + more
        if kind == "shared":
            weight = S.var(f"{name}_weight")
            for _ in range(2):
                h = S.tanh(S.Convolution(h, weight, num_filter=channels, kernel=(1, 1), no_bias=True))
        if kind == "other":
            h = draw(st.sampled_from([S.softmax(h, axis=1), S.LeakyReLU(h), S.Dropout(h, p=0.3), S.LRN(h, nsize=3)]))
        tensors.append((h, channels, size))
    logits = S.FullyConnected(tensors[-1][0], num_hidden=3, name="fc")
    head = S.SoftmaxOutput(S.relu(logits) if draw(st.booleans()) else logits, name="softmax")
    return S.Group([head, draw(st.sampled_from([*(t for t, *_ in tensors[1:]), logits]))]), shape


@settings(max_examples=60)
@given(graphs())
def test_random_graphs_give_the_plain_graphs_outputs_gradients_and_states(drawn):
    net, shape = drawn
    fast, plain = (session(net, shape, optimize=optimize) for optimize in (True, False))
    for seed in range(2):
        data = batch(shape[0], seed, shape[1:])
        for results in (
            [side.step(data).outputs for side in (fast, plain)],
            [side.predict(data) for side in (fast, plain)],
        ):
            assert_close(*(dict(enumerate(outputs)) for outputs in results), 1e-4)
        assert_close(fast.grads, plain.grads, 1e-4)
        assert_close(fast, plain, 1e-4)


def test_fetch_sees_the_users_tensors():
    fast, plain = (session(convnet(), (2, 1, 14, 14), optimize=optimize) for optimize in (True, False))
    names, data = ["conv0", "act0", "pool1", "act1_backward", "conv1_weight_backward"], batch(2, shape=(1, 14, 14))
    assert_close(fast.step(data, fetch=names).fetched, plain.step(data, fetch=names).fetched)


def swap_filters(trained):
    weight = trained.params["conv0_weight"]
    weight[:] = weight.asnumpy()[::-1]


CHANGES = {
    "step": lambda trained: trained.step(batch(2, shape=(1, 14, 14))),
    "set_params": lambda trained: trained.set_params({"fc_bias": np.arange(3.0)}, strict=False),
    "in place": lambda trained: trained.params["conv1_weight"].__imul__(2),
    "from NumPy, same values": swap_filters,
    "a running mean": lambda trained: trained.params.__setitem__("bn0_moving_mean", np.ones(6)),
    "an Updater": lambda trained: mt.Updater(mt.SGD(1)).update(
        trained.params, {"bn1_beta": trained.params["bn1_gamma"]}
    ),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_predictions_follow_the_weights_however_they_change(change, optimize):
    trained = session(convnet(norm=True), (2, 1, 14, 14), optimize=optimize)
    x = batch(3, shape=(1, 14, 14))[0]
    before = [trained.predict(rows)[0] for rows in (x, x[:2])]
    CHANGES[change](trained)
    fresh = session(convnet(norm=True), (2, 1, 14, 14), params=values(trained), optimize=False)
    for rows, old in zip((x, x[:2]), before):
        np.testing.assert_allclose(trained.predict(rows)[0], fresh.predict(rows)[0], atol=1e-5)
        assert not np.allclose(trained.predict(rows)[0], old, atol=1e-4)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_concat_that_crashes_stock_mxnet_trains(optimize):
    joined = S.concat(S.Convolution(S.var("data"), num_filter=5, kernel=(1, 1), name="first"), S.var("data"))
    net = S.MakeLoss(S.Convolution(joined, num_filter=8, kernel=(1, 1), name="second"))
    trained = session(net, (2, 3, 4, 4), optimize=optimize)
    expected = 16 * values(trained)["second_weight"].sum(axis=(0, 2, 3))[:5]
    trained.step(batch(2, shape=(3, 4, 4))[0])
    np.testing.assert_allclose(trained.grads["first_bias"].asnumpy(), expected, rtol=1e-4)


def test_filters_that_come_from_the_batch_are_not_cached():
    net = S.Convolution(S.var("image"), S.var("filters"), num_filter=1, kernel=(1, 1), no_bias=True)
    matcher = mt.Session(net, {"image": (1, 1, 1, 1), "filters": (1, 1, 1, 1)})
    assert [matcher.predict((np.ones((1,) * 4), np.full((1,) * 4, value)))[0].item() for value in (2, 3)] == [2, 3]


@pytest.mark.parametrize("kernel", [(5, 5), (7, 2), (4, 1)])
def test_stacked_rows_keep_the_gradients(kernel):
    h = S.Convolution(S.var("data"), num_filter=8 if kernel[0] == 4 else 20, kernel=kernel, name="conv")
    net = S.SoftmaxOutput(S.FullyConnected(S.tanh(h), num_hidden=3, name="fc"), name="softmax")
    graph, data = Graph.parse(net), batch(3, shape=(1, 9, 11))
    rewrites.stack_rows(graph, tensor_shapes(graph, {"data": (3, 1, 9, 11)}), ["data"], 8)
    assert [node.option("kernel") for node in graph.nodes() if node.name == "conv"] == [(1, kernel[1])]
    fast, plain = (session(net, (3, 1, 9, 11), optimize=optimize) for optimize in (True, False))
    for fetch in ([], ["data_backward", "conv_weight_backward"]):
        assert_close(fast.step(data, fetch=fetch).fetched, plain.step(data, fetch=fetch).fetched, 1e-4)
        assert_close(fast.grads, plain.grads, 1e-4)
