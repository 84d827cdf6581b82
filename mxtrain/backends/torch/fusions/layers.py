"""Faster forms of single layers, which depend on the rest of the pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mxtrain.backends.torch.fusions.matching import Fused, Readers
from mxtrain.backends.torch.operators.elementwise import clip
from mxtrain.backends.torch.operators.layers import convolution
from mxtrain.backends.torch.operators.normalization import batch_norm
from mxtrain.graph import windows
from mxtrain.graph.nodes import Node

_LARGE = 1e38  # Within float32's range


def _prefers_channels_last(data: torch.Tensor) -> bool:
    """Tensor cores take 16-bit images in this layout alone, and cuDNN would convert them for each layer."""
    if not data.is_cuda:
        return False
    return data.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled("cuda")


def _convolution(
    data: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    stride: tuple[int, ...],
    pad: tuple[int, ...],
    dilate: tuple[int, ...],
    num_group: int,
) -> torch.Tensor:
    """The layers that follow keep the layout, so a net converts its images once."""
    if data.ndim == 4 and data.shape[1] > 1 and _prefers_channels_last(data):
        data = data.contiguous(memory_format=torch.channels_last)
    return convolution(data, weight, bias, stride=stride, pad=pad, dilate=dilate, num_group=num_group)


class Variances:
    """Takes Bessel's correction out of the running variances of a pass's BatchNorms, with two launches for all."""

    def __init__(self, variances: Sequence[torch.Tensor], momenta: Sequence[float]) -> None:
        self._variances = [tensor.data for tensor in variances]
        self._decayed = torch._foreach_mul(self._variances, momenta)
        self.shares = [0.0] * len(variances)  # 1 / the number of values in a channel, for the layers that have run

    def correct(self) -> None:
        torch._foreach_lerp_(self._variances, self._decayed, self.shares)


def batch_norm_of_pass(
    data: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    *,
    eps: float,
    momentum: float,
    fix_gamma: bool,
    place: int,
    training: bool,
    running_variances: Variances | None,
) -> torch.Tensor:
    """`place` is the layer's among the pass's `running_variances`."""
    count = data.numel() // data.shape[1] if data.ndim > 1 else 1
    if running_variances is None or count < 2:
        options = {"eps": eps, "momentum": momentum, "fix_gamma": fix_gamma, "training": training}
        return batch_norm(data, gamma, beta, mean, variance, **options)  # type: ignore[arg-type]
    running_variances.shares[place] = 1 / count
    scale = torch.ones_like(gamma) if fix_gamma else gamma
    return torch.batch_norm(data, scale, beta, mean, variance, True, 1 - momentum, eps, torch.backends.cudnn.enabled)


def _just_above(bound: float) -> float:
    """The next float32, but no denormal one, which a processor may take for 0."""
    return float(np.nextafter(np.float32(bound), np.float32(np.inf)) if bound else np.finfo(np.float32).tiny)


class _Clip(torch.autograd.Function):
    """One kernel each way. `hardtanh` passes no gradient on a bound, so its bounds lie one float32 further out."""

    @staticmethod
    def forward(ctx: Any, data: torch.Tensor, a_min: float, a_max: float) -> torch.Tensor:
        ctx.save_for_backward(data)
        ctx.bounds = -_just_above(-a_min), _just_above(a_max)
        return torch.clamp(data, a_min, a_max)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(grad, *ctx.saved_tensors, *ctx.bounds), None, None


def _clip(data: torch.Tensor, *, a_min: float, a_max: float) -> torch.Tensor:
    if data.requires_grad and data.dtype == torch.float32 and -_LARGE < a_min < a_max < _LARGE:
        return _Clip.apply(data, a_min, a_max)
    return clip(data, a_min=a_min, a_max=a_max)


def match(node: Node, readers: Readers) -> Fused | None:
    if node.op == "clip":
        return Fused([node], node.inputs, _clip)
    if node.op == "Convolution" and windows.channel_axis(node) == 1:
        return Fused([node], node.inputs, _convolution)
    if node.op != "BatchNorm" or node.option("use_global_stats") or node.option("output_mean_var"):
        return None
    variance = node.inputs[4]
    is_own = variance.node.is_variable and len(readers[variance]) == 1
    return Fused([node], node.inputs, batch_norm_of_pass) if is_own and node.option("axis") == 1 else None
