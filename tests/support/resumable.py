"""A run with everything that makes resuming hard. As a script: FOLDER OUTPUT [SIGNAL MOMENT COUNT]."""

import os
import random
import signal
import sys

import numpy as np
from nets import batch, mlp, session

import mxtrain as mt


def augment(item, rng):
    x, y = item
    return (x + rng.normal(0, 0.1, 5) + np.random.normal(0, 0.1) + random.random()).astype("float32"), y


def run(folder=None, callbacks=(), data=None, epochs=3, **options):
    np.random.seed(1)
    random.seed(1)
    options.setdefault("optimizer", mt.Adam(mt.schedules.warmup(mt.schedules.cosine(0.05, 20), 3)))
    trained = session(mlp(norm=True, dropout=0.3), **options)
    items = mt.Dataset.from_arrays(*batch(26))
    history = mt.fit(
        trained,
        items.shuffle(2).map(augment, seed=3).batch(4) if data is None else data,
        epochs=epochs,
        metrics=[mt.Accuracy()],
        validation=items.batch(9),
        checkpoints=folder and mt.Checkpoints(folder, every=2, keep=2),
        callbacks=[mt.ReduceOnPlateau(patience=1, min_delta=1), mt.EarlyStopping(patience=9), *callbacks],
        progress="lines",
    )
    return trained, history


def signal_at(number, moment, count):
    """Signal this process after update `count`, or just before its `count`th rename, in the middle of a write."""
    renames = []

    def audit(event, _):
        if event == "os.rename":
            renames.append(event)
            if len(renames) == count:
                os.kill(os.getpid(), number)

    if moment == "write":
        sys.addaudithook(audit)
        return []
    return [lambda event: event.kind == "step" and event.updates == count and os.kill(os.getpid(), number)]


if __name__ == "__main__":
    folder, output, *plan = sys.argv[1:]
    mt.fit  # noqa: B018  Imports rename files too, so they go first.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for a job in the background.
    trained, history = run(folder, signal_at(signal.Signals[plan[0]], plan[1], int(plan[2])) if plan else ())
    np.savez(
        output,
        history=[list(epoch.scores.values()) for epoch in history],
        **{k: v.asnumpy() for k, v in trained.params.items()},
    )
