"""Corrections of dense layers, activations, normalisation and softmax heads."""

from __future__ import annotations

import functools
import math

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import (
    always,
    changed,
    fixed,
    has_gradient,
    on_onednn,
    one_minus,
    outputs_like,
    training_flag,
)
from mxtrain.errors import InputError
from mxtrain.graph import heads, traits
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule, is_half_of_softplus

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _trains_only_the_bias(node: Node, facts: Facts) -> bool:
    """oneDNN computes the bias's gradient along with the weight's, and MXNet skips both if the weight needs none."""
    trained = [tensor.node in facts.differentiated for tensor in node.inputs[1:]]
    return trained == [False, True] and on_onednn(node, facts)


def _bias_apart(node: Node, facts: Facts) -> Tensor:
    bias = op("Reshape", node.inputs[2], shape=(-1,))
    return op("broadcast_add", changed(node, node.inputs[:2], no_bias=True), bias)


def _below_zero(x: Tensor) -> Tensor:
    return op("_minimum_scalar", x, scalar=0)


def _trains_input_and_slope(node: Node, facts: Facts) -> bool:
    """PReLU's backward writes the input's gradient over the gradient from above, and then reads that for the slope."""
    return node.option("act_type") == "prelu" and all(tensor.node in facts.differentiated for tensor in node.inputs)


def _prelu(node: Node, facts: Facts) -> Tensor:
    x, slope = node.inputs
    trailing = (1,) * (len(facts.shapes[x]) - 2)
    slope = op("Reshape", slope, shape=facts.shapes[slope] + trailing)
    return op("elemwise_add", op("relu", x), op("broadcast_mul", _below_zero(x), slope))


def _is_trained_selu(node: Node, facts: Facts) -> bool:
    """Below zero, SELU's gradient is scale * (alpha + y), and should be scale * alpha + y."""
    return node.option("act_type") == "selu" and has_gradient(node, facts)


def _selu(node: Node, facts: Facts) -> Tensor:
    return op("_mul_scalar", changed(node, act_type="elu", slope=SELU_ALPHA), scalar=SELU_SCALE)


def _has_negative_slope(node: Node, facts: Facts) -> bool:
    """Outside oneDNN, LeakyReLU tells its two sides apart by the output's sign."""
    is_negative = node.option("act_type") in ("leaky", "elu") and node.option("slope") < 0
    return is_negative and has_gradient(node, facts) and not on_onednn(node, facts)


def _by_sides(node: Node, facts: Facts) -> Tensor:
    below = _below_zero(node.inputs[0])
    below = op("expm1", below) if node.option("act_type") == "elu" else below
    return op("elemwise_add", op("relu", node.inputs[0]), op("_mul_scalar", below, scalar=node.option("slope")))


def _is_trained_rrelu(node: Node, facts: Facts) -> bool:
    """The backward pass of rrelu mixes up its inputs, and the process dies."""
    return node.option("act_type") == "rrelu" and has_gradient(node, facts)


def _rrelu(node: Node, facts: Facts) -> list[Tensor]:
    x, low, high = node.inputs[0], node.option("lower_bound"), node.option("upper_bound")
    noise = op("_random_uniform_like", fixed(x), low=(low - high) / 2, high=(high - low) / 2)
    slopes = fixed(op("_plus_scalar", op("elemwise_mul", noise, training_flag(x)), scalar=(low + high) / 2))
    return [op("elemwise_add", op("relu", x), op("elemwise_mul", _below_zero(x), slopes)), slopes]


def _drops_everything(node: Node, facts: Facts) -> bool:
    """Dropout multiplies zeros by 1 / (1 - p)."""
    return node.option("p") == 1 and (facts.setting.training or node.option("mode") == "always")


def _zeros_in_training(node: Node, facts: Facts) -> Tensor:
    x = node.inputs[0]
    kept = op("zeros_like", x) if node.option("mode") == "always" else one_minus(training_flag(x))
    return op("elemwise_mul", x, kept)


def _relu_with_half_a_slope_at_zero(node: Node, facts: Facts) -> Tensor:
    halves = op("_mul_scalar", node.inputs[0], scalar=0.5)
    return op("elemwise_add", op("relu", halves), op("_maximum_scalar", halves, scalar=0))


def _relu_apart(node: Node, facts: Facts) -> list[Tensor]:
    """BatchNormWithReLU takes only 4-D float32 on a CPU, and misreads its mask if the gradient's layout differs."""
    output, *statistics = outputs_like(node, changed(node, kind="BatchNorm"), facts)
    return [op("Activation", output, act_type="relu"), *statistics]


def _can_be_plain_batch_norm(node: Node, facts: Facts) -> bool:
    """SyncBatchNorm takes a variance as a difference of squares, and shares its buffers by name across all nets.

    BatchNorm_v1 takes only 2-D and 4-D.
    """
    if node.option("output_mean_var"):  # Both put out the variance, where BatchNorm has its inverse root.
        return False
    if node.op == "BatchNorm_v1":
        return len(facts.shapes[node.inputs[0]]) not in (2, 4)
    return node.option("ndev") == 1


def _plain_batch_norm(node: Node, facts: Facts) -> Tensor:
    return changed(node, kind="BatchNorm", key=None, ndev=None)


def _is_faulty_softmax_activation(node: Node, facts: Facts) -> bool:
    """SoftmaxActivation takes only float32. With mode="instance", forward uses the last axis and backward axis 1."""
    differ = node.option("mode") != "channel" and len(facts.shapes[node.inputs[0]]) > 2
    return differ or facts.dtypes[node.inputs[0]] != np.float32


def _softmax(node: Node, facts: Facts) -> Tensor:
    return op("softmax", node.inputs[0], axis=1 if node.option("mode") == "channel" else -1)


def _cross_entropy(node: Node, facts: Facts) -> Tensor:
    """softmax_cross_entropy raises each probability to at least 1e-8, so no row's loss exceeds 18.4."""
    return op("negative", op("sum", op("pick", op("log_softmax", node.inputs[0]), node.inputs[1])))


def _has_probabilities(head: Node, facts: Facts) -> bool:
    return facts.shapes[head.inputs[0]] == facts.shapes[head.inputs[1]]


def _should_ignore_probabilities(head: Node, facts: Facts) -> bool:
    """With probabilities as labels, SoftmaxOutput doesn't look at `use_ignore`."""
    return head.option("use_ignore") and has_gradient(head, facts) and _has_probabilities(head, facts)


def _without_ignored_positions(head: Node, facts: Facts) -> Tensor:
    data, label = head.inputs
    return changed(head, [op("where", heads.counted_probabilities(head), data, fixed(data)), label])


def _should_smooth_positions(head: Node, facts: Facts) -> bool:
    """With `multi_output`, SoftmaxOutput doesn't look at `smooth_alpha`."""
    smooths = head.option("multi_output") and head.option("smooth_alpha")
    return bool(smooths) and has_gradient(head, facts) and not _has_probabilities(head, facts)


def _with_classes_last(head: Node, facts: Facts) -> Tensor:
    data, label = head.inputs
    positions = math.prod(facts.shapes[data][2:]) if head.option("normalization") == "null" else 1
    swapped = functools.partial(op, "SwapAxis", dim1=1, dim2=2)
    inputs = [swapped(op("Reshape", data, shape=(0, 0, -1))), op("Flatten", label)]
    scale = head.option("grad_scale") / positions
    output = swapped(changed(head, inputs, multi_output=None, preserve_shape=True, grad_scale=scale))
    return op("reshape_like", output, fixed(data))


def _has_out_grad(head: Node, facts: Facts) -> bool:
    """With `out_grad`, SoftmaxOutput multiplies by its own output, in place of the gradient from above."""
    return head.option("out_grad") and has_gradient(head, facts)


def out_grad_refusal(name: str) -> InputError:
    return InputError(
        f"Layer {name!r} has out_grad=True, but MXNet never hands it the gradient from above. Write the weighted loss "
        "with log_softmax and pick, and end it in MakeLoss."
    )


def _without_out_grad(head: Node, facts: Facts) -> Tensor:
    if facts.setting.is_call or any(reader and reader.op != "BlockGrad" for reader in facts.readers[Tensor(head)]):
        raise out_grad_refusal(head.name)
    return changed(head, out_grad=None)


PRELU = Rule({"LeakyReLU"}, _trains_input_and_slope, _prelu)
RULES = (
    Rule({"FullyConnected"}, _trains_only_the_bias, _bias_apart),
    Rule({"LeakyReLU"}, _is_trained_selu, _selu),
    Rule({"LeakyReLU"}, _has_negative_slope, _by_sides),
    Rule({"LeakyReLU"}, _is_trained_rrelu, _rrelu),
    Rule({"Dropout"}, _drops_everything, _zeros_in_training),
    Rule(traits.RELU, is_half_of_softplus, _relu_with_half_a_slope_at_zero),
    Rule({"_contrib_BatchNormWithReLU"}, always, _relu_apart),
    Rule({"BatchNorm_v1", "_contrib_SyncBatchNorm"}, _can_be_plain_batch_norm, _plain_batch_norm),
    Rule({"SoftmaxActivation"}, _is_faulty_softmax_activation, _softmax),
    Rule({"softmax_cross_entropy"}, always, _cross_entropy),
    Rule(traits.SOFTMAX_HEAD, _has_out_grad, _without_out_grad),
    Rule(traits.SOFTMAX_HEAD, _should_ignore_probabilities, _without_ignored_positions),
    Rule(traits.SOFTMAX_HEAD, _should_smooth_positions, _with_classes_last),
)
