"""Making a block's Model, and making it anew when the block, or the Python state that it reads, has changed."""

from __future__ import annotations

import logging
from types import ModuleType

import mxnet as mx

from mxtrain.errors import MXTrainError, ShapeError
from mxtrain.model.blocks import take_in_parameters, traced_model, untraced_model
from mxtrain.model.initializers import Initial
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch
from mxtrain.model.setup import BlockSetup
from mxtrain.model.tracing import Trace, UntraceableError, hooked_blocks, trace_block
from mxtrain.params import assign
from mxtrain.runtime import gluon
from mxtrain.runtime.modes import seeded
from mxtrain.runtime.reachable import Contents

logger = logging.getLogger(__name__)

# After this many traces in a row that each served fewer than this many passes, autograd is faster than tracing again.
MOST_SHORT_TRACES, SHORT_TRACE = 8, 20


def _trials() -> ModuleType:
    from mxtrain.backends.autograd import trials  # A block of Gluon's own layers needs none.

    return trials


class Guard:
    """Keeps `model` true to a block."""

    def __init__(self, setup: BlockSetup, initial: Initial, seed: int, context: mx.Context) -> None:
        self.context = context
        self.needs_graph = False  # The backend has no autograd to fall back on.
        self.awaits_labels = False  # The loss's graph is still to be compared with the loss.
        self.passes = 0  # Since the last trace
        self._setup, self._seed, self._initial = setup, seed, Initial(default=initial.default)
        self._short_traces = 0
        self._deferred: list[mx.gluon.Parameter] = []
        self._build(initial, seed)

    @property
    def _must_trace(self) -> bool:
        return self.needs_graph or bool(self._setup.trace)

    def is_current(self, parameters_only: bool = False) -> bool:
        """Whether `model` still means what the block does, or at least has its Parameters. Every pass asks this."""
        if not self._structure.holds():
            return False
        if parameters_only:
            return True
        if self.model.trace:
            return self.model.trace.state.holds()
        return not self._hooked or bool(hooked_blocks(self._setup))

    def take_late_parameters(self) -> bool:
        """Add the Parameters that have just got their first values, and return whether there were any.

        A branch that the made-up inputs didn't take initializes its layers when a batch first does.
        """
        late = bool(self._deferred) and any(gluon.first_array(parameter) is not None for parameter in self._deferred)
        if late:
            take_in_parameters(self.model, self.context)
            self._deferred = [parameter for parameter in self._deferred if gluon.first_array(parameter) is None]
        return late

    def renew(self) -> None:
        """Replace `model`, unless it has turned out to be the same. If this raises, nothing has changed."""
        old = self.model
        if not self._structure.holds() or not old.traced:
            self._build(self._initial, self._seed + len(old.params))  # New layers get other values than the first.
            return
        short_traces = self._short_traces + 1 if self.passes < SHORT_TRACE else 0
        if short_traces >= MOST_SHORT_TRACES and not self._must_trace and old.trace:
            names = dict.fromkeys(change.name for change in old.trace.state.changes(quick=True))
            reason = f"{', '.join(names)} changes too often to trace it each time"
            self._fall_back(UntraceableError(self._setup.block_name, reason, "Make that value an input."))
        else:
            self._build(self._initial, self._seed, old.trace)
        self._short_traces = short_traces

    def compare_loss(self, batch: Batch) -> None:
        """Finish the comparison of a trace with its block, if that had to wait for the shapes of real labels."""
        try:
            _trials().compare_trace(self.model, self.model.params, batch)
        except UntraceableError as error:
            if self._must_trace:
                raise
            self._fall_back(error)
        self.awaits_labels = False

    def _build(self, initial: Initial, seed: int, old: Trace | None = None) -> None:
        if self._setup.trace is False:
            self._fall_back(None, initial, seed)
            return
        try:
            with gluon.restored_on_error(self._setup.parameters().values()), seeded(seed):
                trace = trace_block(self._setup)
                if old and trace.is_like(old):
                    old.state, self.passes = trace.state, 0
                    return
                model, values = traced_model(trace, initial, self.context)
                compared = not trace.has_own_code or _trials().compare_trace(model, model.params | values)
        except (UntraceableError, ShapeError) as error:
            if self._must_trace:
                raise
            self._fall_back(error, initial, seed)
            return
        assign(model.params, values)
        self._adopt(model)
        self.awaits_labels = not compared

    def _fall_back(self, failure: MXTrainError | None, initial: Initial | None = None, seed: int = 0) -> None:
        """Run the block under autograd."""
        shapes_failed = isinstance(failure, ShapeError)
        try:
            with gluon.restored_on_error(self._setup.parameters().values()), seeded(seed):
                model, values = untraced_model(
                    self._setup, initial or self._initial, self.context, _trials().give_shapes, shapes_failed
                )
                assign(model.params, values)
        except MXTrainError:
            if failure and shapes_failed:  # The shapes are at fault, and the graph's error names the layer.
                raise failure from None
            raise
        if failure is None:
            model.untraced_because = "It was made with trace=False; trace=True tells whether it can be traced."
        else:
            reason = failure.reason if isinstance(failure, UntraceableError) else f"Its graph can't be bound: {failure}"
            model.untraced_because = reason
            logger.warning("The block runs under autograd; a graph is faster. %s trace=False silences this.", reason)
        self._adopt(model)

    def _adopt(self, model: Model) -> None:
        self.model, self.passes, self.awaits_labels = model, 0, False
        self._structure = Contents(gluon.structure(self._setup.roots))
        self._hooked = self._setup.trace is None and bool(hooked_blocks(self._setup))
        parameters = () if model.traced else self._setup.parameters().values()
        self._deferred = [parameter for parameter in parameters if gluon.first_array(parameter) is None]
