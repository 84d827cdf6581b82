"""Autograd on a card, against derivatives by hand."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from numpy.testing import assert_allclose


def variable(values, context, grad_req="write", dtype="float32"):
    array = nd.array(values, context, dtype)
    array.attach_grad(grad_req)
    return array


@pytest.mark.parametrize(("grad_req", "expected"), [("write", [20, 400]), ("add", [40, 800])])
def test_grad_req_head_gradients_and_a_retained_graph(gpu, grad_req, expected):
    x = variable([1, 2], gpu, grad_req)
    with autograd.record():
        y = x * x
    y.backward(nd.array([10, 100], gpu), retain_graph=True)
    y.backward(nd.array([10, 100], gpu))
    assert_allclose(x.grad.asnumpy(), expected)
    with pytest.raises(mx.MXNetError, match="not in a computational graph"):
        y.backward()


def test_a_variable_behind_a_blocked_gradient_gets_fresh_zeros(gpu):
    x, w = variable([1], gpu), variable([2], gpu)
    for blocked in False, True:
        x._fresh_grad = False
        with autograd.record():
            y = (nd.BlockGrad(x) if blocked else x) * w
        y.backward()
        assert (x.grad.asscalar(), x._fresh_grad) == (0 if blocked else 2, 1)


def test_pause_and_the_modes(gpu):
    x = variable(np.ones(1000), gpu)
    with autograd.record():
        with autograd.pause():
            constant = x * 3
        dropped = nd.Dropout(x, 0.5)
        with autograd.predict_mode():
            y = nd.Dropout(x, 0.5) * constant
    y.backward()
    assert set(x.grad.asnumpy()) == {3} and set(dropped.asnumpy()) == {0, 2}


def test_a_result_is_a_constant_after_its_backward_pass(gpu):
    w, state = variable([2], gpu), nd.ones(1, gpu)
    for _ in range(3):
        with autograd.record():
            state = state * w
        state.backward()
    assert w.grad.asscalar() == 4


def test_arrays_may_be_written_between_passes_but_not_while_recorded(gpu):
    x, data = variable([3], gpu), nd.ones(1, gpu)
    with autograd.record():
        y = x * data
        with pytest.raises(mx.MXNetError, match="Inplace operations"):
            data += 1
        target = nd.zeros(1, gpu)
        nd.square(y, out=target)
    target.backward(retain_graph=True)
    x -= 0
    data[:] = 1
    target.backward()
    assert x.grad.asscalar() == 6


def test_a_gradient_penalty(gpu):
    first, second = (mx.gluon.nn.Dense(1, use_bias=False, in_units=1) for _ in range(2))
    for layer, weight in (first, 2), (second, 3):
        layer.initialize(mx.init.Constant(weight), gpu)
    x = variable([[1]], gpu)
    with autograd.record():
        [slope] = autograd.grad(second(first(x)), [x], create_graph=True)
        penalty = slope.square()
    penalty.backward()
    assert [layer.weight.grad().asscalar() for layer in (first, second)] == [36, 24]


def test_integers_get_mxnets_gradient(gpu):
    x = variable([[1, 2], [3, 4]], gpu, dtype="int32")
    with autograd.record():
        y = x[1] * x[0]
    y.backward()
    assert x.grad.asnumpy().tolist() == [[3, 4], [1, 2]]


class Reversal(autograd.Function):
    def forward(self, x):
        return x * 1

    def backward(self, above):
        return -above


def test_a_function_has_its_own_backward(gpu):
    x = variable([2], gpu)
    with autograd.record():
        y = Reversal()(x * x) * 3
    y.backward()
    assert x.grad.asscalar() == -12


@mx.operator.register("cube_on_any_context")
class CubeProp(mx.operator.CustomOpProp):
    def __init__(self, factor="1"):
        super().__init__()
        self.factor = float(factor)

    def create_operator(self, context, shapes, dtypes):
        factor = nd.full(1, self.factor, context)

        class Cube(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                self.square = in_data[0] ** 2
                self.assign(out_data[0], req[0], self.square * in_data[0] * factor)

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                self.assign(in_grad[0], req[0], 3 * self.square * out_grad[0] * factor)

        return Cube()


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_custom_operator_runs_on_the_card_and_keeps_each_calls_state(gpu, hybridized):
    cube = mx.gluon.nn.HybridLambda(lambda F, x: F.Custom(x, op_type="cube_on_any_context", factor=2))
    cube.hybridize(hybridized)
    x = variable([1, 2], gpu)
    with autograd.record():
        y = cube(x) + cube(x + 1)
    y.backward()
    assert_allclose(x.grad.asnumpy(), [6 + 24, 24 + 54])


@pytest.mark.parametrize("path", ["cg", "gc", "cgc", "gcg", "cgcgc", "ghg"])
def test_gradients_cross_between_contexts(gpu, path, request):
    contexts = {"c": mx.cpu(), "g": gpu, "h": request.getfixturevalue("two_gpus")[1] if "h" in path else None}
    weights = {kind: variable([2], contexts[kind]) for kind in path}
    for _ in range(2):
        with autograd.record():
            y = nd.ones(1, contexts[path[0]])
            for kind in path:
                y = y.as_in_context(contexts[kind]) * weights[kind]
        y.backward()
        for kind, weight in weights.items():
            assert weight.grad.asscalar() == path.count(kind) * 2 ** (len(path) - 1)


def test_grad_takes_variables_of_both_kinds(gpu):
    x, w = variable([3], mx.cpu()), variable([5], gpu)
    with autograd.record():
        y = (x * x).as_in_context(gpu) * w
    grads = autograd.grad(y, [w, x])
    assert [(grad.asscalar(), grad.context) for grad in grads] == [(9, gpu), (30, mx.cpu())]
