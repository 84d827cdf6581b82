"""The CPU rewrites and fused inference, against the plain graph."""

import functools

import attrs
import mxnet as mx
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from nets import S, assert_close, batch, convnet, session, values

import mxtrain as mt
from mxtrain.backends.mxnet import corrections, rewrites
from mxtrain.backends.mxnet.rewrites import channels, layouts, work
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Facts, Setting, apply
from mxtrain.graph.shapes import variable_shapes
from mxtrain.runtime.cpu import vector_width

pytestmark = pytest.mark.skipif(not vector_width(), reason="The rewrites need oneDNN's vectorised kernels.")


@pytest.fixture(scope="module", autouse=True)
def rewrite_even_small_nets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(work, "MIN_WORK", 0)
        patch.setattr(work, "MIN_VALUES", 0)
        patch.setattr(work, "MIN_POSITIONS", 0)
        yield


def training(net, shape, dtype="float32"):
    params = [name for name in net.list_inputs() if name not in ("data", "softmax_label")]
    return Setting(variable_shapes(Graph.parse(net), {"data": shape}), {"data": dtype}, params, params, training=True)


def padded(net, shape, width=8, dtype="float32"):
    graph = Graph.parse(net)
    channels.pad_channels(Facts(graph, training(net, shape, dtype)), width)
    return graph


def rewritten(net, shape):
    graph = Graph.parse(net)
    rewrites.speed_up(graph, training(net, shape))
    return graph.nodes()


def conv(h, filters=16, kernel=1, **options):
    return S.Convolution(h, num_filter=filters, kernel=(kernel,) * 2, pad=(kernel // 2,) * 2, **options)


@pytest.mark.parametrize(("width", "expected"), [(8, [24, 56]), (16, [32, 64])])
def test_padding_is_carried_to_the_last_pooling(width, expected):
    nodes = padded(convnet((20, 50), norm=True), (2, 1, 14, 14), width).nodes()
    assert [node.option("num_filter") for node in nodes if node.op == "Convolution"] == expected
    assert [node.inputs[0].node.name for node in nodes if node.op == "slice_axis"] == ["pool1"]


@pytest.mark.parametrize(
    ("net", "shape", "dtype"),
    [
        (convnet((16, 32)), (2, 3, 14, 14), "float32"),
        (convnet((2, 3)), (2, 1, 14, 14), "float32"),
        (convnet((20, 50)), (2, 1, 14, 14), "float64"),
        (conv(S.var("data"), 12, num_group=2), (2, 6, 8, 8), "float32"),
        (conv(conv(S.var("data"), 12), 16), (2, 20, 8, 8), "float32"),
    ],
    ids=["aligned", "too wasteful", "float64", "groups", "a copy of the image for little work"],
)
def test_what_would_not_gain_is_left_alone(net, shape, dtype):
    assert len(padded(net, shape, dtype=dtype).nodes()) == len(Graph.parse(net).nodes())


def test_pooling_moves_ahead_only_of_an_activation_that_nothing_else_reads():
    net = convnet()
    nodes = rewritten(S.Group([net, net.get_internals()["act1_output"]]), (2, 1, 14, 14))
    order = [node.op for node in nodes if node.op in ("Pooling", "Activation")]
    assert order == ["Pooling", "Activation", "Activation", "Pooling"]


def test_a_long_chain_is_walked_no_more_often_than_a_short_one(monkeypatch):
    def walks(length):
        h = S.var("data")
        for _ in range(length):
            h = S.concat(*[S.BatchNorm(conv(h, 12))] * 2)
            h = S.Pooling(S.tanh(S.LeakyReLU(h, act_type="prelu")), kernel=(1, 1), stride=(2, 2))
        setting, seen = training(h, (2, 3, 4, 4)), []
        with monkeypatch.context() as patch:
            patch.setattr(Graph, "nodes", lambda graph, walk=Graph.nodes: seen.append(graph) or walk(graph))
            rewrites.speed_up(Graph.parse(h), setting)
            apply(corrections.ALL, Graph.parse(h), setting)
            assert rewrites.can_fuse(Graph.parse(h), attrs.evolve(setting, training=False))
            rewrites.prepare_fusion(Graph.parse(h), attrs.evolve(setting, training=False))
        return len(seen)

    assert walks(12) == walks(3)


def gelu(h):
    return h * 0.5 * (1 + S.erf(h / 2**0.5))


def gated(h, channels):
    summary = S.Pooling(h, kernel=(1, 1), global_pool=True, pool_type="avg")
    return S.broadcast_mul(h, S.sigmoid(conv(summary, channels)))


def prelu(h, name, shape=None):
    return S.LeakyReLU(h, S.var(f"{name}_slope_weight", shape=shape), act_type="prelu")


# Layers that keep the shape, each with the operator that its rewrite removes in training.
LAYERS = {
    "relu6": (None, lambda h, channels, name: S.clip(h, 0, 1)),
    "normalised relu6": ("clip", lambda h, channels, name: S.clip(S.BatchNorm(h, fix_gamma=False, eps=0.1), 0, 1)),
    "bounds": ("_maximum_scalar", lambda h, channels, name: S.minimum(S.maximum(S.BatchNorm(h, eps=0.1), 0), 1)),
    "frozen relu6": (None, lambda h, channels, name: S.clip(S.BatchNorm(h, use_global_stats=True), 0, 6)),
    "prelu": ("prelu", lambda h, channels, name: prelu(h, name)),
    "normalised prelu": ("prelu", lambda h, channels, name: prelu(S.BatchNorm(h, eps=0.1), name)),
    "shared prelu": ("prelu", lambda h, channels, name: prelu(h, name, (1,))),
    "gelu": ("erf", lambda h, channels, name: gelu(h)),
    "cube": ("_power_scalar", lambda h, channels, name: S.tanh(h**3)),
    "swish": ("sigmoid", lambda h, channels, name: h * S.sigmoid(h)),
    "gate": ("broadcast_mul", lambda h, channels, name: gated(h, channels)),
    "bias": ("broadcast_sub", lambda h, c, name: S.broadcast_sub(S.var(f"{name}_weight", shape=(c, 1, 1)), h)),
    "centred": ("mean", lambda h, channels, name: S.broadcast_add(h, -S.mean(h, axis=1, keepdims=True))),
    "layer norm": ("LayerNorm", lambda h, c, name: S.reshape_like(S.LayerNorm(h.reshape((0, 0, -1)), eps=0.1), h)),
}


@pytest.mark.parametrize("layer", [name for name, (slow, _) in LAYERS.items() if slow])
def test_slow_operators_are_replaced(layer):
    slow, build = LAYERS[layer]
    nodes = rewritten(conv(build(conv(S.var("data")), 16, "layer")), (2, 3, 4, 4))
    assert slow not in [node.option("act_type") if node.op == "LeakyReLU" else node.op for node in nodes]


@st.composite
def graphs(draw):
    """A random net of (symbol, channels, size) tensors, with branches, groups, shared weights and odd shapes."""
    channels, size = draw(st.sampled_from([1, 3, 5, 8])), draw(st.integers(6, 11))
    tensors = [(S.var("data"), channels, size)]
    shape = (draw(st.integers(2, 3)), channels, size, size)
    kinds = ["conv", "conv", "activation", "activation", "pool", "norm", "add", "concat", "shared", "other", "block"]
    kinds += ["depthwise", "grouped", "summary", *["layer"] * 6]
    for index, kind in enumerate(["conv", *draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=8))]):
        h, channels, size = tensors[-draw(st.sampled_from([1, 1, 1, min(2, len(tensors))]))]
        name = f"n{index}"
        if kind == "conv":
            groups = draw(st.sampled_from([1, 1, 1, 2])) if channels % 2 == 0 else 1
            kernel, channels = draw(st.sampled_from([1, 3])), draw(st.sampled_from([5, 6, 8, 12, 13, 16])) * groups
            options = {"kernel": (kernel,) * 2, "pad": (kernel // 2,) * 2, "no_bias": draw(st.booleans())}
            h = S.Convolution(h, num_filter=channels, num_group=groups, name=name, **options)
        if kind == "depthwise":
            h = conv(h, channels, draw(st.sampled_from([3, 5])), num_group=channels, name=name)
        if kind == "grouped":
            h, channels = conv(prelu(conv(h, 32), name), 32, num_group=draw(st.sampled_from([2, 4, 8]))), 32
        if kind == "layer":
            h = LAYERS[draw(st.sampled_from(list(LAYERS)))][1](h, channels, name)
            h = conv(h, channels) if draw(st.booleans()) else h
        if kind == "summary":
            h, size = S.Pooling(h, kernel=(size, size), pool_type=draw(st.sampled_from(["max", "avg"]))), 1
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


def assert_like_plain(net, shape, frozen=()):
    fast, plain = (session(net, shape, optimize=optimize, frozen=frozen) for optimize in (True, False))
    for seed in range(2):
        data = batch(shape[0], seed, shape[1:])
        for results in (
            [side.step(data).outputs for side in (fast, plain)],
            [side.predict(data) for side in (fast, plain)],
        ):
            assert_close(*(dict(enumerate(outputs)) for outputs in results), 1e-4)
        assert_close(fast.grads, plain.grads, 1e-4)
        assert_close(fast, plain, 1e-4)


@settings(max_examples=40, phases=[Phase.generate])
@given(graphs(), st.data())
def test_random_graphs_give_the_plain_graphs_outputs_gradients_and_states(drawn, data):
    net, shape = drawn
    names = [name for name in net.list_arguments() if name not in ("data", "softmax_label", "fc_weight")]
    assert_like_plain(net, shape, [name for name in names if data.draw(st.sampled_from([False, False, True]))])


BAD_VALUES = st.sampled_from([np.nan, np.nan, np.inf, -np.inf])


def assert_nothing_is_hidden(net, shape, spoil, frozen=()):
    """`spoil` writes bad values into a dict of the data and the parameters."""
    sides = [session(net, shape, optimize=optimize, frozen=frozen) for optimize in (True, False)]
    x, labels = batch(shape[0], shape=shape[1:])
    arrays = values(sides[0]) | {"data": x}
    spoil(arrays)
    x = arrays.pop("data")
    shown = []
    for side in sides:
        for name, array in arrays.items():
            side.params[name][:] = array
        rows = [~np.isfinite(output).reshape(len(x), -1).all(1) for output in side.predict(x)]
        result = side.step((x, labels), update=False)
        in_outputs = not all(np.isfinite(output).all() for output in result.outputs)
        others = [*values(side.grads).values(), *(side.params[name].asnumpy() for name in side.auxiliary)]
        shown.append([*np.ravel(rows), in_outputs, in_outputs or not all(np.isfinite(a).all() for a in others)])
    fast, plain = np.array(shown)
    assert (fast >= plain).all(), shown


@settings(max_examples=15, phases=[Phase.generate])
@given(graphs(), st.data())
def test_random_graphs_show_each_nan_and_infinity_that_the_plain_graph_shows(drawn, data):
    def spoil(arrays):
        name = data.draw(st.sampled_from(["data"] * len(arrays) + sorted(arrays)))
        array = arrays[name]
        place = data.draw(st.sampled_from([0, (0,) * array.ndim, tuple(size // 2 for size in array.shape)]))
        array[place] = data.draw(BAD_VALUES)

    assert_nothing_is_hidden(*drawn, spoil)


def classified(h):
    return S.SoftmaxOutput(S.FullyConnected(h, num_hidden=3, name="fc"), name="softmax")


def swapped_halves(h):
    first, second = S.split(h, num_outputs=2, axis=-1)
    return S.concat(second, S.tanh(first), dim=2)


# From (rows, steps, 16) to the same shape.
SEQUENCE_LAYERS = [
    gelu,
    swapped_halves,
    S.LayerNorm,
    lambda h: h + S.LayerNorm(h, eps=1e-12),
    lambda h: S.FullyConnected(h, num_hidden=16, flatten=False),
    lambda h: S.broadcast_mul(S.mean(h, axis=1, keepdims=True), h),
    lambda h: S.broadcast_sub(h, S.sum(h, axis=0) / 4),
    lambda h: S.broadcast_add(S.mean(h, axis=1, keepdims=True), S.mean(h, axis=2, keepdims=True)),
    lambda h: S.squeeze(S.sum(conv(S.expand_dims(h, 1)), axis=1, keepdims=True), axis=1) / 16,
    lambda h: mx.gluon.rnn.LSTM(8, layout="NTC", bidirectional=True, input_size=16)(h),
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(SEQUENCE_LAYERS), min_size=2, max_size=5), st.integers(1, 3), st.integers(1, 9))
def test_random_sequence_nets_do_so_too(layers, rows, steps):
    h = S.FullyConnected(S.var("data"), num_hidden=16, flatten=False)
    for layer in layers:
        h = layer(h)
    assert_like_plain(classified(h), (rows, steps, 5))


@settings(max_examples=12)
@given(st.lists(st.integers(1, 9), min_size=4, max_size=4), st.booleans(), st.booleans(), st.booleans())
def test_batched_products_as_a_convolution_give_numpys_values_and_gradients(sizes, transpose_a, transpose_b, nested):
    count, rows, terms, columns = sizes
    outer, rng = (count, 2) if nested else (count,), np.random.default_rng(0)
    a, b, head = (
        rng.standard_normal((*outer, *shape), np.float32)
        for shape in [(rows, terms), (terms, columns), (rows, columns)]
    )

    def stored(array, transposed):
        return np.ascontiguousarray(array.swapaxes(-1, -2)) if transposed else array

    params = {"a_weight": stored(a, transpose_a), "b_weight": stored(b, transpose_b)}
    operands = [S.var(name, shape=array.shape) for name, array in params.items()]
    product = S.batch_dot(*operands, transpose_a=transpose_a, transpose_b=transpose_b)
    net = S.Group([S.MakeLoss(product * S.var("data")), S.BlockGrad(product)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(work, "gains_from_groups", lambda *_: True)
        assert "batch_dot" not in [node.op for node in rewritten(net, head.shape)]
        trained = session(net, head.shape, params=params, optimizer=mt.SGD(0, rescale_grad=1))
        assert_close({"y": trained.step(head, update=False).outputs[1]}, {"y": a @ b}, 1e-5)
    gradients = stored(head @ b.swapaxes(-1, -2), transpose_a), stored(a.swapaxes(-1, -2) @ head, transpose_b)
    assert_close(trained.grads, dict(zip(params, gradients)), 1e-5)


def attention(h):
    return S.batch_dot(S.softmax(S.batch_dot(h, S.tanh(h), transpose_b=True) / 6), h)


def test_attention_of_a_usual_size_does_what_the_plain_graph_does():
    net, shape = classified(attention(S.FullyConnected(S.var("data"), num_hidden=32, flatten=False))), (8, 64, 5)
    assert sum(node.op == "Convolution" for node in rewritten(net, shape)) == 2
    assert_like_plain(net, shape)
    assert_nothing_is_hidden(net, shape, lambda arrays: arrays["data"].put(7, np.inf))


def through_identities(activation, x, params, filters=16):
    """The output and gradients of an activation between convolutions that change nothing, for a gradient of 3."""
    options = {"num_group": filters, "no_bias": True}
    y = conv(activation(conv(S.var("data"), filters, name="first", **options)), filters, name="last", **options)
    ones = dict.fromkeys(["first_weight", "last_weight"], np.ones((filters, 1, 1, 1)))
    trained = session(S.Group([S.MakeLoss(y * 3), S.BlockGrad(y)]), x.shape, optimizer=mt.SGD(0))
    trained.set_params(ones | params, strict=False)
    predicted, result = trained.predict(x)[1], trained.step(x, fetch=["data_backward"], update=False)
    return predicted, result.outputs[1], result.fetched["data_backward"], values(trained.grads)


def images(numbers, filters=16):
    return np.tile(np.array(numbers, "float32"), (1, filters, 1, 1))


EXTREMES = [-np.inf, -1e30, -7, -1e-20, -0.0, 0, 1e-20, 0.1, 6, 6.000001, 1e8, 1e30, np.inf, np.nan]


@pytest.mark.parametrize("filters", [16, 12])
@pytest.mark.parametrize("numbers", [EXTREMES, [-2, 0, 5, -0.5]], ids=["extreme", "finite"])
def test_prelu_is_exact_for_any_input_and_slope(numbers, filters):
    x, slopes = images(numbers, filters), np.resize(np.float32([0, -0.5, 0.25, 3]), filters)
    activation = functools.partial(prelu, name="p")
    predicted, output, gradient, grads = through_identities(activation, x, {"p_slope_weight": slopes}, filters)
    factors = np.where(x > 0, 1, slopes[:, None, None])
    with np.errstate(invalid="ignore"):
        for result in (predicted, output):
            np.testing.assert_array_equal(result, x * factors)
    np.testing.assert_array_equal(gradient[~np.isnan(x)], 3 * factors[~np.isnan(x)])
    if np.isfinite(x).all():
        np.testing.assert_array_equal(grads["p_slope_weight"], 3 * np.minimum(x, 0).sum((0, 2, 3)))


def test_relu6_is_exact_for_any_input():
    x = images(EXTREMES)
    predicted, output, gradient, _ = through_identities(lambda h: S.clip(h, 0, 6), x, {})
    np.testing.assert_array_equal(output, x.clip(0, 6))
    np.testing.assert_array_equal(predicted[..., :-1], x.clip(0, 6)[..., :-1])
    np.testing.assert_array_equal(gradient[..., :-1], 3 * ((x >= 0) & (x <= 6))[..., :-1])


@pytest.mark.parametrize(
    "after", [lambda h: h, lambda h: S.Pooling(h, kernel=(1, 1), pool_type="avg")], ids=["convolution", "pooling"]
)
def test_relu6_after_batch_norm_keeps_the_kinks_large_values_and_nan(after):
    def activation(h):
        return after(S.clip(S.BatchNorm(h, fix_gamma=False, eps=1e-12, name="bn"), 0, 6))

    x = images([-1, 1])  # Normalised already
    x[0, -1, 0, 0] = np.inf
    gamma = np.resize(np.float32([3, 0, 0, 1e30, 1e8, 1, 1e-3, 0]), 16)
    beta = np.resize(np.float32([3, 0, 6, 0, 0, 6, 0, -1e-20]), 16)
    _, output, _, grads = through_identities(activation, x, {"bn_gamma": gamma, "bn_beta": beta})
    normalised = x[0, :-1] * gamma[:-1, None, None] + beta[:-1, None, None]
    np.testing.assert_allclose(output[0, :-1], normalised.clip(0, 6), rtol=0, atol=4.8e-7)
    np.testing.assert_array_equal(grads["bn_beta"][:-1], 3 * ((normalised >= 0) & (normalised <= 6)).sum((1, 2)))
    assert np.isnan(output[0, -1]).all()


def test_an_image_of_nan_gives_nan_through_a_fused_relu6():
    predictor = session(S.clip(conv(S.var("data")), 0, 6), (2, 3, 4, 4), optimizer=None)
    x = batch(2, shape=(3, 4, 4))[0]
    before = predictor.predict(x)[0]
    x[1] = np.nan
    after = predictor.predict(x)[0]
    np.testing.assert_allclose(after[0], before[0], atol=1e-6)
    assert np.isnan(after[1]).all()


@pytest.mark.parametrize(
    ("name", "value"), [("first_weight", np.nan), ("bn_moving_var", -1), ("bn_gamma", np.nan), ("first_weight", 3e38)]
)
def test_bad_weights_show_through_a_fused_relu6(name, value):
    h = S.clip(S.BatchNorm(conv(S.var("data"), name="first"), fix_gamma=False, name="bn"), 0, 6)
    fast, plain = (session(conv(h), (2, 3, 4, 4), optimizer=None, optimize=optimize) for optimize in (True, False))
    x = np.resize(np.float32([9, -9, 9]), (2, 4, 4, 3)).transpose(0, 3, 1, 2)
    for side in (fast, plain):
        assert np.isfinite(side.predict(x)[0]).all()
        side.params[name][:] = value
    np.testing.assert_allclose(fast.predict(x)[0], plain.predict(x)[0], rtol=1e-5)


@pytest.mark.parametrize("last", [lambda h: S.clip(h, 0, 6), S.exp])
def test_nan_that_arises_inside_a_net_shows_through_a_fused_dense_layer(last):
    net = last(S.FullyConnected(S.log(-S.abs(conv(S.var("data")))), num_hidden=3))
    assert np.isnan(session(net, (2, 3, 4, 4), optimizer=None).predict(batch(2, shape=(3, 4, 4))[0])[0]).all()


def test_relu6_is_fused_where_no_nan_can_arise(monkeypatch):
    bound, bind = [], S.Symbol.bind
    monkeypatch.setattr(S.Symbol, "bind", lambda *args, **options: bound.append(bind(*args, **options)) or bound[-1])
    mt.Session(inverted_residual(S.var("data"), 32), {"data": (2, 16, 4, 4)}).predict(np.ones((2, 16, 4, 4)))
    assert "clip" not in [node.op for node in Graph.parse(bound[-1].get_optimized_symbol()).nodes()]


def test_fused_layers_get_their_padded_weights_ready_made(monkeypatch):
    bound, bind = [], S.Symbol.bind
    monkeypatch.setattr(S.Symbol, "bind", lambda *args, **options: bound.append(bind(*args, **options)) or bound[-1])
    h = conv(S.relu(conv(conv(S.var("data"), 16), 29, 3)), 16, 3)
    mt.Session(h, {"data": (2, 3, 4, 4)}).predict(np.ones((2, 3, 4, 4)))
    assert "Pad" not in [node.op for node in Graph.parse(bound[-1].get_optimized_symbol()).nodes()]
    assert (32, 16, 3, 3) in [array.shape for array in bound[-1].arg_arrays]


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("name", ["conv0_weight", "conv1_bias"])
def test_check_finite_sees_nan_that_early_pooling_would_skip(name, norm):
    trained = session(convnet(norm=norm), (2, 1, 14, 14))
    trained.params[name][0] = np.nan
    mt.Monitor(1000, check_finite=True).install(trained)
    with pytest.raises(mt.NonFiniteError, match=name):
        trained.step(batch(2, shape=(1, 14, 14)))


def inverted_residual(h, filters, stride=1, **options):
    for groups, kernel, strides in (1, 1, 1), (filters, 3, stride):
        h = conv(h, filters, kernel, num_group=groups, stride=(strides,) * 2, **options)
        h = S.clip(S.BatchNorm(h, fix_gamma=False, eps=0.1), 0, 1)
    return conv(h, **options)


def test_a_relu6_between_convolutions_takes_one_pass_beside_its_batch_norm():
    nodes = rewritten(inverted_residual(S.var("data"), 32), (2, 16, 4, 4))
    assert sum("BatchNorm" in node.op for node in nodes) == 4


@settings(max_examples=10, phases=[Phase.generate])
@given(st.sampled_from([16, 28, 48]), st.integers(1, 2), st.integers(1, 9), st.booleans(), st.data())
def test_mobilenet_units_do_what_the_plain_graph_does(filters, stride, size, no_bias, data):
    net = classified(inverted_residual(S.var("data"), filters, stride, no_bias=no_bias))
    names = [name for name in net.list_arguments() if name not in ("data", "softmax_label", "fc_weight")]
    assert_like_plain(net, (3, 16, size, size), data.draw(st.lists(st.sampled_from(names), unique=True)))


UNUSUAL_READERS = {
    "groups of 8": lambda h: conv(h, 64, 3, num_group=8),
    "groups of 4": lambda h: conv(h, 64, num_group=16),
    "transposed groups": lambda h: S.Deconvolution(h, num_filter=32, kernel=(1, 1), num_group=4),
    "behind a sum": lambda h: conv(S.BatchNorm(h + conv(h, 64), eps=0.1), 16, num_group=2),
    "pooling to one pixel": lambda h: conv(S.Pooling(h, kernel=(4, 4), stride=(4, 4))),
    "pooling to one row": lambda h: conv(S.Pooling(h, kernel=(6, 1), pool_type="avg")),
    "a sum with single blocks": lambda h: S.BatchNorm(S.concat(*[conv(h) for _ in range(4)]) + h, eps=0.1),
}


@pytest.mark.parametrize("reader", UNUSUAL_READERS)
@pytest.mark.parametrize("layer", ["normalised relu6", "normalised prelu"])
@pytest.mark.parametrize("confined", [True, False])
def test_an_activation_trains_ahead_of_a_layer_with_an_unusual_layout(layer, reader, confined, monkeypatch):
    if not confined:  # As for a convolution that is too small to gain from the copies
        monkeypatch.setattr(layouts, "is_large", lambda *_: False)
    h = LAYERS[layer][1](conv(S.var("data"), 64), 64, "layer")
    assert_like_plain(classified(UNUSUAL_READERS[reader](h)), (2, 3, 6, 6))


@pytest.mark.skipif(vector_width() != 16, reason="Only AVX-512 has blocks narrower than its vectors.")
@pytest.mark.parametrize(
    ("groups", "norm", "copies"),
    [(8, S.BatchNorm, 2), (16, S.BatchNorm, 2), (4, S.BatchNorm, 0), (64, S.BatchNorm, 0), (8, S.relu, 0)],
)
def test_narrow_groups_get_plain_copies_in_a_net_with_batch_norm(groups, norm, copies):
    nodes = rewritten(norm(conv(conv(S.var("data"), 64), 64, num_group=groups)), (2, 3, 4, 4))
    assert sum(node.op == "slice_axis" for node in nodes) == copies


@pytest.mark.parametrize("scale", [1e-4, 1e-8, 1e-20])
def test_relu6_keeps_the_values_and_gradients_of_a_channel_that_weight_decay_has_shrunk(scale):
    def activation(h):
        return S.clip(S.BatchNorm(h, fix_gamma=False, eps=1e-12, name="bn"), 0, 6)

    x = images([-1, 1])
    params = {"bn_gamma": np.full(16, scale), "bn_beta": np.full(16, scale / 2)}
    _, output, _, grads = through_identities(activation, x, params)
    np.testing.assert_allclose(output, images([0, 1.5 * scale]), rtol=1e-4)
    np.testing.assert_array_equal(grads["bn_beta"], 3)


def test_nan_in_one_channel_of_a_relu6_reaches_every_filter_of_the_next_convolution():
    h = S.BatchNorm(conv(S.var("data"), num_group=16), fix_gamma=False)
    x = batch(2, shape=(16, 4, 4))[0]
    x[0, 3, 0, 0] = np.nan
    assert np.isnan(session(S.MakeLoss(conv(S.clip(h, 0, 6), 32)), x.shape).step(x).outputs[0]).all()


@pytest.mark.parametrize(
    "layer", ["normalised prelu", "gelu", "cube", "swish", "gate", "bias", "centred", "layer norm"]
)
@pytest.mark.parametrize("extreme", [0, 1e15, np.inf, -np.inf, np.nan])
def test_extreme_inputs_give_what_the_plain_graph_gives(layer, extreme):
    net = S.MakeLoss(LAYERS[layer][1](conv(S.var("data"), num_group=16, name="first"), 16, "layer"))
    x = batch(2, shape=(16, 4, 4))[0]
    x[0, 0, 0, 0] = extreme
    fast, plain = (session(net, x.shape, optimize=on).step(x, fetch=["data_backward"]) for on in (True, False))
    np.testing.assert_allclose(fast.outputs[0], plain.outputs[0], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(*(side.fetched["data_backward"] for side in (fast, plain)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("between", [S.tanh, S.relu, lambda h: S.BatchNorm(h, use_global_stats=True)])
def test_padding_makes_no_nan_of_infinite_inputs(between):
    net = classified(S.tanh(conv(between(conv(S.var("data"), 12, name="first")), 12, name="second")))
    x, labels = batch(2, shape=(3, 4, 4))
    x[0, 0, 1, 1] = -np.inf
    fast, plain = (session(net, x.shape, optimize=optimize) for optimize in (True, False))
    for side in (fast, plain):  # Of one sign, so that infinities don't cancel
        side.set_params(
            {name: abs(side.params[name].asnumpy()) for name in ("first_weight", "second_weight")}, strict=False
        )
    assert_close({"y": fast.predict(x)[0]}, {"y": plain.predict(x)[0]})
    assert_close(*({"y": side.step((x, labels)).outputs[0]} for side in (fast, plain)))


@pytest.mark.parametrize("optimize", [True, False])
def test_a_reshape_between_batch_norm_and_a_convolution_trains(optimize):
    """Stock MXNet hands the BatchNorm a gradient that is marked with the other shape, and overruns a buffer."""
    h = S.BatchNorm(S.var("data"), fix_gamma=False, name="bn").reshape((2, 16, 0, 0))
    trained = session(S.MakeLoss(conv(h, name="conv")), (1, 32, 4, 4), optimize=optimize)
    expected = np.tile(values(trained)["conv_weight"].sum(axis=(0, 2, 3)), 2)
    trained.step(batch(1, shape=(32, 4, 4))[0])
    gradient = trained.grads["bn_beta"].asnumpy()
    np.testing.assert_allclose(gradient, 16 * expected, rtol=1e-4, atol=1e-5)


def test_fetch_sees_the_users_tensors():
    fast, plain = (session(convnet(), (2, 1, 14, 14), optimize=optimize) for optimize in (True, False))
    names, data = ["conv0", "act0", "pool1", "act1_backward", "conv1_weight_backward"], batch(2, shape=(1, 14, 14))
    assert_close(fast.step(data, fetch=names).fetched, plain.step(data, fetch=names).fetched)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("layer", [lambda h: S.clip(h, 0, 1), lambda h: h * 2, lambda h: prelu(h, "p")])
def test_eight_readers_of_an_image_give_the_gradient_of_one_that_is_read_eight_times(layer, optimize):
    def gradient(readers):
        branches = [conv(reader, name=f"branch{index}") for index, reader in enumerate(readers)]
        trained = session(classified(S.add_n(*branches)), (2, 3, 4, 4), optimize=optimize)
        trained.step(batch(2, shape=(3, 4, 4)))
        return {"first": trained.grads["first_weight"]}

    h = S.BatchNorm(conv(S.var("data"), name="first"))
    assert_close(gradient([layer(h) for _ in range(8)]), gradient([layer(h)] * 8), 1e-4)


def test_a_monitor_sees_the_users_tensors():
    h = prelu(conv(S.var("data"), 12, name="wide"), "p")
    h = S.clip(S.BatchNorm(conv(h, 12, 3, num_group=12, name="depthwise"), name="bn"), 0, 6, name="relu6")
    net, seen = classified(S.LayerNorm(S.flatten(conv(h, 12, name="narrow")), name="norm")), []
    for optimize in (True, False):
        trained = session(net, (2, 3, 4, 4), optimize=optimize)
        with mt.Monitor(1, lambda array: array).install(trained) as monitor:
            trained.step(batch(2, shape=(3, 4, 4)))
        seen.append({name: np.asarray(value) for _, name, value in monitor.records})
    assert {"relu6_output", "bn_output_backward", "norm_output", "p_slope_weight_backward"} <= seen[0].keys()
    assert_close(*seen, 1e-4)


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


def test_a_dense_layer_after_a_convolution_of_one_pixel_predicts_between_steps():
    """With AVX-512, that convolution's output counts as plain or not depending on what its memory held before."""
    pooled = S.Pooling(S.Pooling(S.var("data"), kernel=(3, 3), stride=(2, 2)), kernel=(3, 3), pool_type="avg")
    logits = S.FullyConnected(conv(pooled, 32, no_bias=True), num_hidden=3, name="fc")
    assert_like_plain(S.Group([S.SoftmaxOutput(S.relu(logits), name="softmax"), pooled]), (2, 5, 8, 8))


def test_a_dense_layer_after_pooling_a_plain_image_to_one_pixel_predicts_between_steps(monkeypatch):
    monkeypatch.setattr(work, "MIN_WORK", 10**6)
    h = prelu(S.BatchNorm(conv(S.var("data"), 32), use_global_stats=True), "p")
    summary = S.Pooling(h, kernel=(1, 1), global_pool=True, pool_type="avg")
    h = S.broadcast_mul(h, S.sigmoid(conv(S.relu(conv(summary, 8)), 32)))
    net = classified(S.Pooling(h, kernel=(1, 1), global_pool=True, pool_type="avg"))
    fast, plain = (session(net, (2, 3, 6, 6), optimize=optimize) for optimize in (True, False))
    data = batch(2, shape=(3, 6, 6))
    for _ in range(3):
        np.testing.assert_allclose(fast.predict(data)[0], plain.predict(data)[0], atol=1e-5)


def test_filters_that_come_from_the_batch_are_not_cached():
    net = S.Convolution(S.var("image"), S.var("filters"), num_filter=1, kernel=(1, 1), no_bias=True)
    matcher = mt.Session(net, {"image": (1, 1, 1, 1), "filters": (1, 1, 1, 1)})
    assert [matcher.predict((np.ones((1,) * 4), np.full((1,) * 4, value)))[0].item() for value in (2, 3)] == [2, 3]


@pytest.mark.parametrize("kernel", [(5, 5), (7, 2), (4, 1)])
def test_stacked_rows_keep_the_gradients(kernel):
    h = S.Convolution(S.var("data"), num_filter=8 if kernel[0] == 4 else 20, kernel=kernel, name="conv")
    net = S.SoftmaxOutput(S.FullyConnected(S.tanh(h), num_hidden=3, name="fc"), name="softmax")
    data, nodes = batch(3, shape=(1, 9, 11)), rewritten(net, (3, 1, 9, 11))
    if vector_width() == 8:
        assert [node.option("kernel") for node in nodes if node.name == "conv"] == [(1, kernel[1])]
    fast, plain = (session(net, (3, 1, 9, 11), optimize=optimize) for optimize in (True, False))
    for fetch in ([], ["data_backward", "conv_weight_backward"]):
        assert_close(fast.step(data, fetch=fetch).fetched, plain.step(data, fetch=fetch).fetched, 1e-4)
        assert_close(fast.grads, plain.grads, 1e-4)
