"""MXNet's own API under the patches of `mxtrain run`: imperative code, hybridized blocks, executors and Modules."""

import gc
import weakref

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, values

import mxtrain as mt
from mxtrain.backends.autograd.corrector import Corrector

nd, nn = mx.nd, mx.gluon.nn


@pytest.fixture(autouse=True)
def patched():
    with Corrector().installed():
        yield


def dense(weight):
    layer = nn.Dense(1, in_units=1, use_bias=False, weight_initializer=mx.init.Constant(weight))
    layer.initialize()
    return layer


def prelu_net():
    """At x = -2, the slope's gradient is -6. MXNet gives -1.5."""
    net = nn.HybridSequential()
    net.add(dense(1), nn.PReLU(prefix="act_"), dense(3))
    net[1].initialize()
    return net


def variable(numbers, request="write"):
    array = nd.array(numbers)
    array.attach_grad(request)
    return array


@pytest.mark.parametrize("flags", [None, {}, {"static_alloc": True, "static_shape": True}])
def test_a_block_is_corrected_and_exports_its_own_graph(flags, tmp_path):
    net = prelu_net()
    net.hybridize(flags is not None, **flags or {})
    for rows in (1, 2, 1):
        with mx.autograd.record():
            output = net(nd.full((rows, 1), -2))
        output.backward()
        assert net[1].alpha.grad().asscalar() == -6 * rows
    if flags is not None:
        net.export(str(tmp_path / "net"))
        assert "mxtrain" not in (tmp_path / "net-symbol.json").read_text()


def test_gluons_operator_hook_sees_the_users_layers():
    net, seen = prelu_net(), []
    net.hybridize()
    net.register_op_hook(lambda name, _, handle: seen.append(name.decode()))
    with mx.autograd.record():
        net(nd.full((1, 1), -2))
    assert "act_fwd_output" in seen
    assert not [name for name in seen if "mxtrain" in name]


def prelu_symbol():
    h = S.FullyConnected(S.var("data"), num_hidden=1, no_bias=True, flatten=False, name="first")
    h = S.LeakyReLU(h, S.var("act_gamma", shape=(1,)), act_type="prelu", name="act")
    return S.MakeLoss(S.sum(h, axis=1) * 3, name="loss")


PARAMS = {"first_weight": [[1]], "act_gamma": [0.25]}


@pytest.mark.parametrize("kind", ["Module", "BucketingModule"])
def test_a_module_is_corrected_at_each_shape_and_shows_its_own_graph(kind):
    net = prelu_symbol()
    if kind == "Module":
        module = mx.mod.Module(net, label_names=None)
    else:
        module = mx.mod.BucketingModule(lambda _: (net, ["data"], None), default_bucket_key=3)
    module.bind([("data", (1, 3, 1))])
    module.init_params(arg_params={name: nd.array(value) for name, value in PARAMS.items()})
    module.init_optimizer(optimizer_params={"learning_rate": 1 / 64})
    monitor = mx.mon.Monitor(1)
    module.install_monitor(monitor)
    slope, weight = 0.25, 1
    for steps in (3, 1, 2, 3):
        monitor.tic()
        shapes = [("data", (1, steps, 1))]
        module.forward_backward(mx.io.DataBatch([nd.full(shapes[0][1], -2)], bucket_key=steps, provide_data=shapes))
        module.update()
        slope, weight = slope + 6 * steps * weight / 64, weight + 6 * steps * slope / 64
        assert module.get_params()[0]["act_gamma"].asscalar() == pytest.approx(slope)
        names = [name for _, name, _ in monitor.toc()]
        assert "act_output" in names
        assert not [name for name in names if "mxtrain" in name]
    assert module.symbol.tojson() == net.tojson()


def test_bind_keeps_the_arrays_that_it_is_given_and_adds_to_them():
    arrays = {name: nd.array(value) for name, value in (PARAMS | {"data": [[[-2]]]}).items()}
    grads = {"first_weight": nd.ones((1, 1)), "act_gamma": nd.ones(1)}
    executor = prelu_symbol().bind(mx.cpu(), arrays, grads, {"first_weight": "write", "act_gamma": "add"})
    for _ in range(2):
        executor.forward(is_train=True)
        executor.backward()
    assert (grads["act_gamma"].asscalar(), grads["first_weight"].asscalar()) == (1 - 12, -1.5)
    assert executor.arg_dict["data"] is arrays["data"]
    assert list(executor.output_dict) == ["loss_output"]
    assert (S.var("x") * 2).eval(x=nd.ones(1))[0].asscalar() == 2


def shared_sum():
    """MXNet's fusion of a convolution with a sum gets this wrong."""
    x = S.Convolution(S.var("data"), kernel=(1, 1), num_filter=16, name="first")
    branch = S.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=16, name="second")
    return S.FullyConnected(S.clip(S.BatchNorm(S.relu(branch + x) + x, name="bn"), 0, 6), num_hidden=2, name="fc")


def test_an_inference_executor_is_right_as_its_weights_and_inputs_change():
    net, random = shared_sum(), np.random.default_rng(0)
    executor = net.simple_bind(mx.cpu(), "null", data=(2, 3, 4, 4))
    [output], arrays = executor.outputs, executor.arg_dict | executor.aux_dict
    for changed in (list(arrays), ["data"], ["second_weight"], ["fc_weight"], ["bn_beta"], ["bn_moving_var"]):
        for name in changed:
            arrays[name][:] = random.uniform(0.1 if "var" in name else -0.3, 0.3, arrays[name].shape)
        params = {name: array for name, array in values(arrays).items() if name != "data"}
        plain = mt.Session(net, {"data": (2, 3, 4, 4)}, params=params, optimize=False)
        for _ in range(3):  # The fused graph runs from the second call on.
            executor.forward()
            np.testing.assert_allclose(output.asnumpy(), plain.predict(arrays["data"])[0], atol=1e-4)
    assert np.isnan(executor.forward(data=np.full((2, 3, 4, 4), np.nan))[0].asnumpy()).all()


def test_a_module_with_every_parameter_fixed_moves_its_statistics_only_in_training():
    net = S.MakeLoss(S.BatchNorm(S.var("data"), name="bn"))
    module = mx.mod.Module(net, label_names=None, fixed_param_names=["bn_gamma", "bn_beta"])
    module.bind([("data", (2, 1))])
    module.init_params()
    module.init_optimizer()
    batch = mx.io.DataBatch([nd.array([[8], [12]])])
    module.forward_backward(batch)
    module.forward(batch, is_train=False)
    np.testing.assert_allclose(module.get_outputs()[0].asnumpy().ravel(), np.array([7, 11]) / 1.301**0.5, rtol=1e-6)
    module.update()
    assert_close(module.get_params()[1], {"bn_moving_mean": np.array([1.0]), "bn_moving_var": np.array([1.3])})


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_batch_norm_takes_two_calls_in_order(hybridized):
    norm = nn.BatchNorm(in_channels=1)
    norm.initialize()
    norm.hybridize(hybridized)
    with mx.autograd.record():
        loss = norm(nd.array([[-1], [1]])) + norm(nd.array([[9], [11]]))
    loss.backward()
    norm(nd.array([[50], [60]]))
    assert norm.running_mean.data().asscalar() == pytest.approx(1)


def test_a_call_with_out_is_corrected():
    result = nd.zeros(1)
    assert nd.softmax_cross_entropy(nd.array([[-30, 30]]), nd.array([0]), out=result) is result
    assert result.asscalar() == 60


def test_a_call_that_mxnet_refuses_gets_mxnets_error():
    with pytest.raises(mx.MXNetError, match="shape"):
        nd.concat(nd.ones((2, 3)), nd.ones((3, 3)), dim=1)


def test_the_gradient_of_a_bias_alone_is_right():
    weight, bias = variable([[2, 3]]), variable([1])
    with mx.autograd.record():
        output = nd.FullyConnected(nd.ones((4, 2)), weight, bias, num_hidden=1) * 5
    assert mx.autograd.grad(output, [bias])[0].asscalar() == 20


class Product(mx.autograd.Function):
    def forward(self, a, b):
        self.save_for_backward(a, b)
        return a * b

    def backward(self, above):
        a, b = self.saved_tensors
        return above * b, above * a


@pytest.mark.parametrize(("kind", "expected"), [("write", 3), ("add", 6)])
def test_a_function_gives_its_gradient_to_an_input_after_a_constant(kind, expected):
    weight = variable([2], kind)
    for _ in range(2):
        with mx.autograd.record():
            output = Product()(nd.array([3]), weight)
        output.backward()
    assert weight.grad.asscalar() == expected


def test_a_kept_loss_keeps_no_batch_alive():
    weight, x = variable([2]), nd.ones(1)
    with mx.autograd.record():
        loss = (x * weight).reshape((1, 1)) * 2
    loss.backward()
    handle = weakref.ref(x.handle)
    del x
    gc.collect()
    assert handle() is None


def test_an_executor_over_several_contexts_is_corrected():
    with mx.AttrScope(ctx_group="first"):
        x = S.var("x") * 1
    with mx.AttrScope(ctx_group="second"):
        net = S.MakeLoss(S.max(x))
    for request in ("null", "write"):
        executor = net.simple_bind(mx.cpu(), request, group2ctx={"first": mx.cpu(1), "second": mx.cpu(2)}, x=(2,))
        assert executor.forward(request == "write", x=np.array([3, 3]))[0].asscalar() == 3
    executor.backward()
    assert executor.grad_dict["x"].asnumpy().tolist() == [0.5, 0.5]


def test_an_empty_array_is_left_to_mxnet():
    with mx.util.np_shape(True):
        base, exponent = mx.np.ones((0, 2)), mx.np.ones((1, 1))
        base.attach_grad()
        compiled = nd.CachedOp(S.var("x").as_np_ndarray() ** S.var("y").as_np_ndarray())
        with mx.autograd.record():
            result = compiled(base, exponent)
        result.backward()
        assert base.grad.asnumpy().shape == (0, 2)


def test_a_monitor_sees_no_input_of_the_operator_that_stands_in_for_a_layer():
    executor, names = prelu_symbol().simple_bind(mx.cpu(), data=(1, 1, 1)), []
    executor.set_monitor_callback(lambda name, _: names.append(name.decode()), monitor_all=True)
    executor.forward(is_train=True)
    assert "first_data" in names
    assert {name for name in names if name.startswith("act")} == {"act_gamma", "act_output"}
