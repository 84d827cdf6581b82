"""What each rewrite gains on a net that needs it: the CPU time of a step without it, over the time with it."""

import argparse
import os
import statistics
import time
from unittest import mock

os.environ["OMP_WAIT_POLICY"] = "passive"  # A thread that spins while it waits would count as CPU time.

import gluon_nets
import mxnet as mx
import numpy as np
from gluon_nets import chain, normed
from mxnet.gluon import HybridBlock, model_zoo, nn

import mxtrain as mt
from mxtrain.backends.mxnet import rewrites
from mxtrain.graph import rules

S = mx.sym
IMAGES, FACES, TOKENS, STEPS, DIGITS = (8, 3, 96, 96), (8, 3, 56, 56), (16, 64, 32), (32, 35, 64), (128, 1, 28, 28)


class Excitation(HybridBlock):
    def __init__(self, filters):
        super().__init__()
        self.body = chain(*normed(filters // 4, 1, 1), nn.Activation("relu"), *normed(filters, 3, 1))
        self.gate = chain(nn.GlobalAvgPool2D(), nn.Conv2D(16, 1, activation="relu"), nn.Conv2D(filters, 1))

    def hybrid_forward(self, F, x):
        h = self.body(x)
        return x + F.broadcast_mul(h, F.sigmoid(self.gate(h)))


def excited():
    return chain(*normed(128, 3, 4), Excitation(128), Excitation(128), nn.GlobalAvgPool2D(), nn.Dense(10))


def resnext():
    """The layers of two ResNeXt units, with 32 groups of 4 and of 8 channels."""
    layers = [*normed(64, 3, 4)]
    for filters in (128, 256):
        grouped = nn.Conv2D(filters, 3, padding=1, groups=32, use_bias=False), nn.BatchNorm()
        layers += [*normed(filters, 1, 1), nn.Activation("relu"), *grouped, nn.Activation("relu"), *normed(256, 1, 1)]
    return chain(*layers, nn.GlobalAvgPool2D(), nn.Dense(10))


def shallow_face():
    stem = *normed(32, 3, 1), nn.PReLU(in_channels=32)
    return chain(*stem, gluon_nets.FaceUnit(64, 2), nn.GlobalAvgPool2D(), nn.Dense(10))


def traced(build, layer=None, formula=None):
    """A net as a Symbol, with one kind of layer written as a formula."""
    if layer is None:
        return S.SoftmaxOutput(build()(S.var("data")), name="softmax")
    with mock.patch.object(layer, "hybrid_forward", lambda self, F, x: formula(x)):
        return traced(build)


MOBILENET, TRANSFORMER = (gluon_nets.mobilenet,), (gluon_nets.transformer,)
BOUNDS = *MOBILENET, model_zoo.vision.mobilenet.RELU6, lambda x: S.minimum(S.maximum(x, 0), 6)
ERF = *TRANSFORMER, nn.GELU, lambda x: x * 0.5 * (1 + S.erf(x / 2**0.5))
TANH = *TRANSFORMER, nn.GELU, lambda x: x * 0.5 * (1 + S.tanh(0.79788456 * (x + 0.044715 * x**3)))

# The name of each rewrite's function: the net, the shape of a batch, and the Session's options, or None to predict.
TRIALS = {
    "_relu6": (MOBILENET, IMAGES, {}),
    "_as_clip": (BOUNDS, IMAGES, None),
    "_prelu": ((gluon_nets.face,), FACES, {}),
    "_gelu": (ERF, TOKENS, {}),
    "_cube": (TANH, TOKENS, {}),
    "_as_activation": (TANH, TOKENS, {}),
    "_layer_norm": (TRANSFORMER, TOKENS, {}),
    "_as_convolution": (TRANSFORMER, (8, 128, 32), {}),
    "_elementwise": ((excited,), IMAGES, {}),
    "_sum_of_rows": ((gluon_nets.lstm,), STEPS, None),
    "_split_rows": (TRANSFORMER, TOKENS, {}),
    "_join_rows": ((gluon_nets.lstm,), STEPS, None),
    "_pool_without_onednn": ((shallow_face,), FACES, {}),
    "_pool_first": ((gluon_nets.lenet,), DIGITS, {}),
    "pad_channels": ((gluon_nets.lenet,), DIGITS, {}),
    "_between_copies": ((resnext,), IMAGES, {}),
    "_stack_rows": ((gluon_nets.lenet,), DIGITS, {}),
    "can_fuse": (MOBILENET, IMAGES, None),
}


def without(name):
    if name == "pad_channels":
        return mock.patch.object(rewrites.channels, name, return_value={})
    if name == "can_fuse":
        return mock.patch.object(rewrites, name, return_value=False)
    matches = rules.Rule.matches
    return mock.patch.object(
        rules.Rule, "matches", lambda rule, facts: [] if rule.rewrite.__name__ == name else matches(rule, facts)
    )


def timed_step(clock, net, shape, options):
    session = mt.Session(traced(*net), {"data": shape}, optimizer=mt.Adam(), **options or {})
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal(shape, np.float32), rng.integers(10, size=shape[0])

    def step():
        start = clock()
        if options is None:
            session.predict(x)
        else:
            session.step((x, y))
        mx.nd.waitall()
        return clock() - start

    step()  # The first step binds the graph.
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewrites", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--wall", action="store_true", help="wall time, for a rewrite that puts more threads to work")
    args = parser.parse_args()
    clock = time.perf_counter if args.wall else time.process_time
    for name in args.rewrites:
        fast = timed_step(clock, *TRIALS[name])
        with without(name):
            slow = timed_step(clock, *TRIALS[name])
        print(f"{name}: {statistics.median(slow() / fast() for _ in range(15)):.2f}", flush=True)


if __name__ == "__main__":
    main()
