"""Each operator's translation, over the table of cases."""

from collections import defaultdict

import mxnet as mx
import pytest
import torch
from both_backends import assert_close, on_mxnet, on_torch, run_on_torch
from torch_cases import all_cases

from mxtrain.backends.torch.operators import OPERATORS
from mxtrain.exporters.torch.table import ON_HOST
from mxtrain.graph.kinds import always_random
from mxtrain.graph.nodes import Graph, Node

CASES = all_cases()
nd = mx.nd
# The operators that only imperative code calls, or whose shapes a Session can't infer
IMPERATIVE = {
    "_contrib_boolean_mask": lambda x: nd.contrib.boolean_mask(x, x[0] > 0),
    "_grad_add": lambda x: nd._internal._grad_add(x, x),
    "_linalg_slogdet": lambda x: nd.concat(*nd.linalg.slogdet(x), dim=0),
    "_scatter_set_nd": lambda x: nd._internal._scatter_set_nd(x, x[:1] * 2, nd.ones((1, 1)), x.shape, out=x),
    "_slice_assign": lambda x: nd._internal._slice_assign(x, x[1:], (0,), (2,)),
    "_slice_assign_scalar": lambda x: nd._internal._slice_assign_scalar(x, 7, (0, 1), (2, 2)),
    "_zeros_without_dtype": lambda x: (mx.sym._internal._zeros_without_dtype(shape=x.shape) + mx.sym.var("x")).eval(
        x=x
    )[0],
    "all_finite": lambda x: nd.all_finite(x / 0),
    "multi_all_finite": lambda x: nd.multi_all_finite(x, x, num_arrays=2),
    "multi_lars": lambda x: nd.multi_lars(x[0], x[1].abs(), x[2].abs(), x[0].abs(), eta=0.1, eps=0.01),
    "multi_sum_sq": lambda x: nd.multi_sum_sq(x, x[0], num_arrays=2),
}


def operators(case):
    return frozenset(node.op for node in Graph.parse(case.symbol).nodes())


def families(without=frozenset()):
    """A test for the cases of each operator. One for each case would take longer to set up than to run."""
    grouped = defaultdict(list)
    for case in CASES:
        if not operators(case) & without:
            grouped[case.name.split()[0]].append(case)
    return pytest.mark.parametrize("cases", grouped.values(), ids=grouped)


def tolerance(case):
    return 5e-3 if case.dtypes[0] == "float16" else 1e-4


def test_every_operator_has_a_case():
    covered = set().union(*map(operators, CASES))
    # These are in test_translation.py.
    samplers = {name for name in OPERATORS if always_random(Node(name, ""))}
    elsewhere = samplers | {"_contrib_SparseEmbedding", "_square_sum"} | set(IMPERATIVE)
    numpy = {name for name in OPERATORS if name.startswith("_np")}  # In context/test_numpy.py
    assert set(OPERATORS) - covered - numpy == elsewhere - numpy


@families()
def test_values_gradients_and_running_statistics_are_mxnets(cases):
    for case in cases:
        found = on_torch(case)
        for name, expected in on_mxnet(case).items():
            assert_close(found[name], expected, f"{name} of {case.name}", tolerance(case))


@families(without=ON_HOST | {"CTCLoss"})  # PyTorch has no CTC loss for the meta device.
def test_on_the_meta_device(cases):
    for case in cases:
        expected = {name: (tensor.shape, tensor.dtype, True) for name, tensor in run_on_torch(case).items()}
        found = {
            name: (tensor.shape, tensor.dtype, tensor.is_meta) for name, tensor in run_on_torch(case, "meta").items()
        }
        assert found == expected, case.name


@families()
def test_under_autocast(cases):
    for case in [case for case in cases if case.dtypes[0] == "float32"]:
        expected = run_on_torch(case)
        with torch.autocast("cpu", torch.bfloat16):
            found = run_on_torch(case)
        assert all(found[name].dtype == torch.float32 for name in found if name.startswith("gradient"))
        assert_close(*[results["prediction 0"].double().numpy() for results in (found, expected)], case.name, 0.05)


@pytest.mark.parametrize("name", IMPERATIVE)
def test_imperative_operators_give_mxnets_values(name, gpu):
    results = []
    for context in gpu, mx.cpu():
        with context:
            results.append(IMPERATIVE[name](nd.array([[1, -2, 3], [0, 5, 6], [7, 8, -9]])).asnumpy())
    assert_close(*results)
