"""The tests that need PyTorch. `tox -e torch` or `pytest tests/torch` runs them; a plain `pytest` leaves them out.

They use two emulated GPUs, or with `--context gpu` the machine's own.
"""

import os
from importlib.util import find_spec

import pytest


class NeedsTorch(pytest.Module):
    def collect(self):
        pytest.skip("PyTorch is not installed")


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("torch") else NeedsTorch.from_parent(parent, path=module_path)


@pytest.fixture(scope="session", autouse=True)
def emulate_gpus(request):
    if not request.config.getoption("--context").startswith("gpu"):
        os.environ.setdefault("MXTRAIN_EMULATE_GPUS", "2")


@pytest.fixture
def gpu():
    import mxnet as mx

    return mx.gpu(0)


@pytest.fixture
def two_gpus():
    import mxnet as mx

    if mx.context.num_gpus() < 2:
        pytest.skip("needs two GPUs")
    return [mx.gpu(0), mx.gpu(1)]


@pytest.fixture(autouse=True)
def without_tf32():
    """The tests compare with a CPU's float32."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
