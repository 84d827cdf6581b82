"""`mx.autograd` for arrays on cards, and for graphs that cross between a card and the CPU.

In a crossing graph, MXNet's own backward pass runs once, and leads. A copy up is a leaf on PyTorch's tape, and a
further head on MXNet's. A copy down is an `autograd.Function` on MXNet's tape, which runs PyTorch's part behind it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import mxnet as mx
import numpy as np
import torch
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray, _ndarray_cls
from torch import Tensor

from mxtrain.backends.torch.arrays import TABLE, Array, Record, as_ndarray, find, host_tensor, to_host, upload
from mxtrain.backends.torch.context import tape
from mxtrain.backends.torch.context.patches import give, handles_in, supply
from mxtrain.backends.torch.context.tape import Upload, Variable
from mxtrain.backends.torch.host import attached
from mxtrain.runtime import private
from mxtrain.runtime.gpus import OperatorError, value, wrap

NOT_RECORDED = (
    "Cannot differentiate an array that is not in a computational graph. Compute it under autograd.record(), and "
    "pass retain_graph=True to differentiate a graph twice."
)


@attrs.define
class _Pass:
    """What a backward pass has reached on the cards so far."""

    records: list[Record] = attrs.field(factory=list)
    gradients: dict[Variable, Tensor | None] = attrs.field(factory=dict)
    errors: list[Exception] = attrs.field(factory=list)

    def run(
        self, heads: Sequence[Array], above: Sequence[Tensor], uploads: Sequence[Upload], retain: bool, create: bool
    ) -> list[NDArray]:
        """Differentiate up to the variables, and return the gradients of the `uploads` on the host."""
        records = tape.upstream(head.record for head in heads if head.record)
        variables = [record for record in records if isinstance(record, Variable)]
        leaves = [record.leaf for record in uploads] + [variable.leaf for variable in variables]
        found = tape.differentiate([head.tracked for head in heads], above, leaves, retain, create)
        self.records += records
        for variable, gradient in zip(variables, found[len(uploads) :], strict=True):
            earlier = self.gradients.get(variable)
            self.gradients[variable] = (
                gradient if earlier is None else earlier if gradient is None else earlier + gradient
            )
        return [
            to_host(torch.zeros_like(leaf) if own is None else own) for leaf, own in zip(leaves, found[: len(uploads)])
        ]


_crossing: list[_Pass] = []  # The pass that MXNet is leading, for the thread on which it calls back


@functools.cache
def _anchor() -> NDArray:
    """A variable behind every crossing, so that MXNet's backward pass prunes none."""
    with mx.autograd.pause():
        anchor = mx.nd.zeros(1, mx.cpu())
        anchor.attach_grad()
    return anchor


def _uploads(heads: Sequence[Array]) -> list[Upload]:
    return [record for record in tape.upstream(h.record for h in heads if h.record) if isinstance(record, Upload)]


def _borrowed(handle: int | None) -> NDArray:
    """An NDArray of a handle that is the caller's, with its place on MXNet's tape."""
    return _ndarray_cls(private.shallow_copy(ctypes.c_void_p(handle)))


def record_upload(source: NDArray, target: Array) -> None:
    symbol = ctypes.c_void_p()
    if not target.memory.is_floating_point() or _LIB.MXAutogradGetSymbol(source.handle, ctypes.byref(symbol)):
        return
    check_call(_LIB.NNSymbolFree(symbol))
    source = _borrowed(source.handle.value).astype(private.DTYPES[0] if target.memory.itemsize < 8 else "float64")
    with mx.util.np_shape(True):
        anchored = mx.nd.broadcast_add(source, _anchor().astype(source.dtype).reshape((1,) * source.ndim))
    target.tracked = tape.differentiable(target.memory).requires_grad_()
    target.record = Upload(target.tracked, anchored)


class _Download(mx.autograd.Function):
    exists = False  # Until one does, a backward pass from the CPU can't reach a card.

    def __init__(self, source: Array, target: NDArray) -> None:
        super().__init__()
        self._source, self._target = source.detached(), target
        self._source.record, self._source.tracked = source.record, source.tracked
        self.uploads = _uploads([source])

    def forward(self, *_: NDArray) -> NDArray:
        target, self._target = self._target, None  # Its place on the tape will hold this object.
        return target

    def _run(self, above: np.ndarray) -> list[NDArray]:
        tracked = self._source.tracked
        gradient = upload(above, tracked.device).to(tracked).reshape(tracked.shape)
        return _crossing[-1].run([self._source], [gradient], self.uploads, retain=True, create=False)

    def backward(self, above: NDArray) -> list[NDArray]:
        try:
            # MXNet calls from a thread of its own, which lacks what a program has set up for Python's threads.
            with ThreadPoolExecutor(1) as thread:
                grads = thread.submit(self._run, above.asnumpy()).result()
        except Exception as error:  # MXNet would only print it.
            _crossing[-1].errors.append(error)
            grads = [mx.nd.zeros_like(record.source) for record in self.uploads]
        return [mx.nd.zeros(1, mx.cpu()), *grads]


def record_download(source: Array, target: NDArray) -> None:
    if source.is_recorded:
        download = _Download(source, target)
        download(_anchor(), *[record.source for record in download.uploads])
        _Download.exists = True


def _above(head: Array, handle: int | None) -> Array:
    """The gradient that the caller gave for a head, or else ones."""
    if handle is None:
        return Array(tape.ones_like(head.memory), head.card)
    given = TABLE.get(handle) or Array.of_host(_borrowed(handle), head.card)
    if given.memory.numel() != head.memory.numel():
        shapes = tuple(given.memory.shape), tuple(head.memory.shape)
        raise OperatorError("A head gradient has the shape {}, but its head has {}.".format(*shapes))
    return given


def _backward(
    original: Callable[..., int],
    count: int,
    head_handles: Any,
    above_handles: Any,
    variable_count: int,
    variable_handles: Any,
    retain: Any,
    create: Any,
    training: Any,
    *results: Any,
) -> int:
    handles = handles_in(head_handles, count)
    variables = handles_in(variable_handles, variable_count)
    if TABLE.keys().isdisjoint(handles + variables) and not _Download.exists:
        return original(
            count, head_handles, above_handles, variable_count, variable_handles, retain, create, training, *results
        )
    retain, create = bool(value(retain)), bool(value(create))
    pairs = list(zip(handles, handles_in(above_handles, count) if above_handles else [None] * count, strict=True))
    heads = [TABLE[head] for head, _ in pairs if head in TABLE]
    if not all(array.is_recorded for array in heads):
        raise OperatorError(NOT_RECORDED)
    given = [_above(TABLE[head], above) for head, above in pairs if head in TABLE]
    above = [
        (array.tracked if create and array.is_recorded else array.dense()).to(head.tracked).reshape_as(head.memory)
        for array, head in zip(given, heads, strict=True)
    ]
    state, uploads = _Pass(), _uploads(heads)
    on_host = [
        (_borrowed(head), TABLE[own].on_host() if own in TABLE else own and _borrowed(own))
        for head, own in pairs
        if head not in TABLE
    ]
    crosses = bool(uploads or on_host)
    if create and (uploads or (heads and on_host)):
        raise OperatorError("create_graph=True can't follow a graph from a GPU to the CPU. Keep it on one of them.")
    grads = state.run(heads, above, uploads, retain or crosses, create)
    on_host += [(record.source, grad.astype(record.source.dtype)) for record, grad in zip(uploads, grads, strict=True)]
    host_variables = [_borrowed(handle) for handle in variables if handle not in TABLE]
    host_results: list[int | None] = []
    if crosses:
        if variables and not host_variables:
            host_variables = [_anchor()]
        host_results = _backward_on_host(original, state, on_host, host_variables, (retain, create, value(training)))
    if variables:
        record = _record_of_gradients(heads, given) if create else None
        _return_gradients(state, variables, host_results, record, *results)
    elif not state.gradients and not crosses:
        raise OperatorError("There are no inputs in the computational graph that require gradients.")
    else:
        tape.deliver((variable.grad, variable.request, gradient) for variable, gradient in state.gradients.items())
        for variable in state.gradients:
            variable.fresh = True
    for record in () if retain else state.records:
        if not isinstance(record, Variable):
            record.parents = None
    return 0


def _record_of_gradients(heads: Sequence[Array], above: Sequence[Array]) -> Record:
    """Gradients depend on what the heads were computed from, so their backward pass doesn't free the heads."""
    parents = [array.record for array in above if array.record and array.is_recorded]
    for record in filter(None, (head.record for head in heads)):
        parents += record.parents or [record]
    return Record(parents)


def _backward_on_host(
    original: Callable[..., int],
    state: _Pass,
    pairs: Sequence[tuple[NDArray, Any]],
    variables: Sequence[NDArray],
    flags: tuple[int, int, int],
) -> list[int | None]:
    """Run MXNet's backward pass from heads and their gradients. Returns the handles of the variables' gradients."""

    def array_of(arrays: Sequence[NDArray | None]) -> object:
        return (ctypes.c_void_p * len(arrays))(*[None if array is None else array.handle for array in arrays])

    heads, above = zip(*pairs)
    grads, stypes = ctypes.POINTER(ctypes.c_void_p)(), ctypes.POINTER(ctypes.c_int)()
    wanted = len(variables), array_of(variables)
    _crossing.append(state)
    try:
        results = ctypes.byref(grads), ctypes.byref(stypes)
        check_call(original(len(heads), array_of(heads), array_of(above), *wanted, *map(int, flags), *results))
        handles = handles_in(grads, len(variables))
        mx.nd.waitall()
    finally:
        _crossing.pop()
    if state.errors:
        raise state.errors[0]
    return handles


def _return_gradients(
    state: _Pass, variables: Sequence[int | None], on_host: list[int | None], record: Record | None, *results: Any
) -> None:
    """Fill in the results of `autograd.grad`."""
    handles = []
    for position, handle in enumerate(variables, 1):
        if handle not in TABLE and on_host:
            handles.append(on_host.pop(0))
            continue
        array = TABLE.get(handle or 0)
        if array is None or not isinstance(array.record, Variable) or array.record not in state.gradients:
            raise OperatorError(
                f"Cannot differentiate with respect to variable {position}: it has no attach_grad(), or the heads "
                "don't depend on it."
            )
        gradient = state.gradients[array.record]
        gradient = torch.zeros_like(array.memory) if gradient is None else gradient
        with torch.set_grad_enabled(record is not None):
            own = gradient.to(array.memory.dtype, copy=True, memory_format=torch.contiguous_format)
        handles.append(tape.result(own, array.card, record).handle().value)
    results[0]._obj.contents = ctypes.c_void_p.from_buffer((ctypes.c_void_p * len(handles))(*handles))
    results[1]._obj.contents = ctypes.c_int.from_buffer((ctypes.c_int * len(handles))(*[-1] * len(handles)))


def _old_backward(_: object, count: int, heads: object, above: object, retain: object) -> int:
    return _LIB.MXAutogradBackwardEx(count, heads, above, 0, None, retain, 0, 1, None, None)


def _mark_variables(original: Callable[..., int], count: int, arrays: Any, requests: Any, grads: Any) -> int:
    codes = ctypes.cast(requests, ctypes.POINTER(ctypes.c_uint))[:count]
    for handle, request, grad in zip(handles_in(arrays, count), codes, handles_in(grads, count), strict=True):
        if handle not in TABLE:
            if grad in TABLE:
                raise OperatorError("An array on the CPU can't have its gradient on a GPU.")
            pointers = (
                ctypes.byref(item) for item in (ctypes.c_void_p(handle), ctypes.c_uint(request), ctypes.c_void_p(grad))
            )
            check_call(original(1, *pointers))
            continue
        array = TABLE[handle]
        if request == tape.NULL:
            array.record, array.tracked = Record(()), array.memory.data
            continue
        # `attach_grad(stype=...)` makes its array on the default context.
        target = TABLE[grad].detached() if grad in TABLE else Array.of_host(_borrowed(grad), array.card)
        array.tracked = tape.differentiable(array.memory).requires_grad_()
        array.record = Variable(array.tracked, target, request)
    return 0


def _get_grad(array: Array, result: Any) -> None:
    if isinstance(array.record, Variable):
        give(result, array.record.grad.detached())


def _is_fresh(array: Array, result: Any) -> None:
    result._obj.value = isinstance(array.record, Variable) and array.record.fresh


def _set_fresh(array: Array, state: object) -> None:
    if isinstance(array.record, Variable):
        array.record.fresh = bool(value(state))


def _call_function(original: Callable[..., Any], function: mx.autograd.Function, *inputs: NDArray) -> Any:
    """`autograd.Function.__call__`."""
    arrays = [array for array in map(find, inputs) if array is not None] if TABLE else []
    if not arrays or len(arrays) < len(inputs) or not tape.is_recording():
        return original(function, *inputs)
    with mx.autograd.pause(tape.is_training()):
        returned = original(function, *inputs)
    tensors, record = tape.read(arrays)
    outputs = [find(output) for output in ([returned] if isinstance(returned, NDArray) else returned)]
    results = [output for output in outputs if output is not None]
    if len(results) < len(outputs):
        raise OperatorError(f"{type(function).__name__}.forward must return arrays on a GPU, as its inputs are.")
    tape.require_unrecorded(results)

    def backward(above: Sequence[Tensor]) -> list[Tensor | None]:
        with mx.autograd.pause(True):
            grads = function.backward(*[as_ndarray(gradient, arrays[0].card) for gradient in above])
        grads = [grads] if isinstance(grads, NDArray) else list(grads)
        if len(grads) != len(arrays) or not all(isinstance(grad, NDArray) for grad in grads):
            raise OperatorError(f"{type(function).__name__}.backward must return an NDArray for each input.")
        found = [find(grad) or Array(host_tensor(grad).clone(), array.card) for grad, array in zip(grads, arrays)]
        return [
            grad.dense().to(tensor).expand(tensor.shape) if tensor.requires_grad else None
            for grad, tensor in zip(found, tensors, strict=True)
        ]

    if record is not None:
        with torch.enable_grad():
            for output, tracked in zip(results, attached([output.memory for output in results], tensors, backward)):
                output.record, output.tracked = record, tracked
    return returned


def install() -> None:
    wrap(_LIB, "MXAutogradMarkVariables", _mark_variables)
    wrap(_LIB, "MXAutogradBackwardEx", _backward)
    wrap(_LIB, "MXAutogradBackward", _old_backward)
    supply("MXNDArrayGetGrad", _get_grad)
    supply("MXNDArrayGetGradState", _is_fresh)
    supply("MXNDArraySetGradState", _set_fresh)
    wrap(mx.autograd.Function, "__call__", _call_function)
