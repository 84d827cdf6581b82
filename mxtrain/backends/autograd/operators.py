"""Imperative calls of operators: each as a small graph, and the few that need handling of their own."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.backends.autograd import history
from mxtrain.backends.autograd.history import Origin, Stock
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.runtime import private
from mxtrain.runtime.contexts import computed_by_torch

COPY = private.operator_handle("_copyto").value


def as_symbol(operator: str, options: Mapping[str, str], count: int) -> mx.sym.Symbol:
    """A call of an operator on `count` inputs, as a graph."""
    return private.single_operator(operator, dict(options), [f"input{index}" for index in range(count)])


def as_node(operator: str, options: Iterable[tuple[str, object]], inputs: list[Tensor]) -> Node:
    texts = tuple((key, str(value)) for key, value in options)
    return Node(operator, "", dict(_with_input_count(operator, texts, len(inputs))), inputs)


@functools.lru_cache(1024)
def _with_input_count(operator: str, options: tuple[tuple[str, str], ...], count: int) -> dict[str, str]:
    """In a graph, an operator such as Concat needs an option that says how many inputs it has."""
    return Graph.parse(as_symbol(operator, dict(options), count)).outputs[0].node.options


def dropout_with_mask(stock: Stock, handle: int, x: NDArray, origin: Origin | None, rest: Sequence[Any]) -> NDArray:
    """Call Dropout, and record it as a product with its mask. MXNet hands that over only into an `out` array."""
    keys, values, _, is_numpy, _ = rest
    node = Node("Dropout", "", dict(zip(keys, map(str, values), strict=True)))
    output, mask = (type(x)(mx.nd.ndarray._new_empty_handle()) for _ in range(2))
    stock(handle, [x], keys, values, [output, mask], is_numpy, False)
    assert origin is not None
    if not node.option("p") or not (history.is_training() or node.option("mode") == "always"):
        history.add("_copy", (), [origin], [output])
    elif x.ctx.device_type == "gpu":  # cuDNN's mask has a format of its own.
        history.add("Dropout", None, [origin], [output], keep=True)
    else:
        history.add("broadcast_mul", (), [origin, mask.detach()], [output])
    return output


def pad(stock: Stock, x: Any, pad_width: object, mode: str = "constant", **options: Any) -> Any:
    """`np.pad`, whose Python code drops `constant_values`."""
    padded = stock(x, pad_width, mode, **options)  # It checks the arguments.
    if not options.get("constant_values"):
        return padded
    functions = mx.nd.numpy._internal if isinstance(x, NDArray) else mx.sym.numpy._internal
    return functions.pad(x, pad_width, mode="constant", constant_value=options["constant_values"])


def record_copy(source: NDArray, origin: Origin, target: NDArray) -> None:
    """The tape doesn't follow an array to where PyTorch computes."""
    if (source.ctx, source.dtype) == (target.ctx, target.dtype):
        history.add("_copy", (), [origin], [target])
    elif not computed_by_torch(target.ctx):
        history.add("copyto", None, [origin], [target], keep=True)
