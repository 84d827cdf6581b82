"""The backward pass of an `autograd.Function`.

MXNet's own stops at the first input that needs no gradient, and so leaves garbage for the later ones. It also writes
nothing for an input with grad_req="add".
"""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable
from typing import Any

from mxnet.base import NDArrayHandle
from mxnet.ndarray import NDArray

from mxtrain.backends.autograd import history
from mxtrain.runtime.modes import NumpyMode, plain

logger = logging.getLogger(__name__)

_NULL, _ADD = 0, 3  # MXNet's codes for a grad_req


def backward_callback(make_callback: history.Stock, stock_entry: Any) -> Callable[..., int]:
    """The C callback that MXNet is to call in place of `stock_entry`, a closure over the Function."""
    function = stock_entry.__closure__[0].cell_contents

    mode = NumpyMode(shapes=NumpyMode.current().shapes)  # MXNet calls back on a thread of its own.

    def entry(output_count: int, input_count: int, handles: Any, requests: Any, *_: object) -> bool:
        try:
            arrays = [ctypes.cast(handle, NDArrayHandle) for handle in handles[: output_count + input_count]]
            targets = [NDArray(handle) for handle in arrays[output_count:]]
            with mode.entered():
                results = function.backward(*[NDArray(handle, writable=False) for handle in arrays[:output_count]])
                for target, result, request in zip(
                    targets, history.listed(results), requests[:input_count], strict=True
                ):
                    if request != _NULL:
                        _write(target + plain(result) if request == _ADD else plain(result), target)
        except Exception:  # MXNet would swallow it. It raises an error of its own when this returns False.
            logger.exception("%s.backward failed. It must return an NDArray for each input.", type(function).__name__)
            return False
        return True

    return make_callback(entry)


def _write(gradient: NDArray, target: NDArray) -> None:
    if gradient.shape == target.shape:
        gradient.copyto(target)
    else:
        target[:] = gradient
