"""Checks of a batch's labels, ids and lengths. On bad ones, MXNet trains in silence or crashes."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, to_numpy
from mxtrain.errors import InputError
from mxtrain.graph import heads, kinds, traits
from mxtrain.graph.nodes import Graph, Node, Tensor, op, upstream, variable_names
from mxtrain.graph.shapes import Shape

_WEIGHTING = traits.MULTIPLY | {"where"}
# On a loss for each position, these keep each value in its place. A total does so over axes of length 1.
_KEEPING_ORDER = traits.RESHAPING | traits.TOTAL | traits.NEGATE | traits.SHIFT | {"Cast", "log"}
_KEEPING_ORDER |= traits.TIMES_SCALAR | traits.OVER_SCALAR
# Ids are computed from parameters with these, as with offsets for each field or a table that renumbers a vocabulary.
_RENUMBERING = traits.ADD | traits.SUBTRACT | traits.MULTIPLY | traits.SHIFT | traits.TIMES_SCALAR | traits.REARRANGING
_RENUMBERING |= traits.SELECTING | traits.JOINING | {"Embedding", "SliceChannel", "where", "_npi_take"}
Readers: TypeAlias = Mapping[Tensor, list[Node | None]]


class Computed:
    """Tensors that follow from a batch's arrays alone. They are computed on the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._symbol = Graph(list(tensors)).symbol()  # A copy, which no rewrite changes
        self.names: list[str] = self._symbol.list_inputs()

    @functools.cached_property
    def _compiled(self) -> mx.nd.CachedOp:
        return mx.nd.CachedOp(self._symbol)

    def __call__(self, arrays: Mapping[str, Array]) -> list[np.ndarray]:
        inputs = [np.asarray(to_numpy(arrays[name])) for name in self.names]
        with mx.autograd.pause():
            results = self._compiled(*(mx.nd.array(values, mx.cpu(), values.dtype) for values in inputs))
        return [result.asnumpy() for result in (results if isinstance(results, list) else [results])]


def _first(bad: np.ndarray, first_row: int = 0) -> tuple[tuple[int, ...], str]:
    """The index of the first bad value, and how a message says it."""
    where = tuple(int(index) for index in np.argwhere(bad)[0])
    return where, f"row {first_row + where[0]}" + (f", position {where[1:]}" if len(where) > 1 else "")


@attrs.frozen
class IndexCheck:
    """`name` holds whole numbers from `least` to `most`, or `padding`."""

    name: str
    layer: str
    least: int
    most: int
    padding: float | None = None
    maskable: bool = False  # It is a label of `pick`, whose loss the code after it may multiply by 0.

    def check(self, arrays: Mapping[str, Array]) -> None:
        data = to_numpy(arrays[self.name])
        if (bad := self.violations(data)) is not None:
            raise self.refusal(data, bad)

    def violations(self, data: np.ndarray) -> np.ndarray | None:
        """Which values are bad, if any is."""
        data = np.ma.filled(data, self.least)
        are_whole = data.dtype.kind != "f" or (data == np.floor(data)).all()
        if not data.size or (are_whole and data.min() >= self.least and data.max() <= self.most):
            return None
        bad = ~((data >= self.least) & (data <= self.most) & (data == np.floor(data)) | (data == self.padding))
        return bad if bad.any() else None

    def refusal(self, data: np.ndarray, bad: np.ndarray, first_row: int = 0) -> InputError:
        where, position = _first(np.atleast_1d(bad), first_row)
        return InputError(
            f"{self.name} holds {np.atleast_1d(data)[where]!s} at {position}, but layer {self.layer!r} takes whole "
            f"numbers from {self.least} to {self.most}. Correct the data or the layer's size. To leave a label out, "
            "mask it (numpy.ma), or set the head's use_ignore and ignore_label."
        )


@attrs.frozen
class ComputedIndexCheck:
    """Indices that the graph computes from the batch, such as its columns. Each counts where its weight is not 0."""

    checks: Sequence[IndexCheck]
    indices: Computed
    weights: Sequence[Computed | None]

    def check(self, arrays: Mapping[str, Array]) -> None:
        if any(np.ma.is_masked(arrays[name]) for name in self.indices.names):
            return  # What is computed from padding may be anything, and there is no telling where it ends up.
        for check, data, weight in zip(self.checks, self.indices(arrays), self.weights, strict=True):
            bad = check.violations(data)
            if bad is not None and weight:
                bad &= weight(arrays)[0].reshape(bad.shape) != 0
            if bad is not None and bad.any():
                raise check.refusal(data, bad)


@attrs.frozen
class ProbabilityCheck:
    """The input `name` holds probabilities, or `ignored` for all classes of a position."""

    name: str
    layer: str
    class_axis: int | None  # None if the label is rearranged on its way to the layer
    ignored: float | None

    def check(self, arrays: Mapping[str, Array]) -> None:
        data = np.ma.filled(to_numpy(arrays[self.name]), 0)
        skipped = data == self.ignored
        if self.class_axis is not None:
            skipped = skipped.all(self.class_axis, keepdims=True)
        bad = ~((data >= -1e-3) & (data <= 1 + 1e-3) | skipped)
        if bad.any():
            where, position = _first(bad)
            raise InputError(
                f"{self.name} holds {data[where]!s} at {position}, but layer {self.layer!r} takes a label of its own "
                "shape as probabilities, from 0 to 1. To leave a position out, set the head's use_ignore, and give "
                "all of the position's classes its ignore_label."
            )


@attrs.frozen
class AlignmentCheck:
    """Each row of a CTC loss's label fits into the row's frames. MXNet gives a loss of 0 for one that doesn't."""

    layer: str
    keys: Sequence[str]  # "label" and, where the layer has them, the numbers of "frames" and "letters"
    sources: Computed
    frames: int
    classes: int
    blank: int

    def check(self, arrays: Mapping[str, Array]) -> None:
        found = {key: values.astype(int) for key, values in zip(self.keys, self.sources(arrays), strict=True)}
        label = found["label"]
        if "letters" in found:
            real = np.arange(label.shape[1]) < found["letters"][:, None]
        else:
            real = np.logical_and.accumulate(label != (-1 if self.blank else 0), axis=1)
        bad = real & ((label < 0) | (label >= self.classes) | (label == self.blank))
        if bad.any():
            where, position = _first(bad)
            raise InputError(
                f"The label of layer {self.layer!r} holds {label[where]} at {position}, but its classes are 0 to "
                f"{self.classes - 1}, and {self.blank} is the blank. Pad a label with {-1 if self.blank else 0}."
            )
        needed = real.sum(1) + (real[:, 1:] & (label[:, 1:] == label[:, :-1])).sum(1)
        frames = np.broadcast_to(found.get("frames", self.frames), needed.shape)
        if (needed > frames).any():
            (row,), position = _first(needed > frames)
            raise InputError(
                f"Layer {self.layer!r} can't align {position}: its label takes {needed[row]} frames, with a blank "
                f"between repeated classes, and the row has {frames[row]}. Leave the row out, or give it more frames."
            )


Check: TypeAlias = IndexCheck | ComputedIndexCheck | ProbabilityCheck | AlignmentCheck


def batch_checks(
    graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str], params: Collection[str] = ()
) -> list[Check]:
    """Everything that the graph demands of the values of `inputs`. A check may also read `params`."""
    return [
        *index_checks(graph, shapes, inputs),
        *computed_index_checks(graph, shapes, inputs, params),
        *alignment_checks(graph, shapes, inputs),
        *probability_checks(graph, shapes, inputs),
    ]


def probability_checks(graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str]) -> list[ProbabilityCheck]:
    checks = []
    for head in graph.nodes():
        if head.op in traits.SOFTMAX_HEAD and shapes.get(head.inputs[0], ()) == shapes.get(head.inputs[1]):
            label = heads.origin(head.inputs[1])
            if label.is_variable and label.name in inputs:
                axis = heads.class_axis(head) if label is head.inputs[1].node else None
                checks.append(ProbabilityCheck(label.name, head.name, axis, heads.ignored_label(head)))
    return checks


def alignment_checks(graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str]) -> list[AlignmentCheck]:
    """For the CTC losses whose labels and lengths are computed from `inputs` alone."""
    checks = []
    for node in graph.nodes():
        if node.op == "CTCLoss" and node.inputs[0] in shapes and set(variable_names(node.inputs[1:])) <= set(inputs):
            optional = {"frames": "use_data_lengths", "letters": "use_label_lengths"}
            keys = ["label", *(key for key, option in optional.items() if node.option(option))]
            frames, _, classes = shapes[node.inputs[0]]
            blank = classes - 1 if node.option("blank_label") == "last" else 0
            checks.append(AlignmentCheck(node.name, keys, Computed(node.inputs[1:]), frames, classes, blank))
    return checks


def index_checks(graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str]) -> list[IndexCheck]:
    """For those `inputs` that reach a layer unchanged, but for their shape, and count at every position."""
    return [check for check, index, weight in _demands(graph, shapes, inputs) if _is_plain(index, weight)]


def computed_index_checks(
    graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str], params: Collection[str]
) -> list[ComputedIndexCheck]:
    """For the other indices that follow from `inputs`, alone or renumbered by `params`."""
    demands = [demand for demand in _demands(graph, shapes, inputs, params) if not _is_plain(*demand[1:])]
    if not demands:
        return []
    checks, indices, weights = zip(*demands, strict=True)
    return [ComputedIndexCheck(checks, Computed(indices), [weight and Computed([weight]) for weight in weights])]


def _is_plain(index: Tensor, weight: Tensor | None) -> bool:
    return weight is None and heads.origin(index).is_variable


def _demands(
    graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str], params: Collection[str] = ()
) -> Iterator[tuple[IndexCheck, Tensor, Tensor | None]]:
    """Each check, the tensor that it is about, and the weight that says at which positions it holds."""
    for node in graph.nodes():
        if node.op not in traits.CHECKED or (
            node.op != "Embedding" and not all(tensor in shapes for tensor in node.inputs)
        ):
            continue
        for slot, least, most, padding in _ranges(node, [shapes.get(tensor, ()) for tensor in node.inputs]):
            index, source = node.inputs[slot], heads.origin(node.inputs[slot])
            if not (any(name in inputs for name in variable_names([index])) and _is_known(index, inputs, params)):
                continue
            masks = _masks(node, graph, inputs) if node.op == "pick" else []
            weight = _weight(node, masks[0], graph.consumers(), shapes, inputs) if len(masks) == 1 else None
            if weight or not masks:
                computed = f"The tensor {source.name!r}, computed from {', '.join(variable_names([index]))},"
                name = source.name if source.is_variable else computed
                yield IndexCheck(name, node.name, least, most, padding, node.op == "pick"), index, weight


def _follows_from(tensor: Tensor, inputs: Collection[str]) -> bool:
    """Whether the host can compute a tensor from dense `inputs`, and get what the pass gets."""
    return all(
        node.name in inputs and kinds.storage_type(node) == "default" if node.is_variable else not kinds.is_random(node)
        for node in upstream([tensor])
    )


def _is_known(index: Tensor, inputs: Collection[str], params: Collection[str]) -> bool:
    """Whether the host can compute an index without running the net's layers."""
    if not _follows_from(index, {*inputs, *params}):
        return False
    from_params: set[Node] = set()
    for node in Graph([index]).nodes():
        if (node.is_variable and node.name not in inputs) or any(t.node in from_params for t in node.inputs):
            from_params.add(node)
    return all(node.is_variable or node.op in _RENUMBERING for node in from_params)


def _masks(pick: Node, graph: Graph, inputs: Collection[str]) -> list[Node]:
    """The layers after a `pick` that may leave out some of its positions, by their labels or by the batch's weights."""
    after, labelled, found = {pick}, set(upstream(pick.inputs[1:])), []
    for node in graph.nodes():
        others = [tensor for tensor in node.inputs if tensor.node not in after]
        if node is not pick and any(tensor.node in labelled for tensor in node.inputs):
            labelled.add(node)
        if len(others) < len(node.inputs):
            after.add(node)
            weighs = node.op in _WEIGHTING and any(t.node in labelled or _follows_from(t, inputs) for t in node.inputs)
            if weighs or node.op in traits.SELECTING or node.op in traits.MAY_OMIT:
                found.append(node)
    return found


def _weight(
    pick: Node, mask: Node, readers: Readers, shapes: Mapping[Tensor, Shape], inputs: Collection[str]
) -> Tensor | None:
    """What a `pick`'s positions are multiplied by, if that plainly follows from the batch."""
    tensor, size = Tensor(pick), math.prod(shapes[pick.inputs[1]])
    while len(readers[tensor]) == 1 and (reader := readers[tensor][0]) and reader.op in _KEEPING_ORDER:
        tensor = Tensor(reader)
    sizes = {math.prod(shapes.get(own, (0,))) for own in (tensor, Tensor(mask))}
    if readers[tensor] != [mask] or mask.op not in _WEIGHTING or sizes != {size}:
        return None
    slot = mask.inputs.index(tensor)
    weight = mask.inputs[0 if mask.op == "where" else 1 - slot]
    if not (_follows_from(weight, inputs) and variable_names([weight])):
        return None
    shape = shapes[Tensor(mask)]
    ones = (1,) * (len(shape) - len(shapes[weight]))  # A condition of fewer axes has an entry for each row.
    weight = op("Reshape", weight, shape=shapes[weight] + ones if mask.op == "where" else ones + shapes[weight])
    return op("broadcast_to", op("logical_not", weight) if slot == 2 else weight, shape=shape)


def _ranges(node: Node, shapes: list[Shape]) -> Iterator[tuple[int, int, int, float | None]]:
    """For each input of the node that is an index: its position, its least and greatest value, and its padding."""
    if node.op == "Embedding":
        yield 0, 0, node.option("input_dim") - 1, -1
    elif node.op in traits.SOFTMAX_HEAD and shapes[0] != shapes[1]:
        yield 1, 0, heads.as_rows(node, shapes[0])[1] - 1, heads.ignored_label(node)
    elif node.op in ("SVMOutput", "softmax_cross_entropy"):
        yield 1, 0, shapes[0][-1] - 1, None
    elif node.op == "pick" and "mode" not in node.options:  # With a mode, the user has said what such an index means.
        yield 1, 0, shapes[0][node.option("axis")] - 1, None
    elif node.op == "CTCLoss":
        yield 1, 0, shapes[0][-1] - 1, -1
        if node.option("use_data_lengths"):
            yield 2, 0, shapes[0][0], None
        if node.option("use_label_lengths"):
            yield len(shapes) - 1, 0, shapes[1][1], None
    elif node.op == "RNN" and node.option("use_sequence_length"):
        yield len(shapes) - 1, 1, shapes[0][0], None
    elif node.op in ("SequenceLast", "SequenceReverse") and node.option("use_sequence_length"):
        yield 1, int(node.op == "SequenceLast"), shapes[0][node.option("axis")], None
