"""Rewrites that make a graph faster on a CPU and keep its mathematics. Nodes keep their names."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import attrs
import numpy as np

from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, op, upstream, variable
from mxtrain.graph.shapes import Shape

# Below this many multiplications, padding's extra operators cost more than the vectorised kernel saves.
MIN_WORK = 1_000_000
# The most that padding may multiply a convolution's arithmetic by.
MAX_GROWTH = 2.1
# Below this many multiplications, handing work to a second thread costs more than it saves.
TINY_WORK = 30_000_000

# oneDNN sizes these kernels for the thread count at their first use, so that count must not change. Custom is Python.
_THREADED = frozenset({"Convolution", "Deconvolution", "Pooling", "BatchNorm", "LRN", "RNN", "Custom"})
_MONOTONE = frozenset({"relu", "tanh", "sigmoid", "softrelu", "softsign"})
_STEADY = frozenset({"Cast", "L2Normalization", "Pad", "Reshape", "transpose"})


def _is_monotone(node: Node) -> bool:
    return (node.option("act_type") if node.op == "Activation" else node.op) in _MONOTONE


def pool_first(graph: Graph) -> None:
    """Move max pooling ahead of a monotone activation, which then has fewer values to work on."""
    readers = graph.consumers()
    for pool in graph.nodes():
        if pool.op != "Pooling" or pool.option("pool_type", "max") != "max":
            continue
        # A window that lies wholly in the padding has no maximum to pass through the activation.
        kernel, pad, stride = (
            np.array(pool.option(key) or default) for key, default in (("kernel", 1), ("pad", 0), ("stride", 1))
        )
        overhangs = pool.option("pooling_convention", "valid") != "valid" and (np.any(pad) or np.any(stride > kernel))
        shrinks = np.any(stride > 1) and not np.any(pad >= kernel) and not overhangs
        activation = pool.inputs[0].node
        if (shrinks or pool.option("global_pool")) and _is_monotone(activation) and readers[pool.inputs[0]] == [pool]:
            pool.inputs[0] = activation.inputs[0]
            graph.replace(Tensor(pool), Tensor(activation))
            activation.inputs[0] = Tensor(pool)
            readers = graph.consumers()


def stack_rows(graph: Graph, shapes: Mapping[Tensor, Shape], images: Collection[str], width: int) -> None:
    """Give a convolution of one-channel `images` its kernel's rows as channels: shifted copies of the image.

    oneDNN has no vectorised kernel for the weights' gradient of one channel. The images must need no gradient.
    """
    for node in graph.nodes():
        if node.op != "Convolution" or not node.inputs[0].node.is_variable or node.inputs[0].node.name not in images:
            continue
        image, weight = node.inputs[:2]
        usual = all(
            set(node.option(key) or [value]) == {value} for key, value in (("stride", 1), ("dilate", 1), ("pad", 0))
        )
        if not usual or len(shapes[image]) != 4 or shapes[image][1] != 1 or node.option("layout", "NCHW") != "NCHW":
            continue
        (filters, _, rows, columns), (count, _, height, _) = shapes[weight], shapes[Tensor(node)]
        growth = width / rows * (-(-filters // width) * width) / filters
        if rows < width and growth <= MAX_GROWTH and math.prod(shapes[Tensor(node)]) * rows * columns >= MIN_WORK:
            shifted = [op("slice_axis", image, axis=2, begin=row, end=row + height) for row in range(rows)]
            filler = op("_zeros", shape=(count, width - rows, height, shapes[image][3]), dtype="float32")
            node.inputs[0] = op("Concat", *shifted, filler, dim=1, num_args=rows + 1)
            node.inputs[1] = _extended(
                weight, (filters, rows * columns), (filters, width * columns), (filters, width, 1, columns)
            )
            node.options["kernel"] = str((1, columns))


def _extended(tensor: Tensor, old: tuple[int, int], new: tuple[int, int], shape: Shape) -> Tensor:
    """See a tensor as an `old` matrix, extend that with zeros to `new`, and give it `shape`."""
    if old == new:
        return tensor
    widths = (0, 0, 0, 0, 0, new[0] - old[0], 0, new[1] - old[1])
    return op(
        "Reshape", op("Pad", op("Reshape", tensor, shape=(1, 1, *old)), mode="constant", pad_width=widths), shape=shape
    )


def shield_concats(graph: Graph, shapes: Mapping[Tensor, Shape], width: int) -> None:
    """Keep a gradient in oneDNN's blocked layout away from a Concat that cuts inside a block, which would crash."""
    for node in reversed(graph.nodes()):
        if node.op == "Concat" and node.option("dim", 1) == 1 and len(shapes[Tensor(node)]) > 2:
            cuts_inside = any(shapes[tensor][1] % width for tensor in node.inputs)
            if cuts_inside and shapes[Tensor(node)][1] % 8 == 0:
                graph.replace(Tensor(node), op("slice_axis", Tensor(node), axis=0, begin=0, end=None))


@attrs.define
class _Padder:
    shapes: Mapping[Tensor, Shape]
    width: int
    padded: set[Tensor] = attrs.field(factory=set)
    cropped: dict[Tensor, Tensor] = attrs.field(factory=dict)
    mirrors: dict[str, str] = attrs.field(factory=dict)

    def rounded(self, channels: int) -> int:
        return -(-channels // self.width) * self.width

    def widen_vector(self, tensor: Tensor) -> Tensor:
        [size] = self.shapes[tensor]
        return _extended(tensor, (1, size), (1, self.rounded(size)), (-1,))

    def crop(self, tensor: Tensor) -> Tensor:
        if tensor in self.padded and tensor not in self.cropped:
            self.cropped[tensor] = op("slice_axis", tensor, axis=1, begin=0, end=self.shapes[tensor][1])
        return self.cropped.get(tensor, tensor)

    def convolution(self, node: Node) -> bool:
        data, weight = node.inputs[:2]
        filters, channels, *kernel = self.shapes[weight]
        if node.option("num_group", 1) != 1 or node.option("layout", "NCHW") != "NCHW" or len(kernel) != 2:
            return False
        # oneDNN has a kernel of its own for images of up to three channels.
        inputs = channels if channels <= 3 and data not in self.padded else self.rounded(channels)
        growth = inputs * self.rounded(filters) / (channels * filters)
        work = math.prod(self.shapes[Tensor(node)]) * channels * math.prod(kernel)
        if not 1 < growth <= MAX_GROWTH or work < MIN_WORK:
            return False
        if inputs > channels and data not in self.padded:
            rows, _, *image = self.shapes[data]
            data = _extended(
                data, (rows, channels * math.prod(image)), (rows, inputs * math.prod(image)), (rows, inputs, *image)
            )
        area, wide = math.prod(kernel), self.rounded(filters)
        weight = _extended(weight, (filters, channels * area), (wide, inputs * area), (wide, inputs, *kernel))
        node.inputs = [data, weight, *map(self.widen_vector, node.inputs[2:])]
        node.options["num_filter"] = str(self.rounded(filters))
        if filters % self.width:
            self.padded.add(Tensor(node))
        return True

    def batch_norm(self, node: Node, shared: bool) -> bool:
        states = [tensor.node for tensor in node.inputs[3:]]
        if shared or node.option("axis", 1) != 1 or node.option("output_mean_var") or node.option("eps", 1e-3) <= 0:
            return False
        # An operator can only update a variable, so the running statistics get longer twins.
        twins = {f"{PREFIX}padded_{state.name}": state.name for state in states}
        self.mirrors |= twins
        node.inputs = [node.inputs[0], *map(self.widen_vector, node.inputs[1:3]), *map(variable, twins)]
        return True

    def carries(self, node: Node, readers: Mapping[Tensor, list[Node | None]]) -> bool:
        """Whether the node treats channels apart, and keeps finite values finite, so that padding may pass."""
        if not node.inputs or node.inputs[0] not in self.padded:
            return False
        if node.op == "BatchNorm":
            return self.batch_norm(node, shared=any(len(readers[state]) > 1 for state in node.inputs[3:]))
        if node.op == "Pooling":
            return node.option("layout", "NCHW") == "NCHW" and node.option("pool_type", "max") in ("max", "avg")
        if node.op == "LeakyReLU":
            return node.option("act_type", "leaky") in ("leaky", "elu")
        if node.op in ("elemwise_add", "add_n"):
            return all(tensor in self.padded for tensor in node.inputs)
        return _is_monotone(node)


def pad_channels(
    graph: Graph, shapes: Mapping[Tensor, Shape], dtypes: Mapping[Tensor, np.dtype], width: int
) -> dict[str, str]:
    """Pad convolutions with zero filters to a multiple of `width`, without which oneDNN falls back to GEMM.

    A padded channel is always multiplied by zero weights, or cropped, before anything else reads it. Returns the
    new auxiliary states, each with the name of the user's state that its first values must mirror.
    """
    padder = _Padder(shapes, width)
    readers = graph.consumers()
    for node in graph.nodes():
        plain = not any(tensor in padder.padded for tensor in node.inputs[1:])
        if node.op == "Convolution" and plain and dtypes[Tensor(node)] == np.float32 and padder.convolution(node):
            continue
        if padder.carries(node, readers):
            padder.padded.add(Tensor(node))
        else:
            node.inputs = [padder.crop(tensor) for tensor in node.inputs]
    graph.outputs = [padder.crop(tensor) for tensor in graph.outputs]
    return padder.mirrors


def prepare_fusion(graph: Graph, dtypes: Mapping[Tensor, np.dtype], params: Collection[str]) -> bool:
    """Whether MXNet's inference fusion is safe for the graph and gains anything. If so, ready the graph for it."""
    nodes = graph.nodes()
    weighted = [node for node in nodes if node.op in ("Convolution", "FullyConnected", "BatchNorm")]
    # A fused layer keeps the weights that it saw first, so they must not come from the batch.
    sources = upstream(tensor for node in weighted for tensor in node.inputs[1:])
    constant = all(node.name in params if node.is_variable else node.op in _STEADY for node in sources)
    usual = all(
        dtypes[Tensor(node)] == np.float32 and node.option("axis", 1) == 1 and not node.option("output_mean_var")
        for node in weighted
    )
    if not (constant and usual and any(node.op == "Convolution" for node in nodes)):
        return False
    for node in nodes:
        if node.op == "elemwise_add":  # Fusing a sum into a convolution mixes up inputs that the two share.
            node.op, node.options = "add_n", {"num_args": "2"}
        if node.op == "_copy" or (node.op == "Dropout" and node.option("mode") != "always"):
            node.op, node.options = "BlockGrad", {}  # Fusion removes these, and loses track of a variable below them.
    # A fused layer keeps only its last tensor, even if something else reads an earlier one. BlockGrad ends a fusion.
    readers = graph.consumers()
    for tensor in map(Tensor, weighted):
        if len(readers[tensor]) > 1:
            graph.replace(tensor, op("BlockGrad", tensor))
    graph.outputs = [op("BlockGrad", tensor) for tensor in graph.outputs]
    return True


def is_tiny(graph: Graph, shapes: Mapping[Tensor, Shape]) -> bool:
    """Whether a pass is too small to gain from a second thread, and safe to run on one."""
    work = 10 * sum(map(math.prod, shapes.values()))
    for node in graph.nodes():
        if node.op in _THREADED or node.subgraphs:
            return False
        if node.op in ("FullyConnected", "dot", "batch_dot"):
            work += math.prod(shapes[Tensor(node)]) * max(shapes[node.inputs[1]][-2:])
    return work < TINY_WORK
