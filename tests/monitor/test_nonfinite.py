import mxnet as mx
import numpy as np
import pytest

from mxtrain.errors import NonFiniteError
from mxtrain.monitor import Monitor

S = mx.sym


def failure(executor, sampled):
    monitor = Monitor(1, pattern="nothing", check_finite=True)
    with pytest.raises(NonFiniteError) as caught:
        sampled(monitor, executor)
    assert [finding.layer for finding in monitor.findings] == [caught.value.name]
    return caught.value


def test_a_forward_fault_gives_operator_ranges_and_step(bound, sampled, reduction):
    executor = bound(S.make_loss(S.log(S.var("data") * 2, name="logarithm") + 1))
    executor.arg_dict["data"][:] = np.linspace(-1.5, 4, 24).reshape(6, 4)
    error = failure(executor, sampled)
    assert error.name == "logarithm_output"
    for part in "operator log", "from -3 to 8", "step 1", "7 NaN of 24", "epsilon":
        assert part in str(error)


def test_a_backward_fault(bound, sampled):
    net = S.relu(S.FullyConnected(S.var("data"), num_hidden=5, name="fc"), name="relu")
    error = failure(bound(S.make_loss(S.sqrt(net, name="root"))), sampled)
    assert error.name == "relu_output_backward" and "gradient of sqrt (root)" in str(error)
    assert "relu_output: from 0 to" in str(error)


@pytest.mark.parametrize("name", ["data", "out_weight", "bn1_moving_var"])
def test_what_came_in_bad_is_blamed(name, mlp, bound, sampled):
    executor = bound(mlp(norm=True))
    executor.arg_dict.get(name, executor.aux_dict.get(name))[0] = np.inf
    assert failure(executor, sampled).name == name


def test_a_bad_update_is_blamed_on_the_weight(mlp, bound):
    executor = bound(mlp())
    with pytest.raises(NonFiniteError, match="weight out_bias"), Monitor(1, check_finite=True).install(executor):
        executor.forward(is_train=True)
        executor.arg_dict["out_bias"][:] = np.nan


def test_an_attention_mask_is_no_fault(bound, sampled):
    scores = S.FullyConnected(S.var("data"), num_hidden=4, name="fc") + S.var("mask")
    executor = bound(S.make_loss(S.softmax(scores, name="attention") ** 2))
    executor.arg_dict["mask"][:, 0] = -np.inf
    assert sampled(Monitor(1, check_finite=True), executor)["mask"].stats.inf == 6
    executor.arg_dict["mask"][0] = -np.inf
    assert failure(executor, sampled).name == "mask"
