"""A TorchPlan: the translated graph of one kind of pass, and how to feed it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import mxnet as mx
import numpy as np
import torch
from torch import Tensor

from mxtrain.arrays import Array
from mxtrain.backends.torch import strict
from mxtrain.backends.torch.arrays import as_sparse_placeholder, find, from_host, sparse_array, upload
from mxtrain.backends.torch.bounds import Faults
from mxtrain.backends.torch.context import tape
from mxtrain.backends.torch.custom import CustomLayer
from mxtrain.backends.torch.host import OnHost
from mxtrain.backends.torch.operators.dtypes import torch_dtype, widened
from mxtrain.backends.torch.program import Translation, Watcher
from mxtrain.graph import nodes as graphs
from mxtrain.graph.anatomy import Anatomy
from mxtrain.graph.kinds import fixed_gammas, has_sparse, storage_type
from mxtrain.graph.masking import mask_name
from mxtrain.graph.objective import Request, headless_custom_operator
from mxtrain.graph.shapes import tensor_dtypes, tensor_shapes
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch


class TorchPlan:
    """A pass takes the tensors of `params`, and then those of `feed`.

    With `checked`, no kernel is used that could hide a NaN or an infinity.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        checked: bool,
        trainable: Collection[str],
        frozen: Collection[str],
        device: torch.device,
        card: int | None,
    ) -> None:
        self.objective = model.objective(request, frozen)
        self.training, self._device, self._card = request.mode == "train", device, card
        graph, known = self.objective.graph, model.shapes | dict(request.shapes)
        variables = {node.name: graphs.Tensor(node) for node in graph.nodes() if node.is_variable}
        shapes, dtypes = tensor_shapes(graph, known), tensor_dtypes(graph, model.dtypes)
        self.forms = {name: (shapes[tensor], dtypes[tensor]) for name, tensor in variables.items()}

        self.params = [name for name in variables if name in model.shapes]
        self.inputs = [name for name, _ in request.shapes if name in variables]
        self._masked = [name for name in request.masked if mask_name(name) in variables]
        fed = [*self.params, *self.inputs, *map(mask_name, self._masked)]
        zeros = {name: form for name, form in self.forms.items() if name not in fed}
        self._zeros = [
            torch.zeros(shape, dtype=torch_dtype(dtype.name), device=device) for shape, dtype in zeros.values()
        ]
        self._sparse_inputs = {name for name in self.inputs if storage_type(variables[name].node) != "default"}

        self.trained = [name for name in self.params if self.training and name in trainable]
        self.probes = {name: probe for name, probe in self.objective.probes.items() if probe in variables}
        self.fixed_gammas = [name for name in fixed_gammas(graph) if self.training and name in model.shapes]
        self.sparse = has_sparse(graph)
        self._translation = Translation(
            graph,
            known,
            [*fed, *zeros],
            fused=not (checked or request.watched),
            sparse=any(storage_type(tensor.node) != "default" for tensor in variables.values()),
            overrides=strict.OPERATORS if checked or request.watched else None,
        )
        self._leaves = [self._translation.inputs.index(name) for name in [*self.trained, *self.probes.values()]]
        self.random = self._translation.random

        functions = {step.node: step.call.function for step in self._translation.steps}
        self.calls_mxnet = self.sparse or any(isinstance(f, OnHost | CustomLayer) for f in functions.values())
        ends = {tensor.node.name for tensor in graph.outputs}
        for node, function in functions.items():
            if self.trained and node.name in ends and isinstance(function, CustomLayer) and function.needs_gradient:
                raise headless_custom_operator()

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.objective.symbol)

    def feed(self, batch: Batch) -> list[Tensor]:
        """The batch on the device. What is there already is not copied."""
        tensors = [self._on_device(batch.arrays[name], name in self._sparse_inputs) for name in self.inputs]
        for name in self._masked:
            shape, dtype = self.forms[mask_name(name)]
            real = ~np.ma.getmaskarray(batch.arrays[name])
            tensors.append(upload(real.reshape(shape).astype(dtype), self._device))
        return tensors

    def _on_device(self, array: Array, keep_sparse: bool) -> Tensor:
        if isinstance(array, np.ndarray):
            return upload(array, self._device)
        if (own := find(array)) and own.host is None:
            return own.memory.to(self._device)
        host: Any = own.host if own else array.as_in_context(mx.cpu())
        return from_host(host if keep_sparse or host.stype == "default" else host.tostype("default"), self._device)

    def forward(
        self, tensors: Sequence[Tensor], faults: Faults, watchers: Sequence[Watcher] = ()
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The graph's outputs, and the leaves of the tape."""
        inputs = [*tensors, *self._zeros]
        for position in self._leaves:
            tensor = inputs[position]
            inputs[position] = as_sparse_placeholder(tensor.detach(), sparse_array(tensor)).requires_grad_()
        with torch.set_grad_enabled(self.training):
            results = self._translation(
                inputs, training=self.training, card=self._card, faults=faults, watchers=watchers
            )
        return results, [inputs[position] for position in self._leaves]

    def backward(self, results: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of `trained` and then of `probes`. None stands for zeros."""
        heads = [tensor for tensor in results if tensor.requires_grad]
        found = tape.differentiate(heads, [tape.ones_like(head) for head in heads], leaves, retain=False)
        if (scale := self.objective.gradient_scale) != 1:
            return [None if gradient is None else gradient * scale for gradient in found]
        return found

    def slots(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The results that the Objective has slots for, in MXNet's dtypes."""
        return [widened(tensor) for tensor in results[: len(self.objective.slots)]]
