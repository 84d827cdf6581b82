"""What Observers are shown of a pass on PyTorch: the same tensors, under the same names, as on MXNet."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

import torch

from mxtrain.backends.torch.arrays import as_ndarray, sparse_array
from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.graph.anatomy import Anatomy, Origin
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
    names = [] if node.subgraphs else private.argument_names(node.op, node.options)
    return ["input0"] if names == ["data"] and node.op not in _TAKE_DATA else names


class Recorder:
    """A Watcher that shows an Observer the tensors of passes, under their names in the graph `shown`."""

    def __init__(
        self, observer: Observer, shown: Anatomy, card: int | None, lane: Hashable = 0, lanes: int = 1
    ) -> None:
        self.observer: Observer | None = observer  # With None, a backward pass that is still to come shows nothing.
        self._shown, self._card, self._lane = shown, card, (lane, lanes)

    def _show(self, origin: Origin, tensor: torch.Tensor | None) -> None:
        if tensor is not None and self.observer and self.observer.wants(origin.name):
            sparse = sparse_array(tensor)
            array = as_ndarray(widened(tensor), self._card) if sparse is None else sparse
            self.observer.add(origin, array, *self._lane)

    def show_inputs(self, inputs: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in inputs.items():
            if name in self._shown.origins:
                self._show(self._shown.origins[name], tensor)

    def before(self, node: Node, inputs: Sequence[torch.Tensor]) -> None:
        shown = self._shown
        own = shown.by_name.get(node.name)
        if own is None or own.op != node.op or not (self.observer and self.observer.operator_inputs):
            return
        for source, argument, tensor in zip(own.inputs, input_names(own), inputs, strict=False):
            name, origin = f"{node.name}_{argument}", shown.origins[shown.name(source)]
            if name not in shown.origins:
                self._show(Origin(name, origin.kind, origin.layer, source=origin.name), tensor)

    def after(self, node: Node, outputs: Sequence[torch.Tensor]) -> None:
        shown = self._shown
        for index, tensor in enumerate(outputs) if node.name in shown.by_name else ():
            name = shown.name(Tensor(node, index))
            if name in shown.origins and shown.origins[name].kind == "activation":
                self._show(shown.origins[name], tensor)
                if tensor.requires_grad and name in shown.gradients:
                    tensor.register_hook(functools.partial(self._show, shown.gradients[name]))
