"""A pass's results on their way to the Session. Small ones come to the host together, and large ones stay on a card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mxtrain.backends.torch import bounds
from mxtrain.backends.torch.arrays import as_ndarray, sparse_array
from mxtrain.graph.objective import Slot
from mxtrain.metrics.arrays import COPIED_FROM_TORCH
from mxtrain.model.protocol import Values


class Download:
    """Starts the copies. Work that is queued later doesn't delay them.

    A result may share the memory of one of the `reused` tensors, and is then copied wherever it stays.
    """

    def __init__(
        self, results: Mapping[Slot, Tensor], faults: bounds.Faults, card: int | None, reused: Sequence[Tensor]
    ) -> None:
        self._values: Values = {}
        self._copies: dict[Slot, Tensor] = {}
        for slot, tensor in results.items():
            if (sparse := sparse_array(tensor)) is not None:
                self._values[slot] = sparse.asnumpy()
            elif card is None or tensor.numel() <= COPIED_FROM_TORCH:
                self._copies[slot] = _start_copy(tensor.detach())
            else:
                self._values[slot] = as_ndarray(tensor.detach().clone() if _shares(tensor, reused) else tensor, card)
        self._flags = _start_copy(torch.stack([flag for flag, _ in faults])) if faults else None
        self._messages = [message for _, message in faults]
        sources = [results[slot] for slot in self._copies] + [flag for flag, _ in faults]
        on_card = bool(sources) and sources[0].is_cuda
        self._arrival = torch.cuda.current_stream(sources[0].device).record_event() if on_card else None

    def wait(self) -> Values:
        if self._arrival is not None:
            self._arrival.synchronize()
        if self._flags is not None and self._flags.any():
            raise bounds.IndexOutOfRangeError(self._messages[self._flags.tolist().index(True)])
        for slot, tensor in self._copies.items():
            # The caller may keep the results, and pinned memory is scarce.
            self._values[slot] = tensor.numpy() if self._arrival is None else tensor.numpy().copy()
        return self._values


def _start_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True, memory_format=torch.contiguous_format)


def _shares(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return any(other.untyped_storage().data_ptr() == address for other in others)
