"""From a Session to checked source."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import attrs
from torch import nn

from mxtrain.errors import InputError
from mxtrain.exporters.deploy import mark_relus_that_absorb_nan, parameters_in, prediction_graph
from mxtrain.exporters.sizes import Sizes, batch_axis, shapes_of
from mxtrain.exporters.torch.module import new_module, predictor, training_predictor
from mxtrain.exporters.torch.source import Parameters, Source
from mxtrain.exporters.torch.table import check_operators
from mxtrain.exporters.tracing import PREDICTING, NoGraphError, Trace, trace_prediction, trace_training
from mxtrain.exporters.verify import Arrays, Predict, Verifier, read_request, require_checkable, require_true_trace
from mxtrain.graph import traits
from mxtrain.graph.kinds import freeze_statistics, is_random
from mxtrain.graph.nodes import Graph, Node, variable_names
from mxtrain.graph.shapes import Spec
from mxtrain.keys import Names
from mxtrain.model.initializers import gluon_constants
from mxtrain.session.session import Session

logger = logging.getLogger(__name__)


def _deployed(session: Session, trace: Trace, outputs: Names | None) -> Trace:
    """The trace without its heads, nor the BlockGrad with which a Symbol marks an output as no loss."""
    graph = prediction_graph(session, outputs, trace.graph)
    while session.block is None and any(tensor.node.op == "BlockGrad" for tensor in graph.outputs):
        graph.outputs = [tensor.node.inputs[0] if tensor.node.op == "BlockGrad" else tensor for tensor in graph.outputs]
    freeze_statistics(graph, session.frozen)
    return attrs.evolve(trace, graph=graph)


def _identities(graph: Graph, known: dict[object, int]) -> dict[Node, int]:
    """A number for each node, which is the same for nodes of other graphs that compute the same."""
    numbers: dict[Node, int] = {}
    for node in graph.nodes():
        operands = [(numbers[tensor.node], tensor.output) for tensor in node.inputs]
        key = node.name if node.is_variable else (node.op, str(sorted(node.options.items())), *operands)
        numbers[node] = known.setdefault(key, len(known))
    return numbers


def _training_branch(session: Session, predicted: Trace, outputs: Names | None, checked: bool) -> Trace | None:
    """The trace of training, if it computes something else than `predicted` does."""
    trace, known = trace_training(session), dict[object, int]()
    if trace.uses_function:
        raise InputError("it calls an autograd.Function, whose backward pass has no translation")
    whole = _deployed(session, trace, None)
    if checked:
        require_true_trace(session, whole)
    own, other = _identities(predicted.graph, known), _identities(whole.graph, known)
    wanted = [(own[tensor.node], tensor.output) for tensor in predicted.graph.outputs]
    if outputs is None and wanted == [(other[tensor.node], tensor.output) for tensor in whole.graph.outputs]:
        return None
    if outputs is not None and {number for number, _ in wanted} <= set(other.values()):
        return None
    trace = whole if outputs is None else _deployed(session, whole, outputs)
    check_operators(trace.graph.nodes())
    for node in trace.graph.nodes():
        if node.option(PREDICTING) and (
            node.op in traits.BATCH_NORM or (is_random(node) and node.op in ("Dropout", "RNN"))
        ):
            raise InputError(f"it runs layer {node.name!r} outside autograd's training mode")
    return trace


def convert(session: Session, outputs: Names | None, verify: object, in_memory: bool) -> tuple[Source, nn.Module]:
    """The source of a session's net, and the module that it makes."""
    checked, real_batch = read_request(verify)
    if checked:
        require_checkable(session.inputs)
        require_true_trace(session)
    whole = Trace.of_graph(Graph.parse(session.symbol)) if session.block is None else trace_prediction(session)
    if whole.uses_function:
        raise InputError(
            "The block calls an autograd.Function, whose backward pass has no translation to PyTorch. "
            "Write it with F's operators, such as F.BlockGrad or F.contrib.gradientmultiplier."
        )
    traces, untrainable = [_deployed(session, whole, outputs)], None
    check_operators(traces[0].graph.nodes())
    try:
        if session.block is not None and (trained := _training_branch(session, traces[0], outputs, checked)):
            traces.append(trained)
    except InputError as error:
        reason = error.reason if isinstance(error, NoGraphError) else str(error).rstrip(".")
        untrainable = f"The block's training branch was not converted: {reason}."
        logger.warning("%s The module raises NotImplementedError in training mode.", untrainable)

    values: Arrays = {}
    statistics, constants = set(), set()
    for trace in traces:
        values |= parameters_in(trace.graph, session)
        statistics.update(trace.graph.symbol().list_auxiliary_states())
        constants.update(gluon_constants(trace.graph.symbol()))
        mark_relus_that_absorb_nan(trace.graph, values)
    params = Parameters(values, set(session.trainable), statistics, constants)
    source = Source(traces, session.inputs, params, in_memory, untrainable)
    net = new_module(source)

    for index, trace in enumerate(traces):

        def export(graph: Graph, specs: Mapping[str, Spec], trace: Trace = trace) -> Predict:
            part = Source([attrs.evolve(trace, graph=graph)], specs, params, in_memory)
            return predictor(part, new_module(part))

        specs = {name: spec for name, spec in source.inputs.items() if name in variable_names(trace.graph.outputs)}
        sizes = Sizes(trace.graph, shapes_of(specs), shapes_of(values))
        if not sizes.free_if_possible(batch_axis(specs)) and not index:
            logger.warning("The net's graph fixes its batch size, so the PyTorch module takes no other.")
        if checked:
            verifier = Verifier(session, trace.graph, values, outputs is not None or bool(index), "PyTorch", export)
            predict = training_predictor(source) if index else predictor(source, net)
            verifier.verify(predict, sizes, None if index else real_batch)
    return source, net
