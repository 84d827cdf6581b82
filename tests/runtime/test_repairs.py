"""MXNet works on the installed Python and NumPy. tox runs these on each supported pair."""

import ast
import inspect
import sys
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from mxtrain.runtime import compat, repairs

HOOK = Path(__file__).parents[2] / "mxtrain.pth"
ADD_HOOK = f"import site; site.addpackage({str(HOOK.parent)!r}, {HOOK.name!r}, set())\n"


def test_importing_mxtrain_is_light_and_lets_mxnet_import_without_touching_numpy(python):
    code = """
import sys, mxtrain
from mxtrain.runtime import repairs
assert not {"numpy", "mxnet"} & set(sys.modules)
finders = list(sys.meta_path)
repairs.install()
assert sys.meta_path == finders
import numpy, types
names = lambda: {name: id(value) for name, value in vars(numpy).items() if not isinstance(value, types.ModuleType)}
before = names(), numpy.get_printoptions()
import mxnet
assert (names(), numpy.get_printoptions()) == before
assert "distutils.version" not in sys.modules
print((mxnet.nd.ones(1) * 3).asscalar())
"""
    done = python("-c", code, MXTRAIN_NO_HOOK="1")
    assert (done.stdout, done.stderr) == ("3.0\n", "")


def test_the_hook_waits_for_mxnet_and_then_repairs_it(python):
    code = """
import json, sys
assert not {"numpy", "mxtrain"} & set(sys.modules)
import mxnet
from mxtrain.runtime import compat
print("removed NumPy names" in compat.in_force())
"""
    done = python("-c", ADD_HOOK + code, MXTRAIN_NO_HOOK=None)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize(("switch", "loaded"), [("1", False), ("0", True)])
def test_the_hook_has_an_off_switch(python, switch, loaded):
    code = "import importlib.util, sys; importlib.util.find_spec('mxnet'); print('mxtrain' in sys.modules)"
    assert python("-c", ADD_HOOK + code, MXTRAIN_NO_HOOK=switch).stdout == f"{loaded}\n"


FORKS = """
import os, signal, time
import mxnet as mx
import mxtrain

class Slow(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        time.sleep(0.2)
        self.assign(out_data[0], req[0], in_data[0] * 3)

@mx.operator.register("slow")
class SlowProp(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Slow()

def fails(read):
    try:
        read()
    except mx.MXNetError as error:
        return "scale parameter" in str(error)
    return False

def fork(read=lambda: None):
    if not os.fork():
        os._exit(fails(read))
    return os.waitstatus_to_exitcode(os.wait()[1])

signal.alarm(60)
tripled = mx.nd.Custom(mx.nd.ones(1), op_type="slow")
fork()
for read in (mx.nd.NDArray.asnumpy, mx.nd.NDArray.wait_to_read, lambda array: mx.nd.save("bad.params", array)):
    bad = mx.nd.random.normal(0, -1, (2,)) + 1
    fork()
    assert fork(lambda: read(bad)) and fails(lambda: read(bad))
assert not os.path.exists("bad.params")
print(tripled.asscalar())
unread = mx.nd.random.normal(0, -1, (2,))
fork()
"""


@pytest.mark.parametrize(
    "start",
    [
        "import mxtrain",
        pytest.param("import mxnet", marks=pytest.mark.skipif(np.__version__ >= "1.24", reason="needs NumPy 1.23")),
    ],
)
def test_a_fork_outlives_a_queued_custom_operator_and_keeps_an_unread_error_for_the_next_read(start, python):
    done = python("-c", start + FORKS, MXTRAIN_NO_HOOK="1")
    assert (done.returncode, done.stdout) == (0, "3.0\n")
    assert done.stderr.count("scale parameter in gaussian has to be positive") == 1


def test_every_numpy_name_in_mxnets_source_is_there():
    checked = 0
    for name, module in list(sys.modules.items()):
        source = getattr(module, "__file__", None) if name.startswith("mxnet.") else None
        if not source or ".gen_" in name or "import numpy" not in (text := Path(source).read_text()):
            continue
        aliases = {key for key, value in vars(module).items() if inspect.ismodule(value) and value.__name__ == "numpy"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
                    assert hasattr(vars(module)[node.value.id], node.attr), f"{name} uses numpy.{node.attr}"
                    checked += 1
    assert checked > 500
    assert set(sys.modules) >= {name for name in repairs.OUTDATED if name.startswith("mxnet.")}


def test_removed_names_work_at_call_time():
    values = mx.np.array([1.0, -2.0, 3.0])
    assert values[values > 0].tolist() == [1, 3]
    assert values[True].shape == (1, 3)
    assert mx.np.full((2,), True).dtype == bool
    assert mx.np.pad(values[None], ((0, 0), (1, 0)), mode="constant").tolist() == [[0, 1, -2, 3]]
    assert mx.sym.np.full((2,), True).as_nd_ndarray().eval()[0].asnumpy().tolist() == [True, True]
    assert mx.test_utils.default_rtols()[np.dtype(bool)] == 0
    assert mx.nd.moveaxis(mx.nd.ones((2, 3)), 0, 1).shape == (3, 2)
    stopper = mx.gluon.contrib.estimator.EarlyStoppingHandler(mx.metric.Accuracy(), mode="max")
    stopper.train_begin(None)
    assert stopper.best == -np.inf


def test_stand_ins_do_not_displace_numpys_functions_in_the_dispatch_table():
    values = mx.np.array([[1.0, 2.0], [3.0, 4.0]])
    assert float(np.prod(values)) == 24
    assert np.sort(-values).tolist() == [[-2, -1], [-4, -3]]
    assert np.round(values / 3).tolist() == [[0, 1], [1, 1]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("alltrue", ([1, 0],), False),
        ("sometrue", ([1, 0],), True),
        ("round_", (1.26, 1), 1.3),
        ("product", ([2, 3],), 6),
        ("cumproduct", ([2, 3],), [2, 6]),
        ("row_stack", ([[1], [2]],), [[1], [2]]),
        ("trapz", ([1, 3, 5],), 6),
        ("in1d", ([[1, 2]], [2]), [False, True]),
        ("msort", ([[3, 1], [2, 4]],), [[2, 1], [3, 4]]),
        ("asscalar", (np.array([7]),), 7),
    ],
)
def test_stand_ins_compute_what_numpy_did(name, args, expected):
    function = compat.removed_names().get(name) or getattr(np, name)
    assert np.asarray(function(*args)).tolist() == expected


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.sampled_from([np.int32, np.int64, np.uint8]))
def test_numpy_integers_in_a_shape_reach_the_operator(shape, kind):
    scalars = tuple(map(kind, shape))
    assert mx.nd.ones(scalars).shape == tuple(shape)
    assert mx.sym.var("x", shape=scalars).infer_shape()[0] == [tuple(shape)]
    assert mx.sym.ones(list(scalars)).infer_shape()[1] == [tuple(shape)]


def test_numpy_scalars_work_in_a_new_thread():
    shapes = []
    thread = threading.Thread(target=lambda: shapes.append(mx.nd.zeros((np.int64(2), 3)).shape))
    thread.start()
    thread.join()
    assert shapes == [(2, 3)]


def test_gluon_takes_numpy_scalars():
    layer = mx.gluon.nn.Dense(np.prod([2, 2]), in_units=np.int64(4), use_bias=False)
    layer.initialize(mx.init.Orthogonal(scale=1))
    layer.hybridize()
    before = layer.weight.data().asnumpy()
    np.testing.assert_allclose(before @ before.T, np.eye(4), atol=1e-5)
    trainer = mx.gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": np.float64(0.5), "momentum": 0.9})
    with mx.autograd.record():
        output = layer(mx.nd.ones((1, 4)))
    output.backward()
    trainer.step(1)
    np.testing.assert_allclose(layer.weight.data().asnumpy(), before - 0.5, atol=1e-6)


def test_names_that_look_like_numpy_scalars_are_left_alone():
    assert mx.sym.var("np.int64(2)").name == "np.int64(2)"


@pytest.mark.filterwarnings("ignore:tostring")
def test_recordio_packs_array_labels():
    header, payload = mx.recordio.unpack(mx.recordio.pack(mx.recordio.IRHeader(0, [1, 2.5], 7, 0), b"abc"))
    assert (header.label.tolist(), header.id, payload) == ([1, 2.5], 7, b"abc")


@pytest.mark.filterwarnings("ignore:tostring")
def test_recordio_packs_what_an_image_encoder_returns(monkeypatch):
    encoder = SimpleNamespace(
        __name__="cv2", IMWRITE_PNG_COMPRESSION=16, imencode=lambda *_: (True, np.frombuffer(b"image", np.uint8))
    )
    monkeypatch.setattr(mx.recordio, "cv2", encoder)
    monkeypatch.setattr(mx.recordio, "np", np)
    compat.repair_recordio(mx.recordio)
    assert mx.recordio.unpack(mx.recordio.pack_img((0, 1, 2, 0), None, 3, ".png"))[1] == b"image"


@pytest.mark.smoke
@pytest.mark.filterwarnings("error")
def test_arrays_are_made_without_scipys_deprecated_names():
    values = np.eye(3, dtype="float32")
    for source in values, scipy.sparse.csr_matrix(values):
        np.testing.assert_array_equal(mx.nd.array(source).asnumpy(), values)
    coordinates = mx.nd.sparse.csr_matrix(([1, 1, 1], ([0, 1, 2], [0, 1, 2])), shape=(3, 3))
    np.testing.assert_array_equal(coordinates.asscipy().toarray(), values)
