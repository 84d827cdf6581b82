"""Operators that MXNet computes on the host, with its own backward pass, as functions of PyTorch tensors."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import attrs
import mxnet as mx
import torch
from mxnet._ctypes.ndarray import _imperative_invoke
from mxnet.ndarray import NDArray
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from mxtrain.backends.torch.arrays import (
    copy_up,
    dtype_of,
    from_host,
    host_tensor,
    sparse_array,
    standing_for,
    to_host,
    upload,
)
from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.graph.nodes import Graph, Node, variable
from mxtrain.graph.nodes import Tensor as Output
from mxtrain.runtime import private
from mxtrain.runtime.gpus import OperatorError

logger = logging.getLogger(__name__)

Backward: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, backward: Backward, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.differentiate = backward
        return tuple(result.data for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, *above: Tensor) -> tuple[Tensor | None, ...]:
        if (differentiate := ctx.differentiate) is None:
            raise OperatorError("To differentiate a graph twice, pass retain_graph=True to the first backward pass.")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.differentiate = None  # It holds the forward pass's arrays.
        return None, None, *differentiate(above)


def attached(results: Sequence[Tensor], inputs: Sequence[Tensor], backward: Backward) -> tuple[Tensor, ...]:
    """Put results that were computed off PyTorch's tape onto it. `backward` maps their gradients to the inputs'."""
    return _Attached.apply(backward, list(results), *inputs)


def differentiated(inputs: Sequence[Tensor]) -> list[bool]:
    return [tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]


@functools.cache
def warn_once(operator: str) -> None:
    logger.warning(
        "%s has no translation to PyTorch for this call, so MXNet computes it on the host, which is slow. "
        "mxtrain.register_torch_operator adds one.",
        operator,
    )


def invoke(operator: str, options: dict[str, str], arrays: list[NDArray], out: object = None) -> list[NDArray]:
    """Call one of MXNet's own kernels."""
    options = {key: text for key, text in options.items() if not key.startswith("__")}
    if "ctx" in options:
        options["ctx"] = "cpu(0)"
    handle = private.operator_handle(operator).value
    return list(_imperative_invoke(handle, arrays, list(options), list(options.values()), out, False, True))


def run_recorded(
    function: Callable[[list[NDArray]], list[NDArray]], arrays: list[NDArray], needed: Sequence[bool], training: bool
) -> tuple[list[NDArray], Backward]:
    """Call a function on MXNet's own tape. Returns its results, and their backward pass for tensors on any device."""
    variables = [array for array, is_needed in zip(arrays, needed, strict=True) if is_needed]
    with mx.autograd.pause():
        for array in variables:
            # With a dense gradient, MXNet's product would make a CSR matrix dense.
            array.attach_grad(stype="row_sparse" if arrays[0].stype == "csr" and array.stype == "default" else None)
    with mx.autograd.record(training) if variables else mx.autograd.pause(training):
        results = function(arrays)
    has_numpy_shapes = mx.util.is_np_shape()

    def backward(above: Sequence[Tensor]) -> list[Tensor | None]:
        with mx.util.np_shape(has_numpy_shapes), mx.autograd.pause():
            heads = [to_host(gradient.to(dtype_of(result))) for gradient, result in zip(above, results, strict=True)]
            mx.autograd.backward(results, heads, retain_graph=True, train_mode=training)
            dense = (array.grad.tostype("default") for array in variables)
            tensors = [upload(host_tensor(next(dense)), above[0].device) if wanted else None for wanted in needed]
        return [tensor if tensor is None or tensor.is_floating_point() else tensor.double() for tensor in tensors]

    return results, backward


class OnHost:
    """One node of a graph."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @functools.cached_property
    def _symbol(self) -> mx.sym.Symbol:
        inputs = [variable(f"input{index}") for index in range(len(self._node.inputs))]
        internals = Graph([Output(attrs.evolve(self._node, inputs=inputs))]).symbol().get_internals()
        return mx.sym.Group(list(internals)[len(inputs) :])

    @functools.cached_property
    def _written(self) -> Collection[int]:
        return [int(name.removeprefix("input")) for name in self._symbol.list_auxiliary_states()]

    def _compute(self, arrays: list[NDArray]) -> list[NDArray]:
        if not self._node.subgraphs:
            return invoke(self._node.op, self._node.options, arrays)
        results = mx.nd.CachedOp(self._symbol)(*arrays)
        return results if isinstance(results, list) else [results]

    @torch.compiler.disable
    def __call__(self, *inputs: Tensor, training: bool, device: torch.device) -> tuple[Tensor, ...]:
        given = [sparse_array(tensor) for tensor in inputs]
        if not makes_sparse(self._node) and all(array is None for array in given):
            warn_once(self._node.op)
        arrays = [to_host(widened(tensor)) if own is None else own.detach() for tensor, own in zip(inputs, given)]
        results, backward = run_recorded(self._compute, arrays, differentiated(inputs), training)
        outputs = [from_host(result.detach(), device) for result in results]
        for slot in self._written:
            copy_up(host_tensor(arrays[slot]), inputs[slot].data)
        return tuple(map(standing_for, attached(outputs, inputs, backward), map(sparse_array, outputs)))


def makes_sparse(node: Node) -> bool:
    return node.options.get("stype", "default") != "default"
