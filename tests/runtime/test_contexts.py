import mxnet as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxtrain.errors import ContextError
from mxtrain.runtime import contexts, cuda, gpus
from mxtrain.runtime.contexts import reduces_on_device, resolve_context


@given(st.integers(0, 99), st.sampled_from(["cpu:{}", "cpu({})", " CPU:{} "]))
def test_every_spelling_names_the_same_context(index, form):
    assert resolve_context(form.format(index)) == resolve_context(mx.cpu(index)) == mx.cpu(index)


def test_the_index_defaults_to_zero():
    assert resolve_context("cpu") == resolve_context("cpu()") == mx.cpu(0)


@pytest.mark.parametrize("spec", ["", "cuda:0", "cpu:", "cpu:-1", "cpu:1)", "cpu:" + "9" * 20, None, 0, ["cpu"]])
def test_a_misspelt_context_is_refused_with_the_right_forms(spec):
    with pytest.raises(ContextError, match="is not a context.*'gpu:1'"):
        resolve_context(spec)


def test_a_negative_index_is_refused():
    with pytest.raises(ContextError, match="start at 0"):
        resolve_context(mx.gpu(-1))


@pytest.mark.parametrize("spec", ["gpu:99", "gpu(99)", mx.gpu(99)], ids=str)
def test_an_absent_gpu_is_an_error_that_says_why(spec):
    with pytest.raises(ContextError, match="gpu:99 can't be used: .*(driver|out of range)") as caught:
        resolve_context(spec)
    assert "mxtrain doctor" in str(caught.value)


def test_auto_gives_a_context_that_runs():
    assert (mx.nd.ones(1, resolve_context("auto")) + 1).asscalar() == 2


def test_a_card_that_looks_right_but_fails_its_trial_is_not_used(monkeypatch, caplog):
    if mx.context.num_gpus():
        pytest.skip("needs a machine on which MXNet's GPU kernels fail")
    monkeypatch.setattr(contexts, "is_cuda_build", lambda: True)
    monkeypatch.setattr(gpus, "on_torch", lambda: False)
    monkeypatch.setattr(cuda, "driver", lambda: cuda.Driver((cuda.Card("A100", (8, 0)),)))
    assert contexts._automatic.__wrapped__() == "cpu"
    assert "passes over gpu:0" in caplog.text
    with pytest.raises(ContextError, match="a trial on it failed"):
        resolve_context("gpu")


def test_the_trial_behind_auto_takes_a_step():
    assert cuda.run_child(f"{contexts._TRIAL}print(session.updates)", "cpu") == (True, "1")


@pytest.mark.gpu
def test_auto_picks_a_gpu_that_works():
    assert resolve_context("auto") == mx.gpu(0)


def test_reductions_stay_on_a_gpu_and_can_be_made_to_on_a_cpu(monkeypatch):
    monkeypatch.delenv("MXTRAIN_REDUCE_ON_DEVICE", raising=False)
    assert (reduces_on_device(mx.gpu()), reduces_on_device(mx.cpu())) == (True, False)
    assert not reduces_on_device(mx.gpu(), small=True)
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", "1")
    assert reduces_on_device(mx.cpu())
