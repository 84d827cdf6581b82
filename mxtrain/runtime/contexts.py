"""From the ways of naming a device to an `mx.Context` that is known to work."""

from __future__ import annotations

import functools
import logging
import os
import re

import mxnet as mx

from mxtrain.errors import ContextError
from mxtrain.runtime import cuda, gpus
from mxtrain.runtime.gpus import is_cuda_build

__all__ = ["computed_by_torch", "parse_context", "reduces_on_device", "resolve_context", "try_kernel"]

logger = logging.getLogger(__name__)

# What a child process runs for "auto", as a user would: a step with cuDNN, cuBLAS, our loss and an update.
_TRIAL = """
import mxnet as mx, numpy as np
features = mx.sym.tanh(mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=8))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(features, num_hidden=2), name="softmax")
session = mxtrain.Session(net, {"data": (2, 1, 4, 4)}, optimizer=mxtrain.SGD(), context=sys.argv[1])
session.step((np.ones((2, 1, 4, 4)), np.arange(2)))
mx.nd.waitall()
"""
_NAME = re.compile(r"(cpu|gpu)(?::(\d{1,4})|\((\d{0,4})\))?")


def resolve_context(spec: mx.Context | str) -> mx.Context:
    """The context for an `mx.Context`, or for "cpu", "cpu:1", "gpu", "gpu:1", "gpu(1)" or "auto".

    A GPU that can't run is a ContextError that says why. "auto" is the first GPU that can, or else the CPU.
    """
    context = parse_context(spec) or resolve_context(_automatic())
    if computed_by_torch(context):
        gpus.require(context.device_id)
    elif context.device_type == "gpu":
        _require_gpu(context.device_id)
    return context


def parse_context(spec: mx.Context | str) -> mx.Context | None:
    """The context that `spec` names, whether it works or not. None stands for "auto"."""
    if isinstance(spec, mx.Context):
        if spec.device_id < 0:
            raise ContextError(f"{spec} is not a context: device indices start at 0.")
        return spec
    name = spec.strip().lower() if isinstance(spec, str) else ""
    if match := _NAME.fullmatch(name):
        return mx.Context(match[1], int(match[2] or match[3] or 0))
    if name != "auto":
        raise ContextError(f"{spec!r} is not a context. Use an mx.Context, 'cpu', 'cpu:1', 'gpu', 'gpu:1' or 'auto'.")
    return None


def reduces_on_device(context: mx.Context, small: bool = False) -> bool:
    """Whether to reduce a tensor where it lies, not in NumPy. MXTRAIN_REDUCE_ON_DEVICE=1 always does so.

    For a `small` one, a copy to the host costs less than the kernels and their waits.
    """
    return (context.device_type == "gpu" and not small) or os.environ.get("MXTRAIN_REDUCE_ON_DEVICE") == "1"


def try_kernel(context: mx.Context) -> None:
    """Run one of MXNet's own kernels and a matrix product on `context`."""
    ones = mx.nd.ones((2, 2), context)
    mx.nd.dot(ones, mx.nd.relu(ones)).asnumpy()


@functools.cache  # keeps successes only, so a card that was busy is tried again
def _require_gpu(index: int) -> None:
    reasons = cuda.obstacles(index, is_cuda_build(), cuda.driver())
    if not reasons:
        if cuda.lacks_fusion(cuda.driver().cards[index]):  # Also for hybridized blocks, which bind by themselves
            os.environ.setdefault("MXNET_USE_FUSION", "0")
        try:
            return try_kernel(mx.gpu(index))
        except mx.MXNetError as error:
            reasons = [f"a trial on it failed: {str(error).strip().splitlines()[-1]}"]
    raise ContextError(f"gpu:{index} can't be used: {' Also, '.join(reasons)} `mxtrain doctor` checks the set-up.")


@functools.cache
def _automatic() -> str:
    if gpus.on_torch():
        for index in range(gpus.count() or len(cuda.driver().cards)):
            if not (reason := gpus.obstacle(index)):
                return f"gpu:{index}"
            logger.warning("The context 'auto' passes over gpu:%d: %s", index, reason)
        return "cpu"
    found = cuda.driver()
    for index in range(max(1, len(found.cards))):
        reasons = cuda.obstacles(index, True, found)
        works, cause = (False, reasons[0]) if reasons else cuda.run_child(_TRIAL, f"gpu:{index}")
        if works:
            return f"gpu:{index}"
        logger.warning("The context 'auto' passes over gpu:%d: %s", index, cause)
    return "cpu"


def computed_by_torch(context: mx.Context) -> bool:
    """Whether the context's arrays are PyTorch tensors. None of MXNet's kernels runs there."""
    return context.device_type == "gpu" and gpus.on_torch()
