"""The nodes that are layers of torch.nn, with their weights in PyTorch's layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import attrs
import mxnet as mx
import numpy as np
import torch

from mxtrain.exporters.deploy import ABSORBS_NAN
from mxtrain.exporters.torch.forms import PLAIN, Form, Layer, View, Weight
from mxtrain.exporters.torch.helpers import fix_gamma, run_packed
from mxtrain.exporters.torch.text import option, slot
from mxtrain.graph import rnn, traits, windows
from mxtrain.graph.heads import origin
from mxtrain.graph.kinds import has_fixed_gamma
from mxtrain.graph.nodes import Node, Tensor

ABSORBING_RELU = 'F.relu({}).nan_to_num(0.0, float("inf"))'
_CELLS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}
_ACTIVATIONS = {"relu": "ReLU", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus", "softsign": "Softsign"}
_ACTIVATIONS |= {"selu": "SELU", "gelu": "GELU"}


def _dtype(dtype: object) -> str:
    return option("dtype", getattr(torch, np.dtype(dtype).name), torch.float32)  # type: ignore[call-overload]


def _compact(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _weighted(
    view: View,
    kind: str,
    arguments: list[str],
    attributes: tuple[str, ...] = ("weight", "bias"),
    template: str = PLAIN,
    **conversions: Callable[[np.ndarray], np.ndarray] | None,
) -> Form | None:
    """A layer whose `attributes` are the node's inputs after the first. There is none if those are computed."""
    data, *others = view.node.inputs
    if not all(map(view.is_parameter, others)):
        return None
    weights = {key: Weight(tensor.node.name, conversions.get(key)) for key, tensor in zip(attributes, others)}
    return Form(template, [data], Layer(kind, [*arguments, _dtype(view.dtypes[others[0]])], weights))


def _bias(view: View) -> str:
    return option("bias", len(view.node.inputs) > 2, True)


def _with_channels_at(axis: int) -> str:
    return PLAIN if axis == 1 else f"$layer($0.movedim({axis}, 1)).movedim(1, {axis})"


def _linear(view: View) -> Form | None:
    flat = view.rank == 2 or not view.option("flatten")
    template = PLAIN if flat else "$layer($0.flatten(1))" if view.rank > 2 else "$layer($0.unsqueeze(1))"
    arguments = [slot("in_features", view.shape(1)[1]), slot("out_features", view.shape(1)[0]), _bias(view)]
    is_column = len(view.node.inputs) > 2 and len(view.shape(2)) > 1
    return _weighted(view, "Linear", arguments, template=template, bias=np.ravel if is_column else None)


def _convolution(view: View) -> Form | None:
    """`Convolution` and `Deconvolution`."""
    axis, transposed = windows.channel_axis(view.node), view.node.op == "Deconvolution"
    stride, extra = view.per_axis("stride"), view.per_axis("adj")
    if windows.has_target_shape(view.node) or any(size >= step for size, step in zip(extra, stride)):
        return None
    arguments = [
        slot("in_channels", view.shape()[axis]),
        slot("out_channels", view.option("num_filter")),
        option("kernel_size", _compact(view.per_axis("kernel"))),
        option("stride", _compact(stride), 1),
        option("padding", _compact(view.per_axis("pad")), 0),
        *[option("output_padding", _compact(extra), 0)] * transposed,
        option("dilation", _compact(view.per_axis("dilate")), 1),
        option("groups", view.option("num_group"), 1),
        _bias(view),
    ]
    kind = f"Conv{'Transpose' * transposed}{view.rank - 2}d"
    moved = None if axis == 1 else partial(np.moveaxis, source=-1, destination=1)
    return _weighted(view, kind, arguments, template=_with_channels_at(axis), weight=moved)


def _learnt_upsampling(view: View) -> Form | None:
    if view.option("sample_type") != "bilinear":
        return None
    channels, scale = view.shape()[1], view.option("scale")
    arguments = [slot("in_channels", channels), slot("out_channels", channels), option("kernel_size", view.shape(1)[2])]
    arguments += [option("stride", scale), option("padding", scale // 2), option("groups", channels), _bias(view)]
    return _weighted(view, "ConvTranspose2d", arguments)


def _batch_norm(view: View) -> Form | None:
    # PyTorch's momentum weighs the batch. The written net knows the layers that keep their statistics by one of 0.
    kept, momentum = view.option("use_global_stats"), round(1 - view.option("momentum"), 9)
    if view.option("output_mean_var") or not 2 <= view.rank <= 5 or not (kept or momentum):
        return None
    axis = view.option("axis")
    template = _with_channels_at(1 if axis % view.rank == 1 else axis)
    if view.node.op == "_contrib_BatchNormWithReLU":
        template = (ABSORBING_RELU if view.option(ABSORBS_NAN) else "F.relu({})").format(template)
    arguments = [slot("channels", view.shape(1)[0]), option("eps", _rounded(view.option("eps")), 1e-5)]
    arguments.append(option("momentum", 0.0 if kept else _rounded(momentum), 0.1))
    attributes = "weight", "bias", "running_mean", "running_var"
    form = _weighted(view, f"BatchNorm{max(view.rank - 2, 1)}d", arguments, attributes, template)
    if form is None or form.layer is None:
        return None
    weights = dict(form.layer.weights)
    if has_fixed_gamma(view.node):
        weights["weight"] = Weight(weights["weight"].name, np.ones_like, fixed=True)
        view.helpers.copy_of(fix_gamma)
    return attrs.evolve(form, layer=attrs.evolve(form.layer, weights=weights, keeps_statistics=kept))


def _rounded(number: float) -> float:
    """Old graphs hold 2e-05 as 1.99999995e-05."""
    return float(f"{number:.6g}")


def _layer_norm(view: View) -> Form | None:
    axis = view.option("axis")
    template = PLAIN if axis % view.rank == view.rank - 1 else f"$layer($0.movedim({axis}, -1)).movedim(-1, {axis})"
    arguments = [slot("features", view.shape(1)[0]), option("eps", view.option("eps"), 1e-5)]
    return _weighted(view, "LayerNorm", arguments, template=template)


def _group_norm(view: View) -> Form | None:
    """MXNet has a gamma and a beta for each group, and PyTorch for each channel."""
    groups, channels = view.option("num_groups"), view.shape()[1]
    spread = partial(np.repeat, repeats=channels // groups)
    arguments = [slot("groups", groups), slot("channels", channels), option("eps", view.option("eps"), 1e-5)]
    return _weighted(view, "GroupNorm", arguments, weight=spread, bias=spread)


def _instance_norm(view: View) -> Form | None:
    if not 3 <= view.rank <= 5 or math.prod(view.shape()[2:]) == 1:
        return None
    arguments = [slot("channels", view.shape()[1]), option("eps", view.option("eps"), 1e-5), "affine=True"]
    return _weighted(view, f"InstanceNorm{view.rank - 2}d", arguments)


def _embedding(view: View) -> Form | None:
    """A Session refuses an input's ids if they are out of range, as PyTorch does. MXNet clips computed ones."""
    (count, width), ids = view.shape(1), "$0" if view.dtype in (np.int32, np.int64) else "$0.long()"
    if not origin(view.node.inputs[0]).is_variable:
        ids += f".clamp(0, {slot('last_id', count - 1)})"
    arguments = [slot("num_embeddings", count), slot("features", width)]
    return _weighted(view, "Embedding", arguments, template=f"$layer({ids})")


def _prelu(view: View) -> Form | None:
    if view.option("act_type") != "prelu" or len(view.shape(1)) > 1 or view.rank < 2:
        return None
    return _weighted(view, "PReLU", [slot("channels", view.shape(1)[0])])


def _pooling(view: View) -> Form | None:
    kind, axis = view.option("pool_type").capitalize(), windows.channel_axis(view.node)
    name, template, data = f"{kind}Pool{view.rank - 2}d", _with_channels_at(axis), view.node.inputs
    convention = view.option("pooling_convention")
    if kind not in ("Max", "Avg") or convention == "same":
        return None
    if view.option("global_pool"):
        return Form(template, data, Layer(f"Adaptive{name}", ["1"]))
    kernel, stride, pad = view.per_axis("kernel"), view.per_axis("stride"), view.per_axis("pad")
    arguments, full = (
        [option("kernel_size", _compact(kernel)), option("stride", _compact(stride))],
        convention == "full",
    )
    # PyTorch limits padding to half a window, and drops a last window that starts in it.
    if all(2 * edge <= size and (not full or step + edge <= size) for size, step, edge in zip(kernel, stride, pad)):
        arguments += [option("padding", _compact(pad), 0), option("ceil_mode", full, False)]
        if kind == "Avg":
            arguments.append(option("count_include_pad", view.option("count_include_pad"), True))
        return None if name == "AvgPool3d" and any(pad) else Form(template, data, Layer(name, arguments))
    if kind == "Avg" or axis != 1:
        return None
    widths = [width for edge, step in zip(pad[::-1], stride[::-1]) for width in (edge, edge + full * (step - 1))]
    return Form(f"$layer(F.pad($0, {tuple(widths)}, value=torch.finfo($0.dtype).min))", data, Layer(name, arguments))


def _adaptive_pooling(view: View) -> Form:
    size = _compact(view.node.entries("output_size") or (1,))
    return Form(PLAIN, layer=Layer("AdaptiveAvgPool2d", [slot("output_size", size)]))


def _dropout(view: View) -> Form | None:
    shared = sorted(axis % view.rank for axis in view.node.entries("axes"))
    if view.option("mode") == "always" or (shared and shared != list(range(2, view.rank))) or len(shared) > 3:
        return None
    kind = f"Dropout{len(shared)}d" if shared else "Dropout"
    return Form(PLAIN, layer=Layer(kind, [slot("dropout", view.option("p"))]))


def _local_response_norm(view: View) -> Form | None:
    arguments = [slot("size", view.option("nsize")), option("alpha", view.option("alpha"), 1e-4)]
    arguments += [option("beta", view.option("beta"), 0.75), option("k", float(view.option("knorm")), 1.0)]
    return None if view.dtype == np.float16 else Form(PLAIN, layer=Layer("LocalResponseNorm", arguments))


def _cut(piece: rnn.Piece, vector: np.ndarray) -> np.ndarray:
    return vector[piece.start : piece.stop].reshape(piece.shape)


def _rnn_weights(view: View) -> dict[str, Weight] | None:
    """MXNet has one vector of all matrices and biases. Gluon joins it from a Parameter for each."""
    pieces, vector = {}, view.node.inputs[1]
    for piece in rnn.pieces(view.node, view.shape()[2]):
        level, backward = divmod(piece.cell, rnn.directions(view.node))
        pieces[f"{piece.name}_l{level}{'_reverse' * backward}"] = piece
    if view.is_parameter(vector):
        return {key: Weight(vector.node.name, partial(_cut, piece)) for key, piece in pieces.items()}
    parts = [part.node.inputs[0] if part.node.op.lower().endswith("reshape") else part for part in vector.node.inputs]
    if vector.node.op != "_rnn_param_concat" or not all(map(view.is_parameter, parts)):
        return None
    fits = list(map(view.sizes.shape, parts)) == [piece.shape for piece in pieces.values()]
    return {key: Weight(part.node.name) for key, part in zip(pieces, parts)} if fits else None


def _is_zero(tensor: Tensor) -> bool:
    while tensor.node.op in ("BlockGrad", "broadcast_axis"):
        tensor = tensor.node.inputs[0]
    return tensor.node.op in ("_zeros", "_npi_zeros", "zeros_like")


def _swaps_batch_and_time(node: Node | None) -> bool:
    return node is not None and node.op == "SwapAxis" and {node.option("dim1"), node.option("dim2")} == {0, 1}


def _rnn(view: View) -> Form | None:
    kind, node = _CELLS[view.option("mode")], view.node
    weights, levels = _rnn_weights(view), view.option("num_layers")
    projected = view.option("projection_size") or 0
    if weights is None or rnn.clips(node) or projected >= view.option("state_size"):
        return None
    data, states = node.inputs[0], node.inputs[rnn.state_slots(node)]
    lengths = node.inputs[-1:] if view.option("use_sequence_length") else []
    readers = view.readers.get(Tensor(node), [])
    batch_first = not lengths and all(map(_swaps_batch_and_time, [data.node, *readers]))
    arguments = [
        slot("input_size", view.shape()[2]),
        slot("hidden_size", view.option("state_size")),
        option("num_layers", levels, 1),
        *['nonlinearity="relu"'] * (view.option("mode") == "rnn_relu"),
        option("batch_first", batch_first, False),
        option("dropout", float(view.option("p") * (levels > 1)), 0.0),
        option("bidirectional", view.option("bidirectional"), False),
        option("proj_size", projected, 0),
        _dtype(view.dtype),
    ]
    states = [] if all(map(_is_zero, states)) else states
    given = [f"${index}.contiguous()" for index in range(1, 1 + len(states))]
    state = "" if not given else f", {given[0]}" if len(given) == 1 else f", ({', '.join(given)})"
    template = f"$layer($0{state})"
    if lengths:
        template = f"{view.helpers.copy_of(run_packed)}($layer, $0, ${1 + len(states)}{state})"
    return Form(
        template,
        [data.node.inputs[0] if batch_first else data, *states, *lengths],
        Layer(kind, arguments, weights),
        "$0, ($1, $2)" if kind == "LSTM" else "$0, $1",
        [reader for reader in readers if reader and batch_first],
    )


def cell_form(block: mx.gluon.Block | None, arguments: list[Tensor], params: Mapping[str, np.ndarray]) -> Form | None:
    """A call of one of Gluon's plain recurrent cells, which in the graph is a dozen nodes."""
    activations = [getattr(block, key, None) for key in ("_activation", "_recurrent_activation")]
    usual: dict[type, list[list[str | None]]] = {
        mx.gluon.rnn.LSTMCell: [["tanh", "sigmoid"]],
        mx.gluon.rnn.GRUCell: [[None, None]],
        mx.gluon.rnn.RNNCell: [["tanh", None], ["relu", None]],
    }
    if block is None or activations not in usual.get(type(block), []):
        return None
    keys = {f"{part}_{side[0]}h": f"{side}_{part}" for part in ("weight", "bias") for side in ("i2h", "h2h")}
    weights = {key: Weight(getattr(block, name).name) for key, name in keys.items()}
    fed, recurrent = (params[weights[key].name] for key in ("weight_ih", "weight_hh"))
    sizes = [slot("input_size", fed.shape[1]), slot("hidden_size", recurrent.shape[1])]
    sizes += [*['nonlinearity="relu"'] * (activations[0] == "relu"), _dtype(fed.dtype)]
    layer = Layer(type(block).__name__, sizes, weights)
    if layer.kind == "LSTMCell":
        return Form("$layer($0, ($1, $2))", arguments, layer, "$0, $1")
    return Form("$layer($0, $1)", arguments, layer)


_LAYERS: Mapping[str, Callable[[View], Form | None]] = {
    "FullyConnected": _linear,
    **dict.fromkeys(["Convolution", "Convolution_v1", "Deconvolution"], _convolution),
    "UpSampling": _learnt_upsampling,
    **dict.fromkeys(traits.BATCH_NORM, _batch_norm),
    "LayerNorm": _layer_norm,
    "GroupNorm": _group_norm,
    "InstanceNorm": _instance_norm,
    **dict.fromkeys(["Embedding", "_contrib_SparseEmbedding"], _embedding),
    "LeakyReLU": _prelu,
    **dict.fromkeys(["Pooling", "Pooling_v1"], _pooling),
    "_contrib_AdaptiveAvgPooling2D": _adaptive_pooling,
    "Dropout": _dropout,
    "LRN": _local_response_norm,
    "RNN": _rnn,
}


def layer_form(view: View) -> Form | None:
    """The node as a layer, if PyTorch has one that predicts the same."""
    node = view.node
    form = _LAYERS[node.op](view) if node.op in _LAYERS and not view.option("output_mean_var") else None
    if form is None or form.layer is None:
        return None

    def use(reader: Node) -> object:
        parameters = list(filter(view.is_parameter, reader.inputs))
        return reader.op, reader.options, parameters, len(view.sizes.dims[reader.inputs[0]])

    # PyTorch can tie two layers' parameters, but neither their buffers nor a parameter in two layouts.
    untied = {weight.name for key, weight in form.layer.weights.items() if weight.convert or key.startswith("running")}
    readers = [reader for tensor in node.inputs if tensor.node.name in untied for reader in view.readers[tensor]]
    return form if all(reader and use(reader) == use(node) for reader in readers) else None


def lone_layer(view: View) -> Layer | None:
    """The layer for a block that is nothing but this node. Within a `forward`, the node is a function's call."""
    node, kind = view.node, view.node.function
    bounds = view.option("a_min"), view.option("a_max")
    if kind in _ACTIVATIONS and not view.option(ABSORBS_NAN):
        return Layer(_ACTIVATIONS[kind])
    if kind in ("leaky", "elu"):
        return Layer("ELU" if kind == "elu" else "LeakyReLU", [slot("slope", view.option("slope"))])
    if node.op == "clip" and bounds == (0, 6):
        return Layer("ReLU6")
    return Layer("Flatten") if node.op == "Flatten" and view.rank > 1 else None
