"""What differs between the workers of a job: the caller's extras, the global generators and the carried states."""

from __future__ import annotations

import hashlib
import re

import attrs
import numpy as np

from mxtrain.keys import prefixed, under
from mxtrain.params import Arrays, as_ndarray
from mxtrain.session.cluster import Cluster
from mxtrain.storage.manifest import JsonObject, Saved, as_json

EXTRA = "extra:"  # Marks the caller's own arrays among the optimizer's.
CARRIED = "carried:"  # Marks the states that go from batch to batch, after a model's name if it has one.
_WORKER = re.compile(r"worker:\d+/")


def is_carried(key: str) -> bool:
    return bool(re.match(f"([^/]+/)?{CARRIED}", key)) and not key.startswith(EXTRA)


def gather_parts(cluster: Cluster, arrays: Arrays, state: JsonObject) -> tuple[Arrays, list[JsonObject]]:
    """The arrays and the state of the workers after the first. Extra arrays that equal the first's are left out."""
    if cluster.size == 1:
        return {}, []
    own = {key: array.asnumpy() for key, array in arrays.items() if key.startswith(EXTRA) or is_carried(key)}
    digests = {key: f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}" for key, array in own.items()}
    firsts = cluster.gather(digests, {})[0][0]
    sent: dict[str, np.ndarray] = {}
    if cluster.rank:
        sent = {key: array for key, array in own.items() if is_carried(key) or digests[key] != firsts.get(key)}
    parts = cluster.gather(as_json({key: state[key] for key in ("extra", "random") if key in state}), sent)
    gathered: Arrays = {}
    for rank, (_, found) in enumerate(parts):
        gathered |= prefixed(f"worker:{rank}/", {key: as_ndarray(array) for key, array in found.items()})
    return gathered, [part for part, _ in parts[1:]]


def own_part(saved: Saved, cluster: Cluster) -> Saved:
    """A checkpoint as this worker saved it. One that has no part in it gets the first one's extras, and no more."""
    arrays = {key: array for key, array in saved.optimizer.items() if not _WORKER.match(key)}
    state = dict(saved.state)
    if cluster.rank:
        part = dict(enumerate(state.get("workers", ()), 1)).get(cluster.rank, {})
        arrays = {key: array for key, array in arrays.items() if not is_carried(key)}
        arrays |= under(f"worker:{cluster.rank}/", saved.optimizer)
        state |= {"extra": state["extra"] | part.get("extra", {}), "random": part.get("random")}
    return attrs.evolve(saved, optimizer=arrays, state=state)
