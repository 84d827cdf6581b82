"""Run an operator's case on MXNet, through a Session, and on PyTorch, through the translation."""

import mxnet as mx
import numpy as np
import torch

import mxtrain as mt
from mxtrain.backends.torch.program import Translation
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph


def translate(graph, shapes):
    """The graph as a function of tensors by name."""
    translation = Translation(graph, shapes)

    def run(tensors, training=False, watchers=()):
        inputs = [tensors[name] for name in translation.inputs]
        return translation(inputs, training=training, card=None, faults=[], watchers=watchers)

    return run


def gradients(outputs, sources):
    """From the loss heads, and from ones at other outputs, as an executor's backward pass."""
    ends = [tensor for tensor in outputs if tensor.requires_grad]
    if not ends or not sources:
        return [torch.zeros_like(source) for source in sources]
    return torch.autograd.grad(ends, sources, [torch.ones_like(tensor) for tensor in ends], materialize_grads=True)


def with_loss(case):
    """The case's outputs, then a loss that weighs each of their elements differently; and all variables' values."""
    dtype = case.dtypes[0]
    types = case.symbol.infer_type(**dict.fromkeys(case.inputs, dtype))
    dtypes = dict(zip(case.symbol.list_arguments() + case.states, types[0] + types[2]))
    values = {name: value.astype(dtypes[name]) for name, value in case.values.items()}
    shapes = case.symbol.infer_shape(**{name: values[name].shape for name in case.symbol.list_arguments()})[1]
    outputs, losses = [], [mx.sym.MakeLoss(mx.sym.var("row"))]
    for index, (output, tensor) in enumerate(zip(case.symbol, Graph.parse(case.symbol).outputs)):
        if tensor.node.op in traits.HEAD:
            outputs.append(output)
            continue
        outputs.append(mx.sym.BlockGrad(output))
        if case.differentiable:
            values[f"above{index}"] = np.random.default_rng(index).normal(size=shapes[index]).astype("float32")
            losses.append(mx.sym.MakeLoss(output.astype("float32") * mx.sym.var(f"above{index}")))
    values["row"] = np.zeros(1, "float32")
    return mx.sym.Group(outputs + losses), values


def named(case, kind, arrays):
    return {f"{kind} {index}": array for index, array in enumerate(arrays[: len(case.symbol)])}


def on_mxnet(case):
    net, values = with_loss(case)
    batch = {"row": values.pop("row")}
    declared = Graph.parse(net)
    for node in declared.nodes():
        if node.is_variable and node.name in values:
            code = mx.nd.ndarray._DTYPE_NP_TO_MX[values[node.name].dtype.type]
            node.options |= {"__shape__": str(values[node.name].shape), "__dtype__": str(code)}
    options = {"labels": [], "params": values, "frozen": case.constants, "optimizer": mt.SGD(1.0), "backend": "mxnet"}
    session = mt.Session(declared.symbol(), {"row": (1,)}, **options)
    results = named(case, "prediction", session.predict(batch))
    if not case.random and case.learnable:
        results |= named(case, "output", session.step(batch, update=False).outputs)
        results |= {f"gradient of {name}": session.grads[name].asnumpy() for name in case.learnable}
        if case.states:
            session.step(batch)
            results |= {name: session.params[name].asnumpy() for name in case.states}
    return results


def run_on_torch(case, device="cpu"):
    net, values = with_loss(case)
    translation = translate(Graph.parse(net), {name: value.shape for name, value in values.items()})
    tensors = {name: torch.tensor(value, device=device) for name, value in values.items()}
    sources = [tensors[name].requires_grad_() for name in case.learnable]
    with torch.no_grad():
        results = named(case, "prediction", translation(tensors))
    outputs = translation(tensors, training=True)
    results |= named(case, "output", outputs)
    results |= {f"gradient of {name}": grad for name, grad in zip(case.learnable, gradients(outputs, sources))}
    return results | {name: tensors[name] for name in case.states}


def on_torch(case):
    return {name: tensor.detach().numpy() for name, tensor in run_on_torch(case).items()}


def assert_close(found, expected, name="", tolerance=1e-4):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=name)
