"""MXNet's own optimizers, against Module and Trainer."""

import copy
import pickle

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batches, mlp, module_after, session, values

import mxtrain as mt

SETTINGS = {
    "sgd": {"momentum": 0.9},
    "nag": {"momentum": 0.9},
    "lars": {"momentum": 0.9, "eta": 0.1},
    "lbsgd": {"momentum": 0.9, "batch_scale": 3, "warmup_epochs": 1, "updates_per_epoch": 9},
    "rmsprop": {"centered": True},
}
# SGLD is random, and GroupAdaGrad takes only matrices: both are tested on their own.
REGISTRY = sorted(mx.optimizer.Optimizer.opt_registry.keys() - {"sgld", "groupadagrad"})
STEPS = 12


def settings(name, **more):
    scheduler = mx.lr_scheduler.FactorScheduler(3, 0.7, base_lr=0.02)
    return {"learning_rate": 0.02, "lr_scheduler": scheduler, "wd": 0.05, **SETTINGS.get(name, {}), **more}


def symbol():
    weight = S.var("z_weight", lr_mult=0.5, wd_mult=3)
    h = S.BatchNorm(S.FullyConnected(S.var("data"), weight, num_hidden=4, no_bias=True), fix_gamma=False, name="bn")
    return S.SoftmaxOutput(S.FullyConnected(S.tanh(h), num_hidden=3, name="fc"), name="softmax")


def block(prefix="net_"):
    net = mx.gluon.nn.HybridSequential(prefix)
    with net.name_scope():
        net.add(mx.gluon.nn.Dense(4, "tanh", in_units=5), mx.gluon.nn.LayerNorm(in_channels=4))
        net.add(mx.gluon.nn.Dense(3, in_units=4))
    net.initialize()
    for seed, parameter in enumerate(net.collect_params().values()):
        parameter.set_data(np.random.default_rng(seed).normal(size=parameter.shape))
    net[0].weight.lr_mult, net[2].bias.wd_mult = 0.5, 3
    return net


def block_session(net, optimizer):
    return mt.Session(net, {"data": (4, 5)}, loss=mx.gluon.loss.SoftmaxCELoss(), optimizer=optimizer)


def train(trained, data):
    for item in data:
        trained.step(item)
    return trained


def train_with(trainer, net, data):
    for x, y in data:
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCELoss()(net(mx.nd.array(x)), mx.nd.array(y))
        loss.backward()
        trainer.step(len(x))
    return {name: parameter.data() for name, parameter in net.collect_params().items()}


@pytest.mark.parametrize("name", REGISTRY)
def test_every_optimizer_steps_as_under_module(name, context):
    trained = session(symbol(), optimizer=mx.optimizer.create(name, **settings(name)), context=context)
    expected = module_after(symbol(), values(trained), batches(STEPS), name, **settings(name))
    assert_close(train(trained, batches(STEPS)), expected, 2e-5)


@pytest.mark.parametrize("name", REGISTRY)
def test_every_optimizer_steps_as_under_trainer(name):
    net = block()
    expected = train_with(mx.gluon.Trainer(net.collect_params(), name, settings(name)), net, batches(STEPS))
    trained = block_session(block(), mx.optimizer.create(name, **settings(name)))
    assert_close(train(trained, batches(STEPS)), expected, 2e-5)


def arrays(seed, dtype="float32", shapes=((3, 2), (4, 1), (2, 5))):
    rng = np.random.default_rng(seed)
    return {f"p{at}_weight": mx.nd.array(rng.normal(size=shape), dtype=dtype) for at, shape in enumerate(shapes)}


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("sgld", "float32", {"wd": 0.1}),
        ("groupadagrad", "float32", {}),
        ("lbsgd", "float32", {"warmup_strategy": "lars", "begin_epoch": 1, "batch_scale": 2}),
        ("adam", "float32", {"begin_num_update": 7, "clip_gradient": 0.5}),
        *[(name, "float16", {"multi_precision": True, "wd": 0.1}) for name in ("sgd", "nag", "adam", "lamb")],
    ],
)
def test_a_bare_updater_gives_the_bits_of_mxnets(name, dtype, options):
    ours, theirs, grads = arrays(0, dtype), arrays(0, dtype), arrays(0, dtype)
    updater = mt.Updater(mx.optimizer.create(name, **options))
    stock = mx.optimizer.get_updater(mx.optimizer.create(name, **options))
    for step in range(1, 7):
        mt.copy_params(arrays(step, dtype), grads)
        mx.random.seed(step)
        updater.update(ours, grads)
        mx.random.seed(step)
        stock(list(theirs), list(grads.values()), list(theirs.values()))
    assert_close(ours, theirs, 0)


@pytest.mark.parametrize("name", ["nadam", "lars", "lbsgd", "dcasgd"])
def test_state_that_an_optimizer_keeps_in_itself_is_saved_and_not_shared(name):
    optimizer = mx.optimizer.create(name, **settings(name))
    whole, first, second = (session(optimizer=optimizer) for _ in range(3))
    train(whole, batches(8)), train(first, batches(4))
    second.set_params(first)
    second.updater.load_state(second.params, *first.updater.state())
    assert_close(train(second, batches(8)[4:]), whole, 0)


def test_a_subclass_finds_its_names_and_has_its_update_called():
    seen = []

    class Noting(mx.optimizer.SGD):
        def update(self, index, weight, grad, state):
            seen.append(self.idx2name[index] if self.idx2name else self.param_dict[index].name)

    train(session(optimizer=Noting()), batches(1))
    train(block_session(block(), Noting()), batches(1))
    assert seen == ["fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias", *sorted(block().collect_params())]


class WithOwnDefault(mx.optimizer.SGD):
    def __init__(self, rescale_grad=1, **options):
        super().__init__(rescale_grad=rescale_grad, **options)


def assigned(optimizer):
    optimizer.rescale_grad = 1.0
    return optimizer


@pytest.mark.parametrize("passed", [lambda made: made, copy.deepcopy])
@pytest.mark.parametrize(
    ("make", "move"),
    [
        (lambda: mx.optimizer.SGD(learning_rate=1), 0.5),
        (lambda: mx.optimizer.create("sgd", learning_rate=1), 0.5),
        (lambda: mx.optimizer.SGD(learning_rate=1, rescale_grad=1.0), 2),
        (lambda: mx.optimizer.create("sgd", learning_rate=1, rescale_grad=1), 2),
        (lambda: assigned(mx.optimizer.SGD(learning_rate=1)), 2),
        (lambda: mx.optimizer.SGD(learning_rate=1, rescale_grad=0), 0),
    ],
)
def test_a_rescale_grad_of_one_counts_only_if_it_was_given(make, move, passed):
    net = S.LinearRegressionOutput(S.FullyConnected(S.var("data"), num_hidden=1, no_bias=True, name="fc"), name="out")
    trained = session(net, (4, 1), optimizer=passed(make()), params={"fc_weight": np.zeros((1, 1))})
    trained.step((np.ones((4, 1)), np.full((4, 1), 0.5)))
    assert trained.params["fc_weight"].asscalar() == move


@pytest.mark.parametrize("options", [{}, {"rescale_grad": 1.0}])
@pytest.mark.parametrize(("answer", "move"), [(None, 0.5), (1, 2), (0.5, 1)])
def test_a_pickle_is_mxnets_own_so_its_rescale_grad_of_one_is_asked_about(options, answer, move):
    made = mx.optimizer.SGD(learning_rate=1, **options)
    loaded = pickle.loads(pickle.dumps(made))
    assert b"omitted" not in pickle.dumps(made) and vars(loaded) == vars(made)
    net = S.LinearRegressionOutput(S.FullyConnected(S.var("data"), num_hidden=1, no_bias=True, name="fc"), name="out")
    with pytest.raises(mt.InputError, match="comes from a pickle"):
        session(net, (4, 1), optimizer=loaded)
    loaded.rescale_grad = answer
    trained = session(net, (4, 1), optimizer=loaded, params={"fc_weight": np.zeros((1, 1))})
    trained.step((np.ones((4, 1)), np.full((4, 1), 0.5)))
    assert trained.params["fc_weight"].asscalar() == move


def test_a_subclasss_default_rescale_grad_is_not_given_and_a_later_one_is():
    updater = mt.Updater(WithOwnDefault())
    assert updater.rescale_grad is None
    updater.optimizer.rescale_grad = 1.0
    assert updater.rescale_grad == 1


def test_a_session_refuses_a_rescale_grad_that_comes_too_late():
    trained = session(optimizer=mx.optimizer.SGD())
    trained.updater.optimizer.rescale_grad = 0.25
    with pytest.raises(mt.InputError, match="set after the Session was made"):
        train(trained, batches(1))


def module(name, contexts=1):
    made = mx.mod.Module(mlp(), context=[mx.cpu(index) for index in range(contexts)])
    made.bind([("data", (4, 5))], [("softmax_label", (4,))])
    made.set_params(session().params, {})
    made.init_optimizer(optimizer=name, optimizer_params=settings(name))
    return made


def train_module(made, data):
    for x, y in data:
        made.forward_backward(mx.io.DataBatch([mx.nd.array(x)], [mx.nd.array(y)]))
        made.update()
    return made


@pytest.mark.parametrize(
    ("name", "own", "options"),
    [
        ("adam", lambda lr: mt.Adam(lr, wd=0.05), {}),
        ("adam", None, {"contexts": 2}),
        ("sgd", lambda lr: mt.SGD(lr, 0.9, 0.05), {"contexts": 2, "on_kvstore": 0}),
        ("nag", lambda lr: mt.SGD(lr, 0.9, 0.05, nesterov=True), {}),
        ("rmsprop", lambda lr: mt.RMSProp(lr, wd=0.05, centered=True), {}),
        *[(name, None, {}) for name in ("nadam", "lars", "lbsgd")],
    ],
)
def test_a_run_moves_over_from_module_halfway(name, own, options, monkeypatch):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", str(options.get("on_kvstore", 1)))
    source = train_module(module(name, options.get("contexts", 1)), batches(4))
    optimizer = own(settings(name)["lr_scheduler"]) if own else mx.optimizer.create(name, **settings(name))
    trained = session(optimizer=optimizer, params=source)
    trained.take_over(source)
    assert trained.updates == 4
    assert_close(train(trained, batches(8)[4:]), train_module(source, batches(8)[4:]).get_params()[0])


@pytest.mark.parametrize("bare", [False, True])
def test_modules_states_file_needs_the_count(tmp_path, bare):
    source, file = train_module(module("adam"), batches(4)), tmp_path / "run.states"
    source.save_optimizer_states(file)
    if bare:
        loaded = mx.optimizer.get_updater(mx.optimizer.Adam())
        loaded.set_states(file.read_bytes())
    else:
        loaded = module("adam")
        loaded.load_optimizer_states(file)
    trained = session(optimizer=mx.optimizer.Adam(**settings("adam")), params=source)
    trained.take_over(loaded, updates=4)
    assert_close(train(trained, batches(3)), train_module(source, batches(3)).get_params()[0])


def test_a_run_moves_over_from_a_trainers_file_to_another_instance_of_the_block(tmp_path):
    net, other, file = block(None), block(None), str(tmp_path / "run.states")
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", settings("adam"))
    train_with(trainer, net, batches(4))
    trainer.save_states(file)
    loaded = mx.gluon.Trainer(net.collect_params(), "adam")
    loaded.load_states(file)
    trained = block_session(other, mt.Adam(settings("adam")["lr_scheduler"], wd=0.05))
    trained.set_params(net)
    trained.take_over(loaded)
    expected = train_with(trainer, net, batches(3)).values()
    assert_close(train(trained, batches(3)), dict(zip(other.collect_params(), expected)))


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_masters_move_over(name):
    def make():
        return mx.optimizer.create(name, multi_precision=True, **SETTINGS.get(name, {}))

    theirs, grads, stock = arrays(0, "float16"), arrays(1, "float16"), mx.optimizer.get_updater(make())
    stock([0, 1, 2], list(grads.values()), list(theirs.values()))
    ours, updater = mt.copy_params(theirs, "cpu"), mt.Updater(make())
    updater.take_over(stock, ours)
    for _ in range(5):
        stock([0, 1, 2], list(grads.values()), list(theirs.values()))
        updater.update(ours, grads)
    assert_close(ours, theirs, 0)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: "run.states", {}, "load it with MXNet first"),
        (lambda: mx.mod.Module(mlp()), {}, "init_optimizer"),
        (lambda: module("sgd"), {}, "no state yet"),
        (lambda: train_module(module("adam"), batches(1)), {}, "mx.optimizer.Adam, which SGD can't"),
        (lambda: train_module(module("sgd"), batches(1)), {"optimizer": mt.SGD()}, "such as its momentum"),
        (lambda: train_module(module("sgd"), batches(1)), {"net": mlp(hidden=2)}, r"fc._\w+ has the shapes"),
        (lambda: train_module(module("sgd"), batches(1)), {"net": symbol()}, "this net lacks: fc"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(source, options, message):
    trained = session(**{"optimizer": mt.SGD(0.1, 0.9), **options})
    with pytest.raises(mt.InputError, match=message):
        trained.take_over(source())
    assert (trained.updates, trained.updater.state()[0]) == (0, {})
