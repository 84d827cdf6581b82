"""What is particular to a Session on the torch backend. The MXNet backend gives the expected values."""

import copy
import gc
import json
import logging
import threading
import weakref

import mxnet as mx
import nets
import numpy as np
import pytest
import torch
from contract import CROSS_ENTROPY, arrays, normed, stack
from mxnet.gluon import nn
from nets import S, assert_close, batch, batches, mlp, values
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mxtrain as mt
from mxtrain.backends.torch import runner, transfers
from mxtrain.graph.reduction import Term
from mxtrain.runtime import cuda, lending, pytorch
from mxtrain.session import splitting


def on_torch(net=None, shape=(4, 5), **options):
    return nets.session(net, shape, **{"backend": "torch", "precision": "float32", **options})


def on_mxnet(net=None, shape=(4, 5), **options):
    return nets.session(net, shape, backend="mxnet", context="cpu", **options)


def state_of(session):
    return values(session.updater.state()[0])


OPTIMIZERS = {
    "sgd": lambda **common: mt.SGD(0.1, wd=0.1, **common),
    "momentum": lambda **common: mt.SGD(lambda done: 0.1 / (1 + done), 0.9, wd=0.1, **common),
    "nesterov": lambda **common: mt.SGD(0.05, 0.9, wd=0.1, nesterov=True, **common),
    "adam": lambda **common: mt.Adam(0.01, epsilon=1e-3, wd=0.1, **common),
    "adamw": lambda **common: mt.AdamW(0.01, epsilon=1e-3, wd=0.5, **common),
    "rmsprop": lambda **common: mt.RMSProp(0.01, epsilon=1e-3, wd=0.1, **common),
    "centered": lambda **common: mt.RMSProp(0.002, 0.8, 0.7, epsilon=1e-3, wd=0.1, centered=True, **common),
}


def train_both(make, net=None, **options):
    """Train on both backends, with a reset and a change of the frozen parameters on the way."""
    options |= {"lr_mult": {"fc1": 0.5}, "wd_mult": {"fc2_bias": 2}}
    sessions = [
        side(mlp(norm=True) if net is None else net, optimizer=make(), **options) for side in (on_torch, on_mxnet)
    ]
    for session in sessions:
        for index, item in enumerate(batches(20)):
            session.frozen = ["fc2_weight"] if 4 <= index < 8 else []
            if index == 12:
                session.updater.reset()
            session.step(item)
    return sessions


@pytest.mark.parametrize("common", [{}, {"clip_gradient": 0.05, "rescale_grad": 0.5}, {"clip_global_norm": 0.8}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_our_optimizers_update_as_on_mxnet(name, common):
    ours, theirs = train_both(lambda: OPTIMIZERS[name](**common))
    assert_close(ours, theirs, 1e-4)
    assert_close(state_of(ours), state_of(theirs), 1e-4)
    assert_close(ours.grads, theirs.grads, 1e-4)


class Halved(mt.SGD):
    def update(self, weight, grad, state, count, lr, **common):
        super().update(weight, grad, state, count, lr=lr / 2, **common)


@pytest.mark.parametrize(
    ("make", "on_host"),
    [
        (lambda: mx.optimizer.SGD(learning_rate=0.1, momentum=0.9, wd=0.1, clip_gradient=0.1), False),
        (lambda: mx.optimizer.NAG(learning_rate=0.05, momentum=0.9, wd=0.1), False),
        (lambda: mx.optimizer.Adam(epsilon=1e-3, wd=0.1, begin_num_update=5), False),
        (lambda: mx.optimizer.AdaGrad(learning_rate=0.05, eps=1e-3), True),
        (lambda: Halved(0.1, 0.9), True),
    ],
)
def test_other_optimizers_update_as_on_mxnet_and_the_slow_ones_warn_once(make, on_host, caplog):
    ours, theirs = train_both(make, accumulate=2)
    assert_close(ours, theirs, 1e-4)
    assert_close(state_of(ours), state_of(theirs), 1e-4)
    assert caplog.text.count("runs on the host") == on_host


def test_float64_keeps_its_digits():
    net = S.FullyConnected(
        S.tanh(S.FullyConnected(S.var("data", dtype="float64"), num_hidden=8, name="fc1")), num_hidden=3, name="fc2"
    )
    sessions = train_both(lambda: mt.SGD(0.125, 0.5), S.SoftmaxOutput(net, name="softmax"))
    assert sessions[0].params["fc1_weight"].dtype == np.float64
    assert_close(*sessions, 1e-12)


def test_a_fixed_gamma_becomes_one_and_does_not_decay():
    net = S.SoftmaxOutput(S.BatchNorm(S.var("data"), fix_gamma=True, name="bn"), name="softmax")
    session = on_torch(net, optimizer=mt.SGD(0.1, wd=0.5), initializers={"bn_gamma": mx.init.Constant(0.3)})
    session.step(batch())
    assert session.params["bn_gamma"].asnumpy().tolist() == [1] * 5


def test_float16_weights_have_masters():
    hidden = S.FullyConnected(S.var("data", dtype="float16"), num_hidden=1, no_bias=True, name="fc")
    session = on_torch(S.MakeLoss(S.cast(hidden, "float32")), (1, 1), optimizer=mt.SGD(1e-4), accumulate=2)
    session.params["fc_weight"] = [[1]]
    for _ in range(200):
        session.step(np.ones((1, 1)))
    assert session.params["fc_weight"].dtype == np.float16
    assert session.params["fc_weight"].asscalar() == np.float16(0.99)


@pytest.fixture
def copies(monkeypatch):
    """The copies of parameters, gradients and optimizer state, in either direction."""
    made = []
    for owner, name in (transfers.DeviceCopy, "give_back"), (transfers.Mirror, "_borrow"):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, name=name, method=method: made.append(name) or method(*args))
    return made


@pytest.mark.parametrize("block", [False, True])
def test_nothing_is_copied_until_somebody_looks(block, copies):
    options = {"net": normed(0.5), "loss": CROSS_ENTROPY()} if block else {"net": mlp(norm=True)}
    session = on_torch(optimizer=mx.optimizer.Adam(), accumulate=2, **options)
    mt.Monitor(1000, check_finite=True).install(session)

    def run():
        mt.fit(session, batches(4), epochs=2, metrics=[mt.Accuracy()], validation=batches(2), progress=False)
        session.predict(batch()[0])

    run()
    copies.clear()
    run()
    assert copies == []
    next(iter(session.params.values())).asnumpy()
    run()
    assert copies == ["give_back", "_borrow"]


WRITES = {
    "numpy": lambda array: array.__setitem__(slice(None), np.full(array.shape, 0.5)),
    "view": lambda array: [row.__setitem__(slice(None), 0.5) for row in array.reshape((-1, 1))],
    "out": lambda array: mx.nd.full((3,), 0.5, out=array),
    "copyto": lambda array: mx.nd.full((3,), 0.5).copyto(array),
    "ndarray": lambda array: array.__setitem__(slice(None), mx.nd.full((3,), 0.5)),
    "in place": lambda array: array.__imul__(0).__iadd__(0.5),
}


@pytest.mark.parametrize("write", WRITES)
def test_arrays_that_the_user_keeps_stay_live(write):
    sessions = [side(optimizer=mt.SGD(0.1, 0.9)) for side in (on_torch, on_mxnet)]
    for session in sessions:
        session.step(batch())
        bias, momentum = session.params["fc2_bias"], session.updater.state()[0]["fc2_bias/state/momentum"]
        for item in batches(3):
            WRITES[write](bias)
            WRITES[write](momentum)
            session.step(item)
    assert_close(*sessions)
    assert_close(*map(state_of, sessions))


def test_every_way_of_reading_sees_the_last_step():
    ours, theirs = on_torch(), on_mxnet()
    weight, grad = ours.params["fc2_weight"], ours.grads["fc2_weight"]

    def assigned(array):
        target = mx.nd.zeros((3, 8))
        target[:] = array
        return target

    for read in (copy.deepcopy, mx.nd.array, assigned, lambda array: 1 * array, lambda array: array[:], mx.nd.add_n):
        for session in ours, theirs:
            session.step(batch())
        assert_close(
            {"w": read(weight), "g": read(grad)}, {"w": theirs.params["fc2_weight"], "g": theirs.grads["fc2_weight"]}
        )
    ours.step(batch())
    assert repr(weight).endswith("<NDArray 3x8 @cpu(0)>")


def test_a_thread_that_reads_sees_whole_steps():
    session = on_torch(S.MakeLoss(S.broadcast_add(S.var("data"), S.var("w", shape=(1, 5)))), optimizer=mt.SGD(1.0))
    session.params["w"] = np.zeros((1, 5))
    weight, seen, done = session.params["w"], [], threading.Event()

    def read():
        while not done.wait(0.001):
            seen.append(weight.asnumpy().ravel().tolist())

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    for _ in range(200):
        session.step(batch()[0])
    done.set()
    thread.join(30)
    assert seen and all(len(set(row)) == 1 for row in seen) and seen == sorted(seen, reverse=True)
    np.testing.assert_array_equal(weight.asnumpy(), np.full((1, 5), -200))


@pytest.mark.parametrize("second", ["torch", "mxnet"])
def test_two_sessions_share_a_block(second, copies):
    ends, start = [], None
    for sides in ([on_mxnet] * 2, [on_torch, on_torch if second == "torch" else on_mxnet]):
        net = normed()
        sessions = [side(net, loss=CROSS_ENTROPY(), optimizer=mt.SGD(0.1, 0.9), params=start) for side in sides]
        start = start or arrays(net)
        for index, item in enumerate(batches(8)):
            if index == 2:
                copies.clear()
            sessions[index % 2].step(item)
        assert second == "mxnet" or copies == []
        ends.append(arrays(net))
    assert_close(*ends)


def test_a_block_stays_live_when_grad_req_changes(copies):
    ends, start = [], None
    for side in on_mxnet, on_torch:
        net = normed()
        session = side(net, loss=CROSS_ENTROPY(), params=start)
        start = start or arrays(net)
        for request in "write", "null", "write":
            net[4].weight.grad_req = request
            session.step(batch())
            copies.clear()
            session.step(batch(seed=1))
            assert copies == []
        found = {"grad": net[4].weight.grad().asnumpy(), "output": net(mx.nd.array(batch()[0])).asnumpy()}
        with mx.autograd.record():
            net(mx.nd.array(batch()[0])).backward()
        ends.append(arrays(net) | found | {"by autograd": net[4].weight.grad().asnumpy()})
    assert_close(*ends)


def test_a_block_outlives_its_session_and_a_dropped_session_frees_its_tensors():
    net = normed()
    session = on_torch(net, loss=CROSS_ENTROPY())
    session.step(batch())
    expected, twin = session.predict(batch()[0])[0], weakref.ref(lending.borrower_of(net[4].weight.data()))
    del session
    np.testing.assert_allclose(net(mx.nd.array(batch()[0])).asnumpy(), expected, atol=1e-5)
    assert twin() is None

    session = on_torch()
    session.step(batch())
    twin = weakref.ref(lending.borrower_of(session.params["fc1_weight"]))
    del session
    gc.collect()
    assert twin() is None


def test_large_outputs_stay_on_the_device_until_they_are_used(monkeypatch):
    monkeypatch.setattr(transfers, "_LARGE", 4)
    net = S.Group([mlp(), S.BlockGrad(S.var("fc2_weight", shape=(3, 8)))])
    ours, theirs = on_torch(net), on_mxnet(net)
    found, expected = ([session.step(item) for item in batches(2)][0] for session in (ours, theirs))
    assert lending.borrower_of(found._values["output", 0])
    assert_close(dict(enumerate(found.outputs)), dict(enumerate(expected.outputs)))
    scores = [mt.Accuracy(), mt.Accuracy()]
    ours.step(batch(), metrics=scores[0])
    theirs.step(batch(), metrics=scores[1])
    assert scores[0].get() == scores[1].get()


class HostTensors(TorchDispatchMode):
    """Collects the operators that take or return an array on the host."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves([args, kwargs, result]) if isinstance(leaf, torch.Tensor)]
        if any(tensor.device.type == "cpu" and tensor.ndim for tensor in tensors):
            self.operators.add(operator.overloadpacket.__name__)
        return result


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_on_the_meta_device_nothing_is_left_on_the_host(name, monkeypatch):
    """A meta tensor has no values, so any read but the one download of a step would raise."""
    waits = []

    class Download:
        def __init__(self, tensors, device, defer_large):
            assert all(tensor.is_meta for tensor in tensors.values())
            self.zeros = {slot: np.zeros(tensor.shape, "float32") for slot, tensor in tensors.items()}

        def wait(self):
            waits.append(self)
            return self.zeros

    monkeypatch.setattr(runner, "device_of", lambda context: torch.device("meta"))
    monkeypatch.setattr(runner, "Download", Download)
    # The trial that shows a loss to be a mean, before the first split step, takes values.
    monkeypatch.setattr(splitting.Splitter, "_verdicts", lambda *_, **__: [splitting._Verdict(Term("softmax"))])
    optimizer = OPTIMIZERS[name](clip_gradient=1, clip_global_norm=1)
    session = on_torch(nets.convnet(norm=True), (4, 1, 12, 12), optimizer=optimizer, accumulate=2, context="cpu")
    images, labels = batch(shape=(1, 12, 12))
    for _ in range(2):
        session.step((images, labels))
    with HostTensors() as found:
        session.step((images, labels), metrics=mt.Accuracy())
        session.step((mx.nd.array(images), np.ma.masked_equal(labels, 0)))
    assert found.operators <= {"empty", "detach", "_to_copy"}  # Those of an upload
    assert (len(waits), session.updates) == (4, 2)


def test_the_users_generator_and_modes_are_left_alone():
    torch.manual_seed(3)
    before, session = torch.get_rng_state(), on_torch(mlp(dropout=0.5))
    with torch.no_grad():
        session.step(batch())
        assert not torch.is_grad_enabled()
    assert session.grads["fc1_weight"].asnumpy().any()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("precision", "expected"), [(None, "tf32"), ("float32", "ieee")])
def test_float32_turns_tf32_off_for_the_pass(precision, expected, monkeypatch):
    from mxtrain.backends.torch.registry import REGISTERED

    seen = []
    monkeypatch.setitem(REGISTERED, "tanh", lambda x: seen.append(torch.backends.cudnn.conv.fp32_precision) or x)
    on_torch(S.tanh(S.var("data")), optimizer=None, precision=precision).predict(batch()[0])
    assert (seen, torch.backends.cudnn.conv.fp32_precision) == ([expected], "tf32")


def test_bfloat16_is_close_to_float32_and_keeps_float32_arrays():
    make, data = (
        lambda **options: nets.session(nets.convnet(norm=True), (8, 1, 12, 12), **options),
        batch(8, 0, (1, 12, 12)),
    )
    rough, exact = make(precision="bfloat16"), make(backend="torch", precision="float32")
    monitor = mt.Monitor(1, check_finite=True).install(rough)
    with monitor:
        found, expected = (session.step(data, fetch=["conv0", "conv0_backward"]) for session in (rough, exact))
    assert rough.backend == "torch" and 0 < abs(found.loss - expected.loss) < 0.02
    everything = [*rough.params.values(), *rough.grads.values(), *found.outputs, *found.fetched.values()]
    assert {np.dtype(array.dtype).name for array in everything} == {"float32"}
    assert_close(rough, exact, 0.02)
    assert [rough.step(data).loss for _ in range(30)][-1] < found.loss / 4


@pytest.mark.parametrize("sides", [(on_torch, on_mxnet), (on_mxnet, on_torch)])
@pytest.mark.parametrize("make", [OPTIMIZERS["adam"], lambda: mx.optimizer.SGD(momentum=0.9)])
def test_a_checkpoint_resumes_on_the_other_backend(sides, make, tmp_path):
    data, whole = mt.Dataset.from_arrays(*batch(18)).shuffle(0).batch(6), on_mxnet(mlp(norm=True), optimizer=make())
    mt.fit(whole, data, epochs=4, progress=False)
    for epochs, side in zip((2, 4), sides):
        session = side(mlp(norm=True), optimizer=make(), seed=epochs - 2)
        session.step(batch(), update=False)
        mt.fit(session, data, epochs=epochs, checkpoints=mt.Checkpoints(tmp_path, every=9), progress=False)
    assert_close(session, whole, 1e-4)


def branched():
    hidden = S.FullyConnected(S.var("data"), num_hidden=8, name="fc1")
    left, right = S.split(S.BatchNorm(hidden, fix_gamma=False, name="bn"), 2, name="split")
    joined = S.elemwise_add(S.tanh(left, name="tanh"), S.elemwise_mul(left, right, name="mul"), name="add")
    return S.SoftmaxOutput(S.FullyConnected(joined, num_hidden=3, name="fc2"), name="softmax")


@pytest.mark.parametrize("monitor_all", [False, True])
@pytest.mark.parametrize("kind", ["branched", "convnet", "block"])
def test_the_monitor_gives_mxnets_records(kind, monitor_all):
    shape, found = (1, 12, 12) if kind == "convnet" else (5,), []
    net = {"branched": branched, "convnet": nets.convnet, "block": normed}[kind]()
    options = {"loss": CROSS_ENTROPY()} if kind == "block" else {}
    for side in on_mxnet, on_torch:
        session = side(net, (4, *shape), **options)
        options["params"] = values(session)
        monitor = mt.Monitor(1, monitor_all=monitor_all).install(session)
        with monitor:
            session.step(batch(shape=shape))
        found.append({record.name: record for record in monitor.records if "fc1_bias" not in record.name})
    expected, records = found
    assert sorted(records) == sorted(expected)
    for name, record in records.items():
        assert (record.kind, record.shape, record.op) == (expected[name].kind, expected[name].shape, expected[name].op)
        assert record.value == pytest.approx(expected[name].value, rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize(
    ("layer", "fill", "culprit"),
    [(S.log, -1, "bad_output"), (S.sqrt, 0, "fc_output_backward"), (S.tanh, np.nan, "data")],
)
def test_check_finite_names_mxnets_culprit(layer, fill, culprit):
    net = S.MakeLoss(layer(S.FullyConnected(S.var("data"), num_hidden=2, name="fc"), name="bad"))
    for side in on_mxnet, on_torch:
        session = side(net, initializers={"fc_weight": mx.init.One()})
        mt.Monitor(100, check_finite=True).install(session)
        with pytest.raises(mt.NonFiniteError) as caught:
            session.step(np.full((4, 5), fill))
        assert (caught.value.name, session.updates) == (culprit, 0)


def test_a_profile_is_pytorchs(tmp_path):
    mt.fit(on_torch(), batches(3), epochs=1, callbacks=[mt.Profile(tmp_path, every=2)], progress=False)
    [path] = tmp_path.iterdir()
    assert [event.get("name") for event in json.loads(path.read_text())["traceEvents"]].count("aten::linear") == 2


class Plain(nn.Block):
    def __init__(self):
        super().__init__()
        self.out = nn.Dense(3)

    def forward(self, x):
        return self.out(x)


def untranslatable():
    return S.MakeLoss(S.khatri_rao(S.var("data"), S.linalg.maketrian(S.var("w", shape=(15,)))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"net": untranslatable()}, "maketrian.*khatri_rao.*register_torch_operator"),
        (lambda: {"net": Plain(), "loss": CROSS_ENTROPY()}, "Plain can't be traced.*backend=.mxnet"),
        (lambda: {"net": stack(nn.Embedding(9, 3, sparse_grad=True)), "loss": mx.gluon.loss.L2Loss()}, "sparse_grad="),
        (lambda: {"context": ["cpu:0", "cpu:1"]}, "one context.*mxtrain launch -n 2"),
        (lambda: {"kvstore": "dist_sync"}, "needs a launcher"),
        (lambda: {"context": "gpu:99"}, "gpu:99 can't be used"),
    ],
)
def test_what_the_backend_cannot_run_is_refused_with_the_remedy(options, message):
    with pytest.raises(mt.MXTrainError, match=message):
        on_torch(**options())


@pytest.fixture
def hopper(monkeypatch):
    """A card that MXNet can't use and PyTorch can. The CPU does its work."""
    monkeypatch.setattr(cuda, "driver", lambda: cuda.Driver((cuda.Card("H100", (9, 0)),)))
    monkeypatch.setattr(pytorch, "obstacle", lambda index: None)
    monkeypatch.setattr(runner, "device_of", lambda context: torch.device("cpu"))


@pytest.mark.parametrize("context", ["gpu", "auto", mx.gpu(0)])
def test_pytorch_stands_in_on_a_card_that_mxnet_cannot_use(context, hopper, caplog, tmp_path):
    caplog.set_level(logging.INFO, "mxtrain")
    session, twin = (nets.session(optimizer=mt.SGD(0.1, 0.9), context=where) for where in (context, "cpu"))
    assert caplog.messages == ["MXNet can't use gpu(0), so PyTorch computes on it."]
    assert (session.backend, session.context, session.contexts) == ("torch", mx.cpu(), [mx.gpu()])
    for each in session, twin:
        options = {"metrics": [mx.metric.Accuracy()], "monitor": mt.Monitor(1), "progress": False}
        mt.fit(each, batches(2), epochs=1, checkpoints=mt.Checkpoints(tmp_path / each.backend, every=1), **options)
    for where, backend in ("cpu", "mxnet"), (context, "torch"), ("cpu", "mxnet"):
        assert session.to(where).backend == backend
        for each in session, twin:
            each.step(batch())
    assert_close(session, twin)


def test_a_net_that_pytorch_cannot_run_takes_the_cpu_only_under_auto(hopper, caplog):
    session = nets.session(Plain(), loss=CROSS_ENTROPY(), context="auto")
    assert (session.backend, session.contexts) == ("mxnet", [mx.cpu()]) and "passes over gpu(0)" in caplog.text
    with pytest.raises(mt.InputError, match="not traced.*context 'cpu'"):
        session.to("gpu")
    assert session.step(batch()).rows == 4
