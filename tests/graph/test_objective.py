"""Every kind of head: the gradient is that of the mean loss, and `.loss` is that loss."""

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batch, mlp, mlp_probabilities, module_after, session, softmax, values

import mxtrain as mt

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 6))
REAL, CLASSES, GRID = RNG.uniform(size=(4, 6)), RNG.integers(6, size=4), RNG.integers(3, size=(4, 2))
IGNORING = np.where(np.arange(4) == 1, -1, CLASSES)


def picked(z, labels, axis=-1):
    return -np.log(np.take_along_axis(softmax(z, axis), np.expand_dims(labels, axis), axis))


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def squares(z, y):
    return S.square(z - y)


HEADS = {
    "softmax": (S.SoftmaxOutput, CLASSES, lambda z: picked(z, CLASSES).mean()),
    "batch": (lambda z, y: S.SoftmaxOutput(z, y, normalization="batch"), CLASSES, lambda z: picked(z, CLASSES).mean()),
    "scaled": (lambda z, y: S.SoftmaxOutput(z, y, grad_scale=0.3), CLASSES, lambda z: 0.3 * picked(z, CLASSES).mean()),
    "ignore": (
        lambda z, y: S.SoftmaxOutput(z, y, use_ignore=True),
        IGNORING,
        lambda z: picked(z, CLASSES)[[0, 2, 3]].sum() / 4,
    ),
    "valid": (
        lambda z, y: S.SoftmaxOutput(z, y, use_ignore=True, normalization="valid"),
        IGNORING,
        lambda z: picked(z, CLASSES)[[0, 2, 3]].mean(),
    ),
    "soft": (S.SoftmaxOutput, softmax(REAL), lambda z: -(softmax(REAL) * np.log(softmax(z))).sum() / 4),
    "pixels": (
        lambda z, y: S.SoftmaxOutput(z.reshape((0, 3, 2)), y, multi_output=True),
        GRID,
        lambda z: picked(z.reshape(4, 3, 2), GRID, 1).mean(),
    ),
    "sequence": (
        lambda z, y: S.SoftmaxOutput(z.reshape((0, 2, 3)), y, preserve_shape=True),
        GRID,
        lambda z: picked(z.reshape(4, 2, 3), GRID).sum() / 4,
    ),
    "flattened": (
        lambda z, y: S.SoftmaxOutput(z.reshape((-1, 3)), y.reshape((-1,))).reshape((-1, 2, 3)),
        GRID,
        lambda z: picked(z.reshape(4, 2, 3), GRID).sum() / 4,
    ),
    "linear": (S.LinearRegressionOutput, REAL, lambda z: ((z - REAL) ** 2).mean() / 2),
    "mae": (S.MAERegressionOutput, REAL, lambda z: abs(z - REAL).mean()),
    "logistic": (
        S.LogisticRegressionOutput,
        REAL,
        lambda z: -(REAL * np.log(sigmoid(z)) + (1 - REAL) * np.log(1 - sigmoid(z))).mean(),
    ),
    "MakeLoss": (lambda z, y: S.MakeLoss(squares(z, y)), REAL, lambda z: ((z - REAL) ** 2).sum() / 4),
    "make_loss": (lambda z, y: S.make_loss(squares(z, y)), REAL, lambda z: ((z - REAL) ** 2).sum() / 4),
    "one value": (lambda z, y: S.MakeLoss(S.mean(squares(z, y))), REAL, lambda z: ((z - REAL) ** 2).mean()),
    "one sum": (lambda z, y: S.MakeLoss(S.sum(squares(z, y))), REAL, lambda z: ((z - REAL) ** 2).sum()),
    "two sums": (
        lambda z, y: S.MakeLoss(S.sum(squares(z, y), axis=(0, 1)) + 2 * S.sum(S.abs(z))),
        REAL,
        lambda z: ((z - REAL) ** 2).sum() + 2 * abs(z).sum(),
    ),
    "sum of means": (
        lambda z, y: S.MakeLoss(S.sum(S.mean(squares(z, y), axis=0))),
        REAL,
        lambda z: ((z - REAL) ** 2).sum() / 4,
    ),
    "MakeLoss batch": (
        lambda z, y: S.MakeLoss(squares(z, y), normalization="batch"),
        REAL,
        lambda z: ((z - REAL) ** 2).sum() / 4,
    ),
    "flat MakeLoss batch": (
        lambda z, y: S.MakeLoss(S.sum(squares(z, y), axis=1), normalization="batch"),
        REAL,
        lambda z: ((z - REAL) ** 2).sum() / 4,
    ),
    "MakeLoss valid": (
        lambda z, y: S.MakeLoss(squares(z, y), normalization="valid"),
        REAL,
        lambda z: ((z - REAL) ** 2).mean(),
    ),
    "detector": (  # As in SSD, further outputs pass through heads that have no gradient.
        lambda z, y: S.Group([probabilities := S.SoftmaxOutput(z, y), S.MakeLoss(probabilities * 2, grad_scale=0)]),
        CLASSES,
        lambda z: picked(z, CLASSES).mean(),
    ),
    "head in a head": (
        lambda z, y: S.MakeLoss(-S.log(S.pick(S.SoftmaxOutput(z, y), y))),
        CLASSES,
        lambda z: picked(z, CLASSES).mean(),
    ),
    "mixed group": (
        lambda z, y: S.Group(
            [S.LinearRegressionOutput(z, y), S.MakeLoss(S.mean(S.square(z))), S.BlockGrad(z), S.argmax(z, axis=1)]
        ),
        REAL,
        lambda z: ((z - REAL) ** 2).mean() / 2 + (z**2).mean(),
    ),
}


def scaled_input(head, **options):
    net = head(S.broadcast_mul(S.var("x"), S.var("w", shape=(1, 6))), S.var("y"))
    inputs = {"x": mt.Spec((4, 6), "float64")}
    return mt.Session(net, inputs, labels=["y"], optimizer=mt.SGD(1.0), params={"w": np.ones((1, 6))}, **options)


def slope(loss):
    return np.array([[(loss(X * (1 + step)) - loss(X * (1 - step))) / 2e-6 for step in np.eye(6) * 1e-6]])


@pytest.mark.parametrize("context", ["cpu", ["cpu:0", "cpu:1", "cpu:2"]], ids=["one", "three"])
@pytest.mark.parametrize("kind", HEADS)
def test_a_step_follows_the_mean_loss(kind, context):
    head, labels, loss = HEADS[kind]
    trained = scaled_input(head, context=context)
    result = trained.step((X, labels))
    assert result.loss == pytest.approx(loss(X), rel=1e-5)
    assert trained.params["w"].dtype == np.float64
    np.testing.assert_allclose(1 - trained.params["w"].asnumpy(), slope(loss), atol=2e-6)
    np.testing.assert_allclose(trained.grads["w"].asnumpy(), slope(loss), atol=2e-6)
    for output, expected in zip(result.outputs, scaled_input(head).step((X, labels)).outputs, strict=True):
        np.testing.assert_allclose(output, expected)


@pytest.mark.parametrize("kind", HEADS)
def test_accumulation_equals_the_larger_batch(kind):
    head, labels, loss = HEADS[kind]
    trained = scaled_input(head, accumulate=2)
    trained.step((X[:3], labels[:3]))
    assert (trained.updates, trained.pending) == (0, 1)
    trained.step((X[3:], labels[3:]))
    assert (trained.updates, trained.pending) == (1, 0)
    np.testing.assert_allclose(1 - trained.params["w"].asnumpy(), slope(loss), atol=2e-6)


@pytest.mark.parametrize("context", ["cpu", ["cpu:0", "cpu:1"]], ids=["one", "two"])
@pytest.mark.parametrize("normalization", ["null", "batch"])
def test_an_explicit_rescale_grad_replaces_the_rule(normalization, context):
    net = mlp(normalization=normalization)
    trained = session(net, optimizer=mt.SGD(0.1, rescale_grad=0.7), context=context)
    # Module adds up its devices' gradients, each of which a normalising head has divided by that device's rows.
    rescale = 1.4 if (normalization, len(trained.contexts)) == ("batch", 2) else 0.7
    expected = module_after(net, values(trained), [batch()], "sgd", learning_rate=0.1, rescale_grad=rescale)
    trained.step(batch())
    assert_close(trained, expected)


MASK = np.array([[0, 0, 0], [0, 1, 1], [0, 0, 1], [0, 0, 0]], bool)
TAGS, TARGETS = RNG.integers(2, size=(4, 3)), RNG.uniform(size=(4, 3, 2))


def by_time(z):
    return z.reshape((0, 3, 2))


def real_tags(z):
    return picked(z.reshape(4, 3, 2), TAGS)[~MASK]


def real_squares(z):
    return ((z.reshape(4, 3, 2) - TARGETS) ** 2)[~MASK]


MASKED = {
    "sequence": (
        lambda z, y: S.SoftmaxOutput(by_time(z), y, preserve_shape=True),
        TAGS,
        lambda z: real_tags(z).sum() / 4,
    ),
    "batch": (
        lambda z, y: S.SoftmaxOutput(z.reshape((-1, 2)), y.reshape((-1,)), normalization="batch"),
        TAGS,
        lambda z: real_tags(z).mean(),
    ),
    "time-major": (
        lambda z, y: S.SoftmaxOutput(by_time(z).swapaxes(0, 1), y.swapaxes(0, 1), preserve_shape=True),
        TAGS,
        lambda z: real_tags(z).sum() / 4,
    ),
    "pixels": (
        lambda z, y: S.SoftmaxOutput(by_time(z).swapaxes(1, 2), y, multi_output=True),
        TAGS,
        lambda z: real_tags(z).mean(),
    ),
    "regression": (lambda z, y: S.LinearRegressionOutput(by_time(z), y), TARGETS, lambda z: real_squares(z).mean() / 2),
    "MakeLoss": (lambda z, y: S.MakeLoss(squares(by_time(z), y)), TARGETS, lambda z: real_squares(z).sum() / 4),
    "MakeLoss batch": (
        lambda z, y: S.MakeLoss(S.sum(squares(by_time(z), y), axis=2).reshape((-1, 1)), normalization="batch"),
        TARGETS,
        lambda z: real_squares(z).sum(axis=1).mean(),
    ),
}


def masked(labels, fill=99):
    mask = np.broadcast_to(MASK.reshape(MASK.shape + (1,) * (labels.ndim - 2)), labels.shape)
    return np.ma.MaskedArray(np.where(mask, fill, labels), mask)


@pytest.mark.parametrize("context", ["cpu", ["cpu:0", "cpu:1"]], ids=["one", "two"])
@pytest.mark.parametrize("kind", MASKED)
def test_masked_labels_reach_neither_loss_nor_gradient(kind, context):
    head, labels, loss = MASKED[kind]
    trained = scaled_input(head, context=context)
    assert trained.step((X, masked(labels))).loss == pytest.approx(loss(X), rel=1e-5)
    np.testing.assert_allclose(trained.grads["w"].asnumpy(), slope(loss), atol=2e-6)


@pytest.mark.parametrize("kind", ["sequence", "batch", "time-major", "pixels"])
def test_masked_labels_reach_no_metric(kind):
    accuracy = (X.reshape(4, 3, 2).argmax(-1) == TAGS)[~MASK].mean()
    scores = scaled_input(MASKED[kind][0]).evaluate([(X, masked(TAGS))], [mt.Accuracy(), mt.CrossEntropy()])
    assert scores == pytest.approx({"accuracy": accuracy, "cross-entropy": real_tags(X).mean()})


@pytest.mark.parametrize("kind", ["sequence", "batch"])
def test_stock_metrics_get_the_real_positions_only(kind):
    scores = scaled_input(MASKED[kind][0]).evaluate([(X, masked(TAGS))], [mx.metric.Accuracy()])
    assert scores["accuracy"] == pytest.approx((X.reshape(4, 3, 2).argmax(-1) == TAGS)[~MASK].mean())


def test_a_loss_that_cannot_be_masked_is_refused():
    trained = scaled_input(lambda z, y: S.MakeLoss(S.mean(squares(by_time(z), y))))
    with pytest.raises(mt.InputError, match="y is masked.*SequenceMask"):
        trained.step((X, masked(TARGETS)))


def test_a_sum_beside_a_mean_is_not_split():
    def mixed(z, y):
        return S.MakeLoss(S.sum(squares(z, y)) + S.mean(z))

    assert scaled_input(mixed).step((X, REAL)).loss == pytest.approx(((X - REAL) ** 2).sum() + X.mean())
    with pytest.raises(mt.InputError, match="mixes a sum"):
        scaled_input(mixed, accumulate=2).step((X, REAL))


def test_a_label_that_is_computed_from_parameters_gets_no_gradient():
    trained = scaled_input(lambda z, y: S.LinearRegressionOutput(z, z * 3 + y * 0))
    trained.step((X, REAL))
    np.testing.assert_allclose(trained.grads["w"].asnumpy()[0], (-2 * X**2).sum(0) / 24, atol=1e-6)


def test_a_softmax_over_flattened_sequences_is_refused():
    with pytest.raises(mt.ShapeError, match="preserve_shape"):
        scaled_input(lambda z, y: S.SoftmaxOutput(by_time(z), y)).step((X, TAGS))


def test_a_net_without_a_head_predicts_but_does_not_train():
    net = S.FullyConnected(S.var("data"), num_hidden=2, name="fc")
    with pytest.raises(mt.InputError, match="no loss head.*fc_output.*MakeLoss.*out_grads"):
        session(net).step(batch()[0])
    assert session(net, optimizer=None).predict(batch()[0])[0].shape == (4, 2)


def test_predicting_leaves_out_what_needs_a_label():
    both = scaled_input(lambda z, y: S.Group([S.MakeLoss(squares(z, y)), S.BlockGrad(z)]))
    loss, output = both.predict(X)
    assert loss.size == 0
    np.testing.assert_array_equal(output, X)
    np.testing.assert_allclose(both.predict((X, REAL))[0], (X - REAL) ** 2)
    with pytest.raises(mt.InputError, match="computed from y.*fetch="):
        scaled_input(HEADS["MakeLoss"][0]).predict(X)


@pytest.mark.parametrize("context", ["cpu", ["cpu:0", "cpu:1"]], ids=["one", "two"])
def test_fetch_gives_tensors_and_their_gradients(context):
    trained, (x, y) = session(context=context), batch(5)
    params = values(trained)
    hidden = np.tanh(x @ params["fc1_weight"].T)
    at_logits = (mlp_probabilities(params, x) - np.eye(3)[y.astype(int)]) / 5
    at_hidden = at_logits @ params["fc2_weight"]
    expected = {
        "fc1": x @ params["fc1_weight"].T,
        "act_output": hidden,
        "fc2_weight": params["fc2_weight"],
        "act_output_backward": at_hidden,
        "fc2_weight_backward": at_logits.T @ hidden,
        "data_backward": (at_hidden * (1 - hidden**2)) @ params["fc1_weight"],
    }
    assert_close(trained.predict(x, fetch="act").fetched, {"act": hidden})
    assert_close(trained.step((x, y), fetch=expected, update=False).fetched, expected)
    assert_close(trained, params, 0)
    with pytest.raises(mt.InputError, match="no tensor named 'fc3'.*fc2_output"):
        trained.predict(x, fetch="fc3")


class Shifted(mx.operator.CustomOp):
    """As a head, it has the gradient of half the squared error. Otherwise it adds its second input."""

    def __init__(self, role):
        self.role = role

    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] if self.role == "head" else in_data[0] + in_data[1])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        if self.role == "broken":
            raise RuntimeError("broken on purpose")
        self.assign(in_grad[0], req[0], in_data[0] - in_data[1] if self.role == "head" else out_grad[0])


@mx.operator.register("shifted")
class ShiftedProp(mx.operator.CustomOpProp):
    def __init__(self, role):
        super().__init__(need_top_grad=role != "head")
        self.role = role

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, shapes):
        return [shapes[0]] * 2, [shapes[0]], []

    def infer_type(self, types):
        return [np.float64] * 2, [np.float64], []

    def create_operator(self, *_):
        return Shifted(self.role)


def custom(z, y, role):
    return S.Custom(z, y, op_type="shifted", role=role)


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (lambda z, y: custom(z, y, "head"), lambda z: ((z - REAL) ** 2).sum() / 8),
        (lambda z, y: S.MakeLoss(S.square(custom(z, y, "layer"))), lambda z: ((z + REAL) ** 2).sum() / 4),
        (
            lambda z, y: S.Group([custom(z, y, "head"), S.MakeLoss(S.mean(S.square(z)))]),
            lambda z: ((z - REAL) ** 2).sum() / 8 + (z**2).mean(),
        ),
    ],
    ids=["head", "layer", "beside a mean"],
)
def test_custom_operators_train(head, loss):
    trained = scaled_input(head)
    trained.step((X, REAL))
    np.testing.assert_allclose(1 - trained.params["w"].asnumpy(), slope(loss), atol=2e-6)


def test_a_custom_head_predicts_without_labels_and_has_no_loss():
    trained = scaled_input(lambda z, y: custom(z, y, "head"))
    np.testing.assert_array_equal(trained.predict(X)[0], X)
    assert trained.step((X, REAL)).loss is None


@pytest.mark.parametrize(
    ("head", "error", "message"),
    [
        (lambda z, y: custom(z, y, "layer"), mt.InputError, "no loss head.*MakeLoss"),
        (lambda z, y: S.MakeLoss(custom(z, y, "broken")), mx.MXNetError, "custom"),
    ],
)
def test_a_failing_custom_operator_changes_nothing(head, error, message):
    trained = scaled_input(head)
    with pytest.raises(error, match=f"(?is){message}"):
        trained.step((X, REAL))
    assert trained.updates == 0
    assert_close(trained, {"w": np.ones((1, 6))}, 0)
