"""Updating BatchNorm's running statistics in the forward pass.

On a CPU, MXNet updates them in the backward pass. So a layer without a gradient never does, and a layer that is used
twice takes its batches in the wrong order.
"""

from __future__ import annotations

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, fixed, has_gradient, outputs_like
from mxtrain.graph import traits
from mxtrain.graph.nodes import PREFIX, Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

_WITH_VARIANCE = ("BatchNorm_v1", "_contrib_SyncBatchNorm")  # The others' third output is 1 / sqrt(variance + eps).


def _updates_in_backward(norm: Node, facts: Facts) -> bool:
    if not facts.setting.training or norm.option("use_global_stats") or norm.option("momentum") == 1:
        return False
    is_cudnn = norm.op == "BatchNorm" and not facts.setting.on_cpu
    return not is_cudnn and all(tensor.node.is_variable for tensor in norm.inputs[3:])


def _misses_or_reorders_updates(norm: Node, facts: Facts) -> bool:
    if not _updates_in_backward(norm, facts):
        return False
    users = [reader for reader in facts.readers[norm.inputs[3]] if reader and reader.op in traits.BATCH_NORM]
    return facts.setting.is_call or len(users) > 1 or not has_gradient(norm, facts)


def _share(norm: Node) -> float:
    """The batch's weight in the running average, rounded as MXNet rounds it."""
    return float(1 - np.float32(norm.option("momentum")))


def _variance(norm: Node) -> Tensor:
    if norm.op in _WITH_VARIANCE:
        return Tensor(norm, 2)
    return op("_minus_scalar", op("_power_scalar", Tensor(norm, 2), scalar=-2), scalar=norm.option("eps"))


def _assigned(state: Tensor, kept: float, share: float, term: Tensor, after: Tensor) -> Tensor:
    """state = kept * state + share * term, in place. The optimizers' operators are the only ones that write an input.

    The result has the state's shape, and is computed once `after` is.
    """
    return op("sgd_mom_update", after, term, state, momentum=kept, lr=-share)


def _is_training(dtype: np.dtype) -> Tensor:
    """[1] in a training pass and [0] in inference, where a BatchNorm goes by its running mean."""
    zero, one = (op("_full", shape=(1,), value=value, dtype=dtype.name) for value in (0, 1))
    normalised = op("BatchNorm", op("Reshape", one, shape=(1, 1)), one, zero, zero, one, fix_gamma=False)
    return op("Reshape", op("_lesser_scalar", normalised, scalar=0.5), shape=(1,))


def _with_updates_in_forward(norm: Node, facts: Facts) -> list[Tensor]:
    """The same executor may also run inference, which must leave the statistics exactly as they are."""
    still = changed(norm, momentum=1)
    still.node.name = norm.name  # A monitor sees the layer itself.
    updated = batch_mean = Tensor(still.node, 1)
    training = op("broadcast_to", _is_training(facts.dtypes[norm.inputs[3]]), shape=facts.shapes[norm.inputs[3]])
    for state, value in zip(norm.inputs[3:], (batch_mean, _variance(still.node)), strict=True):
        # Not a product: in inference, BatchNorm_v1 leaves garbage in `value`.
        step = op("where", training, op("elemwise_sub", value, state), op("zeros_like", training))
        updated = _assigned(state, 1, _share(norm), step, updated)

    # MXNet computes only what an output depends on. This reshape changes nothing, but depends on the updates.
    axis = norm.option("axis") % len(facts.shapes[norm.inputs[0]])
    output = op("reshape_like", still, fixed(updated), lhs_begin=axis, lhs_end=axis + 1)
    output.node.name = norm.name and f"{PREFIX}updated_{norm.name}"
    return [output, *outputs_like(norm, still, facts)[1:]]


def updates_as_outputs(facts: Facts) -> None:
    """The cheaper form of RULE, for a graph that runs in one mode and whose caller ignores further outputs."""
    for norm in RULE.matches(facts):
        share, updated = _share(norm), Tensor(norm, 1)
        for state, value in zip(norm.inputs[3:], (updated, _variance(norm)), strict=True):
            updated = _assigned(state, 1 - share, share, value, updated)
        facts.graph.outputs.append(fixed(updated))
        norm.options["momentum"] = "1"


RULE = Rule(traits.BATCH_NORM, _misses_or_reorders_updates, _with_updates_in_forward)
