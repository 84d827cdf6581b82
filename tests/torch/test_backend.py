"""What is particular to a Session on the torch backend. The MXNet backend gives the expected values."""

import copy
import json

import mxnet as mx
import nets
import numpy as np
import pytest
import torch
from contract import CROSS_ENTROPY, arrays, normed, stack
from mxnet.gluon import nn
from nets import S, assert_close, batch, batches, mlp, values

import mxtrain as mt
from mxtrain.backends.torch import results
from mxtrain.backends.torch.arrays import device_of
from mxtrain.runtime import contexts

PLACE = {"context": "gpu"}
also_on_a_cpu = pytest.mark.parametrize("place", ["gpu", "cpu"], indirect=True)


@pytest.fixture(autouse=True)
def place(request, monkeypatch):
    monkeypatch.setitem(PLACE, "context", getattr(request, "param", "gpu"))


def on_torch(net=None, shape=(4, 5), **options):
    return nets.session(net, shape, **{"backend": "torch", "precision": "float32", **PLACE, **options})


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
    "make",
    [
        lambda: mx.optimizer.SGD(learning_rate=0.1, momentum=0.9, wd=0.1, clip_gradient=0.1),
        lambda: mx.optimizer.NAG(learning_rate=0.05, momentum=0.9, wd=0.1),
        lambda: mx.optimizer.Adam(epsilon=1e-3, wd=0.1, begin_num_update=5),
        lambda: mx.optimizer.AdaGrad(learning_rate=0.05, eps=1e-3),
        lambda: Halved(0.1, 0.9),
    ],
)
@also_on_a_cpu
def test_other_optimizers_update_as_on_mxnet(make):
    ours, theirs = train_both(make, accumulate=2)
    assert len({getattr(each.updater.optimizer, "num_update", None) for each in (ours, theirs)}) == 1
    assert_close(ours, theirs, 1e-4)
    assert_close(state_of(ours), state_of(theirs), 1e-4)


def test_float64_keeps_its_digits():
    net = S.FullyConnected(
        S.tanh(S.FullyConnected(S.var("data", dtype="float64"), num_hidden=8, name="fc1")), num_hidden=3, name="fc2"
    )
    sessions = train_both(lambda: mt.SGD(0.125, 0.5), S.SoftmaxOutput(net, name="softmax"))
    assert sessions[0].params["fc1_weight"].dtype == np.float64
    assert_close(*sessions, 1e-12)


@also_on_a_cpu
def test_a_fixed_gamma_becomes_one_and_does_not_decay():
    net = S.SoftmaxOutput(S.BatchNorm(S.var("data"), fix_gamma=True, name="bn"), name="softmax")
    session = on_torch(net, optimizer=mt.SGD(0.1, wd=0.5), initializers={"bn_gamma": mx.init.Constant(0.3)})
    session.step(batch())
    assert session.params["bn_gamma"].asnumpy().tolist() == [1] * 5


@also_on_a_cpu
def test_float16_weights_have_masters():
    hidden = S.FullyConnected(S.var("data", dtype="float16"), num_hidden=1, no_bias=True, name="fc")
    session = on_torch(S.MakeLoss(S.cast(hidden, "float32")), (1, 1), optimizer=mt.SGD(1e-4), accumulate=2)
    session.params["fc_weight"] = [[1]]
    for _ in range(200):
        session.step(np.ones((1, 1)))
    assert session.params["fc_weight"].dtype == np.float16
    assert session.params["fc_weight"].asscalar() == np.float16(0.99)


WRITES = {
    "numpy": lambda array: array.__setitem__(slice(None), np.full(array.shape, 0.5)),
    "view": lambda array: [row.__setitem__(slice(None), 0.5) for row in array.reshape((-1, 1))],
    "out": lambda array: mx.nd.full((3,), 0.5, array.context, out=array),
    "copyto": lambda array: mx.nd.full((3,), 0.5).copyto(array),
    "ndarray": lambda array: array.__setitem__(slice(None), mx.nd.full((3,), 0.5)),
    "in place": lambda array: array.__imul__(0).__iadd__(0.5),
}


@pytest.mark.parametrize("write", WRITES)
@also_on_a_cpu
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


@also_on_a_cpu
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
    row, before = weight[1], weight.asnumpy()
    ours.step(batch())
    assert (row.asnumpy() == weight.asnumpy()[1]).all() and (row.asnumpy() != before[1]).any()
    assert weight.context == ours.context == mx.Context(PLACE["context"])


@pytest.mark.parametrize(("place", "second"), [("gpu", "torch"), ("cpu", "mxnet")], indirect=["place"])
def test_two_sessions_share_a_block(second):
    ends, start = [], None
    for sides in ([on_mxnet] * 2, [on_torch, on_torch if second == "torch" else on_mxnet]):
        net = normed()
        sessions = [side(net, loss=CROSS_ENTROPY(), optimizer=mt.SGD(0.1, 0.9), params=start) for side in sides]
        start = start or arrays(net)
        for index, item in enumerate(batches(8)):
            sessions[index % 2].step(item)
        ends.append(arrays(net))
    assert_close(*ends)


def test_a_block_stays_live_when_grad_req_changes():
    ends, start = [], None
    for side in on_mxnet, on_torch:
        net = normed()
        session = side(net, loss=CROSS_ENTROPY(), params=start)
        start = start or arrays(net)
        for request in "write", "null", "write":
            net[4].weight.grad_req = request
            session.step(batch())
            session.step(batch(seed=1))
        found = {
            "grad": net[4].weight.grad().asnumpy(),
            "output": net(mx.nd.array(batch()[0], session.context)).asnumpy(),
        }
        with mx.autograd.record():
            net(mx.nd.array(batch()[0], session.context)).backward()
        ends.append(arrays(net) | found | {"by autograd": net[4].weight.grad().asnumpy()})
    assert_close(*ends)


def test_large_outputs_stay_on_the_device_until_they_are_used(monkeypatch):
    monkeypatch.setattr(results, "COPIED_FROM_TORCH", 4)
    net = S.Group([mlp(), S.BlockGrad(S.var("fc2_weight", shape=(3, 8)))])
    ours, theirs = on_torch(net), on_mxnet(net)
    found, expected = ([session.step(item) for item in batches(2)][0] for session in (ours, theirs))
    assert found._values["output", 0].context == mx.gpu()
    assert_close(dict(enumerate(found.outputs)), dict(enumerate(expected.outputs)))
    scores = [mt.Accuracy(), mt.Accuracy()]
    ours.step(batch(), metrics=scores[0])
    theirs.step(batch(), metrics=scores[1])
    assert scores[0].get() == scores[1].get()


def test_the_users_generator_and_modes_are_left_alone():
    torch.manual_seed(3)
    before, session = torch.get_rng_state(), on_torch(mlp(dropout=0.5))
    with torch.no_grad():
        session.step(batch())
        assert not torch.is_grad_enabled()
    assert session.grads["fc1_weight"].asnumpy().any()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("precision", "expected"), [(None, "tf32"), ("float32", "ieee")])
@pytest.mark.parametrize("kind", [torch.backends.cudnn.conv, torch.backends.cuda.matmul])
def test_float32_turns_tf32_off_for_the_pass(kind, precision, expected, monkeypatch):
    from mxtrain.backends.torch.registry import REGISTERED

    seen, before = [], kind.fp32_precision
    kind.fp32_precision = "tf32"
    monkeypatch.setitem(REGISTERED, "tanh", lambda x: seen.append(kind.fp32_precision) or x)
    on_torch(S.tanh(S.var("data")), optimizer=None, precision=precision).predict(batch()[0])
    after, kind.fp32_precision = kind.fp32_precision, before
    assert (seen, after) == ([expected], "tf32")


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
@also_on_a_cpu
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


def test_check_finite_sees_an_infinite_gradient_that_a_relu_would_stop():
    net = S.MakeLoss(S.sqrt(S.relu(S.FullyConnected(S.var("data"), num_hidden=2, name="fc"))))
    session = on_torch(net, initializers={"fc_weight": mx.init.One()})
    mt.Monitor(100, check_finite=True).install(session)
    with pytest.raises(mt.NonFiniteError, match="relu"):
        session.step(np.full((4, 5), -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"net": Plain(), "loss": CROSS_ENTROPY(), "context": "cpu"}, "Plain can't be traced.*backend=.mxnet"),
        (lambda: {"kvstore": "dist_sync"}, "needs a launcher"),
        (lambda: {"context": "gpu:99"}, "gpu:99 can't be used"),
        (lambda: {"backend": "mxnet"}, "gpu:0 can't be used with backend=.mxnet"),
    ],
)
def test_what_the_backend_cannot_run_is_refused_with_the_remedy(options, message):
    with pytest.raises(mt.MXTrainError, match=message):
        on_torch(**options())


@also_on_a_cpu
def test_an_operator_without_a_translation_trains():
    net = S.MakeLoss(S.dot(S.var("data"), S.linalg.maketrian(S.var("w", shape=(15,)))).square().sum())
    sessions = [
        side(net, default_initializer=mx.init.Uniform(), optimizer=mt.SGD(1e-3)) for side in (on_torch, on_mxnet)
    ]
    for session in sessions:
        session.step(batch()[0])
    assert_close(*sessions)


@pytest.mark.parametrize("block", [False, True])
@also_on_a_cpu
def test_sparse_gradients_leave_the_other_rows_and_their_momenta_alone(block):
    rows = S.Embedding(S.var("data"), input_dim=9, output_dim=3, sparse_grad=True, name="table")
    ends, start = [], None
    for side in on_mxnet, on_torch:
        net = stack(nn.Embedding(9, 3, sparse_grad=True, prefix="table_")) if block else S.SoftmaxOutput(rows)
        loss = {"loss": CROSS_ENTROPY()} if block else {}
        session = side(net, (2,), optimizer=mx.optimizer.SGD(momentum=0.9, wd=0.1), params=start, **loss)
        start = start or values(session)
        for ids in [0, 1], [2, 3], [0, 3]:
            session.step((np.array(ids), np.array([0, 2])))
        ends.append(values(session))
    assert_close(*ends)
    assert (ends[1]["table_weight"][4:] == start["table_weight"][4:]).all()


@also_on_a_cpu
def test_a_sparse_batch_and_a_sparse_weight():
    weight = S.var("w", shape=(5, 3), stype="row_sparse")
    net = S.SoftmaxOutput(S.sparse.dot(S.var("data", stype="csr"), weight), name="softmax")
    sessions = [side(net, params={"w": np.eye(5, 3)}, accumulate=2) for side in (on_torch, on_mxnet)]
    for session in sessions:
        for x, y in batches(4):
            session.step((mx.nd.array(x * (x > 0)).tostype("csr"), y))
    assert_close(*sessions)


def test_a_float16_block_trains():
    net, twin = stack(nn.Dense(8, activation="tanh"), nn.Dense(3)), stack(nn.Dense(8, activation="tanh"), nn.Dense(3))
    net.cast("float16")
    half = mt.Session(
        net, {"data": mt.Spec((4, 5), "float16")}, loss=CROSS_ENTROPY(), optimizer=mt.SGD(0.1), context="gpu"
    )
    whole = on_mxnet(twin, loss=CROSS_ENTROPY(), params=arrays(net))
    for item in batches(4):
        assert half.step(item).loss == pytest.approx(whole.step(item).loss, abs=5e-3)
    assert net[0].weight.data().dtype == np.float16


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_block_that_is_not_traced_runs_on_the_card(precision):
    net = Plain()
    session = on_torch(net, loss=CROSS_ENTROPY(), precision=precision)
    twin = on_mxnet(Plain(), loss=CROSS_ENTROPY(), params=arrays(net))
    differences = [abs(session.step(item).loss - twin.step(item).loss) for item in batches(3)]
    assert not session.traced and net.out.weight.data().context == mx.gpu()
    assert 1e-5 < max(differences) < 0.02 if precision == "bfloat16" else max(differences) < 1e-5


def test_each_card_draws_its_own_dropout(two_gpus):
    session = on_torch(mlp(dropout=0.5), (8, 5), context=two_gpus)
    dropped = session.step(batch(8), fetch="drop").fetched["drop"] == 0
    assert (dropped[:4] != dropped[4:]).any()


def test_a_batch_may_be_made_of_tensors(gpu):
    device, sessions = device_of(0), [on_torch(), on_mxnet()]
    for x, y in batches(3):
        sessions[0].step((torch.tensor(x, device=device, requires_grad=True), torch.tensor(y, device=device).long()))
        sessions[1].step((x, y))
    assert_close(*sessions)


def test_an_index_out_of_range_is_an_error_after_which_training_goes_on():
    table = S.var("table", shape=(3, 3))
    net = S.SoftmaxOutput(S.take(table, S.var("data").square(), mode="raise"), name="softmax")
    session = on_torch(net, (2,), default_initializer=mx.init.Uniform())
    before = values(session)
    with pytest.raises(mt.MXTrainError, match="out of bounds"):
        session.step((np.array([0, 2]), np.zeros(2)))
    assert_close(session, before, 0)
    assert session.step((np.array([0, 1]), np.zeros(2))).loss > 0


@pytest.mark.parametrize("context", ["gpu", "auto"])
def test_a_session_moves_between_a_card_and_the_cpu(context, tmp_path):
    contexts._automatic.cache_clear()
    session, twin = (nets.session(optimizer=mt.SGD(0.1, 0.9), context=where) for where in (context, "cpu"))
    assert (session.backend, session.context, session.contexts) == ("torch", mx.gpu(), [mx.gpu()])
    for each in session, twin:
        options = {"metrics": [mx.metric.Accuracy()], "monitor": mt.Monitor(1), "progress": False}
        mt.fit(each, batches(2), epochs=1, checkpoints=mt.Checkpoints(tmp_path / each.backend, every=1), **options)
    for where, backend in ("cpu", "mxnet"), (context, "torch"), ("cpu", "mxnet"):
        assert session.to(where).backend == backend
        for each in session, twin:
            each.step(batch())
    assert_close(session, twin, 1e-4)


@pytest.mark.parametrize("monitor_all", [False, True])
def test_a_loop_on_an_executor_gives_the_cpus_weights_scores_and_records(monitor_all):
    ends, records, scores = [], [], []
    for context in "cpu", "gpu":
        executor = mt.bind(branched(), {"data": (4, 5)}, context=context, params=ends[0][0] if ends else None)
        start, updater, loss = (
            values(executor.arg_dict | executor.aux_dict),
            mt.Updater(mt.SGD(0.1, 0.9)),
            mt.CrossEntropy(),
        )
        monitor = mt.Monitor(2, monitor_all=monitor_all).install(executor)
        for x, y in batches(3):
            with monitor:
                [output] = executor.forward(True, data=x, softmax_label=y)
                executor.backward()
                updater.update(executor.arg_dict, executor.grad_dict, batch_size=4)
            loss.update(y, output)
        ends.append((start, values(executor.arg_dict)))
        records.append({r.name: r.value for r in monitor.records if "fc1_bias" not in r.name})
        scores.append(loss.get()[1])
    assert_close(ends[1][1], ends[0][1], 1e-4)
    assert records[1] == pytest.approx(records[0], rel=1e-3, abs=1e-6) and scores[1] == pytest.approx(scores[0], 1e-4)
