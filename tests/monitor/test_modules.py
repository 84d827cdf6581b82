import mxnet as mx
import numpy as np
import pytest

from mxtrain.monitor import Monitor


def batch(rows, width=4, **options):
    random = np.random.default_rng(rows)
    data, label = mx.nd.array(random.normal(size=(rows, width))), mx.nd.array(random.integers(0, 3, rows))
    shapes = {"provide_data": [("data", data.shape)], "provide_label": [("softmax_label", label.shape)]}
    return mx.io.DataBatch([data], [label], **shapes, **options)


def ready(module, first):
    module.bind(first.provide_data, first.provide_label)
    mx.random.seed(0)
    module.init_params(mx.init.Xavier())
    module.init_optimizer()
    return module


def step(module, data, *monitors):
    for monitor in monitors:
        monitor.tic()
    module.forward_backward(data)
    module.update()
    return [monitor.toc() for monitor in monitors]


def test_module_fit_prints_and_trains_as_without(context, capsys):
    net = mx.sym.var("data")
    for index in range(2):  # Wide enough for oneDNN's blocked layouts
        net = mx.sym.BatchNorm(mx.sym.Convolution(net, kernel=(3, 3), num_filter=16, name=f"conv{index}"))
        net = mx.sym.Pooling(mx.sym.relu(net), kernel=(2, 2), pool_type="max")
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.Dropout(net), num_hidden=3), name="softmax")
    images, results = np.random.default_rng(0).normal(size=(24, 8, 9, 9)), []
    for monitor in None, Monitor(2, monitor_all=True, histograms=True):
        mx.random.seed(0)
        module = mx.mod.Module(net, context=context)
        data = mx.io.NDArrayIter(images, np.arange(24) % 3, 8)
        # Module reads the running statistics at an epoch's end without waiting for the last backward pass.
        module.fit(data, num_epoch=2, monitor=monitor, batch_end_callback=lambda _: mx.nd.waitall())
        results.append({name: array.asnumpy() for part in module.get_params() for name, array in part.items()})
    for name, expected in results[0].items():
        np.testing.assert_allclose(results[1][name], expected, atol=1e-6)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[0] for line in printed if line[1] == "conv0_weight_backward"] == ["1", "3", "5"]


def test_a_module_is_still_watched_after_its_batch_size_changes(mlp, context):
    module, monitor = ready(mx.mod.Module(mlp(), context=context), batch(6)), Monitor(1, pattern="fc1_output$")
    module.install_monitor(monitor)
    shapes = [[record.shape for record in step(module, batch(rows), monitor)[0]] for rows in (6, 2, 6)]
    assert shapes == [[(6, 8)], [(2, 8)], [(6, 8)]]


def test_two_devices_give_the_records_of_one(mlp, reduction):
    runs = []
    for contexts in [mx.cpu(0)], [mx.cpu(0), mx.cpu(1)]:
        module = ready(mx.mod.Module(mlp(), context=contexts), batch(7))
        runs.append(step(module, batch(7), Monitor(1, lambda x: x, sort=True).install(module))[0])
    assert [record.name for record in runs[0]] == [record.name for record in runs[1]]
    for one, two in zip(*runs):
        np.testing.assert_allclose(two.value, one.value, rtol=1e-3, atol=1e-6, err_msg=one.name)


@pytest.fixture
def buckets(context):
    def symbol(width):
        pooled = mx.sym.mean(mx.sym.var("data"), axis=1, keepdims=True, name=f"mean{width}")
        net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(pooled, num_hidden=3, name="fc"), name="softmax")
        return net, ["data"], ["softmax_label"]

    return ready(mx.mod.BucketingModule(symbol, 5, context=context), batch(4, 5))


def test_buckets_list_each_weight_once_for_each_of_two_monitors(buckets):
    monitors = Monitor(1).install(buckets), Monitor(1).install(buckets)
    for width in 5, 3, 5:
        for records in step(buckets, batch(4, width, bucket_key=width), *monitors):
            names = [record.name for record in records]
            assert len(names) == len(set(names)) and {"fc_weight", "data", f"mean{width}_output"} <= set(names)


def test_two_buckets_in_one_step_share_their_weights(buckets):
    monitor = Monitor(1)
    buckets.install_monitor(monitor)
    with monitor:
        for width in 5, 3:
            buckets.forward(batch(4, width, bucket_key=width))
    names = [record.name for record in monitor.records]
    assert (names.count("fc_weight"), names.count("fc_output")) == (1, 2)


def test_uninstall_reaches_future_buckets(buckets):
    gone, staying = Monitor(1).install(buckets), Monitor(1).install(buckets)
    gone.uninstall()
    assert step(buckets, batch(4, 2, bucket_key=2), staying)[0]
    with pytest.raises(ValueError, match="watches nothing"):
        gone.toc()
