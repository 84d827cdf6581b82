"""A graph and its parameters as an ONNX model."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from mxtrain.errors import InputError, listed
from mxtrain.exporters.onnx import arithmetic, detection, images, layers, numpy_mode, samplers, sequences, tensors
from mxtrain.exporters.onnx.builder import Builder, Layer, NeedsFixedSize, OnnxNode, Translation, Value
from mxtrain.exporters.sizes import Dim, FreeAxis, Sizes, batch_axis, dtypes_of, shapes_of, varies
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.rules import Setting
from mxtrain.graph.shapes import Spec, tensor_dtypes

if TYPE_CHECKING:
    import onnx

OPERATORS: Mapping[str, Translation] = {
    **arithmetic.OPERATORS,
    **tensors.OPERATORS,
    **layers.OPERATORS,
    **images.OPERATORS,
    **samplers.OPERATORS,
    **sequences.OPERATORS,
    **detection.OPERATORS,
    **numpy_mode.OPERATORS,
}
# In float16 these would overflow, or lose their epsilon, so they compute in float32.
_SUMMING = ("sum", "nansum", "mean", "norm", "moments", "LayerNorm", "GroupNorm", "L2Normalization", "BatchNorm")
_IR_VERSIONS = {13: 7, 16: 8}  # The file format that goes with each operator set
_MAX_BYTES = 2**31 - 2**24  # Protocol Buffers hold 2 GiB, the graph included.


@attrs.frozen
class Translated:
    """A serialised ONNX model, and the sizes that it takes."""

    data: bytes = attrs.field(repr=False)
    sizes: Sizes = attrs.field(repr=False)


def require_translations(graph: Graph) -> None:
    missing = [node for node in graph.nodes() if not node.is_variable and node.op not in OPERATORS]
    if missing:
        described = listed((f"{node.op} (layer {node.name!r})" for node in missing), 5)
        raise InputError(
            f"There is no ONNX translation for {described}. Cut the graph before that with outputs=, or use export()."
        )


def translate(
    graph: Graph, specs: Mapping[str, Spec], params: Mapping[str, np.ndarray], free: Sequence[FreeAxis] = ()
) -> Translated:
    """Translate a graph whose variables are the inputs in `specs` and the `params`.

    The model takes any size on the `free` axes, and on the batch axis too if the graph allows.
    """
    stated, batch = dtypes_of({**specs, **params}), batch_axis(specs)

    def sizes_in(graph: Graph) -> Sizes:
        sizes = Sizes(graph, shapes_of(specs), shapes_of(params))
        for axis in free:
            sizes.free(axis)
        return sizes

    def attempt(any_batch: bool) -> Translated:
        sizes = sizes_in(Graph.parse(graph.symbol()))
        if sequences.unroll_special_rnns(sizes, Setting(shapes_of({**specs, **params}), stated)):
            sizes = sizes_in(sizes.graph)
        if any_batch:
            sizes.free_if_possible(batch)
        return Translated(_translate(sizes, tensor_dtypes(sizes.graph, stated), params), sizes)

    if not any(place in axis.places for axis in free for place in batch.places):
        with contextlib.suppress(NeedsFixedSize):
            return attempt(any_batch=True)
    return attempt(any_batch=False)


def _opset(nodes: Iterable[Node]) -> int:
    """13, which most runtimes take, unless a layer needs GridSample or the newer RoiAlign."""
    newer = (node.op in ("BilinearSampler", "SpatialTransformer") or node.option("aligned") for node in nodes)
    return 16 if any(newer) else 13


def _translate(sizes: Sizes, dtypes: Mapping[Tensor, np.dtype], params: Mapping[str, np.ndarray]) -> bytes:
    graph = sizes.graph
    names = _output_names(graph)
    for constant, formulas in list(sizes.open_constants({})):  # It reads the shapes of these inputs.
        constant.inputs = [tensor for formula in formulas for tensor, _ in formula.factors]
    builder = Builder(_opset(graph.nodes()), sizes, dtypes, dict(params))
    used = graph.tensors_by_node()

    values: dict[Tensor, Value] = {}
    for node in graph.nodes():
        layer = Layer(builder, node, [values[tensor] for tensor in node.inputs], used[node][0])
        results = [node.name] if node.is_variable else _results(layer)
        if used[node][-1].output >= len(results):
            layer.refuse(f"its output {used[node][-1].output} in use")
        values.update((tensor, results[tensor.output]) for tensor in used[node])

    variables = {node.name: Tensor(node) for node in graph.nodes() if node.is_variable}
    outputs = dict(zip(names, graph.outputs, strict=True))
    builder.steps.extend(OnnxNode("Identity", [values[tensor]], [name], {}) for name, tensor in outputs.items())
    return _serialize(builder, {name: variables[name] for name in sizes.inputs}, outputs)


def _results(layer: Layer) -> list[Value]:
    node = layer.node
    if node.op in _SUMMING and layer.dtype == layer.out_dtype == np.float16:
        builder = attrs.evolve(layer.builder, dtypes=dict.fromkeys([*node.inputs, layer.result], np.dtype(np.float32)))
        inputs = [layer.input_as(position, np.float32) for position in range(len(node.inputs))]
        return [layer.cast(result, np.float16) for result in _results(Layer(builder, node, inputs, layer.result))]
    made = OPERATORS[node.op](layer)
    return [made] if isinstance(made, str) else made


def _output_names(graph: Graph) -> list[str]:
    """MXNet's names for the outputs. One that is not unique gets its position added."""
    symbol = graph.symbol()
    names = symbol.list_outputs()
    taken = Counter(names + symbol.list_inputs())
    return [f"{name}_{position}" if taken[name] > 1 else name for position, name in enumerate(names)]


def _needed(steps: list[OnnxNode], outputs: Iterable[Value]) -> tuple[list[OnnxNode], set[Value]]:
    """The steps that the outputs depend on, and the values that those read."""
    kept, read = [], set(outputs)
    for step in reversed(steps):
        if read.intersection(step.outputs):
            kept.append(step)
            read.update(step.inputs)
    return kept[::-1], read


def _serialize(builder: Builder, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
    from onnx import helper, numpy_helper

    names: dict[Dim, str] = {}
    for free in builder.sizes.axes:
        names |= {builder.sizes.dims[inputs[key]][axis]: free.name for key, axis in free.places}

    def declare(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        shape = [names.get(dim) if varies(dim) else dim[0] for dim in builder.sizes.dims[tensor]]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(builder.dtypes[tensor]), shape)

    def node(step: OnnxNode) -> onnx.NodeProto:
        made = helper.make_node(step.kind, step.inputs, step.outputs, step.outputs[0])
        for key, value in step.attributes.items():
            plain = helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else np.array(value).tolist()
            made.attribute.append(helper.make_attribute(key, plain))
        return made

    steps, read = _needed(builder.steps, outputs)
    constants = {name: array for name, array in builder.constants.items() if name in read}
    if (size := sum(array.nbytes for array in constants.values())) > _MAX_BYTES:
        raise InputError(f"The parameters take {size:,} bytes, and an ONNX file holds 2 GiB. Use export() instead.")
    taken, given = ([declare(*item) for item in side.items()] for side in (inputs, outputs))
    model = helper.make_model(
        helper.make_graph([node(step) for step in steps], "net", taken, given),
        ir_version=_IR_VERSIONS[builder.opset],
        opset_imports=[helper.make_opsetid("", builder.opset)],
        producer_name="mxtrain",
    )
    _check_types(model, constants)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model.SerializeToString()


def _check_types(model: onnx.ModelProto, constants: Mapping[str, np.ndarray]) -> None:
    """ONNX defines many operators for fewer dtypes than MXNet. The constants stand in as inputs, to spare copies."""
    import onnx

    outline = onnx.ModelProto()
    outline.CopyFrom(model)
    for name, array in constants.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        outline.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    try:
        onnx.shape_inference.infer_shapes(outline, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        reason = str(error).splitlines()[0]
        found = re.search(r"node name: (.*?)/[A-Za-z0-9]+_\d+", reason)
        raise InputError(f"ONNX can't express {f'layer {found[1]!r}' if found else 'this net'}: {reason}") from error
