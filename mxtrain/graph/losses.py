"""Compute each head's loss in the graph, and scale the heads so that the gradient is that of the mean loss."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import attrs
from numpy.typing import DTypeLike

from mxtrain.graph import heads, masking, traits
from mxtrain.graph.heads import HeadLoss
from mxtrain.graph.nodes import Graph, Node, Tensor, op, upstream
from mxtrain.graph.reduction import GIVEN, Count, Term, Totals
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Shape, tensor_dtypes

_UNSCALED = ("Custom", "SVMOutput")  # The heads that have no grad_scale


@attrs.define
class Losses:
    """The terms of a graph's loss. `graph` is changed in place."""

    graph: Graph
    shapes: Mapping[Tensor, Shape]
    inputs: Collection[str]  # Those that have an entry for each row
    rows: int
    scaling: Scaling
    examine: bool  # Whether to look for what keeps a term from being a sum or a mean
    terms: list[Term] = attrs.field(factory=list)
    gradient_scale: float = 1.0  # What is left to apply to the gradients, for heads with no grad_scale
    _totals: list[Tensor] = attrs.field(factory=list)
    _counts: list[object] = attrs.field(factory=list)  # For each term, what computes its count

    @property
    def totals(self) -> Tensor | None:
        """For each known term in turn: its value, and its count if it has one."""
        if len(self._totals) < 2:
            return next(iter(self._totals), None)
        return op("Concat", *self._totals, dim=0, num_args=len(self._totals))

    def add_heads(
        self,
        found: Sequence[Node],
        gluon: Sequence[Node],
        outputs: Sequence[Tensor],
        masked: Collection[str],
        dtypes: Mapping[str, DTypeLike],
    ) -> None:
        """`gluon` are the heads that stand for a Gluon loss, and `outputs` are the net's."""
        if any(head.op in _UNSCALED for head in found):
            self.gradient_scale = self.scaling.of_loss(self.rows)
        for head in found:  # A CustomOp that computes a Gluon loss may ignore the gradient from above.
            if _averages(head) and heads.origin(head.inputs[0]).op == "Custom":
                self.gradient_scale = self.scaling.of_loss(self.shapes[head.inputs[0]][0])
        outer = [head.inputs[0] for head in found if head.op in traits.MAKE_LOSS]
        inner = set(upstream(outer, stop=["BlockGrad"]))
        if not gluon:  # A head with a label that is an output of a Symbol is a loss in its own right.
            inner -= {head for head in map(heads.origin, outputs) if head.op in traits.LABELLED_HEAD}
        totals = Totals(self.graph, self.shapes, self.inputs)
        forms = [self._form(head, totals) for head in found]
        lengths = {head: self.shapes[head.inputs[0]][0] for head in found if head.inputs}
        types = tensor_dtypes(self.graph, dtypes) if masked else {}

        for head, (term, count) in zip(found, forms, strict=True):
            # MakeLoss counts the rows of a one-dimensional loss as one.
            undivided = _averages(head) and len(self.shapes[head.inputs[0]]) == 1
            if masked:
                loss = masking.masked_loss(head, self.shapes, types[Tensor(head)].name, masked, self.rows)
            else:
                loss = heads.head_loss(head, self.shapes)
            rows = 1 if loss.normalised else self.rows
            if gluon and head not in gluon:  # A Trainer divides whatever gradient it gets by the loss's rows.
                rows, undivided = lengths[gluon[0]], False
            elif self.scaling.rescaled and head in gluon and not (loss.normalised or masked):
                rows = lengths[head]  # What "batch" normalization would have divided the reported loss by
            term = attrs.evolve(term, reported=head not in inner, normalised=loss.normalised and not undivided)
            self._add(term, loss, heads.grad_scale(head) / rows, count)
            if not self.scaling.includes(len(self.terms) - 1):
                block_gradient(head)
            elif loss.value is not None:
                factor = self.scaling.of_loss(lengths[head] if undivided else rows) / self.gradient_scale
                _set_scale(head, heads.grad_scale(head) * factor)
                _block_label(head)

    def add_given(self, pairs: Sequence[tuple[Tensor, Tensor]], dtype: str) -> None:
        """Give each output the gradient that is paired with it."""
        self.terms.append(GIVEN)
        scale = self.scaling.includes(len(self.terms) - 1) / self.gradient_scale
        for output, gradient in pairs:
            product = op("elemwise_mul", op("Cast", output, dtype=dtype), op("BlockGrad", gradient))
            self.graph.outputs.append(op("MakeLoss", product, grad_scale=repr(float(scale))))

    def _form(self, head: Node, totals: Totals) -> tuple[Term, tuple[Tensor, float] | None]:
        """What the graph tells of a head and, if it divides by a count of its own making, that count and its least."""
        term, sources, own_count = Term(head.name), head.inputs, None
        if head.op in traits.MAKE_LOSS and head.option("normalization") != "valid":
            shape = self.shapes[head.inputs[0]]
            term = Term(head.name, per_row=math.prod(shape) > 1 and (shape[0] % self.rows == 0 or not _averages(head)))
            if quotient := totals.quotient(head.inputs[0]):
                division, count, least = quotient
                sources, own_count = [division.inputs[0], count], (count, least)
                if not least and (self.examine or self.scaling.only is not None):  # A part may have no valid position.
                    division.inputs[1] = op("elemwise_add", count, op("_equal_scalar", count, scalar=0))
        return totals.examined(term, sources) if self.examine else term, own_count

    def _add(self, term: Term, loss: HeadLoss, scale: float, own_count: tuple[Tensor, float] | None) -> None:
        count, least = own_count or (loss.count, 1.0)
        self._counts.append(count and (Graph([count]).structure(), least))
        if loss.value is None:
            self.terms.append(attrs.evolve(term, known=False))
            return
        value = heads.times(loss.value, scale * loss.factor)
        if loss.count:
            value = op("elemwise_div", value, op("_maximum_scalar", loss.count, scalar=1))
        self._totals.append(value)
        if count:
            self._totals.append(heads.total(op("BlockGrad", count)) if own_count else count)
            term = attrs.evolve(term, count=Count(self._counts.index(self._counts[-1]), least))
        self.terms.append(term)


def _averages(head: Node) -> bool:
    return head.op == "MakeLoss" and head.option("normalization") == "batch"


def _set_scale(head: Node, scale: float) -> None:
    head.op = "MakeLoss" if head.op == "make_loss" else head.op
    head.options["grad_scale"] = repr(float(scale))


def block_gradient(head: Node) -> None:
    """Keep a head from giving a gradient. A BlockGrad after it is not enough, since a head ignores what it gets."""
    if head.op in _UNSCALED:
        states = Graph([Tensor(head)]).symbol().list_auxiliary_states()
        head.inputs = [tensor if tensor.node.name in states else op("BlockGrad", tensor) for tensor in head.inputs]
    else:
        _set_scale(head, 0)
        _block_label(head)


def _block_label(head: Node) -> None:
    """Some heads leave their label's gradient unwritten, which matters where a label is computed from parameters."""
    if head.op in traits.LABELLED_HEAD and not heads.origin(head.inputs[1]).is_variable:
        head.inputs[1] = op("BlockGrad", head.inputs[1])
