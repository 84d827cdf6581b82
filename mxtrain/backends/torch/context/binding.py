"""`Symbol.bind` and `Symbol.simple_bind` for a card."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.executor import Executor
from mxnet.ndarray import NDArray
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP, _DTYPE_NP_TO_MX, _GRAD_REQ_MAP

from mxtrain.backends.torch.arrays import DTYPE_CODES, DTYPES, card_of, device_of
from mxtrain.backends.torch.context import tape
from mxtrain.backends.torch.context.executor import CardExecutor, reused
from mxtrain.backends.torch.context.inference import Form, infer
from mxtrain.errors import listed
from mxtrain.graph.kinds import storage_type
from mxtrain.graph.nodes import Graph, variable_options
from mxtrain.runtime.gpus import OperatorError, wrap

Groups = Mapping[str, mx.Context] | None


def _card(context: object, groups: Groups) -> int | None:
    cards = [card_of(each) for each in (context, *(groups or {}).values()) if isinstance(each, mx.Context)]
    return next((card for card in cards if card is not None), None)


def _requests(grad_req: Any, names: Sequence[str]) -> list[int]:
    if isinstance(grad_req, Mapping):
        grad_req = [grad_req.get(name, "null") for name in names]
    elif not isinstance(grad_req, list):
        grad_req = [grad_req or "null"] * len(names)
    if len(grad_req) != len(names) or not set(grad_req) <= _GRAD_REQ_MAP.keys():
        raise ValueError(f"grad_req needs one of {listed(_GRAD_REQ_MAP)} for each of the {len(names)} arguments.")
    return [_GRAD_REQ_MAP[request] for request in grad_req]


def _bind(
    original: Callable[..., Executor],
    symbol: mx.sym.Symbol,
    ctx: mx.Context,
    args: object,
    args_grad: object = None,
    grad_req: object = "write",
    aux_states: object = None,
    group2ctx: Groups = None,
    shared_exec: Executor | None = None,
) -> Executor:
    if (card := _card(ctx, group2ctx)) is None:
        return original(symbol, ctx, args, args_grad, grad_req, aux_states, group2ctx, shared_exec)
    device_of(card)
    names, state_names = symbol.list_arguments(), symbol.list_auxiliary_states()
    arguments = symbol._get_ndarray_inputs("args", args, names, False)[1]
    grads = None if args_grad is None else symbol._get_ndarray_inputs("args_grad", args_grad, names, True)[1]
    states = symbol._get_ndarray_inputs("aux_states", aux_states or [], state_names, False)[1]
    named = [*zip(names, arguments), *zip(names, grads or ()), *zip(state_names, states)]
    for name, array in () if group2ctx else named:
        if array is not None and array.context != ctx:
            raise OperatorError(f"An array for {name} is on {array.context}, but the executor is bound to {ctx}.")
    for name, array, grad in zip(names, arguments, grads or ()):
        if grad is not None and grad.shape != array.shape:
            raise OperatorError(f"{name} has the shape {array.shape}, but its gradient's array has {grad.shape}.")
    return CardExecutor(symbol, ctx, grad_req, group2ctx, card, (arguments, grads, states), _requests(grad_req, names))


def _storage_types(symbol: mx.sym.Symbol, bind_on_host: Callable[[], Executor], given: object) -> dict[str, str]:
    """The sparse arguments and, as "grad of NAME", gradients. Only binding makes MXNet infer those."""
    sparse = given or any(
        storage_type(node) != "default" or node.option("sparse_grad") or "Sparse" in node.op
        for node in Graph.parse(symbol).nodes()
    )
    if not sparse:
        return {}
    probe, names = bind_on_host(), symbol.list_arguments()
    arrays = [*zip(names, probe.arg_arrays), *zip([f"grad of {name}" for name in names], probe.grad_arrays)]
    return {name: array.stype for name, array in arrays if array is not None}


def _simple_bind(
    original: Callable[..., Executor],
    symbol: mx.sym.Symbol,
    /,
    ctx: mx.Context,
    grad_req: object = "write",
    type_dict: Mapping[str, Any] | None = None,
    stype_dict: Mapping[str, str] | None = None,
    group2ctx: Groups = None,
    shared_arg_names: Sequence[str] | None = None,
    shared_exec: Executor | None = None,
    shared_buffer: dict[str, NDArray] | None = None,
    **shapes: object,
) -> Executor:
    if (card := _card(ctx, group2ctx)) is None:
        sharing = shared_arg_names, shared_exec, shared_buffer
        return original(symbol, ctx, grad_req, type_dict, stype_dict, group2ctx, *sharing, **shapes)
    device_of(card)
    names, state_names = symbol.list_arguments(), symbol.list_auxiliary_states()
    variables = variable_options(symbol)
    sizes = {name: shape for name, shape in shapes.items() if isinstance(shape, tuple) and name in variables}
    codes = {name: _DTYPE_NP_TO_MX.get(np.dtype(dtype).type) for name, dtype in (type_dict or {}).items()}
    dtypes = {name: DTYPES[code] for name, code in codes.items() if code is not None and name in variables}
    if not type_dict:  # As in MXNet, the arguments are then float32 unless they say otherwise.
        dtypes = {name: DTYPES[0] for name in names if variables[name].get("__dtype__", "-1") == "-1"}
    forms = infer(symbol, sizes, dtypes)
    named = [*zip(names, forms.arguments, strict=True), *zip(state_names, forms.states, strict=True)]
    if unknown := [name for name, form in named if None in form]:
        raise OperatorError(f"simple_bind can't infer the shape or the dtype of {listed(unknown)} from {sizes}.")
    stypes = _storage_types(
        symbol, lambda: original(symbol, mx.cpu(), grad_req, type_dict, stype_dict, **sizes), stype_dict
    )
    lender = shared_exec if shared_buffer is not None else None

    def array_for(name: str, form: Form, key: str, lent: Mapping[str, NDArray | None]) -> NDArray:
        """`key` is the array's name in `shared_buffer`."""
        shape, dtype = form.shape or (), _DTYPE_MX_TO_NP[DTYPE_CODES[form.dtype]]
        if (array := lent.get(name)) is not None:
            if (array.shape, array.dtype) != (shape, dtype):
                raise OperatorError(f"{name} needs the shape {shape}, but the shared executor's has {array.shape}.")
            return array.detach()
        stype = stypes.get(key, "default")
        is_buffered = (
            shared_buffer is not None and stype == "default" and name not in [*(shared_arg_names or ()), *state_names]
        )
        buffer = shared_buffer.get(key) if is_buffered else None  # type: ignore[union-attr]
        if buffer is not None and buffer.size >= math.prod(shape) and buffer.dtype == dtype:
            return reused(buffer, shape)
        place = (group2ctx or {}).get(variables[name].get("__ctx_group__", ""), ctx)
        array = mx.nd.zeros(shape, place, dtype, stype)
        if is_buffered:
            shared_buffer[key] = array.detach()  # type: ignore[index]
        return array

    def lent(kind: str) -> Mapping[str, NDArray | None]:
        arrays = getattr(lender, kind, {})
        return arrays if kind == "aux_dict" else {name: arrays.get(name) for name in shared_arg_names or ()}

    requests, weights, gradients = _requests(grad_req, names), lent("arg_dict"), lent("grad_dict")
    with mx.autograd.pause():
        arguments = [array_for(name, form, name, weights) for name, form in named[: len(names)]]
        grads = [
            None if request == tape.NULL else array_for(name, form, f"grad of {name}", gradients)
            for (name, form), request in zip(named, requests)
        ]
        states = [array_for(name, form, name, lent("aux_dict")) for name, form in named[len(names) :]]
    return CardExecutor(symbol, ctx, grad_req, group2ctx, card, (arguments, grads, states), requests)


def install() -> None:
    wrap(mx.sym.Symbol, "bind", _bind)
    wrap(mx.sym.Symbol, "simple_bind", _simple_bind)
