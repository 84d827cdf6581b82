"""Session(compile=True). Compiling takes seconds, so most tests put a counter in the compiler's place."""

import mxnet as mx
import nets
import numpy as np
import pytest
import torch
from contract import CROSS_ENTROPY, arrays, normed
from nets import S, assert_close, batch, batches, mlp

import mxtrain as mt


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile has captured. They run as they are."""
    captured, original = [], torch.compile

    def backend(graph, inputs):
        captured.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda graph, mode=None, **options: original(graph, backend=backend, **options)
    )
    return captured


def pair(make=lambda: mlp(norm=True), **options):
    first = nets.session(make(), backend="torch", precision="float32", **options)
    return first, nets.session(make(), compile=True, precision="float32", params=first, **options)


def test_the_compiler_gives_the_uncompiled_results():
    plain, compiled = pair(optimizer=mt.SGD(0.1, 0.9))
    results = [[session.step(item) for item in batches(5)] for session in (plain, compiled)]
    for expected, found in zip(*results):
        assert found.loss == pytest.approx(expected.loss, rel=1e-4)
        np.testing.assert_allclose(found.outputs[0], expected.outputs[0], atol=1e-5)
    assert_close(compiled, plain, 1e-4)


def test_a_schedule_compiles_nothing_and_a_short_batch_once(graphs):
    plain, compiled = pair(optimizer=mt.Adam(lambda done: 0.01 / (1 + done), epsilon=1e-3))
    for session in plain, compiled:
        mt.fit(session, mt.Dataset.from_arrays(*batch(10)).batch(4), epochs=3, progress=False)
    assert len(graphs) == 2 and "native_batch_norm_backward" in graphs[0].code
    assert_close(compiled, plain, 1e-4)


def test_a_block_with_dropout_resumes_exactly(graphs, tmp_path):
    data, ends = mt.Dataset.from_arrays(*batch(8)).batch(4), []
    for stops in [4], [2, 4]:
        for epochs in stops:
            net = normed(0.5)
            session = nets.session(net, loss=CROSS_ENTROPY(), compile=True)
            checkpoints = mt.Checkpoints(tmp_path / str(len(stops)), every=9)
            mt.fit(session, data, epochs=epochs, checkpoints=checkpoints, progress=False)
        ends.append(arrays(net))
    assert_close(*ends, 0)


def test_the_monitor_check_finite_and_fetch(graphs):
    plain, compiled = pair()
    records, fetched = [], []
    for session in plain, compiled:
        monitor = mt.Monitor(2, check_finite=True).install(session)
        for item in batches(3):
            with monitor:
                session.step(item)
        records.append({record.name: record.value for record in monitor.records if "fc1_bias" not in record.name})
        fetched.append(session.step(batch(), fetch=["fc2", "fc2_backward"]).fetched)
    assert records[1] == pytest.approx(records[0], rel=1e-3, abs=1e-6)
    assert_close(*fetched)
    before = nets.values(compiled)
    with pytest.raises(mt.NonFiniteError, match="fc1_output"):
        compiled.step((np.full((4, 5), 3e38), batch()[1]))
    assert_close(compiled, before, 0)


def test_a_pass_that_needs_the_host_runs_uncompiled(graphs, caplog):
    net = S.MakeLoss(S.dot(S.var("data"), S.linalg.maketrian(S.var("w", shape=(15,)))).square())
    sessions = pair(lambda: net, default_initializer=mx.init.Uniform())
    for session in sessions:
        session.step(batch()[0])
    assert not graphs and "runs uncompiled" in caplog.text
    assert_close(*sessions)


def test_a_block_that_is_not_traced_is_refused():
    with pytest.raises(mt.InputError, match="compile=True takes a graph"):
        nets.session(normed(), loss=CROSS_ENTROPY(), compile=True, trace=False)


def test_without_a_compiler_the_error_says_so(monkeypatch):
    from torch._inductor import config

    session = nets.session(
        S.MakeLoss(S.var("data") * S.var("w", shape=(4, 5)) * 7),
        context="cpu",
        compile=True,
        default_initializer=mx.init.One(),
    )
    without = config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True})
    with without, pytest.raises(mt.MXTrainError, match=r"needs a C\+\+ compiler"):
        session.step(batch()[0])
    assert session.updates == 0
