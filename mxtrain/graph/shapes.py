"""Shape and dtype inference that says which layer and tensor are at fault."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import attrs
import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.arrays import Shape
from mxtrain.errors import InputError, ShapeError, is_whole, listed, mxnet_reason, unknown_name
from mxtrain.graph.nodes import Graph, Node, Tensor, variable

MOST_VALUES = 2**31 - 2  # In one array. MXNet counts them in 32 bits.


def check_size(name: str, shape: Shape) -> None:
    """Refuse an array that MXNet can't hold, before any memory is taken for it."""
    if (count := math.prod(max(size, 1) for size in shape)) > MOST_VALUES:
        raise ShapeError(
            f"{name} would have the shape {shape}, which is {count:,} values. An array can hold up to {MOST_VALUES:,}."
        )


def check_sizes(shapes: Mapping[Tensor, Shape]) -> None:
    for tensor, shape in shapes.items():
        check_size(_describe(tensor), shape)


class _Keyword(str):
    """A name that equals no other, so that Python doesn't take it for a parameter such as `self`."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def as_keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    """For the methods of a Symbol that take variables' names as keywords."""
    return {_Keyword(name): value for name, value in values.items()}


def declared_shape(node: Node) -> Shape:
    """The shape that a variable declares, if any. 0 or -1 stands for a size that is not known."""
    shape = tuple(-1 if size is None else size for size in node.entries("__shape__"))
    if not all(is_whole(size) and size >= -1 for size in shape):
        raise ShapeError(f"{node.name!r} declares the shape {node.options['__shape__']!r}, which is no tuple of sizes.")
    check_size(node.name, shape)
    return shape


def as_shape(name: str, value: Iterable[SupportsIndex]) -> Shape:
    """Check a shape that a user wrote."""
    try:
        shape = tuple(operator.index(size) for size in value)
    except TypeError:
        shape = ()
    if not shape or min(shape) < 1:
        raise ShapeError(f"The shape of {name} must be a tuple of positive integers, such as (32, 10); got {value!r}.")
    return shape


def _spec_shape(value: Iterable[SupportsIndex]) -> Shape:
    return () if isinstance(value, tuple) and not value else as_shape("a Spec", value)  # () is not known yet.


@attrs.frozen
class Spec:
    """An input's example shape, its dtype (by default the graph's, or float32) and its batch axis, if it has one."""

    shape: Shape = attrs.field(converter=_spec_shape)
    dtype: Any = attrs.field(default=None, converter=attrs.converters.optional(np.dtype))
    batch_axis: int | None = attrs.field(default=0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.shape and not 0 <= (self.batch_axis or 0) < len(self.shape):
            raise ShapeError(f"batch_axis {self.batch_axis} is not an axis of the shape {self.shape}.")


# What describes a net's inputs: shapes or Specs by name, nested for a block's list argument, or `provide_data`
Inputs: TypeAlias = Mapping[str, Spec | Sequence[object]] | Sequence[mx.io.DataDesc]


def as_specs(described: object) -> dict[str, Spec]:
    """Read a mapping of names to shapes or Specs, or a DataIter's `provide_data`."""
    if isinstance(described, list) and all(isinstance(item, tuple) and len(item) == 2 for item in described):
        axis = mx.io.DataDesc.get_batch_axis
        return {item[0]: Spec(item[1], batch_axis=max(axis(getattr(item, "layout", None)), 0)) for item in described}
    if not isinstance(described, Mapping):
        raise InputError(f"Expected a mapping of names to shapes, such as {{'data': (32, 10)}}; got {described!r}.")
    return {
        name: value if isinstance(value, Spec) else Spec(as_shape(name, value)) for name, value in described.items()
    }


def batch_size(specs: Mapping[str, Spec]) -> int:
    """The number of rows in the example shapes."""
    return next((spec.shape[spec.batch_axis] for spec in specs.values() if spec.batch_axis is not None), 0)


def row_axes(specs: Mapping[str, Spec], rows: int) -> dict[str, int]:
    """The batch axis of each input that has one entry for each of the example's `rows`. A table of anchors has not."""
    axes = {name: spec.batch_axis for name, spec in specs.items() if spec.batch_axis is not None}
    return {name: axis for name, axis in axes.items() if specs[name].shape[axis : axis + 1] == (rows,)}


def shapes_at(specs: Mapping[str, Spec], rows: int) -> dict[str, Shape]:
    """The inputs' shapes at another batch size."""
    axes = row_axes(specs, batch_size(specs))
    return {
        name: tuple(rows if axis == axes.get(name) else size for axis, size in enumerate(spec.shape))
        for name, spec in specs.items()
    }


def changed_axes(one: Shape, other: Shape | None) -> list[int]:
    """The axes whose sizes differ, if the shapes are of one rank."""
    if other is None or len(one) != len(other):
        return []
    return [axis for axis, (size, new) in enumerate(zip(one, other, strict=True)) if size != new]


def check_names(names: Iterable[str], symbol: mx.sym.Symbol) -> None:
    if not isinstance(symbol, mx.sym.Symbol):
        raise InputError(f"Expected an mx.sym.Symbol, got {type(symbol).__name__}.")
    known = list(dict.fromkeys(symbol.list_inputs()))
    for name in names:
        if name not in known:
            raise unknown_name("input", name, known)


def _partial(tensors: list[Tensor], given: Mapping[str, Shape]) -> dict[Tensor, Shape]:
    symbol = Graph(tensors).symbol()
    names = set(symbol.list_inputs())
    known = {name: shape for name, shape in given.items() if name in names}
    for name, shape in known.items():
        check_size(name, shape)
    shapes = symbol.infer_shape_partial(**as_keywords(known))[1]
    return {
        tensor: tuple(map(int, shape))
        for tensor, shape in zip(tensors, shapes, strict=True)
        if shape and min(shape) > 0
    }


def has_open_shape(node: Node) -> bool:
    """Whether the node makes a tensor from nothing, and leaves sizes for MXNet to infer, as RNN states do."""
    if node.is_variable or node.inputs or node.op in ("_eye", "_linspace"):
        return False
    if node.op == "_arange":
        return node.option("infer_range") and node.option("stop") is None and "shape" not in node.options
    if node.op.startswith("_np") or mx.util.is_np_shape():
        return -1 in node.entries("shape")
    return min(node.entries("shape"), default=0) < 1


def _check_window(node: Node) -> None:
    """MXNet divides by the groups and the stride while it infers shapes, and the process dies."""
    for key, least in {"num_group": 1, "stride": 1, "kernel": 1, "pad": 0}.items():
        if any(is_whole(size) and size < least for size in node.entries(key)):
            raise ShapeError(f"Layer {node.name!r} has {key}={node.options[key]}, which must be {least} or more.")


def tensor_shapes(graph: Graph, given: Mapping[str, Shape]) -> dict[Tensor, Shape]:
    """The shape of each tensor that can be inferred from the `given` variables."""
    for node in graph.nodes():
        if node.is_variable and "__shape__" in node.options:
            declared_shape(node)
        elif node.op in ("Convolution", "Deconvolution", "Pooling") and not node.option("global_pool"):
            _check_window(node)
    try:
        shapes = _partial(graph.tensors(), given)
    except mx.MXNetError as error:
        node, inputs, reason = _first_refusal(graph, given, mxnet_reason(error))
        if inputs[0] and (node.op != "reshape_like" or inputs[1]):
            raise _conflict(node, inputs, reason) from None
        # The node failed only on an unknown input shape. Infer the tensors that don't depend on it.
        lost = {node}
        for later in graph.nodes():
            if any(tensor.node in lost for tensor in later.inputs):
                lost.add(later)
        return tensor_shapes(Graph([tensor for tensor in graph.tensors() if tensor.node not in lost]), given)
    _check_reshapes(shapes)
    check_sizes({tensor: shape for tensor, shape in shapes.items() if tensor.node.is_variable})
    return shapes


def _check_reshapes(shapes: Mapping[Tensor, Shape | None]) -> None:
    """MXNet lets a Reshape change the number of values, and then reads too few or too many."""
    for tensor, shape in shapes.items():
        source = shapes.get(tensor.node.inputs[0]) if tensor.node.op == "Reshape" else None
        if source and shape and math.prod(source) != math.prod(shape):
            raise ShapeError(
                f"Layer {tensor.node.name!r} (Reshape) can't turn {_describe(tensor.node.inputs[0])} {source} into "
                f"{shape}. Check the inputs' shapes, and write 0 or -1 for a size that varies."
            )


def node_shapes(node: Node, shapes: Sequence[Shape | None], outputs: Iterable[int]) -> list[Shape | None]:
    """Infer one node by itself. The result holds its inputs' shapes, then its outputs'."""
    inputs = [variable(f"input{index}") for index in range(len(shapes))]
    copy = attrs.evolve(node, inputs=inputs)
    tensors = inputs + [Tensor(copy, index) for index in outputs]
    found = _partial(tensors, {t.node.name: shape for t, shape in zip(inputs, shapes, strict=True) if shape})
    return [found.get(tensor) for tensor in tensors]


def _describe(tensor: Tensor) -> str:
    return tensor.node.name if tensor.node.is_variable else f"{tensor.node.name}_output"


def _first_refusal(graph: Graph, given: Mapping[str, Shape], reason: str) -> tuple[Node, list[Shape | None], str]:
    """Infer node by node. Returns the first that refuses its inputs, their shapes, and MXNet's reason."""
    used = graph.tensors_by_node()
    known: dict[Tensor, Shape | None] = {}
    for node in graph.nodes():
        if node.is_variable:
            declared = declared_shape(node)
            known[Tensor(node)] = given.get(node.name) or (declared if declared and min(declared) > 0 else None)
            continue
        outputs = used[node]
        shapes = [known.get(tensor) for tensor in node.inputs]
        try:
            known.update(
                zip(node.inputs + outputs, node_shapes(node, shapes, [t.output for t in outputs]), strict=True)
            )
        except mx.MXNetError as error:
            _check_reshapes(known)
            if shapes:
                return node, shapes, mxnet_reason(error)
    raise ShapeError(f"The shapes don't fit the net: {reason}")


def _conflict(node: Node, shapes: list[Shape | None], reason: str) -> ShapeError:
    def inputs(without: int = -1) -> str:
        pairs = enumerate(zip(node.inputs, shapes, strict=True))
        return listed(f"{_describe(tensor)} {shape}" for index, (tensor, shape) in pairs if shape and index != without)

    layer = f"Layer {node.name!r} ({node.op})"
    for kept in (shapes, shapes[:1] + [None] * (len(shapes) - 1)):
        for index in range(1, len(shapes)):
            try:
                wanted = node_shapes(node, kept[:index] + [None] + kept[index + 1 :], [0])[index]
            except mx.MXNetError:
                continue
            if wanted and shapes[index] and wanted != shapes[index]:
                return ShapeError(
                    f"{layer} needs {_describe(node.inputs[index])} to have shape {wanted}, but it has "
                    f"{shapes[index]}. Its other inputs are: {inputs(without=index)}. Check the inputs' shapes."
                )
    return ShapeError(f"{layer} can't take its inputs, {inputs()}: {reason}")


def variable_shapes(graph: Graph, given: Mapping[str, Shape], optional: Iterable[str] = ()) -> dict[str, Shape]:
    """The shape of every variable, except for `optional` ones that can't be inferred."""
    shapes = tensor_shapes(graph, given)
    check_sizes(shapes)
    found = {node.name: shapes.get(Tensor(node)) for node in graph.nodes() if node.is_variable}
    unknown = [name for name, shape in found.items() if shape is None and name not in optional]
    if unknown:
        raise ShapeError(
            f"These shapes are still unknown: {listed(unknown)}. Shapes were given for: {listed(given)}. "
            "Give the shape of every input, or set a parameter's with mx.sym.var(name, shape=...)."
        )
    return {name: shape for name, shape in found.items() if shape}


def tensor_dtypes(graph: Graph, given: Mapping[str, DTypeLike | None]) -> dict[Tensor, np.dtype]:
    """The dtype of each tensor. `given` has None for inputs that the graph may decide; the default is float32."""
    tensors = graph.tensors()
    symbol = Graph(tensors).symbol()
    variables = {tensor.node.name: tensor.node for tensor in tensors if tensor.node.is_variable}
    stated = {name: dtype for name, dtype in given.items() if name in variables and dtype is not None}
    free = [
        name
        for name in given
        if name in variables and name not in stated and "__dtype__" not in variables[name].options
    ]
    failures = []
    # Some operators refuse an input whose dtype is still open, so each float type gets a try.
    for guess in (None, np.float32, np.float64, np.float16):
        known = stated | (dict.fromkeys(free, guess) if guess else {})
        try:
            while True:
                dtypes = dict(zip(tensors, symbol.infer_type_partial(**as_keywords(known))[1], strict=True))
                undecided = [t.node.name for t, dtype in dtypes.items() if dtype is None and t.node.is_variable]
                if not undecided:
                    return {tensor: np.dtype(dtype or np.float32) for tensor, dtype in dtypes.items()}
                known[undecided[0]] = np.float32
        except mx.MXNetError as error:
            failures.append(str(error).splitlines()[-1])
    raise InputError(
        f"The dtypes ({listed(f'{name} {np.dtype(dtype)}' for name, dtype in stated.items())}) don't fit the net: "
        f"{failures[1]}. State each input's with Spec(shape, dtype), or cast it in the graph."
    )


def infer_shapes(symbol: mx.sym.Symbol, shapes: Inputs) -> dict[str, Shape]:
    """The shapes of a Symbol's arguments, auxiliary states and outputs, given those of its inputs."""
    given = {name: spec.shape for name, spec in as_specs(shapes).items()}
    check_names(given, symbol)
    graph = Graph.parse(symbol)
    found = variable_shapes(graph, given)
    inner = tensor_shapes(graph, found)
    outputs = dict(zip(symbol.list_outputs(), graph.outputs, strict=True))
    unknown = [name for name, tensor in outputs.items() if tensor not in inner]
    if unknown:
        raise ShapeError(f"The shape of {listed(unknown)} is still unknown: it depends on the data's values.")
    return found | {name: inner[tensor] for name, tensor in outputs.items()}


def named_shapes(symbol: mx.sym.Symbol, given: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shapes of a Symbol's tensors under MXNet's names, or none if it refuses the `given` ones."""
    internals = symbol.get_internals()
    known = {name: given[name] for name in symbol.list_arguments() if name in given}
    try:
        shapes = internals.infer_shape_partial(**as_keywords(known))[1] or ()
    except mx.MXNetError:
        return {}
    return {name: shape for name, shape in zip(internals.list_outputs(), shapes) if shape and min(shape) > 0}


def check_dtypes(dtypes: Mapping[Tensor, np.dtype], context: mx.Context) -> None:
    """Refuse what would bind and then fail at the first forward pass."""
    for tensor, dtype in dtypes.items():
        if context.device_type != "gpu" and dtype == np.float16 and tensor.node.op in ("FullyConnected", "Convolution"):
            raise InputError(
                f"Layer {tensor.node.name!r} computes in float16, which MXNet can't do on a CPU. Use a GPU that MXNet "
                'has kernels for, or cast the layer to float32. precision="bfloat16" then saves time on PyTorch.'
            )
