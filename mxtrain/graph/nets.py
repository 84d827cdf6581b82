"""The three kinds of net (a Symbol, a function of a bucket key, a Gluon block) behind one interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx

from mxtrain.errors import InputError
from mxtrain.graph.nodes import Graph
from mxtrain.graph.shapes import Shape, check_names, tensor_shapes


class SymbolNet:
    """A Symbol, or a function that returns one for each bucket key."""

    def __init__(self, net: mx.sym.Symbol | Callable[[Any], Any], key: Hashable) -> None:
        self.bucketed = not isinstance(net, mx.sym.Symbol)
        self._net = net
        self.symbol = self.forward(key)

    def forward(self, key: Hashable) -> mx.sym.Symbol:
        """The user's outputs."""
        if not self.bucketed:
            return self._net
        with mx.name.NameManager():  # Unnamed layers get the same names in every bucket.
            made = self._net(key)
        symbol = made[0] if isinstance(made, tuple) else made  # BucketingModule's functions also return names.
        if not isinstance(symbol, mx.sym.Symbol):
            raise InputError(f"The net function returned {type(symbol).__name__} for bucket {key!r}, not a Symbol.")
        return symbol

    def with_loss(
        self, key: Hashable, shapes: Mapping[str, Shape], masked: Collection[str], training: bool
    ) -> tuple[mx.sym.Symbol, int]:
        """A graph with the loss heads in it, and how many of its first outputs are the user's."""
        symbol = self.forward(key)
        return symbol, len(symbol)


class BlockNet:
    """A HybridBlock and its loss, traced once."""

    bucketed = False

    def __init__(self, block: Any, inputs: Sequence[str], labels: Sequence[str], loss: Any, mean: bool) -> None:
        self._labels = [mx.sym.var(name) for name in labels]
        self._loss = loss
        self._traced: dict[tuple[bool, bool], mx.sym.Symbol] = {}
        self._normalization = "batch" if mean else "null"
        arguments = [mx.sym.var(name) for name in inputs]
        with mx.autograd.pause():
            self.symbol = mx.sym.Group(_trace(block, arguments))
        with mx.autograd.record():  # Detectors, for one, branch on autograd.is_training().
            training = mx.sym.Group(_trace(block, arguments))
        self._training = self.symbol if _steps(training) == _steps(self.symbol) else training
        check_names(inputs, self._training)

    def forward(self, key: Hashable) -> mx.sym.Symbol:
        return self.symbol

    def with_loss(
        self, key: Hashable, shapes: Mapping[str, Shape], masked: Collection[str], training: bool
    ) -> tuple[mx.sym.Symbol, int]:
        symbol = self._training if training else self.symbol
        if self._loss is None:
            return symbol, len(symbol)
        positionwise = bool(masked) and self._is_positionwise(symbol, shapes, masked)
        variant = symbol is self.symbol, positionwise
        if variant not in self._traced:
            self._traced[variant] = mx.sym.Group([*symbol, *self._heads(symbol, positionwise)])
        return self._traced[variant], len(symbol)

    def _heads(self, symbol: mx.sym.Symbol, positionwise: bool) -> Iterator[mx.sym.Symbol]:
        # A loss gets the outputs and then the labels. One that needs fewer does without the last outputs.
        room = _required_arguments(self._loss) - len(self._labels)
        if room < 1 < len(symbol):
            raise InputError(
                f"The loss would get only the first of the block's {len(symbol)} outputs, and its second label as a "
                "sample weight. Pass a function of all of them, as in loss=lambda a, b, y, z: l2(a, y) + l2(b, z)."
            )
        arguments = list(symbol)[: max(1, room)] + self._labels
        if positionwise:
            arguments = [tensor.reshape((-3, -2)) for tensor in arguments]
        for index, value in enumerate(_trace(self._loss, arguments)):
            rows = mx.sym.reshape(value, (0, -1), name=f"loss{index}_rows")
            yield mx.sym.MakeLoss(rows, normalization=self._normalization, name=f"loss{index}")

    def _is_positionwise(self, symbol: mx.sym.Symbol, shapes: Mapping[str, Shape], masked: Collection[str]) -> bool:
        """Whether output and labels run along the same (batch, time) axes, so that each position has its own loss."""
        graph = Graph.parse(symbol)
        output = tensor_shapes(graph, shapes)[graph.outputs[0]]
        aligned = all(len(shapes[name]) > 1 and shapes[name][:2] == output[:2] for name in masked)
        return aligned and not isinstance(self._loss, mx.gluon.loss.CTCLoss)


def _steps(symbol: mx.sym.Symbol) -> list[Any]:
    """What a graph computes, apart from its automatic names."""
    graph = Graph.parse(symbol)
    order = {node: index for index, node in enumerate(graph.nodes())}
    steps = [(node.op, node.options, node.inputs) for node in order] + [("", {}, graph.outputs)]
    return [(kind, options, [(order[t.node], t.output) for t in inputs]) for kind, options, inputs in steps]


def _required_arguments(loss: Any) -> int:
    hybrid = isinstance(loss, mx.gluon.HybridBlock)
    parameters = list(inspect.signature(loss.hybrid_forward if hybrid else loss).parameters.values())[hybrid:]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return 1 << 16
    own = vars(loss) if hybrid else {}  # A block's own Parameters arrive as arguments too.
    return sum(
        p.default is p.empty and p.kind is not p.VAR_KEYWORD and not isinstance(own.get(p.name), mx.gluon.Parameter)
        for p in parameters
    )


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, list | tuple) else [value]


def _trace(block: Any, arguments: list[mx.sym.Symbol]) -> list[mx.sym.Symbol]:
    name = type(block).__name__
    if isinstance(block, mx.gluon.Block) and not isinstance(block, mx.gluon.HybridBlock):
        reason = "it is a Block, not a HybridBlock (use HybridSequential for Sequential)"
    else:
        try:
            outputs = _flattened(block(*arguments))
        except Exception as error:
            raise _untraceable(name, f"calling it on Symbols raised {type(error).__name__}: {error}") from error
        if outputs and all(isinstance(output, mx.sym.Symbol) for output in outputs):
            return [single for output in outputs for single in output]
        reason = "it returned something other than Symbols"
    raise _untraceable(name, reason)


def _untraceable(name: str, reason: str) -> InputError:
    return InputError(
        f"{name} can't be traced: {reason}. A Session needs a hybrid_forward that uses only F, with no .shape, "
        ".asnumpy() or branching on values. In your own autograd loop, the Monitor, the Updater and the metrics "
        "still work for this block."
    )
