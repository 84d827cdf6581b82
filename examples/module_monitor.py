"""A stock `Module.fit` script. The only change is `mt.Monitor` where `mx.mon.Monitor` stood."""

import logging

import mxnet as mx
import numpy as np

import mxtrain as mt

logging.basicConfig(level=logging.INFO, format="%(message)s")
mx.random.seed(0)

points = np.random.default_rng(0).normal(size=(2000, 2))
inside = np.hypot(*points.T) < 1.2

net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=32, name="fc1")
net = mx.sym.Activation(net, act_type="relu", name="relu1")
net = mx.sym.FullyConnected(net, num_hidden=2, name="fc2")
net = mx.sym.SoftmaxOutput(net, name="softmax")

mx.mod.Module(net).fit(
    mx.io.NDArrayIter(points, inside.astype("float32"), batch_size=50),
    num_epoch=4,
    initializer=mx.init.Xavier(),
    optimizer_params={"learning_rate": 0.1, "momentum": 0.9},
    monitor=mt.Monitor(80, pattern=".*weight|relu1"),
)
