"""Writing records and scores to JSON Lines and to TensorBoard's event files."""

from __future__ import annotations

import html
import json
import math
import secrets
import time
import weakref
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from mxtrain.atomic import StrPath, as_path, writing
from mxtrain.errors import InputError, MXTrainError
from mxtrain.monitor.records import Finding, Record

VERSION = 1


def _jsonable(value: object) -> object:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class JsonLines:
    """Appends a line for each record, score and finding. The file is complete after every step."""

    def __init__(self, path: StrPath) -> None:
        self.path = as_path(path).absolute()
        self._append([])

    def _append(self, rows: list[dict[str, object]]) -> None:
        lines = "".join(json.dumps(_jsonable({"version": VERSION, **row})) + "\n" for row in rows)
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(lines)

    def write_records(self, records: Sequence[Record]) -> None:
        fields = "step", "name", "kind", "value", "shape"
        self._append([{**{f: getattr(r, f) for f in fields}, **attrs.asdict(r.stats)} for r in records])

    def write_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self._append([{"step": step, "name": name, "kind": "score", "value": value} for name, value in scores.items()])

    def write_finding(self, finding: Finding) -> None:
        self._append([{"kind": "finding", **attrs.asdict(finding)}])

    def flush(self) -> None:
        """Nothing is held back."""


class TensorBoard:
    """Scalars under `KIND/NAME`, histograms under `KIND/NAME/histogram`, and findings as text."""

    def __init__(self, folder: StrPath) -> None:
        try:
            from tensorboardX import event_file_writer, summary
            from tensorboardX.proto.event_pb2 import Event
        except ImportError as error:
            raise MXTrainError("Writing for TensorBoard needs tensorboardX: pip install tensorboardX") from error
        path = as_path(folder).absolute()
        if path.exists() and not path.is_dir():
            raise InputError(f"tensorboard= takes a folder, but {path} is a file.")
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            # SummaryWriter would start a thread, and overwrite a file that was opened in the same second.
            self._file = event_file_writer.EventsWriter(str(path / "events"), f".{secrets.token_hex(4)}")
        weakref.finalize(self, self._file.close)
        self._summary, self._event = summary, Event

    def _write(self, step: int, summary: object) -> None:
        self._file.write_event(self._event(wall_time=time.time(), step=step, summary=summary))

    def write_records(self, records: Sequence[Record]) -> None:
        for record in records:
            tag, stats = f"{record.kind}/{record.name}", record.stats
            scalar = record.value if isinstance(record.value, int | float) else stats.rms
            self._write(record.step, self._summary.scalar(tag, float(scalar)))
            if stats.histogram:
                count, limits = sum(stats.histogram), np.linspace(stats.min, stats.max, len(stats.histogram) + 1)
                moments = stats.min, stats.max, count, stats.mean * count, stats.rms * stats.rms * count
                buckets = limits.tolist(), [0, *stats.histogram]
                self._write(record.step, self._summary.histogram_raw(f"{tag}/histogram", *moments, *buckets))

    def write_scores(self, step: int, scores: Mapping[str, float]) -> None:
        for name, value in scores.items():
            self._write(step, self._summary.scalar(f"score/{name}", value))

    def write_finding(self, finding: Finding) -> None:
        self._write(finding.step, self._summary.text("findings", html.escape(str(finding), quote=False)))

    def flush(self) -> None:
        self._file.flush()
