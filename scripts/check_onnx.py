"""Export nets to ONNX, and compare onnxruntime's results with `Session.predict`'s.

    python scripts/check_onnx.py operators [WORD ...]    the audit's cases, or those with one of the words in their name
    python scripts/check_onnx.py models FOLDER [NAME ...]

FOLDER/index.json lists the models, each as {"name": ..., "symbol": PATH, "inputs": {NAME: SHAPE}}, with the path of its
-symbol.json file within FOLDER. A graph that has no .params file beside it gets random parameters.
The exit code is 1 if any export is wrong, or is refused without naming a layer.
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import mxnet as mx
import numpy as np
import onnxruntime
from audit.case import Case
from audit.cases import all_cases
from random_weights import random_session

import mxtrain as mt
from mxtrain.exporters.deploy import prediction_graph
from mxtrain.exporters.verify import made_up_batch
from mxtrain.graph.heads import label_names
from mxtrain.graph.nodes import Graph

TOLERANCE = 1e-3  # Of an output's largest value


def difference(session: mt.Session, path: Path, batch: dict[str, np.ndarray]) -> float:
    """The greatest difference in any output, as a share of that output's largest value."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runtime = onnxruntime.InferenceSession(path, options)
    results = runtime.run(None, {value.name: batch[value.name] for value in runtime.get_inputs()})
    worst, rounding = 0.0, 2e-6 * min(1, max(abs(array).max() for array in batch.values()))
    for found, expected in zip(results, [output for output in session.predict(batch) if output.size], strict=True):
        finite = np.isfinite(expected)
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return np.inf
        if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
            return np.inf
        found, expected = found[finite].astype(float), expected[finite].astype(float)
        error, scale = np.nan_to_num(abs(found - expected), nan=np.inf).max(initial=0), abs(expected).max(initial=0)
        worst = max(worst, error / (scale if scale > 2 * rounding else 1))  # Such an output is zero, but for rounding.
    return worst


def refusal(error: Exception) -> tuple[str, str]:
    return "refused" if "layer '" in str(error).lower() else "WRONG", str(error)


def check_case(case: Case, path: Path) -> tuple[str, str]:
    """A verdict and its grounds. The export's own comparison is off, so that only the translation can refuse."""
    dtype, labels = case.dtypes[0], label_names(Graph.parse(case.symbol))
    values = {name: value.astype(dtype) for name, value in case.values.items() if name not in labels}
    batch = {name: values[name] for name in case.inputs if name in values}
    try:
        specs = {name: mt.Spec(value.shape, dtype) for name, value in batch.items()}
        session = mt.Session(case.symbol, specs, params=values)
        session.predict(batch)
    except (mt.MXTrainError, mx.MXNetError) as error:
        return "no prediction", str(error).splitlines()[-1]
    try:
        mt.export_onnx(session, path, verify=False)
    except mt.InputError as error:
        return refusal(error)
    found = difference(session, path, batch)
    return "right" if found <= (5e-3 if dtype == "float16" else 1e-4) else "WRONG", f"differs by {found:.1e}"


def check_model(graph: Path, shapes: dict[str, list[int]], path: Path) -> tuple[str, str]:
    net, params = mt.load_model(graph)
    inputs = {name: mt.Spec(shape) for name, shape in shapes.items()}
    try:
        session = random_session(net, inputs) if params is None else mt.Session(net, inputs, params=params)
        mt.export_onnx(session, path)
    except mt.MXTrainError as error:
        return refusal(error)
    own = {name: array.shape for name, array in session.params.items()}
    batch = made_up_batch(prediction_graph(session), session.inputs, own, next(iter(shapes.values()))[0])
    found = difference(session, path, batch)
    weights = "random" if params is None else "trained"
    return "right" if found <= TOLERANCE else "WRONG", f"differs by {found:.1e}, with {weights} parameters"


def verdicts(options: argparse.Namespace, path: Path) -> Iterator[tuple[str, str, str]]:
    if options.kind == "operators":
        for case in all_cases():
            if not options.words or any(word in case.name for word in options.words):
                yield case.name, *check_case(case, path)
        return
    folder, *names = options.words
    for entry in json.loads(Path(folder, "index.json").read_text()):
        if not names or entry["name"] in names:
            yield entry["name"], *check_model(Path(folder, entry["symbol"]), entry["inputs"], path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["operators", "models"])
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    if options.kind == "models" and not options.words:
        parser.error("name the folder of models")
    logging.disable(logging.WARNING)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, verdict, grounds in verdicts(options, Path(folder, "net.onnx")):
            counts[verdict] += 1
            if verdict != "right" or options.kind == "models":
                print(f"{verdict}: {name}: {grounds[:300]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
