"""The calls of a trial under autograd as a graph, which shows what keeps a loss from being a sum or a mean."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.backends.autograd.calling import as_node
from mxtrain.errors import ShapeError
from mxtrain.graph import heads, traits
from mxtrain.graph.calls import flattened
from mxtrain.graph.nodes import Graph, Node, Tensor, upstream, variable
from mxtrain.graph.reduction import Term, Totals
from mxtrain.graph.shapes import Shape, tensor_shapes
from mxtrain.runtime import eager, hybridized, private
from mxtrain.runtime.flow import users_line

_VIEWS = {"reshape": "Reshape", "__getitem__": "Reshape", "detach": "BlockGrad"}  # These methods call no operator.


class Tape:
    """`reads` has the lines at which the user's code has read an array's values."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[NDArray, Tensor]] = {}  # By id. Holding the array keeps its id from reuse.
        self._shapes: dict[Tensor, Shape] = {}
        self._inputs: list[str] = []
        self._depth = 0  # Of the calls under way. What they call in turn is mxtrain's or MXNet's own work.
        self.reads: list[str] = []

    def add_input(self, name: str, array: NDArray) -> None:
        """An array that has an entry for each row."""
        self._inputs.append(name)
        self._assign(array, variable(name))

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                eager.OperatorHooks(dict.fromkeys(private.own_operator_names(), self._operator)).installed()
            )
            stack.enter_context(hybridized.graph_calls(self._graph))
            stack.enter_context(eager.host_reads_noted(self._read))
            for kind in (NDArray, mx.np.ndarray):
                for method in _VIEWS.keys() & vars(kind).keys():
                    stack.enter_context(eager.replaced(kind, method, functools.partial(self._view, _VIEWS[method])))
            yield

    def examined(self, term: Term, loss: NDArray) -> Term:
        """As `Totals.examined`. A loss's value doesn't show how a head inside it scales its own gradient."""
        tensor = self._tensor(loss)
        term = Totals(Graph([tensor]), self._shapes, self._inputs).examined(term, [tensor])
        for head in (node for node in upstream([tensor]) if node.op in traits.HEAD):
            inner = head is not heads.origin(tensor)
            if head.option("normalization") == "valid" or (inner and (heads.is_normalised(head) or not term.per_row)):
                return attrs.evolve(term, obstacle=f"it calls {head.op}, which scales its gradient in its own way")
        if self.reads:
            return attrs.evolve(term, obstacle=term.obstacle or f"it reads an array into Python ({self.reads[0]})")
        return term

    def _tensor(self, array: NDArray) -> Tensor:
        if id(array) not in self._tensors:  # A parameter or a constant
            self._assign(array, variable(""))
        return self._tensors[id(array)][1]

    def _assign(self, array: NDArray, tensor: Tensor) -> None:
        self._tensors[id(array)], self._shapes[tensor] = (array, tensor), array.shape

    def _made(self, run: Callable[[], Any], outputs: Callable[[int], Tensor]) -> Any:
        self._depth += 1
        try:
            result = run()
        finally:
            self._depth -= 1
        for index, array in enumerate(flattened(result) if not self._depth else ()):
            if isinstance(array, NDArray):
                self._assign(array, outputs(index))
        return result

    def _operator(self, call: eager.Call) -> object:
        node = attrs.evolve(as_node(call), inputs=[self._tensor(array) for array in call.inputs])
        return self._made(call.run, functools.partial(Tensor, node))

    def _view(self, kind: str, method: Callable[..., Any], array: NDArray, *args: object, **kwargs: object) -> object:
        node = Node(kind, "", inputs=[self._tensor(array)])
        return self._made(lambda: method(array, *args, **kwargs), functools.partial(Tensor, node))

    def _graph(self, call: hybridized.GraphCall) -> object:
        graph, (arguments, params) = Graph.parse(call.symbol), call.arrays()
        with contextlib.suppress(ShapeError):
            self._shapes |= tensor_shapes(graph, {name: array.shape for name, array in (arguments | params).items()})

        def linked(tensors: Sequence[Tensor]) -> list[Tensor]:
            given = [arguments.get(t.node.name) if t.node.is_variable else None for t in tensors]
            return [t if array is None else self._tensor(array) for t, array in zip(tensors, given, strict=True)]

        for node in graph.nodes():
            node.inputs = linked(node.inputs)
        return self._made(call.run, linked(graph.outputs).__getitem__)

    def _read(self) -> None:
        if not self._depth:
            self.reads.append(users_line())
