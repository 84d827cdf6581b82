"""The Session: a net that is ready to train, predict and be scored."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Concatenate

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, ArrayLike, to_numpy
from mxtrain.errors import InputError, listed, whole
from mxtrain.graph.calls import LossFunction
from mxtrain.graph.objective import Mode
from mxtrain.graph.reduction import Reduction
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Inputs, Spec
from mxtrain.keys import Names, as_names
from mxtrain.model.initializers import Initial, Initializer
from mxtrain.model.model import BucketFunction, Model
from mxtrain.model.protocol import Batch, Outputs, Task
from mxtrain.model.setup import BlockSetup
from mxtrain.model.symbols import symbol_model
from mxtrain.optim.optimizers import Optimizer
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays, LoadReport, ParameterOwner, ParameterSource, assign, match
from mxtrain.runtime import gluon
from mxtrain.runtime.flow import in_custom_operator
from mxtrain.runtime.modes import Arguments, NumpyMode, Result, Seed, exclusively, seeded
from mxtrain.session import scoring, updates
from mxtrain.session.accumulator import Accumulator, Part
from mxtrain.session.batches import BatchLike, Reader
from mxtrain.session.choice import Backend, Contexts, Placement, Precision, place, runner_for
from mxtrain.session.cluster import Cluster, is_job, join
from mxtrain.session.guard import Guard
from mxtrain.session.inference import evaluate_all, predict_all
from mxtrain.session.live_params import LiveParams
from mxtrain.session.results import Predictions, StepResult
from mxtrain.session.splitting import Splitter
from mxtrain.session.states import Carried, States
from mxtrain.session.watch import Watcher, require_finite

logger = logging.getLogger(__name__)


def _in_turn(
    method: Callable[Concatenate[Session, Arguments], Result],
) -> Callable[Concatenate[Session, Arguments], Result]:
    """Run a method under the process's lock."""

    @functools.wraps(method)
    def guarded(self: Session, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if in_custom_operator():
            raise InputError("A CustomOp or a Function's backward can't call a Session: each would wait for the other.")
        with exclusively():
            if self._busy:  # A hook, a metric or a watcher has called back.
                return method(self, *args, **kwargs)
            self._busy = True
            try:
                return method(self, *args, **kwargs)
            finally:
                self._busy = False

    return guarded


class Session(ParameterOwner):
    """A net, its parameters and its optimizer on one or several contexts. Any thread may call it.

    `net` is a Symbol, a function from bucket key to Symbol, or a Gluon block with a `loss`. `inputs` maps names to
    example shapes or Specs; later batches may differ. With `accumulate=N`, every Nth step updates, as though its N
    batches were one. `reduction` says whether the loss is a "sum" or a "mean" over the batch, where a split batch needs
    that and it can't be verified. `states` maps inputs to the tensors, or outputs' indices, that feed them next.
    With the `backend` "auto", PyTorch computes on a GPU that MXNet can't use, for the `precision` "bfloat16", and
    with `compile`, which hands each pass to `torch.compile`.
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
        reduction: Reduction | None = None,
        bucket_key: Hashable = None,
        kvstore: str | None = None,
        trace: bool | None = None,
        states: Mapping[str, str | int] | None = None,
        backend: Backend = "auto",
        precision: Precision = None,
        compile: bool = False,
    ) -> None:
        self.seed: int = whole("seed", seed, 0)
        self.epochs: int = 0  # Completed by `fit`. It decides a Dataset's order, so a second `fit` goes on from there.
        self.watchers: list[Watcher] = []
        self._accumulate = whole("accumulate", accumulate, 1)
        self._place = functools.partial(
            place, backend=backend, precision=precision, compile=compile, distributed=is_job(kvstore)
        )
        placement = self._place(context)
        self._updater = None if optimizer is None else Updater(optimizer)
        self._scaling = Scaling(rescaled=self._updater is not None and self._updater.rescale_grad is not None)
        initial, numpy = Initial(params, initializers or {}, default_initializer), NumpyMode.current()
        if trace not in (None, True, False) or not isinstance(states, Mapping | None):
            raise InputError(f"trace is True, False or None, and states a mapping; got {trace!r} and {states!r}.")
        if reduction not in (None, "sum", "mean"):
            raise InputError(f"reduction is 'sum', 'mean' or None; got {reduction!r}.")
        self._reduction, self._optimize, self._state_sources = reduction, optimize, states or {}
        self._carried: dict[Mode, Carried] = {"train": {}, "predict": {}}
        self._guard: Guard | None = None
        self._busy = False

        with exclusively():
            if isinstance(net, mx.gluon.Block):
                setup = BlockSetup.read(net, inputs, labels, loss, numpy, trace, self._scaling, self.has_optimizer)
                self._guard = Guard(setup, initial, self.seed, placement.home)
                model = self._guard.model
            elif loss is not None or trace is False:
                raise InputError(
                    "loss= is for Gluon blocks, and so is trace=. End a Symbol in a loss head, such as mx.sym.MakeLoss."
                )
            else:
                with seeded(self.seed):
                    model = symbol_model(net, inputs, labels, states or (), bucket_key, initial, placement.home)
            model.frozen = model.select(frozen)
            multipliers = model.factors_by_name(lr_mult), model.factors_by_name(wd_mult)
            if self._updater:
                self._updater.lr_mult, self._updater.wd_mult = multipliers
            self._connect(model, placement.suited_to(model))
            self.cluster: Cluster = join(kvstore, self.backend)
            self.cluster.broadcast(model.params)
            self._unshared: list[str] = []  # New parameters, of which the workers may have different values
            self._accumulator = Accumulator(self.cluster, self._scaling.rescaled)

    @property
    def symbol(self) -> mx.sym.Symbol:
        """The user's graph. For a block it is the traced forward pass, without the loss."""
        return self._current().symbol

    @property
    def block(self) -> mx.gluon.Block | None:
        return self._model.block

    @property
    def traced(self) -> bool:
        """Whether the net runs as a graph. A block that runs under autograd has no `symbol`."""
        return self._current().traced

    @property
    def bucketed(self) -> bool:
        """Whether the net is a function of a bucket key. `symbol` is then the first bucket's."""
        return self._model.bucket_function is not None

    @property
    def inputs(self) -> dict[str, Spec]:
        return dict(self._model.inputs)

    @property
    def labels(self) -> dict[str, Spec]:
        return dict(self._model.labels)

    @property
    def context(self) -> mx.Context:
        """The context that holds `params`: the first of `contexts`."""
        return self._placement.home

    @property
    def contexts(self) -> list[mx.Context]:
        """Where the net is computed."""
        return list(self._placement.contexts)

    @property
    def backend(self) -> str:
        """Which library computes the net: "mxnet" or "torch"."""
        return self._placement.backend

    @property
    def params(self) -> Arrays:
        """The live parameters and auxiliary states. What is written into them counts from the next call."""
        return LiveParams(self._current(parameters_only=True).params)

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
        return dict(self._runner.grads)

    @property
    def trainable(self) -> list[str]:
        self._current(parameters_only=True)
        return list(self._runner.grads)

    @property
    def frozen(self) -> list[str]:
        """The frozen parameters' names. Set it to names, layer names or regular expressions."""
        return list(self._model.frozen)

    @frozen.setter
    @_in_turn
    def frozen(self, patterns: Names) -> None:
        self._follow_block(parameters_only=True)
        self._model.frozen = self._model.select(patterns)
        self._runner.train_only(self._model.trainable(), set(self._model.frozen))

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

    @_in_turn
    def step(
        self,
        batch: BatchLike | None,
        *,
        metrics: scoring.Metrics = (),
        fetch: Names = (),
        update: bool = True,
        out_grads: ArrayLike | Sequence[ArrayLike | None] | None = None,
    ) -> StepResult:
        """Train on one batch, and update `metrics` from the same pass.

        `fetch` names inner tensors, or with "_backward" their gradients. With `update=False`, only `grads` changes.
        `out_grads` has a gradient, or None, for each output, as in `Module.backward`; they add to the loss's, if any.
        A distributed worker that has no rows for this step passes None.
        """
        self._follow_block()
        if update:
            self._check_can_learn()
        if batch is None and self.cluster.size > 1:
            self._accumulate_gradients((), 0, ())
            return StepResult(None)
        metrics, fetch = scoring.flatten(metrics), as_names(fetch)
        given = out_grads if isinstance(out_grads, list | tuple) else () if out_grads is None else [out_grads]
        read = self._read(batch, "train", self._carried["train"], given)
        if update and not (self._model.has_loss or read.has_out_grads):
            raise self._model.missing_loss()
        accumulates = update and (self._accumulate > 1 or self.cluster.size > 1)

        with Seed(self.seed, self.updates, self.pending, self.cluster.rank + 1) as seed, mx.autograd.pause():
            try:
                task = self._task("train", fetch, seed)
                outputs, parts = self._run(read, task, accumulates)
                if given and len(given) != len(names := outputs.outline.output_names):
                    raise InputError(f"out_grads has {len(given)} entries, but the outputs are: {listed(names)}.")
                if self.watchers:
                    require_finite(self, self._runner, read, task, outputs)
                carried = self._states.take(outputs, fetch)
                with scoring.scored(metrics, read, outputs, self.context, self._loss_totals):
                    if accumulates:
                        self._accumulate_gradients(outputs.trained, read.rows, parts)
                    elif update:
                        self._update(outputs.trained)
                    else:
                        self._runner.undo()
            except BaseException:
                self._runner.undo()
                raise
            finally:
                self._runner.end_step()
        if update:
            self._carried["train"] = carried
        return StepResult(outputs)

    @_in_turn
    def flush(self) -> None:
        """Update now with the gradients that have accumulated, if any. `fit` does so at the end of each epoch."""
        if self.pending:
            self.learning_rate  # noqa: B018  If the schedule gives no usable rate, the gradients must not be lost.
            self._update(self._accumulator.finish(self._runner))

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
        `training_outputs` all metrics do. Batches that lack the training targets have no loss, and the other metrics
        get `predict`'s outputs. In a distributed job every worker calls this, and all get the joint result. With
        `local`, one scores alone.
        """
        flat, cluster = scoring.flatten(metrics), Cluster() if local else self.cluster
        score = functools.partial(self._score, flat, training_outputs, cluster.size, {"evaluate": {}, "predict": {}})
        return evaluate_all(batches, flat, score, cluster)

    @_in_turn
    def set_params(self, values: ParameterSource, *, strict: bool = True) -> LoadReport:
        """Load parameters in any of MXNet's key styles. Without `strict`, load those that fit and report the rest."""
        self._follow_block(parameters_only=True)
        model = self._model
        arrays, report = match(values, model.shapes, self.block, [*model.inputs, *model.labels, *model.zero_states])
        if strict:
            report.require_all()
        assign(model.params, arrays)
        logger.log(logging.INFO if report.loaded else logging.WARNING, "Loaded parameters: %s.", report)
        return report

    @_in_turn
    def take_over(self, source: object, *, updates: int | None = None) -> None:
        """Go on from the optimizer's state and update count in a Module, a Trainer or an `mx.optimizer.Updater`."""
        self._follow_block(parameters_only=True)
        self.updater.take_over(source, self.params, updates=updates)

    @_in_turn
    def to(self, context: Contexts) -> Session:
        """Move the parameters and the optimizer's state."""
        self._follow_block()
        placement = self._place(context).suited_to(self._model)
        if self.cluster.size > 1 and placement.backend != self.backend:
            raise InputError(f"A worker can't leave the {self.backend} backend. Make the Session on that context.")
        if self.pending:
            raise InputError(f"{self.pending} steps' gradients wait for an update. Call flush() before to().")
        self._model.move(placement.home)
        if self._updater:
            self._updater.to(placement.home)
        self._connect(self._model, placement)
        return self

    @_in_turn
    def summary(self) -> str:
        """A table of the layers, with their output shapes for the example inputs and their parameter counts."""
        self._follow_block()
        return self._model.summary().text()

    @_in_turn
    def _repr_html_(self) -> str:
        self._follow_block()
        return self._model.summary().html()

    def _connect(self, model: Model, placement: Placement) -> None:
        """Make all that depends on the model or on its devices."""
        states, runner = States(model, self._state_sources), runner_for(model, placement, self._optimize)
        self._model, self._placement, self._runner = model, placement, runner
        self._states, self._reader = states, Reader(model, states.specs)
        self._splitter = Splitter(model, runner, self._reduction, placement)
        self._settings = gluon.settings(model.parameters.values())
        runner.train_only(model.trainable(), set(model.frozen))
        if self._updater:
            self._updater.follow(model.symbol if model.block is None else model.block, model.params)
            self._updater.set_defaults(*model.multipliers())
        if self._guard:
            self._guard.context, self._guard.needs_graph = placement.home, placement.needs_graph

    def _current(self, parameters_only: bool = False) -> Model:
        """The model, for a property. During a call it is the one that the call began with."""
        if self._guard and not self._busy:
            _in_turn(Session._follow_block)(self, parameters_only)
        return self._model

    def _follow_block(self, parameters_only: bool = False) -> None:
        """Take in the user's changes to a block: to its Python, its children and its Parameters' settings."""
        guard, model = self._guard, self._model
        if guard is None:
            return
        model.check_sharing()
        if guard.take_late_parameters():
            self._connect(model, self._placement)
        if not guard.is_current(parameters_only):
            guard.renew()
        self._take_model(guard.model)
        model = self._model
        if (settings := gluon.settings(model.parameters.values())) != self._settings:
            self._settings = settings
            if self._updater:
                self._updater.set_defaults(*model.multipliers())
            if model.trainable() != list(self._runner.grads):
                self._runner.train_only(model.trainable(), set(model.frozen))

    def _take_model(self, model: Model) -> None:
        """Go on with a block's new model. A Parameter that has left the block takes its optimizer's state along."""
        old = self._model
        if model is old:
            return
        placement = self._placement.suited_to(model)
        kept = [name for name, parameter in model.parameters.items() if old.parameters.get(name) is parameter]
        if self._updater and len(kept) < len(old.parameters):
            updates.keep_only(self._updater, {name: model.params[name] for name in kept}, old.params)
        model.frozen = [name for name in old.frozen if name in model.params]
        self._unshared += [name for name in model.params if name not in kept]
        self._connect(model, placement)

    def _check_can_learn(self) -> None:
        if not (self.updater and self._runner.grads):
            raise InputError("Every parameter is frozen, so there is nothing to train.")
        if self._unshared:
            self.cluster.broadcast(
                {name: array for name, array in self._model.params.items() if name in self._unshared}
            )
            self._unshared = []

    def _read(
        self, given: BatchLike, mode: Mode, carried: Carried, out_grads: Sequence[ArrayLike | None] = ()
    ) -> Batch:
        reader = self._reader
        batch = reader.read_with_gradients(given, out_grads) if out_grads else reader.read(given, mode)
        batch = self._states.feed(batch, carried)
        if self._guard and self._guard.awaits_labels and mode != "predict":
            self._check_values(batch, Task(mode, self._scaling))
            self._guard.compare_loss(batch)
            self._take_model(self._guard.model)
            return self._read(given, mode, carried, out_grads)
        return batch

    def _task(self, mode: Mode, fetch: tuple[str, ...], seed: Seed | None = None) -> Task:
        if self._states.fetch:
            fetch += tuple(name for name in self._states.fetch if name not in fetch)
        if not self.watchers:
            return Task(mode, self._scaling, fetch, (), seed)
        observers = [watcher.before_pass(self, mode == "train") for watcher in self.watchers]
        checked = mode == "train" and any(watcher.check_finite for watcher in self.watchers)
        return Task(mode, self._scaling, fetch, [observer for observer in observers if observer], seed, checked=checked)

    def _check_values(self, batch: Batch, task: Task) -> None:
        """Refuse labels and ids that the graph can't take. Without a graph, each call is checked as it is made."""
        for check in self._model.checks(task.request(batch)) if self._model.traced else ():
            check.check(batch.arrays)

    def _run(self, batch: Batch, task: Task, accumulates: bool = False) -> tuple[Outputs, Sequence[Part]]:
        """One pass. If it `accumulates`, its gradient comes back in parts too."""
        self._check_values(batch, task)
        on_several = batch.rows > 1 and len(self._placement.contexts) > 1
        parts: Sequence[Part] = ()
        if task.mode == "train" and (accumulates or on_several):
            outputs, parts = self._splitter.train(batch, task, self._scaling.rescaled and self._accumulate == 1)
        elif task.mode == "evaluate" and on_several:
            outputs = self._runner.run(batch, self._splitter.for_evaluation(batch, task))
        else:
            outputs = self._runner.run(batch, task)
        if self._guard:
            self._guard.passes += 1
            if self._guard.take_late_parameters():  # The pass is repeated, with a runner that knows them.
                self._runner.undo()
                self._connect(self._model, self._placement)
                return self._run(batch, task, accumulates)
        return outputs, parts

    def _loss_totals(self, batch: Batch, outputs: Outputs) -> tuple[float, float]:
        return self._splitter.loss_totals(batch, outputs, self.cluster.size)

    @_in_turn
    def _predict(
        self, fetch: tuple[str, ...], carried: dict[Mode, Carried], given: BatchLike
    ) -> tuple[Batch, Predictions]:
        self._follow_block()
        batch = self._read(given, "predict", carried["predict"])
        outputs = self._run(batch, self._task("predict", fetch))[0]
        carried["predict"] = self._states.take(outputs, fetch)
        result = StepResult(outputs)
        return batch, Predictions(result.outputs, result.fetched)

    @_in_turn
    def _score(
        self,
        metrics: list[mx.metric.EvalMetric],
        training_outputs: bool,
        workers: int,
        carried: dict[Mode, Carried],
        given: BatchLike,
    ) -> tuple[int, bool]:
        """Score one batch. Returns its rows, and whether it had the training targets."""
        self._follow_block()
        branches, groups = self._model.branches, dict[Mode, list[mx.metric.EvalMetric]]()
        if self._reader.lacks_targets(given) and (usable := scoring.without_targets(metrics, branches)):
            groups["predict"] = usable
        has_targets = not groups
        for mode, group in (groups or scoring.by_mode(metrics, training_outputs or not branches)).items():
            if has_targets:
                batch = labels = self._read(given, "evaluate", carried[mode])
            else:
                batch, labels = self._reader.read_apart(given)
                self._states.feed(batch, carried[mode])
            outputs = self._run(batch, self._task(mode, ()))[0]
            carried[mode] = self._states.take(outputs, ())
            loss_totals = functools.partial(self._splitter.loss_totals, workers=workers)
            with scoring.scored(group, labels, outputs, self.context, loss_totals):
                pass
        return batch.rows, has_targets

    def _accumulate_gradients(self, names: Sequence[str], rows: int, parts: Sequence[Part]) -> None:
        is_last = self.pending + 1 >= self._accumulate
        if is_last:
            self.learning_rate  # noqa: B018  If the schedule gives no usable rate, the batch must not be added.
        self._accumulator.add(self._runner, names, rows, parts)
        if is_last:
            self._update(self._accumulator.finish(self._runner))

    def _update(self, names: Sequence[str]) -> None:
        """Update these parameters, except the gammas that a BatchNorm's `fix_gamma` defines as 1."""
        for watcher in self.watchers:
            watcher.before_update(self)
        updates.apply(self._runner, self.updater, [n for n in names if n not in self._model.fixed_gammas], self.seed)
