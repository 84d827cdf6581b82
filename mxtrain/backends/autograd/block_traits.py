"""What the runners of an untraced block learn about it as they call it, and their trial calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.arrays import Array
from mxtrain.backends.autograd.calling import NOT_RECORDED, Computed, compute, loss_value
from mxtrain.backends.autograd.hooks import BlockHooks, Fetcher, Waiter
from mxtrain.backends.autograd.inspection import Inspector, Notes
from mxtrain.backends.autograd.tape import Tape
from mxtrain.backends.autograd.trials import without_side_effects
from mxtrain.errors import mxnet_reason
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.objective import Mode, Outline, Slot
from mxtrain.graph.reduction import GIVEN, Count, Term
from mxtrain.model.protocol import Batch, Observer, OperatorError, Outputs, Task, Values
from mxtrain.model.setup import BlockSetup
from mxtrain.params import Arrays
from mxtrain.runtime import eager, gluon
from mxtrain.runtime.devices import forget_errors
from mxtrain.runtime.flow import users_line
from mxtrain.runtime.modes import classic
from mxtrain.runtime.places import Generator
from mxtrain.runtime.reachable import PythonState, is_stock


def terms_of(computed: Computed, notes: Notes, batch: Batch) -> list[Term]:
    terms, masked = [], computed.positions is not None
    for index, loss in enumerate(computed.losses):
        single = loss.size == 1
        per_row = not single and (masked or loss.shape[0] % batch.rows == 0)
        normalised = single or any(loss is own for own in notes.normalised)
        terms.append(Term(f"loss{index}", per_row, Count(0) if masked else None, normalised=normalised))
    return [*terms, GIVEN] if batch.has_out_grads else terms


def kept_values(computed: Computed, outline: Outline, fetched: Values, rows: int, on_device: bool) -> Outputs:
    """With copies that the caller may keep: a block may return its input, or reuse its memory."""
    arrays: dict[Slot, NDArray] = {("output", index): classic(array) for index, array in enumerate(computed.outputs)}
    arrays |= fetched
    values = {
        slot: array.detach().tostype("default") if on_device else array.asnumpy() for slot, array in arrays.items()
    }
    losses: list[float | None] = [loss_value(classic(loss).asnumpy()) for loss in computed.losses]
    counts = [computed.positions] * len(losses)
    return Outputs(outline, values, rows, losses + [None] * (len(outline.terms) - len(losses)), counts)


class _Trial(NamedTuple):
    computed: Computed
    notes: Notes
    asked: bool  # The code asked whether it is training.
    stateful: bool  # It changed an array of its own, or drew random numbers in Python.


class BlockTraits:
    """The runners of all devices share one."""

    def __init__(self, setup: BlockSetup) -> None:
        self._setup, self._blocks = setup, gluon.descendants(setup.roots)
        # Validation uses the `is_training()` branch, unless that is random or stateful. None until it is known.
        self.validates_as_in_training: bool | None = None
        self.recorded: set[Mode] = set()  # The modes that need gradients, though they don't train
        self._branches = False  # Whether code that has been compiled asks if it is training
        self._form: tuple[bool, int] | None = None  # Of the last call: whether as in training, and how many inputs
        self._graphs: list[object] = []  # What the hybridized blocks had compiled after that call
        self._stateful = [own for own in dict.fromkeys([*self._blocks, *setup.functions]) if not is_stock(own)]
        self._state: PythonState | None = None
        reachable = PythonState(setup.functions)
        self.has_own_code = reachable.has_own_code
        self._hybrid = [block for block in reachable.blocks if isinstance(block, mx.gluon.HybridBlock)]
        self._has_symbol_block = any(isinstance(block, mx.gluon.SymbolBlock) for block in self._hybrid)

    @property
    def calls_graphs(self) -> bool:
        """Whether a hybridized block may be called: a child, or another that the code can reach, such as a critic."""
        return self._has_symbol_block or bool(eager.compiled_graphs(self._hybrid))

    def save_state(self) -> None:
        """Note the attributes of the user's own blocks. Gluon's layers keep their state in Parameters."""
        if self._state and self._state.holds():
            self._state.save_arrays()
        elif self._stateful:
            self._state = PythonState(self._stateful, own=True)

    def restore_state(self) -> None:
        if self._state:
            self._state.restore()

    def follow_form(self, as_in_training: bool, inputs: int) -> None:
        """A hybridized block keeps the branch and the number of inputs that it was first called with."""
        last, self._form = self._form, (as_in_training, inputs)
        # Another Session, or the user, may have made it compile the other branch.
        other_branch = self._branches and (self._form != last or self._graphs != eager.compiled_graphs(self._blocks))
        if last is None or inputs != last[1] or other_branch:
            eager.forget_graphs(self._blocks)

    @contextlib.contextmanager
    def compiling(self, answer: bool | None, unhybridized: bool) -> Iterator[None]:
        """Surrounds a pass that may compile a hybridized block. `answer` is as in `eager.mode_answered`."""
        compiles = None in eager.compiled_graphs(self._blocks)
        with contextlib.ExitStack() as stack:
            if compiles or unhybridized:
                stack.enter_context(self._setup.first_calls.as_first_called())
            use = eager.ModeUse()
            if compiles or answer is not None:
                use = stack.enter_context(eager.mode_answered(answer))
            try:
                yield
            finally:
                self._branches |= compiles and use.asked
                self._graphs = eager.compiled_graphs(self._blocks)

    def observe_validation(self, batch: Batch, context: mx.Context) -> None:
        def outputs(trial: _Trial) -> list[np.ndarray]:
            return [array.asnumpy() for array in trial.computed.outputs]

        first = self._trial(batch, context, True, True)
        as_in_training, expected = first.asked, outputs(first)
        if first.asked and (first.stateful or not _same(expected, outputs(self._trial(batch, context, True, True)))):
            with contextlib.suppress(Exception):  # The loss may not take the other branch's outputs at all.
                other = outputs(self._trial(batch, context, False, True))
                as_in_training = [array.shape for array in other] != [array.shape for array in expected]
        self.validates_as_in_training = as_in_training

    def trial(self, batch: Batch, task: Task, context: mx.Context, params: Arrays) -> Outputs:
        """The results of a `Task.trial`."""
        with_loss = task.mode != "predict"
        if with_loss and self.validates_as_in_training is None:
            self.observe_validation(batch, context)
        tape, fetcher = Tape(), Fetcher(task.fetch, params, {})
        as_in_training = with_loss and bool(self.validates_as_in_training)
        trial = self._trial(batch, context, as_in_training, with_loss, tape, fetcher if task.fetch else None)
        terms = terms_of(trial.computed, trial.notes, batch)
        terms = [tape.examined(term, loss) for term, loss in zip(terms, trial.computed.losses, strict=False)]
        outline = Outline.of_block(len(trial.computed.outputs), terms)
        return kept_values(trial.computed, outline, fetcher.values(), batch.rows, on_device=False)

    def _trial(
        self,
        batch: Batch,
        context: mx.Context,
        as_in_training: bool,
        with_loss: bool,
        tape: Tape | None = None,
        observer: Observer | None = None,
    ) -> _Trial:
        """A call in inference mode, which is steady if it is taped."""
        notes = Notes()

        def show(origin: Origin, array: NDArray, source: Array | None) -> NDArray:
            if source is not None:
                with mx.autograd.pause():
                    array = array.copy()  # A block may write into its inputs.
                notes.inputs[eager.key_of(array)] = origin.name, array, source
                if tape and origin.name in batch.axes:
                    tape.add_input(origin.name, array)
            return hooks.see(origin, array) if hooks and not hooks.knows(array) else array

        def before_loss(outputs: Sequence[NDArray]) -> None:
            if tape and all(output.size > 1 for output in outputs):  # What the block has read is no part of a loss.
                tape.reads.clear()

        watchers = [Inspector({}, lambda _: None).installed(notes), *([tape.recorded()] if tape else [])]
        with contextlib.ExitStack() as stack:
            state, journal = stack.enter_context(
                without_side_effects(self._setup, context, watchers, deterministic=tape is not None)
            )
            if "evaluate" in self.recorded:
                stack.enter_context(mx.autograd.record(train_mode=False))
            use = stack.enter_context(eager.mode_answered(as_in_training))
            hooks = observer and stack.enter_context(contextlib.closing(BlockHooks(observer, self._setup.roots)))
            try:
                computed = compute(self._setup, batch, context, with_loss, show, before_loss)
            except mx.MXNetError as error:
                if NOT_RECORDED not in str(error) or "evaluate" in self.recorded:
                    raise
            else:
                changes = [] if tape else state.changes()
                stateful = any(isinstance(c.value, NDArray) or isinstance(c.place, Generator) for c in changes)
                return _Trial(computed, notes, use.asked, stateful or bool(journal.written))
        self.recorded.add("evaluate")  # It calls autograd.grad, as for a gradient penalty.
        return self._trial(batch, context, as_in_training, with_loss, tape, observer)

    def located(self, error: mx.MXNetError, batch: Batch, with_loss: bool, context: mx.Context) -> OperatorError:
        """An operator fails some time after its call. Repeat the forward pass, and wait for each layer in turn."""
        waiter = Waiter()
        forget_errors()
        with (
            contextlib.suppress(Exception),
            without_side_effects(self._setup, context, [eager.mode_answered(with_loss)]),
            contextlib.closing(BlockHooks(waiter, self._setup.roots)) as hooks,
        ):
            try:
                compute(self._setup, batch, context, with_loss, lambda origin, array, _: hooks.see(origin, array))
            finally:
                waiter.failed = waiter.failed or hooks.failed
        forget_errors()
        if waiter.failed:
            where = f"Layer {waiter.failed.layer!r} ({waiter.failed.op}) failed in the forward pass"
        else:
            where = f"The pass of {self._setup.block_name} failed ({users_line(error)})"
        return OperatorError(f"{where}: {mxnet_reason(error)}")


def _same(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(one, other, equal_nan=True) for one, other in zip(first, second, strict=False))
