"""What MXNet's autograd would know of the arrays on cards. PyTorch's tape does the arithmetic.

PyTorch's graph ends at an operator with no gradient. MXNet's goes on, and gives zeros to the variables behind it.
MXNet also forgets a graph after its backward pass, which makes its arrays constants. So the links are kept here too.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import mxnet as mx
import torch
from mxnet.base import _LIB
from mxnet.ndarray import NDArray
from torch import Tensor

from mxtrain.backends.torch import constants
from mxtrain.backends.torch.arrays import Array, Record, as_ndarray, copy_down, host_tensor
from mxtrain.runtime.gpus import OperatorError

NULL, WRITE, ADD = 0, 1, 3  # MXNet's codes for grad_req
_is_recording, _is_training = _LIB["MXAutogradIsRecording"], _LIB["MXAutogradIsTraining"]
Target: TypeAlias = Array | NDArray | Tensor  # Of a gradient


class Variable(Record):
    """An array that was marked for a gradient."""

    __slots__ = ("fresh", "grad", "leaf", "request")

    def __init__(self, leaf: Tensor, grad: Array | NDArray, request: int) -> None:
        self.parents, self.leaf, self.grad, self.request, self.fresh = (), leaf, grad, request, False


class Upload(Record):
    """The copy of an array that MXNet's own tape knows as `source`."""

    __slots__ = ("leaf", "source")

    def __init__(self, leaf: Tensor, source: NDArray) -> None:
        self.parents, self.leaf, self.source = (), leaf, source


def is_recording() -> bool:
    answer = ctypes.c_bool()
    _is_recording(ctypes.byref(answer))
    return answer.value


def is_training() -> bool:
    answer = ctypes.c_bool()
    _is_training(ctypes.byref(answer))
    return answer.value


def differentiable(memory: Tensor) -> Tensor:
    """An alias for the tape. PyTorch has no gradients of integers, so those get a float placeholder of their shape."""
    if memory.is_floating_point():
        return memory.data
    return torch.zeros((), dtype=torch.float64, device=memory.device).expand(memory.shape).data


def has_placeholder(array: Array) -> bool:
    """Whether a recorded array's values are not in its `tracked` tensor. MXNet then computes with it, on the host."""
    return array.host is not None or array.tracked.dtype != array.memory.dtype


def ones_like(head: Tensor) -> Tensor:
    """The default gradient of a head, without a launch."""
    return constants.full_like(head, 1)


def read(arrays: Sequence[Array]) -> tuple[list[Tensor], Record | None]:
    """The tensors for a call that is being recorded, and its record if any of them is on the tape."""
    if not any(array.is_recorded for array in arrays):
        return [array.memory for array in arrays], None
    parents = []
    for array in arrays:
        if array.record is None or array.record.parents is None:
            # An alias has a version counter of its own, so PyTorch lets the array be written as freely as MXNet does.
            array.record, array.tracked = Record(()), array.memory.data
        parents.append(array.record)
    return [array.tracked for array in arrays], Record(parents)


def result(tensor: Tensor, card: int, record: Record | None, host: NDArray | None = None) -> Array:
    """A new array of a contiguous tensor, or of the placeholder for a sparse array on the `host`."""
    if record is None:
        return Array(tensor, card, host)
    array = Array(tensor.data, card, host)
    array.record, array.tracked = record, tensor
    return array


def require_unrecorded(targets: Iterable[Array]) -> None:
    if any(array.is_recorded for array in targets):
        raise OperatorError(
            # Programs look for MXNet's own words here.
            "Inplace operations (+=, -=, x[:]=, etc) are not supported when recording with autograd, if the array is "
            "in the graph. Call backward first, or write the array outside the record section."
        )


def write(target: Array, tensor: Tensor, record: Record | None) -> None:
    """Copy a call's result into the dense array that the caller gave."""
    if record is None or not target.memory.is_floating_point():
        target.memory.copy_(tensor.data)
        target.tracked = target.memory.data if record else target.tracked
    else:
        target.tracked = target.memory.data.copy_(tensor)
    target.record = record or target.record


def upstream(records: Iterable[Record]) -> list[Record]:
    found = dict.fromkeys(records)
    pending = list(found)
    while pending:
        parents = pending.pop().parents
        if parents is None:
            raise OperatorError(
                "A backward pass has already freed a part of this graph. To differentiate it twice, pass "
                "retain_graph=True to the first."
            )
        for parent in parents:
            if parent not in found:
                found[parent] = None
                pending.append(parent)
    return list(found)


def differentiate(
    heads: Sequence[Tensor], above: Sequence[Tensor], leaves: Sequence[Tensor], retain: bool, create: bool = False
) -> list[Tensor | None]:
    """The gradient of each leaf, or None if it has none."""
    pairs = [(head, gradient) for head, gradient in zip(heads, above, strict=True) if head.requires_grad]
    sources = [leaf for leaf in leaves if leaf.requires_grad]
    if not pairs or not sources:
        return [None] * len(leaves)
    ends, gradients = zip(*pairs)
    # The caller's thread has MXNet's modes, for a CustomOp, and needs no other to be woken.
    with torch.autograd.set_multithreading_enabled(False):
        try:
            found = iter(torch.autograd.grad(ends, sources, gradients, retain or create, create, allow_unused=True))
        except RuntimeError as error:
            if type(error) is not RuntimeError:
                raise
            raise OperatorError(f"The backward pass failed on PyTorch: {error}") from error
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def deliver(rows: Iterable[tuple[Target, int, Tensor | None]]) -> None:
    """Write or add each gradient into its array, by its grad_req. None stands for zeros."""
    groups: dict[tuple[int, torch.dtype, torch.device], tuple[list[Tensor], list[Tensor]]] = {}
    for target, request, gradient in rows:
        if gradient is None and request == ADD:
            continue
        if isinstance(target, Array):
            target = target.memory if target.host is None else target.host
        if isinstance(target, NDArray):
            _deliver_on_host(target, request, gradient)
            continue
        memory = target
        if gradient is not None and (gradient.dtype != memory.dtype or gradient.device != memory.device):
            gradient = gradient.to(memory)
        kind = NULL if gradient is None else request
        targets, sources = groups.setdefault((kind, memory.dtype, memory.device), ([], []))
        targets.append(memory)
        sources.append(memory if gradient is None else gradient.contiguous())
    with torch.no_grad():
        for (kind, _, _), (targets, sources) in groups.items():
            if kind == NULL:
                torch._foreach_zero_(targets)
            else:
                (torch._foreach_add_ if kind == ADD else torch._foreach_copy_)(targets, sources)


def _deliver_on_host(target: NDArray, request: int, gradient: Tensor | None) -> None:
    with mx.autograd.pause():
        dense = target if target.stype == "default" else target.tostype("default")
        memory = host_tensor(dense)
        if gradient is None:
            memory.zero_()
        elif request == ADD:
            memory += host_tensor(as_ndarray(gradient, None))
        else:
            copy_down(gradient.data, memory)
        if dense is not target:
            dense.tostype(target.stype).copyto(target)
