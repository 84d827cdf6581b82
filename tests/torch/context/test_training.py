"""MXNet's own loops on cards, against the same loops on the CPU."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from numpy.testing import assert_allclose

RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.random((12, 2, 6, 6), np.float32), np.arange(12, dtype="float32") % 3


def small_net():
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(4, 3, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"), nn.Dense(3))
    return net


def trained(contexts, optimizer="sgd", options=None, hybridized=False, steps=6, net=None, **trainer_options):
    mx.random.seed(0)
    net = net or small_net()
    net.initialize(ctx=contexts)
    net.hybridize(hybridized)
    trainer = gluon.Trainer(net.collect_params(), optimizer, options or {"learning_rate": 0.1}, **trainer_options)
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    for _ in range(steps):
        parts = zip(*(gluon.utils.split_and_load(nd.array(values), contexts) for values in (IMAGES, LABELS)))
        with autograd.record():
            losses = [loss(net(images), labels) for images, labels in parts]
        autograd.backward(losses)
        trainer.step(len(IMAGES))
    return net


def assert_same_parameters(found, expected, atol=2e-5):
    for name, parameter in expected.collect_params().items():
        own = found.collect_params()[name]
        for array, wanted in zip(own.list_data(), parameter.list_data(), strict=True):
            assert array.context.device_type == "gpu"
            assert_allclose(array.asnumpy(), wanted.asnumpy(), 1e-3, atol, err_msg=name)


OPTIMIZERS = [(name, {}) for name in mx.optimizer.Optimizer.opt_registry if name not in ("sgld", "groupadagrad")] + [
    (name, {"wd": 0.1, "clip_gradient": 0.02, **more})
    for name, more in [
        *[(name, {"momentum": 0.9}) for name in ("sgd", "nag", "signum", "lars")],
        *[(name, {}) for name in ("sgd", "adam", "ftml", "ftrl", "lamb")],
        ("rmsprop", {"centered": True, "clip_weights": 0.05}),
        ("signum", {"momentum": 0.0}),
    ]
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_every_optimizer_steps_as_on_a_cpu_and_on_the_card(gpu, name, options, caplog):
    def steps(context):
        optimizer = mx.optimizer.create(name, rescale_grad=0.5, **options)
        updater, random = mx.optimizer.get_updater(optimizer), np.random.default_rng(0)
        weights = [nd.array(random.normal(size=shape), context) for shape in [(3, 4), (5,)]]
        for _ in range(5):
            updater([0, 1], [nd.array(random.normal(size=weight.shape) / 9, context) for weight in weights], weights)
        return np.concatenate([weight.asnumpy().ravel() for weight in weights])

    assert_allclose(steps(gpu), steps(mx.cpu()), 1e-4, 1e-6)
    assert "on the host" not in caplog.text


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_gluon_loop(gpu, hybridized):
    assert_same_parameters(trained([gpu], "adam", hybridized=hybridized), trained([mx.cpu()], "adam"), 2e-4)


@pytest.mark.parametrize("kvstore", ["local", "device", "nccl"])
@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_two_cards(two_gpus, kvstore, update_on_kvstore):
    options = {"learning_rate": 0.1, "momentum": 0.9}
    found = trained(two_gpus, options=options, hybridized=True, kvstore=kvstore, update_on_kvstore=update_on_kvstore)
    assert_same_parameters(found, trained([mx.cpu(0), mx.cpu(1)], options=options))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "nag", "lamb"])
def test_float16_with_master_weights(gpu, optimizer):
    net = small_net()
    net.initialize(ctx=gpu)
    net.cast("float16")
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.05, "multi_precision": True})
    losses = []
    for _ in range(30):
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(nd.array(IMAGES, gpu, "float16")), nd.array(LABELS, gpu))
        loss.backward()
        trainer.step(12)
        losses.append(loss.mean().asscalar())
    assert loss.dtype == np.float16 and losses[-1] < 0.7 * losses[0]


def test_a_block_compiled_on_the_cpu_moves_exports_and_is_imported(gpu, tmp_path):
    net = trained([mx.cpu()], hybridized=True)
    expected = net(nd.array(IMAGES)).asnumpy()
    net.collect_params().reset_ctx(gpu)
    assert_allclose(net(nd.array(IMAGES, gpu)).asnumpy(), expected, atol=1e-5)
    net.export(str(tmp_path / "net"))
    files = str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params")
    for context in gpu, mx.cpu():
        assert_allclose(
            gluon.SymbolBlock.imports(*files, context)(nd.array(IMAGES, context)).asnumpy(), expected, atol=1e-5
        )


class Loops(gluon.HybridBlock):
    def hybrid_forward(self, F, x, start):
        sums, [total] = F.contrib.foreach(lambda row, states: (row * states[0], [states[0] + row]), x, [start])
        _, [grown] = F.contrib.while_loop(lambda v: v.sum() < 100, lambda v: ([], [v * 2]), [total], max_iterations=9)
        return F.contrib.cond(grown.sum() > 0, lambda: sums.sum(axis=0) + grown, lambda: -grown)


def test_control_flow(gpu):
    results = []
    for context, hybridized in (mx.cpu(), False), (gpu, False), (gpu, True):
        block, x = Loops(), nd.array([[1, 2], [3, 4]], context)
        block.hybridize(hybridized)
        x.attach_grad()
        with autograd.record():
            y = block(x, nd.ones(2, context))
        y.backward()
        results.append(np.concatenate([y.asnumpy(), x.grad.asnumpy().ravel()]))
    assert_allclose(results[1:], [results[0]] * 2)


def test_clip_global_norm_and_a_loader_with_workers(gpu):
    grads = [nd.array([3], gpu), nd.array([4], gpu)]
    assert gluon.utils.clip_global_norm(grads, 1) == 5
    assert_allclose([grad.asscalar() for grad in grads], [0.6, 0.8], 1e-6)
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(IMAGES, LABELS), 4, num_workers=1, pin_memory=True)
    assert_allclose(np.concatenate([images.as_in_context(gpu).asnumpy() for images, _ in loader]), IMAGES)


def test_sync_batch_norm_over_several_cards_is_refused(gpu):
    layer = gluon.contrib.nn.SyncBatchNorm(2, num_devices=2)
    layer.initialize(ctx=gpu)
    with pytest.raises(mx.MXNetError, match="num_devices=1"), autograd.record():
        layer(nd.array(IMAGES, gpu))


def fit_module(contexts, monitor=None):
    mx.random.seed(0)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(small_net()(mx.sym.var("data")), name="softmax"), context=contexts)
    module.fit(mx.io.NDArrayIter(IMAGES, LABELS, 6), num_epoch=4, monitor=monitor, optimizer_params={"momentum": 0.9})
    return module.predict(mx.io.NDArrayIter(IMAGES, LABELS, 4)).asnumpy()


def test_module_fit_with_mxnets_monitor(gpu):
    seen = {}

    class Keeping(mx.mon.Monitor):
        def toc_print(self):
            seen.setdefault(len(seen), {name: float(value) for _, name, value in self.toc() if "," not in value})

    results = []
    for context in gpu, mx.cpu():
        seen.clear()
        results.append((fit_module([context], Keeping(1)), dict(seen[0])))
    assert_allclose(results[0][0], results[1][0], atol=1e-5)
    for name in "net_conv0_fwd_output", "net_dense0_fwd_backward_output1", "net_dense0_weight", "softmax_output":
        found, expected = ({str(key).strip("b'"): value for key, value in own.items()}[name] for _, own in results)
        assert found == pytest.approx(expected, 1e-3), name


def test_module_on_two_cards(two_gpus):
    assert_allclose(fit_module(two_gpus), fit_module([mx.cpu(0), mx.cpu(1)]), atol=1e-5)


def test_bucketing(gpu):
    def net(length):
        steps = mx.sym.Embedding(mx.sym.var("data"), input_dim=9, output_dim=4, name="embed")
        outputs, _ = mx.rnn.LSTMCell(5).unroll(length, steps, merge_outputs=True)
        scores = mx.sym.FullyConnected(outputs.reshape((-1, 5)), num_hidden=9, name="fc")
        return mx.sym.SoftmaxOutput(scores, mx.sym.var("softmax_label").reshape(-1)), ["data"], ["softmax_label"]

    def fit(context):
        mx.random.seed(0)
        module = mx.mod.BucketingModule(net, 4, context=context)
        module.bind([("data", (2, 4))], [("softmax_label", (2, 4))])
        module.init_params(mx.init.Uniform(0.5))
        module.init_optimizer()
        for length in [4, 2, 3] * 4:
            ids = nd.arange(2 * length).reshape((2, length))
            described = {"provide_data": [("data", ids.shape)], "provide_label": [("softmax_label", ids.shape)]}
            module.forward_backward(mx.io.DataBatch([ids], [ids + 1], bucket_key=length, **described))
            module.update()
        return module.get_params()[0]["embed_weight"].asnumpy()

    assert_allclose(fit(gpu), fit(mx.cpu()), atol=1e-5)


def test_an_executor_reshapes_adds_and_repeats_its_backward_pass(gpu):
    net = mx.sym.Dropout(mx.sym.FullyConnected(mx.sym.var("x"), num_hidden=50, no_bias=True, name="fc"))
    large = net.simple_bind(gpu, grad_req={"fc_weight": "add"}, x=(4, 1))
    small = large.reshape(x=(1, 1))
    large.arg_dict["fc_weight"][:] = 1
    kept = small.forward(True, x=np.ones((1, 1)))[0].asnumpy()
    for _ in range(2):
        small.backward(nd.ones((1, 50), gpu))
    assert set(kept.ravel()) == {0, 2}
    assert_allclose(large.grad_dict["fc_weight"].asnumpy(), 2 * kept.T)
    assert large.arg_dict["x"].asnumpy().ravel().tolist() == [1, 0, 0, 0]
    with pytest.raises(mx.MXNetError, match="allow_up_sizing"):
        large.reshape(x=(8, 1))
    with pytest.raises(mx.MXNetError, match="bound to gpu"):
        net.bind(gpu, {"x": nd.ones((1, 1)), "fc_weight": nd.ones((50, 1), gpu)})


def test_a_graph_reads_sparse_inputs_without_making_them_dense(gpu):
    features = 10**6
    rows = nd.sparse.csr_matrix(
        (np.arange(1.0, 2001), np.arange(2000), np.arange(2001)), (2000, features), gpu, "float32"
    )
    net = mx.sym.sparse.dot(mx.sym.var("x", stype="csr"), mx.sym.var("w")).square()
    executor = net.bind(gpu, {"x": rows, "w": nd.ones((features, 1), gpu)}, {"w": nd.zeros((features, 1), gpu)})
    assert_allclose(executor.forward(True)[0].asnumpy().ravel(), np.arange(1, 2001) ** 2)
    executor.backward(nd.ones((2000, 1), gpu))
    assert executor.grad_dict["w"][:3].asnumpy().ravel().tolist() == [2, 8, 18]
