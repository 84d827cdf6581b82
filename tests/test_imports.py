"""The core has an edge: a program loads only what it uses."""

from pathlib import Path

import pytest

import mxtrain as mt

LOADED = "print(*[name for name in sys.modules if name.startswith(('mxtrain.', 'torch'))])"
OPTIONAL = ("mxtrain.exporters", "mxtrain.backends.autograd", "mxtrain.backends.torch", "torch")
LOOP = """
import sys, mxnet as mx, mxtrain as mt
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2), name="softmax")
executor, other = mt.bind(net, {"data": (1, 3)}), mt.bind(net, {"data": (1, 3)})
with mt.Monitor(1).install(executor):
    [output] = executor.forward(True)
    executor.backward()
    mt.Updater(mt.SGD(0.1)).update(executor.arg_dict, executor.grad_dict)
mt.CrossEntropy().update([0], output)
mt.copy_params(executor, other)
"""


def loaded(python, code):
    return python("-c", f"{code}\n{LOADED}").stdout.splitlines()[-1].split()


def test_a_loop_on_an_executor_loads_no_session_and_no_storage(python):
    modules = loaded(python, LOOP)
    unwanted = ("mxtrain.session", "mxtrain.training", "mxtrain.storage", "mxtrain.data", *OPTIONAL)
    assert "mxtrain.monitor.monitor" in modules and not [name for name in modules if name.startswith(unwanted)]


def test_lenet_on_a_cpu_loads_no_exporter_no_autograd_backend_and_no_pytorch(python):
    script = Path(__file__).parents[1] / "examples" / "lenet.py"
    arguments = ["lenet.py", "--context", "cpu", "--epochs", "1"]
    modules = loaded(
        python, f"import runpy, sys; sys.argv = {arguments}; runpy.run_path({str(script)!r}, None, '__main__')"
    )
    assert "mxtrain.session.session" in modules and not [name for name in modules if name.startswith(OPTIONAL)]


def test_a_metric_loads_no_backend(python):
    modules = loaded(python, "import sys; from mxtrain import Accuracy")
    assert {name.split(".")[1] for name in modules} <= {"arrays", "errors", "metrics", "runtime"}


def test_every_public_name_loads():
    from mxtrain import _api

    assert mt.__all__ == sorted(_api.__all__) and all(getattr(mt, name) is getattr(_api, name) for name in mt.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Sesion'"):
        mt.Sesion  # noqa: B018
