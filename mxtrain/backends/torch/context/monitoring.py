"""MXNet's monitor callbacks, on a graph that PyTorch computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from mxtrain.backends.torch.arrays import Array, sparse_array
from mxtrain.backends.torch.recording import input_names
from mxtrain.graph.anatomy import Anatomy
from mxtrain.graph.nodes import Node, Tensor

Callback = Callable[[bytes, bytes, int], object]  # Takes a tensor's name, its operator's, and a handle to own


class Announcer:
    """A Watcher that calls back with each tensor under MXNet's name for it."""

    def __init__(self, anatomy: Anatomy, card: int, callback: Callback, inputs: bool, of_executor: bool) -> None:
        """An executor also announces its gradients and, among the `inputs`, its variables."""
        self._anatomy, self._card, self._callback = anatomy, card, callback
        self._inputs, self._of_executor = inputs, of_executor
        # MXNet reuses its buffers too. A callback that never wraps its handles then keeps only one pass alive.
        self._buffers: dict[tuple[str, int], Array] = {}

    def _announce(self, name: str, node: Node, tensor: torch.Tensor) -> None:
        host = sparse_array(tensor)
        memory = tensor.data.contiguous() if host is None else tensor.data
        array = self._buffers.setdefault((name, id(node)), Array(memory, self._card))
        array.memory, array.tracked, array.host = memory, memory, host
        self._callback(name.encode(), node.op.encode(), array.handle().value or 0)

    def before(self, node: Node, inputs: Sequence[torch.Tensor]) -> None:
        for slot, tensor in enumerate(inputs):
            if self._of_executor and tensor.requires_grad:
                tensor.register_hook(functools.partial(self._announce, f"{node.name}_backward_output{slot}", node))
        for source, name, tensor in zip(node.inputs, input_names(node), inputs) if self._inputs else ():
            if self._of_executor and source.node.is_variable:
                self._announce(source.node.name, node, tensor)
            self._announce(f"{node.name}_{name}", node, tensor)

    def after(self, node: Node, outputs: Sequence[torch.Tensor]) -> None:
        for index, tensor in enumerate(outputs):
            name = self._anatomy.name(Tensor(node, index))
            if name in self._anatomy.origins:
                self._announce(name, node, tensor)
