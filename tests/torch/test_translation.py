"""The Translation itself: errors, watching, memory, CustomOps and registered operators."""

import types
import weakref

import mxnet as mx
import numpy as np
import pytest
import torch
from both_backends import gradients, translate
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import mxtrain as mt
from mxtrain.backends.torch import calls, registry
from mxtrain.graph.nodes import Graph, op, variable

X = mx.sym.var("x")


def translated(symbol, **shapes):
    return translate(Graph.parse(symbol), shapes)


def watching(after):
    return types.SimpleNamespace(before=lambda node, inputs: None, after=after)


def ones_for(symbol, device="cpu", **shapes):
    arguments, _, states = symbol.infer_shape(**shapes)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    return {name: torch.ones(shape, device=device) for name, shape in zip(names, arguments + states)}


@pytest.fixture
def own_registry():
    before = dict(registry.REGISTERED)
    yield
    registry.REGISTERED.clear()
    registry.REGISTERED.update(before)


def test_importing_mxtrain_does_not_import_torch(python):
    code = "import sys; from mxtrain import *; import mxtrain.commands.convert; print('torch' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"


def test_the_gluon_zoo_has_no_operator_without_a_translation():
    names = ("alexnet", "densenet121", "inceptionv3", "mobilenet0.25", "mobilenetv2_0.25", "resnet18_v2", "vgg11_bn")
    for name in (*names, "squeezenet1.1"):
        nodes = Graph.parse(mx.gluon.model_zoo.vision.get_model(name)(X)).nodes()
        assert all(node.is_variable or calls.function_of(node) for node in nodes)


def test_an_error_names_the_layer_and_its_inputs():
    net = translated(mx.sym.FullyConnected(X, num_hidden=2, no_bias=True, name="fc"))
    with pytest.raises(mt.InputError, match=r"Layer 'fc' \(FullyConnected\).*\(4, 3\) float32, \(2, 5\) float32"):
        net({"x": torch.ones(4, 3), "fc_weight": torch.ones(2, 5)})


def test_options_in_old_spellings():
    pooled = op("Pooling", variable("x"), kernel="(2L, 2L)", stride="[2,2]", pad=" (0, 0)", global_pool="false")
    graph = Graph([op("clip", op("tile", pooled, reps="2"), a_min="-inf", a_max="7.0")])
    [output] = translate(graph, {})({"x": torch.arange(16.0).reshape(1, 1, 4, 4)})
    assert output.tolist() == [[[[5, 7, 5, 7], [7, 7, 7, 7]]]]


def test_a_watcher_sees_each_node_and_the_gradient_of_its_own_output():
    copy = mx.sym.identity(X * 2, name="copy")
    first, _ = mx.sym.split(copy, 2, axis=0, name="halves")
    net = mx.sym.Group([mx.sym.MakeLoss(first * 3), mx.sym.MakeLoss(copy.get_children())])
    seen, grads, x = {}, {}, torch.tensor([1.0, 2.0], requires_grad=True)

    def watch(node, outputs):
        seen[node.name] = [output.tolist() for output in outputs]
        outputs[0].register_hook(lambda grad: grads.update({node.name: grad.tolist()}))

    [found] = gradients(translated(net)({"x": x}, True, [watching(watch)]), [x])
    assert (seen["copy"], seen["halves"], len(seen)) == ([[2, 4]], [[2], [4]], 6)
    assert (grads["copy"], found.tolist()) == ([3, 0], [8, 2])


def test_tensors_are_freed_after_their_last_use():
    net, made, alive = X, [], []
    for _ in range(6):
        net = mx.sym.tanh(net)

    def watch(node, outputs):
        made.append(weakref.ref(outputs[0]))
        alive.append(sum(reference() is not None for reference in made))

    translated(net)({"x": torch.ones(3)}, watchers=[watching(watch)])
    assert max(alive) == 2


def test_a_step_makes_no_tensor_on_the_host():
    class Devices(TorchDispatchMode):
        def __torch_dispatch__(self, function, kinds, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            found.update(item.device.type for item in (*arguments, result) if isinstance(item, torch.Tensor))
            return result

    block = mx.gluon.model_zoo.vision.resnet18_v1(classes=3, thumbnail=True)
    net = mx.sym.SoftmaxOutput(mx.sym.Dropout(block(X)), use_ignore=True, normalization="valid", name="head")
    variables, found = ones_for(net, "meta", x=(2, 3, 8, 8)), set()
    sources = [variables[name].requires_grad_() for name in net.list_arguments() if name.endswith("weight")]
    translation = translated(net)
    with Devices():
        gradients(translation(variables, training=True), sources)
    assert found == {"meta"}


def test_a_head_ignores_the_gradient_from_above_unless_it_has_out_grad():
    for out_grad, factor in [(False, 1), (True, 5)]:
        net = mx.sym.MakeLoss(5 * mx.sym.SoftmaxOutput(X, mx.sym.var("y"), out_grad=out_grad))
        x = torch.zeros(1, 2, requires_grad=True)
        [found] = gradients(translated(net)({"x": x, "y": torch.ones(1)}, True), [x])
        assert found.tolist() == [[0.5 * factor, -0.5 * factor]]


def test_heads_and_indices_keep_float32_under_autocast():
    scores = mx.sym.FullyConnected(X, num_hidden=1001, no_bias=True, name="fc")
    net = mx.sym.Group([mx.sym.SoftmaxOutput(scores, mx.sym.var("y")), scores.argmax(axis=1)])
    weight = torch.zeros(1001, 2)
    weight[999] = 1
    variables = {"x": torch.ones(1, 2), "y": torch.tensor([999.0]), "fc_weight": weight.requires_grad_()}
    with torch.autocast("cpu", torch.bfloat16):
        outputs = translated(net)(variables, True)
    assert (outputs[0].dtype, outputs[1].item()) == (torch.float32, 999)
    assert gradients(outputs, [weight])[0][:, 0].argmin() == 999


def test_running_statistics_move_only_in_training_and_take_the_biased_variance():
    net = mx.sym.BatchNorm(X, momentum=0.75, name="bn")
    variables = ones_for(net, x=(2, 1)) | {"x": torch.tensor([[99.0], [103.0]])}
    translated(net)(variables)
    assert (variables["bn_moving_mean"].item(), variables["bn_moving_var"].item()) == (1, 1)
    translated(net)(variables, training=True)
    assert (variables["bn_moving_mean"].item(), variables["bn_moving_var"].item()) == (26, 1.75)


@pytest.mark.parametrize("backend", ["mxnet", "torch"])
def test_a_step_sets_a_fixed_gamma_to_one(backend):
    net = mx.sym.MakeLoss(mx.sym.BatchNorm(X, name="bn").square())
    session = mt.Session(net, {"x": (2, 2)}, optimizer=mt.SGD(0.1), backend=backend)
    session.params["bn_gamma"] = np.array([0.5, 3])
    session.step({"x": np.eye(2)})
    assert session.params["bn_gamma"].asnumpy().tolist() == [1, 1]


def test_operators_for_sparse_arrays_take_dense_ones():
    rows = op("_contrib_SparseEmbedding", variable("x"), variable("w"), input_dim=3, output_dim=2)
    translation = translate(Graph([op("_square_sum", rows, axis=1, keepdims=True)]), {})
    weight = torch.arange(6.0).reshape(3, 2).requires_grad_()
    outputs = translation({"x": torch.tensor([2.0, 1.0, 2.0]), "w": weight})
    assert outputs[0].tolist() == [[41], [13], [41]]
    assert gradients(outputs, [weight])[0].tolist() == [[0, 0], [4, 6], [16, 20]]


def test_dropout():
    def dropped(training, **options):
        return translated(mx.sym.Dropout(X, p=0.75, **options))({"x": torch.ones(200, 20)}, training)[0]

    torch.manual_seed(0)
    assert dropped(False).eq(1).all()
    for output in (dropped(True), dropped(False, mode="always"), dropped(True, axes=(1,))):
        assert set(output.unique().tolist()) == {0, 4} and abs(output.mean() - 1) < 0.3
    assert output.std(1).eq(0).all()


def test_an_rnn_drops_out_between_its_layers_in_training_only():
    net = mx.sym.RNN(X, mode="gru", state_size=8, num_layers=2, p=0.5, name="rnn")
    variables = {name: torch.rand(tensor.shape) / 4 for name, tensor in ones_for(net, x=(3, 2, 4)).items()}
    first, second, third = [translated(net)(variables, training)[0] for training in (False, False, True)]
    assert torch.equal(first, second) and not torch.allclose(first, third) and third.ne(0).all()


@pytest.mark.parametrize(
    "build, mean, deviation",
    [
        (lambda: mx.sym.random.uniform(1, 4, shape=(4000,)), 2.5, 0.866),
        (lambda: mx.sym.random.normal(1, 4, shape=(0,)) + X * 0, 1, 4),
        (lambda: mx.sym.random.randint(0, 2, shape=(4000,)), 0.5, 0.5),
        (lambda: mx.sym.random.uniform_like(X, 1, 4), 2.5, 0.866),
        (lambda: mx.sym.random.normal_like(X, 1, 4), 1, 4),
        (lambda: mx.sym.random.uniform(X, X * 4, shape=(2,)), 2.5, 0.866),
        (lambda: mx.sym.random.normal(X, X * 4), 1, 4),
        (lambda: mx.sym.shuffle(mx.sym.arange(4000) / 4000).slice_axis(0, 0, 2000), 0.5, 0.289),
    ],
)
def test_samplers_have_their_distributions(build, mean, deviation):
    torch.manual_seed(0)
    net = build()
    [output] = translated(net, x=(4000,))({"x": torch.ones(4000)})
    assert output.shape == net.infer_shape(**dict.fromkeys(net.list_arguments(), (4000,)))[1][0]
    assert abs(output.float().mean() - mean) < deviation / 10 and abs(output.float().std() - deviation) < deviation / 10


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(4, 9), st.sampled_from(["max", "avg"]))
def test_full_pooling_keeps_every_window_that_mxnet_does(kernel, stride, pad, size, kind):
    pad = min(pad, kernel - 1)
    window = {"kernel": (kernel,), "stride": (stride,), "pad": (pad,), "pooling_convention": "full"}
    net, values = mx.sym.Pooling(X, pool_type=kind, **window), np.random.default_rng(0).normal(size=size)
    [output] = translated(net)({"x": torch.tensor(values).reshape(1, 1, -1)})
    assert output.shape == net.infer_shape(x=(1, 1, size))[1][0]
    for index, start in enumerate(range(-pad, size, stride)[: output.shape[2]]):
        inside = values[max(start, 0) : start + kernel]
        wanted = inside.max() if kind == "max" else inside.sum() / (min(start + kernel, size + pad) - start)
        assert output[0, 0, index].item() == pytest.approx(wanted)


@given(st.tuples(*[st.none() | st.integers(-6, 5)] * 2), st.sampled_from([None, 2, -1, -2]))
def test_slices_follow_numpy(bounds, step):
    graph = Graph([op("slice", variable("x"), begin=bounds[:1], end=bounds[1:], step=(step,))])
    assert translate(graph, {})({"x": torch.arange(6)})[0].tolist() == list(range(6))[slice(*bounds, step)]


class Scale(mx.operator.CustomOp):
    """Multiplies and counts its training passes. Its backward pass is not the derivative, and needs the forward's."""

    def __init__(self, factor):
        self.factor = factor

    def forward(self, is_train, req, in_data, out_data, aux):
        self.seen = in_data[0].copy()
        self.assign(out_data[0], req[0], in_data[0] * self.factor)
        aux[0][:] += is_train

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * self.seen)


@mx.operator.register("translation_scale")
class ScaleProperties(mx.operator.CustomOpProp):
    def __init__(self, factor):
        super().__init__()
        self.factor = float(factor)

    def list_auxiliary_states(self):
        return ["count"]

    def infer_shape(self, shapes):
        return shapes[:1], shapes[:1], [(1,)]

    def create_operator(self, context, shapes, dtypes):
        return Scale(self.factor)


def test_a_custom_op_runs_on_the_host_with_its_own_backward_and_states():
    net = mx.sym.Custom(X, factor=3, op_type="translation_scale", name="own")
    translation, count = translated(mx.sym.MakeLoss(net * 2)), torch.zeros(1)
    for _ in range(2):  # Two passes are open at once, and each backward pass gets its own forward's values.
        inputs = [torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([5.0, 7.0], requires_grad=True)]
        passes = [translation({"x": x, "own_count": count}, training=True) for x in inputs]
        assert [output.tolist() for output in passes[0]] == [[6, 12]]
        assert [gradients(outputs, [x])[0].tolist() for outputs, x in zip(passes, inputs)] == [[2, 4], [10, 14]]
    translation({"x": torch.ones(3), "own_count": count})
    assert count.item() == 4


def test_registered_operators(own_registry):
    @mt.register_torch_operator("khatri_rao")
    def khatri_rao(lhs, rhs, *, training):
        return (lhs[:, None] * rhs).flatten(0, 1) + training

    @mt.register_torch_operator("translation_scale")
    def scale(data, count, *, factor):
        return data * factor

    net = mx.sym.Custom(mx.sym.khatri_rao(X, X), factor=3, op_type="translation_scale", name="own")
    variables = {"x": torch.tensor([[1.0], [2.0]]), "own_count": torch.zeros(1)}
    assert translated(net)(variables)[0].flatten().tolist() == [3, 6, 6, 12]
    assert translated(net)(variables, training=True)[0].flatten().tolist() == [6, 9, 9, 15]
    with pytest.raises(mt.InputError, match="Name the operator"):
        mt.register_torch_operator(scale)
