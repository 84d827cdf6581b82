import gc
import logging
import weakref

import mxnet as mx
import numpy as np
import pytest

from mxtrain.errors import InputError
from mxtrain.monitor import Monitor

S = mx.sym


def identity(array):
    return array


def test_a_value_is_taken_before_its_memory_is_reused(context, reduction):
    net = S.Activation(S.FullyConnected(S.var("data"), num_hidden=1, name="fc1"), act_type="relu", name="relu")
    executor = S.make_loss(net).simple_bind(context, data=(1, 1))
    executor.arg_dict["fc1_weight"][:] = -1.489
    with Monitor(1, identity, "fc1_output$").install(executor) as monitor:
        executor.forward(is_train=True, data=np.ones((1, 1)))
    ((step, name, value),) = monitor.records
    assert (step, name, value) == (1, "fc1_output", pytest.approx(-1.489))


@pytest.mark.parametrize("monitor_all", [False, True])
def test_names_steps_and_values_are_the_stock_ones(mlp, bound, monitor_all, reduction):
    runs = []
    for monitor in mx.mon.Monitor(2, monitor_all=monitor_all), Monitor(2, monitor_all=monitor_all):
        executor = bound(mlp(norm=True))
        monitor.install(executor)
        runs.append({})
        for _ in range(4):
            monitor.tic()
            executor.forward(is_train=True)
            runs[-1].update({(step, name): float(value) for step, name, value in monitor.toc()})
    stock = {key: value for key, value in runs[0].items() if key[1] not in ("bn1_mean", "bn1_var")}
    ours = {key: value for key, value in runs[1].items() if not key[1].endswith("_update")}
    assert ours == pytest.approx(stock, rel=1e-5)
    assert {step for step, _ in ours} == {1, 3} and ((1, "act1_input0") in ours) == monitor_all


def test_kinds_and_gradient_names(mlp, bound, sampled):
    executor = bound(mlp(norm=True))
    records = sampled(Monitor(1, identity), executor)
    expected = {"data": "input", "softmax_label": "input", "fc1_output": "activation", "fc1_bias": "weight"}
    expected |= {"bn1_moving_var": "state", "fc1_weight_backward": "gradient", "fc1_weight_update": "update"}
    assert {name: records[name].kind for name in expected} == expected
    for name in "fc1_weight", "out_bias", "data":
        np.testing.assert_array_equal(records[f"{name}_backward"].value, executor.grad_dict[name].asnumpy())
    assert not {"softmax_label_backward", "softmax_output_backward", "data_update"} & set(records)
    assert not [name for name in records if "backward_" in name]


def test_nothing_is_reported_for_gradients_that_are_not_computed(mlp, bound, sampled):
    records = sampled(Monitor(1, pattern=".*backward.*"), bound(mlp(), grad_req={"out_weight": "write"}))
    assert set(records) == {"out_output_backward", "out_weight_backward"}


def tangled(extra):
    """Skip connections, shared tensors, a split and an old-style operator. `extra` may add to any tensor."""
    net = extra(S.FullyConnected(S.var("data"), num_hidden=4, name="fc"))
    for index in range(3):
        branch = extra(S.FullyConnected(extra(S.tanh(net, name=f"tanh{index}")), num_hidden=4, name=f"fc{index}"))
        net = extra(S.elemwise_add(net, branch, name=f"add{index}"))
    left, right = map(extra, S.split(net, num_outputs=2, name="split"))
    chosen = extra(S.where(S.BlockGrad(left > 0), left, extra(S.square(right, name="square")), name="where"))
    net = extra(S.L2Normalization(extra(S.concat(chosen, right, name="concat")), name="norm"))
    return S.make_loss(extra(S.sin(net, name="sin")))


@pytest.mark.parametrize("monitor_all", [False, True])
def test_inner_gradients_are_those_of_a_zero_added_to_the_tensor(bound, sampled, monitor_all):
    executor = bound(tangled(identity))
    records = sampled(Monitor(1, identity, monitor_all=monitor_all), executor)
    probed = bound(tangled(lambda tensor: S.elemwise_add(tensor, S.var(tensor.list_outputs()[0] + "_zero"))))
    for name, array in probed.arg_dict.items():
        array[:] = executor.arg_dict.get(name, 0)
    probed.forward(is_train=True)
    probed.backward()
    expected = {name[:-5]: array.asnumpy() for name, array in probed.grad_dict.items() if name.endswith("_zero")}
    assert len(expected) == 17
    for name, gradient in expected.items():
        np.testing.assert_allclose(records[f"{name}_backward"].value, gradient, atol=1e-5, err_msg=name)


def test_an_update_is_relative_to_the_weight(mlp, bound, reduction):
    executor = bound(mlp())
    executor.arg_dict["fc1_bias"][:] = 0
    with Monitor(1, pattern="fc1.*update").install(executor) as monitor:
        executor.forward(is_train=True)
        executor.backward()
        executor.arg_dict["fc1_weight"] *= 1.25
        executor.arg_dict["fc1_bias"] += 3
    values = {name: value for _, name, value in monitor.records}
    assert values == pytest.approx({"fc1_weight_update": 0.25, "fc1_bias_update": 1})
    assert monitor.records[1].stats.mean == 3


def test_stat_func_may_return_arrays_lists_and_numbers(mlp, bound, sampled):
    executor = bound(mlp())
    data = executor.arg_dict["data"].asnumpy()
    for function, expected in [
        (lambda x: x.max(), data.max()),
        (lambda x: [x.min(), 2], [data.min(), 2]),
        (lambda x: float(x.size), 24.0),
        (lambda x: x.asnumpy().max(), data.max()),
    ]:
        assert sampled(Monitor(1, function, "data$"), executor)["data"].value == expected


def test_stat_func_errors_reach_the_caller_and_the_monitor_goes_on(mlp, bound, sampled):
    executor, faults = bound(mlp()), [KeyboardInterrupt(), ZeroDivisionError()]

    def failing(array):
        if faults:
            raise faults.pop()
        return 1

    monitor = Monitor(1, failing, "fc1_output$")
    for fault in ZeroDivisionError, KeyboardInterrupt:
        with pytest.raises(fault):
            sampled(monitor, executor)
    assert sampled(monitor, executor)["fc1_output"].value == 1
    with pytest.raises(InputError, match="stat_func returned 'big' for data"):
        sampled(Monitor(1, lambda x: "big"), executor)


def test_stat_func_cannot_harm_the_model(mlp, bound, sampled):
    watched, plain = bound(mlp()), bound(mlp())
    sampled(Monitor(1, lambda x: x.__imul__(0)), watched)
    plain.forward(is_train=True)
    plain.backward()
    np.testing.assert_array_equal(watched.grad_dict["fc1_weight"].asnumpy(), plain.grad_dict["fc1_weight"].asnumpy())


def test_short_lived_executors_are_not_kept(mlp, bound, sampled):
    monitor, symbol, references = Monitor(1, pattern="data"), mlp(), []
    gc.disable()  # Their memory is large, and must go at once.
    try:
        for _ in range(100):
            executor = bound(symbol)
            assert sampled(monitor, executor)
            references.append(weakref.ref(executor))
        del executor
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_two_monitors_and_a_stock_one_all_report(mlp, bound):
    executor = bound(mlp())
    monitors = [mx.mon.Monitor(1, pattern="fc1_output$"), *(Monitor(n, pattern="fc1_output$") for n in (1, 2))]
    for monitor in monitors:
        monitor.install(executor)
    counts = []
    for step in range(3):
        if step == 2:
            monitors.pop(1).uninstall()
        for monitor in monitors:
            monitor.tic()
        executor.forward(is_train=True)
        counts.append([len(monitor.toc()) for monitor in monitors])
    assert counts == [[1, 1, 1], [1, 1, 0], [1, 1]]


def test_several_executors_each_report_their_own_weights(mlp, bound):
    executors = bound(mlp()), bound(mlp())
    executors[1].arg_dict["fc1_bias"][:] = 7
    with Monitor(1, pattern="fc1_(bias|output)$", sort=True).install(executors) as monitor:
        for executor in executors:
            executor.forward(is_train=True)
    assert [record.name for record in monitor.records] == ["fc1_bias"] * 2 + ["fc1_output"] * 2
    assert monitor.records[1].value == 7


def test_uninstall_leaves_the_executor_as_it_was(mlp, bound, sampled):
    executor, monitor = bound(mlp()), Monitor(1)
    sampled(monitor, executor)
    assert monitor.watches(executor)
    monitor.uninstall()
    assert not monitor.watches(executor) and not {"forward", "backward", "reshape"} & set(vars(executor))
    del monitor
    gc.collect()
    assert executor.forward()[0].asnumpy().sum() == pytest.approx(6)


def test_a_fused_executor_is_mentioned_once(mlp, caplog):
    if not mx.runtime.Features().is_enabled("MKLDNN"):
        pytest.skip("This build of MXNet fuses nothing on a CPU.")
    executor = mlp().simple_bind(mx.cpu(), grad_req="null", data=(2, 4))
    monitor = Monitor(1, checks=()).install(executor)
    for _ in range(2):
        with monitor:
            executor.forward()
    assert caplog.text.count("MXNet fused") == 1
    assert "softmax_output" in [record.name for record in monitor.records]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"interval": value}, "interval") for value in (0, -1, 1.5, "10", None, True, float("nan"), float("inf"))]
    + [({"pattern": value}, "regular expression") for value in ("*weight", None, b"x", ["a"])]
    + [({"stat_func": ".*"}, "stat_func"), ({"histograms": 10**9}, "bins"), ({"checks": [3]}, "checks")],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        Monitor(**{"interval": 1, **options})


def test_bad_calls(mlp, bound, sampled, caplog):
    monitor = Monitor(1, pattern="weight")
    for target, message in (mlp(), "got Symbol"), (mx.mod.Module(mlp()), "Bind the Module"):
        with pytest.raises(InputError, match=message):
            monitor.install([bound(mlp()), target])
    monitor.tic()
    with pytest.raises(InputError, match="watches nothing"):
        monitor.toc()
    assert not sampled(monitor, bound(mlp())) and "match of the pattern 'weight'" in caplog.text


def test_toc_print_aligns_a_table_and_prefers_the_log(mlp, bound, capsys, caplog):
    executor = bound(mlp())
    monitor = Monitor(1).install(executor)
    monitor.tic()
    executor.forward()
    monitor.toc_print()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(monitor.records) + 1 and len(set(map(len, lines))) == 1
    assert {line.index(record.kind, 20) for line, record in zip(lines[1:], monitor.records)} == {lines[0].index("kind")}
    with caplog.at_level(logging.INFO):
        monitor.tic()
        monitor.toc_print()
    assert "fc1_weight" in caplog.text and not capsys.readouterr().out


@mx.operator.register("monitor_test_double")
class DoubleProp(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Double()


class Double(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * 2)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * 2)


def test_a_custom_operators_gradient_is_not_taken_for_its_output(bound, sampled):
    net = S.Custom(S.tanh(S.var("data"), name="tanh"), op_type="monitor_test_double", name="double")
    records = sampled(Monitor(1), bound(S.make_loss(net * 3)))
    assert records["double_output"].value == pytest.approx(2 * records["tanh_output"].value)
    assert (records["double_output_backward"].value, records["tanh_output_backward"].value) == (3, 6)


def test_control_flow_and_free_standing_weights(bound, sampled):
    sums = S.contrib.foreach(lambda row, total: (row + total,) * 2, S.var("w") * S.var("x"), S.zeros(3), name="loop")
    records = sampled(Monitor(1, monitor_all=True), bound(S.make_loss(sums[0]), x=(4, 3), w=(4, 3)))
    assert (records["w"].kind, records["x"].kind, records[sums[0].list_outputs()[0]].shape) == (
        "weight",
        "input",
        (4, 3),
    )


def test_shapes_that_depend_on_the_data(context):
    arguments = {"data": mx.nd.ones((3, 2), context), "mask": mx.nd.array([0, 1, 1], context)}
    executor = S.contrib.boolean_mask(S.var("data"), S.var("mask"), name="kept").bind(context, arguments)
    with Monitor(1, pattern="kept").install(executor) as monitor:
        executor.forward()
    assert [record.shape for record in monitor.records] == [(2, 2)]
