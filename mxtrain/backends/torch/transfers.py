"""Moving arrays between the host and PyTorch's device. A CPU gets copies too, and so takes a GPU's code path."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

import mxnet as mx
import numpy as np
import torch
from mxnet.ndarray import NDArray

from mxtrain.arrays import Array
from mxtrain.backends.torch.operators.dtypes import torch_dtype, widened
from mxtrain.runtime import lending, private

Key = TypeVar("Key")

_LARGE = 2**20  # A result with more elements stays on the device until it is used.


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """A copy on the device, which the host doesn't wait for. PyTorch keeps the pinned memory until it has arrived."""
    dtype = torch_dtype(np.dtype(array.dtype).name)
    staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    if isinstance(array, np.ndarray):
        np.copyto(staged.numpy(), array)
    else:
        private.read_into(array if array.stype == "default" else array.tostype("default"), staged.numpy())
    return staged.to(device, non_blocking=True)


def _to_host(tensor: torch.Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.cpu().numpy())


def _host_array(tensor: torch.Tensor) -> NDArray:
    return mx.nd.empty(tuple(tensor.shape), mx.cpu(), str(tensor.dtype).removeprefix("torch."))


def as_ndarray(tensor: torch.Tensor) -> NDArray:
    """A copy on the host."""
    tensor = widened(tensor.detach())
    array = _host_array(tensor)
    private.write(array, _to_host(tensor))
    return array


class Download(Generic[Key]):
    """Copies of results that are on their way to the host. Work that is queued later doesn't delay them."""

    def __init__(self, tensors: Mapping[Key, torch.Tensor], device: torch.device, defer_large: bool) -> None:
        self._results: dict[Key, torch.Tensor | NDArray] = {}
        for key, tensor in tensors.items():
            tensor = widened(tensor.detach())
            if defer_large and tensor.numel() > _LARGE:
                self._results[key] = _host_array(tensor)
                lending.lend(
                    self._results[key], DeviceCopy(tensor.clone(), changed=True)
                )  # It may be a view of a weight.
            else:
                self._results[key] = tensor.contiguous().to("cpu", non_blocking=True)  # Into pinned memory
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> dict[Key, Array]:
        if self._arrival is not None:
            self._arrival.synchronize()
        # The caller may keep the results, and pinned memory is scarce.
        results = self._results.items()
        return {key: value if isinstance(value, NDArray) else value.numpy().copy() for key, value in results}


class DeviceCopy:
    """An NDArray's values on the device. They are the valid ones for as long as the array is lent."""

    def __init__(self, tensor: torch.Tensor, changed: bool) -> None:
        self.tensor, self.changed = tensor, changed

    def give_back(self, array: NDArray) -> None:
        if self.changed:
            private.plain_layout(array)
            private.write(array, _to_host(self.tensor))


class Mirror:
    """The tensors that stand for NDArrays on one device. Sessions that share an array also share its tensor.

    An array is brought up to date when somebody uses it. It may then have been written, so it is sent again.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def read(self, arrays: Iterable[NDArray]) -> list[torch.Tensor]:
        return [(self._copy_of(array) or self._borrow(array)).tensor for array in arrays]

    def modify(self, arrays: Iterable[NDArray]) -> list[torch.Tensor]:
        """The tensors, for a caller who is about to change them in place."""
        copies = [self._copy_of(array) or self._borrow(array) for array in arrays]
        for copy in copies:
            copy.changed = True
        return [copy.tensor for copy in copies]

    def replace(self, arrays: Iterable[NDArray], tensors: Iterable[torch.Tensor]) -> None:
        """Make `tensors` the arrays' values, without a copy."""
        for array, tensor in zip(arrays, tensors, strict=True):
            if copy := self._copy_of(array):
                copy.tensor, copy.changed = tensor, True
            else:
                lending.lend(array, DeviceCopy(tensor, changed=True))

    def _copy_of(self, array: NDArray) -> DeviceCopy | None:
        copy = lending.borrower_of(array)
        return copy if isinstance(copy, DeviceCopy) and copy.tensor.device == self.device else None

    def _borrow(self, array: NDArray) -> DeviceCopy:
        copy = DeviceCopy(torch.from_numpy(array.asnumpy()).to(self.device), changed=False)
        lending.lend(array, copy)
        return copy
