import io
import json
from xml.etree import ElementTree

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batch, batches, mlp, mlp_probabilities, module_after, session, values

import mxtrain as mt
from mxtrain.training import progress

pytestmark = pytest.mark.usefixtures("end_prefetching")

X, Y = batch(10)
DATA = mt.Dataset.from_arrays(X, Y)
BATCHES = [(X[start : start + 4], Y[start : start + 4]) for start in (0, 4, 8)]


def fit(trained, data=BATCHES, **options):
    return mt.fit(trained, data, **{"epochs": 2, "progress": False, **options})


SOURCES = {
    "Dataset": lambda: DATA.batch(4),
    "prefetched": lambda: DATA.map(lambda item: item).batch(4).prefetch(),
    "NDArrayIter": lambda: mx.io.NDArrayIter(X, Y, 4),
    "PrefetchingIter": lambda: mx.io.PrefetchingIter(mx.io.NDArrayIter(X, Y, 4)),
    "DataLoader": lambda: mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(X, Y), 4),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_every_real_row_once(source):
    fitted, by_hand = session(), session()
    history = fit(fitted, SOURCES[source](), validation=SOURCES[source](), metrics=[mt.Accuracy()])
    losses = [by_hand.step(item).loss for item in BATCHES * 2]
    assert_close(fitted, by_hand, 0)
    assert [(epoch.number, epoch.samples, epoch.updates) for epoch in history] == [(1, 10, 3), (2, 10, 6)]
    assert history["loss"] == pytest.approx([np.average(losses[at : at + 3], weights=[4, 4, 2]) for at in (0, 3)])
    assert history["validation accuracy"][-1] == (mlp_probabilities(values(fitted), X).argmax(1) == Y).mean()
    assert history[0].seconds > 0


def test_fit_agrees_with_module():
    trained = session(mlp(norm=True), optimizer=mt.Adam(0.01))
    expected = module_after(mlp(norm=True), values(trained), batches(5) * 2, "adam", learning_rate=0.01)
    fit(trained, batches(5))
    # BatchNorm cancels the first bias, so Adam moves it, and the running mean with it, by rounding noise alone.
    names = [name for name in expected if name not in ("fc1_bias", "bn_moving_mean")]
    assert_close({name: trained.params[name] for name in names}, {name: expected[name] for name in names}, 1e-4)


def test_a_second_fit_goes_on_with_the_next_order():
    once, twice = session(), session()
    fit(once, DATA.shuffle(1).batch(4))
    for _ in range(2):
        fit(twice, DATA.shuffle(1).batch(4), epochs=1)
    assert_close(twice, once, 0)


def test_an_epochs_last_accumulated_batches_are_not_lost():
    accumulating, larger = session(accumulate=2), session()
    fit(accumulating, DATA.batch(4))
    fit(larger, DATA.batch(8))
    assert accumulating.updates == 4
    assert_close(accumulating, larger)


class Once:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("options", "message", "updates"),
    [
        (lambda: {"data": iter(BATCHES)}, "data is a one-shot iterator", 0),
        (lambda: {"validation": iter(BATCHES)}, "validation is a one-shot iterator", 0),
        (lambda: {"data": Once()}, "already exhausted.\nThis happened in epoch 2", 3),
        (lambda: {"data": []}, "gave no batches", 0),
        (lambda: {"data": DATA}, r"Call \.batch", 0),
        (lambda: {"validation": DATA}, r"Call \.batch", 0),
        (lambda: {"epochs": 1.5}, "epochs must be a whole number", 0),
        (lambda: {"callbacks": ["stop"]}, "A callback is a function", 0),
        (lambda: {"progress": "loud"}, "progress must be", 0),
        (lambda: {"checkpoints": "folder"}, "must be a Checkpoints", 0),
        (lambda: {"data": [BATCHES[0], (X, Y + 5)]}, "row 0.*\nThis happened in epoch 1, batch 2", 1),
        (lambda: {"validation": [(X, Y + 5)]}, "This happened in epoch 1, validation", 3),
    ],
)
def test_errors_say_what_and_where(options, message, updates):
    trained = session()
    with pytest.raises(mt.InputError, match=message):
        fit(trained, **options())
    assert trained.updates == updates


def test_an_error_of_the_users_own_keeps_its_type():
    def fail(event):
        if event.updates == 5:
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine\nThis happened in epoch 2, a callback after batch 2"):
        fit(session(), callbacks=[fail])


def test_callbacks_see_events_and_fetched_tensors():
    events = []
    history = fit(session(), epochs=1, callbacks=[events.append], fetch="act")
    assert [(event.kind, event.batch, event.updates) for event in events] == [
        ("start", 0, 0),
        ("step", 1, 1),
        ("step", 2, 2),
        ("step", 3, 3),
        ("epoch", 3, 3),
        ("end", 0, 3),
    ]
    assert [event.fetched["act"].shape for event in events[1:4]] == [(4, 8), (4, 8), (2, 8)]
    assert events[-2].scores == history[0].scores


def test_a_callback_stops_the_run_by_returning_true():
    trained = session()
    history = fit(trained, epochs=5, callbacks=[lambda event: np.equal(event.updates, 4), lambda event: 1])
    assert (trained.updates, [epoch.samples for epoch in history]) == (4, [10, 4])


class Scripted(mx.metric.EvalMetric):
    """Scores each epoch as told."""

    def __init__(self, trained, script):
        self.trained, self.script = trained, script
        super().__init__("accuracy")

    def update(self, labels, preds):
        self.sum_metric, self.num_inst = self.script[self.trained.epochs], 1


@pytest.mark.parametrize(("epochs", "run"), [(6, 4), (3, 3)])
def test_early_stopping_ends_on_the_best_weights(epochs, run):
    trained, best = session(mlp(norm=True)), session(mlp(norm=True))
    metric = Scripted(trained, [0.1, 0.5, float("nan"), 0.5, 0.9, 0.9])
    assert (
        len(fit(trained, epochs=epochs, metrics=[metric], callbacks=[mt.EarlyStopping("accuracy", patience=2)])) == run
    )
    fit(best, epochs=2)
    assert_close(trained, best, 0)


def test_early_stopping_forgets_the_model_before():
    stopper, second, alone = mt.EarlyStopping(), session(seed=1), session(seed=1)
    fit(session(), epochs=9, callbacks=[stopper])
    fit(second, callbacks=[stopper])
    fit(alone)
    assert_close(second, alone, 0)


def test_a_plateau_lowers_the_rate_down_to_a_floor():
    trained = session()
    plateau = mt.ReduceOnPlateau("accuracy", patience=2, factor=0.5, min_lr=0.04)
    history = fit(trained, epochs=8, metrics=[Scripted(trained, [0.5] * 8)], callbacks=[plateau])
    assert [epoch.learning_rate for epoch in history] == pytest.approx([0.1] * 3 + [0.05] * 2 + [0.04] * 3)


def test_a_score_of_unknown_direction_or_name_is_refused():
    with pytest.raises(mt.InputError, match="mode='max'"):
        fit(session(), metrics=mx.metric.np(lambda label, pred: 0, "custom"), callbacks=mt.EarlyStopping("custom"))
    with pytest.raises(mt.InputError, match="no score named 'accuracy'"):
        fit(session(), callbacks=[mt.EarlyStopping("accuracy")])


def test_resetting_the_optimizer_is_like_a_new_one():
    reset = session(optimizer=mt.Adam(0.01))
    expected = values(reset)
    fit(reset, batches(6), epochs=1, callbacks=[mt.ResetOptimizer(3)])
    for part in (batches(6)[:3], batches(6)[3:]):
        expected = module_after(mlp(), expected, part, "adam", learning_rate=0.01)
    assert_close(reset, expected)


def test_dumped_weights_never_overwrite_an_earlier_runs(tmp_path):
    sessions = [session(seed=seed) for seed in range(2)]
    for trained in sessions:
        fit(trained, callbacks=[mt.DumpWeights(tmp_path, every=3, pattern=".*weight")])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"{stem}-00000000{n}.npz" for stem in ("weights", "weights2") for n in (3, 6)
    ]
    for stem, trained in zip(("weights", "weights2"), sessions):
        with np.load(tmp_path / f"{stem}-000000006.npz") as saved:
            assert_close(saved, {name: trained.params[name] for name in ("fc1_weight", "fc2_weight")}, 0)
    with pytest.raises(mt.InputError, match="matches no parameter"):
        fit(session(), callbacks=[mt.DumpWeights(tmp_path, pattern="weight")])


@pytest.mark.parametrize(("every", "updates"), [(1, range(1, 7)), (4, [4]), (7, [])])
def test_a_profile_holds_one_step(every, updates, tmp_path):
    fit(session(), validation=BATCHES, callbacks=[mt.Profile(tmp_path, every=every)])
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"profile-{n:09d}.json" for n in updates]
    for path in tmp_path.iterdir():
        begun = [event["name"] for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "B"]
        assert any("sgd_update" in name or name == "ImperativeBulk" for name in begun)
        assert sum("_backward_FullyConnected" in name for name in begun) in (1, 2)  # MXNet may list them in bulk.


def test_progress_is_plain_lines_off_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    history = fit(session(), progress="auto", metrics=[mt.Accuracy()])
    printed = capsys.readouterr()
    lines = printed.err.split("\n")
    assert (printed.out, len(lines), "\r" in printed.err) == ("", 9, False)
    assert lines[1].startswith("Epoch 1/2, batch 2/3: loss ")
    assert lines[7].startswith(f"Epoch 2/2: loss {history['loss'][1]:.4g}, accuracy ")
    assert "samples/s" in lines[7]


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    fit(session(), progress="auto", metrics=[mt.Accuracy()])
    bars = [part for part in terminal.getvalue().split("\r") if " 1/3 [" in part]
    assert len(bars) == 2
    assert all(word in bars[0] for word in ("Epoch 1/2", "loss", "accuracy", "samples/s"))


def test_a_history_plots_each_score(tmp_path):
    history = fit(session(), validation=BATCHES, metrics=[mt.Accuracy()])
    figure = history.plot(tmp_path / "history.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy"]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [history["loss"], history["validation loss"]]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_a_history_is_a_table_in_a_notebook():
    history = fit(session(), validation=BATCHES, metrics=[mt.Accuracy(name="<b>hits</b> & more")])
    table = ElementTree.fromstring(history._repr_html_())
    heading, *rows = ([cell.text for cell in row] for row in table.iter("tr"))
    assert heading[:4] == ["epoch", "loss", "<b>hits</b> & more", "validation loss"]
    assert [row[:2] for row in rows] == [[str(epoch.number), f"{epoch.train['loss']:.4g}"] for epoch in history]


class Hits(mt.Accuracy):
    pass


@pytest.mark.parametrize(
    ("metric", "higher"),
    [
        (lambda: mt.MSE(name="acceleration"), False),
        (lambda: mt.Perplexity(name="precision"), False),
        (lambda: Hits(name="error-free"), True),
        (lambda: mx.metric.MAE(name="accuracy"), False),
        (lambda: mx.metric.Accuracy(name="lossless"), True),
        (lambda: mx.metric.np(lambda label, pred: 0, "top1_acc"), True),
    ],
)
def test_the_metric_says_which_direction_is_better(metric, higher, tmp_path):
    def scripted(event):
        if event.kind == "epoch":
            event.history[-1].train[metric.name] = event.epoch

    metric, x = metric(), BATCHES[0][0]
    classes = isinstance(metric, mt.Perplexity | mt.Accuracy | mx.metric.Accuracy)
    trained = session(None if classes else S.LinearRegressionOutput(S.FullyConnected(S.var("data"), num_hidden=1)))
    steering = [scripted, mt.ReduceOnPlateau(metric.name, 1), mt.EarlyStopping(metric.name, 2)]
    checkpoints = mt.Checkpoints(tmp_path, every=99, best=metric.name)
    history = fit(trained, [(x, Y[:4])], epochs=4, metrics=metric, callbacks=steering, checkpoints=checkpoints)
    expected = (4, 0.1, "model-000000004") if higher else (3, pytest.approx(0.01), "model-000000001")
    assert (len(history), history[-1].learning_rate, checkpoints.best_path.name) == expected


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_schedule_is_asked_only_for_updates_that_happen(accumulate, tmp_path):
    rates = [0.1, 0.05, 0.04, 0.03, 0.02, 0.01][: 6 if accumulate == 1 else 4]
    for _ in range(2):  # The second run finds the first one finished.
        trained = session(optimizer=mt.SGD(rates.__getitem__), accumulate=accumulate)
        plateau = mt.ReduceOnPlateau(patience=1, min_delta=9, min_lr=1e-6)
        history = fit(trained, checkpoints=mt.Checkpoints(tmp_path, every=99), callbacks=plateau)
        assert [epoch.learning_rate for epoch in history] == [rates[len(rates) // 2 - 1], rates[-1]]
    assert (tmp_path / f"model-{len(rates):09d}").exists()


def test_validation_scores_the_outputs_that_training_does():
    class Head(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            return x if mx.autograd.is_training() else -x

    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(3), Head())
    trained = session(net, loss=mx.gluon.loss.SoftmaxCELoss(), optimizer=mt.SGD(0.0))
    epoch = fit(trained, epochs=1, validation=BATCHES, metrics=mt.Accuracy())[0]
    assert epoch.validation == pytest.approx(epoch.train)
    assert trained.evaluate(BATCHES, mt.Accuracy())["accuracy"] != epoch.train["accuracy"]


def test_validation_metrics_see_only_the_validation_batches_and_decide_the_run(tmp_path):
    seen = []
    rows = mx.metric.CustomMetric(lambda label, _: seen.append(len(label)) or 1, "rows")
    metrics = {"metrics": [mt.CrossEntropy()], "validation_metrics": [rows, mt.Accuracy(name="hits")]}
    deciding = {
        "callbacks": [mt.EarlyStopping("hits", 5)],
        "checkpoints": mt.Checkpoints(tmp_path, every=9, best="hits"),
    }
    history = fit(session(), validation=[(X[:7], Y[:7])], **metrics, **deciding)
    assert seen == [7, 7]
    assert (list(history[0].train), list(history[0].validation)) == (
        ["loss", "cross-entropy"],
        ["loss", "rows", "hits"],
    )
    with pytest.raises(mt.InputError, match="validation_metrics needs validation="):
        fit(session(), **metrics)
