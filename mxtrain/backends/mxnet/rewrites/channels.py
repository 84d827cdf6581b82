"""Channel counts that are multiples of the vector width, without which oneDNN's convolutions fall back to GEMM."""

from __future__ import annotations

import math

import attrs

from mxtrain.backends.mxnet.rewrites.pooling import is_monotone
from mxtrain.backends.mxnet.rewrites.work import is_heavy, is_on_images, reuses_weights
from mxtrain.graph.nodes import PREFIX, Node, Tensor, op, variable
from mxtrain.graph.rules import Facts, Rule
from mxtrain.graph.shapes import Shape
from mxtrain.runtime.cpu import vector_width

# The most that padding may multiply a convolution's arithmetic by.
_MAX_GROWTH = 2.1
# The same, where the unpadded kernel is a fair one: GEMM for filters that are 1x1 or many, or half the vector width.
_MAX_FAIR_GROWTH = 1.5
# For each value of an image that is copied in order to pad it, a convolution must make this many products.
_MIN_PRODUCTS = 100
# The weight of a padded channel, relative to that of the channel that it copies. Rounding drops what it adds.
_NEGLIGIBLE = 2.0**-32


def _rounded(channels: int, width: int) -> int:
    return -(-channels // width) * width


def _lengthened(tensor: Tensor, shape: Shape, axis: int, size: int, fill: float | None = None) -> Tensor:
    """Extend an axis to `size`, with `fill` or else with copies of its last slice."""
    if shape[axis] == size:
        return tensor
    slices = op("Reshape", tensor, shape=(1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    options = {"mode": "edge"} if fill is None else {"mode": "constant", "constant_value": fill}
    padded = op("Pad", slices, pad_width=(0, 0, 0, 0, 0, size - shape[axis], 0, 0), **options)
    return op("Reshape", padded, shape=(*shape[:axis], size, *shape[axis + 1 :]))


def _convolves_one_channel(node: Node, facts: Facts) -> bool:
    image, width = node.inputs[0], vector_width()
    if node not in facts.differentiated or not is_heavy(node, facts) or image.node in facts.differentiated:
        return False
    if facts.setting.watched and not all(tensor.node.is_variable for tensor in node.inputs):
        return False  # A Monitor can look the layer's inputs up only if they are variables.
    filters, _, rows, _ = facts.shapes[node.inputs[1]]
    usual = max([*node.option("stride"), *node.option("dilate"), 1]) == 1 and not any(node.option("pad"))
    growth = width / rows * _rounded(filters, width) / filters
    return facts.shapes[image][1] == 1 and usual and rows < width and growth <= _MAX_GROWTH


def _stack_rows(node: Node, facts: Facts) -> Tensor:
    """Give the convolution its kernel's rows as channels: shifted copies of the image.

    oneDNN has no vectorised kernel for the weights' gradient of one channel.
    """
    image, weight, *bias = node.inputs
    filters, _, rows, columns = facts.shapes[weight]
    count, _, height, _ = facts.shapes[Tensor(node)]
    width = vector_width()
    shifted = [op("slice_axis", image, axis=2, begin=row, end=row + height) for row in range(rows)]
    filler = op("_zeros", shape=(count, width - rows, height, facts.shapes[image][3]), dtype="float32")
    stacked = op("Concat", *shifted, filler, dim=1, num_args=rows + 1)
    weight = _lengthened(weight, (filters, rows, 1, columns), 1, width, fill=0)
    return Tensor(Node(node.op, "", node.options | {"kernel": str((1, columns))}, [stacked, weight, *bias]))


STACK_ROWS = Rule({"Convolution"}, _convolves_one_channel, _stack_rows)


def _is_depthwise(convolution: Node, facts: Facts) -> bool:
    return 1 < convolution.option("num_group") == convolution.option("num_filter") == _channels(convolution, facts)


def _channels(convolution: Node, facts: Facts) -> int:
    return facts.shapes[convolution.inputs[0]][1]


def _growth(convolution: Node, facts: Facts, width: int) -> float:
    """What padding multiplies a convolution's arithmetic by. oneDNN has a kernel of its own for up to 3 channels."""
    filters, channels = convolution.option("num_filter"), _channels(convolution, facts)
    growth = _rounded(filters, width) / filters
    if channels <= 3 or _is_depthwise(convolution, facts):
        return growth
    return growth * _rounded(channels, width) / channels


def _outweighs_a_copy(convolution: Node, facts: Facts) -> bool:
    """Whether a convolution gains more than it costs to pad its input."""
    if _channels(convolution, facts) % 8 == 0:  # It has a kernel with blocks of 8.
        return False
    image, weight, output = (facts.shapes[tensor] for tensor in (*convolution.inputs[:2], Tensor(convolution)))
    products = math.prod(output) * math.prod(weight[1:]) / math.prod(image)
    return _is_depthwise(convolution, facts) or products >= _MIN_PRODUCTS


def _gains(convolution: Node, facts: Facts, width: int) -> bool:
    """Whether padding pays for this convolution's own sake."""
    if not is_heavy(convolution, facts):
        return False
    channels, growth = _channels(convolution, facts), _growth(convolution, facts, width)
    if _is_depthwise(convolution, facts):
        return growth > 1
    if channels <= 3 or not is_heavy(convolution, facts, times=4) or not reuses_weights(convolution, facts):
        return False
    filters = convolution.option("num_filter")
    is_fair = max(convolution.option("kernel")) == 1 or filters >= 6 * channels or channels % 8 == filters % 8 == 0
    return 1 < growth <= (_MAX_FAIR_GROWTH if is_fair else _MAX_GROWTH)


def _treats_channels_apart(node: Node) -> bool:
    return node.op in ("BatchNorm", "Pooling", "LeakyReLU", "elemwise_add", "add_n", "clip") or is_monotone(node)


def _paddable(facts: Facts, width: int) -> set[Node]:
    """The layers that can be padded with no copy of an image, or with one that pays."""
    found: set[Node] = set()
    for node in facts.operators:
        follows = bool(node.inputs) and node.inputs[0].node in found
        if node.op != "Convolution":
            if follows and _treats_channels_apart(node):
                found.add(node)
        elif is_on_images(node, facts) and _growth(node, facts, width) <= _MAX_GROWTH:
            channels = _channels(node, facts)
            has_input = follows or channels <= 3 or channels % width == 0 or _outweighs_a_copy(node, facts)
            if has_input and (node.option("num_group") == 1 or _is_depthwise(node, facts)):
                found.add(node)
    return found


def _worth_padding(facts: Facts, width: int) -> set[Node]:
    """The convolutions that gain, and those that can hand them an input that is padded already."""
    paddable = _paddable(facts, width)
    chosen: set[Node] = set()
    wanted: set[Node] = set()
    for node in reversed(facts.operators):
        if node.op == "Convolution" and node in paddable and (node in wanted or _gains(node, facts, width)):
            chosen.add(node)
            if _channels(node, facts) % width:
                wanted.add(node.inputs[0].node)
        elif node in wanted and _treats_channels_apart(node):
            wanted.update(tensor.node for tensor in node.inputs)
    return chosen


@attrs.define
class _Padder:
    facts: Facts
    width: int
    chosen: set[Node]
    padded: set[Tensor] = attrs.field(factory=set)
    cropped: dict[Tensor, Tensor] = attrs.field(factory=dict)
    states: dict[str, str] = attrs.field(factory=dict)

    def widen(self, tensor: Tensor) -> Tensor:
        """Pad a parameter that has one value, or one filter, for each channel."""
        shape = self.facts.shapes[tensor]
        return _lengthened(tensor, shape, 0, _rounded(shape[0], self.width))

    def crop(self, tensor: Tensor) -> Tensor:
        if tensor in self.padded and tensor not in self.cropped:
            self.cropped[tensor] = op("slice_axis", tensor, axis=1, begin=0, end=self.facts.shapes[tensor][1])
        return self.cropped.get(tensor, tensor)

    def convolution(self, node: Node) -> bool:
        data, weight, *bias = node.inputs
        if data not in self.padded and node not in self.chosen:
            return False
        if node.option("layout") not in (None, "NCHW") or not self.padded.isdisjoint([weight, *bias]):
            return False
        filters, _, *kernel = self.facts.shapes[weight]
        channels, groups = self.facts.shapes[data][1], node.option("num_group")
        wide_filters, wide_channels = _rounded(filters, self.width), _rounded(channels, self.width)
        depthwise = _is_depthwise(node, self.facts)
        if channels <= 3 and not depthwise:
            wide_channels = channels
        if not (groups == 1 or depthwise) or not 1 < _growth(node, self.facts, self.width) <= _MAX_GROWTH:
            return False
        if not depthwise and not reuses_weights(node, self.facts):
            return False

        weight, shape = self.widen(weight), (wide_filters, channels, *kernel)
        if depthwise:
            node.options["num_group"] = str(wide_filters)
        elif wide_channels > channels:
            factors = _lengthened(op("_ones", shape=shape, dtype="float32"), shape, 1, wide_channels, _NEGLIGIBLE)
            weight = op("elemwise_mul", _lengthened(weight, shape, 1, wide_channels), factors)
        if data not in self.padded:
            data = _lengthened(data, self.facts.shapes[data], 1, wide_channels)
        node.inputs = [data, weight, *map(self.widen, bias)]
        node.options["num_filter"] = str(wide_filters)
        if wide_filters > filters:
            self.padded.add(Tensor(node))
        return True

    def batch_norm(self, node: Node) -> bool:
        data, gamma, beta, *states = node.inputs
        shared = any(len(self.facts.readers[state]) > 1 for state in states)
        if shared or node.option("axis") != 1 or node.option("output_mean_var"):
            return False
        if self.facts.setting.training and not node.option("use_global_stats"):
            # The update of the running statistics must go to a variable, so they get longer stand-ins.
            longer = {f"{PREFIX}padded_{state.node.name}": state.node.name for state in states}
            self.states |= longer
            states = [variable(name) for name in longer]
        else:
            states = [self.widen(state) for state in states]
        node.inputs = [data, self.widen(gamma), self.widen(beta), *states]
        return True

    def prelu(self, node: Node) -> bool:
        data, slope = node.inputs
        if self.facts.shapes[slope] == self.facts.shapes[data][1:2]:
            node.inputs = [data, self.widen(slope)]
        return len(self.facts.shapes[slope]) == 1

    def carries(self, node: Node) -> bool:
        """Pass the padding through the node, if it treats each channel apart."""
        if not node.inputs or node.inputs[0] not in self.padded or not _treats_channels_apart(node):
            return False
        if node.op == "BatchNorm":
            return self.batch_norm(node)
        if node.op == "Pooling":
            return node.option("layout") in (None, "NCHW") and node.option("pool_type") in ("max", "avg")
        if node.op == "LeakyReLU":
            kind = node.option("act_type")
            return self.prelu(node) if kind == "prelu" else kind in ("leaky", "elu")
        if node.op in ("elemwise_add", "add_n"):
            return self.padded.issuperset(node.inputs)
        return True


def pad_channels(facts: Facts, width: int) -> dict[str, str]:
    """Pad convolutions to a multiple of `width` channels, and carry the padding through the layers between them.

    A padded channel copies the last real one, and the next convolution gives it that channel's weights, scaled down
    to nothing. Zeros would be simpler, but they turn an infinite input into NaN. Other readers get a cropped tensor.
    Returns the new auxiliary states, each with the name of the user's state that its first values must mirror.
    """
    graph, padder = facts.graph, _Padder(facts, width, _worth_padding(facts, width))
    if not padder.chosen:
        return {}
    nodes = graph.nodes()
    _ = facts.shapes, facts.dtypes, facts.readers  # Worked out now, before the nodes change
    for node in nodes:
        if node.op == "Convolution" and padder.convolution(node):
            continue
        if padder.carries(node):
            padder.padded.add(Tensor(node))
        else:
            node.inputs = [padder.crop(tensor) for tensor in node.inputs]
    graph.outputs = [padder.crop(tensor) for tensor in graph.outputs]
    return padder.states
