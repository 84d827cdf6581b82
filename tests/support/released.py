"""The runs whose checkpoints each release leaves in tests/storage/released. As a script, with that release: FOLDER.

It saves in the middle of the second epoch, and writes how the unbroken run ends to `end.npz`.
"""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np

import mxtrain as mt


class Stop(Exception):
    pass


def fit(folder=None, stop=None):
    def callback(event):
        if event.kind == "step" and event.updates == stop:
            raise Stop

    rng = np.random.RandomState(0)
    x, y = rng.normal(size=(15, 3)), rng.randint(2, size=15)
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc"), name="softmax")
    start = {"fc_weight": np.eye(2, 3), "fc_bias": np.zeros(2)}
    session = mt.Session(net, {"data": (4, 3)}, optimizer=mx.optimizer.Nadam(0.1), params=start)
    history = mt.fit(
        session,
        mx.io.NDArrayIter(x, y, 4),
        epochs=3,
        metrics=[mt.Accuracy(), mx.metric.F1(average="micro")],
        callbacks=[mt.ReduceOnPlateau(patience=1, min_delta=9), callback],
        checkpoints=folder and mt.Checkpoints(folder, every=6, keep=1),
        progress=False,
    )
    scores = [[epoch.samples, *epoch.scores.values()] for epoch in history]
    return {"history": np.array(scores), **{name: array.asnumpy() for name, array in session.params.items()}}


def own_loop(folder=None, stop=None):
    np.random.seed(0)
    block = mx.gluon.nn.Dense(2, in_units=3, weight_initializer="ones")
    block.initialize()
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.1)
    pair = block, mx.gluon.Trainer(block.collect_params(), "adam", {"lr_scheduler": schedule, "learning_rate": 0.1})
    checkpoints = folder and mt.Checkpoints(folder, every=1, name="pair")
    position = (checkpoints and checkpoints.restore(pair)) or {"step": 0}
    for _ in range(position["step"], stop or 8):
        with mx.autograd.record():
            loss = block(mx.nd.array(np.random.normal(size=(4, 3)))) ** 2
        loss.backward()
        pair[1].step(4)
    if stop:
        checkpoints.save(pair, {"step": stop})
    return {"pair_weight": block.weight.data().asnumpy()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        fit(folder, stop=7)
    except Stop:
        pairs = "--no-pair" not in sys.argv  # The first release saved only Sessions.
        if pairs:
            own_loop(folder, stop=5)
        np.savez(folder / "end.npz", **fit(), **(own_loop() if pairs else {}))
    for lock in folder.glob(".*.lock"):
        lock.unlink()
