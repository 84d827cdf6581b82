"""Users' subclasses of EvalMetric, alone and across workers."""

import collections
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import nets
import numpy as np
import pytest
from nets import batch, batches, session

import mxtrain as mt
from mxtrain.session.cluster import Cluster
from mxtrain.session.scoring import scores


def hits(labels, preds):
    return preds[0].asnumpy().argmax(1) == labels[0].asnumpy()


class Own(mx.metric.EvalMetric):
    def __init__(self):
        super().__init__(type(self).__name__.lower())


class Counters(Own):
    def reset(self):
        self.right = self.seen = 0

    def update(self, labels, preds):
        self.right += hits(labels, preds).sum()
        self.seen += len(labels[0])

    def get(self):
        return "share", self.right / self.seen


class Records(Own):
    """It keeps every row, and fills in `sum_metric` and `num_inst` only when asked, as detection metrics do."""

    def reset(self):
        self.sum_metric, self.num_inst, self.found = 0.0, 0, collections.defaultdict(list)

    def update(self, labels, preds):
        for label, hit in zip(labels[0].asnumpy(), hits(labels, preds)):
            self.found[label].append(hit)

    def get(self):
        self.sum_metric, self.num_inst = np.concatenate(list(self.found.values())).mean(), 1
        return ["share", "absent", "report"], [f"{self.sum_metric:.8f}", None, "three classes\n"]


class Lists(Own):
    def reset(self):
        self.name, self.sum_metric, self.num_inst = ["share", "absent"], [0.0, 0.0], [0, 0]

    def update(self, labels, preds):
        self.sum_metric[0] += hits(labels, preds).sum()
        self.num_inst[0] += len(labels[0])

    def get(self):
        return tuple(self.name), tuple(a / n if n else math.nan for a, n in zip(self.sum_metric, self.num_inst))


class Arrays(Own):
    def reset(self):
        self.sum_metric, self.num_inst = mx.nd.zeros((1, 2)), np.zeros((1, 2), int)

    def update(self, labels, preds):
        self.sum_metric += int(hits(labels, preds).sum())
        self.num_inst += len(labels[0])

    def get(self):
        return "share", self.sum_metric / mx.nd.array(self.num_inst)


class Unnamed(Counters):
    def __init__(self):
        super().__init__()
        self.name, self.lock = "share & rows", threading.Lock()

    def get(self):
        return self.right / self.seen, self.seen


class Appending(Own):
    def reset(self):
        self.sum_metric, self.num_inst = [], 0

    def update(self, labels, preds):
        self.sum_metric += hits(labels, preds).tolist()
        self.num_inst += len(labels[0])

    def get(self):
        return "share", np.mean(self.sum_metric)


def expected(kind, share, rows):
    others = {Records: {"absent": math.nan}, Lists: {"absent": math.nan}, Unnamed: {"rows": rows}}
    values = {"share_0": share, "share_1": share} if kind is Arrays else {"share": share, **others.get(kind, {})}
    return pytest.approx(values, nan_ok=True)


def accuracy(model, data):
    return np.mean([nets.mlp_probabilities(nets.values(model), x).argmax(1) == y for x, y in data])


KINDS = [Counters, Records, Lists, Arrays, Unnamed, Appending]


@pytest.mark.parametrize("kind", KINDS)
def test_in_step_evaluate_and_fit(kind, tmp_path):
    model, data, metric = session(optimizer=mt.SGD(1e-9)), batches(3), kind()
    right = expected(kind, accuracy(model, data), 12)
    for item in data:
        model.step(item, metrics=metric)
    assert scores([metric]) == right
    assert model.evaluate(data, metric) == right
    for epochs in (1, 2):
        options = {"checkpoints": mt.Checkpoints(tmp_path, every=2), "monitor": mt.Monitor(2), "progress": "bar"}
        history = mt.fit(model, data, epochs=epochs, metrics=metric, validation=data, **options)
    for epoch in history:
        for found in (epoch.train, epoch.validation):
            assert {name: value for name, value in found.items() if name != "loss"} == right
    assert len(history) == 2 and "share" in history._repr_html_()


class Tally:
    def __init__(self):
        self.rows = 0


class Nested(Own):
    def reset(self):
        self.tally, self.recent, self.by_class = Tally(), collections.deque(), [[], []]

    def update(self, labels, preds):
        self.tally.rows += 1
        self.recent.append(1)
        self.by_class[0].append(1)


class Boxes(Own):
    def update(self, boxes, classes, truths):
        self.num_inst += 1


def test_a_metric_with_other_arguments_is_explained_and_none_has_counted():
    nested = Nested()
    with pytest.raises(mt.InputError, match=r"boxes has update\(boxes, classes, truths\).*Subclass"):
        session().step(batch(), metrics=[nested, Boxes()])
    assert (nested.tally.rows, list(nested.recent), nested.by_class) == (0, [], [[], []])


class Threads:
    """A transport between two threads."""

    size = 2

    def __init__(self, rank, board, barrier):
        self.rank, self.board, self.barrier = rank, board, barrier

    def sum(self, values):
        self.board[self.rank] = values.asnumpy()
        self.barrier.wait()
        total = sum(self.board)
        self.barrier.wait()
        return mx.nd.array(total, dtype=total.dtype)


def on_two_workers(make, shares):
    board, barrier, model = [0, 0], threading.Barrier(2, timeout=20), session(nets.mlp(classes=2))
    metrics = [make(), make()]
    for metric, data in zip(metrics, shares):
        for item in data:
            model.step(item, metrics=metric, update=False)

    def work(rank):
        cluster = Cluster(Threads(rank, board, barrier))
        cluster.sum_metrics([metrics[rank]])
        return cluster.scores([metrics[rank]])

    with ThreadPoolExecutor(2) as pool:
        return model, list(pool.map(work, range(2)))


class Merging(Records):
    def merge(self, other):
        for label, found in other.found.items():
            self.found[label] += found


class Correlation(mx.metric.PearsonCorrelation):
    def update_dict(self, label, pred):
        self.update(list(label.values()), [output[:, 1] for output in pred.values()])


JOINED = [Lists, Arrays, mt.Accuracy, mx.metric.F1, mx.metric.MCC, lambda: mx.metric.Perplexity(None), Merging]
JOINED += [lambda: mx.metric.np(lambda label, pred: pred[:, 0].mean()), mx.metric.PCC]
JOINED += [functools.partial(kind, average="micro") for kind in (mx.metric.F1, mx.metric.MCC, Correlation)]


@pytest.mark.parametrize("first", [0, 1, 4])
@pytest.mark.parametrize("make", JOINED)
def test_across_workers_a_metric_is_the_whole_jobs(make, first):
    data = batches(4, classes=2)
    model, results = on_two_workers(make, [data[:first], data[first:]])
    assert results == [pytest.approx(model.evaluate(data, make()), nan_ok=True)] * 2


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("make", [Counters, Records, Unnamed, Appending])
def test_a_metric_that_cannot_be_joined_is_refused(make, first):
    data = batches(4, classes=2)
    with pytest.raises(mt.InputError, match=r"can't be added up over the workers.*merge\(self, other\)"):
        on_two_workers(make, [data[:first], data[first:]])


@pytest.mark.parametrize("trace", [True, False])
def test_a_metric_takes_the_class_axis_of_a_gluon_loss(trace):
    labels = np.random.default_rng(0).integers(3, size=(4, 3))
    logits = 5 * np.eye(3)[labels].transpose(0, 2, 1) - 1
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss(axis=1)
    session = mt.Session(mx.gluon.nn.HybridLambda("identity"), {"x": logits.shape}, loss=loss, trace=trace)
    assert session.evaluate([(logits, labels)], [mt.Accuracy()]) == {"accuracy": 1}
