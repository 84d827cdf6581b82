"""A fused stretch of a graph gives the values and gradients of its operators one by one."""

import mxnet as mx
import numpy as np
import pytest
import torch
from mxnet import sym
from numpy.testing import assert_allclose

from mxtrain.backends.torch.arrays import device_of
from mxtrain.backends.torch.program import Translation
from mxtrain.graph.nodes import Graph

BATCH, HEADS, TIME, WIDTH = 2, 3, 5, 8
LENGTHS = [3, 0]  # The second row keeps no key.


def merged(name):
    return sym.var(name).reshape((0, 0, HEADS, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0))


def key_mask():
    kept = sym.broadcast_lesser(sym.arange(TIME).reshape((1, 1, -1)), sym.var("lengths").reshape((-1, 1, 1)))
    return kept.broadcast_axes(axis=1, size=TIME).repeat(HEADS, axis=0)


def excluded(scores, mask):
    return sym.where(mask, scores, sym.ones_like(scores) * -1e18)


def times_mask(scores):
    mask = key_mask()
    return sym.broadcast_mul(sym.softmax(excluded(scores, mask)), mask)


def added_by_head(scores):
    masked = sym.broadcast_add(scores.reshape((-4, -1, HEADS, 0, 0)), sym.var("bias"))
    return sym.softmax(masked).reshape((-3, 0, 0))


def with_lengths(scores):
    lengths = sym.var("lengths").reshape((-1, 1)).broadcast_axes(axis=1, size=TIME).repeat(HEADS, axis=0)
    return sym.softmax(scores, lengths.astype("int32"), use_length=True)


WEIGHTS = {
    "plain": sym.softmax,
    "scaled": lambda scores: sym.Dropout(sym.softmax(scores / 3 * 0.5, temperature=2), p=0),
    "where": lambda scores: sym.softmax(excluded(scores, key_mask())),
    "where, times the mask": times_mask,
    "added": lambda scores: sym.softmax((1 - key_mask()) * -30 + scores),
    "added by head": added_by_head,
    "lengths": with_lengths,
}


def by_products(weights):
    scores = sym.batch_dot(sym.contrib.div_sqrt_dim(merged("q")), merged("k"), transpose_b=True)
    return sym.batch_dot(weights(scores), merged("v")).reshape((-4, -1, HEADS, 0, 0))


def self_attention(weights):
    projections = sym.var("qkv")
    scores = sym.contrib.interleaved_matmul_selfatt_qk(projections, heads=HEADS)
    return sym.contrib.interleaved_matmul_selfatt_valatt(projections, weights(scores), heads=HEADS)


def cross_attention(weights):
    others = sym.var("kv")
    scores = sym.contrib.interleaved_matmul_encdec_qk(sym.var("queries"), others, heads=HEADS)
    return sym.contrib.interleaved_matmul_encdec_valatt(others, weights(scores), heads=HEADS)


SHAPES = {
    **dict.fromkeys("qkv", (BATCH, TIME, HEADS * WIDTH)),
    **{name: (TIME, BATCH, HEADS * WIDTH * parts) for name, parts in [("queries", 1), ("kv", 2), ("qkv", 3)]},
    "bias": (1, HEADS, TIME, TIME),
    "scores": (4, 3, 5),
    "image": (4, 3, 5, 5),
    **dict.fromkeys(["gamma", "beta", "mean", "var"], (3,)),
}


def run(symbol, fused, given):
    translation = Translation(Graph.parse(symbol), {}, fused=fused)
    random = np.random.default_rng(0)
    values = {name: random.uniform(0.1, 1, shape) for name, shape in SHAPES.items()} | {"lengths": LENGTHS} | given
    inputs = [torch.tensor(values[name], dtype=torch.float32, device=device_of(0)) for name in translation.inputs]
    leaves = [
        tensor.requires_grad_() for name, tensor in zip(translation.inputs, inputs) if name not in ("mean", "var")
    ]
    [output] = translation(inputs, training=True, card=0, faults=[])
    grads = torch.autograd.grad(output.sin().sum(), leaves, materialize_grads=True)
    return {step.node.op for step in translation.steps}, [t.detach().cpu().numpy() for t in (output, *grads, *inputs)]


def compare(symbol, **given):
    """Returns the operators that were fused away."""
    (left, found), (every, expected) = run(symbol, True, given), run(symbol, False, given)
    for own, wanted in zip(found, expected, strict=True):
        assert_allclose(own, wanted, 1e-4, 2e-5)
    return every - left


@pytest.mark.parametrize("form", [by_products, self_attention, cross_attention])
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_attention(form, weights):
    assert "softmax" in compare(form(weights))


def test_a_row_that_is_masked_with_minus_infinity_throughout_is_nan():
    bias = np.zeros(SHAPES["bias"])
    bias[0, 0, 0] = -np.inf
    assert np.isnan(run(by_products(added_by_head), True, {"bias": bias})[1][0][:, 0, 0]).all()


@pytest.mark.parametrize(
    "weights",
    [
        lambda scores: sym.softmax(scores, axis=1),
        lambda scores: sym.softmax(scores) + sym.softmax(scores * 2),
        lambda scores: sym.broadcast_mul(sym.softmax(scores), key_mask() * 2),
        lambda scores: sym.softmax(sym.where(key_mask(), scores, sym.ones_like(scores) * -2)),
    ],
)
def test_what_only_looks_like_attention_is_left(weights):
    assert "softmax" not in compare(by_products(weights))


@pytest.mark.parametrize(("axis", "labels"), [(-1, (4, 3)), (1, (4, 5))])
def test_cross_entropy(axis, labels):
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss(axis=axis)(sym.var("scores"), sym.var("label"))
    assert compare(loss, label=np.random.default_rng(0).integers(3, size=labels)) == {"pick", "log_softmax"}


def test_batch_norm_keeps_the_biased_variance():
    names = [sym.var(name) for name in ("image", "gamma", "beta", "mean", "var")]
    net, image = sym.BatchNorm(*names, fix_gamma=False, momentum=0.7), np.random.default_rng(1).random(SHAPES["image"])
    compare(net)
    variance = run(net, True, {"image": image, "var": np.ones(3)})[1][-1]
    assert_allclose(variance, 0.7 + 0.3 * image.var((0, 2, 3)), 1e-6)


@pytest.mark.parametrize("bounds", [(0, 6), (-0.1, 0), (-3.3, 0.7)])
def test_clip_passes_the_gradient_on_its_bounds_and_none_just_outside(bounds):
    low, high = np.float32(bounds)
    outside = np.nextafter([low, high], np.float32([-9, 9])) + np.float32([-1e-30, 1e-30])
    x = np.float32([low, high, (low + high) / 2, *outside, -np.inf, np.inf])
    _, (output, gradient, _) = run(sym.clip(sym.var("x"), *bounds), True, {"x": x})
    np.testing.assert_array_equal(output, x.clip(low, high))
    assert_allclose(gradient, np.cos(output) * [1, 1, 1, 0, 0, 0, 0], 1e-6)


def test_an_option_named_like_a_setting_of_the_pass_keeps_its_value(gpu):
    scores, offsets, anchors = [[[0.1], [0.9]]], [[1, 1, 1, 1]], [[[0.2, 0.2, 0.6, 0.6]]]
    net = mx.sym.contrib.MultiBoxDetection(*map(mx.sym.var, "abc"), variances=(0.5, 0.25, 0.1, 0.1))
    found, expected = (
        net.eval(context, **{name: mx.nd.array(x, context) for name, x in zip("abc", (scores, offsets, anchors))})[0]
        for context in (gpu, mx.cpu())
    )
    np.testing.assert_allclose(found.asnumpy(), expected.asnumpy(), atol=1e-6)
