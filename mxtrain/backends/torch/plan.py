"""A TorchPlan: the translated graph of one kind of pass."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np
import torch

from mxtrain.backends.torch.operators import host
from mxtrain.backends.torch.operators.dtypes import torch_dtype
from mxtrain.backends.torch.transfers import upload
from mxtrain.backends.torch.translation import Translation
from mxtrain.graph.anatomy import Anatomy
from mxtrain.graph.kinds import fixed_gammas, is_random
from mxtrain.graph.masking import mask_name
from mxtrain.graph.nodes import Tensor
from mxtrain.graph.objective import Request
from mxtrain.graph.shapes import tensor_dtypes, tensor_shapes
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch


class TorchPlan:
    def __init__(
        self, model: Model, request: Request, trainable: Collection[str], frozen: Collection[str], device: torch.device
    ) -> None:
        self.objective = model.objective(request, frozen)
        graph, known = self.objective.graph, model.shapes | dict(request.shapes)
        shapes, dtypes, nodes = tensor_shapes(graph, known), tensor_dtypes(graph, model.dtypes), graph.nodes()
        self.translation = Translation(graph, known)
        readers = {tensor.node for node in nodes for tensor in node.inputs}
        for step in self.translation.steps:
            if isinstance(step.function, host.OnHost):
                step.function.is_head = step.node not in readers
        variables = {node.name: Tensor(node) for node in nodes if node.is_variable}
        self.params = [name for name in variables if name in model.shapes]
        self.trained = [name for name in self.params if request.mode == "train" and name in trainable]
        self.probes = {name: probe for name, probe in self.objective.probes.items() if probe in variables}
        gammas = fixed_gammas(graph) if request.mode == "train" else []
        self.fixed_gammas = [name for name in gammas if name in model.shapes]
        self.random = any(map(is_random, nodes))
        self.calls_mxnet = any(node.op in host.OPERATORS for node in nodes)
        self.inputs = [name for name, _ in request.shapes if name in variables]
        self._device = device
        forms = {name: (shapes[tensor], dtypes[tensor]) for name, tensor in variables.items() if name not in known}
        self._masks = {name: forms.pop(mask_name(name)) for name in request.masked if mask_name(name) in forms}
        self._zeros = forms

    def feed(self, batch: Batch) -> dict[str, torch.Tensor]:
        """The values of all variables that are not parameters."""
        values = {name: upload(batch.arrays[name], self._device) for name in self.inputs}
        for name, (shape, dtype) in self._masks.items():
            real = ~np.ma.getmaskarray(batch.arrays[name])
            values[mask_name(name)] = upload(real.reshape(shape).astype(dtype), self._device)
        for name, (shape, dtype) in self._zeros.items():
            values[name] = torch.zeros(shape, dtype=torch_dtype(dtype.name), device=self._device)
        return values

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.objective.symbol)
