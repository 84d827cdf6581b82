import mxnet as mx
import numpy as np
import pytest
from nets import S, convnet, mlp

import mxtrain as mt


def test_arguments_states_and_outputs_are_inferred():
    assert mt.infer_shapes(mlp(norm=True), {"data": (4, 5)}) == {
        "data": (4, 5),
        "fc1_weight": (8, 5),
        "fc1_bias": (8,),
        **dict.fromkeys(["bn_gamma", "bn_beta", "bn_moving_mean", "bn_moving_var"], (8,)),
        "fc2_weight": (3, 8),
        "fc2_bias": (3,),
        "softmax_label": (4,),
        "softmax_output": (4, 3),
    }


@pytest.mark.parametrize("call", [mt.infer_shapes, mt.bind, mt.Session])
def test_a_misspelt_input_lists_the_real_names(call):
    with pytest.raises(mt.InputError, match=r"'dta'.*Did you mean 'data'.*fc1_weight.*softmax_label"):
        call(mlp(), {"dta": (4, 5)})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"fc2_weight": (3, 7)}, r"'fc2'.*fc2_weight to have shape \(3, 8\), but it has \(3, 7\)"),
        ({"softmax_label": (7,)}, r"'softmax'.*softmax_label to have shape \(4,\), but it has \(7,\)"),
    ],
)
def test_a_conflict_names_the_layer_the_tensor_and_both_shapes(shapes, message):
    with pytest.raises(mt.ShapeError, match=message):
        mt.infer_shapes(mlp(), {"data": (4, 5), **shapes})


def test_a_conflict_between_branches_names_the_inner_tensor():
    left, right = (S.FullyConnected(S.var("x"), num_hidden=n, name=f"fc{n}") for n in (2, 3))
    with pytest.raises(mt.ShapeError, match=r"'join'.*fc3_output to have shape \(4, 2\), but it has \(4, 3\)"):
        mt.infer_shapes(S.elemwise_add(left, right, name="join"), {"x": (4, 5)})


def test_an_input_that_a_layer_cannot_take_gives_the_reason():
    with pytest.raises(mt.ShapeError, match=r"'conv1'.*pool0_output \(2, 6, 2, 2\).*kernel size"):
        mt.infer_shapes(convnet(), {"data": (2, 1, 6, 6)})


def test_what_is_still_unknown_is_named():
    net = S.concat(S.var("a"), S.FullyConnected(S.var("b"), num_hidden=2, name="fc"))
    with pytest.raises(mt.ShapeError, match="still unknown: b, fc_weight"):
        mt.infer_shapes(net, {"a": (4, 5)})


@pytest.mark.parametrize("options", [{"num_group": 0}, {"stride": (0, 1)}])
def test_options_that_would_kill_the_process_are_refused(options):
    net = S.Convolution(S.var("x"), num_filter=2, kernel=(1, 1), name="conv", **options)
    with pytest.raises(mt.ShapeError, match=f"'conv' has {next(iter(options))}"):
        mt.infer_shapes(net, {"x": (1, 2, 3, 3)})


@pytest.mark.parametrize("shape", [4, (), (0, 5), (None, 5), (4.5, 5), (-1, 5), "45"])
def test_a_malformed_shape_is_refused(shape):
    with pytest.raises(mt.ShapeError, match="shape of data must be a tuple of positive integers"):
        mt.infer_shapes(mlp(), {"data": shape})


def test_provide_data_serves_as_shapes():
    iterator = mx.io.NDArrayIter(mx.nd.zeros((6, 5)), batch_size=2)
    assert mt.infer_shapes(mlp(), iterator.provide_data)["softmax_output"] == (2, 3)


def dense(units, data="x", weight="w"):
    return S.SoftmaxOutput(S.FullyConnected(S.var(data), S.var(weight), num_hidden=units, name="fc"), name="softmax")


@pytest.mark.parametrize("call", [mt.infer_shapes, mt.bind, mt.Session])
@pytest.mark.parametrize(
    ("units", "shape", "array"),
    [(2, (1, 2**31), "x"), (2, (2**16, 2**16), "x"), (10**9, (1, 5), "w"), (10**5, (10**5, 5), "fc_output")],
)
def test_an_array_past_the_limit_is_refused_by_name(call, units, shape, array):
    with pytest.raises(mt.ShapeError, match=f"^{array} would have the shape .* up to 2,147,483,646"):
        call(dense(units), {"x": shape})


@pytest.mark.parametrize("names", [("self", "partial"), ("partial", "self")])
def test_a_variable_may_have_the_name_of_a_python_parameter(names):
    trained = mt.Session(dense(2, *names), {names[0]: (1, 3)}, optimizer=mt.SGD(1), default_initializer=0)
    trained.step({names[0]: np.ones((1, 3)), "softmax_label": np.zeros(1)})
    assert trained.params[names[1]].asnumpy().tolist() == [[0.5] * 3, [-0.5] * 3]
    assert mt.bind(dense(2, *names), {names[0]: (1, 3)}, default_initializer=0).arg_dict[names[1]].shape == (2, 3)
