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
from torch.autograd.function import FunctionCtx

from mxtrain.backends.mxnet import corrections
from mxtrain.backends.torch.arrays import (
    as_sparse_placeholder,
    copy_up,
    dtype_of,
    from_host,
    host_tensor,
    sparse_array,
    to_host,
    upload,
)
from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.graph.nodes import Graph, Node, variable
from mxtrain.graph.rules import Setting, apply
from mxtrain.runtime import private
from mxtrain.runtime.gpus import OperatorError

logger = logging.getLogger(__name__)

Backward: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, backward: Backward, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.differentiate, ctx.inputs = backward, [tensor for tensor in inputs if tensor.requires_grad]
        return tuple(result.data for result in results)

    @staticmethod
    def backward(ctx: FunctionCtx, *above: Tensor) -> tuple[Tensor | None, ...]:
        if (differentiate := ctx.differentiate) is None:
            raise OperatorError("To differentiate a graph twice, pass retain_graph=True to the first backward pass.")
        inputs = ctx.inputs
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.differentiate = ctx.inputs = None  # They hold the forward pass's arrays.
        with torch.no_grad():
            found = differentiate(above)
        if torch.is_grad_enabled():  # A second backward pass would otherwise take these for constants.
            found = [own if own is None else attached([own], [*inputs, *above], _refuse)[0] for own in found]
        return None, None, *found


def _refuse(_: Sequence[Tensor]) -> Sequence[Tensor | None]:
    raise OperatorError("A Function, a CustomOp or an operator that runs on the host has no second derivative.")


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


def compute(node: Node, needed: Sequence[bool], arrays: list[NDArray], out: object = None) -> list[NDArray]:
    """Compute a node with MXNet's kernels, corrected where they are wrong. `needed` says which inputs get gradients."""
    is_dense = all(array.stype == "default" for array in arrays)
    if node.subgraphs or (node.op in corrections.SINGLE_OPERATORS and is_dense and out is None):
        named = {f"input{index}": array for index, array in enumerate(arrays)}
        graph = Graph.parse(attrs.evolve(node, inputs=[variable(name) for name in named]).alone())
        shapes, dtypes = ({name: getattr(array, key) for name, array in named.items()} for key in ("shape", "dtype"))
        trained = [name for name, is_needed in zip(named, needed, strict=True) if is_needed]
        setting = Setting(shapes, dtypes, (), trained, mx.autograd.is_training(), is_call=True)
        if apply(corrections.FIRST, graph, setting) or node.subgraphs:
            symbol = graph.symbol()
            results = mx.nd.CachedOp(symbol)(*(named[name] for name in symbol.list_inputs()))
            return results if isinstance(results, list) else [results]
    return invoke(node.op, node.options, arrays, out)


def run_recorded(
    function: Callable[[list[NDArray]], list[NDArray]], arrays: list[NDArray], needed: Sequence[bool], training: bool
) -> tuple[list[NDArray], Backward]:
    """Call a function on MXNet's own tape. Returns its results, and their backward pass for tensors on any device."""
    variables = [array for array, is_needed in zip(arrays, needed, strict=True) if is_needed]
    with mx.cpu(), mx.autograd.pause():  # MXNet makes a sparse gradient on the default context.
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
    def _written(self) -> Collection[int]:
        return [int(name.removeprefix("input")) for name in self._node.alone().list_auxiliary_states()]

    @torch.compiler.disable
    def __call__(self, *inputs: Tensor, training: bool, device: torch.device) -> tuple[Tensor, ...]:
        given = [sparse_array(tensor) for tensor in inputs]
        if not makes_sparse(self._node) and all(array is None for array in given):
            warn_once(self._node.op)
        arrays = [to_host(widened(tensor)) if own is None else own.detach() for tensor, own in zip(inputs, given)]
        needed = differentiated(inputs)
        results, backward = run_recorded(functools.partial(compute, self._node, needed), arrays, needed, training)
        outputs = [from_host(result.detach(), device) for result in results]
        for slot in self._written:
            if given[slot] is None:  # A sparse state is on the host, where it was written.
                copy_up(host_tensor(arrays[slot]), inputs[slot].data)
        return tuple(map(as_sparse_placeholder, attached(outputs, inputs, backward), map(sparse_array, outputs)))


def makes_sparse(node: Node) -> bool:
    return node.option("stype") not in (None, "default")
