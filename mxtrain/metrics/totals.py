"""A metric's running totals, however it keeps them: copied, and joined with those of other workers."""

from __future__ import annotations

import copy
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.metric import EvalMetric

from mxtrain.arrays import as_numpy
from mxtrain.attributes import Codec, attributes_of, digest_of, is_reference
from mxtrain.errors import InputError

_SUMMED = ("sum_metric", "num_inst", "global_sum_metric", "global_num_inst")
_SHORT = 100  # A copy of a list up to this long also copies the lists and dicts in it.
Merge = Callable[[Any, Any], None]  # Adds the totals of the second metric to the first


def _is_helper(value: object, module: str) -> bool:
    """Whether a metric from `module` may count in this object, as MXNet's F1 does in one."""
    related = isinstance(value, EvalMetric) or type(value).__module__ in ("mxnet.metric", module)
    return related and bool(getattr(value, "__dict__", None))


def copied(value: Any, module: str, depth: int = 4) -> Any:
    """A copy of the counts of a metric from `module`. Arrays in lists are shared: they may be all its predictions."""
    if not depth or isinstance(value, str | float | int | None):
        return value
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        for key, item in value.items():
            duplicate[key] = copied(item, module, depth - 1)
        return duplicate
    if isinstance(value, list) and len(value) <= _SHORT:
        return [copied(item, module, depth - 1) if isinstance(item, list | dict) else item for item in value]
    if isinstance(value, list | set | deque | np.ndarray | mx.nd.NDArray):
        return value.copy()
    if _is_helper(value, module) and (isinstance(value, EvalMetric) or not callable(value)):
        helper = copy.copy(value)
        helper.__dict__ = copied(vars(value), module, depth)
        return helper
    return value


def _fresh(metric: EvalMetric) -> EvalMetric:
    """A copy that has been reset. It shares only what is no state or can't be copied, such as a net or an open file."""
    codec = Codec()
    codec.encode(metric)
    shared = {}
    for value in codec.left_out:
        own_method = isinstance(value, types.MethodType) and value.__self__ is metric
        if not own_method and (is_reference(value) or not _can_be_copied(value)):
            shared[id(value)] = value
    fresh = copy.deepcopy(metric, shared)
    fresh.reset()
    return fresh


def _can_be_copied(value: object) -> bool:
    try:
        copy.copy(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def _add_totals(metric: EvalMetric, other: EvalMetric) -> None:
    for name in _SUMMED:
        if name in vars(metric):
            own = getattr(metric, name)
            total = as_numpy(name, own).astype(np.float64) + as_numpy(name, getattr(other, name))
            if isinstance(own, mx.nd.NDArray):
                setattr(metric, name, mx.nd.array(total, own.context, own.dtype))
            else:
                setattr(metric, name, total.astype(own.dtype) if isinstance(own, np.ndarray) else total.tolist())


def _add_binary_counts(metric: mx.metric.F1 | mx.metric.MCC, other: EvalMetric) -> None:
    """With "micro", F1 and MCC count in a helper, and `update` derives `sum_metric` from that."""
    name = "metrics" if isinstance(metric, mx.metric.F1) else "_metrics"
    counts = vars(getattr(metric, name))
    for kind, count in vars(getattr(other, name)).items():
        counts[kind] += count
    metric.update([], [])


def _add_confusions(metric: mx.metric.PCC, other: mx.metric.PCC) -> None:
    size = metric.k = max(metric.k, other.k)
    for name in ("lcm", "gcm"):
        matrices = getattr(metric, name), getattr(other, name)
        setattr(metric, name, sum(np.pad(matrix, (0, size - len(matrix))) for matrix in matrices))
    metric.num_inst += other.num_inst
    metric.global_num_inst += other.global_num_inst


def _add_moments(metric: mx.metric.PearsonCorrelation, other: mx.metric.PearsonCorrelation) -> None:
    """Chan's formulas for the means, the squared deviations and the co-moment of two samples together."""
    count = metric._label_nums + other._label_nums
    share = other._label_nums / max(count, 1)
    weight = metric._label_nums * share
    labels, predictions = other._mean_l - metric._mean_l, other._mean_p - metric._mean_p
    metric._sse_l += other._sse_l + labels**2 * weight
    metric._sse_p += other._sse_p + predictions**2 * weight
    metric._conv += other._conv + labels * predictions * weight
    metric._mean_l += labels * share
    metric._mean_p += predictions * share
    metric._label_nums = metric._pred_nums = count
    _add_totals(metric, other)


def _counted(metric: EvalMetric, fresh: EvalMetric) -> dict[str, Any]:
    """The attributes in which a metric differs from a copy of it, such as a fresh one."""
    at_start = attributes_of(fresh) or {}
    return {
        name: value
        for name, value in (attributes_of(metric) or {}).items()
        if value is not at_start.get(name) and digest_of(value, metric) != digest_of(at_start.get(name), fresh)
    }


def _only_adds(metric: EvalMetric) -> bool:
    """Whether a metric counts in `sum_metric`, `num_inst` and their global forms, and in nothing else."""
    fresh = _fresh(metric)
    for name, value in _counted(metric, fresh).items():
        if name not in _SUMMED or isinstance(value, dict):
            return False
        if isinstance(value, list) and len(value) != len(getattr(fresh, name, None) or ()):
            return False  # It appends, so its entries are batches or rows.
    return True


def merge_for(metric: EvalMetric) -> Merge:
    """How this metric takes in another worker's totals. Raises InputError where that is not known."""
    kind = type(metric)
    if callable(getattr(kind, "merge", None)):
        return kind.merge
    micro = any(isinstance(value, str) and value == "micro" for value in vars(metric).values())
    if kind.update is mx.metric.PCC.update:
        return _add_confusions
    if kind.update in (mx.metric.F1.update, mx.metric.MCC.update):
        return _add_binary_counts if micro else _add_totals
    if kind.update is mx.metric.PearsonCorrelation.update and micro:
        return _add_moments
    if not _only_adds(metric):
        raise _unknown_merge(metric)
    return _add_totals


def _unknown_merge(metric: EvalMetric) -> InputError:
    return InputError(
        f"The metric {metric.name} counts in more than sum_metric and num_inst, so its totals can't be added up over "
        "the workers. Give its class a method merge(self, other) that takes in the totals of another instance, or "
        "score all rows on one worker with evaluate(local=True)."
    )


def export_totals(metric: EvalMetric, codec: Codec) -> dict[str, Any]:
    """What a worker sends of its metric: the attributes that it has counted in, or why it can't."""
    try:
        merge_for(metric)
    except InputError as error:
        return {"refusal": str(error)}
    fresh, totals = _fresh(metric), {}
    for name, value in _counted(metric, fresh).items():
        if digest_of(value, metric)[1].items() - digest_of(getattr(fresh, name, None), fresh)[1].items():
            return {"refusal": f"The metric {metric.name} keeps totals in {name}, which can't be sent between workers."}
        totals[name] = codec.encode(value, outer=(metric,))
    return {"totals": totals}


def join_totals(metric: EvalMetric, workers: Sequence[tuple[dict[str, Any], Codec]]) -> None:
    """Replace a metric's totals by those of all workers, each given as `export_totals` made it."""
    for sent, _ in workers:
        if "refusal" in sent:
            raise InputError(sent["refusal"])
    merge, parts = merge_for(metric), []
    for sent, codec in workers:
        parts.append(_fresh(metric))
        codec.assign(parts[-1], sent["totals"])
    for part in parts[1:]:
        merge(parts[0], part)
    counted = np.any(as_numpy("num_inst", getattr(parts[0], "num_inst", 0))) if merge is _add_totals else True
    if not counted and type(metric).get.__module__.partition(".")[0] not in ("mxnet", "mxtrain"):
        raise _unknown_merge(metric)  # It counts outside itself, as in a global.
    vars(metric).update(_counted(parts[0], metric))
