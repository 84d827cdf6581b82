"""What the audit runs a net on: a Session, or MXNet alone."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import mxnet as mx
import numpy as np

from audit.case import Values, operator_in
from audit.trials import Net, Trial
from mxtrain import Session, Spec
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.shapes import tensor_dtypes, tensor_shapes
from mxtrain.runtime import private


def _call(node: Node, inputs: list[mx.nd.NDArray], options: dict[str, str]) -> mx.nd.NDArray | list[mx.nd.NDArray]:
    if node.op == "RNN" and node.option("mode") != "lstm":
        inputs = [*inputs[:3], None, *inputs[3:]]
    if node.op == "CTCLoss" and not node.option("use_data_lengths"):
        inputs = [*inputs[:2], None, *inputs[2:]]
    return operator_in(mx.nd, node.op)(*inputs, **options)


def call_in_turn(graph: Graph, arrays: Mapping[str, mx.nd.NDArray]) -> list[mx.nd.NDArray]:
    """Call a graph's operators one by one."""
    shapes, computed = tensor_shapes(graph, {name: array.shape for name, array in arrays.items()}), {}
    for node in graph.nodes():
        inputs = [computed[tensor.node][tensor.output] for tensor in node.inputs]
        options = {key: text for key, text in node.options.items() if not key.startswith("__")}
        if node.op == "_zeros":  # A Symbol may leave the batch size open.
            options["shape"] = str(shapes[Tensor(node)])
        if node.is_variable:
            result = arrays[node.name]
        elif node.op == "Reshape" and not node.option("reverse"):
            result = inputs[0].reshape(node.option("shape"))  # As people write it: a view
        else:
            result = _call(node, inputs, options)
        computed[node] = result if isinstance(result, list) else [result]
    return [computed[tensor.node][tensor.output] for tensor in graph.outputs]


class Replay(mx.gluon.Block):
    """A plain Block that calls a Symbol's operators one by one."""

    def __init__(self, symbol: mx.sym.Symbol) -> None:
        super().__init__(prefix="")
        self._graph = Graph.parse(symbol)
        for name in dict.fromkeys(symbol.list_inputs()).keys() - {"above"}:
            self.params.get(name, allow_deferred_init=True, differentiable=name not in symbol.list_auxiliary_states())

    def forward(self, above: mx.nd.NDArray) -> mx.nd.NDArray:
        arrays = {name: parameter.data() for name, parameter in self.params.items()}
        return call_in_turn(self._graph, arrays | {"above": above})[0]


def _as_block(net: Net, trial: Trial, hybridized: bool) -> mx.gluon.Block:
    product = net.symbol.get_children()[0]
    above = mx.sym.var("above", dtype=trial.dtype)
    block = mx.gluon.SymbolBlock(product, above) if hybridized else Replay(product)
    dtypes = tensor_dtypes(Graph.parse(product), {"above": trial.dtype})
    for tensor, dtype in dtypes.items():
        if tensor.node.name in net.values:
            parameter = block.params[tensor.node.name]
            parameter.shape, parameter.dtype = net.values[parameter.name].shape, dtype
            parameter.initialize("zeros")
    return block


class OnSession:
    """`kind` is "executors" or, for the autograd runner, "block" or "hybridized"."""

    def __init__(self, net: Net, trial: Trial, size: int, kind: str = "executors") -> None:
        options = {"net": net.symbol}
        if kind != "executors":
            options = {"net": _as_block(net, trial, kind == "hybridized"), "loss": lambda x: x, "trace": False}
        self.session = Session(
            **options,
            inputs={"above": Spec((1, size), trial.dtype)},
            labels=[],
            optimizer=mx.optimizer.SGD(learning_rate=0, rescale_grad=1),
            params=net.values,
            frozen=[name for name in net.symbol.list_arguments() if name not in ["above", *net.learnable]],
            optimize=trial.optimize,
        )

    def load(self, values: Values) -> None:
        self.session.set_params(values)

    def predict(self, above: np.ndarray) -> np.ndarray:
        return self.session.predict({"above": above})[0]

    def train(self, above: np.ndarray, update: bool = True) -> tuple[np.ndarray, Values]:
        """The first output, and by name each gradient or else each state."""
        output = self.session.step({"above": above}, update=update).outputs[0]
        return output, {name: array.asnumpy() for name, array in {**self.session.params, **self.session.grads}.items()}


class OnMXNet:
    """An executor from `simple_bind`: MXNet's own, or the `corrected` one of `mxtrain run`."""

    def __init__(self, net: Net, trial: Trial, size: int, corrected: bool = False) -> None:
        self._learnable = net.learnable
        with Corrector().installed() if corrected else private.unfused():
            self.executor = net.symbol.simple_bind(
                mx.cpu(), dict.fromkeys(net.learnable, "write"), {"above": trial.dtype}, above=(1, size)
            )
        self._arrays = self.executor.arg_dict | self.executor.aux_dict

    def load(self, values: Values) -> None:
        for name, value in values.items():
            mx.nd.array(value, dtype=self._arrays[name].dtype).copyto(self._arrays[name])

    def predict(self, above: np.ndarray) -> np.ndarray:
        output = self.executor.forward(above=above)[0].asnumpy()
        for array in self._arrays.values():  # Inference leaves weights in oneDNN's layout. Reading undoes that.
            private.host_view(array)
        return output

    def train(self, above: np.ndarray, update: bool = True) -> tuple[np.ndarray, Values]:
        if not update:
            mx.random.seed(0)
        output = self.executor.forward(is_train=True, above=above)[0].asnumpy()
        self.executor.backward()
        mx.nd.waitall()
        arrays = self._arrays | {name: self.executor.grad_dict[name] for name in self._learnable}
        return output, {name: array.asnumpy() for name, array in arrays.items()}


RUNNERS = {kind: functools.partial(OnSession, kind=kind) for kind in ("executors", "block", "hybridized")}
RUNNERS |= {"run": functools.partial(OnMXNet, corrected=True), "mxnet": OnMXNet}
