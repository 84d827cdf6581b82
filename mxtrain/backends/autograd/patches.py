"""Patches of MXNet that show a Corrector the user's calls: of operators, compiled graphs, autograd and `bind`.

`mxtrain run` installs them during `import mxnet`, which may be part of importing any module of mxtrain. So this
module imports none.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mxnet as mx
from mxnet.base import _LIB

# What to call in place of each patched function, by the name in _TARGETS. A hook gets MXNet's own function first.
Hooks = Mapping[str, Callable[..., Any]]

_MARK = "_is_mxtrains_stand_in"  # An attribute, which `functools.wraps` hands on to a later patch
_TARGETS: list[tuple[str, object, str]] = [
    ("operator", mx.nd.register, "_imperative_invoke"),
    ("tensordot", mx.nd.numpy._api_internal, "tensordot"),
    ("pad", mx.nd.numpy, "pad"),
    ("pad", mx.sym.numpy, "pad"),
    ("compile", mx.nd.CachedOp, "__init__"),
    ("compiled_call", mx.nd.CachedOp, "__call__"),
    ("block_call", mx.gluon.HybridBlock, "_call_cached_op"),
    ("new_convolution", mx.gluon.nn.conv_layers._Conv, "__init__"),
    ("logistic_loss", mx.gluon.loss.SigmoidBinaryCrossEntropyLoss, "hybrid_forward"),
    ("logistic_loss", mx.gluon.loss.LogisticLoss, "hybrid_forward"),
    ("attach_grad", mx.nd.NDArray, "attach_grad"),
    ("attach_grad", mx.np.ndarray, "attach_grad"),
    ("mark_variables", mx.autograd, "mark_variables"),
    ("mark_variables", mx.contrib.autograd, "mark_variables"),
    ("array_backward", mx.nd.NDArray, "backward"),
    ("function_call", mx.autograd.Function, "__call__"),
    ("function_backward", mx.autograd.Function, "_bwd_functype"),
    ("reshape", _LIB, "MXNDArrayReshape64"),
    ("slice", _LIB, "MXNDArraySlice"),
    ("row", _LIB, "MXNDArrayAt"),
    ("alias", _LIB, "MXShallowCopyNDArray"),
    ("detach", _LIB, "MXNDArrayDetach"),
    ("bind", mx.sym.Symbol, "bind"),
    ("bind", mx.sym.Symbol, "simple_bind"),
]


def _copy(function: Any) -> types.FunctionType:
    return types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)


STOCK_GRAD, STOCK_BACKWARD = _copy(mx.autograd.grad), _copy(mx.autograd.backward)


class _State(threading.local):
    """The class's attributes hold for all threads, unless a thread sets its own."""

    hooks: Hooks | None = None
    make_hooks: Callable[[], Hooks] | None = None


_state = _State()


def _stand_in(name: str, stock: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        hooks = _state.hooks
        if hooks is None and _State.make_hooks:
            hooks = _State.hooks = _State.make_hooks()
        return stock(*args, **kwargs) if hooks is None else hooks[name](stock, *args, **kwargs)

    if isinstance(stock, types.FunctionType):
        functools.update_wrapper(call, stock)
    setattr(call, _MARK, True)
    return call


# These two functions get other code, in place of being replaced, so that `from mxnet.autograd import grad` sees it.
# The code runs in the globals of `mxnet.autograd`.
_RECODED: list[tuple[Any, types.FunctionType, Callable[..., object]]] = [
    (mx.autograd.grad, STOCK_GRAD, lambda *args, **kwargs: globals()["_mxtrain_grad"](*args, **kwargs)),
    (mx.autograd.backward, STOCK_BACKWARD, lambda *args, **kwargs: globals()["_mxtrain_backward"](*args, **kwargs)),
]
vars(mx.autograd).update(
    _mxtrain_grad=_stand_in("grad", STOCK_GRAD), _mxtrain_backward=_stand_in("backward", STOCK_BACKWARD)
)


def _install() -> None:
    """Patch what is not patched yet. A temporary patch that was in place last time has taken ours away with it."""
    for name, holder, attribute in _TARGETS:
        stock = getattr(holder, attribute)
        if not hasattr(stock, _MARK):
            setattr(holder, attribute, _stand_in(name, stock))
    for function, original, dispatcher in _RECODED:
        if function.__code__ is not dispatcher.__code__:
            function.__code__, function.__wrapped__ = dispatcher.__code__, original


@contextlib.contextmanager
def installed(hooks: Hooks) -> Iterator[None]:
    """Send this thread's calls to `hooks`.

    Afterwards the patches stay, and pass each call on unchanged. Patching classes anew would slow every step.
    """
    _install()
    outer = vars(_state).copy()
    _state.hooks = hooks
    try:
        yield
    finally:
        del _state.hooks
        vars(_state).update(outer)


def install_permanently(make_hooks: Callable[[], Hooks]) -> None:
    """Send all threads' calls to the hooks that `make_hooks` gives at the first of them."""
    _State.make_hooks = make_hooks
    _install()
