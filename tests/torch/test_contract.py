"""The runners' contract, and the tests of Sessions that hold for any backend, on a card."""

import runpy
from pathlib import Path

import mxnet as mx
import nets
import pytest
from contract import Contract

import mxtrain as mt

# Each file, and its tests that are about MXNet's executors, errors, profiler or gradients of constants
BORROWED = {
    "graph/test_objective.py": [],
    "graph/test_indices.py": [],
    "session/test_session.py": [
        "test_a_tiny_step_gives_the_threads_back_even_if_it_fails",
        "test_to_moves_parameters_and_optimizer_state",
    ],
    "session/test_shapes_and_devices.py": ["test_executors_are_reused_and_their_number_is_bounded"],
    "session/test_fixed_batch.py": ["test_the_monitor_sees_the_real_rows"],
    "session/test_layers_and_states.py": [
        "test_an_error_in_a_pass_names_its_layer_and_the_session_goes_on",
        "test_what_mxnet_refuses_is_an_error_of_ours_that_names_the_layer",
        "test_a_custom_operator_that_calls_a_session_gets_an_error_and_does_not_hang",
    ],
    "training/test_loop.py": ["test_a_profile_holds_one_step"],
}

for file, left_out in BORROWED.items():
    for name, function in runpy.run_path(str(Path(__file__).parents[1] / file)).items():
        if name.startswith("test_") and name not in left_out:
            globals()[name] = function


@pytest.fixture(scope="session")
def context():
    return mx.gpu(0)


@pytest.fixture(autouse=True)
def on_a_card(monkeypatch):
    """Where a test names a CPU, PyTorch computes too."""
    monkeypatch.setattr(nets, "CONTEXT", mx.gpu(0))
    monkeypatch.setitem(mt.Session.__init__.__kwdefaults__, "context", "gpu")
    monkeypatch.setitem(mt.Session.__init__.__kwdefaults__, "backend", "torch")
    monkeypatch.setitem(mt.Session.__init__.__kwdefaults__, "precision", "float32")


class TestGraphs(Contract):
    options = {"trace": True}
    devices = ["gpu:0", "gpu:1"]


class TestAutograd(Contract):
    options = {"trace": False}
    devices = ["gpu:0", "gpu:1"]
