"""A worker of a job. As a script: KINDS [FOLDER [UPDATE [SIGNAL]]], to end the second one there."""

import json
import os
import signal
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batch, mlp, session, values

import mxtrain as mt

BACKEND = os.environ.get("WORKER_BACKEND", "auto")


def run(kind, kvstore=None, folder=None, fatal=0, fate="SIGKILL"):
    # Each worker draws other first values, and must take over the first one's.
    rank = session(kvstore=kvstore, backend=BACKEND).cluster.rank
    trained = session(
        mlp(norm=kind == "states"),
        optimizer=mt.SGD(0.1, 0.9, clip_global_norm=1),
        kvstore=kvstore,
        seed=rank,
        backend=BACKEND,
    )
    x, y = batch(16)
    items = mt.Dataset.from_arrays(x, y)
    data = items.shuffle(0).batch(5)  # The last batch has one row, so one worker has none.
    if kind == "iterators":  # Each worker brings its own rows, and the first has one batch more.
        shares = [[(0, 3), (5, 8), (10, 16)], [(3, 5), (8, 10)]][rank] if kvstore else [(0, 5), (5, 10), (10, 16)]
        data = [(x[start:stop], y[start:stop]) for start, stop in shares]

    def kill(event):
        if rank and event.kind == "step" and event.updates == int(fatal):
            sys.exit(0) if fate == "exit" else os.kill(os.getpid(), signal.Signals[fate])

    checkpoints = folder and mt.Checkpoints(folder, every=2)
    metrics = [mt.Accuracy(), mx.metric.CrossEntropy()]
    return trained, mt.fit(
        trained, data, epochs=3, metrics=metrics, validation=items.batch(3), checkpoints=checkpoints, callbacks=[kill]
    )


def carrying(kvstore=None):
    state = S.tanh(S.var("h") + S.FullyConnected(S.var("data"), num_hidden=3, name="fc"), name="next")
    return session(S.SoftmaxOutput(state, name="softmax"), states={"h": "next"}, kvstore=kvstore, backend=BACKEND)


def carry(folder=None, stop=None):
    """Each worker has its own shuffled rows, carried states and global generators. Returns its weights and states."""
    rank = session(kvstore="dist_sync", backend=BACKEND).cluster.rank
    np.random.seed(rank + 10 * (folder is not None and stop is None))
    trained = carrying("dist_sync")
    data = mx.io.NDArrayIter(*batch(16 - 4 * rank, seed=rank), 4, shuffle=True)
    checkpoints = folder and mt.Checkpoints(folder, every=99)
    metrics = [mx.metric.PCC()]
    history = mt.fit(
        trained, data, epochs=3, metrics=metrics, checkpoints=checkpoints, callbacks=lambda event: event.updates == stop
    )
    return values(trained) | trained.states | {"pcc": np.array(history["pcc"])}


def check_that_each_worker_resumes():
    carry("carried", stop=6)
    assert_close(carry("carried"), carry(), 0)


def check_against_one_process(folder, kind):
    trained, history = run(kind)
    for rank in range(2):
        with np.load(folder / f"{kind}{rank}.npz") as saved:
            assert_close(saved, values(trained))
        epochs = json.loads((folder / f"{kind}{rank}.json").read_text())
        assert epochs == [pytest.approx(epoch.scores | {"samples": epoch.samples}, rel=1e-5) for epoch in history]


if __name__ == "__main__":
    for kind in sys.argv[1].split(","):
        if kind == "carried":
            check_that_each_worker_resumes()
            continue
        trained, history = run(kind, "dist_sync", *sys.argv[2:])
        mt.save_params(trained, f"{kind}{trained.cluster.rank}.npz")
        epochs = [epoch.scores | {"samples": epoch.samples} for epoch in history]
        Path(f"{kind}{trained.cluster.rank}.json").write_text(json.dumps(epochs))
