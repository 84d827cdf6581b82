"""A block that is not hybridized, and any loss, means what its Python says at each call."""

import itertools
import logging
import time
import types

import mxnet as mx
import numpy as np
import pytest
from contract import CROSS_ENTROPY, arrays, dense, stack, trainer_steps, twin_of
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet import gluon
from mxnet.gluon import nn
from nets import assert_close, batch, batches

import mxtrain as mt
from mxtrain.session import guard

ONE = np.ones((1, 1))
GLOBAL = 1.0
CONFIG = types.ModuleType("config")


def unit():
    return nn.Dense(1, use_bias=False, in_units=1, weight_initializer="ones")


def session(net, shape=(1, 1), **options):
    return mt.Session(net, {"data": shape}, **{"loss": lambda out, _: out, "optimizer": mt.SGD(0.1), **options})


def predicted(model, x=ONE):
    return model.predict(x)[0].item()


class Divided(nn.HybridBlock):
    """Divides by what `read(self)` gives."""

    shared = 1

    def __init__(self, read=lambda self: self.temperature):
        super().__init__()
        self.layer, self.read, self.temperature = unit(), read, 1
        self.table, self.array, self.options = {"t": [1]}, np.ones(2), Options()

    @property
    def doubled(self):
        return 2 * self.temperature

    def hybrid_forward(self, F, x):
        return self.layer(x) / self.read(self)


class Options:
    __slots__ = ("heat",)

    def __init__(self):
        self.heat = 1


def with_closure():
    value = 1

    def change(*_):
        nonlocal value
        value = 10

    return lambda _: value, change


CHANGES = {
    "attribute": (lambda self: self.temperature, lambda net, _: setattr(net, "temperature", 10)),
    "property": (lambda self: self.doubled / 2, lambda net, _: setattr(net, "temperature", 10)),
    "by name": (lambda self: getattr(self, "temp" + "erature".lower()), lambda net, _: setattr(net, "temperature", 10)),
    "new attribute": (lambda self: self.shared, lambda net, _: setattr(net, "shared", 10)),
    "class": (lambda self: self.shared, lambda _, patch: patch.setattr(Divided, "shared", 10)),
    "nested item": (lambda self: self.table["t"][-1], lambda net, _: net.table["t"].append(10)),
    "NumPy array": (lambda self: float(self.array[1]), lambda net, _: net.array.fill(10)),
    "slot": (lambda self: self.options.heat, lambda net, _: setattr(net.options, "heat", 10)),
    "closure": with_closure(),
    "global": (lambda _: GLOBAL, lambda _, patch: patch.setitem(globals(), "GLOBAL", 10)),
    "module": (lambda _: getattr(CONFIG, "heat", 1), lambda _, patch: patch.setattr(CONFIG, "heat", 10, False)),
    "function": (lambda _: 1, lambda net, _: setattr(net, "read", lambda _: 10)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_python_value_takes_effect_and_the_block_stays_traced(kind, monkeypatch):
    read, change = CHANGES[kind]
    net = Divided(read)
    model = session(net)
    assert predicted(model) == 1
    change(net, monkeypatch)
    assert predicted(model) == pytest.approx(0.1)
    assert model.step((ONE, [0])).loss == pytest.approx(0.1)
    assert net.layer.weight.data().asscalar() == pytest.approx(0.99)
    assert model.traced


def test_a_stock_layers_rate_and_a_weight_in_the_loss_are_followed():
    net, weights = stack(unit(), nn.Dropout(0.999999)), {"main": 1}
    model = session(net, loss=lambda out, _: out * weights["main"], optimizer=mt.SGD(0))
    assert model.step((ONE, [0])).loss == 0
    net[1]._rate, weights["main"] = 0, 3
    assert model.step((ONE, [0])).loss == 3


def test_what_the_code_does_not_read_causes_no_new_trace(monkeypatch):
    net = Divided()
    model = session(net)
    monkeypatch.setattr(guard, "trace_block", None)
    for step in range(3):
        net.history, net.temperature = [step], int("1")
        model.step((ONE, [0]))
    assert model.traced


def test_a_value_that_changes_at_every_step_ends_under_autograd_and_still_exports(tmp_path, caplog):
    net = Divided()
    model = session(net)
    for net.temperature in range(1, 13):
        assert predicted(model) == pytest.approx(1 / net.temperature)
    assert not model.traced and "temperature changes too often" in caplog.text
    mt.export(model, tmp_path / "net")
    loaded = mt.load_model(tmp_path / "net")
    assert predicted(mt.Session(loaded.net, {"data": (1, 1)}, params=loaded.params)) == pytest.approx(1 / 12)


@pytest.mark.parametrize("trace", [None, False])
def test_a_hybridized_block_keeps_the_values_of_its_first_call_until_it_is_hybridized_again(trace):
    inner, outer = Divided(), Divided()
    inner.hybridize()
    model = session(stack(inner, outer), trace=trace)
    assert predicted(model) == 1
    inner.temperature = outer.temperature = 10
    assert predicted(model) == pytest.approx(0.1)
    assert model.step((ONE, [0]), update=False).loss == pytest.approx(0.1) and inner.temperature == 10
    inner.hybridize()
    assert predicted(model) == pytest.approx(0.01)


@pytest.mark.parametrize("trace", [None, False])
def test_a_swapped_or_added_child_is_trained_and_saved(trace, tmp_path):
    net = Divided()
    model = session(net, trace=trace, optimizer=mt.SGD(0.1, 0.9))
    model.step((ONE, [0]))
    net.layer = nn.Dense(1, bias_initializer="ones", weight_initializer="zeros")
    assert list(model.params) == [net.layer.weight.name, net.layer.bias.name]
    assert model.step((ONE, [0])).loss == 1
    assert predicted(model) == pytest.approx(0.8)
    with mt.Checkpoints(tmp_path, every=1) as checkpoints:
        checkpoints.save(model)
        model.step((ONE, [0]))
        checkpoints.restore(model)
    assert predicted(model) == pytest.approx(0.8)


class Reverse(mx.autograd.Function):
    def forward(self, x):
        return x * 1

    def backward(self, above):
        return -above


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_functions_own_backward_counts_unless_the_block_is_hybridized(hybridized):
    net = stack(unit(), nn.HybridLambda(lambda F, h: Reverse()(h)))
    net.hybridize(hybridized)
    model = session(net)
    model.step((ONE, [0]))
    assert net[0].weight.grad().asscalar() == (1 if hybridized else -1)


def test_gradients_are_compared_too():
    def scaled(F, h):  # The same values and the same instructions either way
        factor = float(F is mx.nd) + 1
        return h * factor - F.BlockGrad(h) * (factor - 1)

    net = stack(unit(), nn.HybridLambda(scaled))
    with pytest.raises(mt.InputError, match="other gradients"):
        session(net, trace=True)
    session(net).step((ONE, [0]))
    assert net[0].weight.grad().asscalar() == 2


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize("early", [True, False])
def test_a_hook_sees_each_batch_once_and_tracing_resumes_without_it(early, register):
    net, seen = stack(unit(), unit()), []
    model = None if early else session(net)
    handle = getattr(net[1], register)(lambda _, inputs, *__: seen.append(inputs[0].asscalar()))
    model = model or session(net)
    model.step((2 * ONE, [0]), update=False)
    model.evaluate([(3 * ONE, [0])], mt.Loss())
    model.predict(4 * ONE)
    assert seen == [2, 3, 4] and not model.traced
    handle.detach()
    assert predicted(model) == 1 and model.traced


def test_with_trace_demanded_a_hook_is_refused_until_it_is_gone():
    net = stack(unit())
    model = session(net, trace=True)
    handle = net[0].register_forward_hook(lambda *_: None)
    with pytest.raises(mt.InputError, match="has a hook"):
        model.step((ONE, [0]))
    assert len(model.params) == 1
    handle.detach()
    assert model.step((ONE, [0])).loss == 1


class Shifted(nn.HybridBlock):
    def __init__(self, shape):
        super().__init__()
        self.ready, self.shift = False, self.params.get("shift", shape=shape, init="zeros", allow_deferred_init=True)

    def hybrid_forward(self, F, x, shift):
        if F is mx.nd and not self.ready:
            with mx.autograd.pause():
                self.shift.set_data(-x.mean(axis=0, keepdims=True))
            self.ready = True
        return F.broadcast_add(x, shift)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}], ids=str)
def test_a_block_may_initialize_itself_from_its_first_batch(options):
    net = stack(Shifted((1, 1)), nn.Dense(1))
    session(net, (2, 1), optimizer=mt.SGD(0), **options).step(([[9], [11]], [0, 0]))
    assert net[0].shift.data().asscalar() == -10


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda F, h: F.clip(h, -99, 99) if F is mx.nd else h, r"another branch than.*line \d+"),
        (lambda F, h: h / (h.shape[0] - h.shape[0]) + {}[0] if isinstance(h, mx.nd.NDArray) else h, "a trial raised"),
        (lambda F, h: h * min(time.time(), 1), r"calls time\(\) \(test_guards.py, line"),
        (lambda F, h: (print(end=""), h)[1], r"calls print\(\)"),
        (lambda F, h, steps=itertools.count(1): h * next(steps), "steps|__defaults__"),  # noqa: B008
        (lambda F, h, rng=np.random.default_rng(0): h * rng.uniform(), "random numbers in Python"),  # noqa: B008
        (lambda F, h, seen=[]: (seen.append(h), h)[1], "leaves a tensor"),
    ],
)
def test_what_a_graph_would_miss_is_found(function, reason):
    with pytest.raises(mt.InputError, match=reason):
        session(stack(unit(), nn.HybridLambda(function)), trace=True)


def test_a_comparison_that_raises_has_not_passed():
    def picky(F, h):
        assert F is mx.sym or h.max().asscalar() > 50
        return h

    model = session(stack(unit(), nn.HybridLambda(picky)))
    assert not model.traced and predicted(model, 60 * ONE) == 60


def test_a_loss_that_takes_only_symbols_means_its_graph():
    assert session(unit(), loss=lambda out, _: mx.sym.square(out)).step((3 * ONE, [0])).loss == 9


def test_an_initializer_that_holds_an_array_does_not_keep_a_block_from_being_traced():
    assert session(nn.Dense(1, weight_initializer=mx.init.Constant(mx.nd.ones((1, 1))))).traced


def test_trials_take_nothing_from_an_iterator():
    net = Divided(lambda self: next(self.schedule))
    net.schedule, net.layer = (value for value in (1, 2, 4)), nn.Dense(1, use_bias=False, weight_initializer="ones")
    model = session(net, accumulate=9)
    assert [model.step((ONE, [0])).loss for _ in range(3)] == [1, 0.5, 0.25]


def test_a_loss_that_only_picks_its_namespace_is_traced():
    def loss(out, _):
        F = mx.sym
        if isinstance(out, mx.nd.NDArray):
            F = mx.nd
        return F.square(out) + (mx.sym.abs(out) if F is mx.sym else mx.nd.abs(out))

    assert session(unit(), loss=loss, trace=True).step((2 * ONE, [0])).loss == 6


def test_a_loss_whose_labels_have_unknown_shapes_is_compared_on_the_first_batch():
    def loss(out, y):
        total = y.reshape((0, 7, 2)).sum(axis=(1, 2)).reshape((-1, 1))
        return (out - out[0]) * total

    model = session(nn.Dense(1, use_bias=False, weight_initializer="ones"), (2, 1), loss=loss)
    assert model.step(([[1], [3]], np.ones((2, 14)))).loss == 14
    assert not model.traced


@pytest.mark.parametrize("trace", [True, False])
def test_a_head_inside_a_gluon_loss_gives_its_gradient_but_not_its_value(trace):
    def loss(scores, label):
        F = mx.sym if isinstance(scores, mx.sym.Symbol) else mx.nd
        return -F.log(F.pick(F.SoftmaxOutput(scores, label), label))

    net = nn.Dense(2, weight_initializer="zeros")
    assert session(net, (2, 1), loss=loss, trace=trace).step((np.ones((2, 1)), [0, 0])).loss == pytest.approx(np.log(2))
    np.testing.assert_allclose(net.bias.data().asnumpy(), [0.05, -0.05])


@pytest.mark.parametrize("trace", [True, False])
def test_a_head_that_the_gluon_loss_does_not_use_gives_no_gradient(trace):
    net = stack(unit(), nn.HybridLambda(lambda F, h: (h, F.LinearRegressionOutput(h, h * 9))))
    assert session(net, loss=lambda out, head, _: out, trace=trace).step((ONE, [0])).loss == 1
    assert net[0].weight.grad().asscalar() == 1


def test_a_block_that_was_cast_after_a_call_exports_in_its_new_dtype(tmp_path):
    net, x = stack(nn.Dense(3), nn.BatchNorm()), batch()[0]
    net.initialize()
    expected = net(mx.nd.array(x)).asnumpy()
    net.cast("float64")
    mt.export(mt.Session(net, {"data": (4, 5)}), tmp_path / "net")
    loaded = mt.load_model(tmp_path / "net")
    [out] = mt.Session(loaded.net, {"data": (4, 5)}, params=loaded.params).predict(x)
    assert out.dtype == np.float64
    np.testing.assert_allclose(out, expected, atol=1e-6)


def reads_a_value(out, _):
    return out * out.sum().asscalar()


def test_the_reason_names_the_loss_and_its_line(caplog):
    line = reads_a_value.__code__.co_firstlineno + 1
    model = session(dense(), (4, 5), loss=reads_a_value)
    with pytest.raises(mt.InputError) as caught:
        model.symbol  # noqa: B018
    for message in (caplog.text, str(caught.value)):
        assert "The loss reads_a_value can't be traced" in message and f"test_guards.py, line {line}" in message


def test_the_reason_names_the_block_that_writes_in_training(caplog):
    class Writing(nn.Dense):
        def hybrid_forward(self, F, x, weight, bias):
            if mx.autograd.is_training():
                with mx.autograd.pause():
                    self.bias.set_data(self.bias.data() + 1)
            return super().hybrid_forward(F, x, weight, bias)

    net = Writing(1, in_units=1)
    net.initialize()
    session(net, loss=gluon.loss.L2Loss())
    assert "Writing can't be traced" in caplog.text and "L2Loss" not in caplog.text
    assert net.bias.data().asscalar() == 0


def test_the_reason_for_a_pause_says_that_hybridize_is_enough(caplog):
    def paused(F, h):
        with mx.autograd.pause():
            return F.abs(h)

    net = stack(unit(), nn.HybridLambda(lambda F, h: h * paused(F, h)))
    with caplog.at_level(logging.WARNING):
        session(net)
    assert "hybridize() is enough" in caplog.text and "hybrid_forward" not in caplog.text
    net[1].hybridize()
    assert session(net).traced


class Stateful(nn.HybridBlock):
    """A layer of one of several kinds, each of which depends on Python in its own way."""

    def __init__(self, kind, shared):
        super().__init__()
        self.kind, self.shared, self.scale, self.calls = kind, shared, 1.0, 0
        self.layer = nn.Dense(3, in_units=3, activation="tanh")

    def hybrid_forward(self, F, x):
        h = self.layer(x) * self.scale
        if self.kind == "shared":
            return h + self.shared["shift"]
        if self.kind == "branch":
            return h + x if self.scale > 1 else h
        if self.kind == "counter":
            self.calls += 1
            return h / self.calls
        if self.kind == "arrays only":
            return h * 2 if F is mx.nd and self.scale > 1 else h
        return Reverse()(h) if self.kind == "reverse" and self.scale < 1 else h


KINDS = st.sampled_from(["plain", "shared", "branch", "counter", "arrays only", "reverse"])
EVENTS = st.sampled_from(["none", "raise", "lower", "shift", "weight", "hook", "swap"])


@settings(max_examples=10)
@given(st.lists(st.tuples(KINDS, st.booleans()), min_size=1, max_size=3), st.lists(EVENTS, min_size=2, max_size=4))
def test_random_blocks_with_python_state_train_as_in_a_gluon_loop(layers, events):
    def make():
        shared = {"shift": 0.0, "weight": 1.0, "seen": []}
        net, entropy = stack(*(Stateful(kind, shared) for kind, _ in layers)), CROSS_ENTROPY()
        for layer, (kind, hybridized) in zip(net, layers):
            layer.hybridize(hybridized and kind != "counter")
        return net, shared, lambda out, y: entropy(out, y) * shared["weight"]

    def change(net, shared, event, step):
        layer, seen = net[step % len(layers)], shared["seen"]
        if event in ("raise", "lower"):
            layer.scale *= 1.5 if event == "raise" else 0.5
        elif event in shared:
            shared[event] += 0.5
        elif event == "hook":
            layer.register_forward_hook(lambda _, __, out: seen.append(out.sum().asscalar()))
        elif event == "swap":
            layer.layer = nn.Dense(3, in_units=3, weight_initializer=mx.init.Constant(mx.nd.eye(3)))
            layer.layer.initialize()

    (net, shared, loss), (twin, twins, twin_loss) = make(), make()
    model = session(net, (4, 3), loss=loss)
    twin.initialize()
    mt.copy_params(net, twin)
    for step, (event, item) in enumerate(zip(["none", *events], batches(9, shape=(3,)))):
        change(net, shared, event, step)
        change(twin, twins, event, step)
        [expected] = trainer_steps(twin, [item], "sgd", twin_loss, learning_rate=0.1)
        assert model.step(item).loss == pytest.approx(expected, rel=1e-4)
    assert_close(arrays(net), arrays(twin))
    assert shared["seen"] == pytest.approx(twins["seen"], abs=1e-5)


def test_a_block_of_its_own_code_agrees_with_trainer_after_a_new_trace():
    def make():
        return stack(nn.Dense(3), nn.BatchNorm(), Stateful("branch", {}))

    net, data = make(), batches(6)
    model = session(net, (4, 5), loss=CROSS_ENTROPY(), optimizer=mt.SGD(0.1, 0.9))
    twin = twin_of(net, make, data[0][0])

    def annealed(block):
        for step, item in enumerate(data):
            block[2].scale = 1 + step // 3
            yield item

    expected = trainer_steps(twin, annealed(twin), "sgd", learning_rate=0.1, momentum=0.9)
    assert [model.step(item).loss for item in annealed(net)] == pytest.approx(expected, rel=1e-4)
    assert_close(arrays(net), arrays(twin), 1e-4)
