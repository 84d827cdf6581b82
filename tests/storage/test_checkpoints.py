import decimal
import random
import shutil
import signal
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
import released
import resumable
from nets import S, assert_close, batch, batches, mlp, session, values

import mxtrain as mt

FIXTURE = Path(__file__).with_name("checkpoint-v1")
RELEASED = Path(__file__).with_name("released")


class Crash(Exception):
    pass


def crash_at(updates):
    def callback(event):
        if event.kind == "step" and event.updates == updates:
            raise Crash

    return [callback]


def scores(history):
    return np.array([list(epoch.scores.values()) for epoch in history])


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.fixture(scope="module")
def unbroken():
    trained, history = resumable.run()
    return values(trained) | {"history": scores(history)}


def test_killed_runs_end_with_the_same_bits(unbroken, python, tmp_path):
    def child(*plan):
        return python(resumable.__file__, "saved", "end.npz", *plan)

    assert child("SIGKILL", "step", 5).returncode == -signal.SIGKILL
    assert child("SIGKILL", "write", 3).returncode == -signal.SIGKILL
    assert list((tmp_path / "saved").glob(".*.partial"))
    assert child("SIGTERM", "step", 11).returncode == -signal.SIGTERM
    assert names(tmp_path / "saved")[-1] == "model-000000011"
    interrupted = child("SIGINT", "step", 15)
    assert (interrupted.returncode, interrupted.stderr.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    last = child()
    assert "model-000000015 after 2 epochs and 1 batches" in last.stderr
    with np.load(tmp_path / "end.npz") as end:
        assert_close(end, unbroken, 0)
    assert names(tmp_path / "saved") == ["model-000000020", "model-000000021"]


@pytest.mark.parametrize("updates", [1, 3, 8, 15, 21])
def test_a_crash_anywhere_resumes_exactly(updates, unbroken, tmp_path):
    with pytest.raises(Crash):
        resumable.run(tmp_path, crash_at(updates))
    trained, history = resumable.run(tmp_path)
    assert_close(values(trained) | {"history": scores(history)}, unbroken, 0)


def shuffling_loader():
    return mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(*batch(26)), 4, shuffle=True)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"data": mx.io.NDArrayIter(*batch(26), 4)},
        lambda: {"data": shuffling_loader()},
        lambda: {"accumulate": 2},
        lambda: {"context": ["cpu:0", "cpu:1"]},
        lambda: {"optimizer": mx.optimizer.Nadam(0.01)},
        lambda: {"optimizer": mx.optimizer.SGLD(learning_rate=0.01)},
    ],
    ids=["NDArrayIter", "DataLoader", "accumulate", "two devices", "Nadam", "SGLD"],
)
def test_other_kinds_of_run_resume_exactly(options, tmp_path):
    with pytest.raises(Crash):
        resumable.run(tmp_path, crash_at(11), **options())
    assert_close(resumable.run(tmp_path, **options())[0], resumable.run(**options())[0], 0)


def test_a_finished_run_does_no_more_unless_asked(unbroken, tmp_path):
    resumable.run(tmp_path)
    trained, history = resumable.run(tmp_path, crash_at(22))
    assert_close(values(trained) | {"history": scores(history)}, unbroken, 0)
    assert resumable.run(tmp_path, epochs=4)[0].updates == 28


def test_a_signal_reaches_the_earlier_handler_after_the_save(tmp_path):
    seen = []

    def handler(*_):
        seen.append(names(tmp_path)[-1])

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        resumable.run(tmp_path, resumable.signal_at(signal.SIGTERM, "step", 3))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == ["model-000000003"]


def scheduled():
    return mx.lr_scheduler.FactorScheduler(4, 0.1, base_lr=0.5)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: mt.Adam(0.01),
        lambda: mt.SGD(scheduled(), 0.9),
        lambda: mx.optimizer.Adam(0.01),
        lambda: mx.optimizer.SGD(0.9, lr_scheduler=scheduled()),
    ],
    ids=["Adam", "scheduled", "stock Adam", "stock scheduled"],
)
def test_a_loop_of_your_own_resumes_on_another_context(optimizer, tmp_path):
    first, second = session(optimizer=optimizer()), session(optimizer=optimizer(), context="cpu:1", seed=7)
    assert mt.Checkpoints(tmp_path, every=5).restore(first) is None
    for item in batches(10):
        first.step(item)
    path = mt.Checkpoints(tmp_path, every=5).save(first, {"position": 10, "seen": np.arange(3)})
    extra = mt.Checkpoints(tmp_path, every=5).restore(second)
    assert (path.name, extra["position"], extra["seen"].tolist()) == ("model-000000010", 10, [0, 1, 2])
    for item in batches(5):
        first.step(item)
        second.step(item)
        assert_close(second, first, 0)
    assert second.updates == 15
    for filename in ("params.npz", "optimizer.npz"):
        with np.load(path / filename, allow_pickle=False) as arrays:
            assert any(key.startswith("fc1_weight") and arrays[key].shape == (8, 5) for key in arrays)


def test_a_gluon_net_made_anew_takes_its_checkpoint(tmp_path):
    def make():
        net = mx.gluon.nn.HybridSequential()
        net.add(mx.gluon.nn.Dense(4), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dense(3))
        return session(net, loss=mx.gluon.loss.SoftmaxCELoss(), optimizer=mt.Adam(0.01), frozen="0.bias")

    first, second = make(), make()
    first.step(batch())
    mt.Checkpoints(tmp_path, every=1).save(first)
    mt.Checkpoints(tmp_path, every=1).restore(second)
    assert [first.step(item).loss for item in batches(3)] == [second.step(item).loss for item in batches(3)]


def test_a_flipped_bit_falls_back_to_the_checkpoint_before(unbroken, tmp_path, caplog):
    def flip(name):
        path = tmp_path / name / "params.npz"
        content = bytearray(path.read_bytes())
        content[200] ^= 0x40
        path.write_bytes(content)

    with pytest.raises(Crash):
        resumable.run(tmp_path, crash_at(11))
    flip("model-000000010")
    trained, history = resumable.run(tmp_path)
    assert "model-000000010" in caplog.text
    assert_close(values(trained) | {"history": scores(history)}, unbroken, 0)
    for name in names(tmp_path):
        flip(name)
    with pytest.raises(mt.FormatError, match="Every checkpoint .* is damaged"):
        resumable.run(tmp_path)


def with_relu():
    return S.load_json(mlp().tojson().replace("tanh", "relu"))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: session(mlp(hidden=9), optimizer=mt.SGD(0.1, 0.9)),
            r"another model.*fc1_weight is \(8, 5\) but the net has \(9, 5\)",
        ),
        (lambda: session(with_relu(), optimizer=mt.SGD(0.1, 0.9)), "another model: at layer 'act' it has .*tanh.*relu"),
        (lambda: session(optimizer=mt.Adam()), "optimizer SGD, but this one is Adam"),
        (lambda: session(optimizer=mt.SGD(0.1)), "differ in: fc1_bias/state/momentum"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_with_the_difference(other, message, tmp_path):
    saved, target = session(optimizer=mt.SGD(0.1, 0.9)), other()
    saved.step(batch())
    mt.Checkpoints(tmp_path, every=1).save(saved)
    before = values(target)
    with pytest.raises(mt.FormatError, match=message):
        mt.Checkpoints(tmp_path, every=1).restore(target)
    assert_close(target, before, 0)
    assert target.updates == 0


def test_other_data_is_refused_in_the_middle_of_an_epoch(tmp_path):
    with pytest.raises(Crash):
        resumable.run(tmp_path, crash_at(3))
    with pytest.raises(mt.FormatError, match="batch 2 of other data"):
        resumable.run(tmp_path, data=mt.Dataset.from_arrays(*batch(26)).batch(5))


def test_starting_over_beside_a_longer_run_is_refused(tmp_path):
    resumable.run(tmp_path)
    with pytest.raises(mt.InputError, match=r"model-000000021 is of another run.*restore\(\)"):
        mt.Checkpoints(tmp_path, every=1).save(session())


def test_a_live_run_keeps_out_its_own_name_only(tmp_path):
    def intrude(event):
        if event.kind == "epoch":
            mt.Checkpoints(tmp_path, every=1, name="critic").save(session())
            with pytest.raises(mt.InputError, match="Another run"):
                resumable.run(tmp_path)

    resumable.run(tmp_path, [intrude], epochs=1)
    assert names(tmp_path) == ["critic-000000000", "model-000000006", "model-000000007"]


def test_the_best_checkpoint_outlives_pruning_and_resuming(tmp_path):
    x, y = batch(8)
    for epochs in (2, 4):  # Validation has other labels, so its loss only rises.
        checkpoints = mt.Checkpoints(tmp_path, every=100, keep=1, best="loss")
        history = mt.fit(
            session(),
            [(x, y * 0)] * 3,
            epochs=epochs,
            validation=[(x, y * 0 + 1)],
            checkpoints=checkpoints,
            progress=False,
        )
    assert names(tmp_path) == ["model-000000003", "model-000000012"]
    best = session(params=mt.load_params(checkpoints.best_path))
    assert best.evaluate([(x, y * 0 + 1)], mt.Loss())["loss"] == min(history["validation loss"])


def test_a_stock_metrics_totals_survive(tmp_path):
    def run(folder, callbacks=()):
        checkpoints = folder and mt.Checkpoints(folder, every=2)
        metrics = [mx.metric.F1(average="micro"), mx.metric.PCC(), mx.metric.CrossEntropy()]
        return mt.fit(
            session(mlp(2)),
            batches(5, classes=2),
            epochs=1,
            metrics=metrics,
            checkpoints=checkpoints,
            callbacks=callbacks,
            progress=False,
        )

    with pytest.raises(Crash):
        run(tmp_path, crash_at(3))
    assert run(tmp_path)[0].scores == run(None)[0].scores


def fit(trained, folder, epochs, data=None, **options):
    options.setdefault("checkpoints", mt.Checkpoints(folder, every=2, keep=2))
    return mt.fit(trained, batches(4) if data is None else data, epochs=epochs, progress=False, **options)


def test_a_run_that_a_callback_stopped_goes_on_in_mid_epoch(unbroken, tmp_path):
    resumable.run(tmp_path, [lambda event: event.updates == 9])
    trained, history = resumable.run(tmp_path)
    assert_close(values(trained) | {"history": scores(history)}, unbroken, 0)


def test_a_run_that_stopped_early_stays_stopped_on_its_best_weights(tmp_path):
    first, again, best = session(), session(), session()
    for trained in (first, again):
        assert len(fit(trained, tmp_path, 9, callbacks=[mt.EarlyStopping(patience=2, min_delta=9)])) == 3
    fit(best, tmp_path / "other", 1)
    assert_close(first, best, 0)
    assert_close(again, best, 0)


def test_stages_of_fine_tuning_share_a_folder(tmp_path):
    def stages(folder, callbacks=()):
        trained = session(frozen="fc1")
        fit(trained, folder, 1)
        trained.frozen, trained.learning_rate = (), 0.5
        fit(trained, folder, 3, callbacks=callbacks)
        return trained

    expected = session(frozen="fc1")
    fit(expected, tmp_path, 1, checkpoints=None)
    expected.frozen, expected.learning_rate = (), 0.5
    fit(expected, tmp_path, 2, checkpoints=None)
    assert_close(stages(tmp_path / "whole"), expected, 0)
    with pytest.raises(Crash):
        stages(tmp_path / "broken", crash_at(7))
    assert_close(stages(tmp_path / "broken"), expected, 0)
    other = session(frozen="fc2_bias")
    fit(other, tmp_path / "whole", 3)
    assert other.frozen == ["fc2_bias"]


def test_the_last_finite_checkpoint_outlives_pruning(tmp_path):
    x, y = batch()
    fit(session(), tmp_path, 1, [(x, y)] * 3 + [(x * np.nan, y)] * 7)
    assert names(tmp_path) == ["model-000000002", "model-000000008", "model-000000010"]


def test_a_signal_while_the_data_hangs_still_saves(tmp_path, monkeypatch):
    def stuck():
        yield from batches(3)
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)

    monkeypatch.setattr("mxtrain.training.signals.PATIENCE", 0.05)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fit(session(), tmp_path, 1, stuck())
    signal.signal(signal.SIGINT, earlier)
    assert names(tmp_path)[-1] == "model-000000003"


FORKING = """
import os, signal
import mxtrain as mt
from nets import batch, session

def forking():
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    yield batch()

print(len(mt.fit(session(), forking(), epochs=1, progress=False, checkpoints=mt.Checkpoints("saved", every=2))))
"""


def test_a_forked_child_does_not_hold_back_signals(python):
    done = python("-c", FORKING, PYTHONPATH=str(Path(resumable.__file__).parent))
    assert (done.returncode, done.stdout.split()) == (0, [str(-signal.SIGTERM), "1"])


def test_a_version_1_checkpoint_opens_whole(tmp_path):
    """Every release must pass this. Never regenerate the fixture: add another for a new version."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    trained, history = resumable.run(tmp_path)
    assert trained.updates == 21
    with np.load(FIXTURE / "end.npz") as end:
        # Adam turns another processor's rounding into whole steps for the bias that BatchNorm cancels.
        stable = [name for name in trained.params if name not in ("fc1_bias", "bn_moving_mean")]
        assert_close({name: trained.params[name] for name in stable}, {name: end[name] for name in stable}, 0.02)
        np.testing.assert_array_equal(scores(history)[0], end["history"][0])
        np.testing.assert_allclose(scores(history)[1:, :2], end["history"][1:, :2], atol=1e-3)


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASED.iterdir()))
def test_each_releases_checkpoints_resume_whole(release, tmp_path, caplog):
    """Never regenerate a fixture. For a new format, add one with tests/support/released.py."""
    shutil.copytree(RELEASED / release, tmp_path, dirs_exist_ok=True)
    with caplog.at_level("INFO"), np.load(tmp_path / "end.npz") as end:
        resumed = released.fit(tmp_path) | (released.own_loop(tmp_path) if "pair_weight" in end else {})
        assert_close(resumed, end)
        assert [record.levelname for record in caplog.records if "Resuming" in record.message] == ["INFO"] * (
            len(end) - 2
        )
    assert "WARNING" not in caplog.text


class Averaging(mx.optimizer.SGD):
    """Keeps state in itself: arrays by parameter, a list, a generator and a word."""

    def __init__(self, factors=(1.0, 0.5)):
        super().__init__(learning_rate=0.1)
        self.averages, self.norms, self.rng, self.phase = {}, [], np.random.default_rng(0), "first"
        self.factors = list(factors)

    def update(self, index, weight, grad, state):
        self.averages[index] = 0.5 * self.averages.get(index, 0) + grad.tile((1,))
        self.norms.append(grad.norm().asscalar())
        factor = self.rng.random() * self.factors[self.phase == "later"] / np.mean(self.norms)
        self.phase = "later"
        super().update(index, weight, self.averages[index] * float(factor), state)

    def update_multi_precision(self, index, weight, grad, state):
        for row in zip(index, weight, grad, state):
            self.update(*row)


def test_an_optimizers_own_attributes_come_back_and_its_settings_are_the_codes(tmp_path):
    def run(optimizer, folder=None, callbacks=()):
        def lower(event):
            if event.updates == 2:
                optimizer.set_learning_rate(0.05)

        trained = session(mlp(hidden=20), optimizer=optimizer)
        checkpoints = folder and mt.Checkpoints(folder, every=2)
        mt.fit(trained, batches(4), epochs=2, checkpoints=checkpoints, callbacks=[lower, *callbacks], progress=False)
        return trained

    with pytest.raises(Crash):
        run(Averaging(), tmp_path, crash_at(5))
    assert_close(run(Averaging(), tmp_path), run(Averaging()), 0)
    assert run(Averaging(factors=(3, 2)), tmp_path).updater.optimizer.factors == [3, 2]


def test_an_optimizer_that_could_not_come_back_is_refused_after_the_first_update(tmp_path):
    class Counting(Averaging):
        def update(self, *arguments):
            self.calls = getattr(self, "calls", decimal.Decimal()) + 1

    trained = session(optimizer=Counting())
    with pytest.raises(mt.InputError, match="can't hold what Counting keeps in calls"):
        mt.fit(trained, batches(4), epochs=1, checkpoints=mt.Checkpoints(tmp_path, every=99), progress=False)
    assert trained.updates == 1


@pytest.mark.parametrize("seen_first", [True, False])
@pytest.mark.parametrize("make", [Averaging, lambda: mx.optimizer.LBSGD(batch_scale=3, momentum=0.5)])
def test_a_trainers_optimizer_and_its_added_gradients_come_back(make, seen_first, tmp_path):
    def pair():
        block = mx.gluon.nn.Dense(20, in_units=5, weight_initializer="ones")
        block.initialize()
        block.collect_params().setattr("grad_req", "add")
        return block, mx.gluon.Trainer(block.collect_params(), make())

    def train(block, trainer, numbers):
        for number in numbers:
            with mx.autograd.record():
                loss = block(mx.nd.array(batch(seed=number)[0])) ** 2
            loss.backward()
            if number % 2:
                trainer.step(80)
                block.collect_params().zero_grad()
        return block.weight.data().asnumpy()

    first, second, checkpoints = pair(), pair(), mt.Checkpoints(tmp_path, every=1)
    if seen_first:
        checkpoints.restore(first)
    train(*first, range(9))
    checkpoints.save(first)
    checkpoints.restore(second)
    np.testing.assert_array_equal(train(*second, range(9, 16)), train(*first, range(9, 16)))


def test_a_loop_of_your_own_gets_the_global_generators_back(tmp_path):
    def draws():
        return np.random.rand(), random.random(), mx.nd.random.uniform().asscalar()

    mt.Checkpoints(tmp_path, every=1).save(session())
    expected = draws()
    mt.Checkpoints(tmp_path, every=1).restore(session())
    assert draws() == expected


def test_a_metric_that_is_added_in_mid_epoch_has_no_score_for_that_epoch(tmp_path):
    def run(metrics, stop=None):
        options = {"checkpoints": mt.Checkpoints(tmp_path, every=1), "callbacks": crash_at(stop), "progress": False}
        return mt.fit(session(), batches(5), epochs=2, metrics=metrics, **options)

    for metrics, stop in ([], 3), ([mt.Accuracy()], 5):
        with pytest.raises(Crash):
            run(metrics, stop)
    history = run([mt.Accuracy()])
    assert np.isnan(history["accuracy"]).tolist() == [True, False] and np.isfinite(history["loss"]).all()
