"""A CustomOp as a function of PyTorch tensors. Its Python gets NDArrays on the pass's own context."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import mxnet as mx
import torch
from mxnet.ndarray import NDArray
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP
from torch import Tensor

from mxtrain.backends.torch.arrays import DTYPE_CODES, as_ndarray, tensor_of
from mxtrain.backends.torch.host import attached, differentiated
from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.graph.nodes import Node
from mxtrain.runtime import private
from mxtrain.runtime.gpus import OperatorError


class _Lease:
    """An operator object may keep what its backward pass needs, so no other pass gets it while this lives."""

    def __init__(self, idle: dict[Hashable, Any], key: Hashable, operator: mx.operator.CustomOp) -> None:
        self._idle, self._key, self.operator = idle, key, operator

    def __del__(self) -> None:
        self._idle[self._key] = self.operator


class CustomLayer:
    """Like any layer of an executor, it keeps its operator object from pass to pass."""

    def __init__(self, node: Node) -> None:
        options = {key: text for key, text in node.options.items() if key != "op_type" and not key.startswith("__")}
        self._kind = node.options["op_type"]
        self._prop = private.custom_operator_class(self._kind)(**options)
        self._arguments = len(self._prop.list_arguments())
        self._idle: dict[Hashable, mx.operator.CustomOp] = {}

    @property
    def needs_gradient(self) -> bool:
        """Whether its backward pass reads a gradient from above, as a loss head's doesn't."""
        outputs = len(self._prop.list_outputs())
        ids = list(range(2 * outputs + self._arguments))
        read = self._prop.declare_backward_dependency(ids[:outputs], ids[outputs:-outputs], ids[-outputs:])
        return any(index < outputs for index in read)

    @torch.compiler.disable
    def __call__(self, *inputs: Tensor, training: bool, device: torch.device, card: int | None) -> tuple[Tensor, ...]:
        context, numpy = mx.cpu() if card is None else mx.gpu(card), mx.util.is_np_array()

        def as_given(tensor: Tensor) -> NDArray:
            array = as_ndarray(widened(tensor), card)
            return array.as_np_ndarray() if numpy else array

        arrays = [as_given(tensor) for tensor in inputs]
        data, states = arrays[: self._arguments], arrays[self._arguments :]
        shapes = [list(array.shape) for array in data]
        dtypes = [_DTYPE_MX_TO_NP[DTYPE_CODES[widened(tensor).dtype]] for tensor in inputs[: self._arguments]]
        forms = zip(self._prop.infer_shape(shapes)[1], self._prop.infer_type(dtypes)[1], strict=True)
        key = context, str(shapes), *dtypes
        with context, mx.autograd.pause(training):
            operator = self._idle.pop(key, None) or self._prop.create_operator(context, shapes, dtypes)
            lease = _Lease(self._idle, key, operator)
            outputs = [as_given(tensor_of(mx.nd.zeros(tuple(shape), context, dtype))) for shape, dtype in forms]
            operator.forward(
                is_train=training, req=["write"] * len(outputs), in_data=data, out_data=outputs, aux=states
            )
        needed, state_tensors = differentiated(inputs[: self._arguments]), inputs[self._arguments :]

        def write_states() -> None:
            for tensor, state in zip(state_tensors, states, strict=True):
                tensor.data.copy_(tensor_of(state))

        def backward(above: Sequence[Tensor]) -> list[Tensor | None]:
            grads = [as_given(torch.zeros_like(tensor_of(array))) for array in data]
            requests = ["write" if is_needed else "null" for is_needed in needed]
            heads = [as_given(gradient.clone()) for gradient in above]
            try:
                with context, mx.autograd.pause(True):
                    lease.operator.backward(
                        req=requests, out_grad=heads, in_data=data, out_data=outputs, in_grad=grads, aux=states
                    )
            except Exception as error:
                raise OperatorError(f"The CustomOp {self._kind!r} failed in the backward pass: {error}") from error
            write_states()
            found = [tensor_of(grad) if is_needed else None for grad, is_needed in zip(grads, needed)]
            return found + [None] * len(states)

        write_states()
        return attached([tensor_of(output) for output in outputs], inputs, backward)
