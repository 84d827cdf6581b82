"""MXNet's update operators on a card. The updates of one `Trainer` or `Module` step are launched together."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import torch

from mxtrain.backends.torch import update_kernels as kernels
from mxtrain.backends.torch import updates
from mxtrain.backends.torch.arrays import Array
from mxtrain.graph.options import parse
from mxtrain.runtime import gpus
from mxtrain.runtime.gpus import OperatorError, wrap

Row = Sequence[torch.Tensor]  # One weight, its gradient, its states and, last, any float32 master


class _Operator(NamedTuple):
    kernel: Callable[..., object]
    width: int  # Of a row
    has_master: bool = False
    shared: tuple[str, ...] = ()  # The options that come as arrays, after the rows


def _with_masters(operators: Mapping[str, _Operator]) -> dict[str, _Operator]:
    """A name has "{}" where that of the operator's mixed-precision form has "mp_"."""
    plain = {name.format(""): operator for name, operator in operators.items()}
    mixed = {
        name.format("mp_"): operator._replace(width=operator.width + 1, has_master=True)
        for name, operator in operators.items()
        if "{}" in name
    }
    return plain | mixed


OPERATORS = _with_masters(
    {
        "{}sgd_update": _Operator(kernels.sgd, 2),
        "{}sgd_mom_update": _Operator(kernels.sgd, 3),
        "multi_{}sgd_update": _Operator(kernels.sgd, 2),
        "multi_{}sgd_mom_update": _Operator(kernels.sgd, 3),
        "preloaded_multi_{}sgd_update": _Operator(kernels.sgd_with_rates, 2, shared=("lrs", "wds")),
        "preloaded_multi_{}sgd_mom_update": _Operator(kernels.sgd_with_rates, 3, shared=("lrs", "wds")),
        "{}nag_mom_update": _Operator(kernels.nag, 3),
        "adam_update": _Operator(kernels.adam, 4),
        "_{}adamw_update": _Operator(kernels.adamw, 4, shared=("rescale_grad",)),
        "_multi_{}adamw_update": _Operator(kernels.adamw, 4, shared=("rescale_grad",)),
        "rmsprop_update": _Operator(kernels.rmsprop, 3),
        "rmspropalex_update": _Operator(kernels.rmsprop, 5),
        "signsgd_update": _Operator(kernels.signum, 2),
        "signum_update": _Operator(kernels.signum, 3),
        "ftrl_update": _Operator(kernels.ftrl, 4),
        "ftml_update": _Operator(kernels.ftml, 5),
        "{}lamb_update_phase1": _Operator(kernels.lamb_direction, 4),
        "{}lamb_update_phase2": _Operator(kernels.lamb_step, 4),
        "_multi_{}lamb_update": _Operator(kernels.lamb, 4),
    }
)
_FOR_EACH_ROW = {"lrs": "lr", "learning_rates": "lr", "wds": "wd", "etas": "eta", "step_count": "t"}
_IGNORED = frozenset({"lazy_update", "num_weights", "num_tensors"})
# These read no array's values themselves, so their operators can wait for the end of the step.
_BATCHED = (mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.Adam, mx.optimizer.RMSProp, mx.optimizer.Signum)


class _Queue(threading.local):
    def __init__(self) -> None:
        self.is_open = False
        self.groups: dict[tuple[Any, ...], list[Row]] = {}  # By operator, dtype, device and options
        self.weights: set[int] = set()


_queue = _Queue()


def _run(operator: _Operator, rows: Sequence[Row], options: Mapping[str, Any]) -> Any:
    weights, grads, *states = (list(column) for column in zip(*rows, strict=True))
    if not operator.has_master:
        return operator.kernel(weights, grads, *states, **options)
    masters = states.pop()
    result = operator.kernel(masters, [grad.to(masters[0].dtype) for grad in grads], *states, **options)
    if result is None:
        torch._foreach_copy_(weights, masters)
    return result


def flush() -> None:
    if _queue.groups:
        groups, _queue.groups = _queue.groups, {}
        _queue.weights.clear()
        for (operator, _, _, *options), rows in groups.items():
            _run(operator, rows, dict(options))


@contextlib.contextmanager
def batched() -> Iterator[None]:
    """Hold back the update operators until another is called, or the block ends. It must read no array itself."""
    was_open, _queue.is_open = _queue.is_open, True
    try:
        yield
    finally:
        _queue.is_open = was_open
        flush()


def _number(given: Any) -> Any:
    if isinstance(given, str):
        given = parse(given)
    return given if isinstance(given, tuple | list) else float(given)


def update(name: str, arrays: list[Array], given: Mapping[str, object], targets: list[Array] | None) -> list[Array]:
    operator, tensors = OPERATORS[name], [array.memory for array in arrays]
    count, rest = divmod(len(tensors) - len(operator.shared), operator.width)
    options = {key: _number(value) for key, value in given.items() if key not in _IGNORED}
    options.update(zip(operator.shared, tensors[count * operator.width :], strict=False))
    each = {single: options.pop(key) for key, single in _FOR_EACH_ROW.items() if key in options}
    rows = [tensors[index * operator.width : (index + 1) * operator.width] for index in range(count)]
    alike = 2 if operator.kernel is kernels.lamb_step else operator.width
    if rest or not rows or any(tensor.shape != row[0].shape for row in rows for tensor in row[1:alike]):
        raise OperatorError(f"{name} can't take arrays of the shapes {[tuple(tensor.shape) for tensor in tensors]}.")

    results = []
    for index, row in enumerate(rows):
        own = options | {key: values[index] for key, values in each.items()} if each else options
        target = targets[index] if targets else None
        in_place = target is not None and target.memory.data_ptr() == row[0].data_ptr()
        if in_place and not operator.shared and operator.kernel is not kernels.lamb_direction:
            _enqueue(operator, row, own)
            continue
        flush()
        weight = row[0].clone()
        [result] = _run(operator, [[weight, *row[1:]]], own) or [weight]
        results.append(Array(result if target is None else target.memory.copy_(result), arrays[0].card))
    if not _queue.is_open:
        flush()
    return targets or results


def _enqueue(operator: _Operator, row: Row, options: Mapping[str, Any]) -> None:
    weight = row[0]
    if weight.data_ptr() in _queue.weights:
        flush()
    _queue.weights.add(weight.data_ptr())
    _queue.groups.setdefault((operator, weight.dtype, weight.device, *options.items()), []).append(row)


def _update_together(original: Callable[..., None], updater: mx.optimizer.Updater, *args: object, **kw: object) -> None:
    with batched() if type(updater.optimizer) in _BATCHED else contextlib.nullcontext():
        original(updater, *args, **kw)


def install() -> None:
    wrap(mx.optimizer.Updater, "__call__", _update_together)
    gpus.update_together = updates.update
