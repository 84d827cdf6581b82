"""A tape of how each array under `autograd.record()` was computed. MXNet keeps one too, but gives no access to it.

The corrections ask whether an array gets a gradient, and second derivatives replay the calls. Each fact is an attribute
of the array's handle, so it lives as long as the array does. The tape holds no intermediate result that can be
computed again, and a backward pass releases it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray

from mxtrain.runtime.contexts import computed_by_torch
from mxtrain.runtime.private import shallow_copy

Stock: TypeAlias = Callable[..., Any]  # The function of MXNet's that a hook stands in for

GRAPH = "a hybridized block"  # The `op` of a call of a compiled graph
# Indexing gives the library's own functions, whatever has replaced the attributes.
_IS_RECORDING, _IS_TRAINING = _LIB["MXAutogradIsRecording"], _LIB["MXAutogradIsTraining"]


@attrs.define(eq=False, weakref_slot=False)
class Record:
    """One call, or with the `op` "null" a variable that gets a gradient."""

    op: str
    options: Any = ()  # Pairs of a key and a value or, for a compiled graph, its Symbol
    inputs: Sequence[Origin | NDArray] | None = ()  # An array is a constant. None once the record is released.
    outputs: Sequence[NDArray] = ()  # Only for a variable, and for a call that may not be repeatable
    training: bool = False
    accumulates: bool = False  # A variable with grad_req="add"


class Origin(NamedTuple):
    record: Record
    output: int = 0


def is_recording() -> bool:
    answer = ctypes.c_bool()
    _IS_RECORDING(ctypes.byref(answer))
    return answer.value


def is_training() -> bool:
    answer = ctypes.c_bool()
    _IS_TRAINING(ctypes.byref(answer))
    return answer.value


def origin(handle: ctypes.c_void_p) -> Origin | None:
    """Where an array comes from, if it gets a gradient."""
    found = getattr(handle, "origin", None)
    return found if found is not None and found[0].inputs is not None else None


def is_view(handle: ctypes.c_void_p) -> bool:
    """Whether `reshape` or indexing has made the array. MXNet can't be asked."""
    return hasattr(handle, "is_view")


def untracked(handle: ctypes.c_void_p) -> NDArray:
    """The same array, to MXNet's autograd too, under a handle of its own. A record that holds it makes no cycle."""
    copy = shallow_copy(handle)
    vars(copy).pop("origin", None)
    return NDArray(copy)


def add(
    op: str, options: object, inputs: Sequence[Origin | NDArray], outputs: Sequence[NDArray], keep: bool = False
) -> None:
    """Record a call. With `keep`, the record holds its outputs."""
    kept = [untracked(output.handle) for output in outputs] if keep else ()
    record = Record(op, options, inputs, kept, is_training())
    for index, output in enumerate(outputs):
        output.handle.origin = Origin(record, index)


def sources(origins: Sequence[Origin | None], arrays: Sequence[NDArray]) -> list[Origin | NDArray]:
    """A call's inputs, for its record."""
    return [item or array for item, array in zip(origins, arrays)]


def mark(array: NDArray, request: str) -> None:
    """Note that the array is a variable with this `grad_req`."""
    vars(array.handle).pop("origin", None)
    if request != "null" and not computed_by_torch(array.ctx):
        array.handle.origin = Origin(Record("null", outputs=[untracked(array.handle)], accumulates=request == "add"))


def find_earlier_mark(handle: ctypes.c_void_p) -> Origin | None:
    """`origin`, for an array that may have become a variable while no hook was watching."""
    found = origin(handle)
    if found is None:
        gradient = NDArrayHandle()
        check_call(_LIB.MXNDArrayGetGrad(handle, ctypes.byref(gradient)))
        if gradient.value:
            check_call(_LIB.MXNDArrayFree(gradient))
            if not computed_by_torch((array := untracked(handle)).ctx):
                found = handle.origin = Origin(Record("null", outputs=[array]))  # type: ignore[attr-defined]
    return found


def upstream(origins: Iterable[Origin | NDArray | None]) -> list[Record]:
    """The records that these depend on, inputs first."""
    order: list[Record] = []
    seen: set[Record] = set()
    stack = [(item.record, False) for item in origins if isinstance(item, Origin)]
    while stack:
        record, finished = stack.pop()
        if finished:
            order.append(record)
        elif record not in seen:
            seen.add(record)
            stack.append((record, True))
            stack += [(item.record, False) for item in record.inputs or () if isinstance(item, Origin)]
    return order


def release(heads: NDArray | Sequence[NDArray]) -> None:
    """Forget how the heads were computed, as MXNet does in a backward pass."""
    pending = [origin(head.handle) for head in listed(heads)]
    while pending:
        item = pending.pop()
        if isinstance(item, Origin) and item.record.inputs:
            pending += item.record.inputs  # type: ignore[arg-type]
            item.record.inputs, item.record.options, item.record.outputs = None, (), ()


def listed(arrays: NDArray | Sequence[NDArray]) -> Sequence[NDArray]:
    return [arrays] if isinstance(arrays, NDArray) else arrays


def _alias(stock: Stock, handle: ctypes.c_void_p, result: Any) -> int:
    vars(result._obj).update(getattr(handle, "__dict__", ()))
    return stock(handle, result)


def _detach(stock: Stock, handle: ctypes.c_void_p, result: Any) -> int:
    if is_view(handle):
        result._obj.is_view = True
    return stock(handle, result)


def view_hooks(find: Callable[[ctypes.c_void_p], Origin | None]) -> dict[str, Stock]:
    """Hooks for the C functions that make views. Each takes the source's handle first, and the result's last."""

    def viewed(stock: Stock, args: Sequence[Any], begin: int | None = None, end: int | None = None) -> int:
        status, view = stock(*args), args[-1]._obj
        view.is_view = True
        source = find(args[0]) if status == 0 and is_recording() else None
        if source and begin is not None:
            source = Origin(Record("slice_axis", [("axis", 0), ("begin", begin), ("end", end)], [source]))
        if source:
            view.origin = Origin(Record("_np_reshape", [("newshape", untracked(view).shape)], [source]))
        return status

    return {
        "reshape": lambda stock, *args: viewed(stock, args),
        "slice": lambda stock, *args: viewed(stock, args, args[1].value, args[2].value),
        "row": lambda stock, *args: viewed(stock, args, args[1].value, args[1].value + 1),
    }


HOOKS: dict[str, Stock] = {
    "alias": _alias,
    "detach": _detach,
}
