"""Where one of MXNet's kernels is wrong, a rewrite into operators that are right. docs/operators.md lists them.

They apply whatever `optimize` is, add no variable, and leave a graph with no faulty layer as it is.
"""

from __future__ import annotations

from mxtrain.backends.mxnet.corrections import (
    control_flow,
    images,
    layers,
    memory,
    numpy_ops,
    recurrent,
    reuse,
    statistics,
    tensors,
)
from mxtrain.graph import traits
from mxtrain.graph.rules import Rule

__all__ = ["ALL", "FIRST", "LAST", "SINGLE_LAST", "SINGLE_OPERATORS"]

# Ahead of the rewrites for speed, which then see only sound layers
FIRST: tuple[Rule, ...] = (
    *(*numpy_ops.RULES, *recurrent.RULES, *layers.RULES, *images.RULES, *tensors.RULES),
    control_flow.inside_bodies(lambda: ALL),
    control_flow.STATES,
)
# After them: they have a faster form of PReLU, and change the layouts and readers of tensors.
LAST = (layers.PRELU, statistics.RULE, *reuse.RULES, *memory.RULES, *memory.PLANNED, memory.OWN_INPUTS)
ALL: tuple[Rule, ...] = FIRST + LAST
# In place of LAST for one imperative call, which works in no planned memory
SINGLE_LAST = (layers.PRELU, statistics.RULE, *memory.RULES, memory.OWN_INPUTS)
# The operators whose calls may need a correction. The rule for `relu` needs the calls around it.
SINGLE_OPERATORS = frozenset(name for rule in FIRST + SINGLE_LAST for name in rule.operators or ()) - traits.RELU
