"""Temporary patches of MXNet that intercept the calls of hybridized blocks."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.gluon.block import _flatten
from mxnet.ndarray import NDArray

from mxtrain.runtime.eager import replaced
from mxtrain.runtime.gluon import descendants
from mxtrain.runtime.reachable import PythonState

_COMPILED = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")


@attrs.frozen
class GraphCall:
    """A call of a hybridized block or a SymbolBlock that is about to be made."""

    block: HybridBlock
    symbol: mx.sym.Symbol
    arguments: Sequence[object]
    run: Callable[[], Any]

    def arrays(self) -> tuple[dict[str, NDArray], dict[str, NDArray]]:
        """The arguments and the Parameters' values, by the names of the graph's variables."""
        flat = [array for array in _flatten(self.arguments, "input")[0] if array is not None]
        arguments = {variable.name: array for variable, array in zip(self.block._cached_graph[0], flat, strict=False)}
        return arguments, {own.name: own.data() for is_argument, own in self.block._cached_op_args if not is_argument}


def graph_calls(hook: Callable[[GraphCall], object]) -> contextlib.AbstractContextManager[None]:
    """Hand `hook` each call of any block's compiled graph, to make it and return its result."""

    def call(function: Callable[..., object], block: HybridBlock, *args: object) -> object:
        if block._cached_op is None:
            block._build_cache(*args)
        return hook(GraphCall(block, block._cached_graph[1], args, functools.partial(function, block, *args)))

    return replaced(HybridBlock, "_call_cached_op", call)


def recompiled(edit: Callable[[mx.sym.Symbol], mx.sym.Symbol]) -> contextlib.AbstractContextManager[None]:
    """Make hybridized blocks compile anew for each call, with their graphs edited. They keep what they had compiled."""

    def call(function: Callable[..., object], block: HybridBlock, *args: object) -> object:
        kept = {key: vars(block)[key] for key in _COMPILED}
        try:
            block._clear_cached_op()
            inputs, symbol = block._get_graph(*args)
            block._cached_graph = inputs, edit(symbol)
            return function(block, *args)
        finally:
            vars(block).update(kept)

    return replaced(HybridBlock, "_call_cached_op", call)


def _call_function(call: Callable[..., object], function: mx.autograd.Function, *inputs: object) -> object:
    """MXNet crashes if it records a Function's call on Symbols. Without recording, it calls just the forward."""
    return (
        function.forward(*inputs) if any(isinstance(own, mx.sym.Symbol) for own in inputs) else call(function, *inputs)
    )


class FirstCalls:
    """Gives a hybridized block, whenever it is traced again, the Python values of its first call, as Gluon would."""

    def __init__(self) -> None:
        self.inside = False  # Whether such a block's code is running
        self._first: dict[Block, tuple[list[object], PythonState]] = {}

    @contextlib.contextmanager
    def as_first_called(self) -> Iterator[None]:
        with (
            replaced(HybridBlock, "forward", self._forward),
            replaced(mx.autograd.Function, "__call__", _call_function),
        ):
            yield

    def _forward(self, forward: Callable[..., object], block: HybridBlock, *args: object, **kwargs: object) -> object:
        if self.inside or not (block._active or block in self._first):
            return forward(block, *args, **kwargs)
        self.inside = True
        try:
            # Gluon too starts afresh after hybridize(), which makes new flags, and after a change of children.
            version = [block._flags, *descendants([block])]
            known, state = self._first.get(block, ([], None))
            if state and len(known) == len(version) and all(map(operator.is_, known, version)):
                with contextlib.nullcontext() if state.holds() else state.in_force():
                    return forward(block, *args, **kwargs)
            self._first.pop(block, None)
            self.inside = block._active
            if block._active:
                self._first[block] = version, PythonState([block])
            return forward(block, *args, **kwargs)
        finally:
            self.inside = False
