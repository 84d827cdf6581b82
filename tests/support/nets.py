"""Small nets and data for tests, and stock MXNet's way of training them, which gives the expected values."""

import mxnet as mx
import numpy as np

import mxtrain as mt

S = mx.sym
CONTEXT = "cpu"  # `pytest --context` replaces it.


def mlp(classes=3, hidden=8, norm=False, dropout=0.0, **head):
    h = S.FullyConnected(S.var("data"), num_hidden=hidden, name="fc1")
    if norm:
        h = S.BatchNorm(h, fix_gamma=False, name="bn")
    h = S.Activation(h, act_type="tanh", name="act")
    if dropout:
        h = S.Dropout(h, p=dropout, name="drop")
    return S.SoftmaxOutput(S.FullyConnected(h, num_hidden=classes, name="fc2"), name="softmax", **head)


def convnet(filters=(6, 12), norm=False):
    h = S.var("data")
    for index, count in enumerate(filters):
        h = S.Convolution(h, num_filter=count, kernel=(3, 3), name=f"conv{index}")
        if norm:
            h = S.BatchNorm(h, fix_gamma=False, name=f"bn{index}")
        h = S.Activation(h, act_type="tanh", name=f"act{index}")
        h = S.Pooling(h, kernel=(2, 2), stride=(2, 2), pool_type="max", name=f"pool{index}")
    return S.SoftmaxOutput(S.FullyConnected(h, num_hidden=3, name="fc"), name="softmax")


def batch(rows=4, seed=0, shape=(5,), classes=3):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, *shape)).astype("float32"), rng.integers(classes, size=rows).astype("float32")


def batches(count, rows=4, **options):
    return [batch(rows, seed, **options) for seed in range(count)]


def session(net=None, shape=(4, 5), **options):
    options = {"optimizer": mt.SGD(0.1), "context": CONTEXT, **options}
    return mt.Session(mlp() if net is None else net, {"data": shape}, **options)


def values(arrays):
    return {name: array.asnumpy() for name, array in getattr(arrays, "params", arrays).items()}


def assert_close(actual, expected, tolerance=1e-5):
    """Compare two mappings of arrays, or Sessions. A tolerance of 0 asks for the same bits."""
    actual, expected = (dict(getattr(side, "params", side)) for side in (actual, expected))
    assert actual.keys() == expected.keys()
    for name in actual:
        one, other = (
            side[name] if isinstance(side[name], np.ndarray) else side[name].asnumpy() for side in (actual, expected)
        )
        assert np.isfinite(other).all(), name
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=name)


def module_after(net, start, data, optimizer, inputs=("data",), labels=("softmax_label",), fixed=None, **settings):
    """The parameters after `Module` has trained on tuples of arrays."""
    module = mx.mod.Module(net, inputs, labels, fixed_param_names=fixed)
    shapes = [(name, array.shape) for name, array in zip([*inputs, *labels], data[0])]
    module.bind(shapes[: len(inputs)], shapes[len(inputs) :] or None)
    arrays = {name: mx.nd.array(value) for name, value in start.items()}
    states = net.list_auxiliary_states()
    module.set_params({n: a for n, a in arrays.items() if n not in states}, {n: arrays[n] for n in states})
    module.init_optimizer(optimizer=optimizer, optimizer_params=settings)
    for item in data:
        fields = [mx.nd.array(array) for array in item]
        module.forward_backward(mx.io.DataBatch(fields[: len(inputs)], fields[len(inputs) :]))
        module.update()
    mx.nd.waitall()  # get_params does not wait for the running statistics.
    arguments, auxiliary = module.get_params()
    return values(arguments | auxiliary)


def softmax(logits, axis=-1):
    exponents = np.exp(logits - logits.max(axis, keepdims=True))
    return exponents / exponents.sum(axis, keepdims=True)


def mlp_probabilities(params, x):
    hidden = np.tanh(x @ params["fc1_weight"].T + params["fc1_bias"])
    return softmax(hidden @ params["fc2_weight"].T + params["fc2_bias"])
