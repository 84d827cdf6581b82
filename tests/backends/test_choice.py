"""Choosing a backend. None of this needs PyTorch."""

import mxnet as mx
import pytest
from nets import session

import mxtrain as mt
from mxtrain.runtime import contexts, cuda, gpus


@pytest.fixture
def hopper_and_no_pytorch(monkeypatch):
    if contexts.is_cuda_build():
        pytest.skip("needs the CPU build of MXNet")
    monkeypatch.setattr(cuda, "driver", lambda: cuda.Driver((cuda.Card("H100", (9, 0)),)))
    monkeypatch.setattr(gpus, "has_torch", lambda: False)
    contexts._automatic.cache_clear()
    yield
    contexts._automatic.cache_clear()


@pytest.mark.parametrize(
    "options", [{"context": "gpu"}, {"backend": "torch"}, {"precision": "bfloat16"}, {"compile": True}]
)
def test_the_error_gives_one_command(options, hopper_and_no_pytorch):
    with pytest.raises(mt.ContextError, match=r'pip install "mxtrain\[torch\]"') as caught:
        session(**options)
    assert str(caught.value).count("pip ") == 1


def test_auto_says_how_to_get_the_card(hopper_and_no_pytorch, caplog):
    trained = session(context="auto")
    assert (trained.backend, trained.contexts) == ("mxnet", [mx.cpu()])
    assert caplog.text.count('pip install "mxtrain[torch]"') == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "pytorch"}, "backend is 'auto', 'mxnet' or 'torch'"),
        ({"precision": "float16"}, "precision is None"),
        ({"backend": "mxnet", "precision": "bfloat16"}, 'needs backend="torch"'),
        ({"backend": "mxnet", "compile": True}, 'compile=True needs backend="torch"'),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(mt.InputError, match=message):
        session(**options)
