import json

import mxnet as mx
import numpy as np
import pytest

import mxtrain as mt
from mxtrain import layers as L

X = mx.sym.var("x")


def graph(symbol):
    return [(node["op"], node["name"], node.get("attrs", {})) for node in json.loads(symbol.tojson())["nodes"]]


def run(symbol, x, context):
    executor = symbol.simple_bind(context, x=x.shape)
    rng = np.random.default_rng(0)
    for array in [*executor.arg_arrays, *executor.aux_arrays]:
        array[:] = rng.uniform(0.1, 1, array.shape)
    return executor.forward(x=mx.nd.array(x, context))[0].asnumpy()


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (L.convolution("a", X, 6, 3), mx.sym.Convolution(X, kernel=(3, 3), num_filter=6, name="a")),
        (
            L.convolution("a", X, np.int64(4), [np.int64(3), 1], stride=2, pad=(1, 0), num_group=2, no_bias=True),
            mx.sym.Convolution(
                X, kernel=(3, 1), num_filter=4, stride=(2, 2), pad=(1, 0), num_group=2, no_bias=1, name="a"
            ),
        ),
        (L.fully_connected("a", X, 5, flatten=False), mx.sym.FullyConnected(X, num_hidden=5, flatten=False, name="a")),
        (L.pooling("a", X, 2), mx.sym.Pooling(X, kernel=(2, 2), name="a")),
        (L.pooling("a", X, pool_type="avg", global_pool=True), mx.sym.Pooling(X, pool_type="avg", global_pool=True)),
        (L.pooling("a", X, (2,), global_pool=True), mx.sym.max(X, axis=(2, 3), keepdims=True)),
        (L.activation("a", X, "tanh"), mx.sym.tanh(X)),
        (L.batch_norm("a", X), mx.sym.BatchNorm(X, name="a")),
        (L.dropout("a", X, 0.3), mx.sym.Dropout(X, 0.3)),
        (L.embedding("a", X, 7, 3), mx.sym.Embedding(X, input_dim=7, output_dim=3, name="a")),
        (L.flatten("a", X), mx.sym.flatten(X)),
        (L.add("a", X, X, X), X * 3),
        (L.softmax_output("a", X, multi_output=True), mx.sym.SoftmaxOutput(X, multi_output=True, name="a")),
    ],
)
def test_layers_match_mxnet(ours, stock, context):
    x = np.random.default_rng(1).uniform(0, 6, (2, 4, 5, 5))
    assert type(ours) is mx.sym.Symbol and ours.name == "a"
    assert ours.list_inputs() == stock.list_inputs()
    np.testing.assert_allclose(run(ours, x, context), run(stock, x, context), rtol=1e-6)


def test_l2_norm_treats_each_sample_alone(context):
    x = np.array([[[3, 0], [0, 4]], [[0, 0], [50, 120]]])
    np.testing.assert_allclose(run(L.l2_norm("n", X), x, context), x / np.array([5, 130])[:, None, None], rtol=1e-6)


def test_variables_carry_their_attributes_and_can_be_shared():
    weight = L.variable("w", shape=[np.int64(2), 3], dtype=np.float64, init=mx.init.One(), lr_mult=0.5)
    stock = mx.sym.var("w", shape=(2, 3), dtype="float64", init=mx.init.One(), lr_mult=0.5)
    assert weight.list_attr() == stock.list_attr()
    assert L.fully_connected("fc", X, 2, weight=weight, no_bias=True).list_arguments() == ["x", "w"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: L.convolution("c", X, 4, 3, num_group=0), "'c': num_group must be a whole number from 1"),
        (lambda: L.convolution("c", X, 4, 3, num_group=3), "must divide"),
        (lambda: L.convolution("c", X, 4, 3, stride=0), "stride"),
        (lambda: L.convolution("c", X, 4, 3, dilate=(1, 0)), "dilate"),
        (lambda: L.convolution("c", X, 4, 3, pad=-1), "pad"),
        (lambda: L.convolution("c", X, 4, (3,), stride=(1, 1)), "stride must have 1 sizes"),
        (lambda: L.convolution("c", X, 4, (3,), layout="NCHW"), "layout"),
        (lambda: L.convolution("c", X, 4, ()), "kernel"),
        (lambda: L.convolution("c", X, 4, 3, strides=2), "Did you mean 'stride'"),
        (lambda: L.convolution("c", X, None, 3), "num_filter"),
        (lambda: L.pooling("p", X), "kernel"),
        (lambda: L.pooling("p", X, 2, stride=0), "stride"),
        (lambda: L.pooling("p", X, 2, pad=2), "smaller than kernel"),
        (lambda: L.pooling("p", X, 2, "mean"), "max, avg"),
        (lambda: L.pooling("p", X, 2, "lp"), "p_value"),
        (lambda: L.fully_connected("f", X, 2.5), "num_hidden"),
        (lambda: L.fully_connected("f", X, 2**31), "num_hidden"),
        (lambda: L.fully_connected("f", X, 2, no_bias="no"), "True or False"),
        (lambda: L.fully_connected("f", X, 2, no_bias=True, bias=X), "'f'"),
        (lambda: L.fully_connected(X, "f", 2), "first argument is its name"),
        (lambda: L.fully_connected("f", mx.nd.ones(2), 2), "Symbol"),
        (lambda: L.flatten("f", mx.sym.Group([X, X])), "one output"),
        (lambda: L.activation("a", X, "gelu"), "relu, sigmoid"),
        (lambda: L.dropout("d", X, 1), "p must be"),
        (lambda: L.dropout("d", X, float("nan")), "p must be"),
        (lambda: L.batch_norm("b", X, eps=0), "eps"),
        (lambda: L.embedding("e", X, 0, 3), "input_dim"),
        (lambda: L.l2_norm("n", X, mode="always"), "instance"),
        (lambda: L.softmax_output("s", X, "y"), "label must be a Symbol"),
        (lambda: L.variable("v", dtype="float33"), "dtype"),
        (lambda: L.add("s", X, 1), "Symbol"),
    ],
)
def test_bad_options_are_refused(build, message):
    with pytest.raises(mt.InputError, match=message):
        build()


def test_from_dict_builds_the_same_graph_in_any_order():
    layers = {
        "out": {"class": "softmax_output", "from": ["fc", "y"]},
        "fc": {"class": "fully_connected", "num_hidden": 3, "from": "conv"},
        "y": {"class": "variable"},
        "conv": {"class": "convolution", "num_filter": 2, "kernel": [3, 3], "from": ["data"]},
    }
    before = json.dumps(layers)
    hidden = L.fully_connected("fc", L.convolution("conv", L.variable("data"), 2, 3), 3)
    assert graph(L.from_dict(layers)) == graph(L.softmax_output("out", hidden, L.variable("y")))
    assert json.dumps(layers) == before


def test_from_dict_joins_sources_and_finds_the_outputs(context):
    layers = {
        "twice": {"class": "add", "from": ["x", "x"]},
        "both": {"class": "activation", "act_type": "relu", "from": ["x", "twice"]},
        "flat": {"class": "flatten", "from": "x"},
    }
    assert L.from_dict(layers, inputs="x").list_outputs() == ["both_output", "flat_output"]
    both = L.from_dict(layers, inputs=["x"], outputs="both")
    assert run(both, np.array([[1, -2]]), context).tolist() == [[1, 0, 2, 0]]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"a": {"class": "flaten", "from": "data"}}, "'a'.*class named 'flaten'.*'flatten'"),
        ({"a": {"class": "flatten", "from": "dat"}}, "'a'.*named 'dat'.*'data'"),
        ({"a": {"class": "flatten", "from": "b"}, "b": {"class": "flatten", "from": "a"}}, "cycle: a -> b -> a"),
        ({"a": {"class": "flatten", "from": "a"}}, "cycle: a -> a"),
        ({"a": {"class": "flatten"}}, "'a': 'from' is missing"),
        ({"a": {"from": "data"}}, "'a'.*'class'"),
        ({"a": {"class": "flatten", "from": 3}}, "'from' of layer 'a'"),
        ({"a": {"class": "fully_connected", "from": "data"}}, "'a'.*num_hidden"),
        ({"a": {"class": "variable"}}, "no output"),
        ({}, "mapping"),
    ],
)
def test_from_dict_names_what_is_wrong(layers, message):
    with pytest.raises(mt.InputError, match=message):
        L.from_dict(layers)
