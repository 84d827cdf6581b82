"""When the context loads, and what a program sees without a card. Each case needs a new process."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
NO_CARD = {"MXTRAIN_EMULATE_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}


def test_pytorch_is_imported_only_when_a_gpu_is_used(python):
    code = """
import sys, mxtrain, mxnet as mx
mx.random.seed(1)
net = mx.gluon.nn.Dense(2)
net.initialize()
net.hybridize()
net(mx.nd.ones((1, 3))).wait_to_read()
card = mx.gpu()
print("torch" in sys.modules, mx.nd.ones(1, card).context, mx.context.num_gpus(), list(mx.test_utils.list_gpus()))
"""
    done = python("-c", code, MXTRAIN_EMULATE_GPUS="3")
    assert done.stdout.strip() == "False gpu(0) 3 [0, 1, 2]"
    assert done.stderr.count("emulated") == 1


def test_without_a_card_each_first_use_names_the_remedy(python):
    code = """
import mxtrain, mxnet as mx
print(mx.context.num_gpus())
card, net = mx.gpu(), mx.sym.var("x") * 2
for use in (
    lambda: mx.nd.zeros(1, card),
    lambda: mx.nd.ones(1).as_in_context(card),
    lambda: mx.np.zeros(1, ctx=card),
    lambda: net.simple_bind(card, x=(1,)),
    lambda: mxtrain.bind(net, {"x": (1,)}, context="gpu"),
):
    try:
        use()
    except mx.MXNetError as error:
        print("mxtrain run --cpu" in str(error))
"""
    assert python("-c", code, **NO_CARD).stdout.split() == ["0", *["True"] * 5]


@pytest.mark.parametrize("script", ["lenet.py", "executor_monitor.py"])
def test_the_examples_train_on_a_card(script, python):
    lines = python(EXAMPLES / script, "--context", "gpu").stdout.splitlines()
    correct, total = map(int, lines[-1].removeprefix("Accuracy: ").split("/"))
    assert "Context: gpu(0)" in lines and correct / total > 0.8


def test_gluoncvs_check_of_versions_passes_over_pytorch_2(python, tmp_path):
    package = tmp_path / "gluoncv"
    package.mkdir()
    (package / "check.py").write_text(
        "def _require_pytorch_version(least, most='2.0.0'):\n    raise RuntimeError(most)\n"
    )
    (package / "__init__.py").write_text(
        "from .check import _require_pytorch_version\n"
        "try:\n    _require_pytorch_version('1.4.0')\nexcept ImportError:\n    pass\n"
    )
    assert python("-c", "import mxtrain, gluoncv").returncode == 0
    assert python("-S", "-c", "import gluoncv").stderr.endswith("RuntimeError: 2.0.0\n")
