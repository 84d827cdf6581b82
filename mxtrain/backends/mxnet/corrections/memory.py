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
_UNAWARE_RESHAPES = frozenset({"squeeze", "reshape_like", "_np_reshape", "_npx_reshape", "_np_squeeze"})  # Of oneDNN
_RESHAPES = _UNAWARE_RESHAPES | {"Reshape", "expand_dims"}


def _plain_input(node: Node, facts: Facts) -> Tensor:
    return changed(node, [plain(node.inputs[0]), *node.inputs[1:]])


def _plain_output(node: Node, facts: Facts) -> Tensor:
    copy = plain(Tensor(node))
    copy.node.name = node.name and f"{PREFIX}plain_{node.name}"  # The node keeps its own name.
    return copy


def _plain_on_both_sides(node: Node, facts: Facts) -> list[Tensor]:
    output, *others = outputs_like(node, _plain_input(node, facts), facts)
    return [plain(output), *others]


def _may_have_onednn_layout(tensor: Tensor, facts: Facts) -> bool:
    if not facts.setting.on_cpu or tensor.node not in facts.near_convolutions:
        return False
    return 3 <= len(facts.shapes.get(tensor, ())) <= 5 and facts.dtypes[tensor] == np.float32


def _may_be_blocked(tensor: Tensor, facts: Facts) -> bool:
    """Whether a tensor or its gradient may have its channels interleaved in groups of 8 or 16."""
    return _may_have_onednn_layout(tensor, facts) and facts.shapes[tensor][1] % 8 == 0


def _reshapes_a_gradient(node: Node, facts: Facts) -> bool:
    """A reshape's backward pass works in place, and leaves the gradient marked with the layout of its old shape."""
    return has_gradient(node, facts) and _may_have_onednn_layout(Tensor(node), facts)


def _reshapes_an_output(node: Node, facts: Facts) -> bool:
    """A reshape that knows nothing of oneDNN leaves its output marked with the layout of the old shape."""
    source = node.inputs[0]
    return _may_be_blocked(source, facts) and facts.shapes[source] != facts.shapes.get(Tensor(node))


def _reshapes_a_volume(node: Node, facts: Facts) -> bool:
    """Reshape, Flatten and expand_dims know oneDNN's layouts only up to 4-D."""
    return _reshapes_an_output(node, facts) and len(facts.shapes[node.inputs[0]]) == 5


def _has_blocked_gradient(node: Node, facts: Facts) -> bool:
    return has_gradient(node, facts) and _may_be_blocked(Tensor(node), facts)


def _batch_norm_has_blocked_layout(norm: Node, facts: Facts) -> bool:
    """BatchNorm reshapes its tensors to 4-D, with the channels on axis 1, and fails if they are blocked."""
    if not _may_be_blocked(norm.inputs[0], facts) and not _may_be_blocked(Tensor(norm), facts):
        return False
    return len(facts.shapes[norm.inputs[0]]) != 4 or norm.option("axis") != 1


def _normalises_one_pixel(norm: Node, facts: Facts) -> bool:
    """oneDNN's cache of kernels can't tell the layouts of one pixel apart.

    Once it has a channels-last kernel, it hands that to a 2-D BatchNorm of the same size, and the process dies.
    """
    return _may_have_onednn_layout(norm.inputs[0], facts) and facts.shapes[norm.inputs[0]][2:] == (1, 1)


def _softmax_has_blocked_layout(node: Node, facts: Facts) -> bool:
    """oneDNN's softmax of the last axis needs its output in the input's layout, and gets that only in place."""
    is_blocked = _may_be_blocked(node.inputs[0], facts)
    return is_blocked and node.option("axis") in (-1, len(facts.shapes[node.inputs[0]]) - 1)


def _rnn_has_blocked_layout(rnn: Node, facts: Facts) -> bool:
    """RNN takes only the plain layout, and a 1-D convolution reads a batch of 8 as 8 channels."""
    outputs = [Tensor(rnn, index) for index in range(facts.last_outputs[rnn] + 1)]
    return any(_may_be_blocked(tensor, facts) for tensor in rnn.inputs + outputs)


def _plain_sequences(rnn: Node, facts: Facts) -> list[Tensor]:
    inputs = [plain(tensor) if _may_be_blocked(tensor, facts) else tensor for tensor in rnn.inputs]
    return named_like_rnn(rnn, [plain(output) for output in outputs_like(rnn, changed(rnn, inputs), facts)])


def _joins_inside_a_block(concat: Node, facts: Facts) -> bool:
    """Concat's backward pass can't cut the gradient inside a block of channels, and the process dies."""
    if not _has_blocked_gradient(concat, facts) or len(facts.shapes[Tensor(concat)]) != 4:
        return False
    block = 8 if facts.shapes[Tensor(concat)][1] % 16 else max(8, vector_width())
    return any(facts.shapes[tensor][1] % block for tensor in concat.inputs)


def _joins_in_swapped_order(concat: Node, facts: Facts) -> bool:
    """If the first part has length 1, oneDNN may store the joined axis ahead of the one before it.

    A softmax or a BatchNorm then fails, as it does on a blocked tensor.
    """
    first, joined = (facts.shapes.get(tensor, ()) for tensor in (concat.inputs[0], Tensor(concat)))
    if len(joined) not in (2, 4):
        return False
    axis = concat.option("dim") % len(joined)
    return axis > 0 and first[axis] == 1 and joined[axis] > joined[axis - 1] and on_onednn(concat, facts)


def _slices_channels(node: Node, facts: Facts) -> bool:
    source = node.inputs[0]
    return _may_be_blocked(source, facts) and facts.shapes[source][1] != facts.shapes[Tensor(node)][1]


def _pools_a_view(node: Node, facts: Facts) -> bool:
    """Max pooling of a view runs MXNet's own kernel, which doesn't tell oneDNN's backward where the maxima were."""
    is_view = node.inputs[0].node.name in facts.setting.views
    return is_view and node.option("pool_type") == "max" and has_gradient(node, facts) and on_onednn(node, facts)


def _is_accumulated(x: Tensor, facts: Facts) -> bool:
    return x.node.is_variable and x.node.name in facts.setting.accumulated


def _summed_inputs(node: Node, facts: Facts) -> list[Tensor]:
    """The inputs whose gradients the node's backward pass is told to add to an array."""
    summed = [x for x in node.inputs if len(facts.readers[x]) >= _MANY_READERS or _is_accumulated(x, facts)]
    return [x for x in summed if x.node in facts.differentiated]


def _may_overwrite_a_sum(node: Node, facts: Facts) -> bool:
    """Without a oneDNN kernel, no backward pass can add to a blocked array. So those sums must all be plain.

    A sum hands one gradient to all of its inputs, and with grad_req="add" a later one gets an earlier one's total.
    """
    summed = _summed_inputs(node, facts) if has_gradient(node, facts) else []
    if node.op in ("elemwise_add", "add_n") and any(_is_accumulated(x, facts) for x in summed):
        return True
    return any(node.op not in _ADDING or _may_be_blocked(x, facts) for x in summed)


def _with_inputs_of_its_own(node: Node, facts: Facts) -> list[Tensor]:
    """MXNet would merge copies that are alike, so each is marked with its reader."""
    summed = _summed_inputs(node, facts)
    copy = changed(node)
    for index, x in enumerate(node.inputs):
        if x in summed:
            own = plain(x) if _may_be_blocked(x, facts) else op("_mul_scalar", x, scalar=1)
            own.node.options["__reader__"] = str(facts.readers[x].index(node))
            copy.node.inputs[index] = own
    return outputs_like(node, copy, facts)


def _sole_variables(addition: Node, facts: Facts) -> list[Tensor]:
    return [x for x in addition.inputs if x.node.is_variable and set(facts.readers[x]) == {addition}]


def _shares_gradient_with_a_variable(addition: Node, facts: Facts) -> bool:
    """`x + y` hands one gradient to both. With static memory, it is skipped if y is a variable that needs none."""
    return facts.setting.static_memory and bool(facts.setting.differentiated) and bool(_sole_variables(addition, facts))


def _with_variables_copied(addition: Node, facts: Facts) -> Tensor:
    sole = _sole_variables(addition, facts)
    return changed(addition, [op("_mul_scalar", x, scalar=1) if x in sole else x for x in addition.inputs])


# These faults need an executor's memory plan. A single call of the operator doesn't have them.
PLANNED = (
    Rule(_UNAWARE_RESHAPES, _reshapes_an_output, _plain_input),
    Rule({"Reshape", "Flatten", "expand_dims"}, _reshapes_a_volume, _plain_input),
    Rule(_RESHAPES, _reshapes_a_gradient, _plain_output),
    Rule({"elemwise_add"}, _shares_gradient_with_a_variable, _with_variables_copied),
)
OWN_INPUTS = Rule(None, _may_overwrite_a_sum, _with_inputs_of_its_own)
RULES = (
    Rule({"BatchNorm"}, _batch_norm_has_blocked_layout, _plain_on_both_sides),
    Rule({"BatchNorm"}, _normalises_one_pixel, _plain_on_both_sides),
    Rule({"softmax", "log_softmax"}, _softmax_has_blocked_layout, _plain_on_both_sides),
    Rule({"RNN"}, _rnn_has_blocked_layout, _plain_sequences),
    Rule({"LRN"}, _has_blocked_gradient, _plain_output),  # LRN reads a blocked gradient as a plain one.
    Rule({"Concat"}, _joins_inside_a_block, _plain_output),
    Rule({"Concat"}, _joins_in_swapped_order, _plain_output),
    Rule({"Pooling"}, _pools_a_view, _plain_input),
    Rule({"slice"}, _slices_channels, _plain_input),
)
