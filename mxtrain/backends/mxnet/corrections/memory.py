"""Corrections that put a copy between a kernel and memory that it mishandles."""

from __future__ import annotations

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, has_gradient, on_onednn, outputs_like, plain
from mxtrain.backends.mxnet.corrections.recurrent import named_like_rnn
from mxtrain.graph.nodes import PREFIX, Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule
from mxtrain.runtime.cpu import vector_width

# From this many terms on, MXNet sums a gradient by having each reader's backward pass add to one array.
_MANY_READERS = 8
# The backward passes that are known to add when told to. Many others overwrite the array.
_ADDING = frozenset(
    {
        *("FullyConnected", "Convolution", "Embedding", "Activation", "dot", "batch_dot", "sum"),
        *("Concat", "Reshape", "transpose", "slice_axis", "SliceChannel", "BlockGrad", "add_n"),
        *(f"{kind}_{name}" for kind in ("elemwise", "broadcast") for name in ("add", "sub", "mul", "div")),
        *(f"_{name}_scalar" for name in ("plus", "minus", "rminus", "mul", "div")),
    }
)
_RESHAPES = frozenset({"Reshape", "expand_dims", "squeeze", "reshape_like"})


def _plain_input(node: Node, facts: Facts) -> Tensor:
    return changed(node, [plain(node.inputs[0]), *node.inputs[1:]])


def _plain_output(node: Node, facts: Facts) -> Tensor:
    copy = plain(Tensor(node))
    copy.node.name = node.name and f"{PREFIX}plain_{node.name}"  # The node keeps its own name.
    return copy


def _plain_on_both_sides(node: Node, facts: Facts) -> list[Tensor]:
    output, *others = outputs_like(node, _plain_input(node, facts), facts)
    return [plain(output), *others]


def _may_be_onednns(tensor: Tensor, facts: Facts) -> bool:
    if not facts.setting.on_cpu or tensor.node not in facts.near_convolutions:
        return False
    return 3 <= len(facts.shapes.get(tensor, ())) <= 5 and facts.dtypes[tensor] == np.float32


def _may_be_blocked(tensor: Tensor, facts: Facts) -> bool:
    """Whether a tensor or its gradient may have its channels interleaved in groups of 8 or 16."""
    return _may_be_onednns(tensor, facts) and facts.shapes[tensor][1] % 8 == 0


def _reshapes_a_gradient(node: Node, facts: Facts) -> bool:
    """Backward works in place, and leaves the gradient marked with the layout of its old shape."""
    return has_gradient(node, facts) and _may_be_onednns(Tensor(node), facts)


def _reshapes_an_output(node: Node, facts: Facts) -> bool:
    """The same in forward, for the reshapes that know nothing of oneDNN."""
    source = node.inputs[0]
    return _may_be_blocked(source, facts) and facts.shapes[source] != facts.shapes.get(Tensor(node))


def _reshapes_a_volume(node: Node, facts: Facts) -> bool:
    """The other reshapes know oneDNN's layouts only up to 4-D."""
    return _reshapes_an_output(node, facts) and len(facts.shapes[node.inputs[0]]) == 5


def _has_blocked_gradient(node: Node, facts: Facts) -> bool:
    return has_gradient(node, facts) and _may_be_blocked(Tensor(node), facts)


def _reshapes_blocks(norm: Node, facts: Facts) -> bool:
    """BatchNorm reshapes its tensors to 4-D, with the channels on axis 1, and fails if they are blocked."""
    if not _may_be_blocked(norm.inputs[0], facts) and not _may_be_blocked(Tensor(norm), facts):
        return False
    return len(facts.shapes[norm.inputs[0]]) != 4 or norm.option("axis", 1) != 1


def _normalises_one_pixel(norm: Node, facts: Facts) -> bool:
    """oneDNN's cache of kernels can't tell the layouts of one pixel apart.

    Once it has a channels-last kernel, it hands that to a 2-D BatchNorm of the same size, and the process dies.
    """
    return _may_be_onednns(norm.inputs[0], facts) and facts.shapes[norm.inputs[0]][2:] == (1, 1)


def _normalises_blocks(node: Node, facts: Facts) -> bool:
    """Along the last axis, oneDNN computes it. Unless that is in place, the output has another layout than it needs."""
    is_blocked = _may_be_blocked(node.inputs[0], facts)
    return is_blocked and node.option("axis", -1) in (-1, len(facts.shapes[node.inputs[0]]) - 1)


def _recurs_over_blocks(rnn: Node, facts: Facts) -> bool:
    """It takes only the plain layout, and a 1-D convolution reads a batch of 8 as 8 channels."""
    outputs = [Tensor(rnn, index) for index in range(facts.last_outputs[rnn] + 1)]
    return any(_may_be_blocked(tensor, facts) for tensor in rnn.inputs + outputs)


def _plain_sequences(rnn: Node, facts: Facts) -> list[Tensor]:
    inputs = [plain(tensor) if _may_be_blocked(tensor, facts) else tensor for tensor in rnn.inputs]
    return named_like_rnn(rnn, [plain(output) for output in outputs_like(rnn, changed(rnn, inputs), facts)])


def _joins_inside_a_block(concat: Node, facts: Facts) -> bool:
    """oneDNN can't cut the gradient there, and the process dies."""
    if not _has_blocked_gradient(concat, facts) or len(facts.shapes[Tensor(concat)]) != 4:
        return False
    block = 8 if facts.shapes[Tensor(concat)][1] % 16 else max(8, vector_width())
    return any(facts.shapes[tensor][1] % block for tensor in concat.inputs)


def _joins_in_swapped_order(concat: Node, facts: Facts) -> bool:
    """If the first part has length 1, oneDNN may store the joined axis ahead of the one before it.

    A softmax or a BatchNorm then fails, as it does on a blocked tensor.
    """
    first, joined = (facts.shapes.get(tensor, ()) for tensor in (concat.inputs[0], Tensor(concat)))
    if len(joined) not in (2, 4) or not on_onednn(concat, facts):
        return False
    axis = concat.option("dim", 1) % len(joined)
    return axis > 0 and first[axis] == 1 and joined[axis] > joined[axis - 1]


def _slices_channels(node: Node, facts: Facts) -> bool:
    source = node.inputs[0]
    return _may_be_blocked(source, facts) and facts.shapes[source][1] != facts.shapes[Tensor(node)][1]


def _pools_a_view(node: Node, facts: Facts) -> bool:
    """For a view, forward is MXNet's own kernel, and leaves oneDNN's backward no record of where the maxima were."""
    is_view = node.inputs[0].node.name in facts.setting.views
    return is_view and node.option("pool_type", "max") == "max" and has_gradient(node, facts) and on_onednn(node, facts)


def _crowded_inputs(node: Node, facts: Facts) -> list[Tensor]:
    crowded = [tensor for tensor in node.inputs if len(facts.readers[tensor]) >= _MANY_READERS]
    return [tensor for tensor in crowded if tensor.node in facts.differentiated]


def _may_overwrite_a_sum(node: Node, facts: Facts) -> bool:
    """Without a oneDNN kernel, no backward pass can add to a blocked array. So those sums must all be plain."""
    crowded = _crowded_inputs(node, facts) if has_gradient(node, facts) else []
    return any(node.op not in _ADDING or _may_be_blocked(tensor, facts) for tensor in crowded)


def _with_inputs_of_its_own(node: Node, facts: Facts) -> list[Tensor]:
    """MXNet would merge copies that are alike, so each is marked with its reader."""
    crowded = _crowded_inputs(node, facts)
    copy = changed(node)
    for index, x in enumerate(node.inputs):
        if x in crowded:
            own = plain(x) if _may_be_blocked(x, facts) else op("_mul_scalar", x, scalar=1)
            own.node.options["__reader__"] = str(facts.readers[x].index(node))
            copy.node.inputs[index] = own
    return outputs_like(node, copy, facts)


# These faults need an executor's memory plan. A single call of the operator doesn't have them.
PLANNED = (
    Rule({"reshape_like", "squeeze"}, _reshapes_an_output, _plain_input),
    Rule({"Reshape", "Flatten", "expand_dims"}, _reshapes_a_volume, _plain_input),
    Rule(_RESHAPES, _reshapes_a_gradient, _plain_output),
    Rule(None, _may_overwrite_a_sum, _with_inputs_of_its_own),
)
RULES = (
    Rule({"BatchNorm"}, _reshapes_blocks, _plain_on_both_sides),
    Rule({"BatchNorm"}, _normalises_one_pixel, _plain_on_both_sides),
    Rule({"softmax", "log_softmax"}, _normalises_blocks, _plain_on_both_sides),
    Rule({"RNN"}, _recurs_over_blocks, _plain_sequences),
    Rule({"LRN"}, _has_blocked_gradient, _plain_output),  # It reads a blocked gradient as a plain one.
    Rule({"Concat"}, _joins_inside_a_block, _plain_output),
    Rule({"Concat"}, _joins_in_swapped_order, _plain_output),
    Rule({"Pooling"}, _pools_a_view, _plain_input),
    Rule({"slice"}, _slices_channels, _plain_input),
)
