"""What a translation works with: the ONNX graph so far, and a view of one MXNet layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.errors import InputError
from mxtrain.exporters.sizes import Dim, Sizes, varies
from mxtrain.graph.nodes import Node, Tensor

Value: TypeAlias = str  # The name of a tensor in the ONNX graph
Operand: TypeAlias = Value | float | list[int] | np.ndarray
Translation: TypeAlias = Callable[["Layer"], Value | list[Value]]

END = 2**63 - 1  # As the end of a Slice: the end of the axis


class NeedsFixedSize(InputError):
    """A layer can be translated only for one size of an axis."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"In ONNX, layer {node.name!r} ({node.op}) needs a size to be fixed that dynamic= sets free.")


@attrs.frozen
class OnnxNode:
    kind: str
    inputs: list[Value]
    outputs: list[Value]
    attributes: dict[str, object]


@attrs.define
class Builder:
    """An ONNX graph under construction, with the shape and dtype of each tensor of the MXNet graph."""

    opset: int
    sizes: Sizes
    dtypes: Mapping[Tensor, np.dtype]
    constants: dict[Value, np.ndarray]
    steps: list[OnnxNode] = attrs.field(factory=list)


@attrs.define
class Layer:
    """One MXNet node. `inputs` are its inputs in the ONNX graph, and `op` adds to that graph."""

    builder: Builder
    node: Node
    inputs: list[Value]
    result: Tensor  # The first of its outputs that is used

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the first input or, without one, of the output."""
        return self.builder.dtypes[self.node.inputs[0] if self.node.inputs else self.result]

    @property
    def out_dtype(self) -> np.dtype:
        return self.builder.dtypes[self.result]

    @property
    def rank(self) -> int:
        return len(self.dims())

    def dims(self, position: int = 0) -> list[Dim]:
        """The shape of an input."""
        return self.builder.sizes.dims[self.node.inputs[position]]

    @property
    def out_dims(self) -> list[Dim]:
        return self.builder.sizes.dims[self.result]

    def refuse(self, what: str) -> NoReturn:
        raise InputError(f"There is no ONNX translation for {self.node.op} (layer {self.node.name!r}) with {what}.")

    # Options

    def option(self, key: str) -> Any:
        return self.node.option(key)

    def number(self, key: str) -> float:
        """An option for an attribute that ONNX wants as a float, even if it is whole."""
        return float(self.node.option(key))

    def entries(self, key: str) -> list[Any]:
        return list(self.node.entries(key))

    def axis(self, key: str = "axis") -> int:
        """An axis of the first input, counted from the front."""
        return self.node.option(key) % self.rank

    # Adding nodes

    def op(self, kind: str, *operands: Operand, **attributes: object) -> Value:
        """Add a node. A number becomes a constant of `dtype`, a list one of int64, and "" skips an optional input."""
        return self.ops(kind, 1, *operands, **attributes)[0]

    def ops(self, kind: str, count: int, *operands: Operand, **attributes: object) -> list[Value]:
        """Add a node that has `count` outputs."""
        inputs = [self.value(operand) for operand in operands]
        name = f"{self.node.name}/{kind}_{len(self.builder.steps)}"
        outputs = [name if count == 1 else f"{name}:{index}" for index in range(count)]
        self.builder.steps.append(OnnxNode(kind, inputs, outputs, attributes))
        return outputs

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand).astype(np.int64 if isinstance(operand, list) else self.dtype)
        name = f"{self.node.name}/constant_{len(self.builder.constants)}"
        self.builder.constants[name] = operand
        return name

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return self.op("Cast", value, to=np.dtype(dtype))

    def input_as(self, position: int, dtype: DTypeLike) -> Value:
        same = self.builder.dtypes[self.node.inputs[position]] == dtype
        return self.inputs[position] if same else self.cast(self.inputs[position], dtype)

    def slice(self, value: Value, axis: int, start: int, stop: int = END) -> Value:
        return self.op("Slice", value, [start], [stop], [axis])

    def move_axis(self, value: Value, source: int, target: int, rank: int) -> Value:
        order = [axis for axis in range(rank) if axis != source % rank]
        order.insert(target % rank, source % rank)
        return value if order == sorted(order) else self.op("Transpose", value, perm=order)

    # Sizes that may follow the free axes. As values, they are vectors of int64.

    def fixed(self, dims: Iterable[Dim]) -> list[int]:
        """Lengths that the translation has to know in advance."""
        dims = list(dims)
        if any(map(varies, dims)):
            raise NeedsFixedSize(self.node)
        return [dim[0] for dim in dims]

    def length(self, axis: int, position: int = 0) -> Value:
        """That of an input's axis."""
        dim = self.dims(position)[axis]
        return (
            self.op("Gather", self.op("Shape", self.inputs[position]), [axis]) if varies(dim) else self.value([dim[0]])
        )

    def _size(self, dim: Dim) -> Value:
        if not varies(dim):
            return self.value([dim[0]])
        formula = self.builder.sizes.formula(dim, self.node.inputs)
        if formula is None:
            raise NeedsFixedSize(self.node)
        lengths = [self.length(axis, self.node.inputs.index(tensor)) for tensor, axis in formula.factors]
        size = functools.reduce(functools.partial(self.op, "Mul"), lengths)
        if formula.scale == 1:
            return size
        return self.op("Div", self.op("Mul", size, [formula.scale.numerator]), [formula.scale.denominator])

    def sizes(self, dims: Sequence[Dim]) -> Value:
        """Lengths that are products of the inputs' lengths and constants."""
        if not any(map(varies, dims)):
            return self.value(self.fixed(dims))
        return self.op("Concat", *map(self._size, dims), axis=0)

    def positions(self, length: Operand, dtype: DTypeLike = np.int64) -> Value:
        """0, 1, 2, ... up to a length."""
        steps = self.op("Range", np.array(0), self.op("Squeeze", length), np.array(1))
        return steps if dtype == np.int64 else self.cast(steps, dtype)

    def reshaped(self, value: Value, dims: Sequence[Dim] | None = None) -> Value:
        """The value in a shape, by default the one that MXNet infers for the layer's output."""
        dims = list(self.out_dims if dims is None else dims)
        varying = [axis for axis, dim in enumerate(dims) if varies(dim)]
        if len(varying) == 1:
            dims[varying[0]] = (-1,)
        return self.op("Reshape", value, self.sizes(dims))

    def expanded(self, operand: Operand) -> Value:
        """The operand, broadcast to the shape of the layer's output."""
        return self.op("Expand", operand, self.sizes(self.out_dims))
