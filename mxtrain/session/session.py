"""The Session: a net that is ready to train, predict and be scored."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, to_numpy
from mxtrain.errors import InputError, whole
from mxtrain.graph.calls import LossFunction
from mxtrain.graph.nets import BucketFunction, Mode
from mxtrain.graph.objective import require_head
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Inputs, Spec
from mxtrain.keys import Names, as_names
from mxtrain.model.blocks import BlockSetup, block_model
from mxtrain.model.initializers import Initial, Initializer
from mxtrain.model.model import Model, SymbolModel
from mxtrain.model.protocol import Batch, Outputs, Task
from mxtrain.optim.optimizers import Optimizer
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays, LoadReport, ParameterOwner, ParameterSource, assign, match
from mxtrain.runtime.modes import NumpyMode, Seed, exclusive, exclusively, seeded
from mxtrain.session import scoring
from mxtrain.session.accumulator import Accumulator
from mxtrain.session.batches import BatchLike, Reader
from mxtrain.session.choice import Backend, Contexts, Precision, place
from mxtrain.session.cluster import Cluster, is_job, join
from mxtrain.session.inference import evaluate_all, predict_all
from mxtrain.session.live import LiveModel, LiveParams
from mxtrain.session.results import Predictions, StepResult
from mxtrain.session.states import Carried, States
from mxtrain.session.watch import Watcher, require_finite

logger = logging.getLogger(__name__)


class Session(ParameterOwner):
    """A net, its parameters and its optimizer on one or several contexts. Any thread may call it.

    `net` is a Symbol, a function from bucket key to Symbol, or a Gluon block with a `loss`. `inputs` maps names to
    example shapes or Specs; later batches may differ. With `accumulate=N`, every Nth step updates, as though its N
    batches were one. `states` maps inputs to the tensors, or outputs' indices, that feed them from the batch before.
    With the `backend` "auto", PyTorch computes on a GPU that MXNet can't use, and for the `precision` "bfloat16".
    """

    def __init__(
        self,
        net: mx.sym.Symbol | mx.gluon.Block | BucketFunction,
        inputs: Inputs,
        *,
        labels: Names | Inputs | None = None,
        loss: LossFunction | None = None,
        optimizer: Optimizer | mx.optimizer.Optimizer | None = None,
        context: Contexts = "cpu",
        params: ParameterSource | None = None,
        initializers: Mapping[str, Initializer] | None = None,
        default_initializer: Initializer | None = None,
        frozen: Names = (),
        seed: int = 0,
        optimize: bool = True,
        lr_mult: Mapping[str, float] | None = None,
        wd_mult: Mapping[str, float] | None = None,
        accumulate: int = 1,
        bucket_key: Hashable = None,
        kvstore: str | None = None,
        trace: bool | None = None,
        states: Mapping[str, str | int] | None = None,
        backend: Backend = "auto",
        precision: Precision = None,
    ) -> None:
        self.seed: int = whole("seed", seed, 0)
        self.epochs: int = 0  # Completed by `fit`. It decides a Dataset's order, so a second `fit` goes on from there.
        self.watchers: list[Watcher] = []
        self._accumulate = whole("accumulate", accumulate, 1)
        self._place = functools.partial(place, backend=backend, precision=precision, distributed=is_job(kvstore))
        placement = self._place(context)
        self._updater = None if optimizer is None else Updater(optimizer)
        self._scaling = Scaling(rescaled=self._updater is not None and self._updater.rescale_grad is not None)
        initial, numpy = Initial(params, initializers or {}, default_initializer), NumpyMode.current()
        if trace not in (None, True, False) or not isinstance(states, Mapping | None):
            raise InputError(f"trace is True, False or None, and states a mapping; got {trace!r} and {states!r}.")

        with exclusively():
            if isinstance(net, mx.gluon.Block):
                setup = BlockSetup.read(net, inputs, labels, loss, numpy)
                self._model: Model = block_model(setup, trace, self._scaling, initial, self.seed, placement.home)
            elif loss is not None or trace is False:
                raise InputError(
                    "loss= is for Gluon blocks, and so is trace=. End a Symbol in a loss head, such as mx.sym.MakeLoss."
                )
            else:
                with seeded(self.seed):
                    self._model = SymbolModel(net, inputs, labels, states or (), bucket_key, initial, placement.home)
            placement = placement.suited_to(self._model)
            self._states = States(self._model, states or {})
            self._carried: dict[Mode, Carried] = {"train": {}, "predict": {}}
            self._reader = Reader(self._model, self._states.specs)
            multipliers = self._model.spelled_out(lr_mult), self._model.spelled_out(wd_mult)
            if self._updater:
                if loss is None:
                    require_head(self._model.training_graph)
                self._updater.lr_mult, self._updater.wd_mult = multipliers
            self._live = LiveModel(self._model, placement, frozen, self._updater, optimize)
            self.cluster: Cluster = join(kvstore, self.backend)
            self.cluster.broadcast(self._live.runner.params)
            self._accumulator = Accumulator(self.cluster, self._scaling)

    @property
    def symbol(self) -> mx.sym.Symbol:
        """The user's graph. For a block it is the traced forward pass, without the loss."""
        return self._model.net.symbol

    @property
    def block(self) -> mx.gluon.Block | None:
        return self._model.block

    @property
    def traced(self) -> bool:
        """Whether the net runs as a graph. A block that runs under autograd has no `symbol`."""
        return self._model.traced

    @property
    def bucketed(self) -> bool:
        """Whether the net is a function of a bucket key. `symbol` is then the first bucket's."""
        return self._model.bucketed

    @property
    def inputs(self) -> dict[str, Spec]:
        return dict(self._model.inputs)

    @property
    def labels(self) -> dict[str, Spec]:
        return dict(self._model.labels)

    @property
    def context(self) -> mx.Context:
        """The context that holds `params`: the first of `contexts` or, where PyTorch computes on a GPU, the CPU."""
        return self._live.placement.home

    @property
    def contexts(self) -> list[mx.Context]:
        """Where the net is computed."""
        return list(self._live.placement.contexts)

    @property
    def backend(self) -> str:
        """Which library computes the net: "mxnet" or "torch"."""
        return self._live.placement.backend

    @property
    def params(self) -> Arrays:
        """The live parameters and auxiliary states. What is written into them counts from the next call."""
        self._model.check()
        return LiveParams(self._live.runner.params)

    @params.setter
    def params(self, values: ParameterSource) -> None:
        self.set_params(values)

    @property
    def auxiliary(self) -> list[str]:
        """The names of the running statistics among `params`."""
        return list(self._model.auxiliary)

    @property
    def grads(self) -> Arrays:
        """The live gradients of the last step's mean loss, for the parameters that are trained."""
        return dict(self._live.runner.grads)

    @property
    @exclusive
    def trainable(self) -> list[str]:
        self._live.follow_block()
        return list(self._live.runner.grads)

    @property
    def frozen(self) -> list[str]:
        """The frozen parameters' names. Set it to names, layer names or regular expressions."""
        return list(self._live.frozen)

    @frozen.setter
    @exclusive
    def frozen(self, patterns: Names) -> None:
        self._live.freeze(patterns)

    @property
    def states(self) -> dict[str, np.ndarray]:
        """Copies of the states that the next step starts from. One that is still zero is left out."""
        return {name: to_numpy(value).copy() for name, value in self._carried["train"].items()}

    @states.setter
    def states(self, values: Mapping[str, Array]) -> None:
        self._carried["train"] = self._states.checked(values)

    def reset_states(self) -> None:
        """Make the next step and the next prediction start from zeros."""
        self._carried = {"train": {}, "predict": {}}

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            raise InputError(
                "This Session has no optimizer, so it can't train. Pass one, as in optimizer=mxtrain.Adam()."
            )
        return self._updater

    @property
    def has_optimizer(self) -> bool:
        return self._updater is not None

    @property
    def updates(self) -> int:
        return self._updater.updates if self._updater else 0

    @property
    def pending(self) -> int:
        """How many steps have accumulated gradients since the last update."""
        return self._accumulator.steps

    @property
    def learning_rate(self) -> float:
        """The rate of the next update. Setting it replaces the schedule."""
        return self.updater.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.updater.learning_rate = rate

    @exclusive
    def step(
        self, batch: BatchLike | None, *, metrics: scoring.Metrics = (), fetch: Names = (), update: bool = True
    ) -> StepResult:
        """Train on one batch, and update `metrics` from the same pass.

        `fetch` names inner tensors, or with "_backward" their gradients. With `update=False`, only `grads` changes.
        A distributed worker that has no rows for this step passes None.
        """
        self._live.follow_block()
        if update:
            self._check_can_learn()
        if batch is None and self.cluster.size > 1:
            self._learn(None)
            return StepResult(None)
        metrics, fetch = scoring.flatten(metrics), as_names(fetch)

        read = self._states.feed(self._reader.read(batch, "train"), self._carried["train"])
        with self._one_step() as seed:
            with self._undone_on_error():
                task = self._task("train", fetch, seed)
                outputs = self._live.run(read, task)
                self._check(read, task, outputs)
                carried = self._states.take(outputs, fetch)
                scoring.score(metrics, read, outputs, self.context, self.cluster.size)
            if update:
                self._carried["train"] = carried
                self._learn(outputs)
            else:
                self._live.runner.undo()
        return StepResult(outputs)

    @exclusive
    def flush(self) -> None:
        """Update now with the gradients that have accumulated, if any. `fit` does so at the end of each epoch."""
        if self.pending:
            self._update(self._accumulator.finish(self._live.runner))

    def discard(self) -> None:
        """Drop the gradients that have accumulated."""
        self._accumulator.clear()

    def predict(
        self, batch: BatchLike | Iterable[BatchLike], *, fetch: Names = (), progress: bool = False
    ) -> Predictions:
        """The outputs for a batch, or for all rows of a source, as NumPy arrays. `.fetched` has those of `fetch`."""
        if self._reader.is_source(batch):
            return predict_all(batch, functools.partial(self._predict, as_names(fetch), {"predict": {}}), progress)
        return self._predict(as_names(fetch), self._carried, batch)[1]

    def evaluate(
        self,
        batches: Iterable[BatchLike],
        metrics: scoring.Metrics,
        *,
        local: bool = False,
        training_outputs: bool = False,
    ) -> dict[str, float]:
        """Reset `metrics`, score them over `batches`, and return their values by name. States start at zero.

        Where a block returns other outputs in training, the loss and metrics with `from_logits` get those. With
        `training_outputs` all metrics do. In a distributed job every worker calls this, and all get the joint
        result. With `local`, one scores alone.
        """
        alike, cluster = training_outputs or not self._model.branches, Cluster() if local else self.cluster
        return evaluate_all(batches, scoring.flatten(metrics), alike, self._infer, self.context, cluster)

    @exclusive
    def set_params(self, values: ParameterSource, *, strict: bool = True) -> LoadReport:
        """Load parameters in any of MXNet's key styles. Without `strict`, load those that fit and report the rest."""
        model = self._model
        arrays, report = match(values, model.shapes, self.block, [*model.inputs, *model.labels, *model.zero_states])
        if strict:
            report.require_all()
        assign(self.params, arrays)
        logger.log(logging.INFO if report.loaded else logging.WARNING, "Loaded parameters: %s.", report)
        return report

    @exclusive
    def take_over(self, source: object, *, updates: int | None = None) -> None:
        """Go on from the optimizer's state and update count in a Module, a Trainer or an `mx.optimizer.Updater`."""
        self.updater.take_over(source, self.params, updates=updates)

    @exclusive
    def to(self, context: Contexts) -> Session:
        """Move the parameters and the optimizer's state."""
        self._model.check()
        placement = self._place(context).suited_to(self._model)
        if self.cluster.size > 1 and placement.backend != self.backend:
            raise InputError(f"A worker can't leave the {self.backend} backend. Make the Session on that context.")
        if self.pending:
            raise InputError(f"{self.pending} steps' gradients wait for an update. Call flush() before to().")
        self._live.move(placement)
        return self

    def summary(self) -> str:
        """A table of the layers, with their output shapes for the example inputs and their parameter counts."""
        return self._live.summary().text()

    def _repr_html_(self) -> str:
        return self._live.summary().html()

    def _check_can_learn(self) -> None:
        self.learning_rate  # noqa: B018  It raises if there is no optimizer, or the schedule gives no usable rate.
        if not self._live.runner.grads:
            raise InputError("Every parameter is frozen, so there is nothing to train.")

    @contextlib.contextmanager
    def _one_step(self) -> Iterator[Seed]:
        with Seed(self.seed, self.updates, self.pending, self.cluster.rank + 1) as seed, mx.autograd.pause():
            try:
                yield seed
            finally:
                self._live.runner.end_step()

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._live.runner.undo()
            raise

    def _task(self, mode: Mode, fetch: tuple[str, ...], seed: Seed | None = None) -> Task:
        observers = [watcher.before_pass(self, mode == "train") for watcher in self.watchers]
        fetch += tuple(name for name in self._states.fetch if name not in fetch)
        return Task(mode, self._scaling, fetch, [observer for observer in observers if observer], seed)

    def _check(self, batch: Batch, task: Task, outputs: Outputs) -> None:
        parts = max(min(len(self._live.placement.contexts), batch.rows), self._accumulate, self.cluster.size)
        if parts > 1 and not outputs.outline.splits:
            raise InputError(
                "The loss mixes a sum over the batch with other terms, so it can't be put together from the parts of a "
                "batch, on several devices or with accumulate. Use mean() for sum(), times the batch size if need be."
            )
        if checker := next((watcher for watcher in self.watchers if watcher.check_finite), None):
            require_finite(checker, self, self._live.runner, batch, task, outputs)

    def _infer(
        self, given: BatchLike, mode: Mode, carried: Carried, fetch: tuple[str, ...] = (), read_as: Mode = "evaluate"
    ) -> tuple[Batch, Outputs, Carried]:
        """A pass that doesn't train. Returns the batch as it was read, its outputs, and the next states."""
        self._model.check()
        batch = self._states.feed(self._reader.read(given, read_as), carried)
        outputs = self._live.run(batch, self._task(mode, fetch))
        return batch, outputs, self._states.take(outputs, fetch)

    @exclusive
    def _predict(
        self, fetch: tuple[str, ...], carried: dict[Mode, Carried], given: BatchLike
    ) -> tuple[Batch, Predictions]:
        batch, outputs, carried["predict"] = self._infer(given, "predict", carried["predict"], fetch, read_as="predict")
        result = StepResult(outputs)
        return batch, Predictions(result.outputs, result.fetched)

    def _learn(self, outputs: Outputs | None) -> None:
        if outputs is not None and self._accumulate == 1 and self.cluster.size == 1:
            self._update(outputs.trained)
            return
        self._accumulator.add(self._live.runner, outputs)
        if self.pending >= self._accumulate:
            self.flush()

    def _update(self, names: Sequence[str]) -> None:
        for watcher in self.watchers:
            watcher.before_update(self)
        with Seed(self.seed, self.updates) as seed:  # The same on every worker
            if isinstance(self.updater.optimizer, mx.optimizer.SGLD):
                seed.apply()
            self._live.update(self.updater, names)
