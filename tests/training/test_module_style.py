"""What users of Module pass to `fit`: MXNet's callbacks and monitor, and metrics of their own."""

import collections
import decimal
import fractions
import itertools
import logging
import re
import threading
import types

import mxnet as mx
import numpy as np
import pytest
from nets import assert_close, batches, mlp, session

import mxtrain as mt

DATA = batches(7)


def fit(trained, **options):
    return mt.fit(trained, DATA, **{"epochs": 2, "progress": False, **options})


@pytest.mark.parametrize("metric", [mt.CrossEntropy, mx.metric.CrossEntropy])
def test_speedometer_logs_its_window_and_leaves_the_epochs_scores(metric, caplog):
    caplog.set_level(logging.INFO)
    by_hand = session()
    losses = [by_hand.step(item).loss for item in DATA * 2]
    history = fit(session(), metrics=metric(name="ce"), batch_end_callback=mx.callback.Speedometer(4, 3))
    logged = re.findall(r"Epoch\[(\d)\] Batch \[(\d-\d)\].*\tce=(\S+)", caplog.text)
    assert [line[:2] for line in logged] == [("0", "0-3"), ("0", "3-6"), ("1", "0-3"), ("1", "3-6")]
    windows = [np.mean(losses[start:stop]) for start, stop in ((0, 4), (4, 7), (7, 11), (11, 14))]
    assert [float(line[2]) for line in logged] == pytest.approx(windows, abs=1e-5)
    assert history["ce"] == pytest.approx([np.mean(losses[:7]), np.mean(losses[7:])])


def test_do_checkpoint_writes_what_mxnet_reads(tmp_path):
    trained, prefix, calls = session(mlp(norm=True)), str(tmp_path / "net"), []
    ends = [mx.callback.do_checkpoint(prefix), lambda epoch, *rest: calls.append(epoch)]
    fit(trained, epoch_end_callback=ends, batch_end_callback=[lambda param: True])
    symbol, arguments, auxiliary = mx.model.load_checkpoint(prefix, 2)
    assert (calls, sorted(auxiliary)) == ([0, 1], ["bn_moving_mean", "bn_moving_var"])
    assert symbol.list_arguments() == trained.symbol.list_arguments()
    assert_close(arguments | auxiliary, trained, 0)


def test_mxnets_monitor_logs(caplog):
    caplog.set_level(logging.INFO)
    trained = session()
    fit(trained, monitor=mx.mon.Monitor(5, lambda array: mx.nd.array([array.size]), "fc1_output"))
    assert re.findall(r"fc1_output +activation +(\d+)", caplog.text) == ["32"] * 3
    assert not trained.watchers


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(mlp()), r"got a Symbol\. .*Session\(symbol, "),
        (lambda: fit(session(), callbacks=[mx.callback.Speedometer(4)]), "as batch_end_callback="),
        (lambda: fit(session(), callbacks=mx.callback.do_checkpoint("net")), "or epoch_end_callback="),
        (lambda: fit(session(), batch_end_callback="log"), "batch_end_callback must be a function"),
        (lambda: fit(session(), monitor=10), "monitor must be an mxtrain.Monitor"),
    ],
)
def test_a_habit_that_does_not_carry_over_says_what_to_do(call, message):
    with pytest.raises(mt.InputError, match=message):
        call()


class Tally:
    def __init__(self):
        self.total = np.float32(0)


class Unusual(mx.metric.EvalMetric):
    """Keeps its counts in every way but `sum_metric` and `num_inst`, and has no score before its first batch."""

    higher_is_better = True

    def __init__(self):
        self.report = print
        super().__init__("unusual")

    def reset(self):
        self.by_class, self.pairs = collections.defaultdict(list), collections.Counter()
        self.foreign = types.SimpleNamespace(rows=0)
        self.outputs, self.recent, self.classes = [], collections.deque(maxlen=5), set()
        self.on_device, self.lazy, self.tallies = mx.nd.zeros(3), None, {"all": Tally()}

    def update(self, labels, preds):
        label, pred = labels[0].asnumpy().astype(int), preds[0].asnumpy()
        for truth, row in zip(label, pred):
            self.by_class[int(truth)].append(row[truth])
            self.pairs[int(truth), int(row.argmax())] += 1
            self.classes.add(float(row[0]))
        self.foreign.rows += len(label)
        self.outputs.append(np.tile(pred, 9))
        self.recent.append(float(pred.sum(0)[0]))
        self.on_device += preds[0].sum(0).as_in_context(mx.cpu())
        self.lazy = pred if self.lazy is None else self.lazy + pred
        self.tallies["all"].total += pred[0, 0]

    def get(self):
        scores = [np.concatenate(self.outputs).std(), np.mean(self.by_class[1]), self.pairs[0, 0], len(self.classes)]
        scores += [sum(self.recent), self.on_device[0].asscalar(), self.lazy[0, 0], self.tallies["all"].total]
        scores += [self.foreign.rows]
        return [f"unusual{index}" for index in range(len(scores))], scores


def test_a_users_metric_resumes_however_it_keeps_its_counts(tmp_path, caplog):
    def run(**options):
        checkpoints = mt.Checkpoints(tmp_path, every=100, best="unusual1", mode="max")
        return fit(session(), epochs=1, metrics=Unusual(), checkpoints=checkpoints, **options)

    run(callbacks=lambda event: event.updates == 4)
    assert run()[0].scores == fit(session(), epochs=1, metrics=Unusual())[0].scores
    assert not caplog.records


@pytest.mark.parametrize(
    ("start", "add"),
    [
        (decimal.Decimal, lambda total: total + 1),
        (fractions.Fraction, lambda total: total + 1),
        (itertools.count, lambda total: (next(total), total)[1]),
        (list, lambda total: [*total, Tally()]),
    ],
)
def test_totals_that_could_not_come_back_are_refused_after_the_first_step(start, add, tmp_path):
    class Odd(mx.metric.Accuracy):
        def reset(self):
            super().reset()
            self.total, self.lock, self.setting = start(), threading.Lock(), decimal.Decimal(3)

        def update(self, labels, preds):
            self.total = add(self.total)

    trained = session()
    with pytest.raises(mt.InputError, match=r"can't hold what Odd keeps in total(\[0\])?, so"):
        fit(trained, epochs=1, metrics=Odd(), checkpoints=mt.Checkpoints(tmp_path, every=100))
    assert trained.updates == 1
