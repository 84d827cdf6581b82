"""Reading a `-symbol.json` file. It is checked first, since MXNet crashes on bad references and counts."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

import mxnet as mx

from mxtrain.errors import FormatError, describe_wrong_file, is_whole, mxnet_reason
from mxtrain.graph.nodes import Graph, Node
from mxtrain.graph.shapes import declared_shape
from mxtrain.runtime import private
from mxtrain.runtime.modes import CLASSIC
from mxtrain.storage.formats import reading

MOST_PER_NODE, MOST_IN_ALL = 100_000, 1_000_000  # Of the inputs, outputs and layers that options ask for
_COUNTS = ("num_outputs", "num_args", "num_weights", "num_arrays", "num_layers", "num_out_data", "sections")
# Any node may have these. Before version 1, they had no underscores around them, and could start with an input's name.
_ANNOTATIONS = re.compile(r"__\w+__|(\w+_)?(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage)")
_CODES = {"__dtype__": {*range(-1, len(private.DTYPES)), 12}, "__storage_type__": {-1, 0, 1, 2}}  # 12 is bfloat16.
_RATES = ("p", "eps", "momentum", "grad_scale", "slope")  # MXNet's checks of their ranges let NaN through.
_SUBGRAPH_OPERATORS = re.compile(r"_(foreach|while_loop|cond|sg_\w+|CachedOp\w*)")
_FIELDS = {"op", "name", "inputs", "param", "attr", "attrs", "backward_source_id", "control_deps", "subgraphs"}
Entry = dict[str, Any]


def _options(node: Entry) -> dict[str, str]:
    options: dict[str, str] = {}
    for key in ("param", "attr", "attrs"):  # Each version of MXNet has its own word.
        given = node.get(key, {})
        if not isinstance(given, dict) or not all(isinstance(value, str) for value in given.values()):
            raise ValueError(f"the {key} of {node['name']!r} must map names to text")
        options |= given
    return options


def _check_references(name: str, references: object, nodes_before: int) -> None:
    if not isinstance(references, list):
        raise ValueError(f"{name} has no list of inputs")
    for reference in references:
        if not isinstance(reference, list) or len(reference) not in (2, 3) or not all(map(is_whole, reference)):
            raise ValueError(f"{name} has the input {reference}, which must be two or three whole numbers")
        if not 0 <= reference[0] < nodes_before or reference[1] < 0:
            raise ValueError(f"{name} refers to a node that doesn't come before it")


def _count(node: Entry, options: dict[str, str]) -> int:
    """The inputs, outputs and layers that a node's options ask for. MXNet takes memory for each as it loads."""
    total = 0
    for key in options.keys() & _COUNTS:
        if found := re.match(r"\s*([+-]?\d{1,30})", options[key]):
            if not 0 <= int(found[1]) <= MOST_PER_NODE:
                raise ValueError(f"{node['name']!r} has {key}={found[1]}, and the limit is 0 to {MOST_PER_NODE:,}")
            total += int(found[1])
    return total


@functools.lru_cache(maxsize=1024)
def _input_names(operator: str, options: tuple[tuple[str, str], ...]) -> list[str]:
    return private.argument_names(operator, dict(options))


def _check_operator(node: Entry, options: dict[str, str], before_0_9: bool) -> None:
    layer, operator = f"{node['name']!r} ({node['op']})", node["op"]
    if "_backward" in operator:
        raise ValueError(f"{layer} is a part of a backward pass, which a model's graph doesn't hold")
    for key in options.keys() & _RATES:
        if "nan" in options[key].lower():
            raise ValueError(f"{layer} has {key}={options[key]}")
    if _SUBGRAPH_OPERATORS.fullmatch(operator):
        if not node.get("subgraphs"):
            raise ValueError(f"{layer} has no subgraph")
        return
    own = {key: value for key, value in options.items() if not _ANNOTATIONS.fullmatch(key)}
    try:
        names = _input_names(operator, tuple(own.items()))
    except mx.MXNetError as error:
        raise ValueError(f"MXNet refuses {layer}: {mxnet_reason(error)}") from None
    fewest = sum(not name.startswith("moving_") for name in names) if before_0_9 else len(names)
    if not fewest <= len(node["inputs"]) <= len(names):
        raise ValueError(f"{layer} takes {len(names)} inputs, {', '.join(names[:8])}, but has {len(node['inputs'])}")


def _check_description(graph: Any, before_0_9: bool) -> int:
    """Check a graph and its subgraphs as JSON. Returns the sum of their `_count`s."""
    if not isinstance(graph, dict) or not isinstance(graph.get("nodes"), list):
        raise ValueError("it has no list of nodes")
    total = 0
    for position, node in enumerate(graph["nodes"]):
        if not isinstance(node, dict) or not all(isinstance(node.get(key), str) for key in ("op", "name")):
            raise ValueError(f"node {position} lacks its operator or its name")
        if unknown := sorted(node.keys() - _FIELDS):
            raise ValueError(f"{node['name']!r} has the unknown field {unknown[0]!r}")
        options = _options(node)
        total += _count(node, options) + sum(_check_description(part, False) for part in node.get("subgraphs", ()))
        if total > MOST_IN_ALL:
            raise ValueError(f"up to {node['name']!r}, its nodes ask for over {MOST_IN_ALL:,} inputs and outputs")
        _check_references(repr(node["name"]), node.get("inputs"), 0 if node["op"] == "null" else position)
        _check_references(repr(node["name"]), [[other, 0] for other in node.get("control_deps", ())], position)
        if node["op"] != "null":
            _check_operator(node, options, before_0_9)
    _check_references("the list of outputs", graph.get("heads"), len(graph["nodes"]))
    _check_references("the list of arguments", [[node, 0] for node in graph.get("arg_nodes", ())], len(graph["nodes"]))
    if not graph["heads"]:
        raise ValueError("it has no outputs")
    return total


def _check_variable(node: Node) -> None:
    declared_shape(node)
    for key, codes in _CODES.items():
        if key in node.options and not (is_whole(node.option(key)) and node.option(key) in codes):
            raise ValueError(f"{node.name!r} has {key}={node.options[key]!r}, which is none of MXNet's codes")
    for key in node.options.keys() & {"__lr_mult__", "__wd_mult__"}:
        if not isinstance(node.option(key), int | float) or node.option(key) < 0:
            raise ValueError(f"{node.name!r} has {key}={node.options[key]!r}, which must be a number of 0 or more")


def _check_symbol(symbol: mx.sym.Symbol) -> None:
    """What can be checked only once MXNet has upgraded the graph, and has counted each node's outputs."""
    graph, named = Graph.parse_with_names(symbol)
    real = {(tensor.node.name, tensor.output) for tensor in named.values()}
    for node, output in graph.tensors():
        if output and (node.name, output) not in real:
            raise ValueError(f"{node.name!r} has no output {output}")
        if node.is_variable:
            _check_variable(node)


def read_symbol(path: Path) -> mx.sym.Symbol:
    with reading(path) as file:
        data = file.read()
    try:
        graph = json.loads(data, strict=False)
    except (ValueError, RecursionError) as error:
        cause = describe_wrong_file(data[:512]) or f"it is truncated, or it is not JSON: {error}"
        raise FormatError(f"Can't read {path}: {cause}.") from error
    if not isinstance(graph, dict) or not {"nodes", "heads"} <= graph.keys():
        raise FormatError(f"Can't read {path}: it is JSON, but not an MXNet graph, which has 'nodes' and 'heads'.")
    try:
        with CLASSIC.entered():  # In NumPy mode, MXNet would rewrite the graph's unknown sizes.
            _check_description(graph, graph.get("attrs", {}).get("mxnet_version", ["int", 800])[1] < 900)
            symbol = mx.sym.load_json(json.dumps(graph, ensure_ascii=False))
            _check_symbol(symbol)
        return symbol
    except (mx.MXNetError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        cause = mxnet_reason(error)[:400].rstrip(". ")
        raise FormatError(
            f"Can't read {path}: the graph is damaged, or not for MXNet {mx.__version__}: {cause}."
        ) from error
