"""Where one of MXNet's kernels is wrong, a rewrite into operators that are right. docs/operators.md lists them.

They apply whatever `optimize` is, add no variable, and leave a graph with no faulty layer as it is.
"""

from __future__ import annotations

from mxtrain.backends.mxnet.corrections import images, layers, memory, recurrent, reuse, tensors

__all__ = ["ALL", "FIRST", "LAST", "SINGLE", "SINGLE_OPERATORS"]

# Ahead of the rewrites for speed, which then see only sound layers
FIRST = (*recurrent.RULES, *layers.RULES, *images.RULES, *tensors.RULES)
# After them: they have a faster form of PReLU, and change the layouts and readers of tensors.
LAST = (layers.PRELU, *reuse.RULES, *memory.RULES, *memory.PLANNED)
ALL = FIRST + LAST
# For one imperative call, which works in no planned memory. The rule for `relu` needs the calls around it.
SINGLE = FIRST + memory.RULES
SINGLE_OPERATORS = frozenset(operator for rule in SINGLE for operator in rule.operators or ()) - {"relu", "Softmax"}
