"""Typed options and the table of traits, against MXNet's own registry of operators."""

import math
import re
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import mxtrain
from mxtrain.graph import options, rnn, traits
from mxtrain.graph.nodes import Graph, Node, op
from mxtrain.runtime import private


def test_every_name_in_the_traits_is_an_operators_own():
    assert len(traits.TABLE) > 200
    assert traits.TABLE.keys() - set(private.own_operator_names()) == set()


def test_every_trait_has_an_operator():
    assert [name for name, value in vars(traits).items() if name.isupper() and value == set()] == []


def test_the_samplers_are_the_operators_that_are_named_so():
    named = re.compile(r"_(random(?!_pdf)|sample|image_random)_")
    assert {name for name in private.own_operator_names() if named.match(name)} <= traits.SAMPLER


@pytest.mark.parametrize(
    ("operator", "key", "text", "expected"),
    [
        ("Convolution", "kernel", "(3L, 3L)", (3, 3)),
        ("Convolution", "kernel", "[3,3]", (3, 3)),
        ("Convolution", "kernel", "3", (3,)),
        ("Convolution", "stride", None, ()),
        ("Convolution", "num_group", "2L", 2),
        ("Convolution", "layout", "None", None),
        ("BatchNorm", "fix_gamma", None, True),
        ("BatchNorm", "fix_gamma", "false", False),
        ("BatchNorm", "fix_gamma", "0", False),
        ("BatchNorm", "fix_gamma", "FALSE", False),
        ("BatchNorm", "momentum", None, 0.9),
        ("BatchNorm", "eps", None, 1e-3),
        ("LeakyReLU", "act_type", None, "leaky"),
        ("clip", "a_max", "inf", math.inf),
        ("sort", "axis", None, -1),
        ("sort", "axis", "None", None),
        ("softmax", "temperature", "None", 1),
        ("slice", "end", "(None, 2)", (None, 2)),
        ("_contrib_MultiBoxDetection", "variances", None, (0.1, 0.1, 0.2, 0.2)),
        ("_contrib_SyncBatchNorm", "key", "12", "12"),
        ("_npi_concatenate", "axis", None, 0),
        ("_npi_concatenate", "axis", "None", None),
        ("_npi_norm", "ord", "-inf", -math.inf),
        ("Custom", "sizes", "[1, 2]", (1, 2)),
        ("null", "__lr_mult__", "0.5", 0.5),
        ("relu", "axis", None, None),
    ],
)
def test_an_option_has_its_type_and_default(operator, key, text, expected):
    value = Node(operator, "", {} if text is None else {key: text}).option(key)
    assert (value, type(value)) == (expected, type(expected))


def test_an_option_follows_changes_to_its_text():
    node = op("Dropout").node
    assert node.option("p") == 0.5
    node.options["p"] = "0.25"
    assert node.option("p") == 0.25


def test_every_default_in_the_schema_is_of_its_kind():
    for operator in private.own_operator_names():
        for key, field in options.schema(operator).items():
            kind = (int, float) if field.kind is float else field.kind
            assert field.default is None or isinstance(field.default, kind), (operator, key)


def test_every_option_that_the_package_reads_is_some_operators():
    """A misspelt one would read as None."""
    known = {key for operator in private.own_operator_names() for key in options.schema(operator)}
    source = "".join(path.read_text() for path in Path(mxtrain.__file__).parent.rglob("*.py"))
    read = set(re.findall(r"""\.(?:option|entries|number|axis)\(["']([a-z]\w*)["']""", source))
    assert len(read) > 100
    assert read - known == set()


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh"])
def test_an_rnns_pieces_lie_where_mxnets_own_cell_unpacks_them(mode):
    cell = mx.rnn.FusedRNNCell(4, num_layers=2, mode=mode, bidirectional=True, prefix="")
    symbol, _ = cell.unroll(2, mx.sym.var("data"), layout="TNC", merge_outputs=True)
    [node] = [node for node in Graph.parse(symbol).nodes() if node.op == "RNN"]
    pieces = rnn.pieces(node, 3)
    vector = np.arange(pieces[-1].stop, dtype=np.float32)
    unpacked = cell.unpack_weights({"parameters": mx.nd.array(vector)})
    for piece in pieces:
        (level, backward), (kind, side) = divmod(piece.cell, 2), piece.name.split("_")
        names = [f"{'lr'[backward]}{level}_{side[0]}2h{gate}_{kind}" for gate in cell._gate_names]
        expected = np.concatenate([unpacked[name].asnumpy() for name in names])
        assert np.array_equal(vector[piece.start : piece.stop].reshape(piece.shape), expected)
