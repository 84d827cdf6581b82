"""The way out: `to_torch`, `export_torch` and `mxtrain convert --to torch`."""

import copy
import importlib.util
import io
import json
import sys

import mxnet as mx
import numpy as np
import pytest
import torch
from both_backends import assert_close
from mxnet.gluon import nn, rnn

import mxtrain as mt
from mxtrain.backends.torch import registry
from mxtrain.backends.torch.operators import elementwise
from mxtrain.cli import main
from mxtrain.exporters.torch import model

DATA = mx.sym.var("data")


def convnet():
    net = mx.sym.Convolution(DATA, kernel=(3, 3), num_filter=4, name="conv")
    net = mx.sym.Activation(mx.sym.BatchNorm(net, fix_gamma=False, name="bn"), "relu")
    net = mx.sym.Pooling(net, kernel=(2, 2), stride=(2, 2)).reshape((0, -1))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.Dropout(net), num_hidden=3, name="fc"), name="softmax")


def session_of(net, inputs, **options):
    """Every parameter and running statistic has random values."""
    session, random = mt.Session(net, inputs, **options), np.random.default_rng(0)
    session.set_params({name: random.uniform(0.1, 0.6, array.shape) for name, array in session.params.items()})
    for name in [name for name in session.params if not name.endswith("_var")]:
        session.params[name] = session.params[name].asnumpy() - 0.35
    return session


def batch_of(**shapes):
    return {name: np.random.default_rng(1).normal(size=shape).astype("float32") for name, shape in shapes.items()}


def assert_predicts(module, session, batch):
    with torch.no_grad():
        found = module(*map(torch.tensor, batch.values()))
    for output, expected in zip(found if isinstance(found, tuple) else [found], session.predict(batch), strict=True):
        assert_close(output.numpy(), expected)


def from_source(session, folder, **options):
    spec = importlib.util.spec_from_file_location(folder.name, mt.export_torch(session, folder, **options)[0])
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # torch.compile looks it up there.
    spec.loader.exec_module(module)
    return module.Net()


@pytest.fixture(params=["to_torch", "source"])
def leave(request, tmp_path):
    """Either way from a Session to a module."""
    return mt.to_torch if request.param == "to_torch" else lambda session, **kw: from_source(session, tmp_path, **kw)


@pytest.fixture(scope="module")
def session():
    return session_of(convnet(), {"data": (2, 1, 6, 6)})


def test_the_module_predicts_at_any_batch_size_and_has_the_users_names(leave, session):
    module = leave(session)
    for rows in (1, 2, 5):
        assert_predicts(module, session, batch_of(data=(rows, 1, 6, 6)))
    assert set(module.state_dict()) == set(session.params)
    assert [name for name, _ in module.named_buffers()] == ["bn_moving_mean", "bn_moving_var"]
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert module.double()(data=torch.ones(1, 1, 6, 6).double()).dtype == torch.float64


def test_the_module_trains_and_leaves_the_session_alone(leave, session):
    module, before = leave(session).train(), {name: array.asnumpy() for name, array in session.params.items()}
    torch.manual_seed(0)
    data, labels = torch.randn(6, 1, 6, 6), torch.arange(6) % 3
    assert not torch.equal(module(data), module(data))
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(module(data).log(), labels).backward()
        optimizer.step()
    assert module.eval()(data).argmax(1).tolist() == labels.tolist()
    assert not np.allclose(module.bn_moving_var, before["bn_moving_var"])
    assert all(np.array_equal(array.asnumpy(), before[name]) for name, array in session.params.items())


def test_frozen_layers_stay_frozen(leave):
    module = leave(session_of(convnet(), {"data": (2, 1, 6, 6)}, frozen=["conv", "bn"])).train()
    before = module.bn_moving_mean.clone()
    module(torch.ones(2, 1, 6, 6))
    assert [name for name, value in module.named_parameters() if value.requires_grad] == ["fc_weight", "fc_bias"]
    assert torch.equal(module.bn_moving_mean, before)


def test_a_symbol_with_its_parameters(session):
    tagged = {f"{'aux' if 'moving' in name else 'arg'}:{name}": array for name, array in session.params.items()}
    assert_predicts(mt.to_torch(convnet(), tagged, {"data": (1, 1, 6, 6)}), session, batch_of(data=(3, 1, 6, 6)))


def test_inputs_go_in_the_given_order_and_several_outputs_make_a_tuple(leave):
    a, b = mx.sym.var("a"), mx.sym.var("x")
    session = mt.Session(mx.sym.Group([mx.sym.exp(a) - b, a * 2]), {"x": (2, 3), "a": (2, 3)})
    assert_predicts(leave(session), session, {"x": np.ones((4, 3), "float32"), "a": np.zeros((4, 3), "float32")})


def test_cutting_at_a_layer(leave, session):
    module = leave(session, outputs="conv")
    assert module(torch.ones(3, 1, 6, 6)).shape == (3, 4, 4, 4)
    assert list(module.state_dict()) == ["conv_weight", "conv_bias"]


def fused_block():
    block = nn.HybridSequential()
    block.add(rnn.LSTM(3, 2, "NTC", bidirectional=True, input_size=2), nn.Dense(2, flatten=False))
    return block


def unrolled_with_a_join():
    state = mx.sym.zeros((0, 2))
    for step in mx.sym.split(DATA, 4, axis=1, squeeze_axis=True):
        state = state + mx.sym.FullyConnected(mx.sym.concat(step, state), mx.sym.var("w"), no_bias=True, num_hidden=2)
    return state


RECURRENT = {
    "a Gluon LSTM": fused_block,
    "Gluon cells": lambda: rnn.GRUCell(3).unroll(4, DATA, merge_outputs=True)[0],
    "a state that is joined": unrolled_with_a_join,
    "no state": lambda: mx.sym.RNN(DATA.swapaxes(0, 1), mode="lstm", state_size=3, num_layers=1).swapaxes(0, 1),
    "a state for each position": lambda: (DATA.reshape((-3, 0)) + mx.sym.ones((0, 0))).reshape((-1, 4, 2)),
}


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize("rows", [1, 4])
def test_first_states_follow_the_batch(leave, kind, rows):
    session = session_of(RECURRENT[kind](), {"data": (rows, 4, 2)})
    assert_predicts(leave(session), session, batch_of(data=(3, 4, 2)))


def test_a_state_follows_two_inputs_of_one_row_only_once(leave):
    steps = mx.sym.broadcast_mul(DATA, mx.sym.var("mask")).swapaxes(0, 1)
    net = mx.sym.RNN(steps, state=mx.sym.zeros((1, 0, 3)), mode="gru", state_size=3, num_layers=1).swapaxes(0, 1)
    session = session_of(net, {"data": (1, 4, 2), "mask": (1, 4, 1)})
    assert_predicts(leave(session), session, batch_of(data=(3, 4, 2), mask=(3, 4, 1)))


def test_a_time_major_state_follows_its_own_axis(leave):
    net = mx.sym.RNN(DATA, state=mx.sym.zeros((1, 0, 3)), mode="gru", state_size=3, num_layers=1)
    module = leave(session_of(net, {"data": (2, 2, 2)}))
    assert module(torch.ones(5, 7, 2)).shape == (5, 7, 3)


def detector():
    boxes = mx.sym.FullyConnected(DATA, num_hidden=6, flatten=False, name="fc").sigmoid()
    return mx.sym.contrib.box_nms(boxes, in_format="center", out_format="center", topk=3)


@pytest.mark.parametrize(
    "build, shape",
    [(convnet, (1, 6, 6)), (fused_block, (4, 2)), (unrolled_with_a_join, (4, 2)), (detector, (4, 2))],
    ids=["convnet", "LSTM", "unrolled", "detector"],
)
def test_compile_and_export_take_any_batch_size(leave, build, shape):
    session = session_of(build(), {"data": (2, *shape)})
    module, free = leave(session), {0: torch.export.Dim("batch")}
    exported = torch.export.export(module, (torch.ones(3, *shape),), dynamic_shapes=(free,)).module()
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (5, 7):
        assert_predicts(exported, session, batch_of(data=(rows, *shape)))
        assert_predicts(compiled, session, batch_of(data=(rows, *shape)))
    assert_predicts(exported, session, batch_of(data=(1, *shape)))


def test_a_compiled_module_trains_as_the_plain_one():
    net = mx.sym.BatchNorm(mx.sym.FullyConnected(DATA, num_hidden=3), fix_gamma=False).relu()
    plain = mt.to_torch(session_of(net, {"data": (2, 4)})).train()
    other = copy.deepcopy(plain)
    torch.compiler.reset()
    compiled = torch.compile(other, backend="aot_eager", fullgraph=True)
    for rows in (3, 5, 6):
        data = torch.tensor(batch_of(data=(rows, 4))["data"])
        plain(data).square().sum().backward()
        compiled(data).square().sum().backward()
    torch.testing.assert_close(other.state_dict(), plain.state_dict())
    torch.testing.assert_close([p.grad for p in other.parameters()], [p.grad for p in plain.parameters()])


def test_torch_can_save_the_whole_module(session):
    file = io.BytesIO()
    torch.save(mt.to_torch(session), file)
    file.seek(0)
    assert_predicts(torch.load(file, weights_only=False), session, batch_of(data=(3, 1, 6, 6)))


def chain(names, data="data"):
    net = mx.sym.var(data)
    for name in names:
        net = mx.sym.tanh(mx.sym.broadcast_mul(net, mx.sym.var(name, shape=(1, 2))), name=f"{name}\n1/0")
    return session_of(net, {data: (2, 2)}, default_initializer=mx.init.One())


def test_odd_names_stay_as_they_are_and_stay_text(leave):
    names = [
        "features.0.weight",
        "features.0.bias",
        "a/b:0",
        "class",
        "权重",
        "__w",
        "it's",
        '"); 1/0 #\n',
        "{x}\\",
        "w.npy",
        "w2",
    ]
    session = chain(names, data="lambda 1: x")
    module = leave(session)
    assert {name for name, _ in module.named_parameters()} == set(module.state_dict()) == set(names)
    module.load_state_dict({name: torch.tensor(array.asnumpy()) for name, array in session.params.items()})
    assert_predicts(module, session, batch_of(**{"lambda 1: x": (3, 2)}))


def test_dotted_names_compile_and_export(leave):
    session = chain(["features.0.weight", "features.0.bias", "a/b:0", "conv-1"])
    module, batch = leave(session), batch_of(data=(2, 2))
    assert_predicts(torch.export.export(module, (torch.ones(2, 2),)).module(), session, batch)
    assert_predicts(torch.compile(module, backend="eager", fullgraph=True), session, batch)


def test_names_that_a_module_cannot_hold_get_an_underscore(leave, caplog):
    session = chain(["training", "training_", "a", "a.b", "a.c", "b..c", "type.w", "compute"])
    module = leave(session)
    assert set(module.state_dict()) == {"training__", "training_", "a", "a_.b", "a_.c", "b._.c", "type_.w", "compute_"}
    assert "'training' is 'training__'" in caplog.text
    assert_predicts(module, session, batch_of(data=(3, 2)))


def test_a_fixed_batch_size_is_reported(leave, caplog):
    session = mt.Session(DATA.reshape((6,)), {"data": (2, 3)})
    assert_predicts(leave(session), session, batch_of(data=(2, 3)))
    assert "fixes its batch size" in caplog.text


def test_bad_arguments(session):
    for arguments in [(convnet(),), (convnet(), {}), ("net.json", {}, {}), (session, session.params)]:
        with pytest.raises(mt.InputError, match="Session"):
            mt.to_torch(*arguments)
    for inputs in [(), (np.ones((2, 1, 6, 6)),), (torch.ones(2), torch.ones(2))]:
        with pytest.raises(mt.InputError, match="takes a torch.Tensor for each of data"):
            mt.to_torch(session)(*inputs)


def test_the_command_writes_source_that_runs_without_mxnet(session, tmp_path, python):
    mt.export(session, tmp_path / "net")
    arguments = ["convert", str(tmp_path / "net-symbol.json"), str(tmp_path / "out"), "--to", "torch"]
    assert main(arguments) == 1 and not (tmp_path / "out").exists()
    assert main([*arguments, "--input", "data=1,1,6,6"]) == 0
    assert "x = F.conv2d(data, self.conv_weight, self.conv_bias)\n" in (tmp_path / "out" / "model.py").read_text()
    code = "import sys; sys.modules.update(mxnet=None, mxtrain=None); import torch; from out.model import Net"
    result = python("-c", f"{code}; print(Net()(torch.ones(3, 1, 6, 6)).tolist())")
    expected = session.predict({"data": np.ones((3, 1, 6, 6))})[0]
    assert_close(np.float32(json.loads(result.stdout)), expected)


def test_wrong_source_is_not_written(tmp_path, monkeypatch):
    session = mt.Session(mx.sym.exp(DATA, name="layer"), {"data": (2, 3)})
    monkeypatch.setitem(model._OPERATORS, "exp", elementwise.cube_root)
    with pytest.raises(mt.InputError, match="disagree on the output of layer 'layer'"):
        mt.export_torch(session, tmp_path / "net.py")
    assert list(tmp_path.iterdir()) == []
    assert mt.export_torch(session, tmp_path / "net.py", verify=False) == (tmp_path / "net.py", tmp_path / "net.npz")


def test_a_layer_that_runs_in_mxnet_cannot_be_written(tmp_path):
    session = mt.Session(mx.sym.contrib.bipartite_matching(DATA, threshold=0, name="match"), {"data": (2, 3, 3)})
    assert_predicts(mt.to_torch(session), session, batch_of(data=(2, 3, 3)))
    with pytest.raises(mt.InputError, match="only in MXNet: 'match'"):
        mt.export_torch(session, tmp_path)


def column_products(lhs: torch.Tensor, rhs: torch.Tensor):
    columns = [torch.kron(lhs[:, index].clone(), rhs[:, index].clone()) for index in range(lhs.shape[1])]
    return torch.stack(columns, 1)


def test_a_registered_operator_is_copied_into_the_source(tmp_path, monkeypatch):
    session = mt.Session(mx.sym.khatri_rao(DATA, DATA, name="own"), {"data": (2, 3)})
    monkeypatch.setitem(registry.REGISTERED, "khatri_rao", column_products)
    assert_predicts(from_source(session, tmp_path), session, batch_of(data=(4, 3)))
    monkeypatch.setitem(registry.REGISTERED, "khatri_rao", lambda lhs, rhs: column_products(lhs, rhs))
    with pytest.raises(mt.InputError, match="Layer 'own' .* can't be written as source"):
        mt.export_torch(session, tmp_path)
