"""Inputs that layers use as indices: labels, ids and lengths. On bad ones, MXNet trains in silence or crashes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import attrs
import numpy as np

from mxtrain.errors import InputError
from mxtrain.graph import heads
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.shapes import Shape


@attrs.frozen
class IndexRule:
    """The input `name` holds whole numbers from `least` to `most`, or `padding`."""

    name: str
    layer: str
    least: int
    most: int
    padding: float | None = None

    def check(self, values: np.ndarray) -> None:
        data = np.ma.filled(values, self.least)
        whole = data.dtype.kind != "f" or (data == np.floor(data)).all()
        if whole and data.min() >= self.least and data.max() <= self.most:
            return
        bad = ~((data >= self.least) & (data <= self.most) & (data == np.floor(data)) | (data == self.padding))
        if bad.any():
            where = tuple(int(index) for index in np.argwhere(bad)[0])
            position = f"row {where[0]}" + (f", position {where[1:]}" if len(where) > 1 else "")
            raise InputError(
                f"{self.name} holds {data[where]!s} at {position}, but layer {self.layer!r} takes whole numbers from "
                f"{self.least} to {self.most}. Correct the data or the layer's size. To leave a label out, mask it "
                "(numpy.ma), or set the head's use_ignore and ignore_label."
            )


def index_rules(graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str]) -> list[IndexRule]:
    """The rules for those `inputs` that reach a layer unchanged, but for their shape."""
    readers = graph.consumers()
    return [
        IndexRule(source.name, node.name, least, most, padding)
        for node in graph.nodes()
        for slot, least, most, padding in _ranges(node, [shapes[tensor] for tensor in node.inputs], readers)
        if (source := heads.origin(node.inputs[slot])).is_variable and source.name in inputs
    ]


def _ranges(
    node: Node, shapes: list[Shape], readers: Mapping[Tensor, list[Node | None]]
) -> Iterator[tuple[int, int, int, float | None]]:
    """For each input of the node that is an index: its position, its least and greatest value, and its padding."""
    if node.op == "Embedding":
        yield 0, 0, node.option("input_dim") - 1, -1
    elif node.op in heads.SOFTMAX and shapes[0] != shapes[1]:
        yield 1, 0, heads.as_rows(node, shapes[0])[1] - 1, heads.ignored_label(node)
    elif node.op in ("SVMOutput", "softmax_cross_entropy"):
        yield 1, 0, shapes[0][-1] - 1, None
    elif node.op == "pick":
        # A label that is also read elsewhere, or whose loss is weighted, may well be masked there.
        after = readers[Tensor(node)] + [
            later for reader in readers[Tensor(node)] if reader for later in readers[Tensor(reader)]
        ]
        weighted = any(reader and reader.op == "broadcast_mul" for reader in after)
        if not weighted and len(readers[Tensor(heads.origin(node.inputs[1]))]) == 1:
            yield 1, 0, shapes[0][node.option("axis", -1)] - 1, None
    elif node.op == "CTCLoss":
        yield 1, 0, shapes[0][-1] - 1, -1
        if node.option("use_data_lengths"):
            yield 2, 0, shapes[0][0], None
        if node.option("use_label_lengths"):
            yield len(shapes) - 1, 0, shapes[1][1], None
    elif node.op in ("SequenceLast", "SequenceReverse") and node.option("use_sequence_length"):
        yield 1, int(node.op == "SequenceLast"), shapes[0][node.option("axis", 0)], None
