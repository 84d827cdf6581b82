"""Compare the MXNet and PyTorch backends on a folder of models: their predictions and, given a loss, one step.

    python scripts/compare_backends.py FOLDER [NAME ...] [--input data=2,3,224,224] [--context gpu]

FOLDER/index.json, if there is one, lists the models, each as {"name": ..., "symbol": PATH, "inputs": {NAME: SHAPE}}
with an optional "labels" like "inputs". Otherwise every -symbol.json file under FOLDER is a model, and its inputs'
shapes are those of --input, or else the first usual ones that fit. A graph with no .params file gets random parameters.
The step runs without dropout, since the backends draw different random numbers, and on a GPU without TF32.
A step that differs is compared again with MXNet's in float64, which tells whose rounding it is.
The exit code is 1 if any model differs or fails.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
import numpy as np
from random_weights import random_session

import mxtrain as mt
from mxtrain.commands.convert import parse_inputs
from mxtrain.exporters.deploy import prediction_graph
from mxtrain.exporters.verify import Arrays, Predict, Verifier, made_up_batch
from mxtrain.graph.heads import find_heads, label_names
from mxtrain.graph.nodes import Graph
from mxtrain.graph.shapes import batch_size, variable_shapes

PREDICTION = 1e-3  # Of an output's largest value
# Of the length of the whole change. Rounding tips some ReLUs and maxima, and BatchNorm on few rows magnifies that.
STEP = 5e-2
SIDES = (224, 227, 299, 112, 128, 96, 64, 48, 32, 28, 24, 12, 256, 300, 512)


class Entry(NamedTuple):
    name: str
    symbol: Path
    inputs: dict[str, mt.Spec]  # Empty if they are not known
    labels: dict[str, mt.Spec]


def entries(folder: Path, given: dict[str, mt.Spec]) -> Iterator[Entry]:
    if not (folder / "index.json").exists():
        for path in sorted(folder.rglob("*-symbol.json")):
            yield Entry(str(path.relative_to(folder)).removesuffix("-symbol.json"), path, given, {})
        return
    for entry in json.loads((folder / "index.json").read_text()):
        specs = [{name: mt.Spec(shape) for name, shape in entry.get(key, {}).items()} for key in ("inputs", "labels")]
        yield Entry(entry["name"], folder / entry["symbol"], *specs)


def usual_inputs(net: mx.sym.Symbol, params: Mapping[str, mx.nd.NDArray] | None) -> dict[str, mt.Spec]:
    graph, shapes = Graph.parse(net), {name: array.shape for name, array in (params or {}).items()}
    labels = label_names(graph)
    free = [name for name in net.list_arguments() if name not in shapes and name not in labels]
    names = free if params else [name for name in free if name.startswith("data")] or free[:1]
    images = [(2, channels, side, side) for channels in (3, 1) for side in SIDES]
    widths = [shape[1] for shape in shapes.values() if len(shape) == 2]
    for shape in [*images, *((2, width) for width in [*widths, 32])]:
        with contextlib.suppress(mt.ShapeError):
            variable_shapes(graph, shapes | dict.fromkeys(names, shape), labels)
            return dict.fromkeys(names, mt.Spec(shape))
    raise mt.InputError(f"No usual shape fits {', '.join(names)}. Give --input, or write an index.json.")


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The greatest difference, as a share of the largest expected value."""
    finite = np.isfinite(expected)
    if found.shape != expected.shape or not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    errors = np.nan_to_num(abs(found[finite].astype(float) - expected[finite]), nan=np.inf)
    return errors.max(initial=0) / (abs(expected[finite]).max(initial=0) + 1e-6)


def compare_predictions(
    reference: mt.Session, entry: Entry, params: Arrays, batch: Arrays, context: str
) -> tuple[bool, str]:
    def on_torch(net: mx.sym.Symbol, specs: Mapping[str, mt.Spec]) -> mt.Session:
        return mt.Session(net, specs, params=params, backend="torch", context=context, precision="float32")

    def export(graph: Graph, specs: Mapping[str, mt.Spec]) -> Predict:
        return lambda arrays: on_torch(graph.symbol(), specs).predict({name: arrays[name] for name in specs})

    inputs = {name: batch[name] for name in entry.inputs}
    found = on_torch(reference.symbol, entry.inputs).predict(inputs)
    worst = max(difference(*pair) for pair in zip(found, reference.predict(inputs), strict=True))
    if worst <= PREDICTION:
        return True, f"predictions differ by {worst:.0e}"
    verifier = Verifier(reference, prediction_graph(reference), params, False, "PyTorch", export)
    if verifier.chooses and not verifier.differing_in_stages(inputs):
        return True, "predictions agree but for near ties in sorting or suppression"
    return False, f"predictions differ by {worst:.0e}"


def take_step(
    net: mx.sym.Symbol, entry: Entry, params: Arrays, batch: Arrays, backend: str, context: str
) -> tuple[float, Arrays]:
    """The loss, and how each parameter has changed."""
    options = {"labels": entry.labels or None, "params": params, "backend": backend, "context": context}
    session = mt.Session(net, entry.inputs, optimizer=mt.SGD(1.0), precision="float32", **options)
    loss = session.step(batch).loss or 0.0
    return loss, {name: array.asnumpy() - params[name] for name, array in session.params.items()}


def judge_step(found: tuple[float, Arrays], expected: tuple[float, Arrays], states: list[str]) -> tuple[bool, str]:
    def relative(names: list[str]) -> float:
        apart = np.linalg.norm([np.linalg.norm(found[1][name] - expected[1][name]) for name in names])
        return apart / (np.linalg.norm([np.linalg.norm(expected[1][name]) for name in names]) + 1e-12)

    loss = abs(found[0] - expected[0]) / (abs(expected[0]) + 1e-6)
    update, statistics = relative([name for name in expected[1] if name not in states]), relative(states)
    grounds = f"loss by {loss:.0e}, update by {update:.0e}" + (f", statistics by {statistics:.0e}" if states else "")
    return loss <= PREDICTION and update <= STEP and statistics <= PREDICTION, grounds


def compare_steps(net: mx.sym.Symbol, entry: Entry, params: Arrays, batch: Arrays, context: str) -> tuple[bool, str]:
    graph = Graph.parse(net)
    for node in graph.nodes():
        if node.op in ("Dropout", "RNN"):
            node.options["p"] = "0"
    net, states = graph.symbol(), net.list_auxiliary_states()
    found = take_step(net, entry, params, batch, "torch", context)
    same, grounds = judge_step(found, take_step(net, entry, params, batch, "mxnet", "cpu"), states)
    if same:
        return True, grounds
    # MXNet's BatchNorm adds in float32, which loses digits on a large batch whose mean dwarfs its spread.
    wide = entry._replace(inputs={name: mt.Spec(spec.shape, "float64") for name, spec in entry.inputs.items()})
    try:
        same, closer = judge_step(found, take_step(net, wide, params, batch, "mxnet", "cpu"), states)
    except (mt.MXTrainError, mx.MXNetError):  # Not every graph runs in float64.
        return False, grounds
    return same, f"{grounds}; against MXNet in float64, {closer}"


def compare(entry: Entry, context: str) -> tuple[str, str]:
    """A verdict and its grounds."""
    net, trained = mt.load_model(entry.symbol)
    graph = Graph.parse(net)
    entry = entry._replace(inputs=entry.inputs or usual_inputs(net, trained))
    options = {"labels": entry.labels or None, "backend": "mxnet"}
    if trained is None:
        reference = random_session(net, entry.inputs, **options)
    else:
        reference = mt.Session(net, entry.inputs, params=trained, **options)
    params = {name: array.asnumpy() for name, array in reference.params.items()}
    specs = reference.inputs | reference.labels
    batch = made_up_batch(graph, specs, {name: array.shape for name, array in params.items()}, batch_size(specs))
    for node in graph.nodes():  # A net that subtracts a mean pixel would see a flat image, and BatchNorm only rounding.
        if node.op == "_minus_scalar" and (name := node.inputs[0].node.name) in entry.inputs:
            batch[name] = (batch[name] + 1) * node.option("scalar")
    results = [compare_predictions(reference, entry, params, batch, context)]
    del reference
    if find_heads(graph.outputs):
        results.append(compare_steps(net, entry, params, batch, context))
    return "same" if all(same for same, _ in results) else "DIFFERENT", ", ".join(text for _, text in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="compare only these models")
    parser.add_argument("--input", action="append", default=[], metavar="NAME=SHAPE", help="where there is no index")
    parser.add_argument("--context", default="cpu", help="where PyTorch runs; MXNet runs on the CPU")
    options = parser.parse_args()
    try:
        found = list(entries(options.folder, parse_inputs(options.input)))
    except (mt.MXTrainError, OSError, ValueError, KeyError) as error:
        parser.error(f"can't list the models: {type(error).__name__}: {error}")
    if missing := set(options.names) - {entry.name for entry in found}:
        parser.error(f"{options.folder} has no model named {', '.join(sorted(missing))}")
    if not found:
        parser.error(f"there is no -symbol.json file under {options.folder}")

    logging.disable(logging.WARNING)
    counts: Counter[str] = Counter()
    for entry in [entry for entry in found if entry.name in options.names or not options.names]:
        try:
            verdict, grounds = compare(entry, options.context)
        except (mt.MXTrainError, mx.MXNetError) as error:
            verdict, grounds = "FAILED", str(error).splitlines()[-1]
        counts[verdict] += 1
        print(f"{verdict}: {entry.name}: {grounds[:300]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int(bool(counts["DIFFERENT"] or counts["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())
