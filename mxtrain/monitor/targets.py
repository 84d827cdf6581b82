"""How a Monitor samples each kind of target: executors and Modules, Gluon blocks, and Sessions."""

from __future__ import annotations

import functools
import logging
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mxnet as mx
from mxnet.executor import Executor
from mxnet.gluon import Block, Parameter

from mxtrain.backends.autograd.hooks import BlockHooks
from mxtrain.backends.mxnet.listener import Listener, Naming
from mxtrain.errors import NonFiniteError
from mxtrain.graph.anatomy import Anatomy, Origin
from mxtrain.model.protocol import Observer
from mxtrain.monitor.checks import locate
from mxtrain.monitor.sample import Sample, Settings
from mxtrain.params import as_ndarray
from mxtrain.runtime import gluon, taps
from mxtrain.runtime.contexts import computed_by_torch
from mxtrain.runtime.modes import classic
from mxtrain.session.session import Session

logger = logging.getLogger("mxtrain.monitor")
_PATIENCE = 10  # Passes that don't train. A few are usual before the loop, to set shapes or take a baseline.


class Reminder:
    """Warns once if a Monitor's targets run and nobody calls its `tic` and `toc`, so that it measures nothing."""

    def __init__(self) -> None:
        self._passes = 0
        self._quiet = self._ticked = False
        self._hooks: dict[int, mx.gluon.utils.HookHandle] = {}

    def watch(self, block: mx.gluon.Block) -> None:
        """A block has no other hook between samples."""
        if not self._ticked and id(block) not in self._hooks:
            self._hooks[id(block)] = block.register_forward_pre_hook(self._before_block)

    def forget(self, block: object) -> None:
        if hook := self._hooks.pop(id(block), None):
            hook.detach()

    def _before_block(self, *_: object) -> None:
        self.note_pass(mx.autograd.is_recording())

    def note_pass(self, training: bool) -> None:
        if not self._ticked:
            self._passes += 1
            if training or self._passes >= _PATIENCE:
                self._warn("tic() and toc()")

    def note_tic(self) -> None:
        if self._ticked:
            self._warn("toc()")
        self._ticked = True
        while self._hooks:
            self._hooks.popitem()[1].detach()

    def note_toc(self) -> None:
        self._quiet = True

    def _warn(self, missing: str) -> None:
        if not self._quiet:
            self._quiet = True
            logger.warning(
                "A Monitor is installed, but records nothing without calls of its %s. Pass it to fit(monitor=...), "
                "or put each step inside `with monitor:`.",
                missing,
            )


def _listener_class(context: mx.Context) -> Callable[..., Any]:
    if not computed_by_torch(context):
        return Listener
    from mxtrain.backends.torch.recording import CardListener

    return CardListener


class ExecutorTargets:
    """The executors that a Monitor is installed on. It keeps none of them alive."""

    def __init__(self, reminder: Reminder) -> None:
        self._reminder = reminder
        self.sample: Sample | None = None
        self._installed: weakref.WeakKeyDictionary[Executor, Naming | None] = weakref.WeakKeyDictionary()
        self._contexts: set[mx.Context] = set()
        self._listeners: dict[Executor, Listener] = {}
        self._wrappers: dict[str, Callable[..., object]] = {
            "forward": self._forward,
            "backward": self._backward,
            "reshape": self._reshape,
        }
        self._warned = False

    def __contains__(self, executor: object) -> bool:
        return isinstance(executor, Executor) and executor in self._installed

    def __len__(self) -> int:
        return len(self._installed)

    def add(self, executor: Executor) -> None:
        if executor not in self._installed:
            self._installed[executor] = None
            self._contexts.add(executor.outputs[0].context)
            for method, wrapper in self._wrappers.items():
                taps.intercept(executor, method, wrapper)

    def remove(self) -> None:
        for executor in list(self._installed):
            for method, wrapper in self._wrappers.items():
                taps.release(executor, method, wrapper)
        self._installed.clear()
        self._contexts.clear()

    def start(self, sample: Sample) -> None:
        self.sample = sample
        sample.cleanup.callback(self._stop)
        sample.finishers.append(self._add_idle)

    def _stop(self) -> None:
        self.sample, self._listeners = None, {}

    def _add_idle(self) -> None:
        """If nothing ran, the arguments and states are still there to report."""
        if self.sample and not self._listeners:
            for executor in list(self._installed):
                self._add_arguments(self.sample, executor, False, {})

    def _naming(self, executor: Executor) -> Naming:
        naming = self._installed[executor]
        if naming is None:
            shown = getattr(executor, "shown_symbol", None)
            naming = self._installed[executor] = Naming.of(executor, None if shown is None else Anatomy(shown))
        if not self._warned and any(node.op.startswith(("_sg_", "_Fused")) for node in naming.running.nodes):
            self._warned = True
            logger.warning(
                "MXNet fused operators of this executor, so some inner tensors are missing or renamed. "
                "To see them all, bind it with mxtrain.bind, or set %s before binding.",
                "MXNET_USE_FUSION=0"
                if executor.outputs[0].context.device_type == "gpu"
                else "MXNET_SUBGRAPH_BACKEND=NONE",
            )
        return naming

    def _arguments(self, executor: Executor) -> list[tuple[str, bool, mx.nd.NDArray | None]]:
        """Each argument's name, whether it is a weight, and its gradient if it has a meaningful one."""
        anatomy, inputs = self._naming(executor).running, getattr(executor, "input_names", None)
        arguments = []
        for name in executor.arg_dict:
            gradient = executor.grad_dict[name] if executor.grad_arrays and name in anatomy.gradients else None
            weight = name not in inputs if inputs is not None else anatomy.is_weight(name, gradient is not None)
            arguments.append((name, weight, gradient if taps.computes_gradient(executor, name) else None))
        return arguments

    def _add_arguments(self, sample: Sample, executor: Executor, training: bool, given: Mapping[str, object]) -> None:
        lane = executor.outputs[0].context
        for name, weight, gradient in self._arguments(executor):
            array = as_ndarray(given[name], lane) if name in given else executor.arg_dict[name]
            if weight:
                sample.track(name, "weight", executor.arg_dict[name], lane, training and gradient is not None)
            else:
                sample.add(Origin(name, "input", name), array, lane, len(self._contexts))
        for name, array in executor.aux_dict.items():
            sample.track(name, "state", array, lane)

    def _listener(self, sample: Sample, executor: Executor) -> Listener:
        if executor not in self._listeners:
            lane, lanes = executor.outputs[0].context, len(self._contexts)
            listener = _listener_class(lane)(sample, executor, self._naming(executor), lane, lanes)
            self._listeners[executor] = listener
            sample.cleanup.callback(listener.close)
            sample.finishers.append(listener.reraise)
        return self._listeners[executor]

    def _forward(
        self, executor: Executor, call: Callable[..., object], is_train: bool = False, **inputs: object
    ) -> object:
        if not self.sample:
            self._reminder.note_pass(is_train)
            return call(is_train, **inputs)
        self._add_arguments(self.sample, executor, is_train, inputs)
        listener = self._listener(self.sample, executor)
        listener.begin_forward()
        outputs = call(is_train, **inputs)
        listener.reraise()
        return outputs

    def _backward(self, executor: Executor, call: Callable[..., None], *args: object, **kwargs: object) -> None:
        if not self.sample:
            return call(*args, **kwargs)
        listener = self._listener(self.sample, executor)
        listener.begin_backward()
        call(*args, **kwargs)
        listener.reraise()
        for name, weight, gradient in reversed(self._arguments(executor)):
            if gradient is not None:
                origin = listener.naming.shown.gradient(Origin.parameter(name, "weight" if weight else "input"))
                self.sample.add(origin, gradient, listener.lane, listener.lanes, axis=None if weight else 0)
        return None

    def _reshape(self, executor: Executor, call: Callable[..., Executor], *args: object, **kwargs: object) -> Executor:
        reshaped = call(*args, **kwargs)
        self.add(reshaped)
        return reshaped


class BlockPass:
    """Watches some blocks, and their Parameters, for the length of one sample."""

    def __init__(self, sample: Sample, roots: list[Block]) -> None:
        self.sample = sample
        self.parameters = {name: p for root in roots for name, p in root.collect_params().items()}
        lanes = max((len(gluon.contexts_of(p)) for p in self.parameters.values()), default=1) or 1
        self.hooks = BlockHooks(sample, roots, lanes, self._track)
        sample.cleanup.callback(self.hooks.close)
        sample.finishers.append(self._finish)

    def _track(self, parameters: Iterable[Parameter]) -> None:
        for parameter in parameters:
            if (array := gluon.first_array(parameter)) is not None:
                kind = "weight" if gluon.is_differentiable(parameter) else "state"
                training = mx.autograd.is_recording() and parameter.grad_req != "null"
                self.sample.track(parameter.name, kind, classic(array), 0, training)

    def _finish(self) -> None:
        self._track(self.parameters.values())
        self.hooks.show_gradients()
        for name, parameter in reversed(self.parameters.items()):
            if self.hooks.recorded and parameter.grad_req != "null" and gluon.first_array(parameter) is not None:
                origin = Origin.parameter(name).gradient()
                if self.sample.wants(origin.name):
                    self.sample.add(origin, _total_gradient(parameter))


def _total_gradient(parameter: mx.gluon.Parameter) -> mx.nd.NDArray:
    """The sum over devices. A Trainer may already have left that sum on each of them."""
    first, *others = (classic(part) for part in parameter.list_grad())
    if not others:
        return first
    first, *others = (part.as_in_context(first.context).tostype("default") for part in (first, *others))
    differs = mx.nd.add_n(*((part != first).max() for part in others)) > 0
    return first + mx.nd.broadcast_mul(mx.nd.add_n(*others), differs.reshape((1,) * first.ndim))


class SessionWatcher:
    """Gives a Session the sample to show its passes to, and adds the parameters and their gradients."""

    def __init__(
        self, session: Session, check_finite: bool, on_error: Callable[[NonFiniteError, int], None], reminder: Reminder
    ) -> None:
        self._session = weakref.ref(session)
        self.check_finite = check_finite
        self._on_error, self._reminder = on_error, reminder
        self._sample: Sample | None = None
        self._unread = False  # The last pass left gradients that no record has taken yet.

    def start(self, sample: Sample) -> None:
        self._sample = sample
        sample.cleanup.callback(self._stop)
        sample.finishers.append(lambda: self._finish(sample))

    def _finish(self, sample: Sample) -> None:
        if session := self._session():
            if self._unread and not session.pending:  # A step that made no update
                self._add_gradients(session, sample)
            _track(session, sample, training=False)

    def _stop(self) -> None:
        self._sample, self._unread = None, False

    def before_pass(self, session: Session, training: bool) -> Observer | None:
        if not self.check_finite:  # That works without tic and toc.
            self._reminder.note_pass(training)
        if self._sample is not None:
            self._unread = training
            _track(session, self._sample, training=False)
        return self._sample

    def before_update(self, session: Session) -> None:
        if self._sample is not None:
            self._add_gradients(session, self._sample)
            _track(session, self._sample, training=True)

    @functools.cached_property
    def _anatomy(self) -> Anatomy | None:
        session = self._session()
        return Anatomy(session.symbol) if session and session.traced else None

    def _add_gradients(self, session: Session, sample: Sample) -> None:
        self._unread = False
        for name, gradient in reversed(session.grads.items()):
            origin = Origin.parameter(name)
            sample.add(self._anatomy.gradient(origin) if self._anatomy else origin.gradient(), gradient)

    def explain(self, session: Session, replay: Callable[[Observer], None]) -> NonFiniteError:
        sample = Sample(session.updates + 1, Settings(re.compile("(?!)")), checking=True)
        with sample.cleanup:
            _track(session, sample, training=False)
            replay(sample)
            self._add_gradients(session, sample)
            trace = sample.finish()[1]
        error = locate(trace, sample.step) or NonFiniteError(
            f"The loss is not finite at step {sample.step}, though every tensor of the network is. "
            "A sum has overflowed: scale the targets or the loss down.",
            "loss",
        )
        error.args = (f"{error} The step changed nothing.",)
        self._on_error(error, sample.step)
        return error


def _track(session: Session, sample: Sample, training: bool) -> None:
    states, trainable = set(session.auxiliary), set(session.trainable)
    for name, array in session.params.items():
        sample.track(name, "state" if name in states else "weight", array, 0, training and name in trainable)
