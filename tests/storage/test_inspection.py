"""What `describe` says about each kind of file."""

import mxnet as mx
import numpy as np
import pytest

import mxtrain as mt
from mxtrain.storage.inspection import describe
from mxtrain.storage.store import Store

PARAMS = {"fc_weight": np.array([[-1, 2, 3], [4, 5, 5]], "float32"), "fc_bias": np.array([7, np.nan], "float32")}


def rows(path):
    return [" ".join(line.split()) for line in describe(path).splitlines()]


def test_parameter_file(tmp_path):
    mt.save_params(PARAMS | {"\x1b[2J": np.array([np.inf]), "mask": np.array([True, False])}, tmp_path / "a.npz")
    assert rows(tmp_path / "a.npz")[3:] == [
        "fc_weight (2, 3) float32 6 -1 5 3 0",
        "fc_bias (2,) float32 2 7 7 7 1",
        r"'\x1b[2J' (1,) float64 1 - - - 1",
        "mask (2,) bool 2 0 1 0.5 0",
        "Total: 4 arrays, 11 values, 42 bytes",
    ]


def test_sparse_array_counts_its_zeros(tmp_path):
    mx.nd.save(str(tmp_path / "a.params"), {"w": mx.nd.array([[0, 0], [2, 6]]).tostype("row_sparse")})
    assert "w (2, 2) float32 4 0 6 2 0" in rows(tmp_path / "a.params")


def test_models(tmp_path):
    net = mx.sym.FullyConnected(mx.sym.var("x"), num_hidden=2, name="fc")
    session = mt.Session(net, {"x": (1, 3)}, params=PARAMS | {"fc_bias": np.ones(2)})
    graph, _ = mt.export(session, tmp_path / "net")
    for path in graph, tmp_path / "net", tmp_path:
        assert {"fc FullyConnected x 8", "fc_weight (2, 3) float32 6 -1 5 3 0"} <= set(rows(path))
    path = mt.export_onnx(session, tmp_path / "net.onnx")
    assert "fc_weight (2, 3) float32 6 -1 5 3 0" in rows(path) and "Gemm" in describe(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(mt.FormatError, match="net.onnx: .*truncated"):
        describe(path)
    (tmp_path / "net.py").write_text("from mxnet.gluon import nn\ndef build(): return nn.Dense(7)")
    assert "Dense(None -> 7, linear)" in rows(tmp_path / "net.py:build")


def test_checkpoints_are_verified(tmp_path):
    for name, updates in ("gen", 1), ("gen", 2), ("disc", 2):
        path = Store(tmp_path, name).write(updates, PARAMS, {"mean": np.ones(5)}, {})
    assert rows(path)[0].endswith("disc-000000002: update 2, verified")
    assert rows(path)[-1] == "Optimizer state: 1 arrays, 5 values, 40 bytes"
    assert describe(path / "manifest.json") == describe(path)
    assert [row.split()[:2] for row in rows(tmp_path)[3:]] == [
        [name, "verified"] for name in ("disc-000000002", "gen-000000001", "gen-000000002")
    ]
    (path / "optimizer.npz").write_bytes(b"")
    for damaged in path, tmp_path:
        with pytest.raises(mt.FormatError, match="disc-000000002/optimizer.npz is damaged"):
            describe(damaged)
