"""The runner that calls a Gluon block and its loss as they are, under `mx.autograd`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.arrays import Array
from mxtrain.backends.autograd.block_traits import BlockTraits, kept_values, terms_of
from mxtrain.backends.autograd.calling import NOT_RECORDED, Computed, Show, as_argument, compute
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.backends.autograd.hooks import BlockHooks, Fetcher
from mxtrain.backends.autograd.inspection import Inspector, Journal, Notes
from mxtrain.backends.device import DeviceRunner
from mxtrain.errors import InputError, listed
from mxtrain.graph import kinds, traits
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.nodes import Graph
from mxtrain.graph.objective import Outline, check_out_grad, out_grad_name
from mxtrain.graph.reduction import GIVEN, Term
from mxtrain.graph.shapes import Shape
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Task, Values
from mxtrain.params import Arrays
from mxtrain.runtime import eager, gluon, private
from mxtrain.runtime.contexts import reduces_on_device
from mxtrain.runtime.modes import CLASSIC, Result, classic, like


class AutogradRunner(DeviceRunner):
    """During a pass the Parameters hold this runner's own handles on `params`, which decide what gets a gradient."""

    def __init__(self, model: Model, context: mx.Context, params: Arrays, first: AutogradRunner | None = None) -> None:
        """`first` is the runner of the first device, which sees each batch before this one does."""
        super().__init__(model, context, params)
        self._setup, self._blocks = model.setup, gluon.descendants(model.setup.roots)
        self._is_first = first is None
        self._traits: BlockTraits = first._traits if first else BlockTraits(model.setup)
        self._watched: dict[int, NDArray] = {}  # The handles, by their keys
        self._journal = Journal(self._watched.get)
        self._can_undo = False
        self._head_gradient = functools.lru_cache(16)(functools.partial(_filled, context))

    def _follow_trainable(self, frozen: Collection[str]) -> None:
        self._handles = {name: self._handle(name) for name in self.params}
        self._watched = {eager.key_of(handle): handle for handle in self._handles.values()}
        # A wrapper, such as one that drops weights, may repeat a Parameter's name.
        owned = dict.fromkeys([*self.model.parameters.values(), *gluon.attribute_parameters(self._setup.roots)])
        self._substitution = eager.Substitution((p, self._handles[p.name]) for p in owned if p.name in self._handles)
        still = [name for name in self.model.auxiliary if name in frozen]
        self._frozen_statistics = {id(self._handles[name]) for name in still}
        self._frozen_graphs = []
        for block in self._blocks:
            if still and isinstance(block, mx.gluon.SymbolBlock):
                graph = Graph.parse(gluon.symbol_of(block))
                kinds.freeze_statistics(graph, still)
                self._frozen_graphs.append(eager.OtherGraph(block, graph.symbol()))
        hooks = dict.fromkeys(traits.BATCH_NORM if still else (), self._freeze_statistics)
        self._inspector = Inspector(hooks, lambda key: self._journal.note(key))
        self._corrector = Corrector(self._blocks, self._handles, self.grads)

    def _handle(self, name: str) -> NDArray:
        """A parameter's memory as the block expects it, marked for a gradient if it is trained."""
        own = gluon.first_array(self.model.parameters[name])
        handle = like(own, self.params[name].detach())
        if name in self.grads:
            with self._setup.numpy.entered():
                mx.autograd.mark_variables(handle, like(own, self.grads[name]))
        return handle

    def _freeze_statistics(self, call: eager.Call) -> None:
        if id(call.inputs[kinds.RUNNING_MEAN]) in self._frozen_statistics:
            call.options["use_global_stats"] = True

    def launch(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        if task.trial:
            with self._substitution:
                outputs = self._traits.trial(batch, task, self.context, self.params)
            self._plain_layouts()
            return lambda: outputs
        wait = self._undone_on_error(self._queue, batch, task)
        return functools.partial(self._undone_on_error, lambda *_: wait(), batch, task)

    def _undone_on_error(self, function: Callable[[Batch, Task], Result], batch: Batch, task: Task) -> Result:
        try:
            return function(batch, task)
        except BaseException as error:
            self.undo()
            if not isinstance(error, mx.MXNetError):
                raise
            with self._substitution:
                raise self._traits.located(error, batch, task.mode != "predict", self.context) from error

    def _queue(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        training, block_traits = task.mode == "train", self._traits
        if task.mode == "evaluate" and block_traits.validates_as_in_training is None:
            with self._substitution:
                block_traits.observe_validation(batch, self.context)
        as_in_training = training or (task.mode == "evaluate" and bool(block_traits.validates_as_in_training))
        if self._is_first:
            block_traits.follow_form(as_in_training, len(batch.arrays.keys() & self.model.inputs.keys()))
            block_traits.save_state()
        if training:
            self._statistics.take()
        self._journal, self._can_undo = Journal(self._watched.get), True
        if not (training or task.mode in block_traits.recorded):
            with contextlib.suppress(_NeedsRecording):
                return self._call(batch, task, as_in_training, recorded=False)
            block_traits.recorded.add(task.mode)
            self.undo()
        return self._call(batch, task, as_in_training, recorded=True)

    def _call(self, batch: Batch, task: Task, as_in_training: bool, recorded: bool) -> Callable[[], Outputs]:
        training = task.mode == "train"
        notes = Notes(task.seed, 0 if batch.usual_axis else batch.first_row or 0, recorded)
        fetcher = Fetcher(task.fetch, self.params, self.grads if training else {})
        observers = [*task.observers, fetcher] if task.fetch else task.observers
        with contextlib.ExitStack() as stack:
            self._enter(stack, notes, training, as_in_training, bool(observers))
            watching = [BlockHooks(observer, self._setup.roots) for observer in observers]
            for hooks in watching:
                stack.callback(hooks.close)
            try:
                computed = compute(
                    self._setup, batch, self.context, task.mode != "predict", _show_function(watching, task, notes)
                )
            except mx.MXNetError as error:  # It may call autograd.grad, as for a gradient penalty.
                if recorded or NOT_RECORDED not in str(error):
                    raise
                notes.needs_recording = True
            if notes.needs_recording and not recorded:
                raise _NeedsRecording
            notes.check_suspects(computed.losses or computed.outputs)
            terms = terms_of(computed, notes, batch)
            trained = self._backward(computed, terms, notes, batch, task, watching) if training else []
        if training and batch.first_row is not None:
            self._reject_written_parameters()
        outline = Outline.of_block(len(computed.outputs), terms)
        return functools.partial(self._outputs, computed, outline, fetcher.values(), notes, batch, trained, training)

    def _enter(
        self, stack: contextlib.ExitStack, notes: Notes, training: bool, as_in_training: bool, watched: bool
    ) -> None:
        block_traits, frozen = self._traits, training and bool(self._frozen_statistics)
        stack.enter_context(self._substitution)
        stack.enter_context(self._setup.numpy.entered())
        stack.enter_context(self.context)
        stack.enter_context(mx.autograd.record(training) if notes.recorded else mx.autograd.pause())
        stack.enter_context(self._corrector.installed())
        self._inspector.install(stack, notes, calls_graphs := block_traits.calls_graphs, block_traits.has_own_code)
        # Autograd's real mode would send the code down the wrong branch.
        answer = as_in_training if not training and (as_in_training or notes.recorded) else None
        if calls_graphs:
            stack.enter_context(block_traits.compiling(answer, watched or frozen))
        elif answer is not None:
            stack.enter_context(eager.mode_answered(answer))
        if frozen:  # The hook sees no operator of a hybridized block.
            stack.enter_context(eager.unhybridized(self._blocks))
            for graph in self._frozen_graphs:
                stack.enter_context(graph)

    def _reject_written_parameters(self) -> None:
        keys = self._journal.written
        names = [name for name, handle in self._handles.items() if eager.key_of(handle) in keys] if keys else []
        if written := [name for name in names if name not in self.model.auxiliary]:
            raise InputError(
                f"The block writes into {listed(written, 4)} during the pass, and each context would write its own "
                "rows' values. Use one context or, for running statistics, make them with differentiable=False."
            )

    def _backward(
        self,
        computed: Computed,
        terms: Sequence[Term],
        notes: Notes,
        batch: Batch,
        task: Task,
        watching: Sequence[BlockHooks],
    ) -> list[str]:
        if not terms:  # A pass for its outputs alone. The Session refuses to update from it.
            return []
        ends = [loss for index, loss in enumerate(computed.losses) if task.scaling.includes(index)]
        rows = [1 if any(loss is own for own in notes.normalised) else (loss.shape or (1,))[0] for loss in ends]
        factors = [task.scaling.of_loss(count) for count in rows]
        # Operators such as make_loss ignore the gradient from above, so their factor is applied afterwards.
        later = factors[0] if factors and (notes.has_heads or notes.custom) else 1.0
        heads = [self._head_gradient(loss.shape, loss.dtype, f / later) for loss, f in zip(ends, factors, strict=True)]
        steered = terms[-1] is GIVEN and task.scaling.includes(len(terms) - 1)
        for index, output in enumerate(computed.outputs if steered else ()):
            if (given := batch.arrays.get(out_grad_name(index))) is not None:
                check_out_grad(index, given.shape, classic(output).shape)
                ends.append(output)
                with mx.autograd.pause(), CLASSIC.entered():
                    heads.append(like(output, as_argument(given, self.context, CLASSIC).astype(output.dtype) / later))
        if self.grads or task.fetch:
            _differentiate(ends, heads)
        for hooks in watching:
            hooks.show_gradients(later)
        # As with Trainer's ignore_stale_grad, a parameter that this pass didn't reach is not updated.
        trained = [name for name in self.grads if eager.take_fresh_gradient(self._handles[name])]
        if later != 1 or len(trained) < len(self.grads):
            with mx.autograd.pause(), CLASSIC.entered():
                for name in trained if later != 1 else ():
                    self.grads[name] *= later
                for name in self.grads.keys() - trained:
                    self.grads[name][:] = 0
        return [name for name in trained if name not in self._corrector.fixed_gammas]

    def _outputs(
        self,
        computed: Computed,
        outline: Outline,
        fetched: Values,
        notes: Notes,
        batch: Batch,
        trained: Sequence[str],
        training: bool,
    ) -> Outputs:
        outputs = kept_values(computed, outline, fetched, batch.rows, reduces_on_device(self.context))
        if training and notes.custom:  # Bring out its errors before any update.
            for name in trained:
                self.grads[name].wait_to_read()
        if not training:
            self._plain_layouts()
            self.end_step()
        outputs.trained = trained
        return outputs

    def _plain_layouts(self) -> None:
        for array in self.params.values():
            private.plain_layout(array)

    def undo(self) -> None:
        if self._can_undo:
            self._journal.undo()
            if self._is_first:
                self._traits.restore_state()
        super().undo()

    def end_step(self) -> None:
        self._statistics.drop()
        self._can_undo = False


class _NeedsRecording(Exception):
    """A pass that doesn't train needs gradients all the same."""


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


def _filled(context: mx.Context, shape: Shape, dtype: np.dtype, value: float) -> NDArray:
    with mx.autograd.pause():
        return mx.nd.full(shape, value, context, dtype)


def _show_function(watching: Sequence[BlockHooks], task: Task, notes: Notes) -> Show:
    """A function that shows each watcher an array that no block has made: an input, a label or a loss."""

    def show(origin: Origin, array: NDArray, source: Array | None) -> NDArray:
        if origin.kind == "input" and task.mode == "train" and f"{origin.name}_backward" in task.fetch:
            array = watching[-1].probed(origin, array)
        for hooks in watching:
            if not hooks.knows(array):
                array = hooks.see(origin, array)
        if source is not None:
            notes.inputs[eager.key_of(array)] = origin.name, array, source
        return array

    return show
