"""How one node is written, and what is known about the node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mxtrain.exporters.sizes import Sizes
from mxtrain.exporters.torch.helpers import Helpers
from mxtrain.graph import windows
from mxtrain.graph.nodes import Node, Tensor
from mxtrain.graph.shapes import Shape

PLAIN = "$layer($0)"


@attrs.frozen
class Weight:
    """Where a tensor of the state_dict comes from."""

    name: str  # Of the parameter in MXNet
    convert: Callable[[np.ndarray], np.ndarray] | None = attrs.field(default=None, eq=False)  # To PyTorch's layout
    fixed: bool = False  # A gamma that `fix_gamma` defines as 1

    def taken_from(self, array: np.ndarray) -> np.ndarray:
        """From the parameter's values, or from an optimizer's state for it."""
        return array if self.convert is None else self.convert(array)


@attrs.frozen
class Layer:
    """One of PyTorch's modules."""

    kind: str  # Its name in torch.nn
    arguments: Sequence[str] = attrs.field(default=(), eq=tuple)
    weights: Mapping[str, Weight] = attrs.field(factory=dict, hash=False)  # By attribute
    keeps_statistics: bool = False  # A BatchNorm that uses its running statistics in training too

    def made(self, subclass: str = "") -> str:
        text = f"{subclass or 'nn.' + self.kind}({', '.join(self.arguments)})"
        return f"fix_gamma({text})" if any(weight.fixed for weight in self.weights.values()) else text


@attrs.frozen
class Form:
    """A node as an expression of `$0`, `$1` and so on, which may use `$layer` and `$device`."""

    template: str
    inputs: Sequence[Tensor] | None = None  # If they are not the node's own
    layer: Layer | None = None
    targets: str = ""  # How a tuple of results is unpacked, such as "$0, ($1, $2)"
    replaces: Sequence[Node] = ()  # Readers whose work it does too, so that they just pass their input on


@attrs.frozen
class View:
    """A node, with the shapes and dtypes around it."""

    node: Node
    sizes: Sizes
    dtypes: Mapping[Tensor, np.dtype]
    readers: Mapping[Tensor, list[Node | None]]
    helpers: Helpers

    def option(self, key: str) -> Any:
        return self.node.option(key)

    def shape(self, position: int = 0) -> Shape:
        return self.sizes.shape(self.node.inputs[position])

    @property
    def rank(self) -> int:
        return len(self.shape())

    @property
    def dtype(self) -> np.dtype:
        """That of the first input or, without one, of the output."""
        return self.dtypes[self.node.inputs[0] if self.node.inputs else Tensor(self.node)]

    def per_axis(self, key: str) -> tuple[int, ...]:
        """An option of a convolution or of pooling, for each spatial axis."""
        return windows.per_axis(self.node, key, self.rank - 2)

    def is_parameter(self, tensor: Tensor) -> bool:
        return tensor.node.is_variable and tensor.node.name in self.sizes.params
