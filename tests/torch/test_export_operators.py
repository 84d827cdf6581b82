"""The source for each operator, against MXNet."""

from collections import defaultdict

import pytest
from both_backends import assert_close, on_mxnet, with_loss
from torch_cases import all_cases

import mxtrain as mt
from mxtrain.exporters.torch.module import new_module, predictor
from mxtrain.exporters.torch.source import Parameters, Source
from mxtrain.exporters.torch.table import ON_HOST
from mxtrain.exporters.tracing import Trace
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph

WITHOUT_SOURCE = ON_HOST | traits.HEAD | {"_foreach", "_while_loop", "_cond"}
FAMILIES = defaultdict(list)
for case in all_cases():
    if not {node.op for node in Graph.parse(case.symbol).nodes()} & WITHOUT_SOURCE:
        FAMILIES[case.name.split()[0]].append(case)


@pytest.mark.parametrize("cases", FAMILIES.values(), ids=FAMILIES)
def test_written_source_predicts_what_mxnet_does(cases):
    for case in cases:
        values, expected = with_loss(case)[1], on_mxnet(case)
        specs = {name: mt.Spec(values[name].shape, values[name].dtype) for name in case.inputs}
        params = {name: array for name, array in values.items() if name not in specs}
        parameters = Parameters(params, case.learnable, case.symbol.list_auxiliary_states(), ())
        source = Source([Trace.of_graph(Graph.parse(case.symbol))], specs, parameters, in_memory=False)
        for index, output in enumerate(predictor(source, new_module(source))(values)):
            tolerance = 5e-3 if case.dtypes[0] == "float16" else 1e-4
            assert_close(output, expected[f"prediction {index}"], case.name, tolerance)
