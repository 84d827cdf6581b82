"""The way out: `to_torch`, `export_torch` and `mxtrain convert --to torch`."""

import copy
import io
import json
import pickle

import mxnet as mx
import numpy as np
import pytest
import torch
from both_backends import assert_close
from conversions import assert_predicts, batch_of, from_source, imported, session_of
from mxnet.gluon import nn, rnn

import mxtrain as mt
from mxtrain.backends.torch import registry
from mxtrain.backends.torch.operators import OPERATORS
from mxtrain.cli import main

DATA = mx.sym.var("data")


def convnet():
    net = mx.sym.Convolution(DATA, kernel=(3, 3), num_filter=4, name="conv")
    net = mx.sym.Activation(mx.sym.BatchNorm(net, fix_gamma=False, name="bn"), "relu")
    net = mx.sym.Pooling(net, kernel=(2, 2), stride=(2, 2)).reshape((0, -1))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.Dropout(net), num_hidden=3, name="fc"), name="softmax")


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
    kinds = {name: type(child).__name__ for name, child in module.named_children()}
    assert kinds == {
        "conv": "Conv2d",
        "bn": "BatchNorm2d",
        "maxpool": "MaxPool2d",
        "dropout": "Dropout",
        "fc": "Linear",
    }
    assert np.array_equal(module.bn.running_var, session.params["bn_moving_var"].asnumpy())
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
    assert not np.allclose(module.bn.running_var, before["bn_moving_var"])
    assert all(np.array_equal(array.asnumpy(), before[name]) for name, array in session.params.items())


def test_frozen_layers_stay_frozen(leave):
    module = leave(session_of(convnet(), {"data": (2, 1, 6, 6)}, frozen=["conv", "bn"])).train()
    before = module.bn.running_mean.clone()
    module(torch.ones(2, 1, 6, 6))
    assert [name for name, value in module.named_parameters() if value.requires_grad] == ["fc.weight", "fc.bias"]
    assert torch.equal(module.bn.running_mean, before) and module.dropout.training
    assert not torch.nn.SyncBatchNorm.convert_sync_batchnorm(module).train().bn.training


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
    assert list(module.state_dict()) == ["conv.weight", "conv.bias"]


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
    whole = build is not fused_block  # torch.compile runs nn.LSTM outside its graphs.
    compiled = torch.compile(module, backend="aot_eager", fullgraph=whole, dynamic=True)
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


def test_odd_names_become_identifiers_and_stay_text(leave):
    names = ["features.0.weight", "a/b:0", "class", "权重", "__w", "it's", '"); 1/0 #\n', "{x}\\", "$0«a|1|»", "0", "_"]
    names += ["training", "training2", "forward", "torch", "a", "a.b", "b..c"]
    session = chain(names, data="lambda 1: x\n$0")
    module = leave(session)
    assert len(module.state_dict()) == len(session.params) and all(key.isidentifier() for key in module.state_dict())
    batch = batch_of(**{"lambda 1: x\n$0": (2, 2)})
    assert_predicts(module, session, batch)
    assert_predicts(torch.export.export(module, (torch.ones(2, 2),)).module(), session, batch)


@pytest.mark.parametrize("name", ["F", "torch", "nn", "Net", "float", "lambda", "x", "l", "train", "a b", "1", "\n$0"])
def test_a_layer_or_a_group_may_have_any_name(name):
    net = mx.sym.var(name)
    for layer in (f"{name}_in", f"{name}_out", "last"):
        net = mx.sym.FullyConnected(net, num_hidden=2, name=layer)
        net = net + mx.sym.relu(net, name=f"{layer}_{name}")
    session = session_of(net, {name: (2, 2)})
    assert_predicts(mt.to_torch(session, verify=False), session, batch_of(**{name: (3, 2)}))


def test_the_names_are_mapped_and_the_weights_are_a_state_dict(session, tmp_path):
    code, weights = mt.export_torch(session, tmp_path / "net.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.names.json", "net.pt", "net.py"]
    names, state = json.loads((tmp_path / "net.names.json").read_text()), torch.load(weights, weights_only=True)
    assert names == {"version": 1, "mxnet_names": mt.to_torch(session).mxnet_names}
    assert sorted(names["mxnet_names"].values()) == sorted(session.params)
    for key, name in names["mxnet_names"].items():
        assert np.array_equal(state[key], session.params[name].asnumpy())


def test_a_new_net_trains_from_scratch_and_keeps_its_constants(tmp_path):
    constants = [
        mx.gluon.Constant(name, np.linspace(1, 2, size)[None]).var() for name, size in (("few", 4), ("many", 16))
    ]
    net = mx.sym.FullyConnected(mx.sym.broadcast_mul(DATA, constants[0]), num_hidden=16, name="fc").tanh()
    net = mx.sym.dot(mx.sym.broadcast_mul(net, constants[1]), mx.sym.var("bare", shape=(16, 3)))
    given = {"few": np.linspace(1, 2, 4)[None], "many": np.linspace(1, 2, 16)[None]}
    code, weights = mt.export_torch(mt.Session(net, {"data": (2, 4)}, initializers=given), tmp_path)
    weights.unlink()
    torch.manual_seed(0)
    module, data, labels = imported(code).Net(None), torch.randn(6, 4), torch.arange(6) % 3
    assert module.training and module.bare.std() > 0.1 and module.fc.weight.std() > 0.1
    assert {name: pytest.approx(values.numpy()) for name, values in module.named_buffers()} == given
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(data), labels).backward()
        optimizer.step()
    assert module(data).argmax(1).tolist() == labels.tolist()


def test_an_output_behind_block_grad_can_be_trained():
    scores = mx.sym.FullyConnected(DATA, num_hidden=2, name="fc")
    net = mx.sym.Group([mx.sym.MakeLoss(scores - mx.sym.var("label")), mx.sym.BlockGrad(scores)])
    assert mt.to_torch(mt.Session(net, {"data": (2, 3)}))(torch.ones(2, 3)).requires_grad


def test_shared_weights_stay_one_parameter(leave):
    table = mx.sym.var("words_weight")
    hidden = mx.sym.Embedding(DATA, table, input_dim=5, output_dim=3)
    scores = mx.sym.FullyConnected(hidden, table, num_hidden=5, flatten=False, name="decoder")
    session = session_of(mx.sym.dot(scores, table), {"data": (2, 4)})
    module = leave(session).double().float()
    assert sorted(parameter.shape for parameter in module.parameters()) == [(5,), (5, 3)]
    assert_predicts(module, session, {"data": np.float32([[0, 4, 2, 1]])})


def residual_net():
    """As in MXNet's own examples, with `fix_gamma` on the first BatchNorm."""
    net = mx.sym.Convolution(mx.sym.BatchNorm(DATA, name="bn_data"), kernel=(1, 1), num_filter=4, name="conv0")
    for stage, width in enumerate((4, 8), 1):
        for unit in (1, 2):
            name, shortcut = f"stage{stage}_unit{unit}", net
            active = mx.sym.Activation(
                mx.sym.BatchNorm(net, fix_gamma=False, name=f"{name}_bn1"), "relu", name=f"{name}_relu1"
            )
            net = mx.sym.Convolution(active, kernel=(3, 3), pad=(1, 1), num_filter=width, name=f"{name}_conv1")
            if unit == 1:
                shortcut = mx.sym.Convolution(active, kernel=(1, 1), num_filter=width, name=f"{name}_sc")
            net = net + shortcut
    net = mx.sym.Pooling(net, global_pool=True, pool_type="avg")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=3, name="fc1"), name="softmax")


def test_a_symbol_is_grouped_by_its_names_and_pytorchs_tools_find_its_layers(leave):
    session = session_of(residual_net(), {"data": (2, 3, 5, 5)})
    module, batch = leave(session), batch_of(data=(3, 3, 7, 6))
    units = [stage.get_submodule(unit) for stage in (module.stage1, module.stage2) for unit in ("unit1", "unit2")]
    assert len(set(map(type, units))) == 1 and [unit.conv1.out_channels for unit in units] == [4, 4, 8, 8]
    assert_predicts(torch.fx.symbolic_trace(module), session, batch)
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module)
    assert sum(isinstance(layer, torch.nn.SyncBatchNorm) for layer in synced.modules()) == 5
    assert_predicts(synced, session, batch)


DDP = """
import pickle, sys, torch
from torch.nn.parallel import DistributedDataParallel

def train(rank):
    torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
    with open("net.pickle", "rb") as file:
        net = DistributedDataParallel(pickle.load(file).train())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    torch.manual_seed(rank)
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.randn(4, 3, 5, 5))[:, rank].log().mean().neg().backward()
        optimizer.step()
    torch.save(dict(net.module.named_parameters()), f"{rank}.pt")

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


def test_a_net_with_a_fixed_gamma_trains_in_two_processes(tmp_path, python):
    module = mt.to_torch(session_of(residual_net(), {"data": (2, 3, 5, 5)}))
    (tmp_path / "net.pickle").write_bytes(pickle.dumps(module))
    (tmp_path / "train.py").write_text(DDP)
    done = python("train.py", tmp_path / "rendezvous", GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second)
    unchanged = [name for name, value in module.named_parameters() if "weight" in name and value.equal(first[name])]
    assert unchanged == ["bn_data.weight"] and first["bn_data.weight"].tolist() == [1, 1, 1]


def test_a_net_that_draws_is_checked_with_the_draws_held_equal(leave, monkeypatch):
    """Student's t, as GluonTS samples it"""
    freedom = mx.sym.ones_like(DATA) * 10
    precision = mx.sym.sample_gamma(freedom / 2, 2 / freedom)
    session = mt.Session(mx.sym.sample_normal(mx.sym.exp(DATA), mx.sym.rsqrt(precision)), {"data": (2, 1)})
    torch.manual_seed(0)
    draws = leave(session)(torch.zeros(50_000, 1))
    assert (draws.mean().item(), draws.var().item()) == pytest.approx((1, 10 / 8), rel=0.03)
    monkeypatch.setitem(OPERATORS, "exp", torch.sin)
    with pytest.raises(mt.InputError, match=r"disagree.*\(exp\)"):
        leave(session)


def test_a_fixed_batch_size_is_reported(leave, caplog):
    session = mt.Session(DATA.reshape((6,)), {"data": (2, 3)})
    assert_predicts(leave(session), session, batch_of(data=(2, 3)))
    assert "fixes its batch size" in caplog.text


def test_bad_arguments(session):
    for arguments in [(convnet(),), (convnet(), {}), ("net.json", {}, {}), (session, session.params)]:
        with pytest.raises(mt.InputError, match="Session"):
            mt.to_torch(*arguments)


def test_the_command_writes_source_that_runs_without_mxnet(session, tmp_path, python):
    mt.export(session, tmp_path / "net")
    arguments = ["convert", str(tmp_path / "net-symbol.json"), str(tmp_path / "out"), "--to", "torch"]
    assert main(arguments) == 1 and not (tmp_path / "out").exists()
    for refused in ("data=10000000,1,6,6", "data=1,1,side:6,6"):
        assert main([*arguments, "--input", refused]) == 1 and not (tmp_path / "out").exists()
    assert main([*arguments, "--input", "data=1,1,6,6"]) == 0
    assert "self.conv = nn.Conv2d(1, 4, kernel_size=3)\n" in (tmp_path / "out" / "model.py").read_text()
    code = "import sys; sys.modules.update(mxnet=None, mxtrain=None); import torch; from out.model import Net"
    result = python("-c", f"{code}; print(Net()(torch.ones(3, 1, 6, 6)).tolist())")
    expected = session.predict({"data": np.ones((3, 1, 6, 6))})[0]
    assert_close(np.float32(json.loads(result.stdout)), expected)


def test_wrong_source_is_not_written(tmp_path, monkeypatch):
    session = mt.Session(mx.sym.exp(DATA, name="layer"), {"data": (2, 3)})
    monkeypatch.setitem(OPERATORS, "exp", torch.sin)
    with pytest.raises(mt.InputError, match="disagree on the output of layer 'layer'"):
        mt.export_torch(session, tmp_path / "net.py")
    assert list(tmp_path.iterdir()) == []
    assert mt.export_torch(session, tmp_path / "net.py", verify=False) == (tmp_path / "net.py", tmp_path / "net.pt")


def test_a_layer_that_runs_in_mxnet_cannot_be_written(tmp_path):
    session = mt.Session(mx.sym.contrib.bipartite_matching(DATA, threshold=0, name="match"), {"data": (2, 3, 3)})
    assert_predicts(mt.to_torch(session), session, batch_of(data=(2, 3, 3)))
    with pytest.raises(mt.InputError, match="'match'.*only in MXNet"):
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
    assert_predicts(mt.to_torch(session), session, batch_of(data=(4, 3)))
