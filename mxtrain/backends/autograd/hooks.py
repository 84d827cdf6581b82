"""Showing an Observer the tensors of Gluon blocks that run under autograd.

Every block runs unhybridized, so that its children are called. A zero is added to each output, and autograd leaves
the output's gradient in that zero's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import mxnet as mx
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from mxtrain.arrays import is_float
from mxtrain.errors import unknown_name
from mxtrain.graph.anatomy import Anatomy, Origin
from mxtrain.graph.calls import Nested, flattened, mapped
from mxtrain.graph.objective import resolve
from mxtrain.model.protocol import Observer, Values
from mxtrain.params import Arrays
from mxtrain.runtime import eager, gluon, taps
from mxtrain.runtime.modes import CLASSIC, classic


def _arrays(value: Nested) -> list[NDArray]:
    return [leaf for leaf in flattened(value) if isinstance(leaf, NDArray)]


class BlockHooks:
    """Watches some blocks until it is closed.

    `on_parameters` is told of each layer's Parameters as the layer runs. Without it, the caller is a runner, which
    shows the inputs itself.
    """

    def __init__(
        self,
        observer: Observer,
        roots: Sequence[Block],
        lanes: int = 1,
        on_parameters: Callable[[Iterable[Parameter]], None] | None = None,
    ) -> None:
        self._observer, self._lanes = observer, lanes
        self._names_inputs, self._on_parameters = on_parameters is not None, on_parameters or (lambda _: None)
        self._names: dict[int, tuple[str, NDArray]] = {}  # By id. Holding the array keeps its id from reuse.
        self._readers: dict[str, list[Origin]] = {}
        self._probes: list[tuple[Origin, NDArray]] = []
        self._calls: list[tuple[Block, tuple[str, ...]]] = []
        self.recorded = False  # Whether a block has run under autograd.record()
        self.failed: Origin | None = None  # The innermost block whose call has raised an MXNetError
        self._blocks = gluon.descendants(roots)
        for block in self._blocks:
            taps.intercept(block, "forward", self._forward)

    def close(self) -> None:
        for block in self._blocks:
            taps.release(block, "forward", self._forward)

    def knows(self, array: NDArray) -> bool:
        return id(array) in self._names

    def see(self, origin: Origin, array: NDArray) -> NDArray:
        """Show an array, and return what the rest of the pass must use in its place."""
        plain = classic(array)
        with CLASSIC.entered():
            self._observer.add(origin, plain, array.ctx, self._lanes)
        for name in origin.inputs:
            self._readers.setdefault(name, []).append(origin)
        floating = array.stype == "default" and is_float(array)
        wanted = origin.kind == "activation" and floating and self._observer.wants(f"{origin.name}_backward")
        if wanted and mx.autograd.is_recording() and eager.is_recorded(array):
            array = self.probed(origin, array)
        self._names[id(array)] = origin.name, array
        return array

    def probed(self, origin: Origin, array: NDArray) -> NDArray:
        """The array plus a zero that receives its gradient."""
        with mx.autograd.pause():
            zero = mx.np.zeros_like(array) if isinstance(array, mx.np.ndarray) else mx.nd.zeros_like(array)
            zero.attach_grad()
        self._probes.append((origin, zero))
        return array + zero

    def show_gradients(self, factor: float = 1.0) -> None:
        """Call this after the backward pass."""
        lanes = dict.fromkeys(zero.ctx for _, zero in self._probes)  # Backward within each, but in row order
        for lane in lanes:
            for origin, zero in reversed(self._probes):
                if zero.ctx == lane and eager.has_fresh_gradient(zero):
                    readers = self._readers.get(origin.name, [])
                    op = " and ".join(dict.fromkeys(f"{reader.op} ({reader.layer})" for reader in readers))
                    inputs = [f"{reader.name}_backward" for reader in readers] + [origin.name]
                    gradient = origin.gradient(f"gradient of {op or 'the code that reads it'}", inputs)
                    grad = classic(zero.grad)
                    with CLASSIC.entered():
                        self._observer.add(gradient, grad if factor == 1 else grad * factor, lane, self._lanes)

    def _show_own_outputs(self, block: Block, inputs: tuple[str, ...], value: Nested) -> Nested:
        """Show those arrays in `value` that no child has made."""
        order = [id(array) for array in _arrays(value)]

        def see(array: Nested) -> Nested:
            if not isinstance(array, NDArray) or self.knows(array):
                return array
            layer = f"{block.name or type(block).__name__.lower()}_fwd"
            name = f"{layer}_output{order.index(id(array)) if len(order) > 1 else ''}"
            operator = gluon.activation_type(block) or type(block).__name__
            return self.see(Origin(name, "activation", layer, operator, inputs + tuple(block.params)), array)

        return mapped(see, value)

    def _tapping_operators(self, block: Block, args: tuple[Nested, ...]) -> AbstractContextManager[None]:
        """A SymbolBlock has no children, so its operators report instead."""
        if not isinstance(block, mx.gluon.SymbolBlock):
            return eager.unhybridized([block])
        anatomy = Anatomy(gluon.symbol_of(block))
        numbered = {f"{tensor.node.name}_{tensor.output}": name for name, tensor in anatomy.tensors.items()}

        def receive(name: str, array: NDArray) -> None:
            if origin := anatomy.origins.get(numbered.get(name, name)):
                self._observer.add(origin, array, array.context, self._lanes)

        return taps.tapped(block, args, receive)

    def _begin(self, block: Block, args: tuple[Nested, ...]) -> None:
        """An outermost block is called. Its inputs may be what another has put out."""
        arrays = _arrays(args)
        for index, array in enumerate(arrays):
            name = f"data{index if len(arrays) > 1 else ''}"
            if not self.knows(array) or self._names[id(array)][0] == name:
                self.see(Origin(name, "input", name), array)
        self._on_parameters(block.collect_params().values())

    def _forward(self, block: Block, call: Callable[..., Nested], *args: Nested, **kwargs: Nested) -> Nested:
        if not _arrays(args):  # Symbols: the block is being traced.
            return call(*args, **kwargs)
        if not self._calls or not isinstance(self._calls[-1][0], mx.gluon.HybridBlock):
            taps.compile_block(block, args)
        if not self._calls and self._names_inputs:
            self._begin(block, args)
        elif self._calls and getattr(self._calls[-1][0], "act", None) is block:  # Dense's activation is its child.
            self._on_parameters(self._calls[-1][0].params.values())
            args = self._show_own_outputs(*self._calls[-1], args)
        self.recorded |= mx.autograd.is_recording()
        self._calls.append((block, tuple(self._names[id(array)][0] for array in _arrays(args) if self.knows(array))))
        try:
            with self._tapping_operators(block, args):
                result = call(*args, **kwargs)
        except mx.MXNetError:
            self.failed = self.failed or Origin(block.name, "activation", block.name, type(block).__name__)
            raise
        finally:
            inputs = self._calls.pop()[1]
        self._on_parameters(block.params.values())  # Deferred ones exist only now.
        return self._show_own_outputs(block, inputs, result)


class Fetcher:
    """An Observer that keeps the tensors that `fetch=` names."""

    operator_inputs = False

    def __init__(self, names: Sequence[str], params: Arrays, grads: Arrays) -> None:
        self._names = names
        self._tensors: dict[str, NDArray] = dict(params) if names else {}
        self._gradients: dict[str, NDArray] = dict(grads) if names else {}

    def wants(self, name: str) -> bool:
        """It is asked only about gradients."""
        tensor = {name.removesuffix("_backward"): True}
        return any(own.endswith("_backward") and resolve(own.removesuffix("_backward"), tensor) for own in self._names)

    def add(self, origin: Origin, array: NDArray, *_: object, **__: object) -> None:
        if origin.kind == "gradient":
            self._gradients[origin.source] = array
        else:
            self._tensors[origin.name] = array

    def values(self) -> Values:
        found: Values = {}
        for name in self._names:
            if (array := resolve(name, self._tensors)) is not None:
                found["fetch", name] = array
            elif (array := resolve(name.removesuffix("_backward"), self._gradients)) is not None:
                found["gradient", name] = array
            else:
                raise unknown_name("tensor", name, self._tensors)
        return found


class Waiter:
    """An Observer that waits for each tensor, and notes the first whose operator has failed."""

    operator_inputs = False
    failed: Origin | None = None

    def wants(self, name: str) -> bool:
        return False

    def add(self, origin: Origin, array: NDArray, *_: object, **__: object) -> None:
        try:
            array.wait_to_read()
        except mx.MXNetError:
            self.failed = self.failed or origin
