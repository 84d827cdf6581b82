"""Forms of operators that hide no NaN or infinity that MXNet's would show. A pass that is checked takes them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from mxtrain.backends.torch.operators.elementwise import activation
from mxtrain.backends.torch.registry import Operator


class _Relu(torch.autograd.Function):
    """PyTorch's own selects the gradient, so one that is off stops an infinite gradient. This one multiplies."""

    @staticmethod
    def forward(ctx: FunctionCtx, data: Tensor) -> Tensor:
        output = torch.relu(data)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: FunctionCtx, above: Tensor) -> Tensor:
        return above * (ctx.saved_tensors[0] > 0)


def relu(data: Tensor) -> Tensor:
    return _Relu.apply(data)


def strict_activation(data: Tensor, *, act_type: str) -> Tensor:
    return relu(data) if act_type == "relu" else activation(data, act_type=act_type)


OPERATORS: Mapping[str, Operator] = {"relu": relu, "_npx_relu": relu, "Activation": strict_activation}
