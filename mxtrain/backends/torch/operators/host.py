"""Operators that MXNet computes on the host, with its own backward pass."""

from __future__ import annotations

import attrs
import mxnet as mx
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.graph.nodes import Graph, Node, variable
from mxtrain.graph.nodes import Tensor as Output

OPERATORS = frozenset(
    {"Custom", "_contrib_DeformablePSROIPooling"}
    # The sequential matching algorithms of detectors
    | {"_contrib_MultiBoxTarget", "_contrib_Proposal", "_contrib_MultiProposal", "_contrib_bipartite_matching"}
)


def _to_mxnet(tensor: Tensor) -> mx.nd.NDArray:
    values = widened(tensor.detach()).cpu().numpy()
    return mx.nd.array(values, mx.cpu(), values.dtype)


def _to_torch(array: mx.nd.NDArray, device: torch.device) -> Tensor:
    return torch.from_numpy(array.asnumpy()).to(device)


class OnHost:
    """One node as a function of PyTorch tensors. Like any layer, it keeps its operator object from pass to pass."""

    def __init__(self, node: Node) -> None:
        self.names = [f"input{index}" for index in range(len(node.inputs))]
        alone = attrs.evolve(node, inputs=[variable(name) for name in self.names])
        outputs = Graph([Output(alone)]).symbol().get_internals()
        self.symbol = mx.sym.Group([output for output in outputs if output.get_children() is not None])
        self.idle: dict[object, mx.executor.Executor] = {}
        self.is_head = False  # It then gets no gradient from above, and MXNet objects if it needs one.

    @torch.compiler.disable
    def __call__(self, *inputs: Tensor, training: bool, device: torch.device) -> tuple[Tensor, ...]:
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        return _HostPass.apply(self, training, recorded, device, *inputs)

    def bind(self, arrays: dict[str, mx.nd.NDArray], recorded: bool) -> mx.executor.Executor:
        states = {name: arrays[name] for name in self.symbol.list_auxiliary_states()}
        arguments = {name: array for name, array in arrays.items() if name not in states}
        grads = {name: array.zeros_like() for name, array in arguments.items()} if recorded else None
        return self.symbol.bind(mx.cpu(), arguments, grads, "write" if recorded else "null", states)


class _HostPass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, layer: OnHost, training: bool, recorded: bool, device: torch.device, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        arrays = {name: _to_mxnet(tensor) for name, tensor in zip(layer.names, inputs)}
        key = recorded, *((array.shape, array.dtype) for array in arrays.values())
        # An executor holds what its backward pass needs, so no other pass may use it until then.
        executor = layer.idle.pop(key, None) or layer.bind(arrays, recorded)
        for name, bound in (executor.arg_dict | executor.aux_dict).items():
            if bound is not arrays[name]:
                arrays[name].copyto(bound)
        outputs = tuple(_to_torch(output, device) for output in executor.forward(is_train=training))
        ctx.layer, ctx.key, ctx.executor = layer, key, executor
        ctx.states = {name: tensor for name, tensor in zip(layer.names, inputs) if name in executor.aux_dict}
        _HostPass.write_states(ctx)
        if not recorded:
            layer.idle = {key: executor}
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, *above: Tensor) -> tuple[Tensor | None, ...]:
        ctx.executor.backward(None if ctx.layer.is_head else [_to_mxnet(tensor) for tensor in above])
        found = {name: _to_torch(array, above[0].device) for name, array in ctx.executor.grad_dict.items()}
        _HostPass.write_states(ctx)
        ctx.layer.idle = {ctx.key: ctx.executor}
        return None, None, None, None, *map(found.get, ctx.layer.names)

    @staticmethod
    def write_states(ctx: FunctionCtx) -> None:
        for name, tensor in ctx.states.items():
            tensor.copy_(_to_torch(ctx.executor.aux_dict[name], tensor.device))
