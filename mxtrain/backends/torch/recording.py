"""What Observers are shown of a pass on PyTorch: the same tensors, under the same names, as on MXNet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from mxtrain.backends.torch.plan import TorchPlan
from mxtrain.backends.torch.transfers import as_ndarray
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.nodes import Node, Tensor
from mxtrain.model.protocol import Observer
from mxtrain.runtime import private

# MXNet's monitor calls an only input "input0", except in these operators. No call of MXNet's tells them apart.
_TAKE_DATA = frozenset(
    {
        *("Pooling", "Pooling_v1", "Dropout", "LeakyReLU", "LRN", "L2Normalization", "softmax", "log_softmax"),
        *("MakeLoss", "Custom", "SequenceMask", "SequenceLast", "SequenceReverse", "GridGenerator", "Pad", "Crop"),
        *("SliceChannel", "_split_v2", "SwapAxis", "squeeze", "reverse", "tile", "repeat", "diag", "moments"),
        *("depth_to_space", "space_to_depth", "im2col", "_image_to_tensor", "_image_normalize", "_contrib_quadratic"),
        *("_contrib_BilinearResize2D", "_contrib_MultiBoxPrior", "_contrib_index_array"),
    }
)


def input_names(node: Node) -> list[str]:
    names = private.argument_names(node.op, node.options)
    return ["input0"] if names == ["data"] and node.op not in _TAKE_DATA else names


class Recording:
    """The tensors of one pass that Observers want, under their names in the user's graph."""

    def __init__(self, plan: TorchPlan, observers: Sequence[Observer], variables: Mapping[str, torch.Tensor]) -> None:
        self._anatomy, self._observers = plan.anatomy, observers
        self._operator_inputs = any(observer.operator_inputs for observer in observers)
        # By name, what operators may take as inputs. The pass is about to change the running statistics.
        self._readable = {name: tensor.detach().clone() for name, tensor in variables.items() if self._operator_inputs}
        self._forward: list[tuple[Origin, torch.Tensor]] = []
        self._differentiated: list[tuple[Origin, torch.Tensor]] = []
        for name in plan.inputs:
            if name in self._anatomy.origins:
                self._keep(self._anatomy.origins[name], variables[name])

    def watch(self, node: Node, outputs: Sequence[torch.Tensor]) -> None:
        shown = self._anatomy
        if node.name not in shown.by_name:
            return
        if self._operator_inputs:
            self._keep_inputs(shown.by_name[node.name])
        for index, tensor in enumerate(outputs):
            name = shown.name(Tensor(node, index))
            if name not in shown.origins or shown.origins[name].kind != "activation":
                continue
            self._keep(shown.origins[name], tensor)
            if self._operator_inputs:
                self._readable[name] = tensor
            if tensor.requires_grad and name in shown.gradients and self._wanted(shown.gradients[name]):
                self._differentiated.insert(0, (shown.gradients[name], tensor))

    @property
    def sources(self) -> list[torch.Tensor]:
        """The tensors whose gradients are wanted."""
        return [tensor for _, tensor in self._differentiated]

    def show(self, gradients: Sequence[torch.Tensor]) -> None:
        """Give the Observers the forward pass, and then the gradients of `sources`."""
        backward = [(origin, gradient) for (origin, _), gradient in zip(self._differentiated, gradients, strict=True)]
        for origin, tensor in self._forward + backward:
            array = as_ndarray(tensor)
            is_operator_input = bool(origin.source) and origin.kind != "gradient"
            for observer in self._observers:
                if observer.operator_inputs or not is_operator_input:
                    observer.add(origin, array)

    def _wanted(self, origin: Origin) -> bool:
        return any(observer.wants(origin.name) for observer in self._observers)

    def _keep(self, origin: Origin, tensor: torch.Tensor) -> None:
        if self._wanted(origin):
            self._forward.append((origin, tensor))

    def _keep_inputs(self, node: Node) -> None:
        shown = self._anatomy
        for tensor, argument in zip(node.inputs, input_names(node), strict=False):
            name, source = f"{node.name}_{argument}", shown.origins[shown.name(tensor)]
            if name not in shown.origins and source.name in self._readable:
                self._keep(Origin(name, source.kind, source.layer, source=source.name), self._readable[source.name])
