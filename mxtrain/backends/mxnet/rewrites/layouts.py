"""Which of oneDNN's layouts a tensor gets. The usual one has its channels in blocks of the vector width.

A BatchNorm in another layout, or with a gradient in other blocks than its data's, is about 100 times slower.
"""

from __future__ import annotations

from mxtrain.backends.mxnet.corrections.parts import changed, plain
from mxtrain.backends.mxnet.rewrites.work import is_large
from mxtrain.graph import traits
from mxtrain.graph.nodes import Node, Tensor
from mxtrain.graph.rules import Facts, Rule
from mxtrain.runtime.cpu import vector_width


def _has_aligned_channels(convolution: Node, facts: Facts) -> bool:
    """Whether a convolution's channels come in multiples of the vector width, on both sides and in each group."""
    groups, width = convolution.option("num_group"), vector_width()
    channels, filters = facts.shapes[convolution.inputs[0]][1], facts.shapes[Tensor(convolution)][1]
    if channels == filters == groups or (groups == 1 and channels <= 3):  # These have kernels of their own.
        return filters % width == 0
    return channels % (groups * width) == 0 and filters % (groups * width) == 0


def runs_on_gemm(convolution: Node, facts: Facts) -> bool:
    """Whether a convolution's channels fit none of oneDNN's blocks, not even those narrower than the vector width."""
    groups, filters = convolution.option("num_group"), convolution.option("num_filter")
    channels = facts.shapes[convolution.inputs[0]][1]
    if channels == filters == groups or (groups == 1 and channels < 8):
        return filters % 8 != 0
    block = 4 if groups > 1 and vector_width() == 16 else 8
    return channels % (groups * block) != 0 or filters % (groups * block) != 0


def has_misread_gradient(pool: Node, facts: Facts) -> bool:
    """From an output of one row or column, oneDNN guesses the gradient's layout by the lengths of the axes.

    It guesses wrong if the input has fewer blocks of channels than rows or columns.
    """
    _, channels, *image = facts.shapes[pool.inputs[0]]
    is_flat = 1 in facts.shapes[Tensor(pool)][2:]
    return bool(pool.option("kernel")) and is_flat and channels < vector_width() * max(image)


def _has_misread_output(concat: Node, facts: Facts) -> bool:
    """From an input of one block, it guesses likewise: wrong, if the output has more blocks than the batch has rows."""
    rows, channels, *_ = facts.shapes[Tensor(concat)]
    has_single_block = any(facts.shapes[tensor][1] == vector_width() for tensor in concat.inputs)
    return has_single_block and channels > vector_width() * rows


def _may_choose_another_layout(node: Node, facts: Facts) -> bool:
    if node.op not in (*traits.CONVOLUTION, "Pooling", "Concat") or len(facts.shapes.get(Tensor(node), ())) < 3:
        return False
    if node.op in traits.CONVOLUTION:
        return not _has_aligned_channels(node, facts)
    return has_misread_gradient(node, facts) if node.op == "Pooling" else _has_misread_output(node, facts)


def is_blocked(tensor: Tensor, facts: Facts) -> bool:
    """Whether a tensor is sure to have the usual layout: oneDNN has blocked kernels for the usual convolutions."""
    node = tensor.node
    if node.op == "BatchNorm" and node.option("axis") == 1 and tensor.output == 0:
        node = node.inputs[0].node
    if node.op != "Convolution" or node.option("layout") not in (None, "NCHW"):
        return False
    if any(len(facts.readers[shared]) > 2 for shared in (tensor, Tensor(node))):
        return False  # A correction may give each of many readers a plain copy.
    _, channels, *kernel = facts.shapes[node.inputs[1]]
    is_dense_or_depthwise = node.option("num_group") == 1 or channels == 1
    usual = (
        kernel in ([1, 1], [3, 3])
        and max(node.option("pad") or [0]) <= kernel[0] // 2
        and max(node.option("stride") or [1]) <= 2
        and max(node.option("dilate") or [1]) == 1
    )
    return usual and is_dense_or_depthwise and _has_aligned_channels(node, facts)


def stays_blocked(tensor: Tensor, facts: Facts) -> bool:
    """Whether a tensor has the usual layout, and its gradient either that or the plain one."""
    if not is_blocked(tensor, facts):
        return False
    near = facts.sharing_layouts([tensor.node])
    outputs = [Tensor(node, index) for node in near for index in range(facts.last_outputs[node] + 1)]
    readers = {reader for output in outputs for reader in facts.readers.get(output, ()) if reader}
    return not any(_may_choose_another_layout(node, facts) for node in near | readers)


def _runs_as_batch_norm(node: Node) -> bool:
    return node.op == "BatchNorm" or node.option("act_type") == "prelu"


def _has_narrow_groups(convolution: Node, facts: Facts) -> bool:
    """With AVX-512, groups of a multiple of 4 or 8 channels get blocks of that size."""
    groups = convolution.option("num_group")
    if groups == 1 or vector_width() != 16 or convolution not in facts.differentiated:
        return False
    if not is_large(convolution.inputs[0], facts) and not is_large(Tensor(convolution), facts):
        return False
    filters, channels, *_ = facts.shapes[convolution.inputs[1]]
    if channels % 8 == filters // groups % 8 == 0 and channels * groups % 16 and filters % 16:
        return False  # Every layer with that many channels has blocks of 8.
    is_narrow = channels % 4 == 0 and filters // groups % 4 == 0 and not _has_aligned_channels(convolution, facts)
    return is_narrow and any(map(_runs_as_batch_norm, facts.operators))


def _between_copies(convolution: Node, facts: Facts) -> Tensor:
    """Plain copies on both sides keep the narrow blocks from the other layers."""
    image, *parameters = convolution.inputs
    return plain(changed(convolution, [plain(image), *parameters]))


CONFINE_BLOCKS = Rule({"Convolution"}, _has_narrow_groups, _between_copies)
