"""Gradients of gradients: right, or refused by the operator's name."""

import mxnet as mx
import numpy as np
import pytest
from audit.calls import CallAudit, CallTrial
from audit.faults import cases
from mxnet.autograd import grad

import mxtrain as mt
from mxtrain.backends.autograd.corrector import Corrector

nd, nn = mx.nd, mx.gluon.nn


def dense(weight):
    return nn.Dense(1, in_units=1, use_bias=False, weight_initializer=mx.init.Constant(weight))


class Penalty(mx.gluon.Block):
    """The square of a critic's gradient with respect to its input."""

    def __init__(self, *layers, hybridized=False):
        super().__init__()
        self.critic = nn.HybridSequential()
        self.critic.add(*layers)
        self.critic.hybridize(hybridized)
        self.initialize()

    def forward(self, x):
        x = x.detach()
        x.attach_grad()
        [slope] = grad(self.critic(x), [x], create_graph=True)
        return (slope**2).sum(axis=0, exclude=True)


def gradients(block, x):
    with Corrector([block]).installed():
        with mx.autograd.record():
            loss = block(nd.array(x))
        loss.backward()
    return [parameter.grad().asnumpy() for parameter in block.collect_params().values()]


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("between", [(), ("relu",)])
def test_a_gradient_penalty_trains_both_layers(between, hybridized):
    block = Penalty(dense(2), *map(nn.Activation, between), dense(3), hybridized=hybridized)
    assert np.ravel(gradients(block, [[1]])).tolist() == [36, 24]

    trainer = mt.Session(block, {"data": (1, 1)}, labels=[], loss=lambda loss: loss, optimizer=mt.SGD(0), trace=False)
    for _ in range(2):
        assert trainer.step({"data": [[1]]}).loss == 36
        assert [grad.asscalar() for grad in trainer.grads.values()] == [36, 24]


def test_a_penalty_through_dropout_follows_the_mask_of_its_own_pass():
    block = Penalty(dense(2), nn.Dropout(0.5), dense(3))
    with Corrector([block]).installed():
        with mx.autograd.record():
            loss = block(nd.zeros((64, 1)))
        loss.backward()
    kept = np.count_nonzero(loss.asnumpy())
    assert 0 < kept < 64
    assert [layer.weight.grad().asscalar() for layer in block.critic[::2]] == [kept * 4 * 36, kept * 4 * 24]


def test_an_elementwise_function_has_derivatives_of_any_order():
    x = nd.array([0.3, 1.2])
    with Corrector().installed():
        x.attach_grad()
        with mx.autograd.record():
            y = nd.sin(x * 2)
            for _ in range(3):
                [y] = grad(y, [x], create_graph=True)
        y.backward()
    np.testing.assert_allclose(x.grad.asnumpy(), 16 * np.sin([0.6, 2.4]), rtol=1e-5)


def test_the_gradient_of_an_inner_update_reaches_the_weights():
    """As in MAML. With an inner loss of (w x)**2, the updated weight is w * (1 - 0.2 x**2)."""
    weight, x = nd.array([[3]]), nd.array([[2]])
    with Corrector().installed():
        weight.attach_grad("add")
        with mx.autograd.record():
            [step] = grad(nd.dot(x, weight).reshape(-1)[0] ** 2, [weight], create_graph=True)
            updated = weight - 0.1 * step
        updated.backward()
    assert weight.grad.asscalar() == pytest.approx(0.2)


class Doubling(mx.autograd.Function):
    def forward(self, x):
        return x * 2

    def backward(self, above):
        return above * 2


@pytest.mark.parametrize(
    ("layer", "hybridized", "message"),
    [
        (nn.MaxPool1D, False, r"Pooling \(max\)"),
        (nn.MaxPool1D, True, r"Pooling \(max\)"),
        (lambda: nn.HybridLambda(lambda F, x: F.sort(x)), False, "through sort"),
        (lambda: nn.HybridLambda(lambda F, x: Doubling()(x)), False, "through Doubling"),
        (lambda: nn.Dropout(0.5), True, r"Dropout.*hybridize\(False\)"),
    ],
)
def test_an_operator_without_a_second_derivative_is_named(layer, hybridized, message):
    with pytest.raises(mt.InputError, match=message):
        gradients(Penalty(layer(), hybridized=hybridized), np.ones((1, 1, 2)))


def test_the_gradient_of_a_gradient_is_a_product_with_the_hessian():
    matrix, x = nd.array([[1, 2], [3, 4]]), nd.array([1, -1])
    with Corrector().installed():
        x.attach_grad()
        with mx.autograd.record():
            [slope] = grad(nd.dot(x, nd.dot(matrix, x)), [x], create_graph=True)
        [product] = grad(slope, [x], nd.array([1, 10]))
    assert product.asnumpy().tolist() == [2 + 50, 5 + 80]


def test_a_third_derivative_through_a_layer_is_refused():
    x = nd.ones((1, 2))
    with Corrector().installed(), mx.autograd.record():
        x.attach_grad()
        [slope] = grad(nd.softmax(x) ** 2, [x], create_graph=True)
        with pytest.raises(mt.InputError, match="an earlier autograd.grad"):
            grad(slope, [x], create_graph=True)


@pytest.mark.parametrize(
    "start",
    [
        *("Convolution 2x3x6x5", "Deconvolution 2x3x7", "BatchNorm 2x3x4x3 fix_gamma=False", "LayerNorm 2x3x4"),
        *("InstanceNorm 2x3", "LeakyReLU 2x3x4 act_type=prelu", "LeakyReLU 3x5 act_type=gelu", "log_softmax 3x5"),
        *(
            "Embedding",
            "gluon.LogisticLoss at zero",
            "norm 2x3x4 ord=2 axis=1",
            "np.true_divide(x, y) 3x4 ()",
            "np.matmul(x, y) 2x3x4",
        ),
    ],
)
def test_second_derivatives_agree_with_finite_differences(start):
    audit = CallAudit(next(case for case in cases() if case.name.startswith(start)))
    trial = CallTrial(form="imperative" if audit.case.imperative else "hybridized", gradient="second")
    assert audit.faults(trial, may_refuse=False) == []


def test_outside_its_scope_a_corrector_changes_no_number():
    def cross_entropy():
        return nd.softmax_cross_entropy(nd.array([[-30, 30]]), nd.zeros(1)).asscalar()

    with Corrector().installed():
        with Corrector().installed():
            assert cross_entropy() == 60
        assert cross_entropy() == 60
    assert cross_entropy() == pytest.approx(-np.log(1e-8))
