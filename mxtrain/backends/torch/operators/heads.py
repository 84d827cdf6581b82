"""Loss heads, which ignore the gradient from above and define their own, and the losses that are single operators."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from mxtrain.backends.torch.operators.dtypes import at_least_float32, widened
from mxtrain.backends.torch.operators.indexing import sequence_mask
from mxtrain.backends.torch.registry import Operator


class Head(torch.autograd.Function):
    """Returns `output`, and sends `gradient` to `data`: times the gradient from above only if `chained`."""

    @staticmethod
    def forward(ctx: FunctionCtx, data: Tensor, output: Tensor, gradient: Tensor, chained: bool) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.chained = chained
        return output.view_as(output)

    @staticmethod
    def backward(ctx: FunctionCtx, above: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * above if ctx.chained else gradient, None, None, None


def learns(data: Tensor) -> bool:
    return data.requires_grad and torch.is_grad_enabled()


def is_label(label: Tensor, classes: int) -> Tensor:
    """For labels of shape (rows, 1, ...), whether each class along axis 1 is the label."""
    return label.long() == torch.arange(classes, device=label.device).reshape(-1, *[1] * (label.ndim - 2))


def softmax_output(
    data: Tensor,
    label: Tensor,
    *,
    grad_scale: float = 1.0,
    ignore_label: float = -1,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Tensor:
    if multi_output or preserve_shape or data.ndim == 2:
        output = torch.softmax(widened(data.detach()), 1 if multi_output else -1)
    else:
        output = torch.softmax(widened(data.detach()).reshape(data.shape[0], -1), 1).reshape(data.shape)
    if not learns(data):
        return output
    label = label.detach()
    if label.shape == data.shape:  # Probabilities, for which MXNet ignores `normalization`
        gradient = (output - label) * grad_scale
        if use_ignore:
            ignored = (label == ignore_label).all(1 if multi_output else -1, keepdim=True)
            gradient = gradient.masked_fill(ignored, 0)
        return Head.apply(data, output, gradient, out_grad)

    rows = data.shape[0] if multi_output else label.numel()
    label = label.reshape(rows, 1, -1)
    predicted = output.reshape(rows, -1, label.shape[2])
    target = is_label(label, predicted.shape[1]).to(output.dtype)
    if smooth_alpha:
        target = target * (1 - smooth_alpha) + (1 - target) * (smooth_alpha / (predicted.shape[1] - 1))
    gradient = predicted - target
    if use_ignore:
        gradient = gradient.masked_fill(label == ignore_label, 0)
    if normalization == "valid":
        gradient = gradient * (grad_scale / (label != ignore_label).sum().clamp(min=1))
    else:
        gradient = gradient * (grad_scale / label.shape[2] / (rows if normalization == "batch" else 1))
    return Head.apply(data, output, gradient.reshape(data.shape), out_grad)


def regression(data: Tensor, output: Tensor, label: Tensor, grad_scale: float, absolute: bool = False) -> Tensor:
    if not learns(data):
        return output
    error = output - label.detach().reshape(data.shape)
    gradient = (error.sign() if absolute else error) * (grad_scale / math.prod(label.shape[1:]))
    return Head.apply(data, output, gradient, False)


def linear_regression_output(data: Tensor, label: Tensor, *, grad_scale: float = 1.0) -> Tensor:
    return regression(data, widened(data.detach()), label, grad_scale)


def logistic_regression_output(data: Tensor, label: Tensor, *, grad_scale: float = 1.0) -> Tensor:
    return regression(data, widened(data.detach()).sigmoid(), label, grad_scale)


def mae_regression_output(data: Tensor, label: Tensor, *, grad_scale: float = 1.0) -> Tensor:
    return regression(data, widened(data.detach()), label, grad_scale, absolute=True)


def svm_output(
    data: Tensor,
    label: Tensor,
    *,
    margin: float = 1.0,
    regularization_coefficient: float = 1.0,
    use_linear: bool = False,
) -> Tensor:
    output = widened(data.detach())
    if not learns(data):
        return output
    side = is_label(label.reshape(-1, 1), data.shape[-1]).reshape(data.shape).to(output.dtype) * 2 - 1
    shortfall = torch.relu(margin - side * output)
    slope = shortfall.sign() if use_linear else 2 * shortfall
    return Head.apply(data, output, -regularization_coefficient * side * slope, False)


def make_loss(
    data: Tensor, *, grad_scale: float = 1.0, valid_thresh: float = 0.0, normalization: str = "null"
) -> Tensor:
    output = widened(data.detach())
    if not learns(data):
        return output
    rows = math.prod(data.shape[:-1]) if normalization == "batch" else 1
    gradient = torch.full_like(output, grad_scale / rows)
    if normalization == "valid":
        gradient = gradient / (output > valid_thresh).sum().clamp(min=1)
    return Head.apply(data, output, gradient, False)


def softmax_cross_entropy(data: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(data, label.long(), reduction="sum").reshape(1)


def ctc_loss(
    data: Tensor,
    label: Tensor,
    *lengths: Tensor,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
) -> Tensor:
    """A label that its frames can't spell has an infinite loss."""
    steps, rows, classes = data.shape
    blank, padding = (0, 0) if blank_label == "first" else (classes - 1, -1)
    frames = lengths[0].long() if use_data_lengths else torch.full((rows,), steps, device=data.device)
    sizes = lengths[-1].long() if use_label_lengths else (label != padding).cumprod(1).sum(1)
    scores = torch.log_softmax(at_least_float32(sequence_mask(data, frames) if use_data_lengths else data), 2)
    losses = F.ctc_loss(scores, label.long().clamp(min=0), frames, sizes, blank, reduction="none")
    return losses.to(widened(data).dtype)


OPERATORS: Mapping[str, Operator] = {
    "SoftmaxOutput": softmax_output,
    "LinearRegressionOutput": linear_regression_output,
    "LogisticRegressionOutput": logistic_regression_output,
    "MAERegressionOutput": mae_regression_output,
    "SVMOutput": svm_output,
    "MakeLoss": make_loss,
    "make_loss": make_loss,
    "softmax_cross_entropy": softmax_cross_entropy,
    "CTCLoss": ctc_loss,
}
