"""The graph that is exported for prediction: the user's, without its training heads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from mxtrain.errors import InputError, listed, unknown_name
from mxtrain.graph.heads import LABELLED, MAKE_LOSS, SOFTMAX, class_axis
from mxtrain.graph.kinds import zero_rnn_states
from mxtrain.graph.nodes import Graph, Node, op, variable_names
from mxtrain.keys import Names
from mxtrain.session.session import Session


def require_session(caller: str, session: object) -> None:
    if not isinstance(session, Session):
        raise InputError(f"{caller} takes a Session, not a {type(session).__name__}.")


def _remove_head(node: Node) -> None:
    """Turn a head into what it computes when it isn't training."""
    data = node.inputs[0]
    if node.op not in SOFTMAX:
        plain = op("sigmoid" if node.op == "LogisticRegressionOutput" else "_copy", data)
    elif node.option("multi_output") or node.option("preserve_shape"):
        plain = op("softmax", data, axis=class_axis(node))
    else:
        rows = op("softmax", op("Flatten", data, name=f"{node.name}_flat"), name=f"{node.name}_rows")
        plain = op("reshape_like", rows, data)
    node.op, node.options, node.inputs = plain.node.op, plain.node.options, plain.node.inputs


def cut(session: Session, names: Names | None) -> Graph:
    """A session's graph, ending at the tensors or layers in `names` if they are given.

    An RNN that was given no initial state gets its zeros in the graph, since no parameter holds them.
    """
    graph = Graph.parse(session.symbol) if names is None else _ending_at(session, names)
    zero_rnn_states(graph, [*session.params, *session.inputs])
    return graph


def _ending_at(session: Session, names: Names) -> Graph:
    tensors = Graph.parse_with_names(session.symbol)[1]
    repeated = Counter(session.symbol.get_internals().list_outputs())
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


def prediction_graph(session: Session, names: Names | None = None) -> Graph:
    """The tensors in `names`, or else those outputs of a session's net that need no label, with the heads gone."""
    graph = cut(session, names)
    for node in graph.nodes():
        if node.op in LABELLED | MAKE_LOSS:
            _remove_head(node)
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
