"""Normalisation layers and softmax."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import at_least_float32, torch_dtype, widened
from mxtrain.backends.torch.operators.shaping import constant
from mxtrain.backends.torch.registry import Operator


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """Shape a vector so that it broadcasts along one axis."""
    return vector.reshape([-1 if index == axis % ndim else 1 for index in range(ndim)])


def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    training: bool,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Unlike in PyTorch, `momentum` weighs the old statistics, and the running variance is the biased one."""
    is_vector = data.ndim == 1  # One row, with a value for each channel
    if is_vector:
        data, axis = data[None], 1
    if axis != 1:
        data = data.movedim(axis, 1)
    if fix_gamma:
        gamma = torch.ones_like(gamma)
    count = data.numel() // data.shape[1]
    mean, var = moving_mean, moving_var
    if use_global_stats or not training:
        output = F.batch_norm(data, moving_mean, moving_var, gamma, beta, eps=eps)
    elif count > 1 and not output_mean_var:
        decayed = moving_var * momentum
        output = F.batch_norm(data, moving_mean, moving_var, gamma, beta, True, 1 - momentum, eps)
        moving_var.data.lerp_(decayed, 1 / count)  # It takes Bessel's correction out of the batch's part.
    else:
        var, mean = torch.var_mean(data.to(beta.dtype), [0, *range(2, data.ndim)], correction=0)
        scale = along(gamma * (var + eps).rsqrt(), 1, data.ndim)
        output = ((data - along(mean, 1, data.ndim)) * scale + along(beta, 1, data.ndim)).to(data.dtype)
        moving_mean.lerp_(mean.detach(), 1 - momentum)
        moving_var.lerp_(var.detach(), 1 - momentum)
    if axis != 1:
        output = output.movedim(1, axis)
    if is_vector:
        output = output[0]
    return (output, mean.detach().clone(), (var.detach() + eps).rsqrt()) if output_mean_var else output


def sync_batch_norm(
    *inputs: Tensor,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    ndev: int = 1,
    training: bool,
) -> Tensor:
    training = training and not use_global_stats
    if training and ndev > 1:
        raise ValueError(
            f"It would share its statistics among {ndev} devices, but each device's pass ends before the next begins. "
            "Use num_devices=1, or BatchNorm."
        )
    return batch_norm(*inputs, eps=eps, momentum=momentum, fix_gamma=fix_gamma, training=training)


def batch_norm_with_relu(
    *inputs: Tensor,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    axis: int = 1,
    training: bool,
) -> Tensor:
    training = training and not use_global_stats
    output = batch_norm(*inputs, eps=eps, momentum=momentum, fix_gamma=fix_gamma, axis=axis, training=training)
    return torch.relu(output)


def layer_norm(
    data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int = -1, eps: float = 1e-5, output_mean_var: bool = False
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    if axis % data.ndim == data.ndim - 1:
        output = F.layer_norm(data, gamma.shape, gamma, beta, eps)
    else:
        output = F.layer_norm(data.movedim(axis, -1), gamma.shape, gamma, beta, eps).movedim(-1, axis)
    if not output_mean_var:
        return output
    var, mean = torch.var_mean(data.detach(), axis, correction=0, keepdim=True)
    return output, mean, (var + eps).sqrt()


def group_norm(
    data: Tensor, gamma: Tensor, beta: Tensor, *, num_groups: int = 1, eps: float = 1e-5, output_mean_var: bool = False
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """There is a gamma and a beta for each group, not for each channel."""
    groups = data.reshape(data.shape[0], num_groups, -1)
    output = torch.addcmul(beta[:, None], F.layer_norm(groups, groups.shape[2:], eps=eps), gamma[:, None]).reshape(
        data.shape
    )
    if not output_mean_var:
        return output
    var, mean = torch.var_mean(groups.detach(), 2, correction=0)
    return output, mean, (var + eps).sqrt()


def instance_norm(data: Tensor, gamma: Tensor, beta: Tensor, *, eps: float = 1e-3) -> Tensor:
    return torch.group_norm(data.contiguous(), data.shape[1], gamma, beta, eps)


def l2_normalization(data: Tensor, *, eps: float = 1e-10, mode: str = "instance") -> Tensor:
    axes = {"instance": range(1, data.ndim), "channel": [1], "spatial": range(2, data.ndim)}[mode]
    wide = at_least_float32(data)
    return (wide / (wide.square().sum(tuple(axes), keepdim=True) + eps).sqrt()).to(data.dtype)


def local_response_norm(
    data: Tensor, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0
) -> Tensor:
    """`F.local_response_norm` has no deterministic backward pass on a GPU."""
    wide = at_least_float32(data)
    squares = F.pad(wide.square(), (*[0, 0] * (data.ndim - 2), nsize // 2, (nsize - 1) // 2))
    sums = sum(squares[:, start : start + data.shape[1]] for start in range(nsize))
    return (wide * (knorm + alpha / nsize * sums) ** -beta).to(data.dtype)


def image_to_tensor(data: Tensor) -> Tensor:
    return data.movedim(-1, -3).float() / 255


def normalize_image(
    data: Tensor, *, mean: tuple[float, ...] = (0, 0, 0, 0), std: tuple[float, ...] = (1, 1, 1, 1)
) -> Tensor:
    centre, spread = [constant(list(values[: data.shape[-3]]), data.dtype, data.device) for values in (mean, std)]
    return (data - centre[:, None, None]) / spread[:, None, None]


def logits(data: Tensor, temperature: float, dtype: str) -> Tensor:
    data = data.to(torch_dtype(dtype)) if dtype else widened(data)
    return data if temperature == 1 else data / temperature


def softmax(
    data: Tensor, length: Tensor | None = None, *, axis: int = -1, temperature: float = 1.0, dtype: str = ""
) -> Tensor:
    data = logits(data, temperature, dtype)
    if length is None:
        return torch.softmax(data, axis)
    beyond = along(torch.arange(data.shape[axis], device=data.device), axis, data.ndim) >= length.unsqueeze(axis)
    return torch.softmax(data.masked_fill(beyond, torch.finfo(data.dtype).min), axis).masked_fill(beyond, 0)


def softmin(data: Tensor, *, axis: int = -1, temperature: float = 1.0, dtype: str = "") -> Tensor:
    return torch.softmax(-logits(data, temperature, dtype), axis)


def log_softmax(data: Tensor, *, axis: int = -1, temperature: float = 1.0, dtype: str = "") -> Tensor:
    return torch.log_softmax(logits(data, temperature, dtype), axis)


def softmax_activation(data: Tensor, *, mode: str = "instance") -> Tensor:
    return torch.softmax(widened(data), 1 if mode == "channel" else -1)


OPERATORS: Mapping[str, Operator] = {
    "BatchNorm": batch_norm,
    "BatchNorm_v1": batch_norm,
    "_contrib_SyncBatchNorm": sync_batch_norm,
    "_contrib_BatchNormWithReLU": batch_norm_with_relu,
    "LayerNorm": layer_norm,
    "GroupNorm": group_norm,
    "InstanceNorm": instance_norm,
    "L2Normalization": l2_normalization,
    "LRN": local_response_norm,
    "_image_to_tensor": image_to_tensor,
    "_image_normalize": normalize_image,
    "softmax": softmax,
    "softmin": softmin,
    "log_softmax": log_softmax,
    "SoftmaxActivation": softmax_activation,
}
