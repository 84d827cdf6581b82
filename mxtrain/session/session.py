"""The Session: a net that is ready to train, predict and be scored."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence

import mxnet as mx

from mxtrain.arrays import ArrayLike
from mxtrain.errors import InputError, listed, whole
from mxtrain.graph.calls import LossFunction
from mxtrain.graph.objective import Mode
from mxtrain.graph.reduction import Reduction
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Inputs
from mxtrain.keys import Names, as_names
from mxtrain.model.initializers import Initial, Initializer
from mxtrain.model.model import BucketFunction
from mxtrain.model.protocol import Batch, Outputs, Task
from mxtrain.model.setup import BlockSetup
from mxtrain.model.symbols import symbol_model
from mxtrain.optim.optimizers import Optimizer
from mxtrain.optim.updater import Updater
from mxtrain.params import ParameterSource
from mxtrain.runtime.modes import NumpyMode, Seed, exclusively, seeded
from mxtrain.session import scoring
from mxtrain.session.accumulator import Accumulator, Part
from mxtrain.session.base import SessionBase, locked
from mxtrain.session.batches import BatchLike
from mxtrain.session.choice import Backend, Contexts, Precision, place
from mxtrain.session.cluster import Cluster, is_job, join
from mxtrain.session.guard import Guard
from mxtrain.session.inference import evaluate_all, predict_all
from mxtrain.session.results import Predictions, StepResult
from mxtrain.session.states import Carried
from mxtrain.session.watch import Watcher, require_finite


class Session(SessionBase):
    """A net, its parameters and its optimizer on one or several contexts. Any thread may call it.

    `net` is a Symbol, a function from bucket key to Symbol, or a Gluon block with a `loss`. `inputs` maps names to
    example shapes or Specs; later batches may differ. With `accumulate=N`, every Nth step updates, as though its N
    batches were one. `reduction` says whether the loss is a "sum" or a "mean" over the batch, where a split batch needs
    that and it can't be verified. `states` maps inputs to the tensors, or outputs' indices, that feed them next.
    With the `backend` "auto", PyTorch computes on a GPU that MXNet can't use, for the `precision` "bfloat16", and
    with `compile`, which hands each pass to `torch.compile`.

    An input's dtype is its Spec's, the graph's, or float32. A whole number that the conversion would change, such as an
    id above 2^24 in float32, is refused. An `mx.init` object as `default_initializer` keeps MXNet's rule that biases
    and betas are 0 and gammas 1. A variable with an unregistered custom initializer, or a `gluon.Constant` in a loaded
    graph, needs its value in `params` or `initializers`.

    If the batch size changes, rows keep their states by position, and further rows start at zero. A state's batch axis
    is one as long as the example's rows: axis 1 of three, as in an RNN, or else the first. A nested state, such as an
    LSTM's `[h, c]`, takes that many outputs in a row.

    Each context keeps up to 32 executors for different shapes, and fewer if their inputs and RNN workspaces take over
    about 256 MiB. A head inside another loss gives its own gradient, and its value counts only as part of that loss.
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
        super().__init__(None if optimizer is None else Updater(optimizer), reduction, optimize, states or {})
        self._scaling = Scaling(rescaled=self._updater is not None and self._updater.rescale_grad is not None)
        initial, numpy = Initial(params, initializers or {}, default_initializer), NumpyMode.current()
        if trace not in (None, True, False) or not isinstance(states, Mapping | None):
            raise InputError(f"trace is True, False or None, and states a mapping; got {trace!r} and {states!r}.")
        if reduction not in (None, "sum", "mean"):
            raise InputError(f"reduction is 'sum', 'mean' or None; got {reduction!r}.")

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
            self._connect(model, placement.checked_for(model))
            self.cluster: Cluster = join(kvstore, self.backend)
            self.cluster.broadcast(model.params)
            self._accumulator = Accumulator(self.cluster, self._scaling.rescaled)

    @property
    def pending(self) -> int:
        """How many steps have accumulated gradients since the last update."""
        return self._accumulator.steps

    @locked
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
                    require_finite(self, self.watchers, self._runner, read, task, outputs)
                carried = self._states.take(outputs, fetch)
                with scoring.scored(metrics, read, outputs, self._model, self.context, self._loss_totals):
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

    @locked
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
        """The outputs for a batch, or for all rows of a source, as NumPy arrays. `.fetched` has those of `fetch`.

        A source is an iterator, a DataLoader, a batched Dataset, a generator, or a list of tuples, mappings or
        DataBatches. A list of bare arrays is one batch; `iter(arrays)` makes it a source. A source's states start at
        zero. An output that needs a label is empty unless the batch has it.

        Outputs are joined along their batch axis, as a masked array if they differ in another size. One with no batch
        axis is returned once if all batches agree, and is otherwise stacked. One with two raises ShapeError. If the
        shapes don't show the batch axis, one batch is predicted again with another number of rows.
        """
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

        BatchNorm and Dropout are always in inference mode. A block's training branch that draws random numbers or
        updates a state is not used, unless its outputs differ in number or shape from the other branch's. `fit`
        validates with `training_outputs`.
        """
        flat, cluster = scoring.flatten(metrics), Cluster() if local else self.cluster
        score = functools.partial(self._score, flat, training_outputs, cluster.size, {"evaluate": {}, "predict": {}})
        return evaluate_all(batches, flat, score, cluster)

    @locked
    def to(self, context: Contexts) -> Session:
        """Move the parameters and the optimizer's state."""
        self._follow_block()
        placement = self._place(context).checked_for(self._model)
        if self.cluster.size > 1 and placement.backend != self.backend:
            raise InputError(f"A worker can't leave the {self.backend} backend. Make the Session on that context.")
        if self.pending:
            raise InputError(f"{self.pending} steps' gradients wait for an update. Call flush() before to().")
        self._model.move(placement.home)
        if self._updater:
            self._updater.to(placement.home)
        self._connect(self._model, placement)
        return self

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
            check.check(ChainMap(batch.arrays, self._model.params))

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

    @locked
    def _predict(
        self, fetch: tuple[str, ...], carried: dict[Mode, Carried], given: BatchLike
    ) -> tuple[Batch, Predictions]:
        self._follow_block()
        batch = self._read(given, "predict", carried["predict"])
        outputs = self._run(batch, self._task("predict", fetch))[0]
        carried["predict"] = self._states.take(outputs, fetch)
        result = StepResult(outputs)
        return batch, Predictions(result.outputs, result.fetched)

    @locked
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
                batch, labels = self._reader.read_validation_batch(given)
                self._states.feed(batch, carried[mode])
            outputs = self._run(batch, self._task(mode, ()))[0]
            carried[mode] = self._states.take(outputs, ())
            loss_totals = functools.partial(self._splitter.loss_totals, workers=workers)
            with scoring.scored(group, labels, outputs, self._model, self.context, loss_totals):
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
        with self.updater.seeded(self.seed):
            self._runner.update(self.updater, [name for name in names if name not in self._model.fixed_gammas])
