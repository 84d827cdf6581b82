"""The graph that is exported for prediction: the user's, without its training heads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from mxtrain.errors import InputError, listed, unknown_name
from mxtrain.exporters.sizes import shapes_of
from mxtrain.exporters.tracing import trace_prediction
from mxtrain.graph import traits
from mxtrain.graph.heads import class_axis
from mxtrain.graph.nodes import Graph, Node, Tensor, op, variable_names
from mxtrain.graph.rnn import zero_rnn_states
from mxtrain.graph.shapes import tensor_shapes
from mxtrain.keys import Names
from mxtrain.runtime.private import DTYPES
from mxtrain.session.session import Session

ABSORBS_NAN = "__absorbs_nan__"  # Marks a ReLU that has to turn NaN into 0, as MXNet's Activation does


def require_session(caller: str, session: object) -> None:
    if not isinstance(session, Session):
        raise InputError(f"{caller} takes a Session, not a {type(session).__name__}.")


def _remove_head(node: Node, is_matrix: bool) -> None:
    """Turn a head into what it computes when it isn't training."""
    data = node.inputs[0]
    if node.op not in traits.SOFTMAX_HEAD:
        plain = op("sigmoid" if node.op == "LogisticRegressionOutput" else "_copy", data)
    elif is_matrix or node.option("multi_output") or node.option("preserve_shape"):
        plain = op("softmax", data, axis=class_axis(node))
    else:
        rows = op("softmax", op("Flatten", data, name=f"{node.name}_flat"), name=f"{node.name}_rows")
        plain = op("reshape_like", rows, data)
    node.op, node.options, node.inputs = plain.node.op, plain.node.options, plain.node.inputs


def cut(session: Session, names: Names | None, whole: Graph | None = None) -> Graph:
    """A session's graph, or `whole` in its place, ending at the tensors or layers in `names` if they are given.

    An RNN that was given no initial state gets its zeros in the graph, since no parameter holds them.
    """
    if whole is None:
        whole = Graph.parse(session.symbol) if session.traced else trace_prediction(session).graph
    graph = whole if names is None else _ending_at(session, whole, names)
    params = session.params
    zero_rnn_states(graph, [*params, *session.inputs])
    for node in graph.nodes():  # A block's variables keep the dtype that their Parameters had before any cast().
        if node.is_variable and node.name in params and "__dtype__" in node.options:
            node.options["__dtype__"] = str(DTYPES.index(np.dtype(params[node.name].dtype)))
    return graph


def _ending_at(session: Session, whole: Graph, names: Names) -> Graph:
    symbol = whole.symbol()
    copy, named = Graph.parse_with_names(symbol)
    originals = dict(zip(copy.nodes(), whole.nodes(), strict=True))
    tensors = {name: Tensor(originals[tensor.node], tensor.output) for name, tensor in named.items()}
    repeated = Counter(symbol.get_internals().list_outputs())
    outputs = []
    for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
        key = f"{name}_output" if name not in tensors else name
        if key not in tensors:
            raise unknown_name("tensor or layer", name, sorted(tensors.keys() - session.params.keys()))
        if repeated[key] > 1 and not tensors[key].node.is_variable:
            raise InputError(
                f"{repeated[key]} layers have an output named {key!r}. Give the one to export its own name."
            )
        if session.inputs.keys().isdisjoint(variable_names([tensors[key]])):
            raise InputError(f"{key} doesn't depend on any input ({listed(session.inputs)}), so it is no prediction.")
        outputs.append(tensors[key])
    if not outputs:
        raise InputError("outputs must name at least one tensor or layer.")
    return Graph(outputs)


def prediction_graph(session: Session, names: Names | None = None, whole: Graph | None = None) -> Graph:
    """The tensors in `names`, or else those outputs of a session's net that need no label, with the heads gone."""
    graph = cut(session, names, whole)
    heads = [node for node in graph.nodes() if node.op in traits.HEAD]
    scores = Graph([node.inputs[0] for node in heads if node.op in traits.SOFTMAX_HEAD])
    shapes = tensor_shapes(scores, shapes_of(session.inputs | session.params)) if scores.outputs else {}
    for node in heads:
        _remove_head(node, is_matrix=len(shapes.get(node.inputs[0], ())) == 2)
    outputs = [output for output in graph.outputs if not set(variable_names([output])) & set(session.labels)]
    if names is not None and len(outputs) < len(graph.outputs):
        labelled = listed(output.node.name for output in graph.outputs if output not in outputs)
        raise InputError(f"{labelled} can't be computed without a label ({listed(session.labels)}).")
    if not outputs:
        raise InputError(
            f"Every output of the net needs a label ({listed(session.labels)}), so there is no prediction to export. "
            "Name one with outputs=, or add one, as in mx.sym.Group([loss, mx.sym.BlockGrad(prediction)])."
        )
    return Graph(outputs)


def parameters_in(graph: Graph, session: Session) -> dict[str, np.ndarray]:
    """Copies of the session's parameters that a prediction graph reads."""
    params, inputs = session.params, session.inputs
    return {name: params[name].asnumpy() for name in variable_names(graph.outputs) if name not in inputs}


def mark_relus_that_absorb_nan(graph: Graph, params: Mapping[str, np.ndarray]) -> None:
    """A negative running variance makes a channel NaN, and the net may predict all the same, since a ReLU follows.

    `initialize()` draws such variances for a SymbolBlock, and so for a new SSD of GluonCV.
    """
    spoilt: set[Node] = set()
    for node in graph.nodes():
        variance = params.get(node.inputs[-1].node.name) if node.op in traits.BATCH_NORM else None
        if (variance is not None and variance.min() < 0) or any(tensor.node in spoilt for tensor in node.inputs):
            if node.op == "_contrib_BatchNormWithReLU" or node.option("act_type") == "relu":
                node.options[ABSORBS_NAN] = "True"
            else:
                spoilt.add(node)
