"""Training goes on in PyTorch as it would have in the Session."""

import mxnet as mx
import numpy as np
import pytest
import torch
from conversions import batch_of, imported, session_of

import mxtrain as mt

OPTIMIZERS = {
    "SGD": lambda: mt.SGD(0.1, wd=0.1),
    "momentum": lambda: mt.SGD(0.05, 0.9, 0.1),
    "a rate that has just fallen": lambda: mt.SGD(lambda done: 0.1 if done < 5 else 0.01, 0.9),
    "Nesterov": lambda: mt.SGD(0.05, 0.9, nesterov=True),
    "clipping": lambda: mt.SGD(0.1, 0.5, 0.1, clip_gradient=0.05, clip_global_norm=0.2),
    "Adam": lambda: mt.Adam(0.01, 0.8, 0.9, wd=0.1),
    "AdamW": lambda: mt.AdamW(0.01, epsilon=1e-3, wd=0.5),
    "MXNet's SGD": lambda: mx.optimizer.SGD(learning_rate=0.05, momentum=0.9, wd=0.1),
    "MXNet's Adam": lambda: mx.optimizer.Adam(0.01, begin_num_update=7),
}


def trained(optimizer, steps):
    """The RNN's one vector becomes four parameters, and the gamma stays 1."""
    net = mx.sym.RNN(mx.sym.var("data").swapaxes(0, 1), mode="gru", state_size=3, num_layers=1, name="gru").mean(0)
    net = mx.sym.BatchNorm(mx.sym.FullyConnected(net, num_hidden=4, no_bias=True, name="hidden"), name="bn")
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=3, name="fc"), name="softmax")
    multipliers = {"lr_mult": {"fc_weight": 2.0, "fc_bias": 0.0}, "wd_mult": {"hidden_weight": 0.5}}
    session = session_of(net, {"data": (6, 4, 2)}, optimizer=optimizer, **multipliers)
    for _ in range(steps):
        session.step(batch())
    return session


def batch():
    return batch_of(data=(6, 4, 2)) | {"softmax_label": np.arange(6) % 3}


def assert_goes_on_alike(session, module, optimizer):
    data, labels = map(torch.tensor, batch().values())
    start = {key: value.detach().clone() for key, value in module.named_parameters()}
    for _ in range(8):
        session.step(batch())
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(module.train()(data).log(), labels).backward()
        optimizer.step()
    for key, expected in mt.to_torch(session, verify=False).named_parameters():
        moved = (expected - start[key]).abs().max()
        assert (module.get_parameter(key) - expected).abs().max() <= 2e-3 * moved, key
        assert (moved > 0) == (key not in ("fc.bias", "bn.weight"))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_next_steps_are_the_sessions(kind):
    session = trained(OPTIMIZERS[kind](), 5)
    module, optimizer = mt.to_torch(session, optimizer=True)
    assert session.updates == 5 and type(optimizer).__name__ == type(session.updater.native).__name__
    assert_goes_on_alike(session, module, optimizer)


@pytest.mark.parametrize("steps", [0, 5])
def test_the_written_optimizer(tmp_path, steps):
    session = trained(mt.AdamW(0.01), steps)
    written = imported(mt.export_torch(session, tmp_path)[0])
    module = written.Net()
    assert_goes_on_alike(session, module, written.load_optimizer(module))


def test_other_optimizers_do_not_come_along(tmp_path):
    session = trained(mt.RMSProp(), 1)
    assert "load_optimizer" not in mt.export_torch(session, tmp_path)[0].read_text()
    with pytest.raises(mt.InputError, match="this one has RMSProp"):
        mt.to_torch(session, optimizer=True)
