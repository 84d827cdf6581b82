"""Each operator's translation, over the table of cases."""

from collections import defaultdict

import pytest
import torch
from both_backends import assert_close, on_mxnet, on_torch, run_on_torch, with_loss
from torch_cases import all_cases

import mxtrain as mt
from mxtrain.backends.torch.operators import OPERATORS, host
from mxtrain.exporters.torch.model import build
from mxtrain.exporters.torch.module import as_module
from mxtrain.exporters.torch.source import run_source, write_source
from mxtrain.graph.heads import LABELLED, MAKE_LOSS
from mxtrain.graph.kinds import always_random
from mxtrain.graph.nodes import Graph, Node

CASES = all_cases()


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
    elsewhere = samplers | {"Custom", "_contrib_SparseEmbedding", "_square_sum"}
    assert {*OPERATORS, *host.OPERATORS} - covered == elsewhere


@families()
def test_values_gradients_and_running_statistics_are_mxnets(cases):
    for case in cases:
        found = on_torch(case)
        for name, expected in on_mxnet(case).items():
            assert_close(found[name], expected, f"{name} of {case.name}", tolerance(case))


@families(without=host.OPERATORS | {"CTCLoss"})  # PyTorch has no CTC loss for the meta device.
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


@families(without=host.OPERATORS | LABELLED | MAKE_LOSS)
def test_written_source_computes_what_the_module_does(cases):
    for case in cases:
        values = with_loss(case)[1]
        specs = {name: mt.Spec(values[name].shape, values[name].dtype) for name in case.inputs}
        model = build(Graph.parse(case.symbol), specs, values, case.learnable)
        expected = as_module(model)(*[torch.tensor(values[name]) for name in model.inputs])
        found = run_source(write_source(model, "model.npz"), model)(values)
        for output, wanted in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
            assert_close(output, wanted.detach().numpy(), case.name, 1e-6)
