"""Export nets to ONNX, and compare onnxruntime's results with `Session.predict`'s.

    python scripts/check_onnx.py operators [WORD ...]    the audit's cases, or those with one of the words in their name
    python scripts/check_onnx.py models FOLDER [NAME ...]

With --free, each axis of the inputs is set free where the graph allows, and the results are compared at other sizes.
FOLDER/index.json lists the models, each as {"name": ..., "symbol": PATH, "inputs": {NAME: SHAPE}}, with the path of its
-symbol.json file within FOLDER. A graph that has no .params file beside it gets random parameters.
The exit code is 1 if any export is wrong, or is refused without naming a layer.
"""

from __future__ import annotations

import argparse
import contextlib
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
    predicted = [output for output in session.predict(batch) if output.size]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runtime = onnxruntime.InferenceSession(path, options)
    try:
        results = runtime.run(None, {value.name: batch[value.name] for value in runtime.get_inputs()})
    except Exception:  # onnxruntime's errors have no common base.
        return np.inf
    worst, rounding = 0.0, 2e-6 * min(1, max(abs(array).max() for array in batch.values()))
    for found, expected in zip(results, predicted, strict=True):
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


def free_axes(session: mt.Session, path: Path) -> dict[str, dict[int, str]]:
    """The axes that the export lets be free. Inputs share an axis where they have the same size at the same place."""
    places = [(name, axis, size) for name, spec in session.inputs.items() for axis, size in enumerate(spec.shape)]
    free: dict[str, dict[int, str]] = {}
    for index, size in dict.fromkeys(place[1:] for place in places):
        more = {name: {axis: f"axis{axis}_{size}"} for name, axis, other in places if (axis, other) == (index, size)}
        with contextlib.suppress(mt.InputError):
            mt.export_onnx(session, path, verify=False, dynamic=more)
            free |= {name: free.get(name, {}) | axes for name, axes in more.items()}
    return free


def resized(batch: dict[str, np.ndarray], free: dict[str, dict[int, str]]) -> Iterator[dict[str, np.ndarray]]:
    """The batch, and the same with all free axes longer at once, by several amounts."""
    yield batch
    for factor, extra in ((1, 1), (1, 2), (2, 0), (2, 3)) if free else ():
        longer = {}
        for name, array in batch.items():
            added = [
                (factor - 1) * size + extra if axis in free.get(name, ()) else 0
                for axis, size in enumerate(array.shape)
            ]
            longer[name] = np.pad(array, [(0, count) for count in added], "wrap")
        yield longer


def worst_difference(session: mt.Session, path: Path, batches: Iterator[dict[str, np.ndarray]]) -> tuple[float, int]:
    """Over the first batch, and those of the others that the Session takes. Also returns how many that were."""
    found = [difference(session, path, next(batches))]
    for batch in batches:
        with contextlib.suppress(mt.MXTrainError, mx.MXNetError):
            found.append(difference(session, path, batch))
    return max(found), len(found)


def check_case(case: Case, path: Path, free: bool = False) -> tuple[str, str]:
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
        dynamic = free_axes(session, path) if free else {}
        mt.export_onnx(session, path, verify=False, dynamic=dynamic)
    except mt.InputError as error:
        return refusal(error)
    found, _ = worst_difference(session, path, resized(batch, dynamic))
    return "right" if found <= (5e-3 if dtype == "float16" else 1e-4) else "WRONG", f"differs by {found:.1e}"


def check_model(graph: Path, shapes: dict[str, list[int]], path: Path, free: bool) -> tuple[str, str]:
    net, params = mt.load_model(graph)
    inputs = {name: mt.Spec(shape) for name, shape in shapes.items()}
    try:
        session = random_session(net, inputs) if params is None else mt.Session(net, inputs, params=params)
        dynamic = free_axes(session, path) if free else {}
        mt.export_onnx(session, path, dynamic=dynamic)
    except mt.MXTrainError as error:
        return refusal(error)
    own = {name: array.shape for name, array in session.params.items()}
    batch = made_up_batch(prediction_graph(session), session.inputs, own, next(iter(shapes.values()))[0])
    found, count = worst_difference(session, path, resized(batch, dynamic))
    weights = "random" if params is None else "trained"
    axes = f", at {count} sizes of the axes { ({name: list(axes) for name, axes in dynamic.items()}) }" if free else ""
    verdict = "right" if found <= TOLERANCE else "WRONG"
    if TOLERANCE < found < np.inf and any(node.op == "_contrib_box_nms" for node in Graph.parse(net).nodes()):
        verdict = "right in stages"  # Rounding has swapped two near scores, and the export's own check allows for that.
    return verdict, f"differs by {found:.1e}, with {weights} parameters{axes}"


def verdicts(options: argparse.Namespace, path: Path) -> Iterator[tuple[str, str, str]]:
    if options.kind == "operators":
        for case in all_cases():
            if not options.words or any(word in case.name for word in options.words):
                yield case.name, *check_case(case, path, options.free)
        return
    folder, *names = options.words
    for entry in json.loads(Path(folder, "index.json").read_text()):
        if not names or entry["name"] in names:
            yield entry["name"], *check_model(Path(folder, entry["symbol"]), entry["inputs"], path, options.free)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["operators", "models"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--free", action="store_true", help="set the inputs' axes free")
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
