"""The Monitor's statistics of a tensor on a card. The host doesn't wait for them."""

from __future__ import annotations

import torch
from mxnet.ndarray import NDArray

from mxtrain.backends.torch.arrays import as_ndarray, card_of, tensor_of


def moments(array: NDArray, unit_axis: int | None, linear_range: tuple[float, float] | None) -> NDArray:
    """The numbers that `monitor.statistics` unpacks, with a scale of 1.

    The last is the share of dead units along `unit_axis`, or of values outside `linear_range`, or else -1.
    """
    values = tensor_of(array)
    values = values if values.is_floating_point() else values.double()
    finite = values.isfinite()
    count, wide = finite.sum(), values.nan_to_num(0, 0, 0).double()
    low, high = torch.where(finite, values, torch.inf).min(), torch.where(finite, values, -torch.inf).max()
    mean = wide.sum() / count
    quarter_variance = torch.linalg.vector_norm((wide - mean) * finite).square() / (4 * count)
    if unit_axis is not None:
        special = (values.amax([axis for axis in range(values.ndim) if axis != unit_axis]) == 0).double().mean()
    elif linear_range is not None:
        special = ((values < linear_range[0]) | (values > linear_range[1])).sum(dtype=torch.float64) / values.numel()
    else:
        special = mean.new_full((), -1)
    counts = count, values.isnan().sum(), (values == 0).sum()
    numbers = *counts, low, high, mean.new_ones(()), mean, quarter_variance, special
    return as_ndarray(torch.stack(numbers), card_of(array.context))
