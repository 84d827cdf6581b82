"""A Session in a checkpoint."""

from __future__ import annotations

import copy
import itertools
import logging
import re
from collections.abc import Mapping

import attrs
import mxnet as mx

from mxtrain.errors import FormatError, InputError, ShapeError, listed
from mxtrain.graph.nodes import Graph
from mxtrain.graph.options import literal
from mxtrain.graph.rnn import rnn_states
from mxtrain.keys import translate, under
from mxtrain.params import Arrays, as_ndarray, match
from mxtrain.runtime import gluon
from mxtrain.session.cluster import Cluster
from mxtrain.session.session import Session
from mxtrain.storage.manifest import Saved
from mxtrain.storage.subjects.base import Contents, Frozen, Subject, another_model, another_optimizer
from mxtrain.storage.subjects.trainers import fits, value_for
from mxtrain.storage.workers import CARRIED

logger = logging.getLogger(__name__)

_DEFINING_OPTIONS = ("act_type", "pool_type", "kernel", "stride", "mode", "op_type")  # Options that make another model


class SessionSubject(Subject):
    kind = "Session"

    def __init__(self, session: Session, alone: bool) -> None:
        self._session, self._alone = session, alone

    @property
    def owner(self) -> object:
        return self._session

    @property
    def counts(self) -> dict[str, int]:
        return {"": self._session.updates}

    @property
    def pending(self) -> int:
        return self._session.pending

    @property
    def frozen(self) -> Frozen:
        return {"": self._session.frozen}

    @property
    def cluster(self) -> Cluster:
        return self._session.cluster

    def dump(self, frozen_at_start: Frozen) -> Contents:
        session = self._session
        arrays, optimizer = session.updater.state() if session.has_optimizer else ({}, None)
        arrays |= {CARRIED + name: as_ndarray(value) for name, value in session.states.items()}
        state = {
            "layers": self._layers(),
            "paths": self._paths(),
            "optimizer": optimizer,
            "seed": session.seed,
            "epochs": session.epochs,
            "frozen": session.frozen,
            "frozen_at_start": frozen_at_start.get("", session.frozen),
        }
        return Contents(dict(session.params), arrays, state)

    def check(self, saved: Saved) -> None:
        saved = self._without_zero_states(saved)
        session, names = self._session, self._names(saved)
        shapes = {name: array.shape for name, array in self._weights(saved).items()}
        report = match({names[key]: array for key, array in saved.params.items()}, shapes)[1]
        if len(report.loaded) < max(len(shapes), len(saved.params)):
            raise another_model(saved, str(report))
        if saved.state["layers"] and (layers := self._layers()):
            for old, new in itertools.zip_longest(saved.state["layers"], layers, fillvalue=["", "nothing"]):
                if old[1] != new[1]:
                    difference = f"at layer {new[0] or old[0]!r} it has {old[1]}, and this net has {new[1]}"
                    raise another_model(saved, difference)
        states = session.states
        try:
            session.states = under(CARRIED, saved.optimizer)
        except (InputError, ShapeError) as error:
            raise another_model(saved, str(error).rstrip(".")) from None
        session.states = states
        # The Updater checks a state only as it loads it. Beside other models, that must be tried before any changes.
        if session.has_optimizer and not self._alone:
            before = session.updater.state()
            self._load_optimizer(saved, names)
            session.updater.load_state(session.params, *before)

    def load(self, saved: Saved, frozen_at_start: Frozen) -> None:
        given, saved = saved, self._without_zero_states(saved)
        if dropped := sorted(given.params.keys() - saved.params.keys()):
            logger.warning(
                "%s holds %s as parameters. RNNs given no state start from zeros.", saved.path, listed(dropped)
            )
        session, state, names = self._session, saved.state, self._names(saved)
        self._load_optimizer(saved, names)
        for name, parameter in self._still_deferred(saved).items():
            gluon.initialize_with(parameter, value_for(parameter, saved.params[name]))
        session.trainable  # noqa: B018  Reading it makes the Session adopt those Parameters.
        session.set_params({names[key]: array for key, array in saved.params.items()})
        session.discard()
        session.states = under(CARRIED, saved.optimizer)
        session.seed, session.epochs = state["seed"], state["epochs"]
        # What the run froze or thawed comes back, but a different `frozen=` in the user's code overrides it.
        if set(frozen_at_start.get("", ())) == {names[name] for name in state["frozen_at_start"]}:
            session.frozen = [names[name] for name in state["frozen"]]

    def _without_zero_states(self, saved: Saved) -> Saved:
        """Older checkpoints hold the state of an RNN that was given none, as though it were a parameter."""
        session = self._session
        omitted = rnn_states(Graph.parse(session.symbol), omitted=True) if session.traced else []
        dropped = (set(omitted) - session.params.keys()) & saved.params.keys()
        if not dropped:
            return saved
        params = {name: array for name, array in saved.params.items() if name not in dropped}
        arrays = {key: array for key, array in saved.optimizer.items() if key.partition("/")[0] not in dropped}
        state = copy.deepcopy(saved.state)
        for key in ("frozen", "frozen_at_start"):
            state[key] = [name for name in state[key] if name not in dropped]
        for name in dropped if state["optimizer"] else ():
            state["optimizer"]["counts"].pop(name, None)
        return attrs.evolve(saved, params=params, optimizer=arrays, state=state)

    def _load_optimizer(self, saved: Saved, names: Mapping[str, str]) -> None:
        session, info = self._session, saved.state["optimizer"]
        if session.has_optimizer and info:
            own = {key: array for key, array in saved.optimizer.items() if not key.startswith(CARRIED)}
            arrays = {_renamed(key, names): array for key, array in own.items()}
            counts = {names[name]: count for name, count in info["counts"].items()}
            try:
                session.updater.load_state(self._weights(saved), arrays, info | {"counts": counts})
            except FormatError as error:
                raise another_optimizer(saved, error) from None

    def _layers(self) -> list[list[str]] | None:
        """The net as [name, what it does] pairs. Names are for messages only: automatic ones change between runs."""
        if self._session.bucketed or not self._session.traced:
            return None
        layers = []
        for node in Graph.parse(self._session.symbol).nodes():
            if not node.is_variable:
                # Checkpoints hold this text, so it has the options as they are written, and no defaults.
                stated = {key: literal(node.options[key]) for key in _DEFINING_OPTIONS if key in node.options}
                options = [f"{key}={value}" for key, value in stated.items() if value]
                layers.append([node.name, " ".join([node.op, *options])])
        return layers

    def _paths(self) -> dict[str, str]:
        """Each parameter's name, by its place in the block, such as "features.0.weight"."""
        block, own = self._session.block, self._session.params
        found = {} if block is None else gluon.structural_names(block)
        return {path: name for path, name in found.items() if name in own}

    def _still_deferred(self, saved: Saved) -> dict[str, mx.gluon.Parameter]:
        """By saved name, the Parameters that are still deferred, in a branch that no batch has yet taken."""
        block = self._session.block
        found = {} if block is None or self._session.traced else gluon.structural_parameters(block)
        placed = {name: found[path] for path, name in saved.state.get("paths", {}).items() if path in found}
        deferred = {name: parameter for name, parameter in placed.items() if not gluon.copies_of(parameter)}
        return {name: parameter for name, parameter in deferred.items() if fits(parameter, saved.params[name])}

    def _weights(self, saved: Saved) -> Arrays:
        """The Session's parameters, with the saved values standing in for the late ones."""
        late = {parameter.name: saved.params[name] for name, parameter in self._still_deferred(saved).items()}
        return {**self._session.params, **late}

    def _names(self, saved: Saved) -> dict[str, str]:
        """This Session's name for each saved parameter.

        Gluon's names hold counters, which depend on every net that the process made before. A part of a larger net
        also keeps that net's prefix. So a parameter is known by its place in the block, where that is on record.
        """
        own, paths = self._session.params, self._paths()
        placed = {name: paths[path] for path, name in saved.state.get("paths", {}).items() if path in paths}
        placed |= {name: parameter.name for name, parameter in self._still_deferred(saved).items()}
        taken = set(placed.values())
        rest = [name for name in saved.params if name not in placed]
        own_rest = [name for name in own if name not in taken]
        names = translate(rest, own_rest, self._session.block) if rest else {}
        if set(names.values()) != set(own_rest) and list(map(_uncounted, rest)) == list(map(_uncounted, own_rest)):
            names = dict(zip(rest, own_rest, strict=True))
        return placed | names


def _uncounted(name: str) -> str:
    return re.sub(r"\d+(?=_)", "", name)


def _renamed(key: str, names: Mapping[str, str]) -> str:
    """An optimizer array's key is its parameter's name, which may itself hold slashes, and then a path."""
    name = key
    while name and name not in names:
        name = name.rpartition("/")[0]
    return names.get(name, name) + key[len(name) :]
