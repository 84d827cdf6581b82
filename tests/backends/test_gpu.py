"""The changes to a graph for a GPU, made on a CPU."""

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batch, mlp, session

from mxtrain.backends.mxnet import lowering
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Setting


def block(loss, outputs=3):
    net = mx.gluon.nn.Dense(outputs, prefix="fc_")
    return {"net": net, "loss": loss, "default_initializer": mx.init.Normal(1)}


def visible_loss():
    return S.MakeLoss(S.sum(S.FullyConnected(S.var("data"), num_hidden=1, name="fc"), axis=1) * -3)


NETS = {
    "softmax": lambda: {"net": mlp(dropout=0.5)},
    "valid": lambda: {"net": mlp(normalization="valid", use_ignore=True, ignore_label=0)},
    "cross-entropy": lambda: block(mx.gluon.loss.SoftmaxCELoss()),
    "squares": lambda: block(mx.gluon.loss.L2Loss(weight=3), 1),
    "visible": lambda: {"net": visible_loss()},
}


@pytest.mark.parametrize("name", NETS)
def test_a_step_gives_the_same_results(name, monkeypatch):
    data, results = batch()[: 1 if name == "visible" else 2], []
    for on_device in "01":
        monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", on_device)
        trained = session(**NETS[name](), context="cpu")
        result = trained.step(data)
        results.append({"loss": np.array(result.loss), "output": result.outputs[0], **trained.grads})
    assert_close(*results, 1e-6)


def test_dropout_uses_mxnets_generator_and_keeps_its_name():
    graph = Graph.parse(mlp(dropout=0.5))
    lowering.prepare_for_gpu(graph, Setting({}, {}))
    assert graph.symbol().attr_dict()["drop"] == {"p": "0.5", "cudnn_off": "True"}
