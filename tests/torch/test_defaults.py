"""The table's functions repeat MXNet's defaults, since `export_torch` copies them into users' source."""

import inspect
import math

import mxnet as mx
import pytest
import torch

import mxtrain as mt
from mxtrain.backends.torch import calls
from mxtrain.backends.torch.registry import REGISTERED
from mxtrain.graph.options import schema

# What a function has in place of MXNet's None, other than 0 or an empty value
STAND_INS = {"dtype": ("float32", "int32"), "p_value": (2,)}
STAND_INS |= {"lstm_state_clip_min": (-math.inf,), "lstm_state_clip_max": (math.inf,)}
OF_THE_PASS = {"training", "device", "card", "faults", "layer"}


def keywords():
    for operator, function in calls.TABLE.items():
        for parameter in () if inspect.isbuiltin(function) else inspect.signature(function).parameters.values():
            if parameter.kind is parameter.KEYWORD_ONLY and parameter.name not in OF_THE_PASS:
                yield operator, function, parameter


def test_keyword_defaults_and_types_are_mxnets():
    fields = [(operator, parameter, schema(operator).get(parameter.name)) for operator, _, parameter in keywords()]
    assert len(fields) > 500
    for operator, parameter, field in fields:
        if field is None:
            continue
        kind = {"tuple": tuple, "bool": bool, "str": str}.get(parameter.annotation.split("[")[0].split()[0], float)
        assert field.kind in (kind, object), (operator, parameter)
        if parameter.default is parameter.empty:
            assert not any(field.default if kind is tuple and field.default else [field.default]), (operator, parameter)
        elif field.default is None:
            assert not parameter.default or parameter.default in STAND_INS[parameter.name], (operator, parameter)
        else:
            assert parameter.default == field.default, (operator, parameter)


def test_each_keyword_is_an_option_of_one_of_the_functions_operators():
    unknown = {(function, parameter.name) for _, function, parameter in keywords()}
    unknown -= {(function, key) for operator, function in calls.TABLE.items() for key in schema(operator)}
    assert unknown == {(calls.TABLE["_arange"], "shape")}  # The translation works it out.


@pytest.mark.parametrize("annotated", [False, True])
def test_a_registered_function_gets_the_stated_options_as_they_are_written(annotated, monkeypatch):
    seen = []

    def plain(data, *, axis=None, keepdims=False, exclude="not stated"):
        seen.append((axis, keepdims, exclude))
        return data.sum(axis, keepdim=bool(keepdims))

    def typed(data, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude="not stated"):
        return plain(data, axis=axis, keepdims=keepdims, exclude=exclude)

    monkeypatch.setitem(REGISTERED, "sum", typed if annotated else plain)
    module = mt.to_torch(mx.sym.sum(mx.sym.var("x"), axis=1, keepdims=1), {}, {"x": (2, 3)})
    assert module(torch.ones(2, 3)).tolist() == [[3], [3]]
    assert repr(seen[-1]) == repr(((1,), True, "not stated") if annotated else (1, 1, "not stated"))
