"""An operator's call on arrays on a card: `mx.nd.OPERATOR(...)`, and all of NDArray's arithmetic."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import torch
from mxnet.base import _LIB
from mxnet.ndarray import NDArray, _ndarray_cls, register
from torch import Tensor

from mxtrain.arrays import Shape
from mxtrain.backends.torch import bounds, calls, generators, host
from mxtrain.backends.torch.arrays import TABLE, Array, Record, copy_down, device_of, find, host_tensor, sparse_array
from mxtrain.backends.torch.context import autograd, optimizers, tape
from mxtrain.backends.torch.context.inference import Form, conformed, output_forms
from mxtrain.backends.torch.context.patches import handles_in
from mxtrain.errors import listed
from mxtrain.graph.kinds import is_random
from mxtrain.graph.nodes import Node
from mxtrain.runtime import compat, private
from mxtrain.runtime.gpus import OperatorError, value, wrap

Signature = tuple[tuple[Shape, torch.dtype], ...]

# These have no shape inference: their results are as the caller's `out` is.
_WRITING = frozenset({"_set_value", "_onehot_encode", "fill_element_0index", "_imdecode"})
_UNINFERRED = _WRITING | {"Custom"}
_DYNAMIC = frozenset({"_contrib_boolean_mask"})  # Its output's shape depends on values.
_NOTHING = contextlib.nullcontext()


class _Operation(NamedTuple):
    """An operator with its options."""

    node: Node
    call: calls.Call | None  # None if only MXNet can compute it
    random: bool
    checked: tuple[tuple[str, str], ...]  # The options that may decide shapes and dtypes
    widens: bool  # An integer array and a fraction give floats, as in NumPy.


@functools.lru_cache(4096)
def _operation(operator: str, keys: tuple[str, ...], texts: tuple[str, ...]) -> _Operation:
    node = Node(operator, "", dict(zip(keys, map(compat.plain, texts), strict=True)))
    only_mxnet = host.makes_sparse(node) or "keep_highest" in keys
    only_mxnet |= operator == "Reshape" and "shape" not in keys
    function = None if only_mxnet or operator == "Custom" else calls.function_of(node)
    call = None if function is None else calls.prepare(node, function)
    # One inference serves every scalar, as of a schedule, and every card.
    fixed = {"ctx": "cpu(0)", "scalar": "1"} | ({"value": "1"} if operator == "_full" else {})
    checked = tuple((key, fixed.get(key, text)) for key, text in node.options.items())
    widens = operator.startswith("_npi") and bool(call and call.constants and isinstance(call.constants[0], float))
    return _Operation(node, call, is_random(node) and operator != "Custom", checked, widens)


@functools.lru_cache(16384)
def _inferred(
    operator: str, options: tuple[tuple[str, str], ...], signature: Signature, numpy_shapes: bool
) -> tuple[list[Form], list[int]]:
    """The forms of a call's outputs, and the positions of the inputs that it writes. `numpy_shapes` is the mode."""
    names = [f"input{index}" for index in range(len(signature))]
    symbol = private.single_operator(operator, dict(options), names)
    if len(symbol.list_inputs()) != len(names):
        raise OperatorError(f"{operator} takes {len(symbol.list_inputs())} inputs here, but got {len(names)}.")
    forms = output_forms(symbol, names, signature)
    is_settled = not numpy_shapes and operator in calls.TABLE and operator not in _DYNAMIC and "_np" not in operator
    if is_settled and all(shape and all(shape) for shape, _ in signature) and any(not form.shape for form in forms):
        raise OperatorError(f"{operator} would give an array with no axis or no values, which needs NumPy mode.")
    return forms, [names.index(name) for name in symbol.list_auxiliary_states()]


def common_card(operator: str, given: Sequence[NDArray], found: Sequence[Any]) -> int:
    """The one card that the `given` arrays are on. `found` has their Arrays, of which at least one is not None."""
    cards = {None if array is None else array.card for array in found}
    if len(cards) > 1:
        raise OperatorError(
            f"{operator} needs all its arrays on the same context, but they are on "
            f"{listed(array.context for array in given)}. Move them with as_in_context()."
        )
    return found[0].card


def own_memory(tensor: Tensor, taken: set[int]) -> Tensor:
    """A result that is contiguous and shares no memory with the storages that are `taken`, as MXNet's never does."""
    if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in taken:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    taken.add(tensor.untyped_storage().data_ptr())
    return tensor


def finish(
    results: Sequence[Tensor],
    forms: Sequence[Form],
    inputs: Sequence[Tensor],
    targets: Sequence[Array] | None,
    card: int,
    record: Record | None,
    what: str,
) -> list[Array]:
    """A call's results as new arrays, or in the `targets` that its caller gave."""
    results = [conformed(tensor, form, what) for tensor, form in zip(results, forms)]
    taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    if targets is None:
        return [
            tape.result(own_memory(tensor, taken) if values is None else tensor, card, record, values)
            for tensor, values in zip(results, map(sparse_array, results))
        ]
    if len(targets) < len(results):
        raise OperatorError(f"{what} has {len(results)} outputs, but out= has {len(targets)}.")
    for target, tensor in zip(targets, results):
        if target.host is not None or sparse_array(tensor) is not None:
            raise OperatorError(f"{what} takes no out= for a sparse result on a GPU.")
        if tensor.shape != target.memory.shape or tensor.dtype not in (target.memory.dtype, torch.bool):
            found, given = (f"{tuple(each.shape)} {each.dtype}" for each in (tensor, target.memory))
            raise OperatorError(f"{what} gives an array of {found}, but out= has one of {given}.")
    # A result may be a view of an input, which may be a target too.
    for target, tensor in zip(targets, [own_memory(tensor, taken) for tensor in results]):
        tape.write(target, tensor, record)
    return list(targets)


def operands(arrays: list[Array], targets: list[Array] | None) -> tuple[list[Tensor], Record | None]:
    """The tensors for a call and, if autograd records it, its record."""
    if not tape.is_recording():
        return [array.memory for array in arrays], None
    tensors, record = tape.read(arrays)
    tape.require_unrecorded(targets or ())
    return tensors, record


def _forms(operation: _Operation, arrays: Sequence[Array]) -> tuple[list[Form], list[int]]:
    operator, signature = operation.node.op, tuple([(array.memory.shape, array.memory.dtype) for array in arrays])
    forms, written = _inferred(operator, operation.checked, signature, mx.util.is_np_shape())
    if operation.widens and not signature[0][1].is_floating_point and forms[0].dtype == signature[0][1]:
        return [Form(forms[0].shape, torch.float64)], written
    return forms, written


def _compute(operation: _Operation, arrays: list[Array], targets: list[Array] | None, card: int) -> list[Array]:
    node, call = operation.node, operation.call
    tensors, record = operands(arrays, targets)
    forms, written = ([], []) if node.op in _UNINFERRED else _forms(operation, arrays)
    stays_on_host = host.makes_sparse(node)
    for array in arrays + targets if targets else arrays:
        stays_on_host |= array.host is not None or (record is not None and tape.has_placeholder(array))
    if node.op == "Custom" and not stays_on_host:  # Each call gets its own operator object.
        call = calls.prepare(node, calls.function_of(node))  # type: ignore[arg-type]
    if call is not None and not stays_on_host:
        function, constants, options, settings = call
        faults: bounds.Faults = []
        if settings:
            current = {"training": tape.is_training(), "device": device_of(card), "card": card, "faults": faults}
            options = {**options, **{key: current[key] for key in settings}}
        try:
            with torch.set_grad_enabled(record is not None):
                with generators.of_card(card) if operation.random else _NOTHING:
                    result = function(*tensors, *constants, **options)
                bounds.raise_any(faults)
                results = result if isinstance(result, (tuple, list)) else (result,)
                if len(results) >= len(forms):
                    forms = forms or [Form(None, None)] * len(results)
                    return finish(results, forms, tensors, targets, card, record, node.op)
        except OperatorError:
            raise
        except Exception as error:
            if not calls.lacks_kernel(error) or node.op == "Custom":
                raise calls.failure(node, tensors, error) from error
    if not stays_on_host:
        host.warn_once(node.op)
    on_host = functools.partial(host.compute, node, [record is not None and tensor.requires_grad for tensor in tensors])
    return compute_on_host(on_host, arrays, tensors, written, targets, card, record)


def compute_on_host(
    function: Callable[..., list[NDArray]],
    arrays: list[Array],
    tensors: list[Tensor],
    written: Sequence[int],
    targets: list[Array] | None,
    card: int,
    record: Record | None,
) -> list[Array]:
    """Let MXNet call `function(copies, out=...)`, which may change the inputs at the positions `written`."""
    copies = {id(array): array.on_host() for array in arrays}
    given = [copies[id(array)] for array in arrays]
    out = targets and [copies[id(target)] if id(target) in copies else target.on_host() for target in targets]
    needed = [record is not None and tensor.requires_grad for tensor in tensors]
    results, backward = host.run_recorded(functools.partial(function, out=out), given, needed, tape.is_training())
    for array, values in [*((arrays[slot], given[slot]) for slot in written), *zip(targets or (), results)]:
        if array.host is None:
            array.write(values)
    outputs = targets or [Array.of_host(result.detach(), card) for result in results]
    if record is not None:
        integers = any(tape.has_placeholder(array) and not array.memory.is_floating_point() for array in arrays)
        aliases = [tape.differentiable(output.memory) if integers else output.memory for output in outputs]
        with torch.enable_grad():
            for output, tracked in zip(outputs, host.attached(aliases, tensors, backward), strict=True):
                output.record, output.tracked = record, tracked
    return outputs


def _copy(source: NDArray, target: NDArray) -> None:
    """`copyto`, which may change the context, the dtype and the storage type."""
    origin, goal = find(source), find(target)
    shapes = [array.shape if own is None else own.memory.shape for array, own in ((source, origin), (target, goal))]
    if shapes[0] != shapes[1] and (mx.util.is_np_shape() or all(shapes)):
        raise OperatorError(f"An array of shape {tuple(shapes[0])} can't be copied to one of {tuple(shapes[1])}.")
    recording = tape.is_recording()
    if goal is not None and recording:
        tape.require_unrecorded([goal])
    if origin is None:
        with mx.autograd.pause() if recording else contextlib.nullcontext():
            goal.write(source)  # type: ignore[union-attr]
        if recording:
            autograd.record_upload(source, goal)  # type: ignore[arg-type]
    elif goal is None:
        if origin.host is None and target.stype == "default":
            copy_down(origin.memory, host_tensor(target))
        else:
            with mx.autograd.pause():
                origin.on_host().copyto(target)
        if recording:
            autograd.record_download(origin, target)
    else:
        [tensor], record = tape.read([origin]) if recording else ([origin.memory], None)
        if origin.host is not None or goal.host is not None or (record and tape.has_placeholder(origin)):
            compute_on_host(
                functools.partial(host.invoke, "_copyto", {}), [origin], [tensor], (), [goal], goal.card, record
            )
            return
        if tensor.untyped_storage().data_ptr() == goal.memory.untyped_storage().data_ptr():  # They may overlap.
            tensor = tensor.clone()
        with torch.set_grad_enabled(record is not None):
            tape.write(goal, tensor, record)


def _for_targets(keys: Sequence[str], texts: Sequence[str], target: Array) -> tuple[list[str], list[str]]:
    """An operator with no inputs takes the shape and the dtype that its options lack from `out`."""
    options = dict(zip(keys, texts, strict=True))
    key = "size" if "size" in options else "shape"
    if options.get(key, "None") in ("None", "()") and not options.keys() & {"start", "N"}:
        options[key] = str(tuple(target.memory.shape))
    if options.get("dtype", "None") == "None" and "size" not in options:
        options["dtype"] = str(target.memory.dtype).removeprefix("torch.")
    return list(options), list(options.values())


def invoke(
    handle: int, inputs: Sequence[NDArray], keys: Sequence[str], values: Sequence[object], out: Sequence[NDArray] | None
) -> list[Array] | None:
    """The results, or None if the call has nothing to do with a card."""
    everything = [*inputs, *out] if out else inputs
    found = [TABLE.get(array.handle.value) for array in everything]
    if any(found):
        operator = private.operator_name(handle)
        if operator == "_copyto":
            optimizers.flush()
            if out:
                _copy(inputs[0], out[0])
                return []
            operator = "_copy"
        card = common_card(operator, everything, found)
    elif not everything and "ctx" in keys and (place := str(values[keys.index("ctx")])).startswith("gpu("):
        operator, card = private.operator_name(handle), int(place[4:-1])
    else:
        return None
    arrays: list[Array] = found[: len(inputs)]  # type: ignore[assignment]
    targets: list[Array] | None = found[len(inputs) :] or None  # type: ignore[assignment]
    if operator in optimizers.OPERATORS and all(array.host is None for array in arrays):
        return optimizers.update(operator, arrays, dict(zip(keys, values, strict=True)), targets)
    optimizers.flush()
    if operator == "reset_arrays":
        tape.deliver((array, tape.WRITE, None) for array in arrays)
        return []
    texts = list(map(str, values))
    if operator == "_set_value" and targets and targets[0].host is None:
        operator, keys, texts = "_full", ["value"], [texts[keys.index("src")]]
    if targets and not arrays and operator not in _WRITING:
        keys, texts = _for_targets(keys, texts, targets[0])
    return _compute(_operation(operator, tuple(keys), tuple(texts)), arrays, targets, card)


def _from_python(
    original: Callable[..., object],
    handle: int,
    inputs: list[NDArray],
    keys: list[str],
    values: list[object],
    out: Any,
    is_numpy: bool,
    is_list: bool,
) -> object:
    """MXNet's Python calls this ahead of the C API, whose conversions would take longer than the rest of a call."""
    results = invoke(handle, inputs, keys, values, (out,) if isinstance(out, NDArray) else out)
    if results is None:
        return original(handle, inputs, keys, values, out, is_numpy, is_list)
    if out is not None:
        return out
    if len(results) == 1 and not is_list:
        return results[0].ndarray(is_numpy)
    return [array.ndarray(is_numpy) for array in results]


def _from_c(
    original: Callable[..., int],
    operator: object,
    count: object,
    inputs: Any,
    output_count: Any,
    outputs: Any,
    option_count: object,
    keys: Any,
    texts: Any,
    *stypes: Any,
) -> int:
    given = handles_in(inputs, value(count))
    out = handles_in(outputs._obj, output_count._obj.value)
    if TABLE.keys().isdisjoint(given + out) and (given or b"ctx" not in keys[:]):
        return original(operator, count, inputs, output_count, outputs, option_count, keys, texts, *stypes)
    arrays = {handle: _ndarray_cls(private.shallow_copy(ctypes.c_void_p(handle))) for handle in given + out}
    for handle, array in arrays.items():
        if handle in TABLE:
            TABLE[array.handle.value] = TABLE[handle]
    options = [[text.decode() for text in side] for side in (keys, texts)]
    results = invoke(value(operator), [arrays[h] for h in given], *options, [arrays[h] for h in out])  # type: ignore[call-arg]
    if results is None:
        return original(operator, count, inputs, output_count, outputs, option_count, keys, texts, *stypes)
    if not out:
        handles = (ctypes.c_void_p * len(results))(*[array.handle() for array in results])
        output_count._obj.value, outputs._obj.contents = len(results), ctypes.c_void_p.from_buffer(handles)
        for result in stypes:
            result._obj.contents = ctypes.c_int.from_buffer((ctypes.c_int * len(results))(*[-1] * len(results)))
    return 0


def _tensordot(original: Callable[..., NDArray], lhs: NDArray, rhs: NDArray, axes: Any) -> NDArray:
    """`mx.np.tensordot` goes through another interface than the C API."""
    if not (find(lhs) or find(rhs)):
        return original(lhs, rhs, axes)
    operators = mx.nd.numpy._internal
    if isinstance(axes, numbers.Integral):
        return operators.tensordot_int_axes(lhs, rhs, axes)
    return operators.tensordot(lhs, rhs, *[(side,) if isinstance(side, numbers.Integral) else side for side in axes])


def install() -> None:
    wrap(register, "_imperative_invoke", _from_python)
    wrap(mx.nd.numpy._api_internal, "tensordot", _tensordot)
    wrap(_LIB, "MXImperativeInvoke", _from_c)
    wrap(_LIB, "MXImperativeInvokeEx", _from_c)
