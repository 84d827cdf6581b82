"""MXNet's own checks and inference of shapes and dtypes, so that a card refuses and returns what MXNet would."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
import torch
from mxnet.base import _LIB, c_str_array, check_call

from mxtrain.arrays import Shape
from mxtrain.backends.torch.arrays import DTYPE_CODES, DTYPES
from mxtrain.runtime.gpus import OperatorError


class Form(NamedTuple):
    """None stands for what can't be inferred, such as a shape that depends on values."""

    shape: Shape | None
    dtype: torch.dtype | None


class Forms(NamedTuple):
    arguments: list[Form]
    outputs: list[Form]
    states: list[Form]


def _shapes(symbol: mx.sym.Symbol, given: Mapping[str, Sequence[int]]) -> list[list[Shape | None]]:
    ends = [0, *itertools.accumulate(map(len, given.values()))]
    sizes = [size for shape in given.values() for size in shape]
    pointer = ctypes.POINTER(ctypes.c_int)
    groups = [(ctypes.c_uint(), pointer(), ctypes.POINTER(pointer)()) for _ in Forms._fields]
    results = [ctypes.byref(part) for group in groups for part in group]
    described = (
        len(given),
        c_str_array(list(given)),
        (ctypes.c_uint * len(ends))(*ends),
        (ctypes.c_int * len(sizes))(*sizes),
    )
    check_call(_LIB.MXSymbolInferShapePartialEx(symbol.handle, *described, *results, ctypes.byref(ctypes.c_int())))
    unknown = -1 if mx.util.is_np_shape() else 0

    def known(axes: int, data: Sequence[int]) -> Shape | None:
        return None if axes <= unknown or unknown in data[:axes] else tuple(data[:axes])

    return [[known(axes[index], data[index]) for index in range(count.value)] for count, axes, data in groups]


def _dtypes(symbol: mx.sym.Symbol, given: Mapping[str, torch.dtype]) -> list[list[torch.dtype | None]]:
    codes = (ctypes.c_int * len(given))(*[DTYPE_CODES[dtype] for dtype in given.values()])
    groups = [(ctypes.c_uint(), ctypes.POINTER(ctypes.c_int)()) for _ in Forms._fields]
    results = [ctypes.byref(part) for group in groups for part in group]
    described = len(given), c_str_array(list(given)), codes
    check_call(_LIB.MXSymbolInferTypePartial(symbol.handle, *described, *results, ctypes.byref(ctypes.c_int())))
    return [[DTYPES.get(code) for code in found[: count.value]] for count, found in groups]


def infer(symbol: mx.sym.Symbol, shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, torch.dtype]) -> Forms:
    """Raises MXNet's error if the given variables don't fit the Symbol."""
    groups = zip(_shapes(symbol, shapes), _dtypes(symbol, dtypes), strict=True)
    return Forms(*[list(map(Form, *group)) for group in groups])


def output_forms(symbol: mx.sym.Symbol, names: Sequence[str], given: Sequence[tuple[Shape, torch.dtype]]) -> list[Form]:
    shapes, dtypes = zip(*given) if given else ((), ())
    return infer(symbol, dict(zip(names, shapes, strict=True)), dict(zip(names, dtypes, strict=True))).outputs


def conformed(tensor: torch.Tensor, form: Form, what: str) -> torch.Tensor:
    """A result in the dtype and with the axes that MXNet gives it."""
    shape, dtype = form
    if tensor.dtype != dtype and dtype is not None:
        tensor = tensor.to(dtype)
    if tensor.shape != shape and shape is not None:
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise OperatorError(f"{what} gave the shape {tuple(tensor.shape)} on PyTorch, but MXNet gives {shape}.")
        tensor = tensor.reshape(shape)
    return tensor
