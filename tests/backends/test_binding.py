import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batch, mlp, mlp_probabilities, session, values

import mxtrain as mt

SHAPES = {"data": (4, 5)}


def first_values(net=None, **options):
    return values(mt.copy_params(mt.bind(mlp(norm=True) if net is None else net, SHAPES, **options), "cpu"))


def test_the_executor_is_plain_and_ready(context):
    executor = mt.bind(mlp(), SHAPES, context=context)
    assert type(executor) is mx.executor.Executor
    assert [name for name, grad in executor.grad_dict.items() if grad is None] == ["data", "softmax_label"]
    x = batch()[0]
    assert_close({0: executor.forward(data=x)[0]}, {0: mlp_probabilities(values(executor.arg_dict), x)})


def test_an_inference_executor_uses_its_current_weights_and_binds_quietly(capfd):
    net = S.FullyConnected(S.var("x"), num_hidden=1, name="fc")
    executor = mt.bind(net, {"x": (1, 1)}, training=False, params={"fc_weight": [[1.0]], "fc_bias": [0.0]})
    assert executor.forward(x=np.ones((1, 1)))[0].asscalar() == 1
    mt.copy_params({"fc_weight": [[5.0]], "fc_bias": [2.0]}, executor)
    assert executor.forward()[0].asscalar() == 7
    assert capfd.readouterr() == ("", "")


def test_frozen_parameters_and_inputs_choose_the_gradients():
    executor = mt.bind(mlp(), SHAPES, frozen="fc1", input_grads=True)
    assert [name for name, grad in executor.grad_dict.items() if grad is not None] == ["data", "fc2_weight", "fc2_bias"]


@pytest.mark.parametrize(
    "default", [None, mx.init.Normal(0.1), mx.init.Orthogonal(), mx.init.Mixed([".*"], [mx.init.One()])]
)
def test_batch_norm_starts_as_the_identity(default):
    params = first_values(default_initializer=default)
    for name, value in {"bn_moving_var": 1, "bn_moving_mean": 0, "bn_gamma": 1, "bn_beta": 0, "fc1_bias": 0}.items():
        assert (params[name] == value).all(), name
    assert params["fc1_weight"].any()


@pytest.mark.parametrize(
    "initializer",
    [mx.init.Constant(2), np.full(8, 2), mx.nd.full(8, 2), 2, lambda shape, context: mx.nd.full(shape, 2, context)],
)
def test_an_initializer_by_name_applies_even_to_a_bias(initializer):
    assert (first_values(initializers={"fc1_bias": initializer})["fc1_bias"] == 2).all()


def test_a_default_function_leaves_running_statistics_alone():
    params = first_values(default_initializer=lambda shape, context: np.full(shape, 3))
    assert {name for name, array in params.items() if (array != 3).all()} == {"bn_moving_mean", "bn_moving_var"}


def test_a_variables_own_init_beats_the_default_but_not_a_name():
    net = S.FullyConnected(S.var("data"), S.var("w", init=mx.init.Constant(4)), num_hidden=2, no_bias=True)
    assert (first_values(net, default_initializer=mx.init.One())["w"] == 4).all()
    assert (first_values(net, initializers={"w": mx.init.One()})["w"] == 1).all()


@pytest.mark.parametrize("default", [None, mx.init.Orthogonal()])
def test_values_depend_on_the_seed_alone(default):
    first = first_values(default_initializer=default)
    np.random.seed(5)
    assert_close(first_values(default_initializer=default, context="cpu:1"), first, 0)
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert (first_values(default_initializer=default, seed=1)["fc1_weight"] != first["fc1_weight"]).all()
    assert_close(session(mlp(norm=True), default_initializer=default), first, 0)


@pytest.mark.parametrize(
    ("initializers", "error", "message"),
    [
        ({"fc_bias": 1}, mt.InputError, "no parameter named 'fc_bias'"),
        ({"fc1_weight": np.ones(5)}, mt.ShapeError, r"fc1_weight has shape \(8, 5\), but its initializer gave \(5,\)"),
        ({"fc1_bias": lambda shape, context: None}, mt.InputError, "initializer of fc1_bias gave None"),
        ({"fc1_bias": mx.init.Xavier()}, mt.InputError, "Xavier can't initialize fc1_bias"),
    ],
)
def test_bad_initializers_are_refused(initializers, error, message):
    with pytest.raises(error, match=message):
        first_values(initializers=initializers)


def test_float16_on_a_cpu_is_refused_before_it_runs():
    with pytest.raises(mt.InputError, match="'fc1' computes in float16"):
        mt.bind(mlp(), {"data": mt.Spec((4, 5), "float16")})


@pytest.mark.parametrize("call", [mt.bind, mt.Session])
def test_an_absent_gpu_is_an_error(call):
    with pytest.raises(mt.ContextError, match="gpu:99 can't be used"):
        call(mlp(), SHAPES, context="gpu:99")


def test_ids_and_labels_out_of_range_are_refused():
    net = S.SoftmaxOutput(S.Embedding(S.var("ids"), input_dim=5, output_dim=3, name="table"), name="head")
    executor = mt.bind(net, {"ids": (2,)}).reshape(ids=(1,), head_label=(1,))
    executor.arg_dict["head_label"][:] = 3
    assert executor.forward(ids=np.array([4]))[0].shape == (1, 3)  # Inference reads no label.
    with pytest.raises(mt.InputError, match="head_label holds 3.0"):
        executor.forward(is_train=True)
    with pytest.raises(mt.InputError, match="ids holds 999 .* 'table'"):
        executor.forward(ids=np.array([999]))
    assert executor.arg_dict["ids"].asscalar() == 4
