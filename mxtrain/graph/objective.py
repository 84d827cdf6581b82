"""Turn the user's graph into the one that a pass runs: mean-loss gradients, the loss itself, fetched tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Literal, TypeVar

import attrs
import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.errors import InputError, ShapeError, listed, unknown_name
from mxtrain.graph import heads, kinds, rnn, traits
from mxtrain.graph.indices import Check, batch_checks
from mxtrain.graph.losses import Losses, block_gradient
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, op, variable, variable_names
from mxtrain.graph.reduction import Term
from mxtrain.graph.rows import Example, fit_to_batch
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Shape

# "evaluate" computes the outputs and the loss of training, with BatchNorm and Dropout in inference mode.
Mode = Literal["train", "evaluate", "predict"]
# A result of a pass: ("output", index), ("fetch", name), ("gradient", name), ("label", index of the head's output),
# ("totals", 0), which holds `Losses.totals`, or in a trial ("head input", "TERM.INDEX") for a CustomOp head.
Slot = tuple[str, str | int]
Named = TypeVar("Named")
OUT_GRAD = f"{PREFIX}out_grad"


def out_grad_name(index: int) -> str:
    """The input that holds the gradient that the user gives for an output."""
    return f"{OUT_GRAD}{index}"


def out_grad_dtype(dtypes: Mapping[str, DTypeLike]) -> str:
    return "float64" if np.float64 in dtypes.values() else "float32"


@attrs.frozen(cache_hash=True)
class Request:
    """Everything about a pass that decides its graph."""

    mode: Mode
    shapes: tuple[tuple[str, Shape], ...]
    rows: int
    key: Hashable = None
    masked: tuple[str, ...] = ()
    fetch: tuple[str, ...] = ()
    scaling: Scaling = Scaling()
    watched: bool = False
    example: Example | None = None
    trial: bool = False  # Its results are compared with another pass's, so it uses no random numbers.


@attrs.frozen
class Target:
    """A prediction that metrics can score, and what its head knows about the label."""

    output: int
    label: str | None = None
    axis: int | None = None
    ignore: float | None = None


@attrs.define
class Outline:
    """What the results of a pass mean, whichever runner computed them."""

    output_names: list[str]
    targets: list[Target] = attrs.field(factory=list)  # The default for a metric comes first.
    terms: list[Term] = attrs.field(factory=list)
    custom_heads: dict[int, Node] = attrs.field(factory=dict)  # In a trial, by the index of their terms

    @classmethod
    def of_block(cls, outputs: int, terms: list[Term]) -> Outline:
        """For a block that has no graph."""
        names = [f"output{index}" for index in range(outputs)] if outputs > 1 else ["output"]
        return cls(names, [Target(index) for index in range(outputs)], terms)


@attrs.define
class Objective:
    """A graph to run. `slots` names its first outputs; the rest are loss heads."""

    symbol: mx.sym.Symbol  # The user's, for observers
    graph: Graph
    outline: Outline
    slots: list[Slot] = attrs.field(factory=list)
    checks: list[Check] = attrs.field(factory=list)
    probes: dict[str, str] = attrs.field(factory=dict)  # Fetched gradient -> the zero input that receives it
    gradient_scale: float = 1.0  # What is left to apply to the gradients, for heads with no grad_scale

    def emit(self, kind: str, key: str | int, tensor: Tensor, blocked: bool = True) -> None:
        self.graph.outputs.insert(len(self.slots), op("BlockGrad", tensor) if blocked else tensor)
        self.slots.append((kind, key))


@contextlib.contextmanager
def from_heads() -> Iterator[None]:
    """Surrounds a backward pass. Only then does MXNet tell whether a CustomOp is a loss head."""
    try:
        yield
    except mx.MXNetError as error:
        if "head_gradient is required" not in str(error):
            raise
        raise headless_custom_operator() from None


def headless_custom_operator() -> InputError:
    return InputError(
        "The net ends in a CustomOp that needs a gradient from above, so it is no loss head. Wrap that output "
        "in mx.sym.MakeLoss to train on it, or in mx.sym.BlockGrad to only read it."
    )


def resolve(name: str, named: Mapping[str, Named]) -> Named | None:
    """The tensor of that name, or the output of the layer of that name."""
    return next((named[name + end] for end in ("", "_output", "_fwd_output") if name + end in named), None)


def build(
    symbol: mx.sym.Symbol,
    visible: int,
    request: Request,
    param_shapes: Mapping[str, Shape],
    dtypes: Mapping[str, DTypeLike],
    labels: Collection[str],
    frozen: Collection[str],
) -> Objective:
    """Build the graph of a pass. The first `visible` outputs of `symbol` are the net's, and the rest a Gluon loss's."""
    given = dict(request.shapes)
    known = {**param_shapes, **given}
    graph, named = Graph.parse_with_names(symbol) if request.fetch else (Graph.parse(symbol), {})
    rnn.zero_rnn_states(graph, known)
    absent = [name for name in variable_names(graph.outputs) if name not in known and name not in labels]
    if absent:
        raise InputError(
            f"The net for bucket {request.key!r} needs {listed(absent)}, which the Session's first bucket does not "
            "have. Make the Session with the bucket_key whose net has every parameter."
        )
    objective = Objective(symbol, Graph([]), Outline(symbol.list_outputs()[:visible]))
    steered = {index: t for index, t in enumerate(graph.outputs[:visible]) if out_grad_name(index) in given}
    gluon_heads = [heads.origin(tensor) for tensor in graph.outputs[visible:]]
    # As under a Trainer, a Gluon loss is all that is differentiated, and a CustomOp below it is no head.
    ends = graph.outputs[visible:] or graph.outputs
    found = [head for head in heads.find_heads(ends) if head.op != "Custom" or Tensor(head) not in steered.values()]
    found = [head for head in found if heads.grad_scale(head)]  # With a scale of 0 it is just an output.
    idle = [node for node in graph.nodes() if node.op in traits.HEAD and node not in found]
    missing = {name for name in labels if name not in given}
    for index, head in enumerate(found + idle if missing else []):
        _give_zero_labels(head, missing, index)

    fetched = _fetch(objective, request, graph, named)
    outputs = dict(enumerate(graph.outputs[:visible]))
    if missing:
        outputs = {index: tensor for index, tensor in outputs.items() if missing.isdisjoint(variable_names([tensor]))}
        if not (outputs or fetched) or not missing.isdisjoint(variable_names(fetched.values())):
            raise InputError(
                f"The result is computed from {listed(sorted(missing))}. Put that into the batch, name an inner "
                "tensor with fetch=, or add the prediction to the net's outputs with mx.sym.BlockGrad."
            )
    training = request.mode == "train"
    for index, tensor in outputs.items():
        objective.emit("output", index, tensor, tensor.node.is_variable or (training and tensor.node not in found))
    for name, tensor in fetched.items():
        objective.emit("fetch", name, tensor)
    if request.mode != "predict":
        objective.graph.outputs += [Tensor(head) for head in found if all(t.node is not head for t in outputs.values())]

    shapes = fit_to_batch(objective.graph, known, request.rows, request.example)
    unknown = [tensor.node.name for tensor in objective.graph.tensors() if tensor not in shapes]
    if unknown:
        raise ShapeError(
            f"The shape of {listed(filter(None, unknown), 4)} depends on the data's values, and a Session needs shapes "
            "that follow from the inputs' shapes. Multiply by a mask instead of selecting with it."
        )
    heads.check_softmax_axes(objective.graph, shapes)
    objective.checks = batch_checks(objective.graph, shapes, given, param_shapes)
    sources = {}
    if request.mode != "predict":
        sources = {head: heads.origin(head.inputs[1]).name for head in found + idle if head.op in traits.LABELLED_HEAD}
        rowwise = request.example.places(given, request.rows) if request.example else given
        losses = Losses(objective.graph, shapes, rowwise, request.rows, request.scaling, request.trial)
        losses.add_heads(found, gluon_heads, graph.outputs[:visible], request.masked, dtypes)
        for head in idle:
            block_gradient(head)
        if steered:
            dtype = out_grad_dtype(dtypes)
            losses.add_given([_with_gradient(*pair, shapes, given) for pair in steered.items()], dtype)
        objective.outline.terms, objective.gradient_scale = losses.terms, losses.gradient_scale
        if totals := losses.totals:
            objective.emit("totals", 0, totals)
    _add_targets(objective, list(outputs.values()), sources, given)
    kinds.freeze_statistics(objective.graph, frozen)
    if request.trial:
        _prepare_trial(objective, found)
    return objective


def _with_gradient(
    index: int, output: Tensor, shapes: Mapping[Tensor, Shape], given: Mapping[str, Shape]
) -> tuple[Tensor, Tensor]:
    if (head := heads.origin(output)).op in traits.HEAD:
        raise InputError(
            f"Output {index} comes from the head {head.name!r}, which defines its own gradient. Give None for it in "
            "out_grads."
        )
    check_out_grad(index, given[out_grad_name(index)], shapes[output])
    return output, variable(out_grad_name(index))


def check_out_grad(index: int, given: Shape, output: Shape) -> None:
    if given != output:
        raise ShapeError(f"out_grads[{index}] has shape {given}, but output {index} has {output}.")


def _prepare_trial(objective: Objective, found: list[Node]) -> None:
    """A CustomOp head has no loss to compare, so its inputs are put out, from which its gradient can be computed."""
    for term, head in enumerate(found):
        if head.op == "Custom":
            objective.outline.custom_heads[term] = attrs.evolve(head, options=dict(head.options))
            for index, tensor in enumerate(head.inputs):
                objective.emit("head input", f"{term}.{index}", tensor)
    kinds.make_deterministic(objective.graph)


def _give_zero_labels(head: Node, missing: Collection[str], index: int) -> None:
    """A head needs a label input even in prediction, which doesn't read it. Give it a variable of zeros."""
    if head.op not in traits.MAKE_LOSS:
        for position, tensor in enumerate(head.inputs[1:], 1):
            if any(name in missing for name in variable_names([tensor])) and (
                head.op != "Custom" or tensor.node.is_variable
            ):
                head.inputs[position] = variable(f"{PREFIX}label{index}_{position}")


def _fetch(objective: Objective, request: Request, graph: Graph, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Find the tensors to fetch. A gradient is fetched as that of a zero added to its tensor."""
    fetched = {}
    for name in request.fetch:
        if tensor := resolve(name, named):
            fetched[name] = tensor
        elif request.mode == "train" and (tensor := resolve(name.removesuffix("_backward"), named)):
            if tensor in graph.outputs or tensor.node.name in objective.symbol.list_auxiliary_states():
                raise InputError(f"There is no {name}: outputs and auxiliary states have no gradient.")
            objective.probes[name] = f"{PREFIX}probe_{name}"
            graph.replace(tensor, op("elemwise_add", tensor, variable(objective.probes[name])))
        else:
            raise unknown_name("tensor", name, named)
    return fetched


def _add_targets(
    objective: Objective, outputs: list[Tensor], sources: Mapping[Node, str], labels: Collection[str]
) -> None:
    """List the outputs that metrics can score: heads with a label first, and MakeLoss outputs last."""
    others = []
    for index, tensor in enumerate(outputs):
        head = tensor.node
        if head not in sources:
            others.append(Target(index))
            continue
        label = sources[head] if sources[head] in labels else None
        if head.op in traits.SOFTMAX_HEAD and not head.inputs[1].node.is_variable:
            objective.emit("label", index, head.inputs[1])  # As the head sees it: reshaped, transposed or computed
        axis = heads.class_axis(head) if head.op in traits.SOFTMAX_HEAD else None
        objective.outline.targets.append(Target(index, label, axis, heads.ignored_label(head)))
    objective.outline.targets += sorted(others, key=lambda target: outputs[target.output].node.op in traits.MAKE_LOSS)
