"""The runner that calls a Gluon block and its loss as they are, under `mx.autograd`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.backends.autograd.calling import (
    NOT_RECORDED,
    Computed,
    Habits,
    as_node,
    compute,
    loss_value,
    observe_habits,
)
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.backends.autograd.hooks import BlockHooks, Fetcher, Waiter
from mxtrain.backends.device import DeviceRunner
from mxtrain.errors import InputError, mxnet_reason
from mxtrain.graph import kinds
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.nodes import Graph
from mxtrain.graph.objective import Outline, Target
from mxtrain.graph.shapes import Shape
from mxtrain.model.blocks import EagerBlock
from mxtrain.model.protocol import Batch, Outputs, Task, Values
from mxtrain.model.trials import maybe_written, unmarked
from mxtrain.params import Arrays
from mxtrain.runtime import eager, gluon, private
from mxtrain.runtime.contexts import reduces_on_device
from mxtrain.runtime.devices import forget_errors
from mxtrain.runtime.modes import CLASSIC, Seed, classic, like, seeded


class AutogradRunner(DeviceRunner):
    """During a pass the Parameters hold this runner's own handles on `params`, which decide what gets a gradient."""

    model: EagerBlock

    def __init__(
        self, model: EagerBlock, context: mx.Context, params: Arrays, first: AutogradRunner | None = None
    ) -> None:
        """`first` is the runner of the first device, which sees each batch before this one does."""
        super().__init__(model, context, params)
        self._first = first
        self._setup, self._blocks = model.setup, gluon.descendants(model.setup.roots)
        self._habits: Habits | None = None
        self._form: tuple[bool, int] | None = None  # Of the last call: whether as in training, and with how many inputs
        self._graphs: list[object] = []  # What the hybridized blocks had compiled after that call
        self._seed: Seed | None = None
        self._head_gradient = functools.lru_cache(16)(functools.partial(_filled, context))

    def _retrain(self, frozen: Collection[str]) -> None:
        self._handles = {name: self._handle(name) for name in self.params}
        self._substitution = eager.Substitution(
            (parameter, self._handles[name]) for name, parameter in self.model.all_parameters()
        )
        still = [name for name in self.model.auxiliary if name in frozen]
        self._frozen_statistics = {id(self._handles[name]) for name in still}
        self._frozen_graphs = []
        for block in self._blocks:
            if still and isinstance(block, mx.gluon.SymbolBlock):
                graph = Graph.parse(gluon.symbol_of(block))
                kinds.freeze_statistics(graph, still)
                self._frozen_graphs.append(eager.OtherGraph(block, graph.symbol()))
        hooks: dict[str, eager.Hook] = {
            name: self._seed_first for name in private.operator_names() if kinds.may_be_random(name)
        }
        if still:
            hooks |= dict.fromkeys(kinds.BATCH_NORMS, self._freeze_statistics)
        self._hooks = eager.OperatorHooks(hooks)
        self._corrector = Corrector(self._blocks, self._handles, self.grads, self.model.auxiliary)

    def _handle(self, name: str) -> NDArray:
        """A parameter's memory as the block expects it, marked for a gradient if it is trained."""
        own = gluon.first_array(self.model.parameters[name])
        handle = like(own, self.params[name].detach())
        if name in self.grads:
            with self._setup.numpy.entered():
                mx.autograd.mark_variables(handle, like(own, self.grads[name]))
        return handle

    def _seed_first(self, call: eager.Call) -> None:
        if self._seed and kinds.is_random(as_node(call)):
            self._seed.apply()
            if call.op == "Dropout":  # cuDNN's keeps a generator of its own, which is seeded once for the process.
                call.options["cudnn_off"] = True

    def _freeze_statistics(self, call: eager.Call) -> None:
        if id(call.inputs[kinds.RUNNING_MEAN]) in self._frozen_statistics:
            call.options["use_global_stats"] = True

    def launch(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        with self._errors_located(batch, task):
            wait = self._queue(batch, task)
        return self._errors_located(batch, task)(wait)

    @contextlib.contextmanager
    def _errors_located(self, batch: Batch, task: Task) -> Iterator[None]:
        """An operator fails some time after its call. Repeat the forward pass, and wait for each layer in turn."""
        try:
            yield
        except mx.MXNetError as error:
            waiter = Waiter()
            forget_errors()
            with (
                contextlib.suppress(mx.MXNetError),
                self._substitution,
                self._setup.numpy.entered(),
                self.context,
                unmarked(self._blocks, task.mode != "predict"),
                contextlib.closing(BlockHooks(waiter, self._setup.roots)) as hooks,
            ):
                compute(self._setup, batch, self.context, task.mode != "predict")
            forget_errors()
            failed = waiter.failed or hooks.failed
            if failed is None:
                raise
            where = f"Layer {failed.layer!r} ({failed.op})"
            raise type(error)(f"{where} failed in the forward pass: {mxnet_reason(error)}") from error

    def _queue(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        training = task.mode == "train"
        if task.mode != "predict" and not (self._habits and self._habits.settled):
            self._habits = self._first._habits if self._first else self._observe_habits(batch)
        habits = self._habits or Habits()
        as_in_training = training or (task.mode == "evaluate" and habits.validates_as_in_training)
        self._follow_form((as_in_training, len(batch.arrays.keys() & self.model.inputs.keys())))
        if training:
            self._statistics.take()
        self._seed = task.seed
        if habits.random and task.seed:
            task.seed.apply()

        recorded = habits.differentiates and task.mode != "predict"
        fetcher = Fetcher(task.fetch, self.params, self.grads if training else {})
        observers = [*task.observers, fetcher] if task.fetch else task.observers
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._entered(training, as_in_training, recorded))
            watching = [BlockHooks(observer, self._setup.roots) for observer in observers]
            for hooks in watching:
                stack.callback(hooks.close)
            computed = compute(self._setup, batch, self.context, task.mode != "predict", _shower(watching, task))
            self._graphs = eager.compiled_graphs(self._blocks)
            outline = self._outline(computed, habits, task)
            trained = self._backward(computed, habits, task, watching) if training else []
        return functools.partial(self._outputs, computed, outline, fetcher.values(), batch.rows, trained, training)

    def _observe_habits(self, batch: Batch) -> Habits:
        """From calls with copies of the running statistics, and random numbers that no step depends on."""
        written = maybe_written(self.model.parameters, self._blocks)
        copies = [(self.model.parameters[name], self._handles[name].copy()) for name in written]
        with seeded(0), self._substitution, eager.Substitution(copies), self.context:
            habits = observe_habits(self._setup, batch, self.context, [array for _, array in copies])
        self._plain_layouts()
        return habits

    def _follow_form(self, form: tuple[bool, int]) -> None:
        """A hybridized block keeps the branch and the number of inputs that it was first called with."""
        if self._first:  # It has just called the same blocks in the same form.
            return
        last, self._form = self._form, form
        branches = self._habits is not None and self._habits.branches
        # Another Session, or the user, may have made them compile the other branch.
        foreign = (branches or self._habits is None) and self._graphs != eager.compiled_graphs(self._blocks)
        if foreign or (form != last and (last is None or branches or form[1] != last[1])):
            eager.forget_graphs(self._blocks)

    @contextlib.contextmanager
    def _entered(self, training: bool, as_in_training: bool, recorded: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._substitution)
            stack.enter_context(self._setup.numpy.entered())
            stack.enter_context(self.context)
            stack.enter_context(mx.autograd.record(training) if training or recorded else mx.autograd.pause())
            stack.enter_context(self._corrector.installed(training))
            stack.enter_context(self._hooks.installed())
            if as_in_training and not training:
                stack.enter_context(eager.mode_answered(True))
            if training and self._frozen_statistics:  # The hook sees no operator of a hybridized block.
                stack.enter_context(eager.unhybridized(self._blocks))
                for graph in self._frozen_graphs:
                    stack.enter_context(graph)
            yield

    def _outline(self, computed: Computed, habits: Habits, task: Task) -> Outline:
        count = len(computed.outputs)
        names = [f"output{index}" for index in range(count)] if count > 1 else ["output"]
        single = all(loss.size == 1 for loss in computed.losses)
        gradient_sums = task.scaling.gradient_sums(habits.sums, single and habits.single)
        return Outline(names, [Target(index) for index in range(count)], habits.sums, gradient_sums, habits.splits)

    def _backward(self, computed: Computed, habits: Habits, task: Task, watching: Sequence[BlockHooks]) -> list[str]:
        if not computed.losses:
            raise InputError("The block has no loss to train on. Give the Session a loss=.")
        factors = [task.scaling.of_loss(_rows(loss), habits.sums) for loss in computed.losses]
        # Operators such as make_loss ignore the gradient from above, so their factor is applied afterwards.
        later = factors[0] if habits.has_heads or habits.custom else 1.0
        heads = [
            self._head_gradient(loss.shape, loss.dtype, factor / later)
            for loss, factor in zip(computed.losses, factors, strict=True)
        ]
        if self.grads or task.fetch:
            _differentiate(computed.losses, heads)
        for hooks in watching:
            hooks.show_gradients(later)
        # As with Trainer's ignore_stale_grad, a parameter that this pass didn't reach is not updated.
        trained = [name for name in self.grads if eager.take_fresh_gradient(self._handles[name])]
        with mx.autograd.pause(), CLASSIC.entered():
            if later != 1:
                for name in trained:
                    self.grads[name] *= later
            for name in self.grads.keys() - trained:
                self.grads[name][:] = 0
        return [name for name in trained if name not in self._corrector.fixed_gammas]

    def _outputs(
        self, computed: Computed, outline: Outline, fetched: Values, rows: int, trained: Sequence[str], training: bool
    ) -> Outputs:
        on_device = reduces_on_device(self.context)
        values: Values = {("output", index): classic(array) for index, array in enumerate(computed.outputs)}
        values = {slot: _kept(array, on_device) for slot, array in (values | fetched).items()}
        means = [loss_value(classic(loss).asnumpy()) for loss in computed.losses]
        if training and self._habits and self._habits.custom:  # Bring out its errors before any update.
            for name in trained:
                self.grads[name].wait_to_read()
        if not training:
            self._plain_layouts()
        loss = float(sum(means)) if means else None
        return Outputs(outline, values, rows, loss, rows if computed.positions is None else computed.positions, trained)

    def _plain_layouts(self) -> None:
        for array in self.params.values():
            private.plain_layout(array)

    def end_step(self) -> None:
        self._statistics.drop()


def _differentiate(losses: Sequence[NDArray], heads: Sequence[NDArray]) -> None:
    try:
        mx.autograd.backward(losses, heads)
    except mx.MXNetError as error:
        if NOT_RECORDED not in str(error):
            raise
        raise InputError(
            "The loss doesn't depend on any trained parameter. Look for asnumpy(), asscalar(), detach() or "
            "autograd.pause() between them."
        ) from error


def _rows(loss: NDArray) -> int:
    return (loss.shape or (1,))[0]


def _filled(context: mx.Context, shape: Shape, dtype: np.dtype, value: float) -> NDArray:
    with mx.autograd.pause():
        return mx.nd.full(shape, value, context, dtype)


def _kept(array: NDArray, on_device: bool) -> np.ndarray | NDArray:
    """A copy that the caller may keep: a block may return its input, or reuse its memory."""
    return array.detach().tostype("default") if on_device else array.asnumpy()


def _shower(watching: Sequence[BlockHooks], task: Task) -> Callable[[Origin, NDArray], NDArray]:
    """A function that shows each watcher an array that no block has made: an input, a label or a loss."""

    def show(origin: Origin, array: NDArray) -> NDArray:
        if origin.kind == "input" and task.mode == "train" and f"{origin.name}_backward" in task.fetch:
            array = watching[-1].probed(origin, array)
        for hooks in watching:
            if not hooks.knows(array):
                array = hooks.see(origin, array)
        return array

    return show
