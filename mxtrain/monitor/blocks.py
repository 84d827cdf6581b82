"""Sampling passes through a Gluon block in the user's own loop.

For a sampled step every block runs eagerly, so that its children are called. A zero is added to each output,
and autograd leaves the output's gradient in that zero's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from mxtrain.monitor.anatomy import Anatomy
from mxtrain.monitor.records import Origin
from mxtrain.monitor.sample import Sample
from mxtrain.runtime import private, taps


def _descendants(block: Block) -> Iterator[Block]:
    yield block
    for child in taps.children(block):
        yield from _descendants(child)


def _mapped(function: Callable[[mx.nd.NDArray], Any], value: Any) -> Any:
    """Apply `function` to each array in nested lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, mx.nd.NDArray) else value


def _arrays(value: Any) -> list[mx.nd.NDArray]:
    found: list[mx.nd.NDArray] = []
    _mapped(found.append, value)
    return found


def _classic(array: mx.nd.NDArray) -> mx.nd.NDArray:
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def _operator(block: Block) -> str:
    return taps.activation_type(block) or type(block).__name__


class BlockPass:
    """Watches some blocks for the length of one sample."""

    def __init__(self, sample: Sample, roots: list[Block]) -> None:
        self.sample = sample
        self.parameters = {name: p for root in roots for name, p in root.collect_params().items()}
        self.lanes = max((len(private.contexts_of(p)) for p in self.parameters.values()), default=1) or 1
        self.names: dict[int, tuple[str, mx.nd.NDArray]] = {}  # By id. Holding the array keeps its id from reuse.
        self.readers: dict[str, list[Origin]] = {}
        self.probes: list[tuple[Origin, mx.nd.NDArray]] = []
        self.calls: list[tuple[Block, tuple[str, ...]]] = []
        self.recorded = False
        for block in dict.fromkeys(block for root in roots for block in _descendants(root)):
            taps.intercept(block, "forward", self._forward)
            sample.cleanup.callback(taps.release, block, "forward", self._forward)
        sample.finishers.append(self._finish)

    def _track(self, parameters: Any) -> None:
        for parameter in parameters:
            if (array := taps.first_array(parameter)) is not None:
                kind = "weight" if taps.is_differentiable(parameter) else "state"
                training = mx.autograd.is_recording() and parameter.grad_req != "null"
                self.sample.track(parameter.name, kind, _classic(array), 0, training)

    def _known(self, args: Any) -> tuple[str, ...]:
        return tuple(self.names[id(array)][0] for array in _arrays(args) if id(array) in self.names)

    def _see(self, origin: Origin, array: mx.nd.NDArray) -> mx.nd.NDArray:
        """Record an array, and return what the rest of the pass must use in its place."""
        self.sample.add(origin, _classic(array), array.ctx, self.lanes)
        for name in origin.inputs:
            self.readers.setdefault(name, []).append(origin)
        floating = array.stype == "default" and np.dtype(array.dtype).kind == "f"
        wanted = origin.kind == "activation" and floating and self.sample.wants(f"{origin.name}_backward")
        if wanted and mx.autograd.is_recording() and taps.is_recorded(array):
            with mx.autograd.pause():
                zero = mx.nd.zeros(array.shape, array.ctx, array.dtype)
                zero.attach_grad()
            self.probes.append((origin, zero))
            probed = mx.nd.elemwise_add(_classic(array), zero)
            array = probed.as_np_ndarray() if isinstance(array, mx.np.ndarray) else probed
        self.names[id(array)] = origin.name, array
        return array

    def _made_by(self, block: Block, inputs: tuple[str, ...], value: Any) -> Any:
        """Record those arrays in `value` that no child has made."""
        order = [id(array) for array in _arrays(value)]

        def see(array: mx.nd.NDArray) -> mx.nd.NDArray:
            if id(array) in self.names:
                return array
            layer = f"{block.name or type(block).__name__.lower()}_fwd"
            name = f"{layer}_output{order.index(id(array)) if len(order) > 1 else ''}"
            own = tuple(block.params) if self.sample.checking else ()
            return self._see(Origin(name, "activation", layer, _operator(block), inputs + own), array)

        return _mapped(see, value)

    def _opened(self, block: Block, args: tuple[Any, ...]) -> AbstractContextManager[None]:
        """A SymbolBlock has no children, so its operators report instead."""
        if not isinstance(block, mx.gluon.SymbolBlock):
            return taps.eagerly(block)
        anatomy = Anatomy(taps.symbol_of(block))
        numbered = {f"{tensor.node.name}_{tensor.output}": name for name, tensor in anatomy.tensors.items()}

        def receive(name: str, array: mx.nd.NDArray) -> None:
            if origin := anatomy.origins.get(numbered.get(name, name)):
                self.sample.add(origin, array, array.context, self.lanes)

        return taps.tapped(block, args, receive)

    def _forward(self, block: Block, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arrays = _arrays(args)
        if not arrays:  # Symbols: the block is being traced.
            return call(*args, **kwargs)
        if not self.calls or not isinstance(self.calls[-1][0], mx.gluon.HybridBlock):
            taps.compile_block(block, args)
        if not self.calls:
            for index, array in enumerate(arrays):
                name = f"data{index if len(arrays) > 1 else ''}"
                if id(array) not in self.names or self.names[id(array)][0] == name:
                    self._see(Origin(name, "input", name), array)
            self._track(block.collect_params().values())
        elif getattr(self.calls[-1][0], "act", None) is block:  # Dense and Conv keep their activation as a child.
            self._track(self.calls[-1][0].params.values())
            args = self._made_by(*self.calls[-1], args)
        self.recorded |= mx.autograd.is_recording()
        self.calls.append((block, self._known(args)))
        try:
            with self._opened(block, args):
                result = call(*args, **kwargs)
        finally:
            inputs = self.calls.pop()[1]
        self._track(block.params.values())  # Deferred ones exist only now.
        return self._made_by(block, inputs, result)

    def _finish(self) -> None:
        self._track(self.parameters.values())
        lanes = dict.fromkeys(zero.context for _, zero in self.probes)  # Backward within each, but in row order
        for origin, zero in (probe for lane in lanes for probe in reversed(self.probes) if probe[1].context == lane):
            if taps.has_fresh_gradient(zero):
                readers = self.readers.get(origin.name, [])
                op = " and ".join(dict.fromkeys(f"{reader.op} ({reader.layer})" for reader in readers))
                inputs = [f"{reader.name}_backward" for reader in readers] + [origin.name]
                gradient = origin.gradient(f"gradient of {op or 'the code that reads it'}", inputs)
                self.sample.add(gradient, zero.grad, zero.context, self.lanes)
        for name, parameter in reversed(self.parameters.items()):
            if self.recorded and parameter.grad_req != "null" and taps.first_array(parameter) is not None:
                origin = Origin.parameter(name).gradient()
                if self.sample.wants(origin.name):
                    self.sample.add(origin, _total_gradient(parameter))


def _total_gradient(parameter: mx.gluon.Parameter) -> mx.nd.NDArray:
    """The sum over devices. A Trainer may already have left that sum on each of them."""
    first, *others = (_classic(part) for part in parameter.list_grad())
    if not others:
        return first
    first, *others = (part.as_in_context(first.context).tostype("default") for part in (first, *others))
    differs = mx.nd.add_n(*((part != first).max() for part in others)) > 0
    return first + mx.nd.broadcast_mul(mx.nd.add_n(*others), differs.reshape((1,) * first.ndim))
